"""Copying bytes to and from a GPU, through a ring of pinned staging buffers."""

import ctypes
import math
import queue
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from hptio.gpu.cuda import Gpu, gpu
from hptio.runtime import _core
from hptio.runtime.lazy import require
from hptio.tensor.strided import boxes, copy_into

SLOTS, SLOT_BYTES = 16, 4 << 20
# In the order of `Driver` in upload.h.
_DRIVER_FUNCTIONS = (
    *("cuStreamGetCtx", "cuCtxSetCurrent", "cuEventCreate", "cuEventRecord"),
    *("cuEventSynchronize", "cuEventDestroy_v2", "cuMemcpyHtoDAsync_v2"),
)


def function_addresses(functions: Iterable[Any]) -> bytes:
    """The addresses of some ctypes functions, packed as the core takes them."""
    return b"".join(bytes(ctypes.cast(each, ctypes.c_void_p)) for each in functions)


@cache
def _driver() -> bytes:
    library = ctypes.CDLL("libcuda.so.1")
    return function_addresses(library[name] for name in _DRIVER_FUNCTIONS)


class CudaStream:
    """A CUDA stream of our own, with all else that is specific to CUDA."""

    def __init__(self, device: Any) -> None:
        self._torch = require("torch", "torch")
        self._stream = self._torch.cuda.Stream(device)

    @property
    def handle(self) -> int:
        """The address of the `CUstream`."""
        return int(self._stream.cuda_stream)

    def runtime(self) -> Gpu:
        """The GPU, for launching kernels."""
        return gpu(self._stream.device.index)

    def driver(self) -> bytes | None:
        """The functions by which the core copies. None under ROCm, which torch also calls cuda."""
        return _driver() if self._torch.version.cuda else None

    def pinned(self, size: int) -> Any:
        """A new tensor of bytes in pinned host memory."""
        return self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True)

    def wait_for_caller(self) -> None:
        """Order later work after all that the calling thread has queued."""
        self._stream.wait_stream(self._torch.cuda.current_stream(self._stream.device))

    def wait_for(self, other: "CudaStream") -> None:
        """Order later work after all that another stream has queued."""
        self._stream.wait_stream(other._stream)

    def record_event(self) -> Any:
        """An event that comes after all that is queued so far."""
        return self._stream.record_event()

    def copy(self, target: Any, source: Any) -> Any:
        """Queue a copy. Returns an event to `synchronize` with."""
        cuda = self._torch.cuda
        # A new thread is on GPU 0. `stream` alone would select that again as it ends, and since
        # CUDA 12 that creates a context there, for every rank of a job.
        with cuda.device(self._stream.device), cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
            return self.record_event()


#: By torch's type of device. Tensors on other devices pass through the host whole.
STREAM_CLASSES = {"cuda": CudaStream}


def has_staging_ring(device: Any) -> bool:
    """Whether tensors can be copied to this device range by range."""
    return require("torch", "torch").device(device).type in STREAM_CLASSES


def resolve_device(device: Any) -> Any:
    """The torch device with its index. For "cuda", that is this thread's current GPU."""
    torch = require("torch", "torch")
    device = torch.device(device)
    is_current = device.type == "cuda" and device.index is None and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device


@dataclass
class _Slot:
    """One pinned buffer of a ring, allocated at first use."""

    buffer: Any = None
    #: The event of the last copy that was queued from or to the buffer.
    last_copy: Any = None

    def wait(self) -> None:
        if self.last_copy is not None:
            self.last_copy.synchronize()
            self.last_copy = None


class StagingRing:
    """A few pinned buffers, used in rotation for the copies to and from one device.

    It is thread-safe. Ranges are in bytes and C order, and hold whole elements.
    """

    def __init__(self, device: Any) -> None:
        self.device, self.stream = device, STREAM_CLASSES[device.type](device)
        self._uploader: _core.Uploader | None = None
        self._slots = [_Slot() for _ in range(SLOTS)]
        self._free: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        for slot in self._slots:
            self._free.put(slot)

    def prepare(self, tensor: Any) -> Any:
        """The tensor as `download` and `upload` take it. Call this on its owner's thread."""
        self.stream.wait_for_caller()
        torch = require("torch", "torch")
        # Integers are copied bit for bit, and with any strides.
        integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        return tensor.detach().view(integers.get(tensor.itemsize, tensor.dtype))

    def download(self, tensor: Any, start: int, out: memoryview) -> None:
        """Copy a range of the tensor into `out`, and wait for that."""
        for done in range(0, len(out), SLOT_BYTES):
            part = out[done : done + SLOT_BYTES]
            with self._slot() as slot:
                host = slot.buffer[: len(part)]
                for on_device, on_host in _match_parts(tensor, start + done, host):
                    slot.last_copy = self.stream.copy(on_host, on_device)
                slot.wait()
                copy_into(np.frombuffer(part, np.uint8), host.numpy())

    def upload(
        self, tensor: Any, start: int, size: int, read: Callable[[int, memoryview], None]
    ) -> None:
        """Fill a range of the tensor. Call `drain` after the last upload.

        `read(start, buffer)` fills one buffer while earlier ones are in flight.
        """
        for at in range(start, start + size, SLOT_BYTES):
            with self._slot() as slot:
                host = slot.buffer[: min(SLOT_BYTES, start + size - at)]
                read(at, host.numpy().data)
                for on_device, on_host in _match_parts(tensor, at, host):
                    slot.last_copy = self.stream.copy(on_device, on_host)

    def uploader(self, threads: int, slot_bytes: int) -> _core.Uploader | None:
        """The core's threads that copy on this ring's stream, until `drain`.

        Only one thread may call this. It gives None if the core cannot call the driver.
        """
        if self._uploader is None and (driver := self.stream.driver()):
            slots = self.stream.pinned(2 * threads * slot_bytes).numpy()
            self._uploader = _core.Uploader(driver, self.stream.handle, slots, slot_bytes)
        return self._uploader

    def drain(self) -> None:
        """Wait until every copy is done."""
        if self._uploader:
            self._uploader.close()
            self._uploader = None
            # This raises if one of the uploader's last copies has failed.
            self.stream.record_event().synchronize()
        for slot in self._slots:
            slot.wait()

    @contextmanager
    def _slot(self) -> Iterator[_Slot]:
        """Borrow a buffer, once its last copy is done."""
        slot = self._free.get()
        try:
            # Threads do not share torch's modes, so each may write to what any other has made.
            with require("torch", "torch").inference_mode():
                if slot.buffer is None:
                    slot.buffer = self.stream.pinned(SLOT_BYTES)
                slot.wait()
                yield slot
        finally:
            self._free.put(slot)


def _match_parts(tensor: Any, start: int, host: Any) -> Iterator[tuple[Any, Any]]:
    """Pair rectangular parts of the tensor, from byte `start` on, with those of `host`."""
    run, first = host.view(tensor.dtype), start // tensor.itemsize
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    for box in boxes(tuple(tensor.shape), first, first + len(run)):
        part = tensor[box]
        count = math.prod(part.shape)
        yield part, run[:count].view(part.shape)
        run = run[count:]


class StagingRings:
    """The staging rings of one call, each made when its device is first used."""

    def __init__(self) -> None:
        self._rings: dict[Any, StagingRing] = {}

    def __getitem__(self, device: Any) -> StagingRing:
        if device not in self._rings:
            self._rings[device] = StagingRing(device)
        return self._rings[device]

    def of(self, device: Any) -> StagingRing | None:
        """The device's ring, or None if its type has none."""
        return self[device] if device.type in STREAM_CLASSES else None

    def drain(self) -> None:
        for ring in self._rings.values():
            ring.drain()
