"""Open files are scarce: a process may have as few as 256, and a model thousands of shards."""

import io
from typing import IO, Self

from hptio.storage import platform


class SelfClosingFile(io.FileIO):
    # Not a Python function, which would swallow a Ctrl-C that came while it ran.
    __del__ = io.FileIO.close


class Descriptor(int):
    """Keeps its file alive, so whoever holds this object can read whatever other threads do."""

    file: IO[bytes]

    def __new__(cls, file: IO[bytes]) -> Self:
        descriptor = super().__new__(cls, file.fileno())
        descriptor.file = file
        return descriptor


def is_spare(descriptor: int) -> bool:
    """Whether it may be kept. The lowest free number is given out, so half always stay free."""
    return descriptor < platform.most_descriptors() // 2
