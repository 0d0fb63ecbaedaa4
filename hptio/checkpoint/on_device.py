"""Filling contiguous tensors on a device, with chunks that are decoded there or in the core."""

from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeAlias

from hptio.checkpoint.computed import CastTensor
from hptio.checkpoint.ranges import MIB, ByteRange, Ranges, batches, cut_up
from hptio.checkpoint.stored import StoredTensor
from hptio.checkpoint.uploading import FOR_DECODING, FOR_READING, Upload, Uploads
from hptio.gpu import decoder
from hptio.gpu.cuda import DeviceMemory
from hptio.gpu.decoder import FLOATS, DecodeSteps, UploadRequest
from hptio.gpu.ring import STREAM_CLASSES, StagingRings
from hptio.gpu.self_check import are_kernels_compiled, passes_self_check
from hptio.runtime.workers import Workers
from hptio.tensor.frameworks import Decode, framework_of

_Pair: TypeAlias = tuple[StoredTensor, Any]

# From these sizes on, "auto" may mean the device. docs/reference/gpu.md has the measurements.
_AUTO_BYTES_FOR_THREAD, _AUTO_CAST_BYTES = 750_000_000, 1_000_000_000
# So that the threads go from one batch to the next with no pause.
_UPLOADS_AHEAD = 2


def _stored(source: StoredTensor) -> Ranges:
    """What the device decodes: the source, or that which it can cast to the source."""
    if isinstance(source, CastTensor) and {source.dtype, source.inputs[0].dtype} <= set(FLOATS):
        return source.inputs[0]
    return source


def _is_plain(source: StoredTensor, target: Any) -> bool:
    """Whether the target is on a linked device, and lies there as the source's bytes do."""
    return (
        framework_of(type(target)) == "torch"
        and target.device.type in STREAM_CLASSES
        and target.nbytes == source.nbytes > 0
        and target.is_contiguous()
        and not (target.is_conj() or target.is_neg())
    )


def _suits_kernels(source: StoredTensor, target: Any) -> bool:
    return _stored(source).has_chunks and not target.data_ptr() % 16


def can_decode(source: StoredTensor, target: Any, decode: Decode) -> bool:
    """Whether the target's device is asked to fill it, and can. At first use, that is checked."""
    return (
        decode == "device"
        and _is_plain(source, target)
        and _suits_kernels(source, target)
        and passes_self_check(target.device)
    )


def _pays(pairs: list[_Pair], threads: int) -> bool:
    """Whether the device would make up for its self-check. Compiling takes longer than any load."""
    nbytes = cast_bytes = 0  # What the kernels are slow at counts against the first.
    for source, _ in pairs:
        stored = _stored(source)
        nbytes += stored.nbytes if stored.is_quick_on_device else -stored.nbytes
        cast_bytes += stored.nbytes if stored is not source else 0
    least = min(threads, FOR_DECODING.most_threads) * _AUTO_BYTES_FOR_THREAD
    is_large = nbytes >= least or min(nbytes, cast_bytes) >= _AUTO_CAST_BYTES
    return is_large and are_kernels_compiled(pairs[0][1].device)


class _Route(Ranges):
    """Its ranges are those of the stored tensor, before any cast."""

    def __init__(self, source: StoredTensor, target: Any) -> None:
        self._stored, self._target = _stored(source), decoder.memory_of(target)
        self.cast = source if isinstance(source, CastTensor) else None
        self.nbytes, self.inputs = self._stored.nbytes, (self._stored,)

    @property
    def granule(self) -> int:
        return self._stored.granule

    def add_steps(self, start: int, size: int, steps: DecodeSteps, scratch: DeviceMemory) -> int:
        """Returns how much of the scratch memory they use."""
        if not self.cast:
            self._stored.plan_on_device(start, self._target.part(start, size), steps)
            return 0
        of, to = self._stored.dtype, self.cast.dtype
        self._stored.plan_on_device(start, uncast := scratch.part(0, size), steps)
        values = self._target.part(start * to.bits // of.bits, size * to.bits // of.bits)
        steps.cast(values, to, uncast, of, self.cast.note_overflow)
        return size + -size % 16


class _Whole(Ranges):
    """A tensor that the host decodes, and its target. One tensor may have several."""

    def __init__(self, source: StoredTensor, target: Any) -> None:
        self.source, self.target, self.nbytes = source, target, source.nbytes

    @property
    def granule(self) -> int:
        return self.source.granule


def _plan(batch: list[ByteRange[_Route]], steps: DecodeSteps, scratch: DeviceMemory) -> None:
    used = 0
    for route, start, size in batch:
        used += route.add_steps(start, size, steps, scratch.part(used, scratch.size - used))


class OnDevices(ExitStack):
    """Its `with` goes around that of the workers, and ends when the devices are idle."""

    def __init__(self) -> None:
        super().__init__()
        self.rings = StagingRings()
        # Also after a failure: a copy in flight must not outlive the memory at its ends.
        self.callback(self.rings.drain)

    def fill(self, pairs: Iterable[_Pair], workers: Workers, decode: Decode) -> list[_Pair]:
        """Returns the pairs that are left to Python."""
        rest, by_device = list[_Pair](), defaultdict[Any, list[_Pair]](list)
        for pair in pairs:
            (by_device[pair[1].device] if _is_plain(*pair) else rest).append(pair)
        for device, plain in by_device.items():
            suited, others = list[_Pair](), list[_Pair]()
            for pair in plain:
                (suited if decode != "host" and _suits_kernels(*pair) else others).append(pair)
            is_wanted = suited and (decode == "device" or _pays(suited, workers.threads))
            if is_wanted and passes_self_check(device):
                # The host needs no memory on the device.
                with suppress(decoder.DeviceMemoryError):
                    self.decode(suited, workers)
                    plain = others
            rest += self._upload(device, plain, workers)
        return rest

    def decode(self, pairs: Iterable[_Pair], workers: Workers, only_check: bool = False) -> None:
        """Of pairs that pass `can_decode`. With `only_check`, each target is its source's base."""
        by_device = defaultdict(list)
        for source, target in pairs:
            by_device[target.device].append(_Route(source, target))
        for device, routes in by_device.items():
            ring, nbytes = self.rings[device], sum(route.nbytes for route in routes)
            send = partial(Upload, Uploads(ring, workers, FOR_READING, nbytes))
            casts = any(route.cast for route in routes)
            lanes = decoder.Decoder(ring, send, nbytes, casts, only_check)
            self.callback(lanes.close)
            workers.expect(nbytes)
            for batch in batches(
                routes, decoder.BATCH_BYTES // 4, exact=False, gathered=decoder.BATCH_BYTES + MIB
            ):
                lanes.run(partial(_plan, batch))
                workers.advance(sum(size for _, _, size in batch))
            lanes.finish()
            ring.drain()  # The next job may want more threads.

    def _upload(self, device: Any, pairs: list[_Pair], workers: Workers) -> list[_Pair]:
        """Has the core read, decode and copy what it can, and returns the rest."""
        if not pairs:
            return []
        ring, routes = self.rings[device], [_Whole(*pair) for pair in pairs]
        ring.stream.wait_for_caller()
        workers.expect(nbytes := sum(route.nbytes for route in routes))
        shared = Uploads(ring, workers, FOR_DECODING, nbytes)
        started, left = deque[Upload](), list[UploadRequest]()
        try:
            for batch in cut_up(routes, decoder.BATCH_BYTES, False, decoder.BATCH_BYTES):
                reads = [
                    UploadRequest(each.source, at, size, each.target, at)
                    for each, at, size in batch
                ]
                started.append(Upload(shared, reads))
                if len(started) > _UPLOADS_AHEAD:
                    left += started.popleft().wait(workers.advance)
            while started:
                left += started.popleft().wait(workers.advance)
        finally:
            for upload in started:
                upload.cancel()
        workers.expect(-sum(read.size for read in left))
        return list({id(read.target): (read.source, read.target) for read in left}.values())
