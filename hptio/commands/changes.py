"""How far the values of two tensors lie apart."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.blocks import Group, blocks, survey
from hptio.runtime.workers import Workers
from hptio.tensor.dtype import Array


@dataclass
class Change:
    """How a tensor's values differ. Packed dtypes count bytes, and have no errors."""

    elements: int
    changed: int = 0
    beyond_tolerance: int = 0
    share: float = 0.0
    #: Infinite where a NaN or an infinity faces another value.
    max_error: float | None = None
    #: The norm of a - b over that of b.
    relative_error: float | None = None


def _distances(a: Array, b: Array) -> Array:
    """Zero exactly where the values are equal, or both NaN."""
    if a.dtype == b.dtype and a.dtype.kind in "iu":
        # This wraps around to the right answer, where float64 would round.
        exact: Array = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
        return exact
    is_long = any(each.dtype.kind in "iu" and each.itemsize == 8 for each in (a, b))
    wide = np.result_type(a, b, np.longdouble if is_long else np.float64)
    a, b = a.astype(wide), b.astype(wide)
    distances: Array = np.abs(a - b)
    if not np.isfinite(distances).all():
        distances[np.isnan(distances)] = np.inf
        equal = [
            (x == y) | (np.isnan(x) & np.isnan(y)) for x, y in ((a.real, b.real), (a.imag, b.imag))
        ]
        distances[equal[0] & equal[1]] = 0
    return distances


def _norm(sizes: Array) -> float:
    largest = float(sizes.max())
    if largest in (0, math.inf):
        return largest
    return largest * math.sqrt(np.square(sizes / largest).sum())


@dataclass
class _Errors:
    """In one stretch of a pair of tensors."""

    changed: int = 0
    beyond_tolerance: int = 0
    largest: float = 0.0
    norm: float = 0.0
    norm_of_b: float = 0.0


def _errors(atol: float, rtol: float, pair: Group, data: list[memoryview]) -> _Errors:
    found, (a, b) = _Errors(), pair
    with np.errstate(all="ignore"):
        for x, y in zip(blocks(data[0], a.dtype), blocks(data[1], b.dtype), strict=True):
            if a.dtype.kind == "packed":
                found.changed += int(np.count_nonzero(x != y))
                continue
            errors, sizes = _distances(x, y), np.abs(y.astype(np.result_type(y, np.float64)))
            sizes[~np.isfinite(sizes)] = 0
            found.changed += int(np.count_nonzero(errors))
            beyond = (errors > atol + rtol * sizes) | np.isinf(errors)
            found.beyond_tolerance += int(np.count_nonzero(beyond))
            largest = (int if errors.dtype.kind == "u" else float)(errors.max())
            found.largest = max(found.largest, largest)
            found.norm = math.hypot(found.norm, _norm(errors))
            found.norm_of_b = math.hypot(found.norm_of_b, _norm(sizes))
    return found


def _change(tensor: StoredTensor, parts: list[_Errors]) -> Change:
    changed = sum(part.changed for part in parts)
    if tensor.dtype.kind == "packed":
        return Change(tensor.nbytes, changed, changed, changed / tensor.nbytes)
    elements = math.prod(tensor.shape)
    norm = math.hypot(*(part.norm for part in parts))
    norm_of_b = math.hypot(*(part.norm_of_b for part in parts))
    return Change(
        elements,
        changed,
        sum(part.beyond_tolerance for part in parts),
        changed / elements,
        max(part.largest for part in parts),
        norm / norm_of_b if norm_of_b and norm < math.inf else math.inf,
    )


def changes_in(
    pairs: list[Group], atol: float, rtol: float, workers: Workers
) -> dict[Group, Change]:
    """Of the pairs that have changed elements."""
    errors = partial(_errors, atol, rtol)

    def unless_identical(pair: Group, data: list[memoryview]) -> _Errors | None:
        x, y = (np.frombuffer(each, np.uint8) for each in data)
        is_identical = pair[0].dtype == pair[1].dtype and np.array_equal(x, y)
        return None if is_identical else errors(pair, data)

    workers.expect(sum(a.nbytes for a, _ in pairs))
    found = survey(unless_identical, pairs, workers)
    changed = [pair for pair in pairs if any(part and part.changed for part in found[pair])]
    # The relative error needs the norm of the identical stretches too.
    again = [pair for pair in changed if None in found[pair]]
    workers.expect(sum(a.nbytes for a, _ in again))
    found.update(survey(errors, again, workers))
    return {pair: _change(pair[0], list(filter(None, found[pair]))) for pair in changed}
