"""Ctrl-C raises wherever the main thread stands, and `threading` does not survive that.

Inside one of its conditions, the exception leaves a lock held or becomes a `RuntimeError`. Inside
the finaliser of a thread or a pool, Python drops it.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

#: The timeout for a wait that may be long. On Windows, Ctrl-C takes effect only between waits.
WAKE_SECONDS = 0.1 if sys.platform == "win32" else None


class Event(threading.Event):
    """One whose waits Ctrl-C ends on every system."""

    def wait(self, timeout: float | None = None) -> bool:
        while WAKE_SECONDS and (timeout is None or timeout > WAKE_SECONDS):
            if super().wait(WAKE_SECONDS):
                return True
            timeout = timeout and timeout - WAKE_SECONDS
        return super().wait(timeout)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C that comes inside takes effect at the exit, so nothing inside may wait for long."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.get_ident() != threading.main_thread().ident:
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])
