"""Sources of byte ranges. Each is safe to read from several threads."""

import errno
import io
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import IO, Any

from hptio.errors import CorruptError
from hptio.runtime.scratch import Scratch
from hptio.storage import platform
from hptio.storage.descriptors import Descriptor, SelfClosingFile, is_spare
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import Extent
from hptio.storage.stored import object_reader, stored_at


class Source(ABC):
    #: For messages.
    name: str
    size: int
    #: Equal for one file, by whatever path it was opened: a device and an inode, or a store's
    #: identity and a path.
    address: Hashable = None
    #: Of a local file: whether large reads pass by the page cache. None does where it lacks them.
    direct: bool | None = None
    #: Whether every byte is checked as it is read.
    has_checksums = False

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

    def plan(self, offset: int, out: ReadTarget, fetch: Fetch) -> bool:
        """Leave `read_into` to the core, if it can do that."""
        return fetch.read(self, offset, out)

    def origin(self) -> tuple["Source", int]:
        """The outermost source that holds this one's bytes as they are, and where they start."""
        return self, 0

    @property
    def descriptor(self) -> int | None:
        """Of a local file, which the core can read by itself.

        Ask for it at each use, and hold this very object meanwhile: the file may close with it.
        """
        return None

    @property
    def stays_open(self) -> bool:
        """False if asking for the `descriptor` opens the file."""
        return True

    def mapped(self, offset: int, size: int) -> memoryview | None:
        """A copy-on-write view that outlives the source, where there can be one."""
        return None


class _LocalSource(Source):
    def __init__(self, status: os.stat_result, name: str) -> None:
        self.name, self.size, self.address = name, status.st_size, address_of(status)
        self._mapping: memoryview | None = None
        self._handed_out: set[int] = set()
        self._lock = threading.Lock()

    @property
    @abstractmethod
    def descriptor(self) -> int: ...

    def _read_some(self, offset: int, out: memoryview) -> int:
        return platform.read_at(self.descriptor, out, offset)

    def mapped(self, offset: int, size: int) -> memoryview | None:
        with self._lock:
            # Whoever got this range before may have written to it, so it needs a new mapping.
            if self._mapping is None or offset in self._handed_out:
                self._mapping, self._handed_out = platform.map_privately(self.descriptor), set()
            if not size or offset + size > len(self._mapping):
                return None
            self._handed_out.add(offset)
            return self._mapping[offset : offset + size]


class FileSource(_LocalSource):
    """A file that is open already, and may have no name."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        super().__init__(os.fstat(file.fileno()), name)
        self._file, self._reader = file, platform.reader_of(file)

    @property
    def descriptor(self) -> int:
        return self._reader.fileno()

    def close(self) -> None:
        self._reader.close()
        self._file.close()
        self._mapping = None


class PathSource(_LocalSource):
    """Kept open while the process has descriptors to spare, and otherwise opened for each read."""

    def __init__(self, file: SelfClosingFile, path: str) -> None:
        status = os.fstat(file.fileno())
        super().__init__(status, path)
        self._kept: Descriptor | None = Descriptor(file)
        #: Where to open it again, whatever becomes of links and of the working folder.
        self._path: str | None = None
        if not is_spare(self._kept):
            # A path such as /dev/stdin may lead to a file that has no name.
            with suppress(OSError):
                if os.path.samestat(os.stat(real := platform.resolve(path)), status):
                    self._version = _version(self._kept)
                    self._kept, self._path = None, real

    @property
    def descriptor(self) -> int:
        kept = self._kept
        return self._reopened() if kept is None else kept

    @property
    def stays_open(self) -> bool:
        return self._kept is not None

    def _reopened(self) -> Descriptor:
        if (path := self._path) is None:
            raise ValueError("I/O operation on closed file")
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            descriptor = Descriptor(SelfClosingFile(path, opener=platform.READ_OPENER))
            if _version(descriptor) == self._version:
                return descriptor
        raise OSError(
            errno.ESTALE,
            "it was changed or removed while being read; open it again, or raise `ulimit -n` "
            "so that every file can stay open",
            self.name,
        )

    def close(self) -> None:
        self._kept = self._path = self._mapping = None


def address_of(status: os.stat_result) -> Hashable:
    return status.st_dev, status.st_ino


def _version(descriptor: int) -> Hashable:
    # A new file often gets the inode of one just removed, and can be given its mtime.
    status = os.fstat(descriptor)
    return address_of(status), status.st_size, status.st_mtime_ns, platform.changed_at(descriptor)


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
    import shutil
    import tempfile

    spool = tempfile.TemporaryFile()  # noqa: SIM115
    shutil.copyfileobj(stream, spool)
    spool.flush()
    return FileSource(spool, name)


def open_path(path: str | os.PathLike[str]) -> Source:
    """Open a local file. A link into a store gives the file that it stands for."""
    if stored := stored_at(path):
        source: Source = object_reader()(stored, os.fspath(path))
        return source
    file = SelfClosingFile(os.fspath(path), opener=platform.READ_OPENER)
    if file.seekable() and not platform.is_stream(os.fspath(path), None):
        return PathSource(file, os.fspath(path))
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
