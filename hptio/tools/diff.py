import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import scalar_as_tensor
from hptio.checkpoint.tree import Node, dotted, leaves, plain
from hptio.formats.opening import open_checkpoint
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.folder import Src, StorageOptions
from hptio.tensor.dtype import Array, Shape
from hptio.tools.blocks import blocks, foresee_short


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


@dataclass
class Difference:
    """What sets two checkpoints apart, by name. Pairs are (in a, in b)."""

    only_in_a: list[str]
    only_in_b: list[str]
    shapes: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    dtypes: dict[str, tuple[str, str]] = field(default_factory=dict)
    values: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    #: Those with changed elements, within the tolerance or not.
    tensors: dict[str, Change] = field(default_factory=dict)
    compared: int = 0

    @property
    def same(self) -> bool:
        beyond = any(change.beyond_tolerance for change in self.tensors.values())
        structure = self.only_in_a or self.only_in_b or self.shapes or self.dtypes
        return not (beyond or structure or self.values)

    def __bool__(self) -> bool:
        return not self.same


def _named(checkpoint: Checkpoint) -> dict[str, Node]:
    """As a flat format would hold it, so that a tree equals its conversion."""
    found = [(dotted(path), path, leaf) for path, leaf in leaves(checkpoint._root)]
    uses = Counter(name for name, _, _ in found)
    return {
        name if uses[name] == 1 else repr(path): plain(scalar_as_tensor(leaf))
        for name, path, leaf in found
    }


def _same_value(a: Any, b: Any) -> bool:
    return type(a) is type(b) and (
        a == b or (isinstance(a, float | complex) and repr(a) == repr(b))
    )


def _same_bits(a: StoredTensor, b: StoredTensor) -> bool:
    return a.dtype == b.dtype and all(
        np.array_equal(x.view(np.uint8), y.view(np.uint8))
        for x, y in zip(blocks(a, raw=True), blocks(b, raw=True), strict=True)
    )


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


def _compare_packed(a: StoredTensor, b: StoredTensor) -> Change:
    pairs = zip(blocks(a, raw=True), blocks(b, raw=True), strict=True)
    changed = sum(int(np.count_nonzero(x != y)) for x, y in pairs)
    return Change(a.nbytes, changed, changed, changed / a.nbytes)


def _compare(a: StoredTensor, b: StoredTensor, atol: float, rtol: float) -> Change:
    change, largest, error_norm, norm = Change(math.prod(a.shape)), 0.0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for x, y in zip(blocks(a), blocks(b), strict=True):
            errors, sizes = _distances(x, y), np.abs(y.astype(np.result_type(y, np.float64)))
            sizes[~np.isfinite(sizes)] = 0
            change.changed += int(np.count_nonzero(errors))
            beyond = (errors > atol + rtol * sizes) | np.isinf(errors)
            change.beyond_tolerance += int(np.count_nonzero(beyond))
            largest = max(largest, (int if errors.dtype.kind == "u" else float)(errors.max()))
            error_norm, norm = math.hypot(error_norm, _norm(errors)), math.hypot(norm, _norm(sizes))
    change.share, change.max_error = change.changed / (change.elements or 1), largest
    change.relative_error = error_norm / norm if norm and error_norm < math.inf else math.inf
    return change


def diff(
    a: Src,
    b: Src,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    threads: int | None = None,
    progress: bool = False,
    base: Src | None = None,
    storage_options: StorageOptions = None,
) -> Difference:
    """Compare checkpoints of any two formats, a few chunks at a time. True if they differ.

    Elements agree where |a - b| <= atol + rtol * |b|, or where both are NaN. Names are dotted, so
    a tree equals its flat form, and a None equals an absence. Metadata is not compared.
    """
    if not (atol >= 0 and rtol >= 0):
        raise ValueError(f"atol and rtol must be at least 0, not {atol} and {rtol}")
    with (
        open_checkpoint(a, base=base, storage_options=storage_options) as first,
        open_checkpoint(b, base=base, storage_options=storage_options) as second,
        Workers(threads, "Comparing" if progress else None) as workers,
    ):
        left, right = _named(first), _named(second)
        result = Difference(
            [name for name in left if name not in right and left[name] is not None],
            [name for name in right if name not in left and right[name] is not None],
        )
        pairs: dict[str, tuple[StoredTensor, StoredTensor]] = {}
        for name in filter(right.__contains__, left):
            x, y = left[name], right[name]
            if not (isinstance(x, StoredTensor) and isinstance(y, StoredTensor)):
                if not _same_value(x, y):
                    result.values[name] = x, y
                continue
            result.compared += 1
            if x.dtype != y.dtype:
                result.dtypes[name] = x.dtype, y.dtype
            if x.shape != y.shape:
                result.shapes[name] = x.shape, y.shape
            elif x.dtype == y.dtype or "packed" not in (x.dtype.kind, y.dtype.kind):
                pairs[name] = x, y
        distinct = dict.fromkeys(pairs.values(), Change(0))
        workers.expect(sum(x.nbytes for x, _ in distinct))

        def compare(pair: tuple[StoredTensor, StoredTensor], scratch: Scratch) -> None:
            if not _same_bits(*pair):
                packed = pair[0].dtype.kind == "packed"
                distinct[pair] = _compare_packed(*pair) if packed else _compare(*pair, atol, rtol)
            workers.advance(pair[0].nbytes)

        with foresee_short(tensor for pair in distinct for tensor in pair):
            workers.run(compare, distinct)
    result.tensors = {name: distinct[p] for name, p in pairs.items() if distinct[p].changed}
    return result
