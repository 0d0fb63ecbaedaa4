"""Runs of indices along an axis, which is what a fused tensor is made of, and their index."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import SelectedTensor
from hptio.checkpoint.selection import Selection
from hptio.relatives.arrangements import Arrangement
from hptio.relatives.derivations import (
    Cut,
    Pick,
    Taken,
)
from hptio.tensor.dtype import Array, Shape


def element_count(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape)


class Run(NamedTuple):
    """The same indices in each of `groups` equal stretches of an axis, as of each head."""

    axis: int
    groups: int
    start: int
    stop: int

    def splitting(self, shape: Shape) -> tuple[Arrangement, ...]:
        """The step that gives the groups an axis of their own, if there are several."""
        return (Arrangement.splitting(shape, self.axis, self.groups),) if self.groups > 1 else ()

    def of(self, tensor: StoredTensor) -> StoredTensor:
        splitting = self.splitting(tensor.shape)
        shape = splitting[0].factors if splitting else tensor.shape
        index = (*[slice(None)] * (self.axis + (self.groups > 1)), slice(self.start, self.stop))
        return SelectedTensor(tensor, Selection.everything(shape).select(index))


def slice_of(tensor: StoredTensor, axis: int, index: int) -> StoredTensor:
    chosen = (*[slice(None)] * axis, index, ...)
    return SelectedTensor(tensor, Selection.everything(tensor.shape).select(chosen))


def running_sums(sums: Array, groups: int) -> Array:
    """At each index, the fingerprint of all the slices before it in their groups."""
    running = np.zeros(sums.size // groups + 1, np.uint64)
    np.cumsum(sums.reshape(groups, -1).sum(axis=0), out=running[1:])
    return running


class Source(NamedTuple):
    """A source tensor, or a slice of one."""

    taken: Taken
    tensor: StoredTensor

    def run(self, run: Run) -> "Source":
        (name, steps), shape, part = self.taken, self.tensor.shape, run.of(self.tensor)
        steps += run.splitting(shape)
        axis, length = run.axis + (run.groups > 1), shape[run.axis] // run.groups
        if run.stop - run.start == 1:
            return Source(
                Taken(name, (*steps, Pick(axis, run.start, length))), slice_of(part, axis, 0)
            )
        return Source(Taken(name, (*steps, Cut(axis, run.start, run.stop, length))), part)


class Runs:
    """Runs of sources, which are looked up by fingerprint."""

    def __init__(self, found: Sequence[tuple[Source, Run, int, Array]]) -> None:
        """Each entry has its first run, the distance to the next, and their fingerprints."""
        self._found = [entry[:3] for entry in found]
        self._firsts = np.cumsum([0, *(entry[3].size for entry in found)])
        hashes = np.concatenate([np.zeros(0, np.uint64), *(entry[3] for entry in found)])
        self._order = np.argsort(hashes, kind="stable")
        self._sorted = hashes[self._order]

    def __getitem__(self, fingerprint: int) -> Iterator[Source]:
        key = np.uint64(fingerprint)
        first, stop = self._sorted.searchsorted(key), self._sorted.searchsorted(key, "right")
        for place in self._order[first:stop].tolist():
            number = int(self._firsts.searchsorted(place, "right")) - 1
            source, run, distance = self._found[number]
            shift = (place - int(self._firsts[number])) * distance
            yield source.run(run._replace(start=run.start + shift, stop=run.stop + shift))


def slices_of(source: Source, axes: tuple[int, ...]) -> Iterator[Source]:
    """Each slice along the first of the axes, itself sliced along the others."""
    if not axes:
        yield source
        return
    for index in range(source.tensor.shape[axes[0]]):
        yield from slices_of(source.run(Run(axes[0], 1, index, index + 1)), axes[1:])
