"""A source for libraries that want a file object."""

import io
from typing import Any

from hptio.storage.source import Source


class SourceFile(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._source.size)[whence]) < 0:
            raise ValueError("it points before its start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        """Unlike the base class, it allocates no more than there is."""
        data = self._source.read(self._position, self._source.size if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._source.size - self._position)]
        self._source.read_into(self._position, out)
        self._position += len(out)
        return len(out)
