"""Bytes to and from an accelerator, through a few pinned buffers that are used in turn."""

import math
import queue
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from hptio.devices.cuda import gpu
from hptio.devices.runtime import Runtime
from hptio.runtime.extras import require
from hptio.tensor.strided import boxes, copy_into

SLOTS, SLOT_BYTES = 16, 4 << 20


class CudaLink:
    """All that is specific to CUDA: pinned memory, and a stream of our own."""

    def __init__(self, device: Any) -> None:
        self._torch = require("torch", "torch")
        self._stream = self._torch.cuda.Stream(device)

    @property
    def stream(self) -> int:
        return int(self._stream.cuda_stream)

    def runtime(self) -> Runtime:
        return gpu(self._stream.device.index)

    def pinned(self, size: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True)

    def follow_caller(self) -> None:
        """Later copies come after all that the calling thread has queued so far."""
        self._stream.wait_stream(self._torch.cuda.current_stream(self._stream.device))

    def copy(self, target: Any, source: Any) -> Any:
        """Queue a copy. Returns an event to `synchronize` with."""
        cuda = self._torch.cuda
        # A new thread is on GPU 0. `stream` alone would select that again as it ends, and since
        # CUDA 12 that creates a context there, for every rank of a job.
        with cuda.device(self._stream.device), cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
            return self._stream.record_event()


#: By type of device.
LINKS = {"cuda": CudaLink}


def is_linked(device: Any) -> bool:
    return require("torch", "torch").device(device).type in LINKS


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

    def __init__(self, link: CudaLink) -> None:
        self._link = link
        self._slots = [_Slot() for _ in range(SLOTS)]
        self._free: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        for slot in self._slots:
            self._free.put(slot)

    def admit(self, tensor: Any) -> Any:
        """The tensor as `download` and `upload` take it. Call this on its owner's thread."""
        self._link.follow_caller()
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
                    slot.busy = self._link.copy(here, there)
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
                    slot.busy = self._link.copy(there, here)

    def drain(self) -> None:
        for slot in self._slots:
            slot.wait()

    @contextmanager
    def _slot(self) -> Iterator[_Slot]:
        slot = self._free.get()
        try:
            # Threads do not share torch's modes, so each may write to what any other has made.
            with require("torch", "torch").inference_mode():
                if slot.buffer is None:
                    slot.buffer = self._link.pinned(SLOT_BYTES)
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

    def of(self, device: Any) -> Ring | None:
        """None for a device that has no link."""
        if device.type in LINKS and device not in self._rings:
            self._rings[device] = Ring(LINKS[device.type](device))
        return self._rings.get(device)

    def drain(self) -> None:
        for ring in self._rings.values():
            ring.drain()
