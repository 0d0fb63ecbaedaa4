"""Scales and zero points: which block of a weight each belongs to."""

import math
from collections.abc import Iterable

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.quantised.layer import UnknownError
from hptio.runtime.scratch import Scratch
from hptio.storage.prefetch import Extent
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import boxes


def grid_of(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-length // side) for length, side in zip(shape, block, strict=True))


def last_axes(shape: Shape, *sides: int) -> Shape:
    """The block that has these sides in the last axes, and 1 in the others."""
    return ((1,) * len(shape) + sides)[len(sides) :]


class Spread(StoredTensor):
    """A value for each element of a weight, from one for each block.

    With `groups`, which has one for each column, those say where along the last axis to look.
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
        first = start // target.itemsize
        for box in boxes(shape, first, first + target.size):
            padded = (*box, *[slice(None)] * (len(shape) - len(box)))
            spans = [range(length)[part] for part, length in zip(padded, shape, strict=True)]
            part, target = np.split(target, [math.prod(map(len, spans))])
            with scratch.borrowed():
                part[...] = self._box(spans, block, grid_of(shape, block), scratch).reshape(-1)

    def _box(self, spans: list[range], block: Shape, grid: Shape, scratch: Scratch) -> Array:
        cells = [
            range(span.start // side, span[-1] // side + 1)
            for span, side in zip(spans, block, strict=True)
        ]
        if self._groups is not None:
            grid, cells[-1] = self._values.shape, range(self._values.shape[-1])
        # In C order, the values of one box lie in one short run.
        item, lengths = self.dtype.storage.itemsize, [len(each) for each in cells]
        low = int(np.ravel_multi_index([each.start for each in cells], grid))
        run = self._values.view(low * item, math.prod(lengths) * item, scratch)
        part: Array = np.ndarray(lengths, self.dtype.storage, run)
        for axis in reversed(range(len(spans))):
            span, side = spans[axis], block[axis]
            if self._groups is not None and axis == len(spans) - 1:
                part = part.take(self._groups[span.start : span.stop], axis)
            elif side > 1:
                edges = side * np.arange(cells[axis].start, cells[axis].stop + 1)
                part = part.repeat(np.diff(edges.clip(span.start, span.stop)), axis)
        return part


def _sides(length: int, blocks: int) -> set[int]:
    """The plausible sides of a block: an even share, or a power of two with a short last block."""
    if blocks in (1, length):
        return {length // blocks}
    options = {length // blocks} if blocks and length % blocks == 0 else set()
    return options | {
        1 << n for n in range(length.bit_length()) if -(-length // (1 << n)) == blocks
    }


def block_shape(weight: Shape, scale: Shape, stated: Iterable[Shape] = ()) -> Shape:
    """The one among the `stated` that fits, or else the only one that the shapes allow."""
    if 0 in weight or math.prod(scale) == 1:
        return tuple(max(length, 1) for length in weight)
    misfit = UnknownError(f"a scale of shape {scale} does not fit the shape {weight}")
    if set(scale[len(weight) :]) == {1}:  # As kohya's trainers keep those of a row's blocks.
        scale = scale[: len(weight)]
    if len(scale) > len(weight) or (len(scale) < len(weight) and scale != weight[: len(scale)]):
        raise misfit
    grid = scale + (1,) * (len(weight) - len(scale))
    blocks = {tuple(map(min, last_axes(weight, *sides), weight)) for sides in stated}
    if len(fitting := [block for block in blocks if grid_of(weight, block) == grid]) > 1:
        raise UnknownError(f"the config has several blocks that fit: {sorted(fitting)}")
    if fitting:
        return fitting[0]
    sides = [_sides(length, count) for length, count in zip(weight, grid, strict=True)]
    if not all(sides):
        raise misfit
    # An axis with a single block says nothing about that block's side.
    if len(sides) > 1 and 1 not in grid[-2:] and len(square := sides[-1] & sides[-2]) == 1:
        sides[-2:] = square, square
    if any(len(options) > 1 for options in sides):
        raise UnknownError(
            f"the shapes {weight} and {scale} leave the size of a block open; state it as "
            "quantization_config.weight_block_size in config.json"
        )
    return tuple(min(options) for options in sides)
