"""Interpolation along the arc between two tensors."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from hptio import _core
from hptio.checkpoint.blocks import Group, by_group
from hptio.merging.formulas import Sum, routine, widened
from hptio.runtime.workers import Workers
from hptio.tensor.expression.values import Value, reduction

# The arc's weights lose their precision as the angle closes. This is mergekit's bound too.
_PARALLEL = 0.9995


def _dot(a: Value, b: Value) -> Any:
    return reduction("sum", widened(a) * widened(b))


def _dots(pair: Group, data: list[memoryview]) -> list[float]:
    """a·a, b·b and a·b. The core sums in a fixed order, where BLAS would go by its threads."""
    count = len(data[0]) * 8 // pair[0].dtype.bits
    partials, found = np.empty(-(-count // _core.BLOCK_ELEMENTS)), []
    for i, j in ((0, 0), (1, 1), (0, 1)):
        routine(_dot, (pair[i].dtype, pair[j].dtype))(partials.data, [data[i], data[j]], count)
        found.append(sum(partials.tolist()))
    return found


def line(t: float) -> Sum:
    return Sum((1 - t, t))


def _arc(t: float, aa: float, bb: float, ab: float) -> Sum:
    lengths = math.sqrt(aa) * math.sqrt(bb)
    if not math.isfinite(lengths):
        return line(t)
    cosine = ab / lengths if lengths else 0.0
    if abs(cosine) > _PARALLEL:
        return line(t)
    angle = math.acos(cosine)
    weights = (math.sin(share * angle) / math.sin(angle) for share in (1 - t, t))
    return Sum(tuple(weights), may_be_mean=False)


def arcs(pairs: Collection[Group], t: float, workers: Workers) -> dict[Group, Sum]:
    """Reads the pairs once. Empty ones have no entry."""
    workers.expect(sum(a.nbytes for a, _ in pairs))
    return {
        pair: _arc(t, *map(sum, zip(*parts, strict=True)))
        for pair, parts in by_group(_dots, pairs, workers)
    }
