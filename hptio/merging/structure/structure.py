"""A checkpoint as the model that is loaded from it."""

from itertools import count, takewhile
from typing import Any, NamedTuple

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import SelectedTensor
from hptio.checkpoint.selection import Selection
from hptio.folders.config import CONFIG, read_object
from hptio.merging.structure.names import Names
from hptio.merging.structure.orientation import Orientation
from hptio.merging.structure.ties import Ties, has_head
from hptio.schema.values import MismatchError
from hptio.tensor.dtype import Shape

#: A parameter that stacks all experts, and the layers of each expert whose rows it joins.
_STACKS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}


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
