"""Reading a whole tensor, or any part of it, from the pieces that the ranks wrote."""

import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor, TensorMeta
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.selection import Selection, Window, windows
from hptio.checkpoint.stored import dummy_buffer
from hptio.errors import CorruptError
from hptio.folders.ranks.manifest import Grid
from hptio.runtime.memory import Scratch, allocate
from hptio.runtime.workers import Workers
from hptio.storage.prefetch import Extent
from hptio.tensor import Tensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import basic_index, boxes, empty

# Enough for threads that read a little ahead of each other.
_KEPT_BANDS = 4


class WindowRead(NamedTuple):
    """One read from one tensor into a part of an array."""

    tensor: StoredTensor
    window: Window


def reads_of_box(tensor: StoredTensor, box: tuple[slice, ...], out: Array) -> Iterator[WindowRead]:
    """The reads that fill `out` with a box of any tensor. They touch no piece outside the box."""
    if isinstance(tensor, JoinedTensor):
        yield from tensor._reads_at(_positions(tensor.shape, box), out)
    else:
        for window in windows(tensor, Selection.everything(tensor.shape).select(box), out):
            yield WindowRead(tensor, window)


def run_reads(planned: Sequence[WindowRead], workers: Workers) -> None:
    workers.run(lambda read, scratch: read.window.read(read.tensor, scratch), planned)


def _part(array: Array, box: Sequence[slice]) -> Array:
    """A view of a box of an array, even one without axes."""
    return array[tuple(box)] if box else array


def _positions(shape: Shape, index: Any) -> list[range]:
    """The positions that a valid basic index picks on each axis."""
    items = [item for item in basic_index(index) if item is not None]
    at = items.index(...) if ... in items else len(items)
    before, after = items[:at], items[at + 1 :]
    skipped = [slice(None)] * (len(shape) - len(before) - len(after))
    picks = (
        range(length)[item] for length, item in zip(shape, before + skipped + after, strict=True)
    )
    return [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]


def _overlaps(edges: list[int], chosen: range) -> Iterator[tuple[int, slice, slice]]:
    """For each piece along an axis that the rising positions `chosen` fall in, give three things.

    They are the piece's number, the positions as a slice of it, and as a slice of `chosen`.
    """
    first = 0
    while first < len(chosen):
        number = bisect_right(edges, chosen[first]) - 1
        last = bisect_left(chosen, edges[number + 1])
        inside = slice(
            chosen[first] - edges[number], chosen[last - 1] - edges[number] + 1, chosen.step
        )
        yield number, inside, slice(first, last)
        first = last


class _BandBytes:
    """The bytes of a band, once they have been read."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.data: memoryview | None = None


class BandCache:
    """The last few bands that were read. A band is a run of a tensor's rows that is read whole.

    Each is read once, however many threads want small ranges of it.
    """

    def __init__(self, size: int = _KEPT_BANDS) -> None:
        self._band = lru_cache(size)(lambda key: _BandBytes())

    def get(self, key: Hashable, read: Callable[[], memoryview]) -> memoryview:
        band = self._band(key)
        with band.lock:
            if band.data is None:
                band.data = read()
            return band.data

    def clear(self) -> None:
        self._band.cache_clear()


class JoinedTensor(StoredTensor):
    """A tensor that is made of a grid of pieces."""

    __slots__ = ("_bands", "_grid", "_piece")

    def __init__(self, grid: Grid, piece: Callable[[int], StoredTensor], bands: BandCache) -> None:
        """`piece` gives a piece by its number in the grid's C order."""
        self._grid, self._piece, self._bands = grid, piece, bands
        self.dtype, self.shape, self.framework = grid.dtype, grid.shape, grid.framework
        self.nbytes = self.dtype.nbytes(self.shape)

    @property
    def piece_count(self) -> int:
        return len(self._grid.ranks)

    def pieces(self) -> list[StoredTensor]:
        """All the pieces. Looking one up checks it against the grid."""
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
            for piece, window in self._range_reads(start, dummy_buffer(size)):
                yield from piece.extents(*window.covered())

    def mapped(self) -> memoryview | None:
        return self._piece(0).mapped() if self.piece_count == 1 else None

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        granule = self.granule
        if granule == MIB or len(out) >= min(granule, self.nbytes - start + start % granule):
            return self._gather(start, out, scratch)
        while out:
            skip = start % granule
            read = partial(self._read_band, start - skip, scratch)
            part = self._bands.get((self, start - skip), read)[skip : skip + len(out)]
            out[: len(part)] = part
            start, out = start + len(part), out[len(part) :]

    def _read_band(self, start: int, scratch: Scratch) -> memoryview:
        (data,) = allocate([min(self.granule, self.nbytes - start)])
        self._gather(start, data, scratch)
        return data

    def _gather(self, start: int, out: memoryview, scratch: Scratch) -> None:
        for piece, window in self._range_reads(start, out):
            window.read(piece, scratch)

    def _range_reads(self, start: int, out: memoryview) -> Iterator[WindowRead]:
        target = np.frombuffer(out, self.dtype.storage)
        first = start // target.itemsize
        for box in boxes(self.shape, first, first + target.size):
            chosen = _positions(self.shape, box)
            shape = tuple(map(len, chosen))
            size = math.prod(shape)
            yield from self._reads_at(chosen, target[:size].reshape(shape))
            target = target[size:]

    def select(self, index: Any) -> Tensor:
        out = empty(Selection.everything(self.shape).select(index).shape, self.dtype.storage)
        chosen = _positions(self.shape, index)
        with Workers() as workers:
            run_reads(list(self._reads_at(chosen, out.reshape(tuple(map(len, chosen))))), workers)
        return Tensor.from_storage(out, self.dtype)

    def _reads_at(self, chosen: list[range], out: Array) -> Iterator[WindowRead]:
        """The reads that fill `out` with these positions of each axis."""
        directions = [slice(None, None, -1 if axis.step < 0 else 1) for axis in chosen]
        out, cuts = _part(out, directions), self._grid.cuts
        met = [
            _overlaps([0, *accumulate(lengths)], axis[direction])
            for lengths, axis, direction in zip(cuts, chosen, directions, strict=True)
        ]
        for stretches in product(*met):
            number = 0
            for lengths, (stretch, _, _) in zip(cuts, stretches, strict=True):
                number = number * len(lengths) + stretch
            inside = tuple(inside for _, inside, _ in stretches)
            among = tuple(among for _, _, among in stretches)
            yield from reads_of_box(self._piece(number), inside, _part(out, among))
