"""Filling tensors on a device with chunks that are decoded there."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

from hptio.checkpoint.computed import CastTensor
from hptio.checkpoint.ranges import ByteRange, Piece, Ranges, batches, read_pieces
from hptio.checkpoint.stored import StoredTensor
from hptio.devices import decoder
from hptio.devices.ring import is_linked
from hptio.devices.runtime import Memory
from hptio.devices.self_check import is_trusted
from hptio.devices.steps import FLOATS, Steps
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor.frameworks import framework_of

Decode: TypeAlias = Literal["auto", "host", "device"]
_Pair: TypeAlias = tuple[StoredTensor, Any]


def check_decode(decode: Any) -> None:
    if decode not in get_args(Decode):
        raise ValueError(f'decode must be "auto", "host" or "device", not {decode!r}')


def _stored(source: StoredTensor) -> Ranges:
    """What the device decodes: the source, or that which it can cast to the source."""
    if isinstance(source, CastTensor) and {source.dtype, source.inputs[0].dtype} <= set(FLOATS):
        return source.inputs[0]
    return source


def can_decode(source: StoredTensor, target: Any, decode: Decode) -> bool:
    """Whether the target's device can fill it. At first use, this checks that device."""
    return (
        # "auto" means the host until the kernels have been tested on a GPU.
        decode == "device"
        and _stored(source).has_chunks
        and framework_of(type(target)) == "torch"
        and is_linked(target.device)
        and target.nbytes == source.nbytes > 0
        and target.is_contiguous()
        and not (target.is_conj() or target.is_neg() or target.data_ptr() % 16)
        and is_trusted(target.device)
    )


class _Route(Ranges):
    """Its ranges are those of the stored tensor, before any cast."""

    def __init__(self, source: StoredTensor, target: Any) -> None:
        self._stored, self._target = _stored(source), decoder.memory_of(target)
        self.cast = source if isinstance(source, CastTensor) else None
        self.nbytes, self.inputs = self._stored.nbytes, (self._stored,)

    @property
    def granule(self) -> int:
        return self._stored.granule

    def add_steps(self, start: int, size: int, steps: Steps, scratch: Memory) -> int:
        """Returns how much of the scratch memory they use."""
        if not self.cast:
            self._stored.plan_on_device(start, self._target.part(start, size), steps)
            return 0
        of, to = self._stored.dtype, self.cast.dtype
        self._stored.plan_on_device(start, uncast := scratch.part(0, size), steps)
        values = self._target.part(start * to.bits // of.bits, size * to.bits // of.bits)
        steps.cast(values, to, uncast, of, self.cast.note_overflow)
        return size + -size % 16


def _plan(batch: list[ByteRange[_Route]], steps: Steps, scratch: Memory) -> None:
    used = 0
    for route, start, size in batch:
        used += route.add_steps(start, size, steps, scratch.part(used, scratch.size - used))


def _send(
    lanes: decoder.Decoder,
    workers: Workers,
    only_check: bool,
    batch: list[ByteRange[_Route]],
    scratch: Scratch,
) -> None:
    def read(pieces: list[tuple[Ranges, int, memoryview]]) -> None:
        read_pieces(map(Piece._make, pieces), scratch)

    lanes.run(partial(_plan, batch), read, only_check)
    workers.advance(sum(size for _, _, size in batch))


class OnDevices(ExitStack):
    """Its `with` goes around that of the workers, and ends when the devices are idle."""

    def decode(self, pairs: Iterable[_Pair], workers: Workers, only_check: bool = False) -> None:
        """Of pairs that pass `can_decode`. With `only_check`, each target is its source's base."""
        by_device = defaultdict(list)
        for source, target in pairs:
            by_device[target.device].append(route := _Route(source, target))
            workers.expect(route.nbytes)
        for device, routes in by_device.items():
            cut = list(batches(routes, decoder.BATCH_BYTES, exact=False))
            scratch_bytes = decoder.BATCH_BYTES if any(route.cast for route in routes) else 0
            lanes = self.enter_context(closing(decoder.Decoder(device, len(cut), scratch_bytes)))
            workers.run(partial(_send, lanes, workers, only_check), cut)
            lanes.finish()
