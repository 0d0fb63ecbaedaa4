"""What a rank has to save. Its tree, with descriptions for tensors, goes to the coordinator."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from hptio import _core
from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import callers_tensor
from hptio.checkpoint.tree import Node, Path, dotted, map_tensors
from hptio.compress.settings import Inherited, Settings
from hptio.devices.ring import Rings
from hptio.distributed.shards import Box, Shard, local_shards, shape_of, slices, whole
from hptio.errors import SchemaError
from hptio.runtime.scratch import Scratch
from hptio.schema.encode import Encoder
from hptio.tensor import DType
from hptio.tensor.dtype import Shape
from hptio.tensor.frameworks import Framework
from hptio.tensor.interop import torch_interop

# Replicas up to this size are compared. It covers generators' states and running statistics.
_COMPARED_BYTES = 64 << 10


class Part(NamedTuple):
    box: Box
    #: Which of the rank's local tensors has its values. Tied tensors have the same.
    number: int
    #: Of a small tensor that the rank holds whole.
    crc: int | None


class Held(StoredTensor):
    """A whole tensor, and the parts of it that one rank holds. It has no values."""

    __slots__ = ("parts",)

    def __init__(
        self, dtype: DType, shape: Shape, framework: Framework | None, parts: tuple[Part, ...]
    ) -> None:
        self.dtype, self.shape, self.framework, self.parts = dtype, shape, framework, parts
        self.nbytes = dtype.nbytes(shape)


class _Pending(StoredTensor):
    """A torch tensor, perhaps sharded, that waits until its path is known for a message."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class _ShardEncoder(Encoder):
    def tensor(self, value: Any, framework: Framework, compress: Inherited) -> Node:
        if framework != "torch":
            return super().tensor(value, framework, compress)
        pending = _Pending(value)
        self.settings[pending] = compress.settings
        return pending


class Holdings:
    def __init__(self, state: Any, compress: Inherited) -> None:
        encoder = _ShardEncoder()
        root = encoder.encode(state, compress)
        self._settings, self._rings = encoder.settings, Rings()
        self._numbers: dict[Hashable, int] = {}
        #: By number: a shard of a torch tensor, or any other tensor whole.
        self._locals: list[tuple[Any, Settings]] = []
        self.tree = map_tensors(root, self._describe)

    def piece(self, number: int, box: Box) -> tuple[StoredTensor, Settings]:
        """A box of a local tensor, counted from that tensor's corner."""
        values, settings = self._locals[number]
        if isinstance(values, StoredTensor):
            return values, settings
        return callers_tensor(values[slices(box)], "torch", self._rings), settings

    def _describe(self, path: Path, tensor: StoredTensor) -> Held:
        try:
            if isinstance(tensor, _Pending):
                dtype, shape = DType(tensor.value.dtype), tuple(tensor.value.shape)
                framework: Framework | None = "torch"
                shards = local_shards(tensor.value)
            else:
                dtype, shape, framework = tensor.dtype, tensor.shape, tensor.framework
                shards = [Shard(whole(shape), tensor)] if tensor.nbytes else []
            if dtype.kind == "packed":
                raise TypeError(f"{dtype} is packed, and cannot be cut; view it as uint8")
        except (TypeError, ValueError) as error:
            raise SchemaError(f"cannot save {dotted(path)!r}: {error}") from error
        parts = []
        for box, values in shards:
            number = self._number(values, self._settings[tensor])
            is_compared = shape_of(box) == shape and dtype.nbytes(shape) <= _COMPARED_BYTES
            parts.append(Part(box, number, self._crc(number, box) if is_compared else None))
        return Held(dtype, shape, framework, tuple(parts))

    def _number(self, values: Any, settings: Settings) -> int:
        key = values if isinstance(values, StoredTensor) else torch_interop.identity(values)
        number = self._numbers.setdefault(key, len(self._numbers))
        if number == len(self._locals):
            self._locals.append((values, settings))
        return number

    def _crc(self, number: int, box: Box) -> int:
        tensor, _ = self.piece(number, box)
        return _core.crc32c(tensor.view(0, tensor.nbytes, Scratch()))
