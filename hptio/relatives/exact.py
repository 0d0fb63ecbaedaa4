"""Finds the tensors that hold exactly the values of others, in any dtype and layout.

Fingerprints propose the sources, and a comparison of the values confirms them and finds their
order. That comparison holds one source and one target, or one part of each, in memory.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import cast_unchecked
from hptio.checkpoint.ranges import MIB, read_all
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import SelectedTensor
from hptio.relatives.arrangements import Arrangement, divisors, find_arrangements
from hptio.relatives.derivations import (
    Alternatives,
    AxisIndex,
    AxisSlice,
    Concatenation,
    Derivation,
    SourceView,
    Stacking,
    Step,
    as_stacking,
    sources_of,
)
from hptio.relatives.fingerprints import (
    MODULUS,
    constant_fingerprint,
    fingerprints,
    prefix_sums,
    slice_fingerprints,
)
from hptio.relatives.predictions import Leaf, Prediction, concat_of, view_of
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import bytes_of

_Tensors: TypeAlias = Mapping[str, StoredTensor]

#: Remarks on a target that has no derivation.
CONSTANT = "all its elements are equal"
_REORDERED = "has the values of {!r}, in an order that no Map gives"
_PADDED = "its first {} rows are {!r}, and no Map adds the rest"
# Fewer elements than these are found inside other tensors by chance.
_MIN_PART_SIZE = 8
# How often a target is divided into parts that are themselves compound.
_MAX_DEPTH = 3
# Slices whose sources are not numbered are joined one by one. With more, it would be a sort.
_MAX_UNNUMBERED = 16
_MAX_CACHED_INDEXES, _MAX_CONSTANT_BANDS = 32, 256


def _size(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape)


def _is_divisible(tensor: StoredTensor) -> bool:
    return tensor.dtype.kind != "packed" and _size(tensor) > 1


def _select(shape: Shape, axis: int, index: int | slice) -> Selection:
    """The elements at an index or a slice of one axis."""
    return Selection.everything(shape).select((*[slice(None)] * axis, index, ...))


def _at_index(tensor: StoredTensor, axis: int, index: int) -> StoredTensor:
    return SelectedTensor(tensor, _select(tensor.shape, axis, index))


class _Band(NamedTuple):
    """The indices `start` to `stop` in each of `groups` equal parts of an axis.

    Fused tensors are made of bands. With interleaved heads, each head is a group.
    """

    axis: int
    groups: int
    start: int
    stop: int

    def grouping(self, shape: Shape) -> tuple[Arrangement, ...]:
        """The step that gives the groups an axis of their own, if there are several."""
        return (Arrangement.split_axis(shape, self.axis, self.groups),) if self.groups > 1 else ()

    def of(self, tensor: StoredTensor) -> StoredTensor:
        """This band of a tensor."""
        steps = self.grouping(tensor.shape)
        shape, axis = steps[0].factors if steps else tensor.shape, self.axis + len(steps)
        return SelectedTensor(tensor, _select(shape, axis, slice(self.start, self.stop)))


class _SourcePart(NamedTuple):
    """A source tensor or a part of one, with the steps that lead to it."""

    view: SourceView
    tensor: StoredTensor

    @property
    def name(self) -> str:
        return self.view.name

    def band(self, band: _Band) -> "_SourcePart":
        """A band of this part. One of a single index loses its axis."""
        shape, tensor = self.tensor.shape, band.of(self.tensor)
        grouping = band.grouping(shape)
        axis, length = band.axis + len(grouping), shape[band.axis] // band.groups
        step: Step = AxisSlice(axis, band.start, band.stop, length)
        if band.stop - band.start == 1:
            step, tensor = AxisIndex(axis, band.start, length), _at_index(tensor, axis, 0)
        return _SourcePart(SourceView(self.name, (*self.view.steps, *grouping, step)), tensor)

    def slices(self, axes: tuple[int, ...]) -> Iterator["_SourcePart"]:
        """Each slice along the first of the axes, itself sliced along the others."""
        if not axes:
            yield self
            return
        for index in range(self.tensor.shape[axes[0]]):
            yield from self.band(_Band(axes[0], 1, index, index + 1)).slices(axes[1:])


class _BandSeries(NamedTuple):
    """Bands of one source that lie `step` indices apart, and their fingerprints."""

    source: _SourcePart
    first: _Band
    step: int
    prints: Array


class _BandIndex:
    """Looks up the bands of sources by their fingerprints."""

    def __init__(self, series: Sequence[_BandSeries]) -> None:
        self._series = [(each.source, each.first, each.step) for each in series]
        self._offsets = np.cumsum([0, *(each.prints.size for each in series)])
        prints = np.concatenate([np.zeros(0, np.uint64), *(each.prints for each in series)])
        self._order = np.argsort(prints, kind="stable")
        self._sorted = prints[self._order]

    def find(self, fingerprint: int) -> Iterator[_SourcePart]:
        key = np.uint64(fingerprint)
        start, stop = self._sorted.searchsorted(key), self._sorted.searchsorted(key, "right")
        for position in self._order[start:stop].tolist():
            number = int(self._offsets.searchsorted(position, "right")) - 1
            source, first, step = self._series[number]
            shift = (position - int(self._offsets[number])) * step
            yield source.band(first._replace(start=first.start + shift, stop=first.stop + shift))


def _hides_order(values: Array) -> bool:
    """Whether the array is constant, or a symmetric matrix."""
    flat = values.reshape(-1)
    if flat.size < 2:
        return False
    if values.ndim == 2 and np.array_equal(values[0], values[:, 0]):
        return np.array_equal(values, values.T)
    return flat[0] == flat[-1] and bool((flat == flat[0]).all())


def _may_be_stack(tensor: StoredTensor, axes: tuple[int, ...], target_count: int) -> bool:
    """Whether each slice along these axes could be the source of several targets."""
    first, stop = axes[0], axes[0] + len(axes)
    has_slices = _is_divisible(tensor) and len(tensor.shape) > stop
    return has_slices and math.prod(tensor.shape[first:stop]) <= target_count


def _split_point(prefixes: Array, known: Array) -> int:
    """The index that cuts off the longest prefix or suffix with a `known` fingerprint, or 0."""
    length, cuts = prefixes.size - 1, np.arange(1, prefixes.size - 1)
    both = np.stack([prefixes, prefixes[-1] - prefixes])
    is_prefix, is_suffix = known[known.searchsorted(both) % known.size] == both
    # Tensors that differ in a few elements share a prefix too, but seldom a round one.
    is_round = np.gcd(cuts, length) * _MAX_UNNUMBERED >= length
    is_likely = (is_prefix & is_suffix)[1:-1] | is_round
    prefix_lengths = (is_prefix[1:-1] & ~is_prefix[2:]) * cuts
    suffix_lengths = (is_suffix[1:-1] & ~is_suffix[:-2]) * (length - cuts)
    longest = is_likely * np.maximum(prefix_lengths, suffix_lengths)
    return int(cuts[longest.argmax()]) if longest.any() else 0


class _SameDtypeSearch:
    """Derives targets from sources of the same dtype. Sources are read only when needed."""

    def __init__(self, sources: _Tensors, all_names: Collection[str], workers: Workers) -> None:
        """`all_names` are those of every dtype, since a stack takes each name that fits it."""
        self._all_names, self._workers = all_names, workers
        self._sources = [_SourcePart(SourceView(name), tensor) for name, tensor in sources.items()]
        self._unread_by_size: dict[int, list[_SourcePart]] = defaultdict(list)
        for source in self._sources:
            self._unread_by_size[_size(source.tensor)].append(source)
        self._sizes = sorted(self._unread_by_size, reverse=True)
        self._by_fingerprint: dict[int, list[_SourcePart]] = defaultdict(list)
        #: The fingerprints of the targets that may yet be compounds.
        self._unmatched: dict[str, int] = {}
        self._slice_prints: dict[StoredTensor, dict[int, Array]] = {}
        self._digests: dict[StoredTensor, bytes] = {}
        self._search_inside([])
        #: What is known of the targets that have no derivation.
        self.remarks: dict[str, str] = {}

    def find_copies(self, targets: _Tensors) -> dict[str, Derivation]:
        """Derive the targets that are one whole source, in any arrangement."""
        prints = fingerprints(targets.values(), self._workers)
        self._read_sources({_size(tensor) for tensor in targets.values()})
        found: dict[str, Derivation] = {}
        for name, tensor in targets.items():
            candidates = self._by_fingerprint.get(prints[tensor], [])
            if confirmed := self._confirm(tensor, candidates):
                found[name] = confirmed
            elif _is_divisible(tensor):
                self._unmatched[name] = prints[tensor]
                if prints[tensor] == constant_fingerprint(tensor):
                    self.remarks[name] = CONSTANT
                elif candidates:
                    self.remarks[name] = _REORDERED.format(candidates[0].name)
        return found

    def find_compounds(self, targets: _Tensors, used: Collection[str]) -> dict[str, Derivation]:
        """Derive the fused, split and stacked targets. `used` are the sources that have copies."""
        waiting = {name: tensor for name, tensor in targets.items() if name in self._unmatched}
        found: dict[str, Derivation] = {}

        def derive_from(sources: list[_SourcePart], depth: int) -> dict[str, Derivation]:
            self._search_inside(sources)
            derived = {n: self._derive(t, depth, self._unmatched[n]) for n, t in waiting.items()}
            return {name: derivation for name, derivation in derived.items() if derivation}

        def keep(derived: dict[str, Derivation]) -> None:
            found.update(derived)
            for name in derived:
                del waiting[name]

        unused = [source for source in self._sources if source.name not in used]
        keep(derive_from(unused, _MAX_DEPTH))
        # A source may be a stack of fused tensors. Its first slice tells.
        for axes in (0,), (0, 0), (1,):
            stacks = [each for each in unused if _may_be_stack(each.tensor, axes, len(targets))]
            from_first = derive_from([next(each.slices(axes)) for each in stacks], 0)
            names = {view.name for each in from_first.values() for view in sources_of(each)}
            if slices := [part for s in stacks if s.name in names for part in s.slices(axes)]:
                keep(derive_from(slices, _MAX_DEPTH))
        # A source may be used whole and also in part, as an embedding is for a smaller head.
        row_shapes = {tensor.shape[1:] for tensor in waiting.values() if len(tensor.shape) > 1}
        reused = [s for s in self._sources if s.name in used and s.tensor.shape[1:] in row_shapes]
        keep(derive_from(reused, 0))
        for name, tensor in waiting.items():
            if len(tensor.shape) > 1:
                self._remark_on_padding(name, tensor)
        return found

    def _remark_on_padding(self, name: str, target: StoredTensor) -> None:
        """Note it if the target is a source with more rows, as a padded vocabulary is."""
        for shape in {source.tensor.shape for source in self._sources}:
            if shape[1:] == target.shape[1:] and target.shape[0] / 2 < shape[0] < target.shape[0]:
                rows = _Band(0, 1, 0, shape[0]).of(target)
                if sources := self._by_fingerprint.get(fingerprints([rows], self._workers)[rows]):
                    self.remarks[name] = _PADDED.format(shape[0], sources[0].name)

    def _search_inside(self, sources: Sequence[_SourcePart]) -> None:
        """Choose the sources whose bands are looked up from now on."""
        self._divisible = [source for source in sources if _is_divisible(source.tensor)]
        self._band_indexes: dict[int, _BandIndex] = {}
        self._end_prints: Array | None = None

    def _read_sources(self, sizes: Collection[int]) -> None:
        """Take the fingerprints of the sources that have one of these sizes."""
        new = [source for size in sizes for source in self._unread_by_size.pop(size, ())]
        prints = fingerprints([source.tensor for source in new], self._workers)
        for source in new:
            self._by_fingerprint[prints[source.tensor]].append(source)
            self._end_prints = None

    def _read_bits(self, tensor: StoredTensor) -> Array:
        """The bits of each element, so that NaN equals itself and -0.0 is not 0.0."""
        if 0 < tensor.nbytes <= MIB:  # Planning a read costs more than a small one does.
            data = bytes_of(np.empty(tensor.nbytes, np.uint8))
            tensor.read_into(0, data, Scratch())
        else:
            data = read_all([tensor], self._workers)[tensor]
        width = tensor.dtype.storage.itemsize
        bits = np.frombuffer(data, f"u{width}" if width <= 8 else f"V{width}")
        return bits if tensor.dtype.kind == "packed" else bits.reshape(tensor.shape)

    def _digest(self, tensor: StoredTensor) -> bytes:
        if tensor not in self._digests:
            self._digests[tensor] = hashlib.sha256(self._read_bits(tensor).tobytes()).digest()
        return self._digests[tensor]

    def _confirm(
        self, target: StoredTensor, candidates: Sequence[_SourcePart]
    ) -> Alternatives | None:
        """Those of the candidates that some arrangement turns into the target."""
        same_shape = [each for each in candidates if each.tensor.shape == target.shape]
        if target.dtype.kind == "packed":
            candidates = same_shape
        if not candidates:
            return None
        bits, options = self._read_bits(target), []
        hides_order = _hides_order(bits)
        if hides_order:  # Any shape would fit.
            candidates = same_shape or candidates
        # Equal candidates need the same arrangement, which is searched for once.
        arrangements: dict[object, tuple[Arrangement, ...] | None] = {}
        for (name, steps), tensor in candidates:
            key = (tensor.shape, self._digest(tensor)) if len(candidates) > 1 else None
            if key not in arrangements:
                arrangements[key] = find_arrangements(self._read_bits(tensor), bits)
            if (more_steps := arrangements[key]) is not None:
                options.append(SourceView(name, steps + more_steps))
        return Alternatives(tuple(options), hides_order) if options else None

    def _slice_prints_of(self, source: _SourcePart) -> dict[int, Array]:
        if source.tensor not in self._slice_prints:
            self._slice_prints[source.tensor] = slice_fingerprints(source.tensor, self._workers)
        return self._slice_prints[source.tensor]

    def _bands(self, source: _SourcePart, size: int) -> Iterator[_BandSeries]:
        """The bands of a source that have `size` elements, along any axis."""
        for axis, length in enumerate(source.tensor.shape):
            count, rest = divmod(size * length, _size(source.tensor))
            if rest or count >= length or axis not in self._slice_prints_of(source):
                continue
            for groups in divisors(math.gcd(count, length)):
                prefixes = prefix_sums(self._slice_prints_of(source)[axis], groups)
                # In groups, a band starts only where a split into equal parts would start one.
                step = math.gcd(count, length) // groups if groups > 1 else 1
                width = count // groups
                prints = prefixes[width::step] - prefixes[:-width:step]
                yield _BandSeries(source, _Band(axis, groups, 0, width), step, prints)

    def _band_index(self, size: int) -> _BandIndex:
        if size not in self._band_indexes:
            if len(self._band_indexes) >= _MAX_CACHED_INDEXES:
                del self._band_indexes[next(iter(self._band_indexes))]
            series = [each for source in self._divisible for each in self._bands(source, size)]
            self._band_indexes[size] = _BandIndex(series)
        return self._band_indexes[size]

    def _derive(
        self, target: StoredTensor, depth: int, fingerprint: int | None = None
    ) -> Derivation | None:
        """Derive a target as a source, as a band of one, or if `depth` allows from its parts."""
        size = _size(target)
        self._read_sources([size])
        if fingerprint is None:
            fingerprint = fingerprints([target], self._workers)[target]
        if confirmed := self._confirm(target, self._by_fingerprint.get(fingerprint, [])):
            return confirmed
        if size < _MIN_PART_SIZE:
            return None
        bands = self._band_index(size).find(fingerprint)
        if fingerprint == constant_fingerprint(target):
            # Zeros between other values have one position, and those among more zeros have many.
            some = list(islice(bands, _MAX_CONSTANT_BANDS))
            counts = Counter(band.name for band in some)
            unique = [band for band in some if counts[band.name] == 1]
            return self._confirm(target, unique) if len(some) < _MAX_CONSTANT_BANDS else None
        confirmed = self._confirm(target, list(bands))
        if confirmed or not depth:
            return confirmed
        self._read_sources([each for each in self._sizes if each < size])
        slice_prints = slice_fingerprints(target, self._workers)
        return (
            self._from_whole_sources(target, slice_prints)
            or self._from_slices(target, depth - 1)
            or self._from_two_parts(target, slice_prints, depth - 1)
        )

    def _from_whole_sources(
        self, target: StoredTensor, slice_prints: dict[int, Array]
    ) -> Derivation | None:
        """Derive the target as whole sources side by side, or interleaved as by heads."""
        ways = [(n, axis) for axis in slice_prints for n in divisors(target.shape[axis])[:-1]]
        for groups, axis in sorted(ways):
            tiles = self._tile(_size(target), axis, groups, prefix_sums(slice_prints[axis], groups))
            if tiles and (derivation := self._from_tiles(target, tiles)):
                return derivation
        return None

    def _tile(
        self, size: int, axis: int, groups: int, prefixes: Array
    ) -> list[tuple[_Band, list[_SourcePart]]]:
        """Cut a target into bands that have the fingerprints of sources. Empty if that fails."""
        length = prefixes.size - 1
        per_index = size // length
        widths = [n // per_index for n in self._sizes if n % per_index == 0 and 0 < n < size]
        tiles, start = [], 0
        while start < length:
            for stop in (start + width for width in widths if start + width <= length):
                fingerprint = (int(prefixes[stop]) - int(prefixes[start])) % MODULUS
                if fingerprint in self._by_fingerprint:
                    break
            else:
                return []
            tiles.append((_Band(axis, groups, start, stop), self._by_fingerprint[fingerprint]))
            start = stop
        return tiles

    def _from_tiles(
        self, target: StoredTensor, tiles: list[tuple[_Band, list[_SourcePart]]]
    ) -> Derivation | None:
        """Confirm the sources of each band, and join them."""
        first = tiles[0][0]
        axis, width = first.axis, first.stop
        if first.groups == 1 and all(band.stop - band.start == width for band, _ in tiles):
            # Numbered sources are a stack, so that the rule serves any count of them.
            stack = _Band(axis, len(tiles), 0, width).of(target) if width > 1 else target
            slices = [self._confirm(_at_index(stack, axis, n), s) for n, (_, s) in enumerate(tiles)]
            if stacking := self._stack(slices, stack.shape, axis, merges_with_next=width > 1):
                return stacking
        parts = [self._confirm(band.of(target), sources) for band, sources in tiles]
        if not all(parts):
            return None
        steps = tuple(step.reversed() for step in first.grouping(target.shape))
        return Concatenation(tuple(filter(None, parts)), axis + len(steps), steps)

    def _stack(
        self,
        slices: Sequence[Derivation | None],
        shape: Shape,
        axis: int,
        merges_with_next: bool = False,
    ) -> Derivation | None:
        """Stack the slices along `axis` of `shape`, if no further source is numbered so."""
        stacking = as_stacking(list(filter(None, slices))) if all(slices) else None
        if not stacking:
            return None
        names = {view.name for view in sources_of(stacking)}
        with_one_more = sources_of(stacking._replace(length=stacking.length + 1))
        if any(view.name in self._all_names and view.name not in names for view in with_one_more):
            return None
        order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape)))
        step = Arrangement.permute((shape[axis], *shape[:axis], *shape[axis + 1 :]), order)
        if merges_with_next:
            merged = step.after[axis] + step.after[axis + 1]
            step = step._replace(after=(*step.after[:axis], merged, *step.after[axis + 2 :]))
        return stacking._replace(steps=() if step.is_identity else (step,))

    def _from_slices(self, target: StoredTensor, depth: int) -> Derivation | None:
        """Derive the target as a stack of tensors that are themselves fused, split or stacked."""
        if len(target.shape) < 2:
            return None
        for axis, length in enumerate(target.shape):
            if length > max(len(self._sources), _MAX_UNNUMBERED) or (length == 1 and axis):
                continue
            slices: list[Derivation] = []
            for index in range(length):
                if not (derivation := self._derive(_at_index(target, axis, index), depth)):
                    break
                slices.append(derivation)
                if index == 1 and length > _MAX_UNNUMBERED and not as_stacking(slices):
                    break
            else:
                if stacking := self._stack(slices, target.shape, axis):
                    return stacking
                if 1 < length <= _MAX_UNNUMBERED:
                    bands = (_Band(axis, 1, n, n + 1) for n in range(length))
                    parts = [self._derive(band.of(target), depth) for band in bands]
                    if all(parts):
                        return Concatenation(tuple(filter(None, parts)), axis)
        return None

    def _known_ends(self) -> Array:
        """The sorted fingerprints of all sources, and of each prefix and suffix of their axes."""
        if self._end_prints is None:
            prints = [np.array(list(self._by_fingerprint), np.uint64)]
            for source in self._divisible:
                for slice_prints in self._slice_prints_of(source).values():
                    prefixes = prefix_sums(slice_prints, 1)
                    prints += [prefixes[1:-1], prefixes[-1] - prefixes[1:-1]]
            self._end_prints = np.sort(np.concatenate(prints))
        return self._end_prints

    def _from_two_parts(
        self, target: StoredTensor, slice_prints: dict[int, Array], depth: int
    ) -> Derivation | None:
        """Derive the target as two parts, of which one is a source or one end of a source."""
        known = self._known_ends()
        if not known.size:
            return None
        for axis, prints in slice_prints.items():
            length, cut = prints.size, _split_point(prefix_sums(prints, 1), known)
            if min(cut, length - cut) * _size(target) // length < _MIN_PART_SIZE:
                continue
            parts: list[Derivation] = []
            for start, stop in (0, cut), (cut, length):
                if not (part := self._derive(_Band(axis, 1, start, stop).of(target), depth)):
                    break
                if isinstance(part, Concatenation) and (part.axis, part.steps) == (axis, ()):
                    parts += part.parts
                else:
                    parts.append(part)
            else:
                return Concatenation(tuple(parts), axis)
        return None


def _may_convert(source: DType, target: DType) -> bool:
    kinds = {source.kind, target.kind}
    are_integers = kinds <= {"bool", "int", "uint"} and target.kind != "bool"
    return source is target or kinds == {"float"} or are_integers


def _cast_all(tensors: _Tensors, dtype: DType) -> dict[str, StoredTensor]:
    """Cast the tensors lazily. Tied ones stay tied."""
    casts = {tensor: cast_unchecked(tensor, dtype) for tensor in tensors.values()}
    return {name: casts[tensor] for name, tensor in tensors.items()}


class ExactMatches:
    """How targets derive from sources. Each is compared in its dtype, or else in a source's."""

    def __init__(self, sources: _Tensors, targets: _Tensors, workers: Workers) -> None:
        self.derivations: dict[str, Derivation] = {}
        #: The dtype in which each was found.
        self.dtypes: dict[str, DType] = {}
        #: What is known of the targets that have no derivation.
        self.remarks: dict[str, str] = {}
        # Copies come first in every dtype, since the search for a compound is slow to fail.
        searches = []
        for dtype, given, wanted in self._rounds(sources, targets):
            if given and wanted:
                search = _SameDtypeSearch(_cast_all(given, dtype), sources, workers)
                wanted = _cast_all(wanted, dtype)
                searches.append((dtype, search, wanted))
                self._add(search.find_copies(wanted), dtype)
        used = {view.name for each in self.derivations.values() for view in sources_of(each)}
        for dtype, search, wanted in searches:
            waiting = {name: each for name, each in wanted.items() if name not in self.derivations}
            self._add(search.find_compounds(waiting, used), dtype)
            self.remarks = search.remarks | self.remarks

    def _add(self, found: Mapping[str, Derivation], dtype: DType) -> None:
        self.derivations |= found
        self.dtypes |= dict.fromkeys(found, dtype)

    def _rounds(
        self, sources: _Tensors, targets: _Tensors
    ) -> Iterator[tuple[DType, _Tensors, _Tensors]]:
        """Each dtype to compare in, with the sources and the targets that take part."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in targets.values()):
            given = {n: t for n, t in sources.items() if _may_convert(t.dtype, dtype)}
            yield dtype, given, {n: t for n, t in targets.items() if t.dtype is dtype}
        # The sources may be rounded copies of the targets.
        for dtype in dict.fromkeys(t.dtype for t in sources.values() if t.dtype.kind == "float"):
            wanted = {
                name: tensor
                for name, tensor in targets.items()
                if name not in self.derivations and tensor.dtype.kind == "float"
                if tensor.dtype is not dtype and tensor.dtype.bits >= dtype.bits
            }
            yield dtype, {n: t for n, t in sources.items() if t.dtype is dtype}, wanted


def _apply_steps(node: Prediction, shape: Shape, steps: Iterable[Step]) -> tuple[Prediction, Shape]:
    for step in steps:
        if isinstance(step, Arrangement):
            strides = Selection.everything(step.factors).strides
            lengths = tuple(step.factors[n] for n in step.order)
            selection = Selection(0, lengths, tuple(strides[n] for n in step.order))
            shape = tuple(math.prod(step.factors[n] for n in axis) for axis in step.after)
        else:
            index = slice(step.start, step.stop) if isinstance(step, AxisSlice) else step.at
            selection = _select(shape, step.axis, index)
            shape = selection.shape
        node = view_of(node, selection)
    return node, shape


def as_prediction(derivation: Derivation, leaf: Callable[[str], Leaf]) -> tuple[Prediction, Shape]:
    """Turn a derivation into a prediction and its shape. `leaf` gives the source of a name."""
    if isinstance(derivation, Alternatives):
        name, steps = derivation.options[0]
        return _apply_steps(leaf(name), leaf(name).tensor.shape, steps)
    if isinstance(derivation, Stacking):
        stack, axis = derivation, 0

        def leaf_at(index: int, name: str) -> Leaf:
            return leaf(stack.name_at(name, index))

        parts = [as_prediction(stack.each, partial(leaf_at, n)) for n in range(stack.length)]
        shape = (stack.length, *parts[0][1])
    else:
        axis, parts = derivation.axis, [as_prediction(each, leaf) for each in derivation.parts]
        first = parts[0][1]
        shape = (*first[:axis], sum(each[axis] for _, each in parts), *first[axis + 1 :])
    whole = concat_of([node for node, _ in parts], math.prod(shape[:axis]))
    return _apply_steps(whole, shape, derivation.steps)
