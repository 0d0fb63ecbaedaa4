"""A `Runtime` that runs a kernel's own source on the CPU, for tests. It needs g++.

Each thread of a block is a fiber, which runs until it waits at a barrier or for its warp. A warp
goes as far as it can before the next one starts, and every other block takes its threads in
reverse, so that a missing barrier gives wrong results. Shared memory starts out as garbage.

These raise `KernelError`: an access outside the launch's `DeviceMemory`, a misaligned one, an index
outside an array, a division by zero, a shift beyond the width of its type, and threads that wait
at different barriers or warp operations.

    x = np.arange(100, dtype=np.float32)
    Emulator().launch(source, "twice", (1, 128), [memory_of(x), np.uint32(x.size)])
"""

import ctypes
import platform
import subprocess
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from hptio.gpu.cuda import (
    Argument,
    DeviceMemory,
    KernelError,
    build_once,
    inline_includes,
    kernel_cache_path,
    pack_arguments,
)
from hptio.tensor.dtype import Array

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-exceptions"]
# The compiler calls a function before each access. `scheduler.cpp` has those functions.
_KERNEL_FLAGS = [
    *("-nostdinc++", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique", "-nostdlib"),
    *("-fno-plt", "-Wl,-Bsymbolic"),
    "-fsanitize=kernel-address,alignment,bounds,integer-divide-by-zero,shift-exponent",
    "-fsanitize-sections=block_shared",
    *("--param=asan-instrumentation-with-call-threshold=0", "--param=asan-globals=1"),
]
# There is one set of fibers, and of shared variables.
_RUNNING = threading.Lock()


def memory_of(array: Array) -> DeviceMemory:
    """From its lowest byte to its highest."""
    low, high = np.lib.array_utils.byte_bounds(array)
    return DeviceMemory(low, high - low, array)


class Emulator:
    """A device's memory is the host's, and a launch is over when it returns."""

    def launch(
        self,
        source: str,
        name: str,
        shape: tuple[int, int],
        arguments: Sequence[Argument],
        stream: int = 0,
        reaches: Sequence[DeviceMemory] = (),
    ) -> None:
        if not (0 < shape[0] < 1 << 31 and 0 < shape[1] <= 1024):
            raise KernelError(f"{name} cannot run on {shape[0]} blocks of {shape[1]} threads")
        pointers, buffers = pack_arguments(arguments)
        allowed = [each for each in (*arguments, *reaches) if isinstance(each, DeviceMemory)]
        bounds = np.array([(each.address, each.address + each.size) for each in allowed], np.uint64)
        sizes = np.array([*map(len, buffers), 0], np.uint64)
        with _RUNNING:
            run = _library(source, name).emulate
            run.restype = ctypes.c_char_p
            fault = run(*shape, pointers, sizes.ctypes, bounds.ctypes, len(bounds))
        if fault:
            raise KernelError(f"{name}: {fault.decode()}")

    def allocate(self, size: int, stream: int = 0) -> DeviceMemory:
        """Aligned as on a GPU, and not zeroed."""
        array = np.full(size + 256, 0xA5, np.uint8)
        return DeviceMemory(array.ctypes.data + -array.ctypes.data % 256, size, array)

    def upload(self, target: DeviceMemory, data: bytes, stream: int = 0) -> None:
        if len(data) > target.size:
            raise ValueError("the data is larger than its target")
        ctypes.memmove(target.address, data, len(data))

    def download(self, source: DeviceMemory, stream: int = 0) -> bytes:
        return ctypes.string_at(source.address, source.size)


@cache
def _library(source: str, name: str) -> ctypes.CDLL:
    scheduler = _compiled((_HERE / "scheduler.cpp").read_text(), ["-O2", "-fcf-protection=none"])
    text = f"{(_HERE / 'cuda.h').read_text()}\n{inline_includes(source)}\nEMULATE({name})\n"
    return ctypes.CDLL(_compiled(text, [*_KERNEL_FLAGS, scheduler, "-lm", "-lc", "-lgcc"]))


def _compiled(text: str, flags: list[str]) -> str:
    command = ["g++", *_FLAGS, f"-I{_HERE}", "-xc++", "-", "-xnone", *flags]

    def build(path: Path) -> None:
        done = subprocess.run([*command, "-o", path], input=text, text=True, capture_output=True)
        if done.returncode:
            raise KernelError(f"g++ could not compile a kernel:\n{done.stderr}")

    header = (_HERE / "scheduler.h").read_text()
    return str(
        build_once(
            kernel_cache_path([text, header, platform.machine(), *_FLAGS, *flags], ".so"), build
        )
    )
