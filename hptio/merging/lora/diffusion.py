"""Reads the LoRA files of kohya's scripts and of diffusers.

One such file may adapt several *parts* of a pipeline: its denoiser and its text encoders.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.errors import FormatError
from hptio.merging.lora.adapter import PEFT_PREFIX, PEFT_ROLES, Adapter, LoraConfig, LoraLayer
from hptio.storage import platform

# Stable Diffusion's U-Net has the names of the original LDM code, or those of diffusers. These
# tables lead from the first to the second. Dots are underscores, as in kohya's files.
_LDM_OUTER = {
    "input_blocks_0_0": "conv_in",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
}
_LDM_RESNET = {
    "in_layers_2": "conv1",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}
_LDM_MIDDLE = {"0": "resnets_0", "1": "attentions_0", "2": "resnets_1"}


def _to_diffusers_name(name: str, layers_per_block: int) -> str:
    """Translate an LDM name of a U-Net's module. Any other name stays as it is."""
    if found := re.fullmatch(r"middle_block_([012])_(.+)", name):
        return f"mid_block_{_LDM_MIDDLE[found[1]]}_{_LDM_RESNET.get(found[2], found[2])}"
    if not (found := re.fullmatch(r"(in|out)put_blocks_(\d{1,4})_([012])_(.+)", name)):
        return _LDM_OUTER.get(name, name)
    side, number, place, rest = found.groups()
    # On the way down, the first is the input's convolution.
    block, layer = divmod(int(number) - (side == "in"), layers_per_block + 1)
    direction = "down" if side == "in" else "up"
    if rest in ("op", "conv"):
        return f"{direction}_blocks_{block}_{direction}samplers_0_conv"
    kind = "resnets" if place == "0" else "attentions"
    return f"{direction}_blocks_{block}_{kind}_{layer}_{_LDM_RESNET.get(rest, rest)}"


def _layers_per_block(modules: list[str]) -> int:
    """Infer the U-Net's `layers_per_block` from the names of its modules."""
    # The last resnet of the first block, or the downsampler after it.
    resnets = (re.match(r"down_blocks\.0\.resnets\.(\d{1,4})\.", each) for each in modules)
    samplers = (re.fullmatch(r"input_blocks\.(\d{1,4})\.0\.op", each) for each in modules)
    count = max((int(each[1]) + 1 for each in resnets if each), default=0)
    return count or min((max(int(each[1]) - 1, 1) for each in samplers if each), default=2)


class _ModuleIndex:
    """Finds the modules of a base that lie under `root`, by any of their spellings."""

    def __init__(self, names: Iterable[str], root: str) -> None:
        modules = [
            name[len(root) : -len(".weight")]
            for name in names
            if name.startswith(root) and name.endswith(".weight")
        ]
        self._layers_per_block = _layers_per_block(modules)
        self._by_canonical: dict[str, list[str]] = defaultdict(list)
        for module in modules:
            self._by_canonical[self._canonical(module)].append(root + module)

    def _canonical(self, module: str) -> str:
        flat = module.replace(".", "_").removeprefix("text_model_")
        return _to_diffusers_name(flat, self._layers_per_block)

    def find(self, module: str) -> list[str]:
        return self._by_canonical.get(self._canonical(module), [])


_METADATA_KEY, _DENOISER = "lora_adapter_metadata", "denoiser"
_PREFIX = re.compile(
    r"lora_(?P<kohya>unet|transformer|te[123]?)_"
    r"|(?P<diffusers>unet|diffusion_model|transformer(?:_2)?|text_encoder(?:_[23])?)\."
)
#: The part that each prefix of a key adapts, where that is not the prefix itself.
_PARTS = dict.fromkeys(("", "unet", "transformer", "diffusion_model"), _DENOISER) | {
    "te": "text_encoder",
    "te1": "text_encoder",
    "te2": "text_encoder_2",
    "te3": "text_encoder_3",
}
#: Where a checkpoint of the whole pipeline in one file has each part.
_ROOTS = {
    _DENOISER: ("model.diffusion_model.",),
    "text_encoder": ("cond_stage_model.transformer.", "conditioner.embedders.0.transformer."),
}
#: The role of a tensor, by the end of its key.
_ROLES = (
    PEFT_ROLES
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


def _split_key(key: object) -> tuple[str, str]:
    """Split a key into the prefix that names its part, if any, and the rest."""
    text = str(key)
    for old, new in _PROCESSORS:
        text = old.sub(new, text)
    found = _PREFIX.match(text)
    if not found:
        return "", text
    return found["kohya"] or found["diffusers"], text[found.end() :]


def pipeline_part(folder: str) -> str:
    """Give the part that a pipeline's subfolder, or a key's prefix, stands for."""
    return _PARTS.get(folder, folder)


def is_for_pipeline(checkpoint: Checkpoint) -> bool:
    """Whether its keys or its metadata show it to be a LoRA of kohya's or of diffusers'."""
    keys = list(map(str, checkpoint))
    if not keys or any(key.startswith(PEFT_PREFIX) for key in keys):
        return False
    is_known = (_PREFIX.match(key) or ".processor." in key for key in keys)
    is_lora = any("lora" in key for key in keys)
    return _METADATA_KEY in checkpoint.metadata or (is_lora and any(is_known))


def may_be_peft(checkpoint: Checkpoint) -> bool:
    """Whether it may be PEFT's after all: GPT-2's names start with `transformer.` too."""
    is_bare = _METADATA_KEY not in checkpoint.metadata and "pytorch_lora" not in checkpoint.name
    return is_bare and not {_split_key(key)[0] for key in checkpoint} - {"", "transformer"}


def adapted_parts(checkpoint: Checkpoint) -> list[str]:
    return list(dict.fromkeys(pipeline_part(_split_key(key)[0]) for key in checkpoint))


def _read_config(checkpoint: Checkpoint, prefix: str) -> LoraConfig | None:
    """Read the config for the keys with this prefix, if diffusers put one in the metadata."""
    try:
        fields = json.loads(checkpoint.metadata.get(_METADATA_KEY, "{}")).items()
    except (ValueError, AttributeError, RecursionError):
        raise FormatError(f"{checkpoint.name}: {_METADATA_KEY} is not a JSON object") from None
    start = f"{prefix}." if prefix else ""
    own = {key.removeprefix(start): value for key, value in fields if key.startswith(start)}
    if fields and not own:
        raise FormatError(f"{checkpoint.name}: {_METADATA_KEY} gives no alpha for {prefix!r}")
    return LoraConfig.read(own, checkpoint.name) if own else None


def _part_roots(parts: list[str], names: Collection[str], folder: str) -> dict[str, str]:
    """Give the parts that a base holds, each with the prefix of its tensors' names."""
    roots = {
        part: root
        for part, known in _ROOTS.items()
        for root in known
        if any(name.startswith(root) for name in names)
    }
    folder = os.path.basename(platform.slashed(folder).rstrip("/"))
    if roots or (folder and pipeline_part(folder) in (*parts, *_PARTS.values())):
        return roots or {pipeline_part(folder): ""}
    return {parts[0] if len(parts) == 1 else _DENOISER: ""}


def _add_tensor(
    adapter: Adapter, modules: _ModuleIndex, stem: str, leaf: str, tensor: StoredTensor
) -> None:
    """Add a tensor to the layer for the base's module that `stem` means, or note why not."""
    found = modules.find(stem)
    if len(found) == 1:
        adapter.add(found[0], LoraLayer(found[0], config_name=stem), _ROLES[leaf], tensor)
        adapter.layers[found[0]].is_embedding |= "embedding" in leaf
    else:
        why = f"may mean any of {found}" if found else "is adapted, but the base lacks it"
        adapter.problems[f"{stem}.weight"] = why


def read_diffusion(
    checkpoint: Checkpoint, names: Collection[str], folder: str, is_only_model: bool
) -> list[Adapter]:
    """Read an adapter for each part in a base that has these `names` and lies in `folder`.

    If the base `is_only_model`, no other will take the remaining parts, and they are problems.
    """
    roots = _part_roots(adapted_parts(checkpoint), names, folder)
    modules = {part: _ModuleIndex(names, root) for part, root in roots.items()}
    adapters: dict[str, Adapter] = {}
    for key, tensor in checkpoint.items():
        prefix, rest = _split_key(key)
        part = pipeline_part(prefix)
        if part not in roots and not is_only_model:
            continue
        if prefix not in adapters:
            adapters[prefix] = Adapter(checkpoint.name, _read_config(checkpoint, prefix))
        adapter, leaf = adapters[prefix], _LEAF.search(rest)
        if part not in roots:
            adapter.problems[part] = "is adapted too, but is not in the base; exclude it if need be"
        elif leaf is None:
            adapter.problems[rest] = "is no part of LoRA or DoRA"
        elif leaf[1] == "dora_scale" and any(length > 1 for length in tensor.shape[1:]):
            adapter.problems[rest] = "has a DoRA magnitude for each input, not one for each output"
        else:
            _add_tensor(adapter, modules[part], rest[: leaf.start()], leaf[1], tensor)
    return list(adapters.values())
