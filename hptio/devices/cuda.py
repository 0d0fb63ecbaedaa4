"""The `Runtime` of an NVIDIA GPU: NVRTC compiles, and the driver launches."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from hptio.devices.runtime import Argument, KernelError, Memory, built, expanded, packed
from hptio.runtime.extras import require

# Without fused multiply-add, as in the host's core, so that both round alike.
_OPTIONS = {"std": "c++20", "fma": False, "device_as_default_execution_space": True}


def cubin(source: str, arch: str) -> bytes:
    """Machine code for an architecture such as `sm_90`. This needs no GPU."""
    core, text = require("cuda.core", "cuda"), expanded(source)

    def compiled() -> bytes:
        program = core.Program(text, "c++", core.ProgramOptions(arch=arch, **_OPTIONS))
        return bytes(program.compile("cubin").code)

    try:
        version = require("cuda.bindings.nvrtc", "cuda").nvrtcVersion()[1:]
        inputs = [text, arch, repr(_OPTIONS), repr(version)]
        return built(inputs, ".cubin", lambda path: path.write_bytes(compiled())).read_bytes()
    except Exception as error:  # cuda-core's errors have no common base.
        raise KernelError(f"NVRTC could not compile a kernel for {arch}: {error}") from error


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(require("cuda.bindings.driver", "cuda"), name)(*arguments)
    if status:
        raise KernelError(f"{name} failed with {status.name}")
    return results[0] if results else None


class Gpu:
    """Works in the device's primary context, as torch and JAX do."""

    def __init__(self, index: int) -> None:
        attributes = require("cuda.bindings.driver", "cuda").CUdevice_attribute
        _call("cuInit", 0)
        device = _call("cuDeviceGet", index)
        major, minor = (
            _call("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.arch = f"sm_{major}{minor}"
        self._context = _call("cuDevicePrimaryCtxRetain", device)
        self._modules: dict[str, Any] = {}

    def launch(
        self,
        source: str,
        name: str,
        shape: tuple[int, int],
        arguments: Sequence[Argument],
        stream: int = 0,
        reaches: Sequence[Memory] = (),
    ) -> None:
        pointers, _buffers = packed(arguments)
        dimensions = (shape[0], 1, 1, shape[1], 1, 1)
        with self._current():
            if source not in self._modules:
                self._modules[source] = _call("cuModuleLoadData", cubin(source, self.arch))
            kernel = _call("cuModuleGetFunction", self._modules[source], name.encode())
            _call("cuLaunchKernel", kernel, *dimensions, 0, stream, ctypes.addressof(pointers), 0)

    def allocate(self, size: int, stream: int = 0) -> Memory:
        with self._current():
            address = int(_call("cuMemAllocAsync", max(size, 1), stream))
        memory = Memory(address, size)
        weakref.finalize(memory, self._free, address, stream).atexit = False
        return memory

    def upload(self, target: Memory, data: bytes, stream: int = 0) -> None:
        if len(data) > target.size:
            raise ValueError("the data is larger than its target")
        with self._current():
            # From pageable memory, this returns once the driver has its own copy.
            _call("cuMemcpyHtoDAsync", target.address, data, len(data), stream)

    def download(self, source: Memory, stream: int = 0) -> bytes:
        data = bytearray(source.size)
        with self._current():
            _call("cuMemcpyDtoHAsync", data, source.address, source.size, stream)
            _call("cuStreamSynchronize", stream)
        return bytes(data)

    def _free(self, address: int, stream: int) -> None:
        with self._current():
            _call("cuMemFreeAsync", address, stream)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Leaves the thread on whichever device it was."""
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
