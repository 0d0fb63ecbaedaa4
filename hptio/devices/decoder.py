"""Steps on their way through a device, in a few lanes that each have a stream and buffers.

While one lane is filled from the file, others copy or decode.
"""

import queue
from collections.abc import Callable, Sequence
from typing import Any

from hptio.devices.batch import ROOM_BYTES, Batch, Read, fitting
from hptio.devices.ring import LINKS
from hptio.devices.runtime import Memory
from hptio.devices.steps import Step, Steps
from hptio.runtime.extras import require

LANES, STAGING_BYTES = 12, 16 << 20
#: The raw bytes that a lane takes on at once. Stored as they are, they still fit with their table.
BATCH_BYTES = 15 << 20


def memory_of(tensor: Any) -> Memory:
    """Of a contiguous torch tensor."""
    return Memory(tensor.data_ptr(), tensor.nbytes, tensor)


class _Lane:
    def __init__(self, device: Any, scratch_bytes: int) -> None:
        self._link = LINKS[device.type](device)
        self._runtime = self._link.runtime()
        torch = require("torch", "torch")
        self._host = self._link.pinned(STAGING_BYTES)
        self._staging, room, scratch = (
            torch.empty(size, dtype=torch.uint8, device=device)
            for size in (STAGING_BYTES, ROOM_BYTES, scratch_bytes)
        )
        self._room, self.scratch = memory_of(room), memory_of(scratch)
        # The caller's kernels may still be using the targets, or what these buffers were before.
        self._link.follow_caller()
        self._busy: Any = None
        self._batch: Batch | None = None

    def submit(self, steps: Sequence[Step], read: Read, only_check: bool) -> None:
        self.finish()
        host, staging, link = self._host, self._staging, self._link
        batch = Batch(steps, host.numpy().data, memory_of(staging), read)
        try:
            link.copy(staging[: batch.size], host[: batch.size])
            batch.launch(self._runtime, link.stream, self._room, only_check)
            self._batch = batch
        finally:
            self._busy = link.copy(host[: batch.table_bytes], staging[: batch.table_bytes])

    def wait(self) -> None:
        if self._busy is not None:
            self._busy.synchronize()
            self._busy = None

    def finish(self) -> None:
        self.wait()
        batch, self._batch = self._batch, None
        if batch:
            batch.report()


class Decoder:
    """Make it on the thread whose stream the work is to follow. `run` is safe across threads."""

    def __init__(self, device: Any, batches: int, scratch_bytes: int = 0) -> None:
        self._device = device
        self._lanes = [_Lane(device, scratch_bytes) for _ in range(min(LANES, batches))]
        self._free: queue.SimpleQueue[_Lane] = queue.SimpleQueue()
        for lane in self._lanes:
            self._free.put(lane)

    def finish(self) -> None:
        """Waits for all work, and reports what went wrong."""
        for lane in self._lanes:
            lane.finish()

    def close(self) -> None:
        """Also after a failure, once no thread runs: no kernel may outlive what it writes."""
        for lane in self._lanes:
            lane.wait()

    def run(
        self, plan: Callable[[Steps, Memory], None], read: Read, only_check: bool = False
    ) -> None:
        """`plan` adds the steps, and is given scratch memory that lasts as long as they do."""
        lane = self._free.get()
        try:
            plan(steps := Steps(self._device), lane.scratch)
            rounds = [steps]
            while rounds[-1]:
                rounds.append(rounds[-1].earlier)
            # Threads do not share torch's modes, so each may write to what any other has made.
            with require("torch", "torch").inference_mode():
                for each in reversed(rounds):
                    for some in fitting(each, STAGING_BYTES):
                        lane.submit(some, read, only_check)
        finally:
            self._free.put(lane)
