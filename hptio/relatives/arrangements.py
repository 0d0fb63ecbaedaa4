"""Finds the reshape and permutation of axes that turns one array into another."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, chain, islice, permutations
from operator import mul
from typing import NamedTuple, TypeAlias

import numpy as np

from hptio.tensor.dtype import Array, Shape

#: For each axis, the numbers of the factors that it is the product of.
Axes: TypeAlias = tuple[tuple[int, ...], ...]

# Only an array that is mostly one value comes near these limits.
_MAX_STEPS, _MAX_TRIES = 2000, 24
_MAX_PERMUTATIONS = math.factorial(6)
_PROBES = 24


def _one_factor_each(count: int) -> Axes:
    return tuple((number,) for number in range(count))


class Arrangement(NamedTuple):
    """An einops `rearrange`: the axes before and after, as products of the same factors.

    The factors are numbered in the source's order. An axis with none has the length 1.
    """

    factors: tuple[int, ...]
    before: Axes
    after: Axes

    @classmethod
    def split_axis(cls, shape: Shape, axis: int, groups: int) -> "Arrangement":
        """Split one axis in two, of which the first has the length `groups`."""
        factors = (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
        after = _one_factor_each(len(factors))
        return cls(factors, (*after[:axis], (axis, axis + 1), *after[axis + 2 :]), after)

    @classmethod
    def permute(cls, shape: Shape, order: tuple[int, ...]) -> "Arrangement":
        return cls(shape, _one_factor_each(len(shape)), tuple((axis,) for axis in order))

    @classmethod
    def flatten(cls, shape: Shape) -> "Arrangement":
        return cls(shape, _one_factor_each(len(shape)), (tuple(range(len(shape))),))

    @property
    def order(self) -> tuple[int, ...]:
        """The factors' numbers in the target's order."""
        return tuple(chain.from_iterable(self.after))

    @property
    def is_identity(self) -> bool:
        return self.before == self.after

    @property
    def divides_an_axis(self) -> bool:
        return any(len(axis) > 1 for axis in self.before)

    def reversed(self) -> "Arrangement":
        """The arrangement that undoes this one."""
        numbers = {old: new for new, old in enumerate(self.order)}

        def renumber(axes: Axes) -> Axes:
            return tuple(tuple(numbers[factor] for factor in axis) for axis in axes)

        factors = tuple(self.factors[factor] for factor in self.order)
        return Arrangement(factors, renumber(self.after), renumber(self.before))

    def batched(self, length: int) -> "Arrangement":
        """The same arrangement for each item of a new first axis."""

        def with_first_axis(axes: Axes) -> Axes:
            return (0,), *(tuple(factor + 1 for factor in axis) for axis in axes)

        factors = (length, *self.factors)
        return Arrangement(factors, with_first_axis(self.before), with_first_axis(self.after))

    def fits(self, source: Array, target: Array) -> bool:
        """Whether it turns `source` into `target`."""
        moved = source.reshape(self.factors).transpose(self.order)
        wanted = target.reshape(moved.shape)
        # A look at the middle avoids most full comparisons that would fail.
        middle = tuple(slice(n // 2, n // 2 + 4) for n in moved.shape)
        return np.array_equal(moved[middle], wanted[middle]) and np.array_equal(moved, wanted)


@lru_cache(maxsize=1024)
def divisors(number: int) -> tuple[int, ...]:
    """All divisors of a number, in rising order."""
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return tuple(sorted({*small, *(number // each for each in small)}))


class _Factor(NamedTuple):
    """A factor of one of the target's axes, and its stride in the source."""

    axis: int
    length: int
    stride: int


class _StrideSearch:
    """Follows the target from its last axis to its first, and finds each factor's stride.

    Any arrangement keeps the first element first and the last one last. So the elements near both
    ends tell which strides can be right.
    """

    def __init__(self, source: Array, target: Array) -> None:
        self._source, self._target = source.reshape(-1), target.reshape(-1)
        self._source_shape, self._target_shape = source.shape, target.shape
        #: The strides of the source's axes from the last to the first, and then its size.
        self._axis_strides = list(accumulate(source.shape[::-1], mul, initial=1))
        self._possible_strides = np.array(divisors(source.size)[:-1], np.int64)
        self._steps_left = _MAX_STEPS

    def arrangements(self) -> Iterator[Arrangement]:
        """Those that fit the elements that were probed."""
        first = np.zeros(1, np.int64)
        if self._agree(first, first).all():
            yield from map(self._arrangement, self._extend([], 1, first, first))

    def _agree(self, in_target: Array, in_source: Array) -> Array:
        """Whether the elements at these indices are equal, counted from both ends."""
        from_start = self._target[in_target] == self._source[in_source]
        agree: Array = from_start & (self._target[-1 - in_target] == self._source[-1 - in_source])
        return agree

    def _is_free(self, stride: int, length: int, factors: list[_Factor]) -> bool:
        """Whether a new factor lies within one of the source's axes, and overlaps no other."""
        taken = [(each, 1) for each in self._axis_strides] + [(f.stride, f.length) for f in factors]
        return stride * length <= self._source.size and all(
            other % (stride * length) == 0 or stride % (other * n) == 0 for other, n in taken
        )

    def _extend(
        self, factors: list[_Factor], done: int, in_target: Array, in_source: Array
    ) -> Iterator[list[_Factor]]:
        """Yield each way to complete `factors`, which explain the target's first `done` elements.

        `in_target` are the indices of some of those elements, and `in_source` where they lie.
        """
        if done == self._target.size:
            yield factors
            return
        shape, strides = self._target_shape, self._possible_strides
        axis = max(axis for axis in range(len(shape)) if math.prod(shape[axis:]) > done)
        for stride in strides[self._agree(np.array([done]), strides)].tolist():
            for length in divisors(math.prod(shape[axis:]) // done)[:0:-1]:
                if not (self._steps_left and self._is_free(stride, length, factors)):
                    continue
                self._steps_left -= 1
                along = np.unique(np.linspace(0, length - 1, _PROBES).astype(np.int64))
                ours = np.add.outer(along * done, in_target).reshape(-1)
                theirs = np.add.outer(along * stride, in_source).reshape(-1)
                if self._agree(ours, theirs).all():
                    kept = slice(None, None, ours.size // _PROBES | 1)
                    longer = [*factors, _Factor(axis, length, stride)]
                    yield from self._extend(longer, done * length, ours[kept], theirs[kept])

    def _arrangement(self, factors: list[_Factor]) -> Arrangement:
        before: list[list[_Factor]] = [[] for _ in self._source_shape]
        after: list[list[_Factor]] = [[] for _ in self._target_shape]
        for factor in sorted(factors, key=lambda each: -each.stride):
            axes_from_end = sum(stride <= factor.stride for stride in self._axis_strides)
            before[len(before) - axes_from_end].append(factor)
        for factor in reversed(factors):
            after[factor.axis].append(factor)
        # Axes of length 1 get a factor too, since they may be longer in another layer.
        empty_before = [axis for axis in before if not axis]
        empty_after = [axis for axis in after if not axis]
        for count, (old, new) in enumerate(zip(empty_before, empty_after, strict=False)):
            old.append(_Factor(count, 1, 0))
            new.append(_Factor(count, 1, 0))
        numbers = {factor: number for number, factor in enumerate(chain.from_iterable(before))}

        def numbered(axes: list[list[_Factor]]) -> Axes:
            return tuple(tuple(numbers[factor] for factor in axis) for axis in axes)

        return Arrangement(tuple(f.length for f in numbers), numbered(before), numbered(after))


def _candidates(source: Array, target: Array) -> Iterator[Arrangement]:
    """First the plain permutations that give the target's shape, then what a search finds."""
    if sorted(source.shape) == sorted(target.shape):
        for order in islice(permutations(range(source.ndim)), _MAX_PERMUTATIONS):
            shape = tuple(source.shape[axis] for axis in order)
            of_length_1 = [axis for axis in order if source.shape[axis] == 1]
            if shape == target.shape and of_length_1 == sorted(of_length_1):
                yield Arrangement.permute(source.shape, order)
    if source.size:
        yield from islice(_StrideSearch(source, target).arrangements(), _MAX_TRIES)


def find_arrangements(source: Array, target: Array) -> tuple[Arrangement, ...] | None:
    """The steps that turn `source` into `target`, or None. An equal array needs no step."""
    for arrangement in _candidates(source, target):
        if arrangement.fits(source, target):
            return () if arrangement.is_identity else (arrangement,)
    # One pattern cannot say that (6, 4) becomes (4, 6).
    if source.ndim > 1 and (rest := find_arrangements(source.reshape(-1), target)) is not None:
        return Arrangement.flatten(source.shape), *rest
    return None
