"""Sinks: what a format's writer writes to, from the first byte to the last."""

import errno
import io
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import IO, Any, TypeAlias, TypeVar

from hptio.runtime import _core
from hptio.runtime.memory import Scratch, allocate
from hptio.runtime.workers import Sequencer, Workers
from hptio.storage import platform
from hptio.storage.fetch import direct_by_environment
from hptio.storage.source import Source

Parts: TypeAlias = Sequence[bytes | memoryview]
T = TypeVar("T")
R = TypeVar("R")

_COPY_BYTES = 1 << 20
# A smaller write would mostly wait for the disk's answer.
_LEAST_DIRECT_BYTES = 1 << 20
_LEAST_RING_BYTES, _MOST_RING_BYTES = 8 << 20, 32 << 20


class Sink:
    """Writes to any object that has a `write` method, and counts the bytes."""

    #: How many copies of a batch `write_batches` makes, for the memory budget.
    copies = 0

    def __init__(self, file: Any, folder: str | None = None, preview: str | None = None) -> None:
        self._file = file
        #: The folder that the file will lie in, if it is local.
        self.folder = folder
        self.position = 0
        #: A path at which what has been written can be read before it is published.
        self.preview = preview

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        self.position += len(rest)
        while rest:
            count = self._file.write(rest)
            if count is None and not isinstance(self._file, io.RawIOBase):
                return  # Many hand-written file objects take everything and say nothing.
            if not count:
                raise BlockingIOError(errno.EAGAIN, "the destination takes no more bytes")
            rest = rest[count:]

    def write_all(self, parts: Parts) -> None:
        self.write(parts[0] if len(parts) == 1 else b"".join(parts))

    def write_batches(
        self,
        batches: Iterable[T],
        make: Callable[[T, Scratch], R],
        place: Callable[[R], Parts],
        workers: Workers,
        room: int,
    ) -> None:
        """Encode batches on all threads, and write them in order.

        `make` encodes a batch on any thread, in about `room` bytes. `place` is then called with
        each result in order, and gives the bytes to write.
        """
        for made in workers.stream(make, batches, room):
            if parts := place(made):
                self.write_all(parts)

    def copy(self, source: Source) -> None:
        """Write all the bytes of a source."""
        for start in range(0, source.size, _COPY_BYTES):
            self.write(source.read(start, _COPY_BYTES))


class FileSink(Sink):
    """A new local file. If it is to be synced, the disk starts on each part as it comes."""

    def __init__(
        self, file: IO[bytes], folder: str, preview: str, *, durable: bool, in_order: bool
    ) -> None:
        """With `in_order`, the file only ever grows at its end."""
        super().__init__(file, folder, preview)
        self._durable, self._is_in_order = durable, in_order
        self._is_direct = durable and not in_order and direct_by_environment() is not False
        self.copies = int(self._is_direct)

    def write(self, data: bytes | memoryview) -> None:
        self.write_all([data])

    def write_all(self, parts: Parts) -> None:
        self._write_at(*self._reserve(parts))

    def write_batches(
        self,
        batches: Iterable[T],
        make: Callable[[T, Scratch], R],
        place: Callable[[R], Parts],
        workers: Workers,
        room: int,
    ) -> None:
        """Each thread writes the batch that it has made, and waits only to learn the offset."""
        if self._is_in_order:
            return super().write_batches(batches, make, place, workers, room)
        turns, writing = Sequencer(), dict[int, threading.Lock]()
        write_behind: _core.WriteBehind | None = None

        def reserve(made: R) -> Callable[[], object]:
            nonlocal write_behind
            start, end, parts = self._reserve(place(made))
            if not write_behind and self._is_direct and end - start >= _LEAST_DIRECT_BYTES:
                write_behind = self._start_write_behind(start, room * workers.threads)
            if write_behind:
                return partial(write_behind.write, start, parts)
            return partial(self._write_at, start, end, parts)

        def cancel() -> None:
            turns.cancel()
            if write_behind:
                write_behind.cancel()

        def work(numbered: tuple[int, T], scratch: Scratch) -> None:
            number, batch = numbered
            try:
                made = make(batch, scratch)
                with writing.setdefault(threading.get_ident(), threading.Lock()):
                    if write := turns.run_in_order(number, partial(reserve, made)):
                        write()
            except BaseException:
                cancel()
                raise

        try:
            workers.run(work, enumerate(batches))
            if write_behind:
                write_behind.finish(self.position)
        finally:
            cancel()
            # After a failure the file is closed, and a late write could hit another in its place.
            for lock in list(writing.values()):
                with lock:
                    pass
            if write_behind:
                write_behind.stop()

    def _start_write_behind(self, start: int, room: int) -> _core.WriteBehind | None:
        """Start the core's writer that bypasses the page cache. None if the file system refuses.

        `room` is the memory of all threads' batches, of which the sink's copy is about a third.
        """
        (ring,) = allocate([min(max(room // 3, _LEAST_RING_BYTES), _MOST_RING_BYTES)])
        write_behind = _core.WriteBehind(self._file.fileno(), start, ring)
        self._is_direct = write_behind.is_direct
        return write_behind if self._is_direct else None

    def _reserve(self, parts: Parts) -> tuple[int, int, Parts]:
        """Take the next range of the file for these parts: its start, its end and the parts."""
        start = self.position
        self.position += sum(map(len, parts))
        return start, self.position, parts

    def _write_at(self, start: int, end: int, parts: Parts) -> None:
        platform.write_at(self._file.fileno(), parts, start, end)
        if self._durable:
            platform.write_back(self._file.fileno(), start, end)
