"""Saves to one destination land in the order of their calls, even from the background."""

import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from hptio.storage import platform
from hptio.storage.listing import real_name
from hptio.storage.publish.file import Dest
from hptio.storage.urls import as_path, is_url

# For each destination, an event that is set when its last background save has ended.
_last: dict[Hashable, threading.Event] = {}
_lock = threading.Lock()


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.Lock()
    _last.clear()


platform.after_fork(_forget_the_parents)


def anchored(dest: Any) -> Any:
    """The same source or destination, whatever the working folder will be."""
    if not isinstance(dest, str | os.PathLike):
        return dest
    path = as_path(dest)
    return path if is_url(path) else platform.absolute(path)


def _identity(dest: object) -> Hashable:
    if not isinstance(dest, str | os.PathLike):
        return id(dest)
    path = as_path(dest).rstrip("/")
    if is_url(path):
        return path
    if os.path.isdir(path):
        return platform.resolve(path)
    # A link to a file is replaced, not followed.
    return real_name(path)


def wait_for_background(dest: object) -> None:
    if _last and (ended := _last.get(_identity(dest))):
        ended.wait()


class Turn:
    """A place in a destination's queue. It must be `taken`, or later saves wait for ever."""

    def __init__(self, dest: Dest, base: object = None) -> None:
        """It also comes after the saves to `base` that have been started so far."""
        self._key, self._ended = _identity(dest), threading.Event()
        with _lock:
            self._before = [_last.get(self._key), _last.get(_identity(base))]
            _last[self._key] = self._ended

    @contextmanager
    def taken(self) -> Iterator[None]:
        try:
            for ended in filter(None, self._before):
                ended.wait()
            yield
        finally:
            with _lock:
                if _last.get(self._key) is self._ended:
                    del _last[self._key]
            self._ended.set()
