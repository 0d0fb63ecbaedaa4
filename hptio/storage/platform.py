"""Syncing and freeing files. Each wait for the disk is short, since Ctrl-C cannot end one."""

import errno
import fcntl
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from hptio.runtime.interrupts import uninterrupted
from hptio.storage.stored import stored_at

_STEP_BYTES = 8 << 20
_BACKLOG_BYTES = 64 << 20
_WAIT, _START = 1, 2  # SYNC_FILE_RANGE_WAIT_BEFORE and SYNC_FILE_RANGE_WRITE.

_LARGE_BYTES = 64 << 20
_MOST_PINNED = 64
_FUSE_MAGIC = 0x65735546


def sync(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:  # Network file systems lack it.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY):
                raise
    os.fsync(descriptor)


@cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def may_be_bucket(folder: str) -> bool:
    """Whether FUSE serves the folder, as it does the mounts of object stores."""
    with suppress(OSError):
        if sys.platform == "linux" and not os.major(os.stat(folder).st_dev):
            import ctypes

            status = (ctypes.c_long * 32)()  # A struct statfs, which starts with the type.
            return not _libc().statfs(os.fsencode(folder), status) and status[0] == _FUSE_MAGIC
    return False


def _sync_range(descriptor: int, start: int, end: int, flags: int) -> None:
    import ctypes

    offset, size = ctypes.c_int64(start), ctypes.c_int64(end - start)
    if _libc().sync_file_range(descriptor, offset, size, flags):
        code = ctypes.get_errno()
        # A failed write is reported once, so the final fsync would not know of it.
        if code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ESPIPE, errno.EPERM):
            raise OSError(code, os.strerror(code))


def write_back(descriptor: int, before: int, size: int) -> None:
    """Keep the disk close behind a file that has grown, so that its fsync has little to do."""
    start, end = before - before % _STEP_BYTES, size - size % _STEP_BYTES
    if start < end and sys.platform == "linux":
        _sync_range(descriptor, start, end, _START)
        if end > _BACKLOG_BYTES:
            _sync_range(descriptor, max(0, start - _BACKLOG_BYTES), end - _BACKLOG_BYTES, _WAIT)


@contextmanager
def freeing() -> Iterator[Callable[[str], None]]:
    """Gives a function to call on files that are about to go.

    Freeing a file takes up to a second a gigabyte, in the call that drops the last reference. So
    large ones are held open until the exit, and closed by a thread that Ctrl-C does not wait for.
    """
    pinned: list[int] = []

    def pin(path: str) -> None:
        if stored_at(path):  # Only a link goes.
            return
        with suppress(OSError):
            status = os.stat(path)
            if (
                len(pinned) < _MOST_PINNED
                and status.st_size >= _LARGE_BYTES
                and status.st_nlink < 2
            ):
                pinned.append(os.open(path, os.O_RDONLY))

    def close() -> None:
        for descriptor in pinned:
            os.close(descriptor)

    try:
        yield pin
    finally:
        if pinned:
            closer = threading.Thread(target=close, name="hptio-free", daemon=True)
            try:
                with uninterrupted():
                    closer.start()
            except RuntimeError:  # The interpreter is exiting.
                close()
            else:
                if not isinstance(sys.exception(), KeyboardInterrupt):
                    closer.join()
