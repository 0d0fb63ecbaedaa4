"""Files that exist only as ranges of tensors, such as the original of a packed file."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from hptio.checkpoint.ranges import MIB, ByteRange, ReadRequest, read_requests
from hptio.checkpoint.stored import StoredTensor
from hptio.runtime.memory import Scratch
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source

_CACHED_CHUNKS = 4


class VirtualFile(Source):
    """A file whose bytes are ranges of tensors, end to end. Closing leaves those open."""

    def __init__(self, ranges: Iterable[ByteRange[StoredTensor]], name: str) -> None:
        self.ranges, self.name = [each for each in ranges if each.size], name
        *self._starts, self.size = accumulate((each.size for each in self.ranges), initial=0)
        self._cache: dict[tuple[StoredTensor, int], bytearray] = {}

    def tensor_at(self, offset: int, size: int) -> StoredTensor | None:
        """The tensor that is exactly these bytes, if there is one."""
        if not 0 <= offset < self.size:
            return None
        number = bisect_right(self._starts, offset) - 1
        tensor, _, length = self.ranges[number]
        is_exact = self._starts[number] == offset and length == size == tensor.nbytes
        return tensor if is_exact else None

    def cuts(self, step: int) -> list[int]:
        """Offsets about `step` apart, from 0 to the size, between which no chunk is read twice."""
        cuts = [0]
        for first, each in zip(self._starts, self.ranges, strict=True):
            for at in range(first, first + each.size, MIB):
                if at - cuts[-1] >= step:
                    cuts.append(at)
        return [*cuts, self.size] if self.size else cuts

    def _ranges_at(self, offset: int, size: int) -> Iterator[ByteRange[StoredTensor]]:
        number, end = bisect_right(self._starts, offset) - 1, offset + size
        while offset < end:
            tensor, start, length = self.ranges[number]
            skip = offset - self._starts[number]
            count = min(length - skip, end - offset)
            yield ByteRange(tensor, start + skip, count)
            number, offset = number + 1, offset + count

    def _cached_chunk(self, tensor: StoredTensor, start: int, scratch: Scratch) -> bytearray:
        """One chunk of a tensor, through a small cache.

        The few bytes between the tensors of a file all lie in one chunk, which is asked for often.
        """
        if (chunk := self._cache.get((tensor, start))) is None:
            chunk = bytearray(min(MIB, tensor.nbytes - start))
            tensor.read_into(start, memoryview(chunk), scratch)
            # A new dict each time, so that threads need no lock.
            self._cache = dict([*self._cache.items(), ((tensor, start), chunk)][-_CACHED_CHUNKS:])
        return chunk

    def fill(self, offset: int, out: memoryview, scratch: Scratch) -> None:
        """Read the bytes from `offset` on: whole chunks directly, and parts by the cache."""
        requests: list[ReadRequest[Any]] = []
        for tensor, start, size in self._ranges_at(offset, len(out)):
            end = start + size
            while start < end:
                first = start - start % MIB
                last = min(first + MIB, tensor.nbytes)
                part = out[: min(last, end) - start]
                if len(part) == last - first:
                    requests.append(ReadRequest(tensor, start, part))
                else:
                    chunk = memoryview(self._cached_chunk(tensor, first, scratch))
                    part[:] = chunk[start - first :][: len(part)]
                start, out = start + len(part), out[len(part) :]
        read_requests(requests, scratch)

    def view(self, offset: int, size: int, scratch: Scratch) -> memoryview:
        out = scratch.take(size)
        self.fill(offset, out, scratch)
        return out

    def _read_some(self, offset: int, out: memoryview) -> int:
        out = out[: max(0, self.size - offset)]
        self.fill(offset, out, Scratch())
        return len(out)

    def plan(self, offset: int, out: ReadTarget, fetch: Fetch) -> bool:
        if offset + len(out) > self.size:
            return False
        for tensor, start, size in self._ranges_at(offset, len(out)):
            if not tensor.plan(start, out[:size], fetch):
                return False
            out = out[size:]
        return True

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        for tensor, start, count in self._ranges_at(offset, min(size, self.size - offset)):
            yield from tensor.extents(start, count)

    def close(self) -> None:
        self._cache = {}


@dataclass
class Envelope:
    """What a packed file records of the original that it was packed from."""

    original: VirtualFile
    sha256: bytes
    #: Its permission bits, and when it was last modified, in nanoseconds since 1970.
    mode: int
    mtime: int
    #: Whether the checkpoint has no tree of its own, and is whatever `original` holds.
    is_opaque: bool = False
    #: The SHA-256 of files that were copied along, by their paths from this file's folder.
    copied: dict[str, bytes] = field(default_factory=dict)
