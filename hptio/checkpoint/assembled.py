"""A file that exists only as ranges of tensors, and is read like any other."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from hptio.checkpoint.ranges import MIB, ByteRange, Piece, read_pieces
from hptio.checkpoint.stored import StoredTensor
from hptio.runtime.memory import Scratch
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source

_MOST_KEPT = 4


class Assembled(Source):
    """The ranges, end to end. Closing it leaves their tensors open."""

    def __init__(self, ranges: Iterable[ByteRange[StoredTensor]], name: str) -> None:
        self.ranges, self.name = [each for each in ranges if each.size], name
        *self._starts, self.size = accumulate((each.size for each in self.ranges), initial=0)
        self._kept: dict[tuple[StoredTensor, int], bytearray] = {}

    def tensor_at(self, offset: int, size: int) -> StoredTensor | None:
        """The tensor that is exactly these bytes, if there is one."""
        if not 0 <= offset < self.size:
            return None
        number = bisect_right(self._starts, offset) - 1
        tensor, _, held = self.ranges[number]
        return tensor if self._starts[number] == offset and held == size == tensor.nbytes else None

    def cuts(self, step: int) -> list[int]:
        """Offsets about `step` apart, from 0 to the size, between which no chunk is read twice."""
        cuts = [0]
        for first, each in zip(self._starts, self.ranges, strict=True):
            for at in range(first, first + each.size, MIB):
                if at - cuts[-1] >= step:
                    cuts.append(at)
        return [*cuts, self.size] if self.size else cuts

    def _within(self, offset: int, size: int) -> Iterator[ByteRange[StoredTensor]]:
        number, end = bisect_right(self._starts, offset) - 1, offset + size
        while offset < end:
            tensor, start, held = self.ranges[number]
            skip = offset - self._starts[number]
            yield ByteRange(tensor, start + skip, count := min(held - skip, end - offset))
            number, offset = number + 1, offset + count

    def _chunk(self, tensor: StoredTensor, start: int, scratch: Scratch) -> bytearray:
        """Kept for a while: the few bytes between tensors all lie in one chunk."""
        if (chunk := self._kept.get((tensor, start))) is None:
            chunk = bytearray(min(MIB, tensor.nbytes - start))
            tensor.read_into(start, memoryview(chunk), scratch)
            # A new dict each time, so that threads need no lock.
            self._kept = dict([*self._kept.items(), ((tensor, start), chunk)][-_MOST_KEPT:])
        return chunk

    def fill(self, offset: int, out: memoryview, scratch: Scratch) -> None:
        whole: list[Piece[Any]] = []
        for tensor, start, size in self._within(offset, len(out)):
            end = start + size
            while start < end:
                first = start - start % MIB
                last = min(first + MIB, tensor.nbytes)
                part = out[: min(last, end) - start]
                if len(part) == last - first:
                    whole.append(Piece(tensor, start, part))
                else:
                    chunk = memoryview(self._chunk(tensor, first, scratch))
                    part[:] = chunk[start - first :][: len(part)]
                start, out = start + len(part), out[len(part) :]
        read_pieces(whole, scratch)

    def view(self, offset: int, size: int, scratch: Scratch) -> memoryview:
        self.fill(offset, out := scratch.take(size), scratch)
        return out

    def _read_some(self, offset: int, out: memoryview) -> int:
        out = out[: max(0, self.size - offset)]
        self.fill(offset, out, Scratch())
        return len(out)

    def plan(self, offset: int, out: ReadTarget, fetch: Fetch) -> bool:
        if offset + len(out) > self.size:
            return False
        for tensor, start, size in self._within(offset, len(out)):
            if not tensor.plan(start, out[:size], fetch):
                return False
            out = out[size:]
        return True

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        for tensor, start, count in self._within(offset, min(size, self.size - offset)):
            yield from tensor.extents(start, count)

    def close(self) -> None:
        self._kept = {}
