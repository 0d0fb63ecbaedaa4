"""Locks that end with their process, so that a dead writer can be told from a live one."""

import fcntl
import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

_held: set[object] = set()


def is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def hold(descriptor: int) -> None:
    """Wait for the lock. Where there are no locks, nobody else can get it either."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _open(path: str) -> int:
    # NFS locks only the files that are open for writing.
    is_writable = os.path.isfile(path) and os.access(path, os.W_OK, effective_ids=True)
    return os.open(
        path, (os.O_RDWR if is_writable else os.O_RDONLY) | os.O_NOFOLLOW | os.O_NONBLOCK
    )


@contextmanager
def try_lock(path: str) -> Iterator[None]:
    """Hold the lock of a file or folder. Raises `OSError` if someone else has it."""
    descriptor = _open(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not is_at(descriptor, path):
            raise FileNotFoundError(path)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _locked(descriptor: int) -> Iterator[int]:
    try:
        hold(descriptor)
        yield descriptor
    finally:
        # Closing would not free a lock that a child has inherited by `fork`.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def opened_with_lock(path: str) -> AbstractContextManager[int]:
    """Open a file and wait for its lock. By then, another file may have its name."""
    return _locked(_open(path))


def _open_lock_file(path: str) -> int:
    while True:
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
            with suppress(OSError):
                os.fchmod(descriptor, 0o666)  # Other users wait their turn too.
            return descriptor
        with suppress(FileNotFoundError):
            return _open(path)


@contextmanager
def folder_lock(folder: str, purpose: str = "write") -> Iterator[None]:
    """Let in one thread at a time, by a file in the folder that is gone afterwards.

    A thread may take a lock that it holds. Of two folders, the outer one is locked first.
    """
    path = os.path.join(folder, f".hptio-{zlib.crc32(os.fsencode(purpose)):08x}.lock")
    status = os.stat(folder or ".")
    key = os.getpid(), threading.get_ident(), status.st_dev, status.st_ino, purpose
    while key not in _held:
        with _locked(_open_lock_file(path)) as descriptor:
            if is_at(descriptor, path):
                try:
                    _held.add(key)
                    yield
                finally:
                    _held.discard(key)
                    with suppress(OSError):
                        os.unlink(path)
                return
    yield
