"""Finds the tensors that are close to others once those are transposed, fused or split.

Unlike `exact`, it reads only samples and needs no equal values, so it also finds a fine-tune or a
quantised copy in another layout. In return it knows only the usual layouts.

A target is covered from its start with segments of the sources. Where one segment ends, the search
goes on from there, in the target and in the source.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np

from hptio.checkpoint.selection import Selection
from hptio.relatives.arrangements import divisors
from hptio.relatives.predictions import (
    Leaf,
    ScoredPrediction,
    Zeros,
    concat_of,
    value_count,
    values_of,
    view_of,
)
from hptio.relatives.samples import MAX_DISTANCE, SAMPLE_LENGTH, SamplePoint, Sampler, similar_rows
from hptio.tensor.dtype import Shape

_MAX_PERMUTED_AXES = 4
# Each round compares every cursor again, which costs about as much as saving so many bytes.
_BYTES_PER_COMPARISON, _FREE_COMPARISONS, _MIN_ROUNDS = 512, 1 << 20, 8
_MAX_GAPS, _MAX_VECTORS_PER_GAP = 48, 4


class _Cursor(NamedTuple):
    """A position in a tensor whose values are read in some order."""

    leaf: Leaf
    order: Selection
    start: int = 0

    @classmethod
    def at_start(cls, leaf: Leaf) -> "_Cursor":
        return cls(leaf, Selection.everything(values_of(leaf.tensor).shape))

    @property
    def point(self) -> SamplePoint:
        return view_of(self.leaf, self.order), self.start

    @property
    def remaining(self) -> int:
        return math.prod(self.order.shape) - self.start

    def skip(self, count: int) -> "_Cursor":
        return self._replace(start=self.start + count)

    def permute(self, axes: tuple[int, ...]) -> "_Cursor":
        _, shape, strides = self.order
        order = Selection(0, tuple(shape[n] for n in axes), tuple(strides[n] for n in axes))
        return self._replace(order=order)


def _rotary_orders(start: int, size: int, columns: int) -> Iterator[Selection]:
    """Orders of rows that interleave or separate the two halves of each head, for each head size.

    The two conventions for rotary embeddings differ so: transformers has one and GGUF the other.
    """
    rows, rest = divmod(size, columns)
    if rest:
        return
    for head in divisors(rows):
        if head > 2 and head % 2 == 0:
            for outer in dict.fromkeys([head // 2, 2]):
                lengths = rows // head, outer, head // outer, columns
                yield Selection(start, lengths, (head * columns, columns, outer * columns, 1))


def _orientations(source: Leaf, target_shapes: Collection[Shape]) -> Iterator[_Cursor]:
    """A source as it is stored, transposed if it is a matrix, and permuted to a target's shape."""
    as_stored = _Cursor.at_start(source)
    yield as_stored
    shape = as_stored.order.shape
    if len(shape) == 2 and shape[1] < SAMPLE_LENGTH:  # Its first sample goes beyond the first row.
        for order in _rotary_orders(0, as_stored.remaining, shape[1]):
            yield _Cursor(source, order)
    axes = [axis for axis, length in enumerate(shape) if length != 1]
    if len(axes) <= _MAX_PERMUTED_AXES:
        for permutation in list(permutations(axes))[1:]:
            if len(axes) == 2 or tuple(shape[axis] for axis in permutation) in target_shapes:
                yield as_stored.permute(permutation)


def _gap_lengths(vector_lengths: Collection[int]) -> list[int]:
    """The smallest totals that a few vectors can add up to."""
    gaps, shortest = {0}, sorted(vector_lengths)[:_MAX_GAPS]
    for _ in range(_MAX_VECTORS_PER_GAP):
        gaps |= {gap + length for gap in gaps for length in shortest}
        gaps = set(sorted(gaps)[: _MAX_GAPS + 1])
    return sorted(gaps - {0})


class ApproximateMatcher:
    """Covers target tensors with segments of source tensors."""

    def __init__(self, sampler: Sampler, vector_lengths: Collection[int]) -> None:
        """`vector_lengths` are those of the base's vectors, which may be too short to sample.

        A flat buffer of many tensors has gaps of such lengths between the segments that are found.
        """
        self._sampler = sampler
        self._gaps = _gap_lengths(vector_lengths)
        self._longest_vector = max(vector_lengths, default=0)
        #: Whether a target began just as a source does, and then went on in an unknown order.
        self.met_unknown_order = False
        #: The rotary order that last fitted, which the next layer is likely to have too.
        self._last_rotary: Shape = ()
        #: The positions in the sources where a segment may begin, and their samples.
        self._sources: list[_Cursor] = []
        self._source_samples = np.zeros((0, SAMPLE_LENGTH), np.float32)
        self._tried: set[tuple[_Cursor, _Cursor]] = set()

    def match(
        self, targets: Collection[Leaf], sources: Collection[Leaf]
    ) -> dict[Leaf, ScoredPrediction]:
        """Predict the targets: first as they are stored, and then the matrices column by column."""
        shapes = {tuple(n for n in values_of(each.tensor).shape if n != 1) for each in targets}
        self._add_sources([each for source in sources for each in _orientations(source, shapes)])
        found: dict[Leaf, ScoredPrediction] = {}
        for by_columns in False, True:
            cursors = [_Cursor.at_start(each) for each in targets if each not in found]
            if by_columns:
                cursors = [each.permute((1, 0)) for each in cursors if len(each.order.shape) == 2]
            for target, segments in self._cover(cursors).items():
                found[target] = self._join(target, segments, by_columns)
        return found

    def _join(
        self, target: Leaf, segments: list[ScoredPrediction], by_columns: bool
    ) -> ScoredPrediction:
        """One prediction from a target's segments, with zeros for what they leave at the end."""
        parts = [segment.prediction for segment in segments]
        missing = value_count(target) - sum(map(value_count, parts))
        whole = concat_of([*parts, Zeros(missing)] if missing else parts)
        if by_columns:
            shape = values_of(target.tensor).shape[::-1]
            whole = view_of(whole, Selection.everything(shape).transposed())
        distance = max(segment.distance for segment in segments)
        if 2 * missing > value_count(target):
            self.met_unknown_order |= distance == 0
            distance = math.inf  # It is used only if nothing better is found.
        return ScoredPrediction(distance, whole)

    def _add_sources(self, cursors: list[_Cursor]) -> None:
        if cursors:
            self._sources += cursors
            samples = self._sampler.read([each.point for each in cursors])
            self._source_samples = np.concatenate([self._source_samples, samples])

    def _cover(self, targets: list[_Cursor]) -> dict[Leaf, list[ScoredPrediction]]:
        """Find each target's segments, one a round. After an empty round, try skipping a gap."""
        segments: dict[Leaf, list[ScoredPrediction]] = defaultdict(list)
        cursors = {each.leaf: each for each in targets}
        nbytes = sum(leaf.tensor.nbytes for leaf in cursors)
        budget = _FREE_COMPARISONS + nbytes // _BYTES_PER_COMPARISON
        is_stuck = False
        for _ in range(_MIN_ROUNDS + budget // (len(cursors) + len(self._sources))):
            starts = self._after_gaps(cursors.values()) if is_stuck else cursors.values()
            found = self._next_segments([s for s in starts if s.remaining >= SAMPLE_LENGTH])
            # Of one target's gaps, the shortest comes last and so stays in the dict.
            found.sort(key=lambda pair: -pair[0].start)
            earliest = {cursor.leaf: (cursor, segment) for cursor, segment in found}
            for leaf, (cursor, segment) in earliest.items():
                if gap := cursor.start - cursors[leaf].start:
                    segments[leaf].append(ScoredPrediction(0, Zeros(gap)))
                segments[leaf].append(segment)
                cursors[leaf] = cursor.skip(value_count(segment.prediction))
            if is_stuck and not found:
                break
            is_stuck = not found
        return segments

    def _after_gaps(self, cursors: Collection[_Cursor]) -> Iterator[_Cursor]:
        """The positions at which the flat buffers among the targets may go on."""
        for cursor in cursors:
            if len(cursor.order.shape) == 1 and cursor.remaining > 2 * self._longest_vector:
                yield from map(cursor.skip, self._gaps)

    def _next_segments(self, targets: list[_Cursor]) -> list[tuple[_Cursor, ScoredPrediction]]:
        """The best segment at each position that has one. The rest of its source is a new one."""
        samples = self._sampler.read([each.point for each in targets])
        found, rests = [], []
        for row, similar in similar_rows(samples, self._source_samples):
            target, candidates = targets[row], []
            for source in (self._sources[number] for number in similar):
                if (target, source) not in self._tried:
                    self._tried.add((target, source))
                    if segment := self._segment(target, source):
                        candidates.append((segment, source))
            if candidates:
                segment, source = min(candidates, key=lambda pair: pair[0].distance)
                found.append((target, segment))
                rests.append(source.skip(value_count(segment.prediction)))
        self._add_sources([each for each in rests if each.remaining >= SAMPLE_LENGTH])
        return found

    def _segment(self, target: _Cursor, source: _Cursor) -> ScoredPrediction | None:
        """The source's values up to where either tensor ends, if they are close in some order."""
        distance_at_start = self._sampler.distance(target.point, source.point)
        if distance_at_start >= MAX_DISTANCE:
            return None
        for order in self._orders(source, min(target.remaining, source.remaining)):
            part = view_of(source.point[0], order)
            if (distance := self._sampler.inner_distance(target.point, part)) < MAX_DISTANCE:
                self._last_rotary = order.shape[1:] or self._last_rotary
                return ScoredPrediction(distance, part)
        self.met_unknown_order |= distance_at_start == 0
        return None

    def _orders(self, source: _Cursor, size: int) -> Iterator[Selection]:
        """The orders in which a segment may lie, the likeliest first."""
        yield Selection(source.start, (size,), (1,))
        rotary = _rotary_orders(source.start, size, source.order.shape[-1])
        yield from sorted(rotary, key=lambda order: order.shape[1:] != self._last_rotary)
