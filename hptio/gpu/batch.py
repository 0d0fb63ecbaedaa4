"""Steps as the kernels take them: a table of tasks, and after it the stored bytes."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import numpy as np

from hptio.gpu.runtime import Memory, Runtime
from hptio.gpu.steps import Action, Fault, OnHost, Step

#: In the order in which they run. Each is in a file of its name.
KERNELS = {
    name: f'#include "{name}.cu"'
    for name in ("check", "copy", "blocks", "modelled", "sparse", "cast")
}

# As in task.cuh and modelled.cu.
_THREADS, _BLOCK, _SPAN_BYTES, _ROOM_OF_A_BLOCK = 256, 1 << 15, 1 << 18, (1 << 15) + 64
_TASK, _FAULTS_AT = struct.Struct("=2Q5I2?3B7x"), 32
_ACTIONS = {action: number for number, action in enumerate(get_args(Action))}
#: For each kernel, the action that needs it and the fewest bytes in a part of a task.
_WORK = {
    "copy": ("copy", _BLOCK),
    "blocks": ("weights", _BLOCK),
    "modelled": ("weights", _SPAN_BYTES),
    "sparse": ("sparse", 1 << 32),
    "cast": ("cast", _BLOCK),
}
# Stored bytes that lie closer than this are read together, with the padding between them.
_GAP = 64
#: No table is larger.
TABLE_BYTES = 1 << 20
#: Of device memory, for the kernels to work in.
ROOM_BYTES = 256 * _ROOM_OF_A_BLOCK


def staged_bytes(step: Step) -> int:
    return _TASK.size + (step.stored.size + _GAP if type(step.stored) is OnHost else 0)


def fitting(steps: Sequence[Step], capacity: int) -> Iterator[Sequence[Step]]:
    """In runs that each make a batch of at most that size."""
    first, held, most = 0, 0, TABLE_BYTES // _TASK.size
    for number, size in enumerate(map(staged_bytes, steps)):
        if (held := held + size) > capacity or number - first == most:
            yield steps[first:number]
            first, held = number, size
    if steps:
        yield steps[first:]


class Batch:
    """Before its launch, `staging` must start with `table`, and hold what `reads` lists."""

    def __init__(self, steps: Sequence[Step], staging: Memory) -> None:
        self._steps, self._staging = steps, staging
        #: Each is a source, where to start in it, a size, and a place in `staging`.
        self.reads: list[list[Any]] = []
        rows, used = [], len(steps) * _TASK.size
        # Of the last read.
        source, end = None, 0
        for action, values, stored, _, crc, base_crc, settings in steps:
            if isinstance(stored, Memory):
                address = stored.address
            else:
                address, start = staging.address, stored.start
                if stored.size:
                    if stored.source is source and 0 <= start - end < _GAP:
                        at = used + start - end
                    else:
                        at = used + (start - used) % _GAP  # Aligned as it is in its source.
                        self.reads.append([source := stored.source, start, 0, at])
                    address, used, end = address + at, at + stored.size, start + stored.size
                    self.reads[-1][2] = used - self.reads[-1][3]
            places = address, values.address, stored.size, values.size
            sums = crc or 0, base_crc or 0, 0, crc is not None, base_crc is not None
            rows.append(_TASK.pack(*places, *sums, _ACTIONS[action], *settings))
        self.table = b"".join(rows)

    def launch(self, runtime: Runtime, stream: int, room: Memory, only_check: bool) -> None:
        """Every kernel goes through all tasks, and passes over those of the others."""
        steps, parts = self._steps, {}
        if any(step.crc is not None or step.base_crc is not None for step in steps):
            parts["check"] = 1
        actions = set() if only_check else {step.action for step in steps}
        largest = max(step.values.size for step in steps)
        for name, (action, part_bytes) in _WORK.items():
            if action in actions:
                parts[name] = -(-largest // part_bytes)
        reaches = [step.values for step in steps]
        reaches += [step.stored for step in steps if isinstance(step.stored, Memory)]
        for name, each in parts.items():
            blocks = len(steps) * each
            if name == "modelled":
                blocks = min(blocks, room.size // _ROOM_OF_A_BLOCK)
            arguments = self._staging, np.uint32(len(steps)), np.uint32(each), room
            runtime.launch(KERNELS[name], name, (blocks, _THREADS), arguments, stream, reaches)

    def report(self, table: memoryview) -> None:
        """From the table as the kernels left it. Damage comes before what a cast made of it."""
        faults = np.ndarray(len(self._steps), np.uint32, table, _FAULTS_AT, (_TASK.size,))
        found = [(Fault(int(faults[number])), int(number)) for number in faults.nonzero()[0]]
        for fault, number in sorted(found, key=lambda each: each[0] == Fault.overflow):
            self._steps[number].report(fault)
