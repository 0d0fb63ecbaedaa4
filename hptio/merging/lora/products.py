"""The tensors that an adapter stands for, computed range by range."""

import math
import threading
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.runtime.scratch import Scratch
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import boxes

#: Stacks of matrices, whose products are the stack's changes.
Factors: TypeAlias = tuple[Array, Array]
_STEP = 1 << 18


def floats(tensor: StoredTensor) -> Array:
    return tensor.select(...).astype(DType.float32).numpy()


def factors(a: StoredTensor, b: StoredTensor, experts: int, is_transposed: bool) -> Factors:
    """In PEFT's B the expert changes fastest, and in its A the rank."""
    rank = a.shape[0] // experts
    left = floats(b).reshape(b.shape[0], rank, experts).transpose(2, 0, 1)
    right = floats(a).reshape(experts, rank, math.prod(a.shape[1:]))
    if is_transposed:
        left, right = right.mT, left.mT
    # A tied head and its table must come out the same to the bit, and BLAS goes by the layout.
    return np.ascontiguousarray(left), np.ascontiguousarray(right)


class _Float32(StoredTensor):
    __slots__ = ()

    def __init__(self, shape: Shape) -> None:
        self.dtype, self.shape, self.framework = DType.float32, shape, None
        self.nbytes = self.dtype.nbytes(shape)


class Product(_Float32):
    __slots__ = ("_factors", "_scale")

    def __init__(self, factors: Callable[[], Factors], scale: float, shape: Shape) -> None:
        super().__init__(shape)
        self._factors, self._scale = factors, scale

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        target, (left, right) = np.frombuffer(out, np.float32), self._factors()
        stack = (*left.shape[:2], right.shape[2])
        for box in boxes(stack, start // 4, start // 4 + target.size):
            experts, rows, columns = (*box, slice(None), slice(None))[:3]
            part = left[experts, rows] @ right[experts, :, columns]
            np.multiply(part.reshape(-1), self._scale, out=target[: part.size])
            target = target[part.size :]


class Gains(_Float32):
    """DoRA: for each element of a float32 weight, its output's magnitude over its norm."""

    __slots__ = ("_by_column", "_gains", "_lock", "_magnitudes", "_matrix", "inputs")
    inputs: list[StoredTensor]

    def __init__(self, weight: StoredTensor, magnitudes: StoredTensor, by_column: bool) -> None:
        super().__init__(weight.shape)
        self.inputs, self._magnitudes, self._by_column = [weight], magnitudes, by_column
        self._matrix = weight.shape[0], math.prod(weight.shape[1:])
        self._gains: Array | None = None
        self._lock = threading.Lock()

    def _measured(self, scratch: Scratch) -> Array:
        rows, columns = self._matrix
        squares, step = np.zeros(self._matrix[self._by_column]), max(1, _STEP // columns)
        for row in range(0, rows, step):
            with scratch.borrowed():
                size = 4 * columns * min(step, rows - row)
                data = self.inputs[0].view(4 * columns * row, size, scratch)
                part = np.square(np.frombuffer(data, np.float32).reshape(-1, columns), dtype=float)
            if self._by_column:
                squares += part.sum(0)
            else:
                squares[row : row + step] = part.sum(1)
        gains = (floats(self._magnitudes).reshape(-1) / np.sqrt(squares)).astype(np.float32)
        return np.broadcast_to(gains if self._by_column else gains[:, None], self._matrix)

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        with self._lock:
            if self._gains is None:
                self._gains = self._measured(scratch)
        target = np.frombuffer(out, np.float32)
        for box in boxes(self._matrix, start // 4, start // 4 + target.size):
            gains = self._gains[box]
            target[: gains.size].reshape(gains.shape)[...] = gains
            target = target[gains.size :]


class WithRows(_Float32):
    """A float32 table, some of whose rows are replaced."""

    __slots__ = ("_indices", "_rows", "inputs")
    inputs: list[StoredTensor]

    def __init__(self, table: StoredTensor, indices: list[int], rows: StoredTensor) -> None:
        super().__init__(table.shape)
        self.inputs, self._indices, self._rows = [table], np.array(indices, np.int64), rows

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self.inputs[0].read_into(start, out, scratch)
        size = 4 * self.shape[1]
        places = self._indices * size - start
        for number in np.flatnonzero((places > -size) & (places < len(out))).tolist():
            first, last = max(int(places[number]), 0), min(int(places[number]) + size, len(out))
            skipped = first - int(places[number])
            self._rows.read_into(number * size + skipped, out[first:last], scratch)
