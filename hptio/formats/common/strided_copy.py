"""Strided copies, described by plain integers, and how to follow one through a reshape."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hptio.checkpoint.selection import Selection
from hptio.tensor.dtype import Array, Shape


class Axis(NamedTuple):
    """One axis of a strided copy."""

    length: int
    #: In elements, where they are read and where they are written.
    stride: int
    out_stride: int


class StridedCopy(NamedTuple):
    """A copy from a tensor, starting at element `offset`, to a buffer, starting at element `at`.

    Its axes are longer than 1, and in falling order of their strides, which are positive.
    """

    offset: int
    at: int
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, offset: int, at: int, axes: Iterable[tuple[int, int, int]]) -> "StridedCopy":
        """Make a copy from any axes: drop, flip, sort and merge them into the normal form."""
        forwards = []
        for length, stride, out_stride in axes:
            if length > 1 and stride < 0:
                offset, at = offset + (length - 1) * stride, at + (length - 1) * out_stride
                forwards.append((-stride, -out_stride, length))
            elif length > 1:
                forwards.append((stride, out_stride, length))
        joined: list[Axis] = []
        for stride, out_stride, length in sorted(forwards, reverse=True):
            if joined and joined[-1][1:] == (length * stride, length * out_stride):
                length *= joined.pop().length
            joined.append(Axis(length, stride, out_stride))
        return cls(offset, at, tuple(joined))

    @classmethod
    def run(cls, offset: int, size: int) -> "StridedCopy":
        """Make the copy of `size` consecutive elements."""
        return cls.of(offset, 0, [(size, 1, 1)])

    @classmethod
    def of_selection(cls, selection: Selection) -> "StridedCopy":
        """Make the copy that writes a selection in C order."""
        out_strides = Selection.everything(selection.shape).strides
        axes = zip(selection.shape, selection.strides, out_strides, strict=True)
        return cls.of(selection.offset, 0, axes)

    @property
    def size(self) -> int:
        return math.prod([axis.length for axis in self.axes])

    @property
    def span(self) -> int:
        """The number of elements from the first that it reads to the last."""
        return 1 + sum([(length - 1) * stride for length, stride, _ in self.axes])

    @property
    def is_run(self) -> bool:
        """Whether it reads and writes consecutive elements."""
        return all(axis[1:] == (1, 1) for axis in self.axes)

    @property
    def writes_run(self) -> bool:
        """Whether it writes consecutive elements, wherever it reads them."""
        return StridedCopy.of(0, 0, [(length, out, out) for length, _, out in self.axes]).is_run

    @property
    def source(self) -> Selection:
        lengths, strides = [axis.length for axis in self.axes], [axis.stride for axis in self.axes]
        return Selection(self.offset, tuple(lengths), tuple(strides))

    def target(self, out: Array) -> Array:
        """Give the view of a contiguous array that it writes to."""
        lengths = [axis.length for axis in self.axes]
        strides = [axis.out_stride * out.itemsize for axis in self.axes]
        return np.ndarray(lengths, out.dtype, out, self.at * out.itemsize, strides)

    def through(self, start: int, position: Callable[[int], int]) -> "StridedCopy":
        """Give the same copy from a tensor that has element n at `start + position(n)`.

        `position` must be linear over this copy, which `split_at_rows` ensures.
        """
        axes = [(length, position(stride), out) for length, stride, out in self.axes]
        return StridedCopy.of(start + position(self.offset), self.at, axes)

    def first_block(self) -> "StridedCopy":
        """Give the copy of its first block: the inner axes, from the first written out of order."""
        steps = [axis.out_stride for axis in self.axes]
        first = 0
        while first < len(steps) and steps[first] >= max(map(abs, steps[first:])):
            first += 1
        return self._replace(axes=self.axes[first:])

    def last_column(self, row: int) -> int:
        """Give the last column that it reads, in rows of this length: `row` or more if it wraps."""
        return self.offset % row + sum([(n - 1) * (stride % row) for n, stride, _ in self.axes])

    def split(self, row: int, end: int) -> list["StridedCopy"]:
        """Split a copy that crosses the column `end`, in rows of this length, into smaller ones."""
        axis = max(self.axes, key=lambda each: each.stride % row)
        others = [each for each in self.axes if each is not axis]
        length, stride, out_stride = axis
        step, period = stride % row, row // math.gcd(row, stride)
        first_reach = self.last_column(row) - (length - 1) * step
        count = max(1, (end - 1 - first_reach) // step + 1)
        head = [(count, stride, out_stride)]
        if length > period and (count == period or row % step):
            # The columns repeat, so that whole periods make one more axis.
            count = length - length % period
            head = [(count // period, stride * period, out_stride * period), (period, *axis[1:])]
        # Not by `of`, which would join those two axes again.
        axes = [*others, *(Axis(*each) for each in head if each[0] > 1)]
        copies = [self._replace(axes=tuple(axes))]
        if count < length:
            rest = [Axis(length - count, stride, out_stride)] if length - count > 1 else []
            offset, at = self.offset + count * stride, self.at + count * out_stride
            copies.append(StridedCopy(offset, at, (*others, *rest)))
        return copies


@lru_cache(1024)  # The layers of a model ask for the same splits.
def split_at_rows(copy: StridedCopy, shape: Shape) -> tuple[StridedCopy, ...]:
    """Split a copy until none of its axes wraps around the end of an axis of this shape."""
    rows = Selection.everything(shape).strides[-2::-1]
    waiting, copies = [copy], []
    while waiting:
        copy = waiting.pop()
        if row := next((row for row in rows if copy.last_column(row) >= row), 0):
            waiting += reversed(copy.split(row, row))
        else:
            copies.append(copy)
    return tuple(copies)
