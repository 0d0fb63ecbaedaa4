"""Temporary files and folders, and their removal.

Each temporary is locked while its writer lives, so `sweep` can remove those of dead writers.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import IO

from hptio.runtime.workers import defer_interrupts
from hptio.storage import platform
from hptio.storage.names import host_mark, temporary_name
from hptio.storage.publish.locks import try_lock, wait_for_lock
from hptio.storage.stored import stored_at

_NAME = re.compile(r"\.hptio-(?:(?P<host>[0-9a-f]{8})[0-9a-f]{16}\.tmp|[0-9a-f]{8}\.lock)")

# Some network file systems keep locks to one machine, so another's work must also be this old.
_FOREIGN_SECONDS = 24 * 3600
_LARGE_BYTES = 64 << 20
_MOST_KEPT_OPEN = 64
# After a sweep, one save skips it for each so many files, so that many saves take linear time.
_FILES_PER_SKIP = 200
_saves_to_skip: dict[str, int] = {}


def new_name(folder: str) -> str:
    """An unused path for a temporary in a folder."""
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
    """Remove a file or a tree. Whatever cannot be removed now is left for a later sweep."""
    with suppress(OSError):
        _remove(path)


@contextmanager
def _locked_temporary(
    folder: str, create: Callable[[str], int | None]
) -> Iterator[tuple[str, int]]:
    """Make and lock a temporary, give its path and its descriptor, and remove it at the exit.

    `create` makes and opens it, or returns None if a sweep came between the two.
    """
    owner = os.getpid()
    while True:
        path, descriptor = new_name(folder), None
        try:
            if (descriptor := create(path)) is not None:
                wait_for_lock(descriptor)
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


def temporary_file(folder: str, mode: int) -> AbstractContextManager[tuple[str, int]]:
    """The path and the descriptor of a new file, which goes at the exit unless it has moved."""
    return _locked_temporary(folder, partial(platform.create, mode=mode))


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
    with _locked_temporary(parent, _create_private_folder) as (path, _):
        yield path


def spool(folder: str | None) -> IO[bytes]:
    """A scratch file without a name. Unlike with `tempfile`, a sweep finds what a kill leaves."""
    import tempfile

    with temporary_file(folder or tempfile.gettempdir(), 0o600) as (_, descriptor):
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
        if len(names) >= _FILES_PER_SKIP:
            _saves_to_skip[folder] = len(names) // _FILES_PER_SKIP
        for match in filter(None, map(_NAME.fullmatch, names)):
            _remove_if_stale(platform.join(folder, match[0]), match["host"])


class deferred_close:
    """Gives a function that keeps a large file open while its name is removed or replaced.

    Freeing a file takes up to a second a gigabyte, in the call that drops the last reference. So
    the files are closed at the exit, by a thread that Ctrl-C does not wait for.
    """

    def __enter__(self) -> Callable[[str], None]:
        self._descriptors: list[int] = []
        return self._keep_open

    def _keep_open(self, path: str) -> None:
        if not platform.MOVES_OPEN_FILES or stored_at(path):  # Of a stored file, only a link goes.
            return
        with suppress(OSError):
            status = os.stat(path)
            is_slow_to_free = status.st_size >= _LARGE_BYTES and status.st_nlink < 2
            if is_slow_to_free and len(self._descriptors) < _MOST_KEPT_OPEN:
                self._descriptors.append(os.open(path, os.O_RDONLY))

    def _close(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)

    def __exit__(self, *_: object) -> None:
        if not self._descriptors:
            return
        closer = threading.Thread(target=self._close, name="hptio-free", daemon=True)
        try:
            with defer_interrupts():
                closer.start()
        except RuntimeError:  # The interpreter is exiting.
            self._close()
        else:
            if not isinstance(sys.exception(), KeyboardInterrupt):
                closer.join()
