"""Open files are scarce: a process may have as few as 256, and a model thousands of shards."""

import io
import mmap
import os
import resource
import weakref
from functools import cache
from typing import IO, Any, Self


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
    return descriptor < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


@cache
def _libc() -> Any:
    from ctypes import CDLL, c_int, c_int64, c_size_t, c_ssize_t, c_void_p

    libc = CDLL(None)
    libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_int64
    libc.mmap.restype = c_ssize_t
    libc.munmap.argtypes = c_void_p, c_size_t
    return libc


def map_privately(descriptor: int) -> memoryview:
    """The whole file, copy-on-write, or nothing if it cannot be mapped.

    Before Python 3.13, each `mmap.mmap` keeps a descriptor of its own.
    """
    import ctypes

    size, protection = os.fstat(descriptor).st_size, mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(None, size, protection, mmap.MAP_PRIVATE, descriptor, 0)
    if address == -1:
        return memoryview(b"")
    pages = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(pages, _libc().munmap, address, size).atexit = False
    return memoryview(pages).cast("B")
