"""Packed codes, seen as a tensor with one byte for each."""

import math
from collections.abc import Iterable
from functools import cache, reduce
from operator import or_

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import MIB
from hptio.runtime.scratch import Scratch
from hptio.storage.prefetch import Extent
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.expression.running import Streaming
from hptio.tensor.expression.values import Value
from hptio.tensor.strided import boxes, copy_into

LOW_FIRST = (0, 1, 2, 3, 4, 5, 6, 7)


class Reshaped(StoredTensor):
    """The bytes of a tensor in another shape, or as another dtype of the same width."""

    __slots__ = ("inputs",)

    def __init__(self, base: StoredTensor, shape: Shape, dtype: DType | None = None) -> None:
        self.inputs, self.nbytes, self.framework = [base], base.nbytes, base.framework
        self.dtype, self.shape = dtype or base.dtype, shape

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self.inputs[0].read_into(start, out, scratch)


@cache
def _to_bytes(bits: int, order: tuple[int, ...]) -> Streaming:
    """Moves each of the 8 fields at the low end of a word into a byte of its own."""

    def moved(word: Value, field: int, byte: int) -> Value:
        distance = 8 * byte - bits * field
        shifted = word << distance if distance >= 0 else word >> -distance
        result: Value = shifted & ((2**bits - 1) << 8 * byte)
        return result

    return Streaming(
        lambda word: reduce(or_, (moved(word, field, byte) for byte, field in enumerate(order))),
        [DType.uint64],
    )


class Fields(StoredTensor):
    """Each row of `packed` is a little-endian stream of bits, which may end in padding.

    Of every 8 codes, number `i` is field `order[i]`.
    """

    __slots__ = ("_bits", "_packed", "_row_bytes", "_to_bytes")

    def __init__(
        self, packed: StoredTensor, bits: int, shape: Shape, order: tuple[int, ...] = LOW_FIRST
    ) -> None:
        self._packed, self._bits, self._to_bytes = packed, bits, _to_bytes(bits, order)
        self._row_bytes = packed.nbytes // max(math.prod(shape[:-1]), 1)
        self.dtype, self.shape, self.framework = DType.uint8, shape, packed.framework
        self.nbytes = math.prod(shape)

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        packed = self._packed
        return packed.extents(*(at * packed.nbytes // self.nbytes for at in (start, size)))

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        target, length = np.frombuffer(out, np.uint8), self.shape[-1]
        grid, stop = (self.nbytes // length, length), start + len(out)
        for first in range(start, stop, MIB):
            for box in boxes(grid, first, min(first + MIB, stop)):
                rows, columns = range(grid[0])[box[0]], range(length)[(*box, slice(None))[1]]
                part, target = np.split(target, [len(rows) * len(columns)])
                with scratch.borrowed():
                    self._unpack(rows, columns, part.reshape(len(rows), -1), scratch)

    def _unpack(self, rows: range, columns: range, out: Array, scratch: Scratch) -> None:
        packed, bits, item = self._packed, self._bits, self._packed.dtype.storage.itemsize
        # 8 fields fill `bits` bytes, and are handled as one word.
        first, skipped = divmod(columns.start, 8)
        shape = len(rows), -(-columns.stop // 8) - first
        start = rows.start * self._row_bytes + first * bits
        stop = start + (len(rows) - 1) * self._row_bytes + shape[1] * bits
        low, high = start - start % item, min(stop + -stop % item, packed.nbytes)
        data = scratch.take(stop - low + 8)
        packed.read_into(low, data[: high - low], scratch)
        count = math.prod(shape)
        words, codes = scratch.take(8 * count), scratch.take(8 * count)
        overlapping = np.ndarray(shape, "<u8", data, start - low, (self._row_bytes, bits))
        copy_into(np.ndarray(shape, np.uint64, words), overlapping)
        self._to_bytes(codes, [words], count)
        out[...] = np.ndarray((len(rows), 8 * shape[1]), np.uint8, codes)[
            :, skipped : skipped + len(columns)
        ]
