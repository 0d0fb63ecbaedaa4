"""Decoding chunks on a GPU.

A format plans a `DecodeStep` for each chunk. The steps are packed into batches, and a
`DeviceDecoder` runs those as a pipeline: one thread plans and launches, while the stored bytes of
the newest batches cross the bus and the kernels decode the oldest.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from enum import IntFlag
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, get_args

import numpy as np

from hptio.gpu.cuda import DeviceMemory, Gpu
from hptio.gpu.ring import STREAM_CLASSES, StagingRing
from hptio.runtime.lazy import require
from hptio.tensor import DType

#: What a step does, in the order of task.cuh. "keep" leaves a base in place, once it is checked.
Action = Literal["keep", "copy", "weights", "sparse", "cast"]
#: The dtypes that a device can cast, in the order of cast.cu.
FLOATS = [
    *(DType.float32, DType.bfloat16, DType.float16),
    *(DType.float8_e4m3fn, DType.float8_e4m3fnuz, DType.float8_e5m2, DType.float8_e5m2fnuz),
    DType.float8_e8m0fnu,
]
#: The source of each kernel, in the order in which they run.
KERNELS = {
    name: f'#include "{name}.cu"'
    for name in ("check", "copy", "blocks", "modelled", "sparse", "cast")
}

# As in task.cuh and modelled.cu.
_THREADS, _BLOCK, _SPAN_BYTES, _WORKSPACE_PER_BLOCK = 256, 1 << 15, 1 << 18, (1 << 15) + 64
_TASK, _FAULTS_OFFSET = struct.Struct("=2Q5I2?3B7x"), 32
_ACTION_CODES = {action: number for number, action in enumerate(get_args(Action))}
#: For each kernel, the action that needs it and the fewest bytes in a part of a task.
_KERNEL_WORK = {
    "copy": ("copy", _BLOCK),
    "blocks": ("weights", _BLOCK),
    "modelled": ("weights", _SPAN_BYTES),
    "sparse": ("sparse", 1 << 32),
    "cast": ("cast", _BLOCK),
}
# Stored bytes that lie closer than this are read together, with the padding between them.
_GAP = 64

#: The most that one step fills or casts.
STEP_BYTES = 1 << 20
#: The greatest size of a batch's table of tasks.
TABLE_BYTES = 1 << 20
#: The device memory that the kernels need to work in.
WORKSPACE_BYTES = 256 * _WORKSPACE_PER_BLOCK
#: The raw bytes of a batch. Python takes less time to plan so many than the bus does to move them.
BATCH_BYTES = 64 << 20
# With this margin, a batch of raw bytes still fits with its table, and so does the largest chunk.
_MARGIN_BYTES = 3 << 20
#: How many batches are under way at once, and how many of those are still being uploaded.
LANES, _LANES_UPLOADING = 4, 2


class DeviceMemoryError(RuntimeError):
    """A decoder could not allocate its buffers. It has changed nothing."""


class Fault(IntFlag):
    """What a kernel found wrong with a step, as in task.cuh."""

    checksum = 1
    wrong_base = 2
    malformed = 4
    overflow = 8


class HostRange(NamedTuple):
    """A range of a source's bytes, which the host is to read and upload."""

    source: Any
    start: int
    size: int


class DecodeStep(NamedTuple):
    """The work that fills `values` on the device from one chunk's `stored` bytes."""

    action: Action
    #: Aligned to 16.
    values: DeviceMemory
    stored: DeviceMemory | HostRange
    #: Called with what went wrong, if anything did.
    report: Callable[[Fault], None]
    crc: int | None = None
    #: The checksum of the base, if `values` hold one at first.
    base_crc: int | None = None
    #: For a copy, how many bytes to reverse at a time. For a cast, two indices into `FLOATS`.
    settings: tuple[int, int] = (1, 0)


class DecodeSteps(list[DecodeStep]):
    """Steps that can run together. Casts run after the others."""

    def __init__(self, device: Any) -> None:
        self.device = device

    @cached_property
    def earlier(self) -> "DecodeSteps":
        """The steps that run before these, and put their bases in place."""
        return DecodeSteps(self.device)

    def copy_on_device(self, values: DeviceMemory, source: DeviceMemory) -> None:
        """Add steps that fill `values` from other memory of the device."""
        if source.address != values.address:
            for at, part in values.parts(STEP_BYTES):
                self.append(DecodeStep("copy", part, source.part(at, part.size), _cannot_fail))

    def upload(self, values: DeviceMemory, source: Any, start: int) -> None:
        """Add steps that fill `values` with bytes that the host decodes."""
        for at, part in values.parts(STEP_BYTES):
            stored = HostRange(source, start + at, part.size)
            self.append(DecodeStep("copy", part, stored, _cannot_fail))

    def cast(
        self,
        values: DeviceMemory,
        dtype: DType,
        source: DeviceMemory,
        source_dtype: DType,
        on_overflow: Callable[[], None],
    ) -> None:
        """Add steps that fill `values` with a cast of `source`."""
        settings = FLOATS.index(source_dtype), FLOATS.index(dtype)
        bits, source_bits = dtype.bits, source_dtype.bits
        for at, part in source.parts(STEP_BYTES):
            out = values.part(at * bits // source_bits, part.size * bits // source_bits)
            self.append(DecodeStep("cast", out, part, lambda _: on_overflow(), settings=settings))


def _cannot_fail(fault: Fault) -> None:
    raise AssertionError(f"a plain copy reported {fault!r}")


def memory_of(tensor: Any) -> DeviceMemory:
    """The memory of a contiguous torch tensor."""
    return DeviceMemory(tensor.data_ptr(), tensor.nbytes, tensor)


def staged_bytes(step: DecodeStep) -> int:
    """The most that a step takes of a batch's staging memory."""
    return _TASK.size + (step.stored.size + _GAP if type(step.stored) is HostRange else 0)


def _split_steps(steps: Sequence[DecodeStep], capacity: int) -> Iterator[Sequence[DecodeStep]]:
    """Split steps into runs that each fit in so many bytes of staging memory."""
    first, used, max_steps = 0, 0, TABLE_BYTES // _TASK.size
    for number, size in enumerate(map(staged_bytes, steps)):
        used += size
        if used > capacity or number - first == max_steps:
            yield steps[first:number]
            first, used = number, size
    if steps:
        yield steps[first:]


class Batch:
    """Steps as the kernels take them: a table of tasks, and after it the stored bytes.

    Before the launch, `staging` must start with `table`, and hold the ranges that `reads` lists.
    """

    def __init__(self, steps: Sequence[DecodeStep], staging: DeviceMemory) -> None:
        self._steps, self._staging = steps, staging
        #: Each is a source, where to start in it, a size, and an offset in `staging`.
        self.reads: list[list[Any]] = []
        rows, used = [], len(steps) * _TASK.size
        last_source, last_end = None, 0
        for action, values, stored, _, crc, base_crc, settings in steps:
            if isinstance(stored, DeviceMemory):
                address = stored.address
            elif not stored.size:
                address = staging.address
            else:
                source, start, size = stored
                if source is last_source and 0 <= start - last_end < _GAP:
                    at = used + start - last_end
                else:
                    at = used + (start - used) % _GAP  # Aligned as it is in its source.
                    self.reads.append([source, start, 0, at])
                address, used = staging.address + at, at + size
                last_source, last_end = source, start + size
                self.reads[-1][2] = used - self.reads[-1][3]
            places = address, values.address, stored.size, values.size
            checks = crc or 0, base_crc or 0, 0, crc is not None, base_crc is not None
            rows.append(_TASK.pack(*places, *checks, _ACTION_CODES[action], *settings))
        self.table = b"".join(rows)

    def launch(self, gpu: Gpu, stream: int, workspace: DeviceMemory, only_check: bool) -> None:
        """Queue the kernels that the steps need. Each skips the tasks that are another's."""
        steps = self._steps
        parts_by_kernel = {}
        if any(step.crc is not None or step.base_crc is not None for step in steps):
            parts_by_kernel["check"] = 1
        actions = set() if only_check else {step.action for step in steps}
        largest = max(step.values.size for step in steps)
        for name, (action, part_bytes) in _KERNEL_WORK.items():
            if action in actions:
                parts_by_kernel[name] = -(-largest // part_bytes)
        reaches = [step.values for step in steps]
        reaches += [step.stored for step in steps if isinstance(step.stored, DeviceMemory)]
        for name, parts in parts_by_kernel.items():
            blocks = len(steps) * parts
            if name == "modelled":
                blocks = min(blocks, workspace.size // _WORKSPACE_PER_BLOCK)
            arguments = self._staging, np.uint32(len(steps)), np.uint32(parts), workspace
            gpu.launch(KERNELS[name], name, (blocks, _THREADS), arguments, stream, reaches)

    def report(self, table: memoryview) -> None:
        """Report the faults that the kernels left in the table.

        Overflows come last, since damage may have caused them.
        """
        faults = np.ndarray(len(self._steps), np.uint32, table, _FAULTS_OFFSET, (_TASK.size,))
        found = [(Fault(int(faults[number])), int(number)) for number in faults.nonzero()[0]]
        for fault, number in sorted(found, key=lambda each: each[0] == Fault.overflow):
            self._steps[number].report(fault)


class UploadRequest(NamedTuple):
    """A range of a source, and the offset `at` which it goes in a contiguous tensor on a device."""

    source: Any
    start: int
    size: int
    target: Any
    at: int


class PendingUpload(Protocol):
    """Upload requests that have been started."""

    def finish(self) -> None:
        """Wait until all copies are queued on the ring's stream."""

    def cancel(self) -> None: ...


class _Lane:
    """The buffers for one batch: staging memory on the device, and a pinned copy of the table."""

    def __init__(self, staging: Any, table: Any) -> None:
        self.staging, self.memory = staging, memory_of(staging)
        self.table, self.table_view = memory_of(table), table.numpy().data
        self.batch: Batch | None = None
        #: Set until the kernels are launched. From then on, `done` is the event that follows them.
        self.upload: PendingUpload | None = None
        self.done: Any = None


class DeviceDecoder:
    """Runs steps on a device, after the work that the creating thread has queued there.

    `start_upload` sends ranges through the ring. `nbytes` is the size of the whole job. With
    `only_check`, checksums are tested and nothing is decoded.
    """

    def __init__(
        self,
        ring: StagingRing,
        start_upload: Callable[[list[UploadRequest]], PendingUpload],
        nbytes: int,
        casts: bool = False,
        only_check: bool = False,
    ) -> None:
        self._ring, self._start_upload, self._only_check = ring, start_upload, only_check
        # The kernels have their own stream, so that they overlap with the ring's copies.
        self._stream = STREAM_CLASSES[ring.device.type](ring.device)
        self._gpu = self._stream.runtime()
        capacity = min(nbytes, BATCH_BYTES) + _MARGIN_BYTES
        self._lanes = deque(
            _Lane(self._allocate(capacity), self._stream.pinned(TABLE_BYTES))
            for _ in range(min(LANES, nbytes // BATCH_BYTES + 1))
        )
        self._workspace = memory_of(self._allocate(WORKSPACE_BYTES))
        self._scratch = memory_of(self._allocate(capacity if casts else 0))
        # The caller's kernels may still be using the targets, or what these buffers were before.
        ring.stream.wait_for_caller()

    def run(self, plan: Callable[[DecodeSteps, DeviceMemory], None]) -> None:
        """Queue the steps that `plan` adds. It is given scratch memory for as long as they run."""
        rounds = [DecodeSteps(self._ring.device)]
        plan(rounds[0], self._scratch)
        while rounds[-1]:
            rounds.append(rounds[-1].earlier)
        for steps in reversed(rounds):
            for some in _split_steps(steps, self._lanes[0].memory.size):
                self._submit(some)

    def finish(self) -> None:
        """Wait for all steps, and report their faults."""
        for lane in self._lanes:
            self._launch(lane)
        for lane in self._lanes:
            self._finish(lane)

    def close(self) -> None:
        """Wait until the device is idle, since no kernel may outlive the memory that it writes.

        Call this after a failure too, once no thread is running.
        """
        for lane in self._lanes:
            if lane.upload:
                lane.upload.cancel()
        self._ring.drain()
        self._stream.wait_for(self._ring.stream)
        self._stream.record_event().synchronize()

    def _allocate(self, size: int) -> Any:
        torch, device = require("torch", "torch"), self._ring.device
        try:
            return torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError as error:
            raise DeviceMemoryError(f"{device} has too little memory to decode: {error}") from None

    def _submit(self, steps: Sequence[DecodeStep]) -> None:
        """Start uploading a batch in the oldest lane, and launch those that are far enough on."""
        lane = self._lanes[0]
        self._finish(lane)
        self._lanes.rotate(-1)
        lane.batch = Batch(steps, lane.memory)
        requests = [
            UploadRequest(source, start, size, lane.staging, at)
            for source, start, size, at in lane.batch.reads
        ]
        lane.upload = self._start_upload(requests)
        for older in list(self._lanes)[:-_LANES_UPLOADING]:
            self._launch(older)

    def _launch(self, lane: _Lane) -> None:
        if not (lane.batch and lane.upload):
            return
        size, stream = len(lane.batch.table), self._stream
        lane.table_view[:size] = lane.batch.table
        host_table, device_table = lane.table.part(0, size), lane.memory.part(0, size)
        self._gpu.copy(device_table, host_table, self._ring.stream.handle)
        lane.upload.finish()
        lane.upload = None
        stream.wait_for(self._ring.stream)
        lane.batch.launch(self._gpu, stream.handle, self._workspace, self._only_check)
        self._gpu.copy(host_table, device_table, stream.handle)
        lane.done = stream.record_event()

    def _finish(self, lane: _Lane) -> None:
        self._launch(lane)
        batch, lane.batch = lane.batch, None
        if batch:
            lane.done.synchronize()
            batch.report(lane.table_view)
