"""`info --stats`: the distribution of a tensor's values, in two passes over it."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.scan import TensorGroup, scan_all, value_arrays
from hptio.runtime.workers import Workers
from hptio.tensor.dtype import Array, DType

BINS = 8


@dataclass
class Statistics:
    """A summary of a tensor's finite values, or their magnitudes if they are complex."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nan: int = 0
    inf: int = 0
    #: Counts in bins of one width, from `min` to `max`.
    histogram: list[int] = field(default_factory=list)


@dataclass
class _Bounds:
    """What the first pass finds."""

    low: float = math.inf
    high: float = -math.inf
    nan: int = 0
    inf: int = 0

    def scaled(self) -> tuple[int, float, float]:
        """An exponent, and both bounds divided by 2 to it. So no square overflows or vanishes."""
        exponent = math.frexp(max(abs(self.low), abs(self.high)))[1]
        return exponent, math.ldexp(self.low, -exponent), math.ldexp(self.high, -exponent)


class _Moments(NamedTuple):
    """What the second pass finds, of scaled values. `squares` sums (value - mean) ** 2."""

    size: int
    mean: float
    squares: float
    histogram: Array


def _finite_blocks(data: memoryview, dtype: DType, counts: _Bounds) -> Iterator[Array]:
    """Yield the finite values as real numbers, and add the others to `counts`."""
    for block in value_arrays(data, dtype):
        if block.dtype.kind == "c":
            block = np.abs(block.astype(np.complex128))
        elif block.dtype.kind == "b":
            block = block.astype(np.uint8)
        finite = np.isfinite(block)
        if not finite.all():
            nan = int(np.isnan(block).sum())
            counts.nan, counts.inf = counts.nan + nan, counts.inf + int((~finite).sum()) - nan
            block = block[finite]
        if block.size:
            yield block


def _bounds(group: TensorGroup, data: list[memoryview]) -> _Bounds:
    found = _Bounds()
    for block in _finite_blocks(data[0], group[0].dtype, found):
        found.low = min(found.low, block.min().item())
        found.high = max(found.high, block.max().item())
    return found


def _merge_bounds(parts: list[_Bounds]) -> _Bounds:
    return _Bounds(
        min((part.low for part in parts), default=math.inf),
        max((part.high for part in parts), default=-math.inf),
        sum(part.nan for part in parts),
        sum(part.inf for part in parts),
    )


def _merge_moments(parts: list[_Moments]) -> _Moments:
    size, mean, squares, histogram = 0, 0.0, 0.0, np.zeros(BINS, np.int64)
    for part in parts:
        shift, share = part.mean - mean, part.size / (size + part.size or 1)
        squares += part.squares + shift * shift * size * share
        size, mean, histogram = size + part.size, mean + shift * share, histogram + part.histogram
    return _Moments(size, mean, squares, histogram)


def _moments(
    bounds: dict[TensorGroup, _Bounds], group: TensorGroup, data: list[memoryview]
) -> _Moments:
    exponent, bottom, top = bounds[group].scaled()
    parts = []
    for block in _finite_blocks(data[0], group[0].dtype, _Bounds()):
        values = np.ldexp(block.astype(np.float64), -exponent)
        bins = ((values - bottom) * (BINS / (top - bottom or 1))).astype(np.intp)
        histogram = np.bincount(np.minimum(bins, BINS - 1), minlength=BINS)
        mean = float(values.mean())
        parts.append(_Moments(values.size, mean, float(np.square(values - mean).sum()), histogram))
    return _merge_moments(parts)


def _statistics(bounds: _Bounds, moments: _Moments) -> Statistics:
    if not moments.size:
        return Statistics(nan=bounds.nan, inf=bounds.inf)
    exponent, bottom, top = bounds.scaled()
    mean = math.ldexp(min(max(moments.mean, bottom), top), exponent)
    std = math.ldexp(min(math.sqrt(moments.squares / moments.size), (top - bottom) / 2), exponent)
    histogram = moments.histogram.tolist()
    return Statistics(bounds.low, bounds.high, mean, std, bounds.nan, bounds.inf, histogram)


def statistics(
    tensors: Collection[StoredTensor], workers: Workers
) -> dict[StoredTensor, Statistics]:
    """The statistics of each tensor, but for those of a packed dtype, which is not decoded."""
    groups: list[TensorGroup] = [(tensor,) for tensor in tensors if tensor.dtype.kind != "packed"]
    workers.expect(2 * sum(group[0].nbytes for group in groups))
    bounds = {
        group: _merge_bounds(parts) for group, parts in scan_all(_bounds, groups, workers).items()
    }
    moments = scan_all(partial(_moments, bounds), groups, workers)
    return {
        group[0]: _statistics(bounds[group], _merge_moments(moments[group])) for group in groups
    }
