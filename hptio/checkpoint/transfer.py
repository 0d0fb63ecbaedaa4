"""Reading stored tensors into tensors that already exist, on the host or on a GPU.

Each tensor goes the fastest way that it can:

1. Its stored chunks are uploaded, and the GPU decodes them (`DeviceLoader.decode`).
2. The core decodes it on the host, and uploads it (`DeviceLoader._upload`) or fills it in place.
3. Python moves it through small buffers (`_HostTransfer.copy_range`).
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hptio.checkpoint.computed import CastTensor
from hptio.checkpoint.ranges import (
    MIB,
    TASK_BYTES,
    ByteRange,
    ReadRequest,
    TensorSource,
    batch_ranges,
    join_into_tasks,
    read_requests,
    read_whole_in_core,
    split_ranges,
)
from hptio.checkpoint.stored import StoredTensor
from hptio.gpu import decoder, ring
from hptio.gpu.cuda import DeviceMemory
from hptio.gpu.decoder import FLOATS, DecodeSteps, UploadRequest
from hptio.gpu.ring import SLOT_BYTES, STREAM_CLASSES, StagingRing, StagingRings
from hptio.gpu.self_check import are_kernels_compiled, passes_self_check
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.tensor import Tensor
from hptio.tensor.frameworks import Decode, framework_of
from hptio.tensor.strided import bytes_of, copy_into, scatter

#: A source and its target. One source may have several targets.
_Pair: TypeAlias = tuple[StoredTensor, Any]

# From these sizes on, "auto" may mean the device. docs/reference/gpu.md has the measurements.
_AUTO_BYTES_FOR_THREAD, _AUTO_CAST_BYTES = 750_000_000, 1_000_000_000
# So that the threads go from one batch to the next with no pause.
_UPLOADS_AHEAD = 2


class _UploadBuffers(NamedTuple):
    """Each uploading thread has two pinned buffers of `size`. Large ones keep the bus busy."""

    max_threads: int
    size: int


# Each is within 64 MiB, which stays in a server's cache. Ten threads that only read fill PCIe 5,
# and more would spin on the core that the decoder's planning needs.
_FOR_DECODING, _FOR_READING = _UploadBuffers(16, 2 * MIB), _UploadBuffers(10, 3 * MIB)


def read_into_tensors(pairs: Iterable[_Pair], workers: Workers, decode: Decode) -> None:
    """Fill each target from its source, whose dtype and shape it must have.

    A target is on the host, or on a device that has a staging ring.
    """

    def read(batch: list[ByteRange[_HostTransfer]], scratch: Scratch) -> None:
        requests = []
        for transfer, start, size in batch:
            if transfer.memory is None:
                transfer.copy_range(start, size, scratch)
            else:
                out = transfer.memory[start : start + size]
                requests.append(ReadRequest(transfer.source, start, out))
        read_requests(requests, scratch)
        workers.advance(sum(size for _, _, size in batch))

    with DeviceLoader() as loader, workers:
        pairs = loader.load(pairs, workers, decode)
        transfers = [_HostTransfer(*pair, loader.rings) for pair in pairs if pair[0].nbytes]
        workers.expect(sum(each.nbytes for each in transfers))
        direct = [(each, each.memory) for each in transfers if each.memory is not None]
        rest = read_whole_in_core(direct, workers, TASK_BYTES)
        rest += [each for each in transfers if each.memory is None]
        batches = batch_ranges(rest, TASK_BYTES, exact=False)
        workers.run(read, join_into_tasks(batches, workers.threads))


class _Transfer(TensorSource):
    """A source and its target, in a form that can be cut into batches as the source would be."""

    def __init__(self, source: TensorSource, target: Any) -> None:
        self.source, self.target, self.nbytes = source, target, source.nbytes

    @property
    def granule(self) -> int:
        return self.source.granule


class _HostTransfer(_Transfer):
    """A transfer into host memory, or through it to a target that is strided or on a device."""

    def __init__(self, source: StoredTensor, target: Any, rings: StagingRings) -> None:
        self._ring = rings.of(target.device) if framework_of(type(target)) == "torch" else None
        target = self._ring.prepare(target) if self._ring else Tensor(target).storage
        super().__init__(source, target)
        self.inputs = (source,)
        is_direct = not self._ring and target.flags.carray and target.dtype.isnative
        #: The target's memory, if the source can be read straight into it.
        self.memory = bytes_of(target) if is_direct else None

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        return self.source.plan(start, out, fetch)

    def copy_range(self, start: int, size: int, scratch: Scratch) -> None:
        """Move a range by way of a small buffer."""
        # A transposed tensor is one granule, and each part of that would cost all of it.
        if self._ring and self.granule <= ring.SLOT_BYTES:
            read = partial(self.source.read_into, scratch=scratch)
            return self._ring.upload(self.target, start, size, read)
        step = max(MIB, self.granule)
        for at in range(start, start + size, step):
            with scratch.borrowed():
                data = self.source.view(at, min(step, start + size - at), scratch)
                if self._ring:
                    self._ring.upload(self.target, at, len(data), partial(_copy_part, data, at))
                else:
                    scatter(self.target, at // self.target.itemsize, data)


def _copy_part(data: memoryview, first: int, start: int, out: memoryview) -> None:
    """Fill `out` with a tensor's bytes from `start` on. `data` has those from `first` on."""
    copy_into(np.frombuffer(out, np.uint8), np.frombuffer(data, np.uint8, len(out), start - first))


class _DeviceTransfer(_Transfer):
    """A transfer that the device decodes. Its ranges are those of the source before any cast."""

    def __init__(self, source: StoredTensor, target: Any) -> None:
        super().__init__(_before_device_cast(source), decoder.memory_of(target))
        self.inputs = (self.source,)
        self.cast = source if isinstance(source, CastTensor) else None

    def add_steps(self, start: int, size: int, steps: DecodeSteps, scratch: DeviceMemory) -> int:
        """Add the steps for a range, and return how much of the scratch memory they use."""
        if not self.cast:
            self.source.plan_on_device(start, self.target.part(start, size), steps)
            return 0
        old, new = self.source.dtype, self.cast.dtype
        uncast = scratch.part(0, size)
        self.source.plan_on_device(start, uncast, steps)
        values = self.target.part(start * new.bits // old.bits, size * new.bits // old.bits)
        steps.cast(values, new, uncast, old, self.cast.note_overflow)
        return size + -size % 16


def _plan_batch(
    batch: list[ByteRange[_DeviceTransfer]], steps: DecodeSteps, scratch: DeviceMemory
) -> None:
    used = 0
    for transfer, start, size in batch:
        used += transfer.add_steps(start, size, steps, scratch.part(used, scratch.size - used))


def _before_device_cast(source: StoredTensor) -> TensorSource:
    """The input of a cast that a device can do, and any other tensor as it is."""
    if isinstance(source, CastTensor) and {source.dtype, source.inputs[0].dtype} <= set(FLOATS):
        return source.inputs[0]
    return source


def _is_contiguous_on_device(source: StoredTensor, target: Any) -> bool:
    """Whether the target is on a device with a ring, and lies there as the source's bytes do."""
    return (
        framework_of(type(target)) == "torch"
        and target.device.type in STREAM_CLASSES
        and target.nbytes == source.nbytes > 0
        and target.is_contiguous()
        and not (target.is_conj() or target.is_neg())
    )


def _suits_kernels(source: StoredTensor, target: Any) -> bool:
    return _before_device_cast(source).has_chunks and not target.data_ptr() % 16


def can_decode_on_device(source: StoredTensor, target: Any, decode: Decode) -> bool:
    """Whether the target's device is asked to decode the source, and can.

    The first call for a device runs its self-check.
    """
    return (
        decode == "device"
        and _is_contiguous_on_device(source, target)
        and _suits_kernels(source, target)
        and passes_self_check(target.device)
    )


def _is_faster_on_device(pairs: list[_Pair], threads: int) -> bool:
    """Whether the device would make up for its self-check. Compiling takes longer than any load."""
    net_bytes = cast_bytes = 0
    for source, _ in pairs:
        stored = _before_device_cast(source)
        net_bytes += stored.nbytes if stored.is_quick_on_device else -stored.nbytes
        cast_bytes += stored.nbytes if stored is not source else 0
    least = min(threads, _FOR_DECODING.max_threads) * _AUTO_BYTES_FOR_THREAD
    is_large = net_bytes >= least or min(net_bytes, cast_bytes) >= _AUTO_CAST_BYTES
    return is_large and are_kernels_compiled(pairs[0][1].device)


class DeviceLoader(ExitStack):
    """Fills contiguous tensors on devices.

    Its `with` goes around that of the workers, and ends when the devices are idle.
    """

    def __init__(self) -> None:
        super().__init__()
        self.rings = StagingRings()
        # Also after a failure: a copy in flight must not outlive the memory at its ends.
        self.callback(self.rings.drain)

    def load(self, pairs: Iterable[_Pair], workers: Workers, decode: Decode) -> list[_Pair]:
        """Fill the targets that the kernels or the core can, and return the other pairs."""
        rest, by_device = list[_Pair](), defaultdict[Any, list[_Pair]](list)
        for source, target in pairs:
            if _is_contiguous_on_device(source, target):
                by_device[target.device].append((source, target))
            else:
                rest.append((source, target))
        for device, uploads in by_device.items():
            suited, others = list[_Pair](), list[_Pair]()
            for pair in uploads:
                is_suited = decode != "host" and _suits_kernels(*pair)
                (suited if is_suited else others).append(pair)
            is_wanted = suited and (
                decode == "device" or _is_faster_on_device(suited, workers.threads)
            )
            if is_wanted and passes_self_check(device):
                # If the device is full, the host decodes, which needs no memory there.
                with suppress(decoder.DeviceMemoryError):
                    self.decode(suited, workers)
                    uploads = others
            rest += self._upload(device, uploads, workers)
        return rest

    def decode(self, pairs: Iterable[_Pair], workers: Workers, only_check: bool = False) -> None:
        """Have the devices decode pairs that pass `can_decode_on_device`.

        With `only_check`, each target is its source's base, and only the checksums are tested.
        """
        by_device = defaultdict(list)
        for source, target in pairs:
            by_device[target.device].append(_DeviceTransfer(source, target))
        for device, transfers in by_device.items():
            staging, nbytes = self.rings[device], sum(each.nbytes for each in transfers)
            start_upload = partial(_Upload, _UploadJob(staging, workers, _FOR_READING, nbytes))
            casts = any(each.cast for each in transfers)
            pipeline = decoder.DeviceDecoder(staging, start_upload, nbytes, casts, only_check)
            self.callback(pipeline.close)
            workers.expect(nbytes)
            size = decoder.BATCH_BYTES
            for batch in batch_ranges(transfers, size // 4, exact=False, gathered=size + MIB):
                pipeline.run(partial(_plan_batch, batch))
                workers.advance(sum(each.size for each in batch))
            pipeline.finish()
            staging.drain()  # The next job may want more threads.

    def _upload(self, device: Any, pairs: list[_Pair], workers: Workers) -> list[_Pair]:
        """Have the core read, decode and upload what it can, and return the other pairs."""
        if not pairs:
            return []
        staging, transfers = self.rings[device], [_Transfer(*pair) for pair in pairs]
        staging.stream.wait_for_caller()
        nbytes = sum(each.nbytes for each in transfers)
        workers.expect(nbytes)
        job = _UploadJob(staging, workers, _FOR_DECODING, nbytes)
        started, rest = deque[_Upload](), list[UploadRequest]()
        try:
            for batch in split_ranges(transfers, decoder.BATCH_BYTES, False, decoder.BATCH_BYTES):
                requests = [
                    UploadRequest(each.source, at, size, each.target, at)
                    for each, at, size in batch
                ]
                started.append(_Upload(job, requests))
                if len(started) > _UPLOADS_AHEAD:
                    rest += started.popleft().wait(workers.advance)
            while started:
                rest += started.popleft().wait(workers.advance)
        finally:
            for upload in started:
                upload.cancel()
        workers.expect(-sum(request.size for request in rest))
        return list({id(each.target): (each.source, each.target) for each in rest}.values())


class _UploadJob:
    """What the uploads of one job of `nbytes` share."""

    def __init__(
        self, staging: StagingRing, workers: Workers, buffers: _UploadBuffers, nbytes: int
    ) -> None:
        self.ring, self.workers = staging, workers
        threads = min(workers.threads, buffers.max_threads, nbytes // buffers.size + 1)
        self.uploader = partial(staging.uploader, threads, buffers.size)
        #: Memory for direct reads, from uploads that have ended.
        self.idle_scratch: list[Scratch] = []


class _Upload:
    """A batch of upload requests. Those that the core can do start at once, on its own threads."""

    def __init__(self, job: _UploadJob, requests: list[UploadRequest]) -> None:
        self._job = job
        self._fetch = fetch = Fetch()
        self._planned: list[UploadRequest] = []
        self._rest: list[UploadRequest] = []
        #: How many steps the fetch has before each planned request, and after the last.
        self._ends = [0]
        for request in requests:
            address = request.target.data_ptr() + request.at
            out = range(address, address + request.size)
            if not fetch.is_full and request.source.plan(request.start, out, fetch):
                self._planned.append(request)
                self._ends.append(len(fetch.steps))
                fetch.nbytes += request.size
            else:
                fetch.rewind(self._ends[-1])
                self._rest.append(request)
        self._scratch = job.idle_scratch.pop() if job.idle_scratch else Scratch()
        self._running = None
        if fetch.steps and (uploader := job.uploader()):
            self._running = fetch.upload(uploader, self._scratch)

    def wait(self, advance: Callable[[int], object]) -> list[UploadRequest]:
        """Wait for the core, and return the requests that it could not do or that failed."""
        done = self._fetch.finish(self._running, advance) if self._running else 0
        self._job.idle_scratch.append(self._scratch)
        return self._planned[bisect_right(self._ends, done) - 1 :] + self._rest

    def finish(self) -> None:
        """Wait for the core, and do the other requests in Python. Their targets hold bytes."""
        parts = [
            UploadRequest(source, start + skip, min(SLOT_BYTES, size - skip), target, at + skip)
            for source, start, size, target, at in self.wait(lambda nbytes: None)
            for skip in range(0, size, SLOT_BYTES)
        ]
        if parts:
            self._job.workers.run(self._upload_in_python, parts)

    def cancel(self) -> None:
        if self._running:
            self._running.stop()

    def _upload_in_python(self, request: UploadRequest, scratch: Scratch) -> None:
        def read(at: int, out: memoryview) -> None:
            request.source.read_into(request.start + at - request.at, out, scratch)

        self._job.ring.upload(request.target, request.at, request.size, read)
