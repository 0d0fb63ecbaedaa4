"""The distribution of a tensor's values, in two passes over it."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.blocks import Group, blocks, survey
from hptio.runtime.workers import Workers
from hptio.tensor.dtype import Array, DType

BINS = 8


@dataclass
class Statistics:
    """All but the counts are of the finite values, and of the magnitudes of complex ones."""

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
    low: float = math.inf
    high: float = -math.inf
    nan: int = 0
    inf: int = 0

    def scaled(self) -> tuple[int, float, float]:
        """A power of two that brings both near 1, so that no square overflows or vanishes."""
        exponent = math.frexp(max(abs(self.low), abs(self.high)))[1]
        return exponent, math.ldexp(self.low, -exponent), math.ldexp(self.high, -exponent)


class _Spread(NamedTuple):
    """Of scaled values. `squares` sums their squared distances from the mean."""

    size: int
    mean: float
    squares: float
    histogram: Array


def _finite(data: memoryview, dtype: DType, counts: _Bounds) -> Iterator[Array]:
    for block in blocks(data, dtype):
        if block.dtype.kind == "c":
            block = np.abs(block.astype(np.complex128))
        elif block.dtype.kind == "b":
            block = block.astype(np.uint8)
        if not (finite := np.isfinite(block)).all():
            nan = int(np.isnan(block).sum())
            counts.nan, counts.inf = counts.nan + nan, counts.inf + int((~finite).sum()) - nan
            block = block[finite]
        if block.size:
            yield block


def _bounds(group: Group, data: list[memoryview]) -> _Bounds:
    found = _Bounds()
    for block in _finite(data[0], group[0].dtype, found):
        found.low = min(found.low, block.min().item())
        found.high = max(found.high, block.max().item())
    return found


def _widest(parts: list[_Bounds]) -> _Bounds:
    return _Bounds(
        min((part.low for part in parts), default=math.inf),
        max((part.high for part in parts), default=-math.inf),
        sum(part.nan for part in parts),
        sum(part.inf for part in parts),
    )


def _pooled(parts: list[_Spread]) -> _Spread:
    size, mean, squares, histogram = 0, 0.0, 0.0, np.zeros(BINS, np.int64)
    for part in parts:
        shift, share = part.mean - mean, part.size / (size + part.size or 1)
        squares += part.squares + shift * shift * size * share
        size, mean, histogram = size + part.size, mean + shift * share, histogram + part.histogram
    return _Spread(size, mean, squares, histogram)


def _spread(bounds: dict[Group, _Bounds], group: Group, data: list[memoryview]) -> _Spread:
    exponent, bottom, top = bounds[group].scaled()
    parts = []
    for block in _finite(data[0], group[0].dtype, _Bounds()):
        values = np.ldexp(block.astype(np.float64), -exponent)
        bins = ((values - bottom) * (BINS / (top - bottom or 1))).astype(np.intp)
        histogram = np.bincount(np.minimum(bins, BINS - 1), minlength=BINS)
        mean = float(values.mean())
        parts.append(_Spread(values.size, mean, float(np.square(values - mean).sum()), histogram))
    return _pooled(parts)


def _described(bounds: _Bounds, spread: _Spread) -> Statistics:
    if not spread.size:
        return Statistics(nan=bounds.nan, inf=bounds.inf)
    exponent, bottom, top = bounds.scaled()
    mean = math.ldexp(min(max(spread.mean, bottom), top), exponent)
    std = math.ldexp(min(math.sqrt(spread.squares / spread.size), (top - bottom) / 2), exponent)
    histogram = spread.histogram.tolist()
    return Statistics(bounds.low, bounds.high, mean, std, bounds.nan, bounds.inf, histogram)


def statistics(
    tensors: Collection[StoredTensor], workers: Workers
) -> dict[StoredTensor, Statistics]:
    """There are none for a packed dtype, whose values hptio does not decode."""
    groups: list[Group] = [(tensor,) for tensor in tensors if tensor.dtype.kind != "packed"]
    workers.expect(2 * sum(group[0].nbytes for group in groups))
    bounds = {group: _widest(parts) for group, parts in survey(_bounds, groups, workers).items()}
    spreads = survey(partial(_spread, bounds), groups, workers)
    return {group[0]: _described(bounds[group], _pooled(spreads[group])) for group in groups}
