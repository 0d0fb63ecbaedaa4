"""Steps as the kernels take them: a table of tasks, lists of their parts, and the stored bytes.

All that lies in one buffer, and crosses the bus in one copy.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hptio.devices.runtime import Memory, Runtime
from hptio.devices.steps import Fault, OnHost, Step

#: In the order in which they run. Each is in a file of its name.
KERNELS = {
    name: f'#include "{name}.cu"'
    for name in ("check", "copy", "blocks", "modelled", "sparse", "cast")
}

# As in task.cuh and modelled.cu.
_THREADS, _BLOCK, _SPAN, _ROOM_OF_A_BLOCK = 256, 1 << 15, 1 << 17, (1 << 15) + 64
_TASK = np.dtype(
    [
        *((name, "u8") for name in ("stored", "values")),
        *((name, "u4") for name in ("stored_bytes", "bytes", "crc", "base_crc", "faults")),
        *((name, "u1") for name in ("has_crc", "over_base", "from", "to")),
    ]
)
_FIRST_MODELLED_FORM = 32
# Enough for a task, for its check and for 32 parts.
_HEAD_BYTES = 176
#: Of device memory, for the kernels to work in.
ROOM_BYTES = 64 * _ROOM_OF_A_BLOCK

#: Fills each buffer from its source, from its start on.
Read = Callable[[list[tuple[Any, int, memoryview]]], None]


def staged_bytes(step: Step) -> int:
    size = step.stored.size if isinstance(step.stored, OnHost) else 0
    return _HEAD_BYTES + size + -size % 16


def fitting(steps: Sequence[Step], capacity: int) -> Iterator[Sequence[Step]]:
    """In runs that each make a batch of at most that size."""
    first = held = 0
    for number, step in enumerate(steps):
        if (held := held + staged_bytes(step)) > capacity:
            yield steps[first:number]
            first, held = number, staged_bytes(step)
    if steps:
        yield steps[first:]


def _parts(step: Step, stored: memoryview) -> tuple[str, int]:
    """Its kernel, and among how many blocks of threads that shares it out."""
    if step.action == "weights":
        # The kernel refuses whatever is wrong with this byte.
        header = stored[0] if stored else 0
        count = max(step.values.size // max(header % 16, 1), 1)
        if header >= _FIRST_MODELLED_FORM:
            return "modelled", -(-count // _SPAN)
        return "blocks", -(-count // _BLOCK)
    if step.action == "sparse":
        return "sparse", 1
    return step.action, -(-(step.stored if step.action == "cast" else step.values).size // _BLOCK)


class Batch:
    """Laid out in `host`, whose first `size` bytes are then to be copied to `device`."""

    def __init__(self, steps: Sequence[Step], host: memoryview, device: Memory, read: Read) -> None:
        self._steps, self._device = steps, device
        self.size = len(steps) * _HEAD_BYTES
        places, pieces = [], []
        for stored in (step.stored for step in steps):
            if isinstance(stored, Memory):
                places.append((stored.address, host[:0]))
                continue
            at = self.size + -self.size % 16
            self.size = at + stored.size
            places.append((device.address + at, out := host[at : self.size]))
            if out:
                pieces.append((stored.source, stored.start, out))
        read(pieces)

        #: So much is to be copied back for `report`.
        self.table_bytes = len(steps) * _TASK.itemsize
        self._table = np.frombuffer(host, _TASK, len(steps))
        rows = []
        parts: dict[str, list[int]] = {name: [] for name in KERNELS}
        for number, (step, (address, staged)) in enumerate(zip(steps, places, strict=True)):
            sizes, sums = (step.stored.size, step.values.size), (step.crc or 0, step.base_crc or 0)
            checks = step.crc is not None, step.base_crc is not None
            rows.append((address, step.values.address, *sizes, *sums, 0, *checks, *step.settings))
            if any(checks):
                parts["check"].append(number)
            if step.action != "keep":
                name, count = _parts(step, staged)
                parts[name] += range(number, count << 16, 1 << 16)
        self._table[:] = rows
        self._lists: dict[str, Memory] = {}
        at = self.table_bytes
        for name, each in parts.items():
            if each:
                np.frombuffer(host, np.uint32, len(each), at)[:] = each
                self._lists[name] = device.part(at, 4 * len(each))
                at += 4 * len(each)

    def launch(self, runtime: Runtime, stream: int, room: Memory, only_check: bool) -> None:
        tasks = self._device.part(0, self.size)
        reaches = [step.values for step in self._steps]
        reaches += [step.stored for step in self._steps if isinstance(step.stored, Memory)]
        for name, parts in self._lists.items():
            if only_check and name != "check":
                return
            count = parts.size // 4
            blocks = min(count, room.size // _ROOM_OF_A_BLOCK) if name == "modelled" else count
            arguments = tasks, parts, np.uint32(count), room
            runtime.launch(KERNELS[name], name, (blocks, _THREADS), arguments, stream, reaches)

    def report(self) -> None:
        """Once the table is back. Damage comes before what a cast made of it."""
        faults = self._table["faults"]
        found = [(Fault(int(faults[number])), int(number)) for number in np.flatnonzero(faults)]
        for fault, number in sorted(found, key=lambda each: each[0] == Fault.overflow):
            self._steps[number].report(fault)
