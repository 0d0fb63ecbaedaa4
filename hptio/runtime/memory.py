"""Allocating buffers, reusing temporary ones, and pausing the garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from hptio.runtime import _core

_NO_CHANGE = nullcontext()
_SMALL_JOB_BYTES = 256 << 20


def allocate(sizes: list[int]) -> list[memoryview]:
    """Uninitialised buffers, aligned to 64, that share huge pages but are freed one by one."""
    return [memoryview(block) for block in _core.allocate(sizes)]


class Scratch:
    """A bump allocator of temporary buffers, for one thread at a time.

    It hands out consecutive parts of one buffer until it is cleared. Fresh pages would cost more
    than the work that is done in them.
    """

    def __init__(self) -> None:
        self._buffer = memoryview(b"")
        self._used = 0

    def peek(self, size: int) -> memoryview:
        """The bytes that `take` would give, without taking them."""
        if self._used + size > len(self._buffer):
            # Parts already handed out keep the old buffer alive.
            (self._buffer,) = allocate([max(size, 2 * len(self._buffer))])
            self._used = 0
        return self._buffer[self._used : self._used + size]

    def take(self, size: int) -> memoryview:
        """An uninitialised buffer, aligned to 64, that is valid until `clear`."""
        part = self.peek(size)
        self._used += size + -size % 64
        return part

    def borrowed(self) -> "_ScratchScope":
        """A context manager that gives back, at its end, whatever was taken inside it."""
        return _ScratchScope(self)

    def clear(self) -> None:
        self._used = 0


class _ScratchScope:
    """See `Scratch.borrowed`. A generator costs more, and can lose a Ctrl-C as it is finalised."""

    __slots__ = ("_buffer", "_scratch", "_used")

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._buffer, self._used = scratch, scratch._buffer, scratch._used

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._scratch._used = self._used if self._scratch._buffer is self._buffer else 0


def gc_paused() -> AbstractContextManager[None]:
    """Pause the cycle collector for a short phase that makes many objects and no garbage.

    With 100,000 tensors the collector would take longer than the work itself.
    """
    return _pause_gc() if gc.isenabled() else _NO_CHANGE


def gc_paused_if_small(nbytes: int) -> AbstractContextManager[None]:
    """Pause the collector for a whole job, if that is so small that others' garbage can wait."""
    return gc_paused() if nbytes <= _SMALL_JOB_BYTES else _NO_CHANGE


@contextmanager
def _pause_gc() -> Iterator[None]:
    was_enabled = gc.isenabled()
    try:
        # Without the test, a pause that another thread has just ended would be renewed for good.
        if was_enabled:
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
