"""What a rank has to save. Its tree, with descriptions for tensors, goes to the coordinator."""

from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import callers_tensor
from hptio.checkpoint.ranges import TASK_BYTES
from hptio.checkpoint.tree import Node, Path, dotted, map_tensors
from hptio.compress.settings import Inherited, Settings
from hptio.errors import SchemaError
from hptio.gpu.ring import Rings
from hptio.runtime import _core, limits
from hptio.runtime.scratch import Scratch
from hptio.schema.children import children_of
from hptio.schema.encode import Encoder
from hptio.tensor import DType
from hptio.tensor.dtype import Shape
from hptio.tensor.frameworks import Framework
from hptio.tensor.interop import torch_interop
from hptio.tensor.interop.torch_shards import Box, Shard, local_shards, shape_of, slices, whole

#: Replicas up to this size, such as generators' states and running statistics, come from one rank.
SMALL_BYTES = 64 << 10


class Part(NamedTuple):
    box: Box
    #: Which of the rank's local tensors has its values. Tied tensors have the same.
    number: int
    #: Of a tensor that the rank holds whole, if it is to be compared with the others'.
    checksums: tuple[int, ...] | None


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


def torch_tensors(value: Any, depth: int = 0) -> Iterator[Any]:
    """Those of a state. No `state_dict` is called, which may be a collective."""
    limits.NESTING.check(depth, "the state")
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from chain(value.parameters(), value.buffers())
    elif isinstance(value, torch.optim.Optimizer):
        yield from torch_tensors(value.param_groups, depth)
    else:
        for child in (children_of(value) or {}).values():
            yield from torch_tensors(child, depth + 1)


def is_sharded(state: Any) -> bool:
    return any(isinstance(each, DTensor | ShardedTensor) for each in torch_tensors(state))


class Holdings:
    def __init__(self, state: Any, compress: Inherited) -> None:
        encoder = _ShardEncoder()
        root = encoder.encode(state, compress)
        self._settings, self._rings = encoder.settings, Rings()
        self._numbers: dict[Hashable, int] = {}
        #: By number: a shard of a torch tensor, or any other tensor whole.
        self._locals: list[tuple[Any, Settings]] = []
        self._is_alone = not dist.is_initialized() or dist.get_world_size() == 1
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
        # Only a DTensor says that its copies are replicas. Others may be each rank's own experts.
        is_declared = isinstance(tensor, _Pending) and isinstance(tensor.value, DTensor)
        is_trusted = self._is_alone or (is_declared and dtype.nbytes(shape) > SMALL_BYTES)
        parts = []
        for box, values in shards:
            number = self._number(values, self._settings[tensor])
            is_compared = shape_of(box) == shape and not is_trusted
            parts.append(Part(box, number, self._checksums(number, box) if is_compared else None))
        return Held(dtype, shape, framework, tuple(parts))

    def _number(self, values: Any, settings: Settings) -> int:
        key = values if isinstance(values, StoredTensor) else torch_interop.identity(values)
        number = self._numbers.setdefault(key, len(self._numbers))
        if number == len(self._locals):
            self._locals.append((values, settings))
        return number

    def _checksums(self, number: int, box: Box) -> tuple[int, ...]:
        (tensor, _), scratch, found = self.piece(number, box), Scratch(), []
        for start in range(0, tensor.nbytes, TASK_BYTES):
            with scratch.borrowed():
                size = min(TASK_BYTES, tensor.nbytes - start)
                found.append(_core.crc32c(tensor.view(start, size, scratch)))
        return tuple(found)
