"""`diff`: what sets two checkpoints or trees apart, and how far their values lie apart."""

import json
import math
import posixpath
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.in_memory import scalar_as_tensor
from hptio.checkpoint.scan import TensorGroup, scan_all, value_arrays
from hptio.checkpoint.tree import Node, index_by_name, leaves, to_plain
from hptio.commands.reading import ComponentOpener
from hptio.errors import CorruptError, FormatError, HptioError
from hptio.folders.index import json_in
from hptio.folders.inventory import Component, Inventory, Role, take_inventory
from hptio.folders.names import is_config, unpacked
from hptio.folders.options import LoadOptions
from hptio.formats.outline import with_outline_values
from hptio.runtime.workers import Workers
from hptio.storage.folder import Folder, Src, StorageOptions
from hptio.storage.source import file_sha256
from hptio.tensor.dtype import Array, Shape

_Pair: TypeAlias = tuple[Component | None, Component | None]
_Measure: TypeAlias = Callable[[list[TensorGroup]], dict[TensorGroup, "Change"]]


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
    #: By path: a folder's files that were not compared, and that the other side lacks.
    files_only_in_a: list[str] = field(default_factory=list)
    files_only_in_b: list[str] = field(default_factory=list)
    #: The tensors whose values were compared, and are all equal.
    unchanged: list[str] = field(default_factory=list, repr=False)

    @property
    def same(self) -> bool:
        beyond = any(change.beyond_tolerance for change in self.tensors.values())
        structure = self.only_in_a or self.only_in_b or self.shapes or self.dtypes
        return not (beyond or structure or self.values)

    def __bool__(self) -> bool:
        return not self.same


def _distances(a: Array, b: Array) -> Array:
    """|a - b| for each element. It is zero exactly where the values are equal, or both NaN."""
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
        same_real = (a.real == b.real) | (np.isnan(a.real) & np.isnan(b.real))
        same_imag = (a.imag == b.imag) | (np.isnan(a.imag) & np.isnan(b.imag))
        distances[same_real & same_imag] = 0
    return distances


def _norm(magnitudes: Array) -> float:
    """The Euclidean norm, scaled so that no square overflows."""
    largest = float(magnitudes.max())
    if largest in (0, math.inf):
        return largest
    return largest * math.sqrt(np.square(magnitudes / largest).sum())


@dataclass
class _PieceErrors:
    """The errors in one piece of a pair of tensors."""

    changed: int = 0
    beyond_tolerance: int = 0
    largest: float = 0.0
    norm: float = 0.0
    norm_of_b: float = 0.0


def _piece_errors(
    atol: float, rtol: float, pair: TensorGroup, data: list[memoryview]
) -> _PieceErrors:
    found, (a, b) = _PieceErrors(), pair
    with np.errstate(all="ignore"):
        for x, y in zip(
            value_arrays(data[0], a.dtype), value_arrays(data[1], b.dtype), strict=True
        ):
            if a.dtype.kind == "packed":
                found.changed += int(np.count_nonzero(x != y))
                continue
            errors, magnitudes = _distances(x, y), np.abs(y.astype(np.result_type(y, np.float64)))
            magnitudes[~np.isfinite(magnitudes)] = 0
            found.changed += int(np.count_nonzero(errors))
            beyond = (errors > atol + rtol * magnitudes) | np.isinf(errors)
            found.beyond_tolerance += int(np.count_nonzero(beyond))
            largest = (int if errors.dtype.kind == "u" else float)(errors.max())
            found.largest = max(found.largest, largest)
            found.norm = math.hypot(found.norm, _norm(errors))
            found.norm_of_b = math.hypot(found.norm_of_b, _norm(magnitudes))
    return found


def _change(tensor: StoredTensor, parts: list[_PieceErrors]) -> Change:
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


def _changes(
    pairs: list[TensorGroup], atol: float, rtol: float, workers: Workers
) -> dict[TensorGroup, Change]:
    """Compare pairs of tensors. The result has only those with changed elements."""
    errors = partial(_piece_errors, atol, rtol)

    def unless_identical(pair: TensorGroup, data: list[memoryview]) -> _PieceErrors | None:
        x, y = (np.frombuffer(each, np.uint8) for each in data)
        is_identical = pair[0].dtype == pair[1].dtype and np.array_equal(x, y)
        return None if is_identical else errors(pair, data)

    workers.expect(sum(a.nbytes for a, _ in pairs))
    found = scan_all(unless_identical, pairs, workers)
    changed = [pair for pair in pairs if any(part and part.changed for part in found[pair])]
    # The relative error needs the norm of the identical pieces too.
    again = [pair for pair in changed if None in found[pair]]
    workers.expect(sum(a.nbytes for a, _ in again))
    found.update(scan_all(errors, again, workers))
    return {pair: _change(pair[0], list(filter(None, found[pair]))) for pair in changed}


def _leaves_by_name(checkpoint: Checkpoint) -> dict[str, Node]:
    """The leaves as a flat format would hold them, so that a tree equals its conversion."""
    root = with_outline_values(checkpoint, checkpoint.root)
    return {
        key if isinstance(key, str) else repr(key): to_plain(scalar_as_tensor(leaf))
        for key, leaf in index_by_name(list(leaves(root))).items()
    }


def _same_value(a: Any, b: Any) -> bool:
    """Whether two plain values are equal and of one type. NaN equals NaN."""
    if type(a) is not type(b):
        return False
    return bool(a == b) or (isinstance(a, float | complex) and repr(a) == repr(b))


def _pair_components(a: Inventory, b: Inventory) -> list[_Pair]:
    """Each checkpoint of either tree with its counterpart in the other, or with None."""
    if not (a.folder and b.folder):
        return [(a.main, b.main)]
    pairs: list[_Pair] = []
    left, right = dict.fromkeys(a.components), dict.fromkeys(b.components)
    for each in a.components:
        other = b.counterpart(each)
        if other and other in right and (other.role is Role.MODEL) == (each.role is Role.MODEL):
            pairs.append((each, other))
            del left[each], right[other]
    # A copy or training state that only one side has is like any other file.
    kinds = (Role.MODEL, Role.EXTRA)
    pairs += [(each, None) for each in left if each.role in kinds]
    return pairs + [(None, each) for each in right if each.role in kinds]


def _digests(component: Component, folder: Folder) -> dict[str, str]:
    return {path: file_sha256(folder.open, path) for path in component.files}


def _config_differences(a: Folder, b: Folder, path: str) -> dict[str, tuple[Any, Any]]:
    """Compare a config by its keys, and another file by its SHA-256. JSON's spacing is ignored."""
    digests = file_sha256(a.open, path), file_sha256(b.open, path)
    if digests[0] == digests[1]:
        return {}
    with suppress(HptioError):
        x, y = json_in(a, path), json_in(b, path)
        if _canonical(x) == _canonical(y):
            return {}
        if isinstance(x, dict) and isinstance(y, dict) and "config" in posixpath.basename(path):
            keys = [key for key in x | y if _canonical(x.get(key)) != _canonical(y.get(key))]
            return {f"{path}:{key}": (x.get(key), y.get(key)) for key in keys}
    return {path: (f"sha256 {digests[0][:16]}", f"sha256 {digests[1][:16]}")}


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _are_identical_files(pair: _Pair, trees: list[Inventory]) -> bool:
    (a, b), (first, second) = pair, trees
    if not (a and b and first.folder and second.folder) or a.is_main:
        return False
    return _digests(a, first.folder) == _digests(b, second.folder)


def _uncompared_files(tree: Inventory, compared: set[Component]) -> set[str]:
    rest = (path for each in tree.components if each not in compared for path in each.files)
    return set(map(unpacked, [*tree.others, *rest]))


def _compare_leaves(
    left: dict[str, Node], right: dict[str, Node], result: Difference, measure: _Measure
) -> None:
    """Add the differences of one pair of checkpoints to `result`."""
    result.only_in_a += [name for name in left if name not in right and left[name] is not None]
    result.only_in_b += [name for name in right if name not in left and right[name] is not None]
    pairs: dict[str, TensorGroup] = {}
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
    changes = measure(list(dict.fromkeys(pairs.values())))
    result.tensors |= {name: changes[pair] for name, pair in pairs.items() if pair in changes}
    result.unchanged += [name for name, pair in pairs.items() if pair not in changes]


def diff(
    a: Src,
    b: Src,
    *,
    base: Any = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Difference:
    """Compare checkpoints of any two formats, a few chunks at a time.

    Elements agree where |a - b| <= atol + rtol * |b|, or where both are NaN. Names are dotted, so
    a tree equals its flat form, and a None equals an absence. Metadata is not compared. Of two
    folders, every weights file, config and tokenizer at any depth is compared with its counterpart.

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
    opener = ComponentOpener(
        LoadOptions(base=base, dequantize=True, storage_options=storage_options)
    )
    trees = [take_inventory(src, storage_options) for src in (a, b)]
    result, compared = Difference([], []), set()
    with Workers(threads, "Comparing" if progress else None) as workers:
        measure = partial(_changes, atol=atol, rtol=rtol, workers=workers)
        for pair in _pair_components(*trees):
            label = next(filter(None, pair)).label
            sides: list[dict[str, Node]] = [{}, {}]
            with ExitStack() as stack:
                try:
                    for side, each, tree in zip(sides, pair, trees, strict=True):
                        if each and (checkpoint := opener.open(each, tree)) is not None:
                            named = _leaves_by_name(stack.enter_context(checkpoint))
                            side.update(zip(map(label, named), named.values(), strict=True))
                            compared.add(each)
                except (FormatError, CorruptError):
                    # `convert` and `pack` copy weights that do not parse.
                    if not _are_identical_files(pair, trees):
                        raise
                _compare_leaves(sides[0], sides[1], result, measure)
    first, second = trees
    if first.folder and second.folder:
        in_a, in_b = (_uncompared_files(tree, compared) for tree in trees)
        for path in sorted(set(first.others).intersection(second.others)):
            if is_config(posixpath.basename(path)):
                result.values |= _config_differences(first.folder, second.folder, path)
    else:
        in_a, in_b = ({m.path for m in tree.models if m not in compared} for tree in trees)
    result.files_only_in_a, result.files_only_in_b = sorted(in_a - in_b), sorted(in_b - in_a)
    return result
