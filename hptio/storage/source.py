"""Sources of byte ranges. Each is safe to read from several threads."""

import io
import mmap
import os
import shutil
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import IO, Any

from hptio.errors import CorruptError
from hptio.runtime.scratch import Scratch
from hptio.storage.prefetch import Extent


class Source(ABC):
    #: For messages.
    name: str
    size: int
    #: Of a remote file: its store's identity and its path.
    address: Hashable = None

    @abstractmethod
    def _read_some(self, offset: int, out: memoryview) -> int: ...

    @abstractmethod
    def close(self) -> None: ...

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            count = self._read_some(offset, out)
            if not count:
                raise CorruptError(
                    f"{self.name} was cut short while being read: expected {self.size:,} bytes, "
                    f"found none at {offset:,}"
                )
            offset, out = offset + count, out[count:]

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes: fewer where the source ends."""
        out = bytearray(max(0, min(size, self.size - offset)))
        self.read_into(offset, memoryview(out))
        return bytes(out)

    def view(self, offset: int, size: int, scratch: Scratch) -> memoryview:
        """A range to look at, which need not be a copy."""
        out = scratch.take(size)
        self.read_into(offset, out)
        return out

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        """What reading this range would fetch from a remote source."""
        return ()

    @property
    def descriptor(self) -> int | None:
        """Of a local file, which the core can read by itself."""
        return None

    def mapped(self, offset: int, size: int) -> memoryview | None:
        """A copy-on-write view that outlives the source, where there can be one."""
        return None


class FileSource(Source):
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self.name = file, name
        self.size = os.fstat(file.fileno()).st_size
        self._mapping: memoryview | None = None
        self._handed_out: set[int] = set()
        self._lock = threading.Lock()

    def _read_some(self, offset: int, out: memoryview) -> int:
        return os.preadv(self._file.fileno(), [out], offset)

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    def mapped(self, offset: int, size: int) -> memoryview | None:
        with self._lock:
            # Whoever got this range before may have written to it, so it needs a new mapping.
            if self._mapping is None or offset in self._handed_out:
                self._mapping, self._handed_out = memoryview(b""), set()
                with suppress(OSError):
                    self._mapping = memoryview(
                        mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
                    )
            if not size or offset + size > len(self._mapping):
                return None
            self._handed_out.add(offset)
            return self._mapping[offset : offset + size]

    def close(self) -> None:
        self._file.close()
        self._mapping = None


class BytesSource(Source):
    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self._data = memoryview(data).cast("B")
        self.name, self.size = "<bytes>", len(self._data)

    def _read_some(self, offset: int, out: memoryview) -> int:
        part = self._data[offset : offset + len(out)]
        out[: len(part)] = part
        return len(part)

    def view(self, offset: int, size: int, scratch: Scratch) -> memoryview:
        return self._data[offset : offset + size]

    def close(self) -> None:
        self._data.release()


class SeekableSource(Source):
    """A caller's file object, from its present position on. It is left open, at that position."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self.name = file, name
        self._start = file.tell()
        if self._start:
            self.name = f"{name}, from its position at byte {self._start:,},"
        file.seek(0, io.SEEK_END)
        self.size = file.tell() - self._start
        self._lock = threading.Lock()

    def _read_some(self, offset: int, out: memoryview) -> int:
        with self._lock:
            self._file.seek(self._start + offset)
            data = self._file.read(len(out))
        out[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if not getattr(self._file, "closed", False):
            self._file.seek(self._start)


def _spooled(stream: IO[bytes], name: str) -> Source:
    spool = tempfile.TemporaryFile()  # noqa: SIM115
    shutil.copyfileobj(stream, spool)
    spool.flush()
    return FileSource(spool, name)


def open_path(path: str | os.PathLike[str]) -> Source:
    file = open(path, "rb", buffering=0)  # noqa: SIM115
    if file.seekable():
        return FileSource(file, os.fspath(path))
    with file:
        return _spooled(file, os.fspath(path))


def open_stream(file: Any) -> Source:
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        raise TypeError(
            f"expected a path, bytes or a binary file object, found {type(file).__name__}"
        )
    name = str(getattr(file, "name", "<file object>"))
    if hasattr(file, "seekable") and file.seekable():
        return SeekableSource(file, name)
    return _spooled(file, name)
