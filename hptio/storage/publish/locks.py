"""Locks that end with their process, so that a dead writer can be told from a live one."""

import fcntl
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def hold(descriptor: int) -> None:
    """Wait for the lock. Where there are no locks, nobody else can get it either."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)


@contextmanager
def seized(path: str) -> Iterator[None]:
    """Holds the lock of a file or folder. Raises `OSError` if someone else has it."""
    # NFS locks only the files that are open for writing.
    access = os.O_RDWR if os.path.isfile(path) and os.access(path, os.W_OK) else os.O_RDONLY
    descriptor = os.open(path, access | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not is_at(descriptor, path):
            raise FileNotFoundError(path)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def turn(home: str, name: str) -> Iterator[None]:
    """Lets in one holder of `name` at a time, by a file in `home` that is gone afterwards."""
    path = os.path.join(home, f".hptio-{zlib.crc32(os.fsencode(name)):08x}.lock")
    while True:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o666)
        try:
            with suppress(OSError):
                os.fchmod(descriptor, 0o666)  # Other users wait their turn too.
            hold(descriptor)
            if is_at(descriptor, path):
                try:
                    yield
                finally:
                    with suppress(OSError):
                        os.unlink(path)
                return
        finally:
            # Closing would not free a lock that a child has inherited by `fork`.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
