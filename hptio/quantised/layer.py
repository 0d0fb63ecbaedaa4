"""What a scheme is given, and what it must provide."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.folders.config import CONFIG, read_object, sections
from hptio.formats.common.strided import Bands, view_of
from hptio.quantised.settings import read_settings
from hptio.runtime.scratch import Scratch
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array, Shape

# The models of transformers whose layers of these names hold (in, out), not (out, in).
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp_decoder")
_CONV1D_WEIGHTS = tuple(f".{name}.weight" for name in ("c_attn", "c_proj", "c_fc", "q_attn"))
COMFY_KEY = "_quantization_metadata"
#: Of a part that is read whole, such as a table or a list of lengths.
_MOST_VALUES = 1 << 22


class UnknownError(Exception):
    """Why a weight cannot be expanded."""


class Model:
    """A checkpoint's tensors by name, with what its config says."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.tensors = {name: each for name, each in checkpoint.items() if isinstance(name, str)}
        self.settings = read_settings(checkpoint)
        self.method: str | None = self.settings.get("quant_method")
        #: By role, since a weight's codes and its scales are read side by side.
        self.bands: dict[str, Bands] = defaultdict(Bands)

    @cached_property
    def types(self) -> list[str]:
        parts = sections(read_object(self.checkpoint, CONFIG) or {})
        return [str(part["model_type"]) for part in parts if "model_type" in part]

    @cached_property
    def comfy_layers(self) -> Any:
        return json.loads(self.checkpoint.metadata.get(COMFY_KEY, "{}")).get("layers", {})


@dataclass
class Layer:
    """One weight, and the tensors that it is stored as."""

    model: Model
    weight: str
    #: By role. The weight takes the place of "codes". Not all need be there.
    names: dict[str, str]

    @property
    def parts(self) -> dict[str, StoredTensor]:
        tensors = self.model.tensors
        return {name: tensors[name] for name in self.names.values() if name in tensors}

    def has(self, role: str) -> bool:
        return self.names.get(role) in self.model.tensors

    def part(
        self, role: str, dtypes: Iterable[DType] = DType, shape: Shape | None = None
    ) -> StoredTensor:
        name = self.names[role]
        if (tensor := self.model.tensors.get(name)) is None:
            raise UnknownError(f"{name!r} is missing")
        if tensor.dtype not in dtypes:
            raise UnknownError(f"{name!r} is {tensor.dtype}, not {' or '.join(dtypes)}")
        if shape is not None and tensor.shape != shape:
            raise UnknownError(f"{name!r} has the shape {tensor.shape}, not {shape}")
        return tensor

    def matrix(self, role: str, dtypes: Iterable[DType]) -> StoredTensor:
        if len((tensor := self.part(role, dtypes)).shape) != 2 or not tensor.nbytes:
            raise UnknownError(f"{self.names[role]!r} of shape {tensor.shape} is no matrix")
        return tensor

    def values(self, role: str, dtypes: Iterable[DType], count: int | None = None) -> Array:
        """A small part, read whole and flattened. Floats come as float32."""
        tensor, name = self.part(role, dtypes), self.names[role]
        size = tensor.nbytes // tensor.dtype.storage.itemsize
        if size > _MOST_VALUES or count not in (None, size):
            raise UnknownError(f"{name!r} has {size:,} values, not {count or 'a few'}")
        data = tensor.view(0, tensor.nbytes, Scratch())
        values = Tensor.frombuffer(data, tensor.dtype, (size,))
        is_float = tensor.dtype.kind == "float"
        return (values.astype(DType.float32) if is_float else values).numpy().copy()

    def transposed(self, role: str, tensor: StoredTensor) -> StoredTensor:
        """With the last two axes swapped."""
        layout = Selection.everything(tensor.shape).transposed()
        return view_of(tensor, layout, self.model.bands[role])

    def from_linear(self, weight: StoredTensor) -> StoredTensor:
        """For schemes that turn GPT-2's Conv1D into a linear layer, which is its transpose."""
        if not self.weight.endswith(_CONV1D_WEIGHTS) or len(weight.shape) != 2:
            return weight
        if not self.model.types:
            raise UnknownError("only a model_type in config.json tells whether it is a Conv1D")
        is_conv1d = any(each in _CONV1D_MODELS for each in self.model.types)
        return self.transposed("weight", weight) if is_conv1d else weight


class Scheme(Protocol):
    """A module of this package."""

    @property
    def NAME(self) -> str: ...

    def recognise(self, name: str, model: Model) -> Layer | None:
        """The layer whose codes have this name. Nothing is read or checked yet."""

    def expand(self, layer: Layer) -> StoredTensor:
        """The weight in float32, computed as it is read. Raises `UnknownError`."""


def stem(name: str, leaf: str) -> str | None:
    """What comes before the last segments of a name, if they are `leaf`."""
    return name.removesuffix(leaf) if f".{name}".endswith(f".{leaf}") else None


FLOATS = (DType.float16, DType.bfloat16, DType.float32, DType.float64)
FLOAT8S = tuple(each for each in DType if each.startswith(("float8_e4", "float8_e5")))
INTEGERS = tuple(each for each in DType if each.kind in ("int", "uint"))
