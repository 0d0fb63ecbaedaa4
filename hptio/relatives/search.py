"""Finds how each target tensor comes from source tensors of the same dtype.

Fingerprints propose the sources, and a comparison of the values confirms them and finds their
order. That comparison holds one source and one target, or one part of each, in memory.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.reading import read_all
from hptio.relatives.arrangements import Arrangement, divisors, find_arrangements
from hptio.relatives.derivations import (
    Choice,
    Derivation,
    Joined,
    Taken,
    sources_of,
    stacked,
)
from hptio.relatives.fingerprints import MODULUS, fingerprints, if_constant, profile
from hptio.relatives.runs import Run, Runs, Source, element_count, running_sums, slice_of, slices_of
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import bytes_of

CONSTANT = "all its elements are equal"
_REORDERED = "has the values of {!r}, in an order that no Map gives"
_PADDED = "its first {} rows are {!r}, and no Map adds the rest"
# Fewer elements than these are found inside other tensors by chance.
_SMALLEST_PART = 8
# How often a target is divided into parts that are themselves compound.
_DEEPEST = 3
# Slices that are not numbered alike are joined one by one. With more, it is no layout but a sort.
_MOST_UNNUMBERED = 16
_MOST_INDEXES, _MOST_CONSTANT_RUNS = 32, 256


class Search:
    """Derives targets from `sources`. Only the fingerprints that a target calls for are taken."""

    def __init__(
        self, sources: Mapping[str, StoredTensor], names: Collection[str], workers: Workers
    ) -> None:
        """`names` are all of the checkpoint's, since a stack takes every one that fits it."""
        self._names, self._workers = names, workers
        self._sources = [Source(Taken(name), tensor) for name, tensor in sources.items()]
        self._unread: dict[int, list[Source]] = defaultdict(list)
        for source in self._sources:
            self._unread[element_count(source.tensor)].append(source)
        self._sizes = sorted(self._unread, reverse=True)
        self._wholes: dict[int, list[Source]] = defaultdict(list)
        # The fingerprints of the targets that may yet be compounds.
        self._waiting: dict[str, int] = {}
        self._profiles: dict[StoredTensor, dict[int, Array]] = {}
        self._digests: dict[StoredTensor, bytes] = {}
        self._look_inside([])
        #: What is known of targets that have no derivation.
        self.remarks: dict[str, str] = {}

    def copies(self, targets: Mapping[str, StoredTensor]) -> dict[str, Derivation]:
        """The targets that are one whole source, in any arrangement."""
        prints = fingerprints(targets.values(), self._workers)
        self._read_sizes({element_count(tensor) for tensor in targets.values()})
        found: dict[str, Derivation] = {}
        for name, tensor in targets.items():
            alike = self._wholes.get(prints[tensor], [])
            if choice := self._choice(tensor, alike):
                found[name] = choice
            elif _is_divisible(tensor):
                self._waiting[name] = prints[tensor]
                if prints[tensor] == if_constant(tensor):
                    self.remarks[name] = CONSTANT
                elif alike:
                    self.remarks[name] = _REORDERED.format(alike[0].taken.name)
        return found

    def compounds(
        self, targets: Mapping[str, StoredTensor], used: Collection[str]
    ) -> dict[str, Derivation]:
        """Of the targets that `copies` left, those that are fused, split or stacked."""
        waiting = {name: tensor for name, tensor in targets.items() if name in self._waiting}
        found: dict[str, Derivation] = {}

        def attempt(sources: list[Source], depth: int) -> dict[str, Derivation]:
            self._look_inside(sources)
            derived = {n: self._derivation(t, depth, self._waiting[n]) for n, t in waiting.items()}
            return {name: derivation for name, derivation in derived.items() if derivation}

        def keep(more: dict[str, Derivation]) -> None:
            found.update(more)
            for name in more:
                del waiting[name]

        unused = [source for source in self._sources if source.taken.name not in used]
        keep(attempt(unused, _DEEPEST))
        # A source may be a stack of fused tensors. Its first slice tells.
        for axes in (0,), (0, 0), (1,):
            stacks = [s for s in unused if _may_stack(s.tensor, axes, len(targets))]
            firsts = attempt([next(slices_of(source, axes)) for source in stacks], 0)
            told = {taken.name for each in firsts.values() for taken in sources_of(each)}
            if slices := [e for s in stacks if s.taken.name in told for e in slices_of(s, axes)]:
                keep(attempt(slices, _DEEPEST))
        # A source may be used whole and also in part, as an embedding is for a smaller head.
        rows = {tensor.shape[1:] for tensor in waiting.values() if len(tensor.shape) > 1}
        twice = [s for s in self._sources if s.taken.name in used and s.tensor.shape[1:] in rows]
        keep(attempt(twice, 0))
        for name, tensor in waiting.items():
            self._note_padding(name, tensor)
        return found

    def _note_padding(self, name: str, target: StoredTensor) -> None:
        """Remark on a target that is a source with more rows, as a padded vocabulary is."""
        shapes = {source.tensor.shape for source in self._sources}
        for shape in shapes if len(target.shape) > 1 else ():
            if shape[1:] == target.shape[1:] and target.shape[0] / 2 < shape[0] < target.shape[0]:
                start = Run(0, 1, 0, shape[0]).of(target)
                if alike := self._wholes.get(fingerprints([start], self._workers)[start]):
                    self.remarks[name] = _PADDED.format(shape[0], alike[0].taken.name)

    def _look_inside(self, sources: Sequence[Source]) -> None:
        """Choose the sources in which parts are looked for."""
        self._divisible = [source for source in sources if _is_divisible(source.tensor)]
        self._runs: dict[int, Runs] = {}
        self._ends: Array | None = None

    def _read_sizes(self, sizes: Collection[int]) -> None:
        new = [source for size in sizes for source in self._unread.pop(size, ())]
        prints = fingerprints([source.tensor for source in new], self._workers)
        for source in new:
            self._wholes[prints[source.tensor]].append(source)
            self._ends = None

    def _values(self, tensor: StoredTensor) -> Array:
        """The bits of each element, so that NaN equals itself and -0.0 is not 0.0."""
        width = tensor.dtype.storage.itemsize
        if not 0 < tensor.nbytes <= MIB:
            data = read_all([tensor], self._workers)[tensor]
        else:  # Planning a read costs more than a small one does.
            tensor.read_into(0, data := bytes_of(np.empty(tensor.nbytes, np.uint8)), Scratch())
        values = np.frombuffer(data, f"u{width}" if width <= 8 else f"V{width}")
        return values if tensor.dtype.kind == "packed" else values.reshape(tensor.shape)

    def _digest(self, tensor: StoredTensor) -> bytes:
        if tensor not in self._digests:
            self._digests[tensor] = hashlib.sha256(self._values(tensor).tobytes()).digest()
        return self._digests[tensor]

    def _choice(self, target: StoredTensor, sources: Sequence[Source]) -> Choice | None:
        """Those of the sources that some arrangement turns into the target."""
        if target.dtype.kind == "packed":
            sources = [source for source in sources if source.tensor.shape == target.shape]
        if not sources:
            return None
        values, options = self._values(target), []
        hides_order = _hides_order(values)
        if hides_order:  # Any shape would fit.
            sources = [s for s in sources if s.tensor.shape == target.shape] or sources
        known: dict[object, tuple[Arrangement, ...] | None] = {}
        for (name, steps), tensor in sources:
            key = (tensor.shape, self._digest(tensor)) if len(sources) > 1 else None
            if key not in known:
                known[key] = find_arrangements(self._values(tensor), values)
            if (more := known[key]) is not None:
                options.append(Taken(name, steps + more))
        return Choice(tuple(options), hides_order) if options else None

    def _profile(self, source: Source) -> dict[int, Array]:
        if source.tensor not in self._profiles:
            self._profiles[source.tensor] = profile(source.tensor, self._workers)
        return self._profiles[source.tensor]

    def _runs_of(self, size: int) -> Runs:
        """The runs of this many elements, along any axis of any source."""
        if size not in self._runs:
            if len(self._runs) >= _MOST_INDEXES:
                del self._runs[next(iter(self._runs))]
            found = []
            for source in self._divisible:
                shape, whole = source.tensor.shape, element_count(source.tensor)
                for axis, length in enumerate(shape):
                    count, rest = divmod(size * length, whole)
                    if rest or count >= length or axis not in self._profile(source):
                        continue
                    for groups in divisors(math.gcd(count, length)):
                        running = running_sums(self._profile(source)[axis], groups)
                        # In groups, only where a split into equal parts would start one.
                        distance = math.gcd(count, length) // groups if groups > 1 else 1
                        width = count // groups
                        hashes = running[width::distance] - running[:-width:distance]
                        found.append((source, Run(axis, groups, 0, width), distance, hashes))
            self._runs[size] = Runs(found)
        return self._runs[size]

    def _derivation(
        self, target: StoredTensor, depth: int, whole: int | None = None
    ) -> Derivation | None:
        size = element_count(target)
        self._read_sizes([size])
        if whole is None:
            whole = fingerprints([target], self._workers)[target]
        if choice := self._choice(target, self._wholes.get(whole, [])):
            return choice
        if size < _SMALLEST_PART:
            return None
        runs = self._runs_of(size)[whole]
        if whole == if_constant(target):
            # Zeros between other values have one place, and those among more zeros have none.
            few = list(islice(runs, _MOST_CONSTANT_RUNS))
            counts = Counter(run.taken.name for run in few)
            lone = [run for run in few if counts[run.taken.name] == 1]
            return self._choice(target, lone) if len(few) < _MOST_CONSTANT_RUNS else None
        if (choice := self._choice(target, list(runs))) or not depth:
            return choice
        self._read_sizes([each for each in self._sizes if each < size])
        sums = profile(target, self._workers)
        return (
            self._tiled(target, sums)
            or self._sliced(target, depth - 1)
            or self._halved(target, sums, depth - 1)
        )

    def _tiled(self, target: StoredTensor, sums: dict[int, Array]) -> Derivation | None:
        """The target as whole sources side by side, or taking turns as with each head."""
        ways = sorted((g, axis) for axis in sums for g in divisors(target.shape[axis])[:-1])
        for groups, axis in ways:
            running = running_sums(sums[axis], groups)
            length = running.size - 1
            slab = element_count(target) // length
            widths = [
                n // slab for n in self._sizes if n % slab == 0 and 0 < n < element_count(target)
            ]
            tiles: list[tuple[Run, list[Source]]] = []
            start = 0
            while start < length:
                stops = (start + width for width in widths if start + width <= length)
                prints = ((s, (int(running[s]) - int(running[start])) % MODULUS) for s in stops)
                if not (hit := next((each for each in prints if each[1] in self._wholes), None)):
                    break
                tiles.append((Run(axis, groups, start, hit[0]), self._wholes[hit[1]]))
                start = hit[0]
            if start == length and (joined := self._from_tiles(target, tiles)):
                return joined
        return None

    def _from_tiles(
        self, target: StoredTensor, tiles: list[tuple[Run, list[Source]]]
    ) -> Derivation | None:
        axis, groups, _, width = tiles[0][0]
        shape = target.shape
        if groups == 1 and all(run.stop - run.start == width for run, _ in tiles):
            # Numbered sources are a stack, so that the rule serves any count of them.
            apart = Run(axis, len(tiles), 0, width).of(target) if width > 1 else target
            slices = [self._choice(slice_of(apart, axis, n), s) for n, (_, s) in enumerate(tiles)]
            if stack := self._stack(slices, apart.shape, axis, is_merged=width > 1):
                return stack
        parts = [self._choice(run.of(target), sources) for run, sources in tiles]
        if not all(parts):
            return None
        steps = tuple(step.reversed() for step in tiles[0][0].splitting(shape))
        return Joined(tuple(filter(None, parts)), axis + len(steps), steps)

    def _stack(
        self, slices: Sequence[Derivation | None], shape: Shape, axis: int, is_merged: bool = False
    ) -> Derivation | None:
        """The slices as a stack along `axis` of `shape`, which may then merge with the next."""
        if not all(slices) or not (stack := stacked(list(filter(None, slices)))):
            return None
        longer = stack._replace(length=stack.length + 1)
        beyond = {taken.name for taken in sources_of(longer)}
        if any(name in self._names for name in beyond - {t.name for t in sources_of(stack)}):
            return None
        order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape)))
        step = Arrangement.moving((shape[axis], *shape[:axis], *shape[axis + 1 :]), order)
        if is_merged:
            after = step.after
            step = step._replace(
                after=(*after[:axis], after[axis] + after[axis + 1], *after[axis + 2 :])
            )
        return stack._replace(steps=() if step.is_identity else (step,))

    def _sliced(self, target: StoredTensor, depth: int) -> Derivation | None:
        """The target as a stack of tensors that are themselves fused, split or stacked."""
        shape = target.shape
        for axis, length in enumerate(shape if len(shape) > 1 else ()):
            if length > max(len(self._sources), _MOST_UNNUMBERED) or (length == 1 and axis):
                continue
            slices: list[Derivation] = []
            for index in range(length):
                if not (each := self._derivation(slice_of(target, axis, index), depth)):
                    break
                slices.append(each)
                if index == 1 and length > _MOST_UNNUMBERED and not stacked(slices):
                    break
            else:
                if stack := self._stack(slices, shape, axis):
                    return stack
                if 1 < length <= _MOST_UNNUMBERED:
                    runs = (Run(axis, 1, n, n + 1) for n in range(length))
                    parts = [self._derivation(run.of(target), depth) for run in runs]
                    if all(parts):
                        return Joined(tuple(filter(None, parts)), axis)
        return None

    def _all_ends(self) -> Array:
        """In order, the fingerprints of all sources, and of each start and end of their axes."""
        if self._ends is None:
            ends = [np.array(list(self._wholes), np.uint64)]
            for source in self._divisible:
                for sums in self._profile(source).values():
                    running = running_sums(sums, 1)
                    ends += [running[1:-1], running[-1] - running[1:-1]]
            self._ends = np.sort(np.concatenate(ends))
        return self._ends

    def _halved(
        self, target: StoredTensor, sums: dict[int, Array], depth: int
    ) -> Derivation | None:
        """The target as two parts, of which one is a source, or one end of a source."""
        known = self._all_ends()
        for axis, each in sums.items() if known.size else ():
            length, place = each.size, _seam(running_sums(each, 1), known)
            if min(place, length - place) * element_count(target) // length < _SMALLEST_PART:
                continue
            parts: list[Derivation] = []
            for start, stop in (0, place), (place, length):
                if not (part := self._derivation(Run(axis, 1, start, stop).of(target), depth)):
                    break
                is_alike = isinstance(part, Joined) and (part.axis, part.steps) == (axis, ())
                parts += part.parts if isinstance(part, Joined) and is_alike else [part]
            else:
                return Joined(tuple(parts), axis)
        return None


def _seam(running: Array, known: Array) -> int:
    """The index at which the longest start or end with a known fingerprint stops, or else 0."""
    length, places = running.size - 1, np.arange(1, running.size - 1)
    sides = np.stack([running, running[-1] - running])
    starts, ends = known[known.searchsorted(sides) % known.size] == sides
    # Tensors that differ in a few elements share an end too, but seldom a round one.
    is_likely = (starts & ends)[1:-1] | (np.gcd(places, length) * _MOST_UNNUMBERED >= length)
    longest = is_likely * np.maximum(
        (starts[1:-1] & ~starts[2:]) * places, (ends[1:-1] & ~ends[:-2]) * (length - places)
    )
    return int(places[longest.argmax()]) if longest.any() else 0


def _hides_order(values: Array) -> bool:
    """Whether the array is constant, or a symmetric matrix."""
    flat = values.reshape(-1)
    if flat.size < 2:
        return False
    if values.ndim == 2 and np.array_equal(values[0], values[:, 0]):
        return np.array_equal(values, values.T)
    return flat[0] == flat[-1] and bool((flat == flat[0]).all())


def _is_divisible(tensor: StoredTensor) -> bool:
    return tensor.dtype.kind != "packed" and element_count(tensor) > 1


def _may_stack(tensor: StoredTensor, axes: tuple[int, ...], targets: int) -> bool:
    """Whether each slice along these axes could be the source of several targets."""
    first, stop = axes[0], axes[0] + len(axes)
    if not _is_divisible(tensor) or len(tensor.shape) <= stop:
        return False
    return math.prod(tensor.shape[first:stop]) <= targets
