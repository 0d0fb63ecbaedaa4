"""Bytes with no format and no checksum, to show what the system itself can do."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.method import THREADS

BUFFERED, DIRECT = "raw bytes", "raw bytes, direct I/O"
_HUGE_PAGE = 2 << 20
_DIRECT_STEP, _DIRECT_IN_FLIGHT = 4 << 20, 8


def huge_pages(size: int) -> memoryview:
    """Fresh memory, rounded up to whole huge pages, which recent kernels then align."""
    memory = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _move(call: Callable, file: int, memory: memoryview, step: int, threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        starts = range(0, len(memory), step)
        list(pool.map(lambda at: call(file, [memory[at : at + step]], at), starts))


def read(path: Path, size: int, *, direct: bool) -> memoryview:
    memory = huge_pages(size)
    pace = (_DIRECT_STEP, _DIRECT_IN_FLIGHT) if direct else (16 * _HUGE_PAGE, THREADS)
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT * direct), "rb") as file:
        _move(os.preadv, file.fileno(), memory, *pace)
    return memory[:size]


def read_undecoded(path: Path, size: int) -> memoryview:
    """What no load of a compressed file is spared: its bytes, and fresh pages for `size`."""
    memory, stored = huge_pages(size), path.stat().st_size
    share = stored // (len(memory) // _DIRECT_STEP or 1)
    share += -share % mmap.PAGESIZE

    def read_share(file: int, parts: list[memoryview], at: int) -> None:
        (part,) = parts
        part[0] = part[-1] = 0
        os.preadv(file, [part[:share]], at // _DIRECT_STEP * share)

    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb") as file:
        _move(read_share, file.fileno(), memory, _DIRECT_STEP, _DIRECT_IN_FLIGHT)
    return memory


def write(memory: memoryview, path: Path, *, direct: bool) -> None:
    """`memory` is from `huge_pages`."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT * direct), "wb") as file:
        if direct:
            os.posix_fallocate(file.fileno(), 0, len(memory))
            _move(os.pwritev, file.fileno(), memory, _DIRECT_STEP, _DIRECT_IN_FLIGHT)
        else:
            file.write(memory)
