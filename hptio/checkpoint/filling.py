"""Reading into memory that is already there, on the host or on a device."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from hptio.checkpoint.on_device import OnDevices
from hptio.checkpoint.ranges import (
    MIB,
    TASK_BYTES,
    ByteRange,
    Piece,
    Ranges,
    batches,
    read_pieces,
)
from hptio.checkpoint.reading import fetch_whole, tapered
from hptio.checkpoint.stored import StoredTensor
from hptio.gpu import ring
from hptio.gpu.ring import StagingRings
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.tensor import Tensor
from hptio.tensor.frameworks import Decode, framework_of
from hptio.tensor.strided import bytes_of, copy_into, scatter


class _Route(Ranges):
    """A stored tensor and the place for it. One tensor may go to several places."""

    def __init__(self, source: StoredTensor, target: Any, rings: StagingRings) -> None:
        self.source, self.nbytes, self.inputs = source, source.nbytes, (source,)
        self._ring = rings.of(target.device) if framework_of(type(target)) == "torch" else None
        self._target = self._ring.prepare(target) if self._ring else Tensor(target).storage
        is_plain = not self._ring and self._target.flags.carray and self._target.dtype.isnative
        #: The target's memory, if the source can be read straight into it.
        self.memory = bytes_of(self._target) if is_plain else None

    @property
    def granule(self) -> int:
        return self.source.granule

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        return self.source.plan(start, out, fetch)

    def relay(self, start: int, size: int, scratch: Scratch) -> None:
        """Move a range by way of a small buffer."""
        # A transposed tensor is one granule, and each part of that would cost all of it.
        if self._ring and self.granule <= ring.SLOT_BYTES:
            read = partial(self.source.read_into, scratch=scratch)
            return self._ring.upload(self._target, start, size, read)
        step = max(MIB, self.granule)
        for at in range(start, start + size, step):
            with scratch.borrowed():
                run = self.source.view(at, min(step, start + size - at), scratch)
                if self._ring:
                    self._ring.upload(self._target, at, len(run), partial(_copy_part, run, at))
                else:
                    scatter(self._target, at // self._target.itemsize, run)


def _copy_part(run: memoryview, first: int, start: int, out: memoryview) -> None:
    copy_into(np.frombuffer(out, np.uint8), np.frombuffer(run, np.uint8, len(out), start - first))


def fill(pairs: Iterable[tuple[StoredTensor, Any]], workers: Workers, decode: Decode) -> None:
    """Each target has its source's dtype and shape, and is on the host or on a linked device."""

    def move(batch: list[ByteRange[_Route]], scratch: Scratch) -> None:
        pieces: list[Piece[StoredTensor]] = []
        for route, start, size in batch:
            if route.memory is None:
                route.relay(start, size, scratch)
            else:
                pieces.append(Piece(route.source, start, route.memory[start : start + size]))
        read_pieces(pieces, scratch)
        workers.advance(sum(size for _, _, size in batch))

    with OnDevices() as on_devices, workers:
        left = on_devices.fill(pairs, workers, decode)
        routes = [_Route(*pair, on_devices.rings) for pair in left if pair[0].nbytes]
        workers.expect(sum(route.nbytes for route in routes))
        plain = [(route, route.memory) for route in routes if route.memory is not None]
        rest = fetch_whole(plain, workers, TASK_BYTES)
        rest += [route for route in routes if route.memory is None]
        workers.run(move, tapered(batches(rest, TASK_BYTES, exact=False), workers.threads))
