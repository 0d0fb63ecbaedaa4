"""Compiling CUDA C++ at run time with NVRTC, and launching it through the driver.

    source = '''
    #include "narrow_floats.h"
    extern "C" __global__ void halve(hptio::BFloat16* x, uint64_t n) {
      const uint64_t i = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
      if (i < n) x[i] = hptio::BFloat16::from(x[i].widened() / 2);
    }'''
    x = DeviceMemory(tensor.data_ptr(), tensor.nbytes, tensor)
    gpu(0).launch(source, "halve", (blocks, 256), [x, np.uint64(n)], stream)

A source is C++20, and its functions need no `__device__`. It starts with `kernels/prelude.cuh`,
and `#include "name"` takes a file from that folder. There is no standard library, so
`#include <name>` is dropped; call `sqrtf` and the like by their C names. Products and sums are
never fused. Launches have one dimension, and shared memory is static.

Without a GPU, the tests run kernels in `tests/support/emulator`, whose `cuda.h` lists the CUDA
functions that it has.
"""

import ctypes
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from hptio.runtime.lazy import require
from hptio.tuning import cache_path

_KERNELS = Path(__file__).with_name("kernels")
_INCLUDE = re.compile(r'^[ \t]*(?:#include "(.+)"|#include <.+>|#pragma once)[ \t]*$', re.MULTILINE)
# Without fused multiply-add, as in the host's core, so that both round alike.
_OPTIONS = ["--std=c++20", "--fmad=false", "--device-as-default-execution-space"]


class KernelError(RuntimeError):
    """A kernel could not be compiled or run."""


# Not frozen, which would treble the time to make one. A load makes one for each chunk.
@dataclass(slots=True, weakref_slot=True)
class DeviceMemory:
    """A range of a device's addresses."""

    address: int
    size: int
    #: Whatever keeps them allocated.
    owner: Any = field(default=None, compare=False, repr=False)

    def part(self, start: int, size: int) -> "DeviceMemory":
        if not 0 <= start <= start + size <= self.size:
            raise ValueError(f"{size} bytes from {start} do not lie within {self.size}")
        return DeviceMemory(self.address + start, size, self)

    def parts(self, size: int) -> "Iterator[tuple[int, DeviceMemory]]":
        """Split it into parts of `size` bytes, or fewer at the end, each with its start."""
        for start in range(0, self.size, size):
            yield start, DeviceMemory(self.address + start, min(size, self.size - start), self)


#: A kernel's argument: memory for a pointer, or else a NumPy scalar with the parameter's bytes.
Argument = DeviceMemory | np.generic


def inline_includes(source: str) -> str:
    """The source with its includes in place, so that it alone decides the result."""
    seen: set[str | None] = {None}

    def content(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return _INCLUDE.sub(content, (_KERNELS / match[1]).read_text())

    return _INCLUDE.sub(content, f'#include "prelude.cuh"\n{source}')


def pack_arguments(arguments: Sequence[Argument]) -> tuple[Any, list[Any]]:
    """An array of pointers to the arguments for `cuLaunchKernel`, and their buffers."""
    values = [
        np.uint64(each.address) if isinstance(each, DeviceMemory) else each for each in arguments
    ]
    buffers = [ctypes.create_string_buffer(each.tobytes(), each.nbytes) for each in values]
    return (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers)), buffers


def kernel_cache_path(inputs: Sequence[str], suffix: str) -> Path:
    """The file in which what is built from these inputs is kept."""
    return _cache_folder() / (hashlib.sha256(repr(inputs).encode()).hexdigest()[:32] + suffix)


def build_once(path: Path, build: Callable[[Path], object]) -> Path:
    """Have `build` write the file, atomically, unless it is there already."""
    if not path.is_file():
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            staged = Path(staging, path.name)
            build(staged)
            with open(staged, "rb") as file:
                os.fsync(file.fileno())
            staged.replace(path)
    return path


def _cache_folder() -> Path:
    """The folder of compiled kernels: beside the tuning cache, or a temporary one."""
    folder = Path(cache_path()).with_name("kernels")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError:
        return Path(_temporary_folder().name)
    return folder if os.access(folder, os.W_OK) else Path(_temporary_folder().name)


@cache
def _temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="hptio-")


def _cubin_path(source: str, arch: str) -> Path:
    return kernel_cache_path(
        [inline_includes(source), arch, *_OPTIONS, repr(_nvrtc("nvrtcVersion"))], ".cubin"
    )


def cubin(source: str, arch: str) -> bytes:
    """The machine code for an architecture such as `sm_90`. This needs no GPU."""

    def build(path: Path) -> None:
        path.write_bytes(
            _compile(inline_includes(source), [*_OPTIONS, f"--gpu-architecture={arch}"])
        )

    try:
        return build_once(_cubin_path(source, arch), build).read_bytes()
    except (OSError, RuntimeError) as error:  # The bindings raise the latter for a missing library.
        raise KernelError(f"NVRTC could not compile a kernel for {arch}: {error}") from error


def _compile(text: str, options: list[str]) -> bytearray:
    program = _nvrtc("nvrtcCreateProgram", text.encode(), b"kernel.cu", 0, [], [])
    try:
        _nvrtc("nvrtcCompileProgram", program, len(options), [each.encode() for each in options])
        code = bytearray(_nvrtc("nvrtcGetCUBINSize", program))
        _nvrtc("nvrtcGetCUBIN", program, code)
        return code
    except KernelError as error:
        log = bytearray(_nvrtc("nvrtcGetProgramLogSize", program))
        _nvrtc("nvrtcGetProgramLog", program, log)
        raise KernelError(f"{error}\n{log[:-1].decode(errors='replace')}") from None
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


def _call(library: str, name: str, *arguments: Any) -> Any:
    """Call a function of NVIDIA's bindings, and raise `KernelError` if it fails."""
    status, *results = getattr(require(library, "cuda"), name)(*arguments)
    if status:
        raise KernelError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


_driver = partial(_call, "cuda.bindings.driver")
_nvrtc = partial(_call, "cuda.bindings.nvrtc")


class Gpu:
    """One NVIDIA GPU, used through its primary context, as torch and JAX use it.

    It is thread-safe. A `stream` is the address of a `CUstream`, or 0 for the default one.
    """

    def __init__(self, index: int) -> None:
        if sys.platform == "win32":
            raise KernelError("CUDA kernels do not work on Windows; use Linux or WSL for them")
        attributes = require("cuda.bindings.driver", "cuda").CUdevice_attribute
        _driver("cuInit", 0)
        device = _driver("cuDeviceGet", index)
        major, minor = (
            _driver("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.arch = f"sm_{major}{minor}"
        self._context = _driver("cuDevicePrimaryCtxRetain", device)
        self._kernels: dict[tuple[str, str], Any] = {}

    def is_compiled(self, source: str, name: str) -> bool:
        """Whether a launch would not have to wait for NVRTC."""
        try:
            return (source, name) in self._kernels or _cubin_path(source, self.arch).is_file()
        except RuntimeError:
            return False

    def launch(
        self,
        source: str,
        name: str,
        shape: tuple[int, int],
        arguments: Sequence[Argument],
        stream: int = 0,
        reaches: Sequence[DeviceMemory] = (),
    ) -> None:
        """Queue the kernel `name`. `shape` is the number of blocks, and of threads in each.

        `reaches` is the memory that it may touch through addresses that it is given as numbers.
        Only the emulator checks that.
        """
        pointers, _kept_alive = pack_arguments(arguments)
        dimensions = (shape[0], 1, 1, shape[1], 1, 1)
        with self._in_context():
            if (kernel := self._kernels.get((source, name))) is None:
                module = _driver("cuModuleLoadData", cubin(source, self.arch))
                kernel = _driver("cuModuleGetFunction", module, name.encode())
                self._kernels[source, name] = kernel
            _driver("cuLaunchKernel", kernel, *dimensions, 0, stream, ctypes.addressof(pointers), 0)

    def copy(self, target: DeviceMemory, source: DeviceMemory, stream: int) -> None:
        """Queue a copy between the device's memory and pinned memory, in either direction."""
        with self._in_context():
            _driver("cuMemcpyAsync", target.address, source.address, target.size, stream)

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """Make this GPU's context current, and then restore the thread's own."""
        _driver("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _driver("cuCtxPopCurrent")


@cache
def gpu(index: int) -> Gpu:
    """The GPU with this index."""
    return Gpu(index)
