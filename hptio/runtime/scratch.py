"""Temporary buffers that are used again, since fresh pages cost more than the work done in them."""

from collections.abc import Iterator
from contextlib import contextmanager

from hptio import _core


def allocate(sizes: list[int]) -> list[memoryview]:
    """Uninitialised buffers, aligned to 64, that share huge pages but are freed one by one."""
    return [memoryview(block) for block in _core.allocate(sizes)]


class Scratch:
    """Hands out consecutive parts of one buffer until it is cleared. For one thread at a time."""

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
        part = self.peek(size)
        self._used += size + -size % 64
        return part

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Whatever is taken inside is given back at the end."""
        buffer, used = self._buffer, self._used
        yield
        self._used = used if self._buffer is buffer else 0

    def clear(self) -> None:
        self._used = 0
