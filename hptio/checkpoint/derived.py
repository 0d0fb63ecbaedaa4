"""Tensors that are in no file, behind the same interface as those that are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from hptio.checkpoint.selection import Selection, Window, windows
from hptio.checkpoint.stored import StoredTensor
from hptio.checkpoint.tree import Node, Tagged, plain
from hptio.errors import CorruptError
from hptio.runtime.lazy import np
from hptio.runtime.memory import Scratch
from hptio.storage.prefetch import Extent
from hptio.tensor import DType
from hptio.tensor.frameworks import Framework
from hptio.tensor.interop import torch_interop
from hptio.tensor.strided import boxes, bytes_of, gather
from hptio.tensor.tensor import unwrap

if TYPE_CHECKING:
    from hptio.gpu.cuda import DeviceMemory
    from hptio.gpu.decoder import DecodeSteps
    from hptio.gpu.ring import StagingRing, StagingRings


class MemoryTensor(StoredTensor):
    """A caller's tensor, on its way into a file."""

    __slots__ = ("_storage",)

    def __init__(self, value: Any, framework: Framework | None) -> None:
        self._storage, self.dtype, self.shape = unwrap(value)
        self.nbytes, self.framework = self._storage.nbytes, framework

    @property
    def memory(self) -> Any:
        return self._storage

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        gather(self._storage, start // self._storage.itemsize, out)

    def view(self, start: int, size: int, scratch: Scratch) -> memoryview:
        storage = self._storage
        if storage.flags.c_contiguous and storage.dtype.isnative:
            return bytes_of(storage)[start : start + size]
        return super().view(start, size, scratch)


class DeviceTensor(StoredTensor):
    """A caller's torch tensor on an accelerator, fetched range by range."""

    __slots__ = ("_ring", "_tensor")

    def __init__(self, value: Any, ring: StagingRing) -> None:
        self._ring, self._tensor = ring, ring.prepare(torch_interop.resolve_lazy(value))
        self.dtype, self.shape = torch_interop.dtype_and_shape(value)
        self.nbytes, self.framework = self.dtype.nbytes(self.shape), "torch"

    @property
    def memory(self) -> Any:
        return self._tensor

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self._ring.download(self._tensor, start, out)

    def plan_on_device(self, start: int, values: DeviceMemory, steps: DecodeSteps) -> None:
        if self._tensor.device == steps.device and self._tensor.is_contiguous():
            from hptio.gpu.decoder import memory_of

            steps.copy_on_device(values, memory_of(self._tensor).part(start, values.size))
        else:
            super().plan_on_device(start, values, steps)


def callers_tensor(value: Any, framework: Framework, rings: StagingRings) -> StoredTensor:
    if framework == "torch" and (ring := rings.of(value.device)):
        torch_interop.check_dense(value)
        return DeviceTensor(value, ring)
    return MemoryTensor(value, framework)


def scalar_as_tensor(node: Node) -> Node:
    """A NumPy scalar as a tensor of rank 0, and any other node as it is."""
    is_scalar = isinstance(node, Tagged) and node.kind == "scalar"
    return MemoryTensor(plain(node), "numpy") if is_scalar else node


class LostTensor(StoredTensor):
    """Stands for a tensor whose file cannot be opened, so that only its name is known."""

    __slots__ = ("why",)

    def __init__(self, why: str) -> None:
        self.why = why
        self.dtype, self.shape, self.nbytes, self.framework = DType.uint8, (1,), 1, None

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        raise CorruptError(self.why)


class SelectedTensor(StoredTensor):
    """A slice or a transpose of another tensor."""

    __slots__ = ("base", "selection")

    def __init__(self, base: StoredTensor, selection: Selection) -> None:
        if base.dtype.kind == "packed":
            raise TypeError(f"{base.dtype} is packed and cannot be sliced or transposed")
        self.base, self.selection = base, selection
        self.dtype, self.shape, self.framework = base.dtype, selection.shape, base.framework
        self.nbytes = self.dtype.nbytes(self.shape)

    @property
    def granule(self) -> int:
        # Every range of a transpose draws on all of the base.
        steps = [abs(stride) for stride in self.selection.strides if stride]
        in_order = steps == sorted(steps, reverse=True)
        return self.base.granule if in_order else self.nbytes

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        for window in self._windows(start, untouched(size)):
            yield from self.base.extents(*window.covered())

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        for window in self._windows(start, out):
            window.read(self.base, scratch)

    def _windows(self, start: int, out: memoryview) -> Iterator[Window]:
        target = np.frombuffer(out, self.dtype.storage)
        first = start // target.itemsize
        for box in boxes(self.shape, first, first + target.size):
            part = self.selection.select(box)
            size = math.prod(part.shape)
            yield from windows(self.base, part, target[:size].reshape(part.shape))
            target = target[size:]


def untouched(size: int) -> memoryview:
    """Room to plan a read with. Pages that are never written cost nothing."""
    return np.empty(size, np.uint8).data
