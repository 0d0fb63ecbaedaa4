"""Slicing a tensor that is not in memory, by reading only the ranges that the slice needs."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from hptio.checkpoint.ranges import TASK_BYTES, TensorSource
from hptio.runtime.lazy import np
from hptio.runtime.memory import Scratch
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import basic_index, bytes_of, copy_into, indexed_shape, with_ellipsis


class Selection(NamedTuple):
    """A strided view of a tensor. The offset and the strides count elements in C order."""

    offset: int
    shape: Shape
    strides: tuple[int, ...]

    @classmethod
    @lru_cache(256)
    def everything(cls, shape: Shape) -> "Selection":
        """The selection of a whole tensor."""
        return cls(0, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def select(self, index: Any) -> "Selection":
        """The part of this selection that a basic index picks."""
        items = with_ellipsis(basic_index(index))
        ellipsis_axes = len(self.shape) - len(items) + items.count(None) + 1
        if ellipsis_axes < 0 or items.count(...) > 1:
            indexed_shape(self.shape, items)  # Raises as NumPy does.
        axes = zip(self.shape, self.strides, strict=True)
        offset, new_axes = self.offset, list[tuple[int, int]]()
        for item in items:
            if item is None:
                new_axes.append((1, 0))
            elif item is ...:
                new_axes += islice(axes, ellipsis_axes)
            else:
                length, stride = next(axes)
                if type(item) is slice:
                    indices = range(length)[item]
                    new_axes.append(
                        (len(indices), indices.step * stride if len(indices) > 1 else 0)
                    )
                    offset += indices.start * stride
                elif -length <= item < length:
                    offset += item % length * stride
                else:
                    indexed_shape(self.shape, items)
        shape, strides = zip(*new_axes, strict=True) if new_axes else ((), ())
        return Selection(offset, shape, strides)

    def transposed(self) -> "Selection":
        """This selection with its last two axes swapped."""
        *shape, rows, columns = self.shape
        *strides, row_stride, column_stride = self.strides
        return Selection(
            self.offset, (*shape, columns, rows), (*strides, column_stride, row_stride)
        )


class Window(NamedTuple):
    """A part of a selection that one range covers with little waste, and the array for it."""

    offset: int
    strides: tuple[int, ...]
    out: Array

    def covered(self) -> tuple[int, int]:
        """The start and the length of that range, in bytes."""
        item = self.out.itemsize
        return self.offset * item, _spans(self.out.shape, self.strides)[0] * item

    def read(self, tensor: TensorSource, scratch: Scratch) -> None:
        """Fill `out` from the tensor."""
        item, out = self.out.itemsize, self.out
        start, size = self.covered()
        if size == out.nbytes and out.flags.c_contiguous:
            return tensor.read_into(start, bytes_of(out), scratch)
        with scratch.borrowed():
            covered = tensor.view(start, size, scratch)
            strides = [stride * item for stride in self.strides]
            copy_into(out, np.ndarray(out.shape, out.dtype, covered, strides=strides))


def _spans(shape: Shape, strides: tuple[int, ...]) -> list[int]:
    """How many elements the whole spans, then one row, and so on down to one element."""
    spans = [1]
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        spans.insert(0, spans[0] + (length - 1) * stride)
    return spans


def windows(tensor: TensorSource, selection: Selection, out: Array) -> Iterator[Window]:
    """Split a selection into windows that are not large, and cover no needless granule."""
    if not out.size:
        return
    item = out.itemsize
    max_elements, granule = max(TASK_BYTES, tensor.granule) // item, tensor.granule // item
    if out.flags.c_contiguous and selection.strides == Selection.everything(out.shape).strides:
        yield from _split_window(
            Window(selection.offset, (1,), out.reshape(-1)), max_elements, granule
        )
        return
    # Walk the tensor forwards and outermost axis first, flipping and transposing `out` to match.
    offset, shape, strides = selection
    offset += sum(
        (length - 1) * stride for length, stride in zip(shape, strides, strict=True) if stride < 0
    )
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    if shape:
        out = np.flip(out, tuple(axis for axis in order if strides[axis] < 0)).transpose(order)
    forwards = tuple(abs(strides[axis]) for axis in order if shape[axis] > 1)
    whole = Window(offset, forwards, out.squeeze())
    if out.flags.c_contiguous and _spans(whole.out.shape, forwards)[0] == out.size:
        whole = Window(offset, (1,), out.reshape(-1))
    yield from _split_window(whole, max_elements, granule)


def _split_window(window: Window, max_elements: int, granule: int) -> Iterator[Window]:
    """Split a window along its first axis, until no part is large or has a long gap."""
    offset, strides, out = window
    spans = _spans(out.shape, strides)
    gaps = [stride - span for stride, span in zip(strides, spans[1:], strict=True)]
    dense = max(gaps, default=0) < granule
    if dense and spans[0] <= max_elements:
        yield window
    elif dense and spans[1] <= max_elements:
        # Cuts fall at multiples of `max_elements` in the tensor, and so between chunks if they can.
        row = 0
        while row < len(out):
            start = offset + row * strides[0]
            count = -(-(max_elements - start % max_elements) // strides[0])
            yield Window(start, strides, out[row : row + count])
            row += count
    else:
        for row in range(len(out)):
            yield from _split_window(
                Window(offset + row * strides[0], strides[1:], out[row, ...]), max_elements, granule
            )
