"""Ctrl-C raises wherever the main thread stands, and `threading` does not survive that.

Inside one of its conditions, the exception leaves a lock held or becomes a `RuntimeError`. Inside
the finaliser of a thread or a pool, Python drops it.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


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
