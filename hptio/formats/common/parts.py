"""Parts of a file as sources of their own. Only closing the file frees anything."""

import threading
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from hptio.checkpoint.ranges import MIB
from hptio.compress.codecs import WINDOW_BITS
from hptio.formats.common import survey
from hptio.formats.common.damage import check_size, damaged
from hptio.runtime import limits
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source

_READ_AHEAD = 64 << 10
_INPUT_BYTES = 32 << 10
_MOST_BOOKMARKS = 256
_BEST_RATIO = 1032


class Cursor:
    """Reads the header of a source in order, and refuses any length that it cannot have."""

    def __init__(
        self, source: Source, start: bytes = b"", when_long: Callable[[], None] | None = None
    ) -> None:
        """`start` is as much of the source as has been read already.

        `when_long` is called once, if the header turns out to be worth a survey.
        """
        self.source, self.position, self._when_long = source, 0, when_long
        #: The bytes of data so far, which are no part of the header.
        self.skipped = 0
        self._buffer, self._start = start, 0

    def read(self, size: int) -> bytes:
        at = self.position - self._start
        if at + size > len(self._buffer):
            check_size(self.source, self.position + size)
            length = self.position - self.skipped + size
            limits.INDEX_BYTES.check(length, self.source.name)
            if self._when_long and length > survey.SHORT_BYTES:
                self._when_long()
                self._when_long = None
            self._buffer = self.source.read(self.position, max(size, _READ_AHEAD))
            self._start, at = self.position, 0
        self.position += size
        return self._buffer[at : at + size]

    def ahead(self) -> bytes:
        """What has been read already beyond the position."""
        return self._buffer[self.position - self._start :]

    def skip(self, size: int) -> "Span":
        check_size(self.source, self.position + size)
        self.position += size
        self.skipped += size
        return Span(self.source, self.position - size, size, self.source.name)

    def readline(self) -> bytes:
        parts = [b""]
        while not parts[-1].endswith(b"\n"):
            at = self.position - self._start
            end = self._buffer.find(b"\n", at) + 1 or len(self._buffer)
            parts.append(self.read(max(end - at, 1)))
        return b"".join(parts)


class Part(Source):
    #: What it reads from, at the same offsets unless it overrides `extents`.
    _source: Source

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        return self._source.extents(offset, size)

    def close(self) -> None:
        pass


class Span(Part):
    """Consecutive bytes of another source."""

    def __init__(self, source: Source, offset: int, size: int, name: str) -> None:
        self._source, self._offset, self.size, self.name = source, offset, size, name

    def _read_some(self, offset: int, out: memoryview) -> int:
        self._source.read_into(self._offset + offset, out)
        return len(out)

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        return self._source.extents(self._offset + offset, size)

    def mapped(self, offset: int, size: int) -> memoryview | None:
        return self._source.mapped(self._offset + offset, size)

    def plan(self, offset: int, out: ReadTarget, fetch: Fetch) -> bool:
        return self._source.plan(self._offset + offset, out, fetch)

    def origin(self) -> tuple[Source, int]:
        source, start = self._source.origin()
        return source, start + self._offset


class Joined(Part):
    """Several sources, end to end."""

    def __init__(self, parts: Sequence[Source], name: str) -> None:
        self.parts, self.name = parts, name
        *self._starts, self.size = accumulate((part.size for part in parts), initial=0)

    def _read_some(self, offset: int, out: memoryview) -> int:
        number = bisect_right(self._starts, offset) - 1
        part, inside = self.parts[number], offset - self._starts[number]
        out = out[: part.size - inside]
        part.read_into(inside, out)
        return len(out)

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        end = offset + size
        for number in range(bisect_right(self._starts, offset) - 1, bisect_left(self._starts, end)):
            part, start = self.parts[number], self._starts[number]
            inside = max(0, offset - start)
            yield from part.extents(inside, min(end - start, part.size) - inside)


@dataclass
class _Bookmark:
    """A decompressor, the bytes that it has given, and the bytes that it has been given."""

    decompressor: Any
    position: int = 0
    consumed: int = 0

    def copy(self) -> "_Bookmark":
        return _Bookmark(self.decompressor.copy(), self.position, self.consumed)


class Bookmarks:
    """The latest places passed in the compressed streams of one file. Each takes under 80 KiB."""

    def __init__(self) -> None:
        self._places: dict[tuple[object, int], _Bookmark] = {}
        self._lock = threading.Lock()

    def add(self, stream: object, place: _Bookmark) -> None:
        with self._lock:
            self._places.pop((stream, place.position), None)
            self._places[stream, place.position] = place.copy()
            if len(self._places) > _MOST_BOOKMARKS:
                del self._places[next(iter(self._places))]

    def nearest(self, stream: object, position: int) -> _Bookmark | None:
        with self._lock:
            before = [at for owner, at in self._places if owner is stream and at <= position]
            return self._places[stream, max(before)].copy() if before else None


class Inflated(Part):
    """A deflate stream, decompressed.

    A read resumes at the nearest bookmark, and leaves one at each MiB that it passes. So ranges
    that are asked for a little out of order are decompressed twice at most, and no data is kept.
    """

    def __init__(self, stored: Source, size: int, algo: str, bookmarks: Bookmarks) -> None:
        self._stored, self._algo, self._bookmarks = stored, algo, bookmarks
        self.name, self.size = stored.name, size
        self._lock = threading.Lock()
        if size > _BEST_RATIO * stored.size:
            raise damaged(self.name, f"{stored.size:,} bytes cannot inflate to {size:,}")

    def _read_some(self, offset: int, out: memoryview) -> int:
        end = offset + len(out)
        with self._lock:
            place = self._bookmarks.nearest(self._stored, offset) if offset else None
            place = place or _Bookmark(zlib.decompressobj(WINDOW_BITS[self._algo]))
            while (start := place.position) < end:
                stop = min(start + MIB, offset if start < offset else end)
                data = self._inflate(place, stop - start)
                if len(data) < stop - start:
                    raise damaged(self.name, "its compressed data ends early")
                if start >= offset:
                    out[start - offset : stop - offset] = data
                if stop < self.size:
                    self._bookmarks.add(self._stored, place)
            if end == self.size:
                self._finish(place)
        return len(out)

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        """A guess, from an even ratio. Ranges that add up to the whole give the whole."""
        start, end = (at * self._stored.size // (self.size or 1) for at in (offset, offset + size))
        return self._stored.extents(start, end - start)

    def _inflate(self, place: _Bookmark, size: int) -> bytearray:
        """Fewer bytes than `size` only where the stream ends."""
        data, decompressor = bytearray(), place.decompressor
        while len(data) < size and not decompressor.eof:
            stored = decompressor.unconsumed_tail
            if not stored:
                stored = self._stored.read(place.consumed, _INPUT_BYTES)
                place.consumed += len(stored)
            try:
                more = decompressor.decompress(stored, size - len(data))
            except zlib.error as error:
                raise damaged(self.name, f"it does not decompress ({error})") from error
            if not (more or stored):
                break
            data += more
        place.position += len(data)
        return data

    def _finish(self, place: _Bookmark) -> None:
        # Going on to the end is what makes zlib compare the checksum of a gzip or zlib stream.
        overlong = self._inflate(place, 1) or place.decompressor.unused_data
        if overlong or not place.decompressor.eof or place.consumed < self._stored.size:
            raise damaged(self.name, "its compressed data has another length than declared")
