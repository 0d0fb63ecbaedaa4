"""Sources that read from other sources: a range of a file, a join of ranges, a deflate stream.

They own nothing, so closing one does nothing. Only closing the file frees anything.
"""

import io
import threading
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.ranges import MIB
from hptio.compress.codecs import WINDOW_BITS
from hptio.errors import FormatError
from hptio.formats.common import survey
from hptio.formats.common.reading import check_size, damage_error
from hptio.runtime import limits
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source
from hptio.tensor.dtype import DType, Shape

_READ_AHEAD = 64 << 10
_INPUT_BYTES = 32 << 10
_MOST_BOOKMARKS = 256
# The most that deflate can compress by.
_BEST_RATIO = 1032


class Cursor:
    """Reads a file's header from front to back, and refuses lengths beyond the file or a limit."""

    def __init__(
        self, source: Source, start: bytes = b"", when_long: Callable[[], None] | None = None
    ) -> None:
        """Start at the first byte. `start` is what has been read of the source already.

        `when_long` is called once, when the header turns out to be long enough for a `survey`.
        """
        self.source, self.position, self._when_long = source, 0, when_long
        #: How many bytes were skipped. They are data, and do not count as header.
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
        """Give the buffered bytes that follow the position."""
        return self._buffer[self.position - self._start :]

    def skip(self, size: int) -> "Span":
        """Move past `size` bytes of data, and return them as a source."""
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


class DerivedSource(Source):
    """A source that reads from another, and leaves it open."""

    #: What it reads from. A subclass that reads at other offsets overrides `extents`.
    _source: Source

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        return self._source.extents(offset, size)

    def close(self) -> None:
        pass


class Span(DerivedSource):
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


class ConcatSource(DerivedSource):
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
    """The state of a decompressor, with how many bytes it has produced and consumed."""

    decompressor: Any
    position: int = 0
    consumed: int = 0

    def copy(self) -> "_Bookmark":
        return _Bookmark(self.decompressor.copy(), self.position, self.consumed)


class Bookmarks:
    """The latest bookmarks in the compressed streams of one file. Each takes under 80 KiB."""

    def __init__(self) -> None:
        self._bookmarks: dict[tuple[object, int], _Bookmark] = {}
        self._lock = threading.Lock()

    def add(self, stream: object, bookmark: _Bookmark) -> None:
        with self._lock:
            self._bookmarks.pop((stream, bookmark.position), None)
            self._bookmarks[stream, bookmark.position] = bookmark.copy()
            if len(self._bookmarks) > _MOST_BOOKMARKS:
                del self._bookmarks[next(iter(self._bookmarks))]

    def nearest(self, stream: object, position: int) -> _Bookmark | None:
        """Give a copy of the last bookmark at or before a position."""
        with self._lock:
            before = [at for owner, at in self._bookmarks if owner is stream and at <= position]
            return self._bookmarks[stream, max(before)].copy() if before else None


class InflatedSource(DerivedSource):
    """A deflate stream, decompressed.

    A read resumes at the nearest bookmark, and leaves one at each MiB that it passes. So ranges
    that are asked for a little out of order are decompressed twice at most, and no data is kept.
    """

    def __init__(self, stored: Source, size: int, algo: str, bookmarks: Bookmarks) -> None:
        self._stored, self._algo, self._bookmarks = stored, algo, bookmarks
        self.name, self.size = stored.name, size
        self._lock = threading.Lock()
        if size > _BEST_RATIO * stored.size:
            raise damage_error(self.name, f"{stored.size:,} bytes cannot inflate to {size:,}")

    def _read_some(self, offset: int, out: memoryview) -> int:
        end = offset + len(out)
        with self._lock:
            bookmark = self._bookmarks.nearest(self._stored, offset) if offset else None
            bookmark = bookmark or _Bookmark(zlib.decompressobj(WINDOW_BITS[self._algo]))
            while (start := bookmark.position) < end:
                stop = min(start + MIB, offset if start < offset else end)
                data = self._inflate(bookmark, stop - start)
                if len(data) < stop - start:
                    raise damage_error(self.name, "its compressed data ends early")
                if start >= offset:
                    out[start - offset : stop - offset] = data
                if stop < self.size:
                    self._bookmarks.add(self._stored, bookmark)
            if end == self.size:
                self._finish(bookmark)
        return len(out)

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        """Guess the range from the overall ratio. The guesses for all ranges cover the stream."""
        start, end = (at * self._stored.size // (self.size or 1) for at in (offset, offset + size))
        return self._stored.extents(start, end - start)

    def _inflate(self, bookmark: _Bookmark, size: int) -> bytearray:
        """Decompress `size` more bytes, or fewer where the stream ends."""
        data, decompressor = bytearray(), bookmark.decompressor
        while len(data) < size and not decompressor.eof:
            stored = decompressor.unconsumed_tail
            if not stored:
                stored = self._stored.read(bookmark.consumed, _INPUT_BYTES)
                bookmark.consumed += len(stored)
            try:
                more = decompressor.decompress(stored, size - len(data))
            except zlib.error as error:
                raise damage_error(self.name, f"it does not decompress ({error})") from error
            if not (more or stored):
                break
            data += more
        bookmark.position += len(data)
        return data

    def _finish(self, bookmark: _Bookmark) -> None:
        # Going on to the end is what makes zlib compare the checksum of a gzip or zlib stream.
        overlong = self._inflate(bookmark, 1) or bookmark.decompressor.unused_data
        if overlong or not bookmark.decompressor.eof or bookmark.consumed < self._stored.size:
            raise damage_error(self.name, "its compressed data has another length than declared")


class SourceFile(io.RawIOBase):
    """A source as a file object, for libraries that want one."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise ValueError(f"expected an offset within the file, found {position}")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        """Read up to `size` bytes. Unlike the base class, allocate no more than the file has."""
        data = self._source.read(self._position, self._source.size if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._source.size - self._position)]
        self._source.read_into(self._position, out)
        self._position += len(out)
        return len(out)


#: A key in the metadata of a packed file whose original is ONNX external data, and no model.
EXTERNAL_DATA = "external_data"
#: By name, the offset, dtype and shape of each tensor in a file.
ExternalLayout: TypeAlias = dict[str, tuple[int, DType, Shape]]


class ExternalFile(DerivedSource):
    """A file of data that an ONNX model names. Whoever knows the model's folder sets `found`."""

    def __init__(self, location: str) -> None:
        #: A path from inside the model, so not to be trusted.
        self.name = self.location = location
        #: How many of its bytes the model needs.
        self.size = 0
        self.layout: ExternalLayout = {}
        self.found: Source | None = None

    def _read_some(self, offset: int, out: memoryview) -> int:
        if self.found is None:
            raise FormatError(f"the values lie in {self.location!r}, which has not been opened")
        self.found.read_into(offset, out)
        return len(out)

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        return self.found.extents(offset, size) if self.found else ()

    def mapped(self, offset: int, size: int) -> memoryview | None:
        return self.found.mapped(offset, size) if self.found else None


class CheckpointWithExternalData(Checkpoint):
    """A checkpoint whose tensors may lie in other files."""

    external: list[ExternalFile]


def external_files(checkpoint: Checkpoint) -> list[ExternalFile]:
    """Give the files that a checkpoint's tensors lie in, other than its own."""
    return checkpoint.external if isinstance(checkpoint, CheckpointWithExternalData) else []
