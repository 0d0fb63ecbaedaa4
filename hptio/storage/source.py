"""Sources of byte ranges, and their digests. Each source is safe to read from several threads."""

import errno
import io
import os
import stat
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import closing, suppress
from typing import IO, Any, Self

from hptio.errors import CorruptError
from hptio.runtime.memory import Scratch
from hptio.storage import platform
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import Extent
from hptio.storage.stored import object_reader, stored_at

_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES, _SAMPLES = 4096, 8


class SelfClosingFile(io.FileIO):
    """A file that closes without a warning when its last reference goes."""

    # Not a Python function, which would swallow a Ctrl-C that came while it ran.
    __del__ = io.FileIO.close


class Descriptor(int):
    """A file descriptor that keeps its file open, even if another thread closes the source."""

    file: IO[bytes]

    def __new__(cls, file: IO[bytes]) -> Self:
        descriptor = super().__new__(cls, file.fileno())
        descriptor.file = file
        return descriptor


def may_keep_open(descriptor: int) -> bool:
    """Whether the process has enough descriptors left to keep this one open.

    It may have as few as 256, and a model thousands of shards. The system gives out the lowest free
    number, so this leaves half of them free.
    """
    return descriptor < platform.most_descriptors() // 2


class Source(ABC):
    """Bytes that can be read at any offset: a file, a buffer, or a part of another source."""

    #: The path or URL, for messages.
    name: str
    size: int
    #: Identifies the file, by whatever path it was opened: a device and an inode, or a backend's
    #: identity and a path.
    address: Hashable = None
    #: Whether large reads of a local file bypass the page cache. None: only for uncached bytes.
    direct: bool | None = None
    #: Whether every byte is checked as it is read.
    has_checksums = False

    @abstractmethod
    def _read_some(self, offset: int, out: memoryview) -> int:
        """Fill the start of `out`, and return how many bytes came. 0 means the end."""

    @abstractmethod
    def close(self) -> None: ...

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill all of `out`, or raise `CorruptError` if the source ends first."""
        while out:
            count = self._read_some(offset, out)
            if not count:
                raise CorruptError(
                    f"{self.name} was cut short while being read: expected {self.size:,} bytes, "
                    f"found none at {offset:,}"
                )
            offset, out = offset + count, out[count:]

    def read(self, offset: int, size: int) -> bytes:
        """Read up to `size` bytes: fewer where the source ends."""
        out = bytearray(max(0, min(size, self.size - offset)))
        self.read_into(offset, memoryview(out))
        return bytes(out)

    def view(self, offset: int, size: int, scratch: Scratch) -> memoryview:
        """A range's bytes, not to be changed. They are copied into `scratch` only if need be."""
        out = scratch.take(size)
        self.read_into(offset, out)
        return out

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        """The remote ranges that reading this range would request, for a `PrefetchPlan`."""
        return ()

    def plan(self, offset: int, out: ReadTarget, fetch: Fetch) -> bool:
        """Add a `read_into` to the core's batch. Returns False if the core cannot do that read."""
        return fetch.read(self, offset, out)

    def origin(self) -> tuple["Source", int]:
        """The outermost source that holds this one's bytes as they are, and where they start."""
        return self, 0

    @property
    def descriptor(self) -> int | None:
        """The descriptor of a local file, through which the core can read it. Otherwise None.

        Ask for it at each use, and hold this very object meanwhile: the file may close with it.
        """
        return None

    @property
    def stays_open(self) -> bool:
        """False if asking for the `descriptor` opens the file."""
        return True

    def mapped(self, offset: int, size: int) -> memoryview | None:
        """A copy-on-write mapping of a range, which outlives the source. None if there is none."""
        return None


class _LocalSource(Source):
    """A local file, which is read and mapped through its descriptor."""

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
    """A local file that is kept open if there are descriptors enough, or opened for each read."""

    def __init__(self, file: SelfClosingFile, path: str) -> None:
        status = os.fstat(file.fileno())
        super().__init__(status, path)
        self._kept: Descriptor | None = Descriptor(file)
        #: Where to open it again, whatever becomes of links and of the working folder.
        self._path: str | None = None
        if not may_keep_open(self._kept):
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
    """The `Source.address` of the local file that has this status."""
    return status.st_dev, status.st_ino


def _version(descriptor: int) -> Hashable:
    """A value that differs if the file was changed or replaced."""
    # A new file often gets the inode of one just removed, and can be given its mtime.
    status = os.fstat(descriptor)
    return address_of(status), status.st_size, status.st_mtime_ns, platform.changed_at(descriptor)


class BytesSource(Source):
    """Bytes in memory."""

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
    """Copy a stream that cannot seek into a temporary file, and give that."""
    import shutil
    import tempfile

    spool = tempfile.TemporaryFile()  # noqa: SIM115
    shutil.copyfileobj(stream, spool)
    spool.flush()
    return FileSource(spool, name)


def open_path(path: str | os.PathLike[str]) -> Source:
    """Open a local file. A link into a store gives the file that it stands for."""
    path = os.fspath(path)
    if stored := stored_at(path):
        source: Source = object_reader()(stored, path)
        return source
    file = SelfClosingFile(path, opener=platform.READ_OPENER)
    if file.seekable() and not platform.is_stream(path, None):
        return PathSource(file, path)
    with file:
        return _spooled(file, path)


def open_stream(file: Any) -> Source:
    """A source over a caller's binary file object."""
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        raise TypeError(
            f"expected a path, bytes or a binary file object, found {type(file).__name__}"
        )
    name = str(getattr(file, "name", "<file object>"))
    if hasattr(file, "seekable") and file.seekable():
        return SeekableSource(file, name)
    return _spooled(file, name)


def sha256_of(source: Source, each_block: Callable[[bytes], object] = len) -> str:
    """The SHA-256 of a source, in hex. `each_block` is called with the bytes as they are read."""
    import hashlib

    digest = hashlib.sha256()
    for start in range(0, source.size, _BLOCK_BYTES):
        block = source.read(start, _BLOCK_BYTES)
        digest.update(block)
        each_block(block)
    return digest.hexdigest()


def file_sha256(open_file: Callable[[str], Source], path: str) -> str:
    """Hash the file that `open_file` gives for a path, and close it."""
    with closing(open_file(path)) as source:
        return sha256_of(source)


def fingerprint(source: Source) -> str:
    """A quick digest of a file's size and a few samples, to know it after a move or a copy."""
    import hashlib

    span = max(0, source.size - _SAMPLE_BYTES)
    count = min(_SAMPLES, source.size // _SAMPLE_BYTES + 1)
    digest = hashlib.blake2b(str(source.size).encode(), digest_size=12)
    for number in range(count):
        digest.update(source.read(span * number // max(1, count - 1), _SAMPLE_BYTES))
    return digest.hexdigest()


def fingerprint_at(path: str) -> str | None:
    """The fingerprint of a file, the target of a link, or the size of another entry, if present."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISLNK(status.st_mode):
        return f"link to {os.readlink(path)}"
    if stat.S_ISREG(status.st_mode):
        with suppress(PermissionError), closing(open_path(path)) as source:
            return fingerprint(source)
    return f"{status.st_size} bytes"
