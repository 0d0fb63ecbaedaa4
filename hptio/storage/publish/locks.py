"""Locks that end with their process, so that a dead writer can be told from a live one."""

import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from hptio.storage import platform

# The folder locks that are held, each with its process and thread.
_held_locks: set[object] = set()


def wait_for_lock(descriptor: int) -> None:
    """Lock an open file. Where the file system has no locks, nobody else can get one either."""
    with suppress(OSError):
        platform.lock(descriptor, wait=True)


@contextmanager
def try_lock(path: str) -> Iterator[None]:
    """Hold the lock of a file or folder, or raise `OSError` if someone else has it."""
    descriptor = platform.open_to_lock(path)
    try:
        platform.lock(descriptor, wait=False)
        if not platform.is_at(descriptor, path):
            raise FileNotFoundError(path)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _locked(descriptor: int) -> Iterator[int]:
    """Hold an open file's lock, and close the file at the exit."""
    try:
        wait_for_lock(descriptor)
        yield descriptor
    finally:
        # Closing would not free a lock that a child has inherited by `fork`.
        with suppress(OSError):
            platform.unlock(descriptor)
        os.close(descriptor)


def opened_with_lock(path: str) -> AbstractContextManager[int]:
    """Open a file and wait for its lock. By then, another file may have its name."""
    return _locked(platform.open_to_lock(path))


def open_lock_file(path: str) -> int:
    """Open a file that serves only as a lock, and make it if it is absent."""
    while True:
        with suppress(FileExistsError):
            return platform.create_lock(path)
        with suppress(FileNotFoundError):
            return platform.open_to_lock(path)


@contextmanager
def folder_lock(folder: str, purpose: str = "write") -> Iterator[None]:
    """Hold a folder's lock against other threads and processes, by a temporary file in it.

    A thread may take a lock that it holds. Of two folders, the outer one is locked first.
    """
    path = platform.join(folder, f".hptio-{zlib.crc32(os.fsencode(purpose)):08x}.lock")
    status = os.stat(folder or ".")
    key = os.getpid(), threading.get_ident(), status.st_dev, status.st_ino, purpose
    while key not in _held_locks:
        with _locked(open_lock_file(path)) as descriptor:
            if platform.is_at(descriptor, path):  # Or its last holder has removed it.
                try:
                    _held_locks.add(key)
                    yield
                finally:
                    _held_locks.discard(key)
                    with suppress(OSError):
                        platform.remove(path)
                return
    yield
