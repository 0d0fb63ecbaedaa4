"""The elementwise formulas of the merge methods. Each is traced once, and run by the core."""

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
from hptio.tensor.dtype import compute_dtype
from hptio.tensor.expression.evaluation import ElementwiseFunction
from hptio.tensor.expression.values import Value, elementwise


def widen(value: Value) -> Any:
    """Cast a value to the dtype that arithmetic on it uses: float32 or wider."""
    return value.astype(compute_dtype(value.dtype))


def difference(value: Value, base: Value) -> Any:
    """Give `value - base`, and 0 where they are equal, so that a mask of -inf gives no NaN."""
    return elementwise("where", value == base, 0, widen(value) - widen(base))


def magnitude(delta: Value) -> Any:
    return abs(delta).astype(DType.float32)


@dataclass(frozen=True)
class WeightedSum:
    """The weighted sum, or without weights the mean."""

    weights: tuple[float, ...] | None
    #: Whether a value that all inputs share comes out exactly, if the weights add up to 1.
    may_be_mean: bool = True

    def __call__(self, *values: Value) -> Any:
        first, wide, weights = values[0], map(widen, values), self.weights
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
class DoraUpdate:
    """The total update of a weight after a DoRA adapter, which also scales `earlier` updates."""

    weight: float

    def __call__(self, start: Value, product: Value, gains: Value, *earlier: Value) -> Any:
        before = reduce(add, earlier, widen(start))
        return reduce(add, earlier, self.weight * (gains * (before + product) - before))


@dataclass(frozen=True)
class TaskArithmetic:
    """The base plus the weighted differences from it, which TIES and DARE sparsify.

    Its arguments are the tuned values, the base's value and, to sparsify, a mask for each tuned
    one.
    """

    weights: tuple[float, ...]
    #: For TIES. Smaller differences are dropped, and the mask decides only for equal ones.
    thresholds: tuple[float, ...] | None = None
    #: Whether a difference counts only where it has the sign of their sum.
    elects_sign: bool = False
    #: Whether to divide by the weights of the differences that count.
    normalises: bool = False

    def __call__(self, *values: Value) -> Any:
        count = len(self.weights)
        base, masks = values[count], values[count + 1 :]
        deltas = [difference(value, base) for value in values[:count]]
        for number, is_kept in enumerate(masks):
            if self.thresholds:
                size, threshold = magnitude(deltas[number]), self.thresholds[number]
                # Written so that a NaN is kept, and shows in the result.
                is_kept = ~(size < threshold) & ((size != threshold) | is_kept)
            deltas[number] = elementwise("where", is_kept, deltas[number], 0)
        deltas = [w * delta for w, delta in zip(self.weights, deltas, strict=True)]
        if not self.elects_sign:
            return reduce(add, deltas, widen(base))
        is_positive = reduce(add, deltas) >= 0
        agree = [(delta != 0) & ((delta > 0) == is_positive) for delta in deltas]
        kept = [elementwise("where", *pair, 0) for pair in zip(agree, deltas, strict=True)]
        total = reduce(add, kept)
        if self.normalises:
            counted = [w * a.astype(total.dtype) for w, a in zip(self.weights, agree, strict=True)]
            weight_sum = reduce(add, counted)
            total = total / elementwise("where", weight_sum == 0, 1, weight_sum)
        return widen(base) + total


@lru_cache
def compile_formula(formula: Callable[..., Any], dtypes: tuple[DType, ...]) -> ElementwiseFunction:
    return ElementwiseFunction(formula, dtypes)


def apply_formula(formula: Callable[..., Any], tensors: Sequence[StoredTensor]) -> StoredTensor:
    """Give the formula's result as a lazy tensor, in float32 or wider."""
    return ComputedTensor(compile_formula(formula, tuple(each.dtype for each in tensors)), tensors)


def round_to(tensor: StoredTensor, dtype: DType, name: str, allow: Allow = ()) -> StoredTensor:
    """Cast a tensor, unless it has the dtype already. `name` is for an overflow's error."""
    return tensor if tensor.dtype == dtype else CastTensor(tensor, dtype, name, allow)
