import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import scalar_as_tensor
from hptio.checkpoint.tree import Node, dotted, leaves, plain
from hptio.files.opening import open_checkpoint
from hptio.files.options import LoadOptions
from hptio.runtime.workers import Workers
from hptio.storage.folder import Src, StorageOptions
from hptio.tensor.dtype import Array, Shape
from hptio.tools.blocks import Group, blocks, survey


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
    found = [(dotted(path), path, leaf) for path, leaf in leaves(checkpoint.root)]
    uses = Counter(name for name, _, _ in found)
    return {
        name if uses[name] == 1 else repr(path): plain(scalar_as_tensor(leaf))
        for name, path, leaf in found
    }


def _same_value(a: Any, b: Any) -> bool:
    return type(a) is type(b) and (
        a == b or (isinstance(a, float | complex) and repr(a) == repr(b))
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


def _changes(pairs: list[Group], atol: float, rtol: float, workers: Workers) -> dict[Group, Change]:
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


def diff(
    a: Src,
    b: Src,
    *,
    base: Src | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Difference:
    """Compare checkpoints of any two formats, a few chunks at a time.

    Elements agree where |a - b| <= atol + rtol * |b|, or where both are NaN. Names are dotted, so
    a tree equals its flat form, and a None equals an absence. Metadata is not compared.

    Args:
        a: What `load` takes.
        b: The same.
        base: Stands in for the base that a delta records.
        atol: The absolute tolerance.
        rtol: The tolerance relative to `b`.
        threads: How many to use. By default one for each core.
        progress: Whether to draw a bar, if standard error is a terminal.
        storage_options: For the file system of a URL.

    Returns:
        What sets them apart, by name. It is true if they differ.

    Raises:
        FormatError: If either is no checkpoint that this release reads.
        CorruptError: If either is damaged.

    Example:
        >>> hptio.save({"w": np.zeros(2)}, "a.hpt")
        >>> hptio.save({"w": np.array([0, 0.5])}, "b.safetensors")
        >>> hptio.diff("a.hpt", "b.safetensors").tensors["w"].max_error
        0.5
    """
    if not (atol >= 0 and rtol >= 0):
        raise ValueError(f"atol and rtol must be at least 0, not {atol} and {rtol}")
    options = LoadOptions(base=base, dequantize=True, storage_options=storage_options)
    with (
        open_checkpoint(a, options) as first,
        open_checkpoint(b, options) as second,
        Workers(threads, "Comparing" if progress else None) as workers,
    ):
        left, right = _named(first), _named(second)
        result = Difference(
            [name for name in left if name not in right and left[name] is not None],
            [name for name in right if name not in left and right[name] is not None],
        )
        pairs: dict[str, Group] = {}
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
        changes = _changes(list(dict.fromkeys(pairs.values())), atol, rtol, workers)
    result.tensors = {name: changes[pair] for name, pair in pairs.items() if pair in changes}
    return result
