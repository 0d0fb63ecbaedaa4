"""Finds the tensors that are near to others once those are transposed, fused or split.

A target is covered from its start with runs of the sources. Where one run ends, the search goes on
from there, in the target and in the source.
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
    Match,
    Zeros,
    concatenated,
    value_count,
    values_of,
    viewed,
)
from hptio.relatives.samples import LENGTH, NEAR, Sampler, Spot, look_alikes
from hptio.tensor.dtype import Shape

_HIGHEST_PERMUTED_RANK = 4
# Each round looks at every open end again, which costs about as much as saving so many bytes.
_BYTES_FOR_A_LOOK, _FREE_LOOKS, _LEAST_ROUNDS = 512, 1 << 20, 8
_MOST_GAPS, _MOST_VECTORS_IN_A_GAP = 48, 4


class Strand(NamedTuple):
    """A tensor with its axes in some order, from one of its values on."""

    leaf: Leaf
    order: Selection
    start: int = 0

    @classmethod
    def of(cls, leaf: Leaf) -> "Strand":
        return cls(leaf, Selection.everything(values_of(leaf.tensor).shape))

    @property
    def spot(self) -> Spot:
        return viewed(self.leaf, self.order), self.start

    @property
    def left(self) -> int:
        return math.prod(self.order.shape) - self.start

    def permuted(self, axes: tuple[int, ...]) -> "Strand":
        _, shape, strides = self.order
        order = Selection(0, tuple(shape[n] for n in axes), tuple(strides[n] for n in axes))
        return self._replace(order=order)


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _rotary_orders(start: int, size: int, columns: int) -> Iterator[Selection]:
    """Rows with the two halves of each head interleaved or parted, for each size of head.

    The two conventions for rotary embeddings differ so, and GGUF has the other one.
    """
    rows, rest = divmod(size, columns)
    for head in (each for each in divisors(rows) if each > 2 and not each % 2 and not rest):
        for outer in {head // 2: None, 2: None}:
            lengths = rows // head, outer, head // outer, columns
            yield Selection(start, lengths, (head * columns, columns, outer * columns, 1))


def orientations(source: Leaf, shapes: Collection[Shape]) -> Iterator[Strand]:
    """As it lies, transposed if it is a matrix, and in any order of axes that gives a shape."""
    yield (plain := Strand.of(source))
    shape = plain.order.shape
    if len(shape) == 2 and shape[1] < LENGTH:  # Its first sample goes beyond the first row.
        yield from (Strand(source, each) for each in _rotary_orders(0, plain.left, shape[1]))
    axes = [axis for axis, length in enumerate(shape) if length != 1]
    if len(axes) <= _HIGHEST_PERMUTED_RANK:
        for order in list(permutations(axes))[1:]:
            if len(axes) == 2 or tuple(shape[axis] for axis in order) in shapes:
                yield plain.permuted(order)


class Tiling:
    def __init__(self, sampler: Sampler, lengths: Collection[int]) -> None:
        """`lengths` are those of the base's vectors, which may be too short or constant to find."""
        self._sampler, gaps = sampler, {0}
        for _ in range(_MOST_VECTORS_IN_A_GAP):
            gaps |= {gap + length for gap in gaps for length in sorted(lengths)[:_MOST_GAPS]}
            gaps = set(sorted(gaps)[: _MOST_GAPS + 1])
        self._gaps, self._longest = sorted(gaps - {0}), max(lengths, default=0)
        #: Whether a target began just as a source does, and then went on in an unknown order.
        self.met_unknown_order = False
        #: The rotary order that last served, which the next layer is likely to have too.
        self._likely: Shape = ()
        #: The places in the sources where a run may begin, and their samples.
        self._sources: list[Strand] = []
        self._rows = np.zeros((0, LENGTH), np.float32)
        self._tried: set[tuple[Strand, Strand]] = set()

    def _orders(self, source: Strand, size: int) -> Iterator[Selection]:
        yield Selection(source.start, (size,), (1,))
        rotary = _rotary_orders(source.start, size, source.order.shape[-1])
        yield from sorted(rotary, key=lambda order: order.shape[1:] != self._likely)

    def _run(self, target: Strand, source: Strand) -> Match | None:
        """The longest run that both have from here on."""
        if (first := self._sampler.distance(target.spot, source.spot)) >= NEAR:
            return None
        for order in self._orders(source, min(target.left, source.left)):
            part = viewed(source.spot[0], order)
            if (distance := self._sampler.distance_inside(target.spot, part)) < NEAR:
                self._likely = order.shape[1:] or self._likely
                return Match(distance, part)
        self.met_unknown_order |= not first
        return None

    def _advance(self, fronts: list[Strand]) -> Iterator[tuple[Strand, Match]]:
        """The best run from each of those places that has one. What it leaves is a new source."""
        ours, ends = self._sampler.rows([each.spot for each in fronts]), []
        for number, alike in look_alikes(ours, self._rows):
            target, found = fronts[number], []
            for source in (self._sources[each] for each in alike):
                if (target, source) not in self._tried and (run := self._run(target, source)):
                    found.append((run, source))
                self._tried.add((target, source))
            if found:
                run, source = min(found, key=lambda each: each[0].distance)
                ends.append(source._replace(start=source.start + value_count(run.prediction)))
                yield target, run
        self._add_sources([each for each in ends if each.left >= LENGTH])

    def _add_sources(self, strands: list[Strand]) -> None:
        if strands:
            self._sources += strands
            rows = self._sampler.rows([each.spot for each in strands])
            self._rows = np.concatenate([self._rows, rows])

    def _runs(self, targets: list[Strand]) -> dict[Leaf, list[Match]]:
        """A flat buffer may go on after vectors that were not found, which become zeros."""
        runs: dict[Leaf, list[Match]] = defaultdict(list)
        fronts, is_stuck = {each.leaf: each for each in targets}, False
        nbytes, ends = sum(each.tensor.nbytes for each in fronts), len(fronts) + len(self._sources)
        for _ in range(_LEAST_ROUNDS + (_FREE_LOOKS + nbytes // _BYTES_FOR_A_LOOK) // ends):
            places = list(fronts.values())
            if is_stuck:
                flat = (e for e in places if len(e.order.shape) == 1 and e.left > 2 * self._longest)
                places = [e._replace(start=e.start + gap) for e in flat for gap in self._gaps]
            found = self._advance([each for each in places if each.left >= LENGTH])
            # Of several gaps, the shortest comes last and stays.
            first = {each[0].leaf: each for each in sorted(found, key=lambda e: -e[0].start)}
            for leaf, (at, run) in first.items():
                gap = at.start - fronts[leaf].start
                runs[leaf] += [Match(0, Zeros(gap)), run] if gap else [run]
                fronts[leaf] = at._replace(start=at.start + value_count(run.prediction))
            if is_stuck and not first:
                break
            is_stuck = not first
        return runs

    def matches(self, targets: Collection[Leaf], sources: Collection[Leaf]) -> dict[Leaf, Match]:
        """Targets are tried as they lie, and matrices then by columns."""
        shapes = {_squeezed(values_of(each.tensor).shape) for each in targets}
        self._add_sources([each for source in sources for each in orientations(source, shapes)])
        found: dict[Leaf, Match] = {}
        for by_columns in False, True:
            fronts = [Strand.of(each) for each in targets if each not in found]
            if by_columns:
                fronts = [each.permuted((1, 0)) for each in fronts if len(each.order.shape) == 2]
            for target, runs in self._runs(fronts).items():
                parts = [run.prediction for run in runs]
                missing = value_count(target) - sum(map(value_count, parts))
                whole = concatenated(parts + [Zeros(missing)] * bool(missing))
                if by_columns:
                    shape = values_of(target.tensor).shape[::-1]
                    whole = viewed(whole, Selection.everything(shape).transposed())
                distance = max(run.distance for run in runs)
                if 2 * missing > value_count(target):  # It serves only if nothing better is found.
                    self.met_unknown_order, distance = (
                        self.met_unknown_order or not distance,
                        math.inf,
                    )
                found[target] = Match(distance, whole)
        return found
