"""A member's CRC-32, checked as its ranges are read, in whatever order."""

import threading
import zlib
from bisect import bisect_left, bisect_right
from functools import cache, partial

from hptio.checkpoint.ranges import TASK_BYTES
from hptio.formats.common.damage import damaged
from hptio.formats.common.parts import Part
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.source import Source

_POLYNOMIAL = 0xEDB88320


def _times(left: int, right: int) -> int:
    """The product of two remainders. The top bit stands for x to the power of 0."""
    product = 0
    for bit in range(31, -1, -1):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product


@cache
def _factor(doublings: int) -> int:
    """What 2 ** doublings further bytes multiply a remainder by."""
    return _times(_factor(doublings - 1), _factor(doublings - 1)) if doublings else 1 << 23


def _share(data: memoryview, following: int) -> int:
    """The CRC of a whole is the exclusive or of the shares of its parts."""
    crc = zlib.crc32(data)
    for bit in range(following.bit_length()):
        if following >> bit & 1:
            crc = _times(crc, _factor(bit))
    return crc


class Checked(Part):
    """Raises from the read that takes the last unread byte, and from each read after it."""

    def __init__(self, source: Source, crc: int) -> None:
        self._source, self.name, self.size = source, source.name, source.size
        self._difference, self._unread = crc, source.size
        #: The starts and the ends, in turn, of the ranges that have been counted.
        self._edges: list[int] = []
        self._lock = threading.Lock()

    def _read_some(self, offset: int, out: memoryview) -> int:
        self._source.read_into(offset, out)
        self._count(offset, out)
        return len(out)

    def mapped(self, offset: int, size: int) -> memoryview | None:
        if view := self._source.mapped(offset, size):
            self._count(offset, view)
        return view

    def plan(self, offset: int, out: ReadTarget, fetch: Fetch) -> bool:
        if isinstance(out, range):  # The sum needs the bytes on the host.
            return False
        for at in range(0, len(out), TASK_BYTES):
            if not self._source.plan(offset + at, part := out[at : at + TASK_BYTES], fetch):
                return False
            fetch.then(partial(self._count, offset + at, part))
        return True

    def origin(self) -> tuple[Source, int]:
        return self._source.origin()

    def _count(self, offset: int, data: memoryview) -> None:
        with self._lock:
            for start, end in self._claim(offset, offset + len(data)):
                self._difference ^= _share(data[start - offset : end - offset], self.size - end)
                self._unread -= end - start
            if self._difference and not self._unread:
                raise damaged(self.name, "it does not match its CRC-32")

    def _claim(self, start: int, end: int) -> list[tuple[int, int]]:
        """Mark a range as counted, and return the parts of it that were not."""
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
        before, after = [] if low % 2 else [start], [] if high % 2 else [end]
        gaps = before + self._edges[low:high] + after
        self._edges[low:high] = before + after
        return [gap for gap in zip(gaps[::2], gaps[1::2], strict=True) if gap[0] < gap[1]]
