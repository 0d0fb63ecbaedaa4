"""NumPy's basic indexing over a tensor that is not in memory."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from hptio.checkpoint.ranges import TASK_BYTES, Ranges
from hptio.runtime.lazy import np
from hptio.runtime.memory import Scratch
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import basic_index, bytes_of, copy_into, indexed_shape, with_ellipsis


class Selection(NamedTuple):
    """Elements of a tensor in C order: where the first lies, and each axis's length and stride."""

    offset: int
    shape: Shape
    strides: tuple[int, ...]

    @classmethod
    @lru_cache(256)
    def everything(cls, shape: Shape) -> "Selection":
        return cls(0, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def select(self, index: Any) -> "Selection":
        items = with_ellipsis(basic_index(index))
        skipped = len(self.shape) - len(items) + items.count(None) + 1
        if skipped < 0 or items.count(...) > 1:
            indexed_shape(self.shape, items)  # Raises as NumPy does.
        axes = zip(self.shape, self.strides, strict=True)
        offset, kept = self.offset, list[tuple[int, int]]()
        for item in items:
            if item is None:
                kept.append((1, 0))
            elif item is ...:
                kept += islice(axes, skipped)
            else:
                length, stride = next(axes)
                if type(item) is slice:
                    chosen = range(length)[item]
                    kept.append((len(chosen), chosen.step * stride if len(chosen) > 1 else 0))
                    offset += chosen.start * stride
                elif -length <= item < length:
                    offset += item % length * stride
                else:
                    indexed_shape(self.shape, items)
        shape, strides = zip(*kept, strict=True) if kept else ((), ())
        return Selection(offset, shape, strides)

    def transposed(self) -> "Selection":
        """With the last two axes swapped."""
        *shape, rows, columns = self.shape
        *strides, row_stride, column_stride = self.strides
        return Selection(
            self.offset, (*shape, columns, rows), (*strides, column_stride, row_stride)
        )


class Window(NamedTuple):
    """A selection that one range covers without waste, and the array that it is to fill."""

    offset: int
    strides: tuple[int, ...]
    out: Array

    def covered(self) -> tuple[int, int]:
        """The start and the length of that range, in bytes."""
        item = self.out.itemsize
        return self.offset * item, _spans(self.out.shape, self.strides)[0] * item

    def read(self, tensor: Ranges, scratch: Scratch) -> None:
        item, out = self.out.itemsize, self.out
        start, size = self.covered()
        if size == out.nbytes and out.flags.c_contiguous:
            return tensor.read_into(start, bytes_of(out), scratch)
        with scratch.borrowed():
            covered = tensor.view(start, size, scratch)
            strides = [stride * item for stride in self.strides]
            copy_into(out, np.ndarray(out.shape, out.dtype, covered, strides=strides))


def _spans(shape: Shape, strides: tuple[int, ...]) -> list[int]:
    """The elements from first to last of the whole, of one row, and so on down to one element."""
    spans = [1]
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        spans.insert(0, spans[0] + (length - 1) * stride)
    return spans


def windows(tensor: Ranges, selection: Selection, out: Array) -> Iterator[Window]:
    """Cut a selection so that no window is large, or covers a granule that it does not need."""
    if not out.size:
        return
    item = out.itemsize
    most, granule = max(TASK_BYTES, tensor.granule) // item, tensor.granule // item
    if out.flags.c_contiguous and selection.strides == Selection.everything(out.shape).strides:
        yield from _cut(Window(selection.offset, (1,), out.reshape(-1)), most, granule)
        return
    # Walk the tensor forwards and outermost axis first, turning `out` to match.
    offset, shape, strides = selection
    offset += sum(
        (length - 1) * stride for length, stride in zip(shape, strides, strict=True) if stride < 0
    )
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    out = (
        np.flip(out, tuple(axis for axis in order if strides[axis] < 0)).transpose(order)
        if shape
        else out
    )
    forwards = tuple(abs(strides[axis]) for axis in order if shape[axis] > 1)
    whole = Window(offset, forwards, out.squeeze())
    if out.flags.c_contiguous and _spans(whole.out.shape, forwards)[0] == out.size:
        whole = Window(offset, (1,), out.reshape(-1))
    yield from _cut(whole, most, granule)


def _cut(window: Window, most: int, granule: int) -> Iterator[Window]:
    offset, strides, out = window
    spans = _spans(out.shape, strides)
    gaps = [stride - span for stride, span in zip(strides, spans[1:], strict=True)]
    dense = max(gaps, default=0) < granule
    if dense and spans[0] <= most:
        yield window
    elif dense and spans[1] <= most:
        # Cuts fall where the tensor reaches a multiple of `most`, between two chunks if they can.
        row = 0
        while row < len(out):
            start = offset + row * strides[0]
            count = -(-(most - start % most) // strides[0])
            yield Window(start, strides, out[row : row + count])
            row += count
    else:
        for row in range(len(out)):
            yield from _cut(
                Window(offset + row * strides[0], strides[1:], out[row, ...]), most, granule
            )
