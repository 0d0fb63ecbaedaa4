"""The `Runtime` of an NVIDIA GPU: NVRTC compiles, and the driver launches."""

import ctypes
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from hptio.gpu.runtime import Argument, KernelError, Memory, built, expanded, kept_path, packed
from hptio.runtime.lazy import require

# Without fused multiply-add, as in the host's core, so that both round alike.
_OPTIONS = ["--std=c++20", "--fmad=false", "--device-as-default-execution-space"]


def _cubin_path(source: str, arch: str) -> Path:
    return kept_path([expanded(source), arch, *_OPTIONS, repr(_nvrtc("nvrtcVersion"))], ".cubin")


def cubin(source: str, arch: str) -> bytes:
    """Machine code for an architecture such as `sm_90`. This needs no GPU."""

    def build(path: Path) -> None:
        path.write_bytes(_compiled(expanded(source), [*_OPTIONS, f"--gpu-architecture={arch}"]))

    try:
        return built(_cubin_path(source, arch), build).read_bytes()
    except (OSError, RuntimeError) as error:  # The bindings raise the latter for a missing library.
        raise KernelError(f"NVRTC could not compile a kernel for {arch}: {error}") from error


def _compiled(text: str, options: list[str]) -> bytearray:
    program = _nvrtc("nvrtcCreateProgram", text.encode(), b"kernel.cu", 0, [], [])
    try:
        _nvrtc("nvrtcCompileProgram", program, len(options), [each.encode() for each in options])
        _nvrtc("nvrtcGetCUBIN", program, code := bytearray(_nvrtc("nvrtcGetCUBINSize", program)))
        return code
    except KernelError as error:
        log = bytearray(_nvrtc("nvrtcGetProgramLogSize", program))
        _nvrtc("nvrtcGetProgramLog", program, log)
        raise KernelError(f"{error}\n{log[:-1].decode(errors='replace')}") from None
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


def _call(library: str, name: str, *arguments: Any) -> Any:
    status, *results = getattr(require(library, "cuda"), name)(*arguments)
    if status:
        raise KernelError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


_driver = partial(_call, "cuda.bindings.driver")
_nvrtc = partial(_call, "cuda.bindings.nvrtc")


class Gpu:
    """Works in the device's primary context, as torch and JAX do."""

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
        reaches: Sequence[Memory] = (),
    ) -> None:
        pointers, _kept_alive = packed(arguments)
        dimensions = (shape[0], 1, 1, shape[1], 1, 1)
        with self._current():
            if (kernel := self._kernels.get((source, name))) is None:
                module = _driver("cuModuleLoadData", cubin(source, self.arch))
                kernel = _driver("cuModuleGetFunction", module, name.encode())
                self._kernels[source, name] = kernel
            _driver("cuLaunchKernel", kernel, *dimensions, 0, stream, ctypes.addressof(pointers), 0)

    def allocate(self, size: int, stream: int = 0) -> Memory:
        with self._current():
            address = int(_driver("cuMemAllocAsync", max(size, 1), stream))
        memory = Memory(address, size)
        weakref.finalize(memory, self._free, address, stream).atexit = False
        return memory

    def upload(self, target: Memory, data: bytes, stream: int = 0) -> None:
        if len(data) > target.size:
            raise ValueError("the data is larger than its target")
        with self._current():
            # From pageable memory, this returns once the driver has its own copy.
            _driver("cuMemcpyHtoDAsync", target.address, data, len(data), stream)

    def download(self, source: Memory, stream: int = 0) -> bytes:
        data = bytearray(source.size)
        with self._current():
            _driver("cuMemcpyDtoHAsync", data, source.address, source.size, stream)
            _driver("cuStreamSynchronize", stream)
        return bytes(data)

    def copy(self, target: Memory, source: Memory, stream: int) -> None:
        """Queue a copy between the device's memory and pinned memory, in either direction."""
        with self._current():
            _driver("cuMemcpyAsync", target.address, source.address, target.size, stream)

    def _free(self, address: int, stream: int) -> None:
        with self._current():
            _driver("cuMemFreeAsync", address, stream)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Leaves the thread on whichever device it was."""
        _driver("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _driver("cuCtxPopCurrent")


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
