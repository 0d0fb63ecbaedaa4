"""The distribution of a tensor's values, in two passes over it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.tensor.dtype import Array
from hptio.tools.blocks import blocks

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


def _finite(tensor: StoredTensor, counts: Statistics) -> Iterator[Array]:
    for block in blocks(tensor):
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


def statistics(tensor: StoredTensor) -> Statistics | None:
    """None for a packed dtype, whose values hptio does not decode."""
    if tensor.dtype.kind == "packed":
        return None
    result, low, high = Statistics(), math.inf, -math.inf
    for block in _finite(tensor, result):
        low, high = min(low, block.min().item()), max(high, block.max().item())
    if low > high:
        return result
    # Values are brought near 1 by a power of two, so that no square overflows or vanishes.
    exponent = math.frexp(max(abs(low), abs(high)))[1]
    bottom, top = math.ldexp(low, -exponent), math.ldexp(high, -exponent)
    count, mean, squares, histogram = 0, 0.0, 0.0, np.zeros(BINS, np.int64)
    for block in _finite(tensor, Statistics()):
        values = np.ldexp(block.astype(np.float64), -exponent)
        bins = ((values - bottom) * (BINS / (top - bottom or 1))).astype(np.intp)
        histogram += np.bincount(np.minimum(bins, BINS - 1), minlength=BINS)
        centre = float(values.mean())
        shift, share = centre - mean, values.size / (count + values.size)
        squares += float(np.square(values - centre).sum()) + shift * shift * count * share
        count, mean = count + values.size, mean + shift * share
    result.min, result.max, result.histogram = low, high, histogram.tolist()
    result.mean = math.ldexp(min(max(mean, bottom), top), exponent)
    result.std = math.ldexp(min(math.sqrt(squares / count), (top - bottom) / 2), exponent)
    return result
