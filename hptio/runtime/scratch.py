"""Temporary buffers that are used again, since fresh pages cost more than the work done in them."""

from hptio.runtime import _core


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

    def borrowed(self) -> "_Loan":
        """Whatever is taken inside the `with` is given back at its end."""
        return _Loan(self)

    def clear(self) -> None:
        self._used = 0


class _Loan:
    """Not a generator, which costs more and can lose a Ctrl-C as it is finalised."""

    __slots__ = ("_buffer", "_scratch", "_used")

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._buffer, self._used = scratch, scratch._buffer, scratch._used

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._scratch._used = self._used if self._scratch._buffer is self._buffer else 0
