"""A checkpoint as the model that is loaded from it."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any, NamedTuple

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import SelectedTensor
from hptio.checkpoint.selection import Selection
from hptio.folders.config import CONFIG, Config, read_object
from hptio.merging.structure.names import Names
from hptio.merging.structure.ties import Ties, has_head
from hptio.schema.values import MismatchError
from hptio.tensor.dtype import Shape

#: A parameter that stacks all experts, and the layers of each expert whose rows it joins.
_STACKS = {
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
        whole = Selection.everything(parameter.shape)
        return {
            name: parameter if index is None else SelectedTensor(parameter, whole.select(index))
            for name, index in self.parts.items()
        }

    @property
    def name(self) -> str | None:
        """If one tensor holds all of it."""
        return next((name for name, index in self.parts.items() if index is None), None)


def _family(name: str) -> str | None:
    """Equal for the layers that are named like a `Conv1D`, and lie in one stack of blocks."""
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
                self.note(name, bias.shape == shape[1:])

    def note(self, name: str, is_transposed: bool) -> None:
        self._seen[_family(name)].add(is_transposed)

    def is_transposed(self, name: str, is_any_transposed: bool) -> bool | None:
        """None if nothing settles it. The flag is whether some layer is said to be."""
        family = _family(name)
        seen = self._seen[family]
        if family is not None and seen:
            return True in seen if len(seen) == 1 else None
        is_explained = any(True in each for key, each in self._seen.items() if key is not None)
        if family is None and (is_explained or self._is_of_transformers) and True not in seen:
            return None if is_any_transposed and not is_explained else False
        found = seen | {is_any_transposed}
        return is_any_transposed if len(found) == 1 else None


class Structure:
    """Reads the config.json beside the weights, if there is one.

    `predicts` says that the model is used with a head for tokens, where the config may not.
    """

    def __init__(self, checkpoint: Checkpoint, predicts: bool = False) -> None:
        self.tensors = {key: tensor for key, tensor in checkpoint.items() if isinstance(key, str)}
        self.config = read_object(checkpoint, CONFIG) or {}
        predicts = predicts or has_head(str(self.config.get("architectures")))
        self.ties = Ties(self.tensors, self.config, predicts)
        self.orientation = Orientation(self.tensors, self.config)
        #: With those that the file leaves out because they are tied.
        self.names = [*self.tensors, *self.ties.implied]
        self._names = Names(self.names)

    def layout(self, parameter: str) -> ParameterLayout | None:
        """Raises `MismatchError` if the name could mean several tensors."""
        if (name := self._names.find(parameter)) is not None:
            return ParameterLayout({name: None}, self.ties.tensor(name).shape)
        module, _, leaf = parameter.rpartition(".")
        return self._stack(module, _STACKS[leaf]) if leaf in _STACKS else None

    def _stack(self, module: str, layers: tuple[str, ...]) -> ParameterLayout | None:
        found = (
            [self._names.find(f"{module}.{n}.{each}.weight") for each in layers] for n in count()
        )
        experts = [list(filter(None, names)) for names in takewhile(any, found)]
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
