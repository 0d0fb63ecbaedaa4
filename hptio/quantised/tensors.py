"""The lazy tensors that the schemes are built from: unpacked codes, repeated scales, formulas."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, reduce
from operator import or_
from typing import Any

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import ComputedTensor
from hptio.checkpoint.ranges import MIB
from hptio.quantised.layer import DequantiseError
from hptio.runtime.memory import Scratch
from hptio.storage.prefetch import Extent
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.expression.evaluation import ElementwiseFunction
from hptio.tensor.expression.values import Value, constant, take
from hptio.tensor.strided import boxes, copy_into

_LOW_FIRST = (0, 1, 2, 3, 4, 5, 6, 7)


class Reshaped(StoredTensor):
    """The bytes of a tensor in another shape, or as another dtype of the same width."""

    __slots__ = ("inputs",)

    def __init__(self, base: StoredTensor, shape: Shape, dtype: DType | None = None) -> None:
        self.inputs, self.nbytes, self.framework = [base], base.nbytes, base.framework
        self.dtype, self.shape = dtype or base.dtype, shape

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self.inputs[0].read_into(start, out, scratch)


@cache
def _compile_unpack(bits: int, order: tuple[int, ...]) -> ElementwiseFunction:
    """Compile a function that moves each of a word's 8 lowest bit fields into a byte of its own."""

    def move(word: Value, field: int, byte: int) -> Any:
        distance = 8 * byte - bits * field
        shifted = word << distance if distance >= 0 else word >> -distance
        return shifted & ((2**bits - 1) << 8 * byte)

    return ElementwiseFunction(
        lambda word: reduce(or_, (move(word, field, byte) for byte, field in enumerate(order))),
        [DType.uint64],
    )


class UnpackedCodes(StoredTensor):
    """Bit-packed codes, seen as a uint8 tensor with one byte for each.

    Each row of `packed` is a little-endian stream of bits, which may end in padding. Of every
    8 codes, number `i` is in the bit field `order[i]`.
    """

    __slots__ = ("_bits", "_packed", "_row_bytes", "_unpack")

    def __init__(
        self, packed: StoredTensor, bits: int, shape: Shape, order: tuple[int, ...] = _LOW_FIRST
    ) -> None:
        self._packed, self._bits, self._unpack = packed, bits, _compile_unpack(bits, order)
        self._row_bytes = packed.nbytes // max(math.prod(shape[:-1]), 1)
        self.dtype, self.shape, self.framework = DType.uint8, shape, packed.framework
        self.nbytes = math.prod(shape)

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        packed = self._packed
        return packed.extents(*(at * packed.nbytes // self.nbytes for at in (start, size)))

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        target, width = np.frombuffer(out, np.uint8), self.shape[-1]
        height, stop = self.nbytes // width, start + len(out)
        for first in range(start, stop, MIB):
            for box in boxes((height, width), first, min(first + MIB, stop)):
                rows = range(height)[box[0]]
                columns = range(width)[box[1]] if len(box) > 1 else range(width)
                part, target = np.split(target, [len(rows) * len(columns)])
                with scratch.borrowed():
                    self._read_box(rows, columns, part.reshape(len(rows), -1), scratch)

    def _read_box(self, rows: range, columns: range, out: Array, scratch: Scratch) -> None:
        packed, bits, item = self._packed, self._bits, self._packed.dtype.storage.itemsize
        # 8 codes fill `bits` bytes, and are handled as one word.
        first_word, skipped = divmod(columns.start, 8)
        shape = len(rows), -(-columns.stop // 8) - first_word
        start = rows.start * self._row_bytes + first_word * bits
        stop = start + (len(rows) - 1) * self._row_bytes + shape[1] * bits
        # Reads must cover whole elements of the packed tensor.
        low, high = start - start % item, min(stop + -stop % item, packed.nbytes)
        data = scratch.take(stop - low + 8)
        packed.read_into(low, data[: high - low], scratch)
        count = math.prod(shape)
        words, codes = scratch.take(8 * count), scratch.take(8 * count)
        overlapping = np.ndarray(shape, "<u8", data, start - low, (self._row_bytes, bits))
        copy_into(np.ndarray(shape, np.uint64, words), overlapping)
        self._unpack(codes, [words], count)
        whole_words = np.ndarray((len(rows), 8 * shape[1]), np.uint8, codes)
        out[...] = whole_words[:, skipped : skipped + len(columns)]


def block_counts(shape: Shape, block: Shape) -> Shape:
    """Give how many blocks cover each axis, which is the shape of the scales."""
    return tuple(-(-length // side) for length, side in zip(shape, block, strict=True))


def trailing_block(shape: Shape, *sides: int) -> Shape:
    """Give the block that has these sides in the last axes of `shape`, and 1 in the others."""
    return ((1,) * len(shape) + sides)[len(sides) :]


def _possible_sides(length: int, blocks: int) -> set[int]:
    """Give the plausible sides of a block: an even split, or a power of two with a short end."""
    if blocks in (1, length):
        return {length // blocks}
    sides = {1 << n for n in range(length.bit_length()) if -(-length // (1 << n)) == blocks}
    if blocks and length % blocks == 0:
        sides.add(length // blocks)
    return sides


def infer_block(weight: Shape, scale: Shape, stated: Iterable[Shape] = ()) -> Shape:
    """Find the block that shares a scale: the `stated` one that fits, or the only one possible."""
    if 0 in weight or math.prod(scale) == 1:
        return tuple(max(length, 1) for length in weight)
    misfit = DequantiseError(f"a scale of shape {scale} does not fit the shape {weight}")
    if set(scale[len(weight) :]) == {1}:  # kohya's trainers add an axis of length 1.
        scale = scale[: len(weight)]
    if len(scale) > len(weight) or (len(scale) < len(weight) and scale != weight[: len(scale)]):
        raise misfit
    counts = scale + (1,) * (len(weight) - len(scale))
    blocks = {tuple(map(min, trailing_block(weight, *sides), weight)) for sides in stated}
    fitting = [block for block in blocks if block_counts(weight, block) == counts]
    if len(fitting) > 1:
        raise DequantiseError(f"the config has several blocks that fit: {sorted(fitting)}")
    if fitting:
        return fitting[0]
    sides = [_possible_sides(length, count) for length, count in zip(weight, counts, strict=True)]
    if not all(sides):
        raise misfit
    # Prefer a square block, unless an axis has a single block and so says nothing about its side.
    if len(sides) > 1 and 1 not in counts[-2:]:
        square = sides[-1] & sides[-2]
        if len(square) == 1:
            sides[-2:] = square, square
    if any(len(options) > 1 for options in sides):
        raise DequantiseError(
            f"the shapes {weight} and {scale} leave the size of a block open; state it as "
            "quantization_config.weight_block_size in config.json"
        )
    return tuple(min(options) for options in sides)


class PerElement(StoredTensor):
    """Scales or zero points, of which each block has one, repeated to the shape of the weight.

    `groups`, if given, has each column's index into the last axis of `values`.
    """

    __slots__ = ("_block", "_groups", "_values")

    def __init__(
        self, values: StoredTensor, shape: Shape, block: Shape, groups: Array | None = None
    ) -> None:
        self._values, self._block, self._groups = values, block, groups
        self.dtype, self.shape, self.framework = values.dtype, shape, None
        self.nbytes = values.dtype.nbytes(shape)

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        values = self._values
        first, end = (at * values.nbytes // self.nbytes for at in (start, start + size))
        return values.extents(first, end - first) if end > first else ()

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        target = np.frombuffer(out, self.dtype.storage)
        shape, block = self.shape or (1,), self._block or (1,)
        first, counts = start // target.itemsize, block_counts(shape, block)
        for box in boxes(shape, first, first + target.size):
            padded = (*box, *[slice(None)] * (len(shape) - len(box)))
            spans = [range(length)[part] for part, length in zip(padded, shape, strict=True)]
            part, target = np.split(target, [math.prod(map(len, spans))])
            with scratch.borrowed():
                part[...] = self._read_box(spans, block, counts, scratch).reshape(-1)

    def _read_box(self, spans: list[range], block: Shape, counts: Shape, scratch: Scratch) -> Array:
        """Give the values for the elements in `spans`, which has a range for each axis."""
        blocks = [
            range(span.start // side, span[-1] // side + 1)
            for span, side in zip(spans, block, strict=True)
        ]
        if self._groups is not None:
            counts, blocks[-1] = self._values.shape, range(self._values.shape[-1])
        # In C order, the values of one box lie in one short run.
        item, lengths = self.dtype.storage.itemsize, [len(each) for each in blocks]
        low = int(np.ravel_multi_index([each.start for each in blocks], counts))
        run = self._values.view(low * item, math.prod(lengths) * item, scratch)
        part: Array = np.ndarray(lengths, self.dtype.storage, run)
        for axis in reversed(range(len(spans))):
            span, side = spans[axis], block[axis]
            if self._groups is not None and axis == len(spans) - 1:
                part = part.take(self._groups[span.start : span.stop], axis)
            elif side > 1:
                edges = side * np.arange(blocks[axis].start, blocks[axis].stop + 1)
                part = part.repeat(np.diff(edges.clip(span.start, span.stop)), axis)
        return part


class _Dequantised(ComputedTensor):
    """A formula's result. It need not be read whole, since its transposed inputs are cached."""

    __slots__ = ()

    @property
    def granule(self) -> int:
        return min(super().granule, 8 * MIB)


@lru_cache(64)
def _compile(
    formula: Callable[..., Any], dtypes: tuple[DType, ...], table: bytes, *numbers: float
) -> ElementwiseFunction:
    def traced(*inputs: Value) -> Any:
        values = [each.astype(DType.float32) for each in inputs]
        if table:
            values[0] = take(constant(Tensor(np.frombuffer(table, np.float32).copy())), inputs[0])
        return formula(*values, *numbers)

    return ElementwiseFunction(traced, dtypes)


def in_float32(
    formula: Callable[..., Any],
    tensors: Sequence[StoredTensor],
    *numbers: float,
    table: Array | None = None,
) -> StoredTensor:
    """Give `formula(*tensors, *numbers)`, computed as it is read.

    With a lookup `table`, the first tensor holds indices into that.
    """
    dtypes, entries = tuple(each.dtype for each in tensors), b"" if table is None else bytes(table)
    return _Dequantised(_compile(formula, dtypes, entries, *numbers), tensors)
