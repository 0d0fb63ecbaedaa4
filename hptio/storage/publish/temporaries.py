"""Temporary files and folders. Each is locked while its writer lives, and swept up afterwards."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import IO

from hptio.storage import platform
from hptio.storage.names import host_mark, temporary_name
from hptio.storage.publish.locks import hold, try_lock

NAME = re.compile(r"\.hptio-(?:(?P<host>[0-9a-f]{8})[0-9a-f]{16}\.tmp|[0-9a-f]{8}\.lock)")

# Some network file systems keep locks to one machine, so another's work must also be this old.
_FOREIGN_SECONDS = 24 * 3600
# A sweep is followed by one save without for each so many files, to keep many saves linear.
_FILES_A_SAVE = 200
_saves_to_skip: dict[str, int] = {}


def new_name(folder: str) -> str:
    return platform.join(folder, temporary_name(platform.host_name()))


def _remove(path: str) -> None:
    # Not shutil.rmtree, which can turn Ctrl-C into an OSError by closing a descriptor twice.
    if platform.is_real_folder(path):
        for name in os.listdir(path):
            _remove(platform.join(path, name))
        os.rmdir(path)
    else:
        platform.remove(path)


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
                if platform.is_at(descriptor, path):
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
    return claimed(folder, partial(platform.create, mode=mode))


def _create_private_folder(path: str) -> int | None:
    os.mkdir(path, platform.PRIVATE_FOLDER_MODE)
    with suppress(FileNotFoundError):
        return platform.open_to_lock(path)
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
        if os.path.lexists(platform.join(path, ".hptio-journal")):
            return
        is_local = host in (None, host_mark(platform.host_name()))
        if found.st_uid == platform.user_id() and (is_local or is_old):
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
            _remove_if_stale(platform.join(folder, match[0]), match["host"])
