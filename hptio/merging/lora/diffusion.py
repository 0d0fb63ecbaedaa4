"""Reads the files that kohya's scripts and diffusers save, for several parts of a pipeline."""

import json
import os
import re
from collections.abc import Collection
from typing import NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.merging.lora import peft
from hptio.merging.lora.adapter import Adapter, Layer
from hptio.merging.lora.ldm import Modules
from hptio.merging.lora.settings import Settings
from hptio.storage import platform

METADATA_KEY, DENOISER = "lora_adapter_metadata", "denoiser"
_PREFIX = re.compile(
    r"lora_(?P<kohya>unet|transformer|te[123]?)_"
    r"|(?P<diffusers>unet|diffusion_model|transformer(?:_2)?|text_encoder(?:_[23])?)\."
)
_PARTS = dict.fromkeys(("", "unet", "transformer", "diffusion_model"), DENOISER) | {
    "te": "text_encoder",
    "te1": "text_encoder",
    "te2": "text_encoder_2",
    "te3": "text_encoder_3",
}
#: Where a checkpoint of the whole pipeline in one file has each part.
_ROOTS = {
    DENOISER: ("model.diffusion_model.",),
    "text_encoder": ("cond_stage_model.transformer.", "conditioner.embedders.0.transformer."),
}
_ROLES = (
    peft.ROLES
    | {"alpha": "alpha", "dora_scale": "magnitude"}
    | {
        f"{stem}{side}.weight": role
        for stem in ("lora_", "lora.", "lora_linear_layer.")
        for side, role in (("down", "A"), ("up", "B"))
    }
)
_LEAF = re.compile(rf"\.({'|'.join(map(re.escape, _ROLES))})$")
# Early releases of diffusers kept the factors in attention processors.
_PROCESSORS = [
    (re.compile(r"\.self_attn\.to_(q|k|v|out)_lora\."), r".self_attn.\1_proj.lora."),
    (re.compile(r"(?:\.processor)?\.to_out_lora\."), ".to_out.0.lora."),
    (re.compile(r"(?:\.processor)?\.(to_[qkv])_lora\."), r".\1.lora."),
]


class _Key(NamedTuple):
    prefix: str
    rest: str


def _split(key: object) -> _Key:
    text = str(key)
    for old, new in _PROCESSORS:
        text = old.sub(new, text)
    found = _PREFIX.match(text)
    return (
        _Key(found["kohya"] or found["diffusers"], text[found.end() :]) if found else _Key("", text)
    )


def part_at(folder: str) -> str:
    """What a pipeline keeps in a subfolder, or a file means by a prefix."""
    return _PARTS.get(folder, folder)


def is_for_pipeline(checkpoint: Checkpoint) -> bool:
    """By its keys or its metadata, which leave no doubt about how much its products count."""
    keys = list(map(str, checkpoint))
    if not keys or any(key.startswith(peft.PREFIX) for key in keys):
        return False
    is_known = (_PREFIX.match(key) or ".processor." in key for key in keys)
    is_lora = any("lora" in key for key in keys)
    return METADATA_KEY in checkpoint.metadata or (is_lora and any(is_known))


def may_be_peft(checkpoint: Checkpoint) -> bool:
    """GPT-2's names, without PEFT's prefix, start like those of a pipeline's transformer."""
    is_bare = METADATA_KEY not in checkpoint.metadata and "pytorch_lora" not in checkpoint.name
    return is_bare and not {_split(key).prefix for key in checkpoint} - {"", "transformer"}


def parts_of(checkpoint: Checkpoint) -> list[str]:
    return list(dict.fromkeys(part_at(_split(key).prefix) for key in checkpoint))


def _settings(checkpoint: Checkpoint, prefix: str) -> Settings | None:
    try:
        fields = json.loads(checkpoint.metadata.get(METADATA_KEY, "{}")).items()
    except (ValueError, AttributeError, RecursionError):
        raise FormatError(f"{checkpoint.name}: {METADATA_KEY} is no JSON object") from None
    start = f"{prefix}." if prefix else ""
    own = {key.removeprefix(start): value for key, value in fields if key.startswith(start)}
    if fields and not own:
        raise FormatError(f"{checkpoint.name}: {METADATA_KEY} gives no alpha for {prefix!r}")
    return Settings.read(own, checkpoint.name) if own else None


def _roots(parts: list[str], names: Collection[str], folder: str) -> dict[str, str]:
    """The parts that a base holds, each with the start of its names there."""
    roots = {
        part: root
        for part, known in _ROOTS.items()
        for root in known
        if any(name.startswith(root) for name in names)
    }
    folder = os.path.basename(platform.slashed(folder).rstrip("/"))
    if roots or (folder and part_at(folder) in (*parts, *_PARTS.values())):
        return roots or {part_at(folder): ""}
    return {parts[0] if len(parts) == 1 else DENOISER: ""}


def read_diffusion(
    checkpoint: Checkpoint, names: Collection[str], folder: str, is_alone: bool
) -> list[Adapter]:
    """What it has for a base with these names, which lies in a folder of that name.

    If the base `is_alone`, no other will take the remaining parts, and they are problems.
    """
    roots = _roots(parts_of(checkpoint), names, folder)
    modules = {part: Modules(names, root) for part, root in roots.items()}
    adapters: dict[str, Adapter] = {}
    for key, tensor in checkpoint.items():
        prefix, rest = _split(key)
        if (part := part_at(prefix)) not in roots and not is_alone:
            continue
        if prefix not in adapters:
            adapters[prefix] = Adapter(checkpoint.name, _settings(checkpoint, prefix))
        adapter, leaf = adapters[prefix], _LEAF.search(rest)
        if part not in roots:
            adapter.problems[part] = "is adapted too, but is not in the base; exclude it if need be"
        elif leaf is None:
            adapter.problems[rest] = "is no part of LoRA or DoRA"
        elif leaf[1] == "dora_scale" and any(length > 1 for length in tensor.shape[1:]):
            adapter.problems[rest] = "has a DoRA magnitude for each input, not one for each output"
        elif len(found := modules[part].named(stem := rest[: leaf.start()])) == 1:
            adapter.add(found[0], Layer(found[0], own_name=stem), _ROLES[leaf[1]], tensor)
            adapter.layers[found[0]].is_embedding |= "embedding" in leaf[1]
        else:
            why = f"may mean any of {found}" if found else "is adapted, but the base lacks it"
            adapter.problems[f"{stem}.weight"] = why
    return list(adapters.values())
