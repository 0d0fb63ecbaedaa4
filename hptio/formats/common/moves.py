"""Strided copies as plain integers, and how to follow them through a reshape."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hptio.checkpoint.selection import Selection
from hptio.tensor.dtype import Array, Shape


class Axis(NamedTuple):
    length: int
    #: In elements, where they are read and where they are written.
    stride: int
    out_stride: int


class Move(NamedTuple):
    """Copies elements of a tensor from `offset` on, to a buffer from `at` on.

    Its axes are longer than 1, and in falling order of their strides, which are positive.
    """

    offset: int
    at: int
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, offset: int, at: int, axes: Iterable[tuple[int, int, int]]) -> "Move":
        """In the usual form, with neighbouring axes joined where they can be."""
        forwards = []
        for length, stride, out_stride in axes:
            if length > 1 and stride < 0:
                offset, at = offset + (length - 1) * stride, at + (length - 1) * out_stride
                forwards.append((-stride, -out_stride, length))
            elif length > 1:
                forwards.append((stride, out_stride, length))
        joined: list[Axis] = []
        for stride, out_stride, length in sorted(forwards, reverse=True):
            follows = joined and joined[-1][1:] == (length * stride, length * out_stride)
            joined.append(
                Axis(length * (joined.pop().length if follows else 1), stride, out_stride)
            )
        return cls(offset, at, tuple(joined))

    @classmethod
    def run(cls, offset: int, size: int) -> "Move":
        return cls.of(offset, 0, [(size, 1, 1)])

    @classmethod
    def filling(cls, selection: Selection) -> "Move":
        """The one that gives a selection in C order."""
        out_strides = Selection.everything(selection.shape).strides
        axes = zip(selection.shape, selection.strides, out_strides, strict=True)
        return cls.of(selection.offset, 0, axes)

    @property
    def size(self) -> int:
        return math.prod([axis.length for axis in self.axes])

    @property
    def span(self) -> int:
        """The elements from the first that it reads to the last."""
        return 1 + sum([(length - 1) * stride for length, stride, _ in self.axes])

    @property
    def is_run(self) -> bool:
        return all(axis[1:] == (1, 1) for axis in self.axes)

    @property
    def source(self) -> Selection:
        lengths, strides = [axis.length for axis in self.axes], [axis.stride for axis in self.axes]
        return Selection(self.offset, tuple(lengths), tuple(strides))

    def target(self, out: Array) -> Array:
        """Its place in a contiguous array."""
        lengths = [axis.length for axis in self.axes]
        strides = [axis.out_stride * out.itemsize for axis in self.axes]
        return np.ndarray(lengths, out.dtype, out, self.at * out.itemsize, strides)

    def through(self, start: int, position: Callable[[int], int]) -> "Move":
        """The same copy from a tensor that has element n at `start + position(n)`.

        `position` must be linear over this move, which `within_rows` sees to.
        """
        axes = [(length, position(stride), out) for length, stride, out in self.axes]
        return Move.of(start + position(self.offset), self.at, axes)

    def shuffled(self) -> "Move":
        """Its first block: the inner axes, from the first that is written out of order."""
        steps = [axis.out_stride for axis in self.axes]
        first = 0
        while first < len(steps) and steps[first] >= max(map(abs, steps[first:])):
            first += 1
        return self._replace(axes=self.axes[first:])

    def last_column(self, row: int) -> int:
        """Where it ends in rows of this length. Past their end, if it wraps around."""
        return self.offset % row + sum([(n - 1) * (stride % row) for n, stride, _ in self.axes])

    def cut(self, row: int, end: int) -> list["Move"]:
        """Smaller moves for one that crosses the column `end`, in rows of this length."""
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
        moves = [self._replace(axes=tuple(axes))]
        if count < length:
            rest = [Axis(length - count, stride, out_stride)] if length - count > 1 else []
            offset, at = self.offset + count * stride, self.at + count * out_stride
            moves.append(Move(offset, at, (*others, *rest)))
        return moves


@lru_cache(1024)  # Every layer asks the same.
def within_rows(move: Move, shape: Shape) -> tuple[Move, ...]:
    """Cut a move until none of its axes wraps around the end of an axis of this shape."""
    rows = Selection.everything(shape).strides[-2::-1]
    waiting, moves = [move], []
    while waiting:
        move = waiting.pop()
        if row := next((row for row in rows if move.last_column(row) >= row), 0):
            waiting += reversed(move.cut(row, row))
        else:
            moves.append(move)
    return tuple(moves)
