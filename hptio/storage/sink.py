"""Destinations, written front to back. A file appears whole or not at all."""

import errno
import io
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any, TypeAlias

Dest: TypeAlias = str | os.PathLike[str] | IO[bytes]

# Links in these folders stand for open streams, as /dev/stdout does, and must never be replaced.
_STREAM_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")


class Sink:
    def __init__(self, file: Any, folder: str | None = None, preview: str | None = None) -> None:
        self._file = file
        #: Where the file will lie, if it is local.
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

    def write_all(self, parts: Sequence[bytes | memoryview]) -> None:
        self.write(parts[0] if len(parts) == 1 else b"".join(parts))


def _open_unnamed(folder: str, mode: int) -> int | None:
    """A file that vanishes with the process unless it is linked, if the system has those."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def _link_unnamed(descriptor: int, path: str) -> None:
    # Only with a folder descriptor does Python call linkat, which can follow the link in /proc.
    descriptors = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        os.link(str(descriptor), path, src_dir_fd=descriptors)
    finally:
        os.close(descriptors)


def sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES):
            raise


@contextmanager
def _replacing(path: str, old: os.stat_result | None, durable: bool) -> Iterator[Sink]:
    folder = os.path.dirname(os.path.join(os.getcwd(), path))
    path = os.path.join(folder, os.path.basename(path))
    temporary = os.path.join(folder, f".hptio-{os.urandom(8).hex()}.tmp")
    mode = stat.S_IMODE(old.st_mode) & 0o777 if old else 0o666
    unnamed = _open_unnamed(folder, mode)
    try:
        descriptor = (
            os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)
            if unnamed is None
            else unnamed
        )
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    try:
        with open(descriptor, "wb", buffering=0) as file:
            yield Sink(
                file, folder, temporary if unnamed is None else f"/proc/self/fd/{descriptor}"
            )
            if old:
                with suppress(PermissionError):
                    os.fchown(descriptor, -1, old.st_gid)
                with suppress(PermissionError):
                    os.fchmod(descriptor, mode)
            if durable:
                os.fsync(descriptor)
            if unnamed is not None:
                _link_unnamed(descriptor, temporary)
        os.replace(temporary, path)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
        raise
    if durable:
        sync_folder(folder)


@contextmanager
def _streaming(file: Any) -> Iterator[Sink]:
    yield Sink(file)
    if hasattr(file, "flush"):
        file.flush()


@contextmanager
def _device(path: str) -> Iterator[Sink]:
    with open(path, "wb", buffering=0) as file:
        yield Sink(file)


def is_stream(path: str) -> bool:
    """Whether the path is a pipe or a device, which is written to instead of being replaced."""
    return os.path.exists(path) and (
        not os.path.isfile(path) or os.path.dirname(os.path.abspath(path)) in _STREAM_FOLDERS
    )


def publish(dest: Dest, *, durable: bool) -> AbstractContextManager[Sink]:
    """A sink whose content takes the place of `dest` on a clean exit."""
    if not isinstance(dest, str | os.PathLike):
        if isinstance(dest, io.TextIOBase) or not hasattr(dest, "write"):
            raise TypeError(f"expected a path or a binary file object, found {type(dest).__name__}")
        return _streaming(dest)
    path = os.fspath(dest)
    if is_stream(path):
        return _device(path)
    return _replacing(path, os.stat(path) if os.path.exists(path) else None, durable)
