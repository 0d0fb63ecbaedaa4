"""A caller's tensors, on the host or on a GPU, wrapped as `StoredTensor`s for saving."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hptio.checkpoint.stored import StoredTensor
from hptio.checkpoint.tree import Node, Tagged, to_plain
from hptio.runtime.memory import Scratch
from hptio.tensor.frameworks import Framework
from hptio.tensor.interop import torch_interop
from hptio.tensor.strided import bytes_of, gather
from hptio.tensor.tensor import unwrap

if TYPE_CHECKING:
    from hptio.gpu.cuda import DeviceMemory
    from hptio.gpu.decoder import DecodeSteps
    from hptio.gpu.ring import StagingRing, StagingRings


class MemoryTensor(StoredTensor):
    """A tensor of any framework that is in the host's memory, or is copied there."""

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
    """A torch tensor on a GPU, which is downloaded range by range."""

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


def wrap_tensor(value: Any, framework: Framework, rings: StagingRings) -> StoredTensor:
    """A caller's tensor as a `StoredTensor`."""
    if framework == "torch" and (ring := rings.of(value.device)):
        torch_interop.check_dense(value)
        return DeviceTensor(value, ring)
    return MemoryTensor(value, framework)


def scalar_as_tensor(node: Node) -> Node:
    """A NumPy scalar as a tensor of rank 0, and any other node as it is."""
    is_scalar = isinstance(node, Tagged) and node.kind == "scalar"
    return MemoryTensor(to_plain(node), "numpy") if is_scalar else node
