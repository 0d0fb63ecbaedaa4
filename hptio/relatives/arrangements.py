"""Finds the reshape and permutation of axes that turns one array into another."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, chain, islice, permutations
from operator import mul
from typing import NamedTuple, TypeAlias

import numpy as np

from hptio.tensor.dtype import Array, Shape

Axes: TypeAlias = tuple[tuple[int, ...], ...]
#: A run of the target's elements: the target's axis, a length, and a stride in the source.
_Run: TypeAlias = tuple[int, int, int]

# Only an array that is mostly one value comes near these.
_MOST_STEPS, _MOST_TRIES = 2000, 24
_SAMPLES = 24


class Arrangement(NamedTuple):
    """What einops' `rearrange` does: both sides' axes as products of the same factors.

    The factors are numbered in the source's order. An axis with none has the length 1.
    """

    factors: tuple[int, ...]
    before: Axes
    after: Axes

    @classmethod
    def splitting(cls, shape: Shape, axis: int, groups: int) -> "Arrangement":
        """One axis becomes two, of which the first has the length `groups`."""
        factors = (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
        after = tuple((number,) for number in range(len(factors)))
        return cls(factors, (*after[:axis], (axis, axis + 1), *after[axis + 2 :]), after)

    @classmethod
    def moving(cls, shape: Shape, order: tuple[int, ...]) -> "Arrangement":
        """A plain permutation of axes."""
        return cls(shape, tuple((n,) for n in range(len(shape))), tuple((n,) for n in order))

    @classmethod
    def flattening(cls, shape: Shape) -> "Arrangement":
        return cls(shape, tuple((n,) for n in range(len(shape))), (tuple(range(len(shape))),))

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(chain.from_iterable(self.after))

    @property
    def is_identity(self) -> bool:
        return self.before == self.after

    @property
    def divides_an_axis(self) -> bool:
        return any(len(axis) > 1 for axis in self.before)

    def reversed(self) -> "Arrangement":
        number = {old: new for new, old in enumerate(self.order)}
        before, after = (
            tuple(tuple(number[each] for each in axis) for axis in side)
            for side in (self.after, self.before)
        )
        return Arrangement(tuple(self.factors[each] for each in self.order), before, after)

    def batched(self, length: int) -> "Arrangement":
        """The same for each item of a new first axis."""
        before, after = (
            ((0,), *(tuple(each + 1 for each in axis) for axis in side))
            for side in (self.before, self.after)
        )
        return Arrangement((length, *self.factors), before, after)

    def fits(self, source: Array, target: Array) -> bool:
        moved = source.reshape(self.factors).transpose(self.order)
        wanted = target.reshape(moved.shape)
        # A look at the middle spares most full comparisons that would fail.
        middle = tuple(slice(n // 2, n // 2 + 4) for n in moved.shape)
        return np.array_equal(moved[middle], wanted[middle]) and np.array_equal(moved, wanted)


@lru_cache(maxsize=1024)
def divisors(number: int) -> tuple[int, ...]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return tuple(sorted({*small, *(number // each for each in small)}))


def _permutations(source: Shape, target: Shape) -> Iterator[Arrangement]:
    """The plain permutations of axes that give the shape. Axes of length 1 keep their order."""
    if sorted(source) == sorted(target):
        for order in islice(permutations(range(len(source))), 720):
            units = [axis for axis in order if source[axis] == 1]
            if tuple(source[axis] for axis in order) == target and units == sorted(units):
                yield Arrangement.moving(source, order)


class _Walk:
    """Follows the target from its last axis to its first, and finds each run's stride.

    Any arrangement keeps the first element first and the last one last. So the elements near both
    ends tell which strides can be right.
    """

    def __init__(self, source: Array, target: Array) -> None:
        self._source, self._target = source.reshape(-1), target.reshape(-1)
        self._shapes = source.shape, target.shape
        self._bounds = list(accumulate(source.shape[::-1], mul, initial=1))
        self._strides = np.array(divisors(source.size)[:-1], np.int64)
        self._steps_left = _MOST_STEPS

    def arrangements(self) -> Iterator[Arrangement]:
        origin = np.zeros(1, np.int64)
        if self._agree(origin, origin).all():
            yield from map(self._arrangement, self._extend([], 1, origin, origin))

    def _agree(self, here: Array, there: Array) -> Array:
        source, target = self._source, self._target
        agree: Array = (target[here] == source[there]) & (target[-1 - here] == source[-1 - there])
        return agree

    def _is_free(self, stride: int, length: int, runs: list[_Run]) -> bool:
        """Whether this run is a factor of one of the source's axes, and overlaps no other."""
        taken = [(bound, 1) for bound in self._bounds] + [(s, n) for _, n, s in runs]
        return stride * length <= self._source.size and all(
            other % (stride * length) == 0 or stride % (other * n) == 0 for other, n in taken
        )

    def _extend(
        self, runs: list[_Run], done: int, here: Array, there: Array
    ) -> Iterator[list[_Run]]:
        """`runs` explain the first `done` elements, of which those at `here` lie at `there`."""
        if done == self._target.size:
            yield runs
            return
        shape = self._shapes[1]
        axis = max(axis for axis in range(len(shape)) if math.prod(shape[axis:]) > done)
        for stride in self._strides[self._agree(np.array([done]), self._strides)].tolist():
            for length in divisors(math.prod(shape[axis:]) // done)[:0:-1]:
                if self._steps_left and self._is_free(stride, length, runs):
                    self._steps_left -= 1
                    along = np.unique(np.linspace(0, length - 1, _SAMPLES).astype(np.int64))
                    new_here = np.add.outer(along * done, here).reshape(-1)
                    new_there = np.add.outer(along * stride, there).reshape(-1)
                    if self._agree(new_here, new_there).all():
                        kept = slice(None, None, new_here.size // _SAMPLES | 1)
                        longer = [*runs, (axis, length, stride)]
                        yield from self._extend(
                            longer, done * length, new_here[kept], new_there[kept]
                        )

    def _arrangement(self, runs: list[_Run]) -> Arrangement:
        source, target = self._shapes
        before: list[list[_Run]] = [[] for _ in source]
        after: list[list[_Run]] = [[] for _ in target]
        for run in sorted(runs, key=lambda run: -run[2]):
            before[len(source) - sum(bound <= run[2] for bound in self._bounds)].append(run)
        for run in reversed(runs):
            after[run[0]].append(run)
        # With a name, an axis of length 1 may be longer in another layer.
        units = ([axis for axis in side if not axis] for side in (before, after))
        for count, (old, new) in enumerate(zip(*units, strict=False)):
            old.append((count, 1, 0))
            new.append((count, 1, 0))
        number = {run: place for place, run in enumerate(chain.from_iterable(before))}
        numbered = (
            tuple(tuple(number[run] for run in axis) for axis in side) for side in (before, after)
        )
        return Arrangement(tuple(length for _, length, _ in number), *numbered)


def find_arrangements(source: Array, target: Array) -> tuple[Arrangement, ...] | None:
    """The steps that turn `source` into `target`, or None. An equal array needs no step."""
    tries = chain(_permutations(source.shape, target.shape), _walked(source, target))
    for arrangement in tries:
        if arrangement.fits(source, target):
            return () if arrangement.is_identity else (arrangement,)
    # One pattern cannot say that (6, 4) becomes (4, 6).
    if source.ndim > 1 and (rest := find_arrangements(source.reshape(-1), target)) is not None:
        return Arrangement.flattening(source.shape), *rest
    return None


def _walked(source: Array, target: Array) -> Iterator[Arrangement]:
    if source.size:
        yield from islice(_Walk(source, target).arrangements(), _MOST_TRIES)
