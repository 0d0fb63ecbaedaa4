"""A step that threads take one at a time, and in the order of their jobs."""

import threading
from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")


class Turns:
    """Jobs count from 0, and must be started in that order."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._next, self._is_cancelled = 0, False
        #: One for each job that waits, so that a turn wakes only the thread whose turn it is.
        self._sleepers: dict[int, threading.Lock] = {}

    def take(self, number: int, step: Callable[[], R]) -> R | None:
        """The step's result, or None without it once the turns are cancelled."""
        sleeper = threading.Lock()
        with self._guard:
            if number != self._next and not self._is_cancelled:
                sleeper.acquire()
                self._sleepers[number] = sleeper
        sleeper.acquire()
        if self._is_cancelled:
            return None
        result = step()
        with self._guard:
            self._next += 1
            if following := self._sleepers.get(self._next):
                following.release()
                del self._sleepers[self._next]
        return result

    def cancel(self) -> None:
        """For when a job has failed, and so will never take its turn."""
        with self._guard:
            self._is_cancelled = True
            for sleeper in self._sleepers.values():
                if sleeper.locked():
                    sleeper.release()
