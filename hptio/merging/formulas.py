"""What each method makes of one element of every input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import add, and_
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import CastTensor, ComputedTensor
from hptio.errors import Allow
from hptio.tensor import DType
from hptio.tensor.expression.running import Streaming
from hptio.tensor.expression.values import Value, elementwise
from hptio.tensor.promotion import computed_as


def widened(value: Value) -> Any:
    return value.astype(computed_as(value.dtype))


def difference(value: Value, base: Value) -> Any:
    """An attention mask of -inf is the same in every input, and must not turn into NaN."""
    return elementwise("where", value == base, 0, widened(value) - widened(base))


def magnitude(change: Value) -> Any:
    return abs(change).astype(DType.float32)


@dataclass(frozen=True)
class Sum:
    """The weighted sum, or without weights the mean."""

    weights: tuple[float, ...] | None
    #: Whether a value that all inputs share stands for itself, if the weights add up to 1.
    may_be_mean: bool = True

    def __call__(self, *values: Value) -> Any:
        first, wide, weights = values[0], map(widened, values), self.weights
        if weights is None:
            result = reduce(add, wide) / len(values)
        else:
            result = reduce(add, (w * value for w, value in zip(weights, wide, strict=True)))
        is_mean = self.may_be_mean and (weights is None or math.isclose(math.fsum(weights), 1))
        # Zeros are left to the arithmetic, which knows their signs.
        is_kept = first != 0 if is_mean else elementwise("isinf", first)
        is_shared = reduce(and_, (first == value for value in values[1:]), is_kept)
        return elementwise("where", is_shared, first, result)


@dataclass(frozen=True)
class Dora:
    """The change to a weight after a DoRA adapter, which also scales the `earlier` ones' change."""

    weight: float

    def __call__(self, start: Value, product: Value, gains: Value, *earlier: Value) -> Any:
        before = reduce(add, earlier, widened(start))
        return reduce(add, earlier, self.weight * (gains * (before + product) - before))


@dataclass(frozen=True)
class TaskArithmetic:
    """The base plus the weighted differences from it, sparsified in one of several ways.

    It takes the tuned values, then the base's, then, if it thins out, a flag for each tuned value.
    """

    weights: tuple[float, ...]
    #: Differences of a smaller magnitude are dropped. With these, a flag decides only for an equal.
    thresholds: tuple[float, ...] | None = None
    #: Whether a difference counts only where it has the sign of their sum.
    elects_sign: bool = False
    #: Whether to divide by the weights of the differences that count.
    normalises: bool = False

    def __call__(self, *values: Value) -> Any:
        count = len(self.weights)
        base, flags = values[count], values[count + 1 :]
        changes = [difference(value, base) for value in values[:count]]
        for number, is_kept in enumerate(flags):
            if self.thresholds:
                size, threshold = magnitude(changes[number]), self.thresholds[number]
                # Put so that a NaN is kept, and shows in the result.
                is_kept = ~(size < threshold) & ((size != threshold) | is_kept)
            changes[number] = elementwise("where", is_kept, changes[number], 0)
        changes = [w * change for w, change in zip(self.weights, changes, strict=True)]
        if not self.elects_sign:
            return reduce(add, changes, widened(base))
        is_up = reduce(add, changes) >= 0
        agree = [(change != 0) & ((change > 0) == is_up) for change in changes]
        total = reduce(
            add, (elementwise("where", a, c, 0) for a, c in zip(agree, changes, strict=True))
        )
        if self.normalises:
            share = reduce(
                add, (w * a.astype(total.dtype) for w, a in zip(self.weights, agree, strict=True))
            )
            total = total / elementwise("where", share == 0, 1, share)
        return widened(base) + total


@lru_cache
def routine(formula: Callable[..., Any], dtypes: tuple[DType, ...]) -> Streaming:
    return Streaming(formula, dtypes)


def computed(formula: Callable[..., Any], tensors: Sequence[StoredTensor]) -> StoredTensor:
    """In float32, or wider if an input is."""
    return ComputedTensor(routine(formula, tuple(each.dtype for each in tensors)), tensors)


def rounded(tensor: StoredTensor, dtype: DType, name: str, allow: Allow = ()) -> StoredTensor:
    return tensor if tensor.dtype == dtype else CastTensor(tensor, dtype, name, allow)
