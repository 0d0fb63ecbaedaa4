"""Keeps the saves to one destination in the order of their calls, even from the background."""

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


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _last.clear()


platform.after_fork(_reset_after_fork)


def absolute_location(dest: Any) -> Any:
    """A source or destination that does not depend on the working folder. A stream stays."""
    if not isinstance(dest, str | os.PathLike):
        return dest
    path = as_path(dest)
    return path if is_url(path) else platform.absolute(path)


def _queue_key(dest: object) -> Hashable:
    """A value that is equal for all spellings of one destination."""
    if not isinstance(dest, str | os.PathLike):
        return id(dest)
    path = as_path(dest).rstrip("/")
    if is_url(path):
        return path
    # A link to a file is replaced, not followed.
    real = platform.resolve(path) if os.path.isdir(path) else real_name(path)
    return real.lower()  # The disk may ignore case. If it does not, two saves merely take turns.


def wait_for_background(dest: object) -> None:
    """Wait until the background saves to a destination have ended."""
    if _last and (ended := _last.get(_queue_key(dest))):
        ended.wait()


class QueuedSave:
    """A background save's place in its destination's queue.

    Enter `running` without fail, or later saves wait for ever.
    """

    def __init__(self, dest: Dest, base: object = None) -> None:
        """Queue it after the saves to `dest` and to `base` that have been started so far."""
        self._key, self._ended = _queue_key(dest), threading.Event()
        with _lock:
            self._before = [_last.get(self._key), _last.get(_queue_key(base))]
            _last[self._key] = self._ended

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wait for the earlier saves, and let the next one start at the exit."""
        try:
            for ended in filter(None, self._before):
                ended.wait()
            yield
        finally:
            with _lock:
                if _last.get(self._key) is self._ended:
                    del _last[self._key]
            self._ended.set()
