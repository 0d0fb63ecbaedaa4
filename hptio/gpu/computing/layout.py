"""Where the elements of an operand lie, for each element of the output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hptio.gpu.runtime import Memory
from hptio.tensor import DType, Tensor
from hptio.tensor.cuda_tensor import CudaTensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.expression.compiler import Input
from hptio.tensor.strided import with_ellipsis


def _span(tensor: CudaTensor) -> int:
    """The elements from the first to the last. torch has no negative strides."""
    steps = zip(tensor.data.shape, tensor.data.stride(), strict=True)
    return 1 + sum((int(length) - 1) * int(stride) for length, stride in steps)


def memory_of(tensor: CudaTensor) -> Memory:
    return Memory(tensor.data.data_ptr(), _span(tensor) * tensor.dtype.storage.itemsize, tensor)


class Column(NamedTuple):
    """An operand that is read element by element. The offset and strides count elements."""

    tensor: CudaTensor
    offset: int
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: CudaTensor, leaf: Input, shape: Shape) -> "Column":
        # NumPy works out the view, on bytes that stand for the elements and are never read.
        base = np.empty(1, np.uint8)
        probe = np.lib.stride_tricks.as_strided(base, tensor.shape, tensor.data.stride())
        for seen_as, index in leaf.views:
            probe = np.broadcast_to(probe, seen_as)[with_ellipsis(index)]
        probe = np.broadcast_to(probe, shape)
        return cls(tensor, probe.ctypes.data - base.ctypes.data, probe.strides)

    @property
    def address(self) -> int:
        return memory_of(self.tensor).address + self.offset * self.tensor.dtype.storage.itemsize

    def fetch(self, shape: Shape, places: Array) -> Array:
        """Those for some elements of the output, gathered by torch and not by a kernel of ours."""
        offsets = np.full(places.shape, self.offset, DType.int64.storage)
        for along, stride in zip(np.unravel_index(places, shape or 1), self.strides, strict=False):
            offsets += along * stride
        flat = self.tensor.as_integers.as_strided((_span(self.tensor),), (1,))
        picked = flat[Tensor(offsets).torch().to(flat.device)]
        return Tensor(picked).storage.view(self.tensor.dtype.storage)


def collapsed(shape: Shape, columns: Sequence[Column]) -> list[tuple[int, list[int]]]:
    """As few axes as will do, but at least one: the length of each, and each column's stride."""
    axes: list[tuple[int, list[int]]] = []
    for axis, length in enumerate(shape):
        strides = [column.strides[axis] for column in columns]
        if axes and axes[-1][1] == [stride * length for stride in strides]:
            axes[-1] = axes[-1][0] * length, strides
        elif length > 1:
            axes.append((length, strides))
    return axes or [(1, [1] * len(columns))]
