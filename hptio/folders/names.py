"""What the files of a checkpoint are called, by hptio, transformers, diffusers and PEFT.

A model's *entry file* is the one that a load opens first: its only file, its index of shards, or
its manifest of ranks.
"""

import posixpath
import re
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from hptio.formats.registry import (
    HPT,
    KERAS_SHARD,
    OTHER_SUFFIXES,
    SAFETENSORS,
    SUFFIXES,
    TORCH,
    Format,
)

INDEX_SUFFIX = ".index.json"
RANKS_MANIFEST = "ranks.manifest"
RANK_FILE = re.compile(r"rank-[0-9]{5,}-[0-9a-f]{16}\.hpt")
GGUF_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf(?:\.\w+)?)", re.IGNORECASE)
SLICES_FILE = re.compile(
    r"shard-(?P<rank>[0-9]{5,})-model-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})"
    r"\.safetensors(\.hpt)?"
)
KERAS_INDEX = ".weights.json"
ORBAX_TREE, ORBAX_STEP, OCDBT_MANIFEST = "_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt"
ZARR_HEADERS = (".zarray", "zarr.json")
ZARR_CHUNK = re.compile(r"[^./][^/]*/[0-9]+(\.[0-9]+)*")
#: The file that makes a step of a `CheckpointManager`, by its path in the run's folder.
STEP_ENTRY_FILE = re.compile(
    rf"step-([0-9]{{8}}|[1-9][0-9]{{8,}})\.(hpt|ranks/{re.escape(RANKS_MANIFEST)})"
)
#: While a save changes the name of a model's entry file, an empty file with this prefix before one
#: of the two names says which counts.
ENTRY_MARKER = ".hptio-head-"

#: The stems that loaders seek. Only these have variants, since others may hold a dot of their own.
_USUAL_STEM = re.compile(
    r"""(?P<stem> (pytorch_|adapter_|diffusion_pytorch_|open_clip_(pytorch_)?)?model
                | pytorch_lora_weights | learned_embeds | consolidated )
        (\.(?P<variant>[\w-]+))?""",
    re.VERBOSE,
)
#: What Hub repositories call a model in the formats of other libraries.
RUNTIME_STEMS = ("model", "tf_model", "flax_model", "rust_model", "openvino_model")
_TORCH_STEMS = {"model": "pytorch_model", "open_clip_model": "open_clip_pytorch_model"}
_COMMON_STEMS = {torch: common for common, torch in _TORCH_STEMS.items()}
# What transformers' Trainer and Accelerate leave beside the weights.
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states|dl_state_dict)(_\d+)?"
)
_CONFIG = re.compile(
    r"""(\w+_)?config(_\w+)?\.json | (model_index|modules)\.json
    | (tokenizer|vocab|merges|special_tokens|added_tokens|normalizer|chat_template|tekken)
      [\w.-]*\.(json|txt|jinja)
    | \w[\w.-]*\.(model(\.v\d+)?|spm|tiktoken|codes)
    | (configuration|modeling|tokenization|(\w+_)?processing)_\w+\.py""",
    re.VERBOSE,
)
#: Weights come in ever more formats, so this lists what is known to hold none.
_DOCUMENTS = {
    *("", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".xml", ".csv", ".tsv"),
    *(".txt", ".md", ".rst", ".html", ".pdf", ".py", ".sh", ".ipynb", ".jinja", ".vocab", ".bpe"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".wav", ".flac", ".mp3", ".mp4"),
}
# The variants after a shard's number and before `.index` are those of older diffusers.
_WEIGHTS_FILE = re.compile(
    rf"""(?P<stem>[^.].*?)
    (?P<shard> (\.safetensors)? (-[0-9a-f]{{16}})? -\d+-of-(?P<count>\d+) (\.(?P<late>\w+))?? )?
    (?P<suffix>{"|".join(map(re.escape, SUFFIXES))})
    ( (?P<packed>\.hpt)
    | (?P<index> (\.(?P<early>[\w-]+))? \.index (\.(?P<usual>[\w-]+))? \.json) )?
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


class ModelName(NamedTuple):
    """The name that the files of one model share, whatever their format: a stem and a variant."""

    stem: str = "model"
    variant: str = ""

    def __str__(self) -> str:
        return self.stem + self._dotted_variant

    @property
    def _dotted_variant(self) -> str:
        return self.variant and f".{self.variant}"

    @property
    def is_usual(self) -> bool:
        """Whether loaders look for this stem, as they do for `model` and `adapter_model`."""
        return bool(_USUAL_STEM.fullmatch(self.stem))

    @property
    def is_alternative(self) -> bool:
        """Whether it is another form of a model, which a loader takes only when asked to."""
        return bool(self.variant) or self.stem == "consolidated"

    def _stem_and_suffix(self, format: Format) -> tuple[str, str]:
        if format is TORCH:
            return _TORCH_STEMS.get(self.stem, self.stem), ".bin"
        return self.stem, format.suffix

    def file(self, format: Format) -> str:
        """The name of the model's only file in a format."""
        return self._dotted_variant.join(self._stem_and_suffix(format))

    def shard(self, format: Format, number: int, count: int) -> str:
        return f"{self._dotted_variant}-{number:05}-of-{count:05}".join(
            self._stem_and_suffix(format)
        )

    def index_file(self, format: Format) -> str:
        return f"{''.join(self._stem_and_suffix(format))}.index{self._dotted_variant}.json"


class WeightsFile(NamedTuple):
    """What the name of a weights file says. A packed file `X.hpt` has the fields of `X`."""

    name: str
    model: ModelName
    #: In lower case.
    suffix: str
    #: The only shard of its model is "whole".
    kind: Literal["whole", "shard", "index"]
    #: Whether it is named like a shard, even the only one.
    is_numbered: bool
    is_packed: bool
    #: Whether only a model's weights have such a name. `model.ckpt` may hold anything.
    is_model: bool

    @property
    def is_preferred(self) -> bool:
        """Whether its format is one that a load takes before all others."""
        return self.suffix in (HPT.suffix, SAFETENSORS.suffix)

    @property
    def is_saved(self) -> bool:
        """Whether a save to a folder may have written it. None writes `model.pt` or a GGUF."""
        return self.is_model or (self.model.is_usual and self.suffix in (".npy", ".npz", ".ftz"))

    @property
    def is_training_state(self) -> bool:
        return is_training_state(self.model.stem)


def is_training_state(stem: str) -> bool:
    return bool(_TRAINING_STATE.fullmatch(stem))


@lru_cache(4096)
def _parse(name: str) -> WeightsFile | None:
    if not (match := _WEIGHTS_FILE.fullmatch(name)):
        return None
    stem, suffix = match["stem"], match["suffix"].lower()
    variant = match["late"] or match["early"] or match["usual"] or ""
    is_model = suffix in (HPT.suffix, SAFETENSORS.suffix)
    if usual := _USUAL_STEM.fullmatch(stem):
        stem, variant = usual["stem"], usual["variant"] or variant
        is_model |= suffix == ".bin" and stem not in _TORCH_STEMS
    model = ModelName(_COMMON_STEMS.get(stem, stem), variant)
    is_shard = match["shard"] and match["count"].lstrip("0") != "1"
    kind: Literal["whole", "shard", "index"] = (
        "index" if match["index"] else "shard" if is_shard else "whole"
    )
    return WeightsFile(
        name, model, suffix, kind, bool(match["shard"]), bool(match["packed"]), is_model
    )


def is_export(name: str) -> bool:
    """Whether a file, packed or not, is named as a format that is only read, such as ONNX."""
    return name.removesuffix(HPT.suffix).lower().endswith(OTHER_SUFFIXES)


def parse_name(name: str) -> WeightsFile | None:
    """Parse the name of a weights file. None for others, hidden files, ranks' files and exports."""
    if name.lower().endswith((*SUFFIXES, ".json")) and not RANK_FILE.fullmatch(name):
        return None if is_export(name) else _parse(name)
    return None


def unpacked(path: str) -> str:
    """The path of a weights file before it was packed."""
    file = parse_name(posixpath.basename(path))
    if file and file.is_packed:
        return path[: -len(".hpt")]
    return path.removesuffix(HPT.suffix) if is_export(path) else path


def is_config(name: str) -> bool:
    """Whether a file gives the weights their meaning: a config, a tokenizer or a model's code."""
    return bool(_CONFIG.fullmatch(name))


def is_document(path: str) -> bool:
    """Whether a file is known to hold no weights, like a config, a README or an image."""
    name = posixpath.basename(path)
    is_listed = is_config(name) or posixpath.splitext(name)[1].lower() in _DOCUMENTS
    return is_listed and not name.endswith(INDEX_SUFFIX)


def gguf_parts_of(name: str) -> list[str]:
    """The names of all the parts of a split GGUF model, from one. Empty for any other name."""
    if not (part := GGUF_PART.fullmatch(name)):
        return []
    return [f"{part[1]}-{n:05}-of-{part[3]}{part[4]}" for n in range(1, int(part[3]) + 1)]


def enclosing_folder(path: str, folders: Container[str]) -> str:
    """The nearest of these folders that a path lies below, or the empty string."""
    parent = path.rpartition("/")[0]
    while parent and parent not in folders:
        parent = parent.rpartition("/")[0]
    return parent


def orbax_items(paths: list[str]) -> dict[str, list[str]]:
    """The subfolders of an Orbax step that hold trees, at any depth, each with the paths in it."""
    splits = map(posixpath.split, paths)
    homes = {home for home, name in splits if home and name in (ORBAX_TREE, OCDBT_MANIFEST)}
    items: dict[str, list[str]] = {
        home: [] for home in sorted(homes) if not enclosing_folder(home, homes)
    }
    for path in paths:
        if item := enclosing_folder(path, items):
            items[item].append(path[len(item) + 1 :])
    return items


def newest_step(paths: Iterable[str]) -> str | None:
    """The entry file of a run's newest step, if there is one among these paths."""
    steps = [(int(step[1]), step[0]) for step in map(STEP_ENTRY_FILE.fullmatch, paths) if step]
    return max(steps)[1] if steps else None


def keras_index_of(path: str) -> str | None:
    """The name of the index that would list this file, if it is named as Keras names shards."""
    shard = KERAS_SHARD.fullmatch(posixpath.basename(path))
    return shard["stem"] + KERAS_INDEX if shard else None


def is_later_part(name: str, names: Container[str]) -> bool:
    """Whether a file is a part of a split GGUF model whose first part is among `names`."""
    part = GGUF_PART.fullmatch(name)
    return bool(part and int(part[2]) > 1 and f"{part[1]}-00001-of-{part[3]}{part[4]}" in names)


def with_save_id(shard: str, save_id: str) -> str:
    """A shard's name with an id before its number, so that no other save has the same name."""
    return re.sub(r"(?=-\d+-of-\d+\.\w+(\.hpt)?$)", f"-{save_id}", shard)
