"""Bytes to and from an accelerator, through a few pinned buffers that are used in turn."""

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
_DRIVER = (
    *("cuStreamGetCtx", "cuCtxSetCurrent", "cuEventCreate", "cuEventRecord"),
    *("cuEventSynchronize", "cuEventDestroy_v2", "cuMemcpyHtoDAsync_v2"),
)


def addresses(functions: Iterable[Any]) -> bytes:
    """Of functions that ctypes knows, as the core takes them."""
    return b"".join(bytes(ctypes.cast(each, ctypes.c_void_p)) for each in functions)


@cache
def _driver() -> bytes:
    library = ctypes.CDLL("libcuda.so.1")
    return addresses(library[name] for name in _DRIVER)


class CudaLink:
    """All that is specific to CUDA: pinned memory, and a stream of our own."""

    def __init__(self, device: Any) -> None:
        self._torch = require("torch", "torch")
        self._stream = self._torch.cuda.Stream(device)

    @property
    def stream(self) -> int:
        return int(self._stream.cuda_stream)

    def runtime(self) -> Gpu:
        return gpu(self._stream.device.index)

    def driver(self) -> bytes | None:
        """The functions by which the core copies. None under ROCm, which torch also calls cuda."""
        return _driver() if self._torch.version.cuda else None

    def pinned(self, size: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True)

    def follow_caller(self) -> None:
        """Later copies come after all that the calling thread has queued so far."""
        self._stream.wait_stream(self._torch.cuda.current_stream(self._stream.device))

    def follow(self, other: "CudaLink") -> None:
        """Later work comes after all that is queued on another link so far."""
        self._stream.wait_stream(other._stream)

    def mark(self) -> Any:
        """An event that follows all that is queued so far."""
        return self._stream.record_event()

    def copy(self, target: Any, source: Any) -> Any:
        """Queue a copy. Returns an event to `synchronize` with."""
        cuda = self._torch.cuda
        # A new thread is on GPU 0. `stream` alone would select that again as it ends, and since
        # CUDA 12 that creates a context there, for every rank of a job.
        with cuda.device(self._stream.device), cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
            return self.mark()


#: By type of device.
LINKS = {"cuda": CudaLink}


def is_linked(device: Any) -> bool:
    return require("torch", "torch").device(device).type in LINKS


def with_index(device: Any) -> Any:
    """The torch device that this thread means by it. Each thread has its own current GPU."""
    torch = require("torch", "torch")
    device = torch.device(device)
    is_current = device.type == "cuda" and device.index is None and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device


@dataclass
class _Slot:
    buffer: Any = None
    #: The event of the last copy that was queued from or to the buffer.
    busy: Any = None

    def wait(self) -> None:
        if self.busy is not None:
            self.busy.synchronize()
            self.busy = None


class Ring:
    """Safe across threads. Ranges are in bytes and C order, and hold whole elements."""

    def __init__(self, device: Any) -> None:
        self.device, self.link = device, LINKS[device.type](device)
        self._uploader: _core.Uploader | None = None
        self._slots = [_Slot() for _ in range(SLOTS)]
        self._free: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        for slot in self._slots:
            self._free.put(slot)

    def admit(self, tensor: Any) -> Any:
        """The tensor as `download` and `upload` take it. Call this on its owner's thread."""
        self.link.follow_caller()
        torch = require("torch", "torch")
        # Integers are copied bit for bit, and with any strides.
        integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        return tensor.detach().view(integers.get(tensor.itemsize, tensor.dtype))

    def download(self, tensor: Any, start: int, out: memoryview) -> None:
        """While one thread waits here, the others compress."""
        for done in range(0, len(out), SLOT_BYTES):
            part = out[done : done + SLOT_BYTES]
            with self._slot() as slot:
                host = slot.buffer[: len(part)]
                for there, here in _paired(tensor, start + done, host):
                    slot.busy = self.link.copy(here, there)
                slot.wait()
                copy_into(np.frombuffer(part, np.uint8), host.numpy())

    def upload(
        self, tensor: Any, start: int, size: int, read: Callable[[int, memoryview], None]
    ) -> None:
        """`read` fills one buffer while earlier ones are in flight. Call `drain` at the end."""
        for at in range(start, start + size, SLOT_BYTES):
            with self._slot() as slot:
                host = slot.buffer[: min(SLOT_BYTES, start + size - at)]
                read(at, host.numpy().data)
                for there, here in _paired(tensor, at, host):
                    slot.busy = self.link.copy(there, here)

    def uploader(self, threads: int, slot_bytes: int) -> _core.Uploader | None:
        """The core's threads, which copy on this ring's stream until `drain`. For one thread."""
        if self._uploader is None and (driver := self.link.driver()):
            slots = self.link.pinned(2 * threads * slot_bytes).numpy()
            self._uploader = _core.Uploader(driver, self.link.stream, slots, slot_bytes)
        return self._uploader

    def drain(self) -> None:
        if self._uploader:
            self._uploader.close()
            self._uploader = None
            self.link.mark().synchronize()  # Which raises if one of its last copies has failed.
        for slot in self._slots:
            slot.wait()

    @contextmanager
    def _slot(self) -> Iterator[_Slot]:
        slot = self._free.get()
        try:
            # Threads do not share torch's modes, so each may write to what any other has made.
            with require("torch", "torch").inference_mode():
                if slot.buffer is None:
                    slot.buffer = self.link.pinned(SLOT_BYTES)
                slot.wait()
                yield slot
        finally:
            self._free.put(slot)


def _paired(tensor: Any, start: int, host: Any) -> Iterator[tuple[Any, Any]]:
    """Parts of the tensor from byte `start` on, each with its place in a run of bytes."""
    run, first = host.view(tensor.dtype), start // tensor.itemsize
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    for box in boxes(tuple(tensor.shape), first, first + len(run)):
        part = tensor[box]
        count = math.prod(part.shape)
        yield part, run[:count].view(part.shape)
        run = run[count:]


class Rings:
    """The rings of one call: one for each device."""

    def __init__(self) -> None:
        self._rings: dict[Any, Ring] = {}

    def __getitem__(self, device: Any) -> Ring:
        if device not in self._rings:
            self._rings[device] = Ring(device)
        return self._rings[device]

    def of(self, device: Any) -> Ring | None:
        """None for a device that has no link."""
        return self[device] if device.type in LINKS else None

    def drain(self) -> None:
        for ring in self._rings.values():
            ring.drain()
