"""Running CUDA C++ that is compiled at run time: on a GPU, or on the CPU for tests.

`cuda.gpu(index)` is a `Runtime`, and so is the emulator in `tests/support`:

    source = '''
    #include "narrow_floats.h"
    extern "C" __global__ void halve(hptio::BFloat16* x, uint64_t n) {
      const uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
      if (i < n) x[i] = hptio::BFloat16::from(x[i].widened() / 2);
    }'''
    x = Memory(tensor.data_ptr(), tensor.nbytes, tensor)
    runtime.launch(source, "halve", (blocks, 256), [x, np.uint64(n)], stream)

A source is C++20, and its functions need no `__device__`. It starts with `kernels/prelude.cuh`,
and `#include "name"` takes a file from that folder. There is no standard library, so
`#include <name>` is dropped; call `sqrtf` and the like by their C names. Products and sums are
never fused. The emulator's `cuda.h` lists the CUDA functions that tests can run.

An argument is a `Memory` for a pointer, or else a NumPy scalar, structured if need be, that has
the parameter's very bytes. Launches have one dimension, and shared memory is static.
"""

import ctypes
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hptio.tuning import cache_path

_KERNELS = Path(__file__).with_name("kernels")
_INCLUDE = re.compile(r'^[ \t]*(?:#include "(.+)"|#include <.+>|#pragma once)[ \t]*$', re.MULTILINE)


class KernelError(RuntimeError):
    """A kernel could not be compiled or run."""


# Not frozen, which would treble the time to make one. A load makes one for each chunk.
@dataclass(slots=True, weakref_slot=True)
class Memory:
    """A run of a device's bytes. The emulator lets a kernel touch no others."""

    address: int
    size: int
    #: Whatever keeps them allocated.
    owner: Any = field(default=None, compare=False, repr=False)

    def part(self, start: int, size: int) -> "Memory":
        if not 0 <= start <= start + size <= self.size:
            raise ValueError(f"{size} bytes from {start} do not lie within {self.size}")
        return Memory(self.address + start, size, self)

    def parts(self, size: int) -> "Iterator[tuple[int, Memory]]":
        """Each with its start. The last may be shorter."""
        for start in range(0, self.size, size):
            yield start, Memory(self.address + start, min(size, self.size - start), self)


Argument = Memory | np.generic


class Runtime(Protocol):
    """Safe across threads. A stream is the address of a `CUstream`, or 0 for the default one."""

    def launch(
        self,
        source: str,
        name: str,
        shape: tuple[int, int],
        arguments: Sequence[Argument],
        stream: int = 0,
        reaches: Sequence[Memory] = (),
    ) -> None:
        """Queue a kernel, on so many blocks of so many threads.

        `reaches` is what else it may touch, through addresses that it is given as numbers.
        """

    def allocate(self, size: int, stream: int = 0) -> Memory:
        """It is freed, in the stream's order, once nothing refers to it."""

    def upload(self, target: Memory, data: bytes, stream: int = 0) -> None: ...

    def download(self, source: Memory, stream: int = 0) -> bytes:
        """Waits for the stream."""


def expanded(source: str) -> str:
    """With its includes in place, so that the text alone decides what is compiled."""
    seen: set[str | None] = {None}

    def content(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return _INCLUDE.sub(content, (_KERNELS / match[1]).read_text())

    return _INCLUDE.sub(content, f'#include "prelude.cuh"\n{source}')


def packed(arguments: Sequence[Argument]) -> tuple[Any, list[Any]]:
    """An array of pointers to the arguments, as `cuLaunchKernel` takes it, and their buffers."""
    values = [np.uint64(each.address) if isinstance(each, Memory) else each for each in arguments]
    buffers = [ctypes.create_string_buffer(each.tobytes(), each.nbytes) for each in values]
    return (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers)), buffers


def kept_path(inputs: Sequence[str], suffix: str) -> Path:
    """Where what is built from those inputs is kept for the next process."""
    return _folder() / (hashlib.sha256(repr(inputs).encode()).hexdigest()[:32] + suffix)


def built(path: Path, build: Callable[[Path], object]) -> Path:
    """Has `build` write the file, unless it is there already."""
    if not path.is_file():
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            build(staged := Path(staging, path.name))
            with open(staged, "rb") as file:
                os.fsync(file.fileno())
            staged.replace(path)
    return path


def _folder() -> Path:
    folder = Path(cache_path()).with_name("kernels")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError:
        return Path(_temporary().name)
    return folder if os.access(folder, os.W_OK) else Path(_temporary().name)


@cache
def _temporary() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="hptio-")
