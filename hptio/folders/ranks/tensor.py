"""A whole tensor, read from the pieces that the ranks wrote."""

import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor, TensorMeta
from hptio.checkpoint.derived import untouched
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.selection import Selection, Window, windows
from hptio.errors import CorruptError
from hptio.folders.ranks.manifest import Grid
from hptio.runtime.scratch import Scratch, allocate
from hptio.runtime.workers import Workers
from hptio.storage.prefetch import Extent
from hptio.tensor import Tensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.indexing import basic_index
from hptio.tensor.strided import boxes, empty


class Read(NamedTuple):
    tensor: StoredTensor
    window: Window


def reads(tensor: StoredTensor, box: tuple[slice, ...], out: Array) -> Iterator[Read]:
    """What fills `out` with a box of any tensor, and touches no piece that lies outside it."""
    if isinstance(tensor, JoinedTensor):
        yield from tensor._reads(_chosen(tensor.shape, box), out)
    else:
        for window in windows(tensor, Selection.everything(tensor.shape).select(box), out):
            yield Read(tensor, window)


def run_reads(planned: Sequence[Read], workers: Workers) -> None:
    workers.run(lambda read, scratch: read.window.read(read.tensor, scratch), planned)


def _part(array: Array, box: Sequence[slice]) -> Array:
    """A view, even at rank 0."""
    return array[tuple(box)] if box else array


def _chosen(shape: Shape, index: Any) -> list[range]:
    """The positions that a valid basic index picks on each axis."""
    items = [item for item in basic_index(index) if item is not None]
    at = items.index(...) if ... in items else len(items)
    before, after = items[:at], items[at + 1 :]
    skipped = [slice(None)] * (len(shape) - len(before) - len(after))
    picks = (
        range(length)[item] for length, item in zip(shape, before + skipped + after, strict=True)
    )
    return [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]


def _stretches(edges: list[int], chosen: range) -> Iterator[tuple[int, slice, slice]]:
    """Each stretch that rising positions meet: its number, where in it, and where among them."""
    first = 0
    while first < len(chosen):
        number = bisect_right(edges, chosen[first]) - 1
        last = bisect_left(chosen, edges[number + 1])
        inside = slice(
            chosen[first] - edges[number], chosen[last - 1] - edges[number] + 1, chosen.step
        )
        yield number, inside, slice(first, last)
        first = last


class Band:
    """One granule of a joined tensor, read once for all the small ranges that lie in it."""

    def __init__(self, tensor: "JoinedTensor", start: int) -> None:
        self._tensor, self._start = tensor, start
        self._lock = threading.Lock()
        self._data: memoryview | None = None

    def data(self, scratch: Scratch) -> memoryview:
        with self._lock:
            if self._data is None:
                tensor = self._tensor
                (data,) = allocate([min(tensor.granule, tensor.nbytes - self._start)])
                tensor._gather(self._start, data, scratch)
                self._data = data
            return self._data


class JoinedTensor(StoredTensor):
    __slots__ = ("_band", "_grid", "_piece")

    def __init__(
        self,
        grid: Grid,
        piece: Callable[[int], StoredTensor],
        band: Callable[["JoinedTensor", int], Band],
    ) -> None:
        """`piece` takes a number in the grid's C order. `band` remembers its last few results."""
        self._grid, self._piece, self._band = grid, piece, band
        self.dtype, self.shape, self.framework = grid.dtype, grid.shape, grid.framework
        self.nbytes = self.dtype.nbytes(self.shape)

    @property
    def piece_count(self) -> int:
        return len(self._grid.ranks)

    def pieces(self) -> list[StoredTensor]:
        """Each is checked against the grid as it is looked up."""
        return list(map(self._piece, range(self.piece_count)))

    @property
    def granule(self) -> int:
        # A row draws on every piece that it crosses, and each of those is read by whole chunks.
        return MIB * max(1, math.prod(map(len, self._grid.cuts[1:])))

    @property
    def meta(self) -> TensorMeta:
        pieces = [piece.meta for piece in self.pieces()]
        stored_bytes = sum(piece.stored_bytes for piece in pieces)
        first = pieces[0] if pieces else super().meta
        return replace(first, shape=self.shape, nbytes=self.nbytes, stored_bytes=stored_bytes)

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        if (granule := self.granule) > MIB:
            # A band is read once, so it counts for the range that it starts in.
            start, stop = (min(at + -at % granule, self.nbytes) for at in (start, start + size))
            size = stop - start
        with suppress(CorruptError):  # That is for the read to report.
            for piece, window in self._range_reads(start, untouched(size)):
                yield from piece.extents(*window.covered())

    def mapped(self) -> memoryview | None:
        return self._piece(0).mapped() if self.piece_count == 1 else None

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        granule = self.granule
        if granule == MIB or len(out) >= min(granule, self.nbytes - start + start % granule):
            return self._gather(start, out, scratch)
        while out:
            skip = start % granule
            part = self._band(self, start - skip).data(scratch)[skip : skip + len(out)]
            out[: len(part)] = part
            start, out = start + len(part), out[len(part) :]

    def _gather(self, start: int, out: memoryview, scratch: Scratch) -> None:
        for piece, window in self._range_reads(start, out):
            window.read(piece, scratch)

    def _range_reads(self, start: int, out: memoryview) -> Iterator[Read]:
        target = np.frombuffer(out, self.dtype.storage)
        first = start // target.itemsize
        for box in boxes(self.shape, first, first + target.size):
            chosen = _chosen(self.shape, box)
            shape = tuple(map(len, chosen))
            size = math.prod(shape)
            yield from self._reads(chosen, target[:size].reshape(shape))
            target = target[size:]

    def select(self, index: Any) -> Tensor:
        out = empty(Selection.everything(self.shape).select(index).shape, self.dtype.storage)
        chosen = _chosen(self.shape, index)
        with Workers() as workers:
            run_reads(list(self._reads(chosen, out.reshape(tuple(map(len, chosen))))), workers)
        return Tensor.from_storage(out, self.dtype)

    def _reads(self, chosen: list[range], out: Array) -> Iterator[Read]:
        turns = [slice(None, None, -1 if axis.step < 0 else 1) for axis in chosen]
        out, cuts = _part(out, turns), self._grid.cuts
        met = [
            _stretches([0, *accumulate(lengths)], axis[turn])
            for lengths, axis, turn in zip(cuts, chosen, turns, strict=True)
        ]
        for stretches in product(*met):
            number = 0
            for lengths, (stretch, _, _) in zip(cuts, stretches, strict=True):
                number = number * len(lengths) + stretch
            inside = tuple(inside for _, inside, _ in stretches)
            among = tuple(among for _, _, among in stretches)
            yield from reads(self._piece(number), inside, _part(out, among))
