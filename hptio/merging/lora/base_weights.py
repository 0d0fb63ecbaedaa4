"""Finds the parameters that an adapter names among the tensors of its base.

An adapter has the names of the loaded model. In the file they may be spelled otherwise, be left out
because they are tied, or be split into a tensor for each expert.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import SelectedTensor
from hptio.folders.config import CONFIG, Config, read_json_beside
from hptio.merging.lora.tied_weights import TiedWeights, has_lm_head
from hptio.schema.values import MismatchError
from hptio.tensor.dtype import Shape

#: Modules that only hold others, and whose place differs between releases.
_WRAPPERS = frozenset({"model", "language_model", "text_model", "vision_model"})
# transformers 5 renames on loading, and saves the old names again. These rules bring both spellings
# to one form. None may be a rename under which values move.
_RENAMED = [
    (re.compile(old), new)
    for old, new in {
        r"LayerNorm\.gamma$": "LayerNorm.weight",
        r"LayerNorm\.beta$": "LayerNorm.bias",
        r"^embed_out\.": "lm_head.",
        r"^backbone\.embeddings\.weight$": "model.embed_tokens.weight",
        r"^backbone\.(?=layers\.|norm_f\.)": "model.",
        # Mixtures of experts.
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.mlp\.router\.(?:layer\.)?weight$": ".mlp.gate.weight",
        r"\.mlp\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
        r"\.mlp\.output_linear\.weight$": ".mlp.experts.down_proj",
        r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
        r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
        r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
        # Vision transformers.
        r"\bencoder\.layer\.": "layers.",
        r"\.attention\.(?:attention|self)\.(q|k|v)(?:uery|ey|alue)\.": r".attention.\1_proj.",
        r"\.attention\.output\.dense\.": ".attention.o_proj.",
        r"(\.\d+)\.intermediate\.dense\.": r"\1.mlp.fc1.",
        r"(\.\d+)\.output\.dense\.": r"\1.mlp.fc2.",
    }.items()
]


class _CanonicalName(NamedTuple):
    """A name after the renames, with its wrapper modules set apart."""

    path: tuple[str, ...]
    wrappers: frozenset[str]


def _canonical(name: str) -> _CanonicalName:
    for old, new in _RENAMED:
        name = old.sub(new, name)
    segments = name.split(".")
    path = tuple(each for each in segments if each not in _WRAPPERS)
    return _CanonicalName(path, _WRAPPERS.intersection(segments) - {"model"})


class _NameIndex:
    """Finds a tensor's name in a file, from its name in a loaded model."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)

    @cached_property
    def _by_path(self) -> dict[tuple[str, ...], dict[str, frozenset[str]]]:
        found: dict[tuple[str, ...], dict[str, frozenset[str]]] = defaultdict(dict)
        for name in self._names:
            path, wrappers = _canonical(name)
            found[path][name] = wrappers
        return dict(found)

    @cached_property
    def _first_segments(self) -> Counter[str]:
        return Counter(path[0] for path in self._by_path if path)

    def _candidate_paths(self, path: tuple[str, ...]) -> Iterable[tuple[str, ...]]:
        """Yield the path, and then without or with a first segment such as `transformer`."""
        yield path
        if len(path) < 2 or path[0] in self._first_segments:
            return
        if len(path) > 2 and path[0] not in ("encoder", "decoder"):
            yield path[1:]
        for body, uses in self._first_segments.most_common(1):
            if 2 * uses > len(self._by_path) and body not in ("encoder", "decoder"):
                yield body, *path

    def find(self, name: str) -> str | None:
        """Give the file's name, or None. Raises `MismatchError` if several fit equally well."""
        if name in self._names:
            return name
        path, wrappers = _canonical(name)
        for each in self._candidate_paths(path):
            candidates = self._by_path.get(each, {})
            found = [other for other, own in candidates.items() if own == wrappers]
            if not found:
                found = [o for o, own in candidates.items() if own < wrappers or own > wrappers]
            if len(found) > 1:
                raise MismatchError(f"may mean {found[0]!r} or {found[1]!r}")
            if found:
                return found[0]
        return None


#: A parameter that stacks all experts, and the layers of each expert whose rows it joins.
_EXPERT_STACKS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
# GPT-Neo and StarCoder give the same names to linear layers, but no model has both in one stack.
_CONV1D_NAME = re.compile(r"(?:^|\.)(?:c_\w+|q_attn)\.weight$")


class ParameterLayout(NamedTuple):
    """Where a parameter of the loaded model lies in the file."""

    #: The file's tensors, each with the part of the parameter that it holds, or None for all.
    parts: dict[str, Any]
    shape: Shape

    def split(self, parameter: StoredTensor) -> dict[str, StoredTensor]:
        """Cut a value of the parameter into the file's tensors."""
        whole = Selection.everything(parameter.shape)
        return {
            name: parameter if index is None else SelectedTensor(parameter, whole.select(index))
            for name, index in self.parts.items()
        }

    @property
    def name(self) -> str | None:
        """The name of the tensor that holds the whole parameter, if there is one."""
        return next((name for name, index in self.parts.items() if index is None), None)


def _conv1d_family(name: str) -> str | None:
    """Give a key that the layers named like a `Conv1D` share within one stack of blocks."""
    return re.split(r"\d|c_|q_attn", name, maxsplit=1)[0] if _CONV1D_NAME.search(name) else None


class Orientation:
    """Tells which layers hold their weight as (in, out), as GPT-2's `Conv1D` does.

    A square weight does not show it, so its family's other layers must.
    """

    def __init__(self, tensors: Mapping[str, StoredTensor], config: Config) -> None:
        self._is_of_transformers = "model_type" in config
        self._seen: dict[str | None, set[bool]] = defaultdict(set)
        for name, tensor in tensors.items():
            bias = tensors.get(name.removesuffix("weight") + "bias")
            shape = tensor.shape
            is_oblong = len(set(shape)) == len(shape) == 2
            if is_oblong and bias is not None and bias.shape in (shape[:1], shape[1:]):
                self.record(name, bias.shape == shape[1:])

    def record(self, name: str, is_transposed: bool) -> None:
        """Note a layer whose orientation is known."""
        self._seen[_conv1d_family(name)].add(is_transposed)

    def is_transposed(self, name: str, is_any_transposed: bool) -> bool | None:
        """Whether a square weight is (in, out), or None if nothing settles it.

        `is_any_transposed` is whether the adapter's config says that some layer is.
        """
        family = _conv1d_family(name)
        seen = self._seen[family]
        if family is not None and seen:
            return (True in seen) if len(seen) == 1 else None
        # The config's flag says nothing about other layers if some `Conv1D` accounts for it.
        is_explained = any(True in each for key, each in self._seen.items() if key is not None)
        if family is None and (is_explained or self._is_of_transformers) and True not in seen:
            return None if is_any_transposed and not is_explained else False
        found = seen | {is_any_transposed}
        return is_any_transposed if len(found) == 1 else None


class BaseWeights:
    """A base checkpoint with its config.json, if any, seen as the model loaded from it.

    `uses_lm_head` says that it is used with a head that predicts tokens, where the config may not.
    """

    def __init__(self, checkpoint: Checkpoint, uses_lm_head: bool = False) -> None:
        self.tensors = {key: tensor for key, tensor in checkpoint.items() if isinstance(key, str)}
        self.config = read_json_beside(checkpoint, CONFIG) or {}
        uses_lm_head = uses_lm_head or has_lm_head(str(self.config.get("architectures")))
        self.ties = TiedWeights(self.tensors, self.config, uses_lm_head)
        self.orientation = Orientation(self.tensors, self.config)
        #: All names, with those that the file leaves out because they are tied.
        self.names = [*self.tensors, *self.ties.implied]
        self._names = _NameIndex(self.names)

    def layout(self, parameter: str) -> ParameterLayout | None:
        """Find a parameter in the file. Raises `MismatchError` if its name is ambiguous."""
        if (name := self._names.find(parameter)) is not None:
            return ParameterLayout({name: None}, self.ties.tensor(name).shape)
        module, _, leaf = parameter.rpartition(".")
        return self._expert_layout(module, _EXPERT_STACKS[leaf]) if leaf in _EXPERT_STACKS else None

    def _expert_layout(self, module: str, layers: tuple[str, ...]) -> ParameterLayout | None:
        """Find a stack of experts that the file has as tensors for each expert."""
        experts: list[list[str]] = []
        for number in count():
            found = [self._names.find(f"{module}.{number}.{each}.weight") for each in layers]
            if not any(found):
                break
            experts.append([name for name in found if name])
        if not experts:
            return None
        shapes = {self.ties.tensor(name).shape for names in experts for name in names}
        if [*map(len, shapes)] != [2] or any(len(names) < len(layers) for names in experts):
            raise MismatchError(f"stacks the experts of {module!r}, which are not all alike")
        ((rows, columns),) = shapes
        parts = {
            name: (number, slice(index * rows, (index + 1) * rows))
            for number, names in enumerate(experts)
            for index, name in enumerate(names)
        }
        return ParameterLayout(parts, (len(experts), len(layers) * rows, columns))
