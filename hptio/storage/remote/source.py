"""One version of a remote file, read by ranges."""

import errno
from collections.abc import Callable, Hashable, Iterable
from contextlib import closing

from hptio.runtime.lazy import np
from hptio.runtime.memory import Scratch, allocate
from hptio.storage.prefetch import BLOCK_BYTES, OPEN_SOURCES, Extent, PrefetchPlan
from hptio.storage.source import Source
from hptio.storage.urls import remote_errors

#: Headers lie at the start of a file, and indexes at its end.
HEAD_BYTES, TAIL_BYTES = 64 << 10, 128 << 10
_LEAST_BYTES, _MOST_AHEAD = 4 << 10, 4 << 20
_NEAR = 16 << 10
_MOST_CACHED = 3

#: Fills memory from an offset on. Gives how many bytes came, or None if the file was replaced.
FetchRange = Callable[[int, memoryview], int | None]
#: An offset, and the bytes from there on.
CachedRange = tuple[int, memoryview]


class RemoteSource(Source):
    """Serves each read from a prefetch plan, from its latest requests, or by a new request."""

    def __init__(
        self,
        name: str,
        address: Hashable,
        size: int,
        fetch: FetchRange,
        cached: Iterable[CachedRange] = (),
    ) -> None:
        self.name, self.address, self.size, self._fetch = name, address, size, fetch
        self.plans: list[PrefetchPlan] = []
        #: What the latest short reads fetched.
        self._cache = list(cached)
        self._closed = False
        OPEN_SOURCES.add(self)

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        return [Extent(self, offset, min(size, self.size - offset))]

    def fetch(self, start: int, out: memoryview) -> memoryview:
        """Fill `out` from the server, and return it."""
        with remote_errors(self.name):
            rest = out
            while rest:  # A server may send only the start of a range.
                try:
                    count = self._fetch(start, rest)
                except OSError as error:
                    if not (isinstance(error, FileNotFoundError) or error.errno == errno.ENOENT):
                        raise
                    count = None
                if count is None:
                    raise OSError(
                        errno.ESTALE, "it was replaced or removed while being read; open it again"
                    )
                if not 0 < count <= len(rest):
                    why = f"expected {len(rest):,} bytes at {start:,}, got {count:,}"
                    raise OSError(errno.EIO, why)
                start, rest = start + count, rest[count:]
        return out

    def view(self, offset: int, size: int, scratch: Scratch) -> memoryview:
        """As `Source.view`. No copy is made of a range that one planned request holds."""
        first = self._prefetched(offset, size) or memoryview(b"")
        if len(first) == size:
            return first
        out = scratch.take(size)
        out[: len(first)] = first
        self.read_into(offset + len(first), out[len(first) :])
        return out

    def _read_some(self, offset: int, out: memoryview) -> int:
        if self._closed:
            raise ValueError(f"{self.name} is closed")
        size = min(len(out), self.size - offset)
        if size <= 0:
            return 0
        data = self._prefetched(offset, size) or self._cached(offset, size)
        if not data and size > BLOCK_BYTES:
            with closing(PrefetchPlan(self.extents(offset, size))):
                self.read_into(offset, out[:size])
            return size
        data = data or self._on_demand(offset, size)
        np.copyto(np.asarray(out[: len(data)]), np.asarray(data))  # It lets other threads run.
        return len(data)

    def _prefetched(self, offset: int, size: int) -> memoryview | None:
        for plan in self.plans[::-1]:
            if data := plan.take(self, offset, size):
                return data
        return None

    def _cached(self, offset: int, size: int) -> memoryview | None:
        for start, data in self._cache:
            if start <= offset < start + len(data):
                return data[offset - start :][:size]
        return None

    def _on_demand(self, offset: int, size: int) -> memoryview:
        """Request a range. A short read fetches ahead, further the longer a parser reads on."""
        if size > TAIL_BYTES:
            # Not into the caller's memory, which a request would go on filling after Ctrl-C.
            return self.fetch(offset, *allocate([size]))
        before = [len(data) for at, data in self._cache if 0 <= offset - at - len(data) < _NEAR]
        ahead = min(4 * max(before, default=0), _MOST_AHEAD) if offset else HEAD_BYTES
        tail = max(0, self.size - TAIL_BYTES)
        if offset >= tail:
            start, stop = tail, self.size
        else:
            start, stop = offset, min(self.size, offset + max(size, ahead, _LEAST_BYTES))
        data = self.fetch(start, memoryview(bytearray(stop - start)))
        self._cache = [(start, data), *self._cache][:_MOST_CACHED]
        return data[offset - start :][:size]

    def close(self) -> None:
        self._closed, self._cache = True, []
        OPEN_SOURCES.discard(self)
        for plan in self.plans[:]:
            plan.close()
