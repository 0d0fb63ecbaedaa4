"""Batches on their way through a device, in a few lanes that are used in turn.

One thread plans and launches them all. Meanwhile the stored bytes of the newest lanes cross the
bus, and the kernels decode the oldest.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from hptio.gpu.batch import ROOM_BYTES, TABLE_BYTES, Batch, fitting
from hptio.gpu.ring import LINKS, Ring
from hptio.gpu.runtime import Memory
from hptio.gpu.steps import Step, Steps
from hptio.runtime.lazy import require

LANES = 4
#: The raw bytes of a batch. Python takes less time to plan so many than the bus does to move them.
BATCH_BYTES = 64 << 20
# With this, a batch of raw bytes still fits with its table, and so does the largest chunk.
_SPARE_BYTES = 3 << 20
_LANES_ON_THE_BUS = 2


class NoRoomError(RuntimeError):
    """A decoder could not get its buffers. It has done nothing."""


def memory_of(tensor: Any) -> Memory:
    """Of a contiguous torch tensor."""
    return Memory(tensor.data_ptr(), tensor.nbytes, tensor)


class Read(NamedTuple):
    """A range of a source, and where it goes in a contiguous tensor on the device."""

    source: Any
    start: int
    size: int
    target: Any
    at: int


class Arrival(Protocol):
    def finish(self) -> None:
        """Returns once all copies are queued on the ring's stream."""

    def cancel(self) -> None: ...


class _Lane:
    def __init__(self, staging: Any, table: Any) -> None:
        self.staging, self.memory = staging, memory_of(staging)
        self.table, self.table_view = memory_of(table), table.numpy().data
        self.batch: Batch | None = None
        #: Until the kernels are launched. From then on, `busy` is the event that follows them.
        self.arrival: Arrival | None = None
        self.busy: Any = None


class Decoder:
    """For the thread whose stream the work is to follow. `send` starts reads through the ring."""

    def __init__(
        self,
        ring: Ring,
        send: Callable[[list[Read]], Arrival],
        nbytes: int,
        casts: bool = False,
        only_check: bool = False,
    ) -> None:
        self._ring, self._send, self._only_check = ring, send, only_check
        self._link = LINKS[ring.device.type](ring.device)
        self._runtime = self._link.runtime()
        torch, capacity = require("torch", "torch"), min(nbytes, BATCH_BYTES) + _SPARE_BYTES

        def buffer(size: int) -> Any:
            try:
                return torch.empty(size, dtype=torch.uint8, device=ring.device)
            except torch.OutOfMemoryError as error:
                raise NoRoomError(f"{ring.device} has no room to decode in: {error}") from None

        self._lanes = deque(
            _Lane(buffer(capacity), self._link.pinned(TABLE_BYTES))
            for _ in range(min(LANES, nbytes // BATCH_BYTES + 1))
        )
        self._room = memory_of(buffer(ROOM_BYTES))
        self._scratch = memory_of(buffer(capacity if casts else 0))
        # The caller's kernels may still be using the targets, or what these buffers were before.
        ring.link.follow_caller()

    def run(self, plan: Callable[[Steps, Memory], None]) -> None:
        """`plan` adds the steps, and is given scratch memory that lasts as long as they do."""
        plan(steps := Steps(self._ring.device), self._scratch)
        rounds = [steps]
        while rounds[-1]:
            rounds.append(rounds[-1].earlier)
        for each in reversed(rounds):
            for some in fitting(each, self._lanes[0].memory.size):
                self._submit(some)

    def finish(self) -> None:
        """Waits for all work, and reports what went wrong."""
        for lane in self._lanes:
            self._launch(lane)
        for lane in self._lanes:
            self._finish(lane)

    def close(self) -> None:
        """Also after a failure, once no thread runs: no work may outlive what it writes."""
        for lane in self._lanes:
            if lane.arrival:
                lane.arrival.cancel()
        self._ring.drain()
        self._link.follow(self._ring.link)
        self._link.mark().synchronize()

    def _submit(self, steps: Sequence[Step]) -> None:
        self._finish(lane := self._lanes[0])
        self._lanes.rotate(-1)
        lane.batch = batch = Batch(steps, lane.memory)
        lane.arrival = self._send(
            [Read(source, start, size, lane.staging, at) for source, start, size, at in batch.reads]
        )
        for each in list(self._lanes)[:-_LANES_ON_THE_BUS]:
            self._launch(each)

    def _launch(self, lane: _Lane) -> None:
        if not (lane.batch and lane.arrival):
            return
        size, link = len(lane.batch.table), self._link
        lane.table_view[:size] = lane.batch.table
        here, there = lane.table.part(0, size), lane.memory.part(0, size)
        self._runtime.copy(there, here, self._ring.link.stream)
        lane.arrival.finish()
        lane.arrival = None
        link.follow(self._ring.link)
        lane.batch.launch(self._runtime, link.stream, self._room, self._only_check)
        self._runtime.copy(here, there, link.stream)
        lane.busy = link.mark()

    def _finish(self, lane: _Lane) -> None:
        self._launch(lane)
        batch, lane.batch = lane.batch, None
        if batch:
            lane.busy.synchronize()
            batch.report(lane.table_view)
