"""Temporary files and folders. Each is locked while its writer lives, and swept up afterwards."""

import os
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import IO

from hptio.storage.publish.locks import hold, is_at, try_lock

NAME = re.compile(r"\.hptio-(?:(?P<host>[0-9a-f]{8})[0-9a-f]{16}\.tmp|[0-9a-f]{8}\.lock)")

# Some network file systems keep locks to one machine, so another's work must also be this old.
_FOREIGN_SECONDS = 24 * 3600
# A sweep is followed by one save without for each so many files, to keep many saves linear.
_FILES_A_SAVE = 200
_saves_to_skip: dict[str, int] = {}


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


def new_name(folder: str) -> str:
    return os.path.join(folder, f".hptio-{_host()}{os.urandom(8).hex()}.tmp")


def _remove(path: str) -> None:
    # Not shutil.rmtree, which can turn Ctrl-C into an OSError by closing a descriptor twice.
    if stat.S_ISDIR(os.lstat(path).st_mode):
        for name in os.listdir(path):
            _remove(os.path.join(path, name))
        os.rmdir(path)
    else:
        os.unlink(path)


def discard(path: str) -> None:
    """Whatever cannot be removed now is left for a later sweep."""
    with suppress(OSError):
        _remove(path)


@contextmanager
def claimed(folder: str, create: Callable[[str], int | None]) -> Iterator[tuple[str, int]]:
    """The path and the descriptor of a temporary, which is safe from sweeps until the exit.

    `create` makes and opens it, or returns None if a sweep came between the two.
    """
    owner = os.getpid()
    while True:
        path, descriptor = new_name(folder), None
        try:
            if (descriptor := create(path)) is not None:
                hold(descriptor)
                if is_at(descriptor, path):
                    yield path, descriptor
                    return
        finally:
            try:
                if os.getpid() == owner:  # A forked child that exits leaves it to its parent.
                    discard(path)
            finally:
                # Even after Ctrl-C, or its lock would keep every sweep away.
                if descriptor is not None:
                    os.close(descriptor)


def claimed_file(folder: str, mode: int) -> AbstractContextManager[tuple[str, int]]:
    return claimed(folder, partial(os.open, flags=os.O_CREAT | os.O_EXCL | os.O_RDWR, mode=mode))


def _create_private_folder(path: str) -> int | None:
    os.mkdir(path, stat.S_IRWXU)
    with suppress(FileNotFoundError):
        return os.open(path, os.O_RDONLY)
    return None


@contextmanager
def work_folder(parent: str | None = None) -> Iterator[str]:
    """An empty folder that only this user can enter, by default among the system's temporaries."""
    import tempfile

    sweep(parent := parent or tempfile.gettempdir())
    with claimed(parent, _create_private_folder) as (path, _):
        yield path


def spool(folder: str | None) -> IO[bytes]:
    """A file without a name. Unlike with `tempfile`, a sweep knows the one it has for a moment."""
    import tempfile

    with claimed_file(folder or tempfile.gettempdir(), 0o600) as (_, descriptor):
        return open(os.dup(descriptor), "w+b", buffering=0)


def _remove_if_stale(path: str, host: str | None) -> None:
    with suppress(OSError):
        found = os.lstat(path)
        is_old = time.time() - found.st_mtime > _FOREIGN_SECONDS
        # An earlier release swapped folders, and one that it set aside may hold anyone's files.
        if os.path.lexists(os.path.join(path, ".hptio-journal")):
            return
        if found.st_uid == os.geteuid() and (host in (None, _host()) or is_old):
            with try_lock(path):
                discard(path)


def sweep(folder: str) -> None:
    """Remove what this user's dead writers left in a folder."""
    if (skips := _saves_to_skip.pop(folder, 0)) > 0:
        _saves_to_skip[folder] = skips - 1
        return
    with suppress(OSError):
        names = os.listdir(folder)
        if len(names) >= _FILES_A_SAVE:
            _saves_to_skip[folder] = len(names) // _FILES_A_SAVE
        for match in filter(None, map(NAME.fullmatch, names)):
            _remove_if_stale(os.path.join(folder, match[0]), match["host"])
