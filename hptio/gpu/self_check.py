"""The self-check of the decoder's kernels, which a device must pass before it is used."""

import threading
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from hptio.errors import warn
from hptio.gpu.cuda import DeviceMemory, KernelError, gpu
from hptio.gpu.decoder import (
    FLOATS,
    KERNELS,
    Action,
    DecodeStep,
    DecodeSteps,
    DeviceDecoder,
    Fault,
    HostRange,
    UploadRequest,
    memory_of,
)
from hptio.gpu.ring import StagingRing
from hptio.runtime import _core
from hptio.runtime.lazy import require
from hptio.tensor import DType, Tensor
from hptio.tensor.cuda_tensor import has_gpu
from hptio.tensor.dtype import Array

_LOCK = threading.Lock()
# Lets `_core.encode_ranges` choose whichever codec gives the fewest bytes.
_ANY_CODEC = 2


class Case(NamedTuple):
    """A stored chunk, and what the host makes of it."""

    name: str
    action: Action
    stored: bytes
    expected: bytes
    base: bytes = b""
    settings: tuple[int, int] = (1, 0)
    #: A damaged chunk must leave the values as they were.
    fault: Fault = Fault(0)


def _weights_case(
    name: str, values: Array, base: Array | None = None, thorough: bool = False
) -> Case:
    raw, before, width = values.tobytes(), b"" if base is None else base.tobytes(), values.itemsize
    mantissa_bits = 0 if values.dtype.kind in "iu" else 7
    out = bytearray(_core.weights_bound(len(raw)))
    size = _core.encode_weights(raw, width, mantissa_bits, thorough, 100, 0, before, out)
    return Case(name, "weights", bytes(out[:size]), raw, before)


def _sparse_case(values: Array, base: Array) -> Case:
    raw, before, out = values.tobytes(), base.tobytes(), memoryview(bytearray(1 << 20))
    job = memoryview(raw), before, 0, (2, 7, False, 0, _ANY_CODEC)
    (stored,) = _core.encode_ranges([job], len(raw), out)[1]
    return Case("sparse changes", "sparse", bytes(stored), raw, before)


def _cast_case(values: Tensor, dtype: DType) -> Case:
    settings = FLOATS.index(values.dtype), FLOATS.index(dtype)
    stored, expected = values.tobytes(), values.astype(dtype).tobytes()
    return Case(f"a cast to {dtype}", "cast", stored, expected, settings=settings)


def cases() -> Iterator[Case]:
    """Small chunks that cover every kernel, form and plane mode, and every width of value."""
    random, bfloat16 = np.random.default_rng(0), DType.bfloat16.numpy
    weights = (random.normal(0, 0.02, (340, 100)) * random.lognormal(0, 1, 100)).ravel()
    few, half = weights[:5003].astype(np.float32), weights.astype(bfloat16)
    steps = random.normal(0, 1, weights.size)
    first = _weights_case("bfloat16", half)
    yield first
    yield _weights_case("float32", few)
    yield _weights_case("integers", random.geometric(0.03, 3001).astype(np.uint64))
    yield _weights_case("skewed bytes", random.geometric(0.25, 9001).astype(np.uint8))
    yield _weights_case("a sifted plane", (0.02 * steps[:9001]).astype(bfloat16))
    yield _weights_case("a cut plane", (0.02 * steps[:9001]).astype(np.float16))
    yield _weights_case("a model", half, thorough=True)
    yield _weights_case(
        "a delta of integers", np.arange(999, dtype=np.int32), np.ones(999, np.int32)
    )
    moved = (few + 1e-3 * steps[: few.size]).astype(np.float32)
    yield _weights_case("a delta of float32", moved, few)
    yield _weights_case("a delta of bfloat16", moved.astype(bfloat16), few.astype(bfloat16), True)
    yield _sparse_case((weights + 1e-6 * steps).astype(bfloat16), half)
    yield Case("a copy", "copy", few.tobytes(), few.tobytes())
    yield Case("byte order", "copy", few.byteswap().tobytes(), few.tobytes(), settings=(4, 0))
    blank = bytes(half.nbytes)
    yield first._replace(name="a checksum", expected=blank, fault=Fault.checksum)
    yield first._replace(name="a base", expected=blank, base=blank, fault=Fault.wrong_base)
    wide = Tensor(np.frombuffer(random.bytes(8192), np.float32))
    for dtype in FLOATS[1:]:
        yield _cast_case(wide, dtype)
        yield _cast_case(
            Tensor.frombuffer(random.bytes(2048), dtype, (16384 // dtype.bits,)), FLOATS[0]
        )


class _UploadFromMemory:
    """A `PendingUpload` whose sources are `bytes`."""

    def __init__(self, ring: StagingRing, requests: list[UploadRequest]) -> None:
        self._ring, self._requests = ring, requests

    def finish(self) -> None:
        for source, _, size, target, at in self._requests:
            data = require("torch", "torch").frombuffer(bytearray(source), dtype=target.dtype)
            self._ring.stream.copy(target[at : at + size], data).synchronize()

    def cancel(self) -> None:
        pass


def run(device: Any, cases: list[Case]) -> list[tuple[bytes, Fault]]:
    """The bytes and faults that the device gives for each case.

    A case that names a fault is given a wrong checksum.
    """
    torch = require("torch", "torch")
    starts = (bytearray(case.base or len(case.expected)) for case in cases)
    targets = [torch.frombuffer(each, dtype=torch.uint8).to(device, copy=True) for each in starts]
    faults: dict[int, Fault] = {}

    def plan(steps: DecodeSteps, _: DeviceMemory) -> None:
        for number, case in enumerate(cases):
            crc = _core.crc32c(case.stored) ^ (case.fault == Fault.checksum)
            base_crc = _core.crc32c(case.base) ^ (case.fault == Fault.wrong_base)
            where = memory_of(targets[number]), HostRange(case.stored, 0, len(case.stored))
            sums = crc, base_crc if case.base else None
            report = partial(faults.__setitem__, number)
            steps.append(DecodeStep(case.action, *where, report, *sums, case.settings))

    ring = StagingRing(device)
    with closing(DeviceDecoder(ring, partial(_UploadFromMemory, ring), nbytes=0)) as decoder:
        decoder.run(plan)
        decoder.finish()
    return [
        (target.cpu().numpy().tobytes(), faults.get(number, Fault(0)))
        for number, target in enumerate(targets)
    ]


@cache
def find_failure(device: Any) -> str | None:
    """Run the self-check, and say why it failed. Gives None if it passed."""
    all_cases = list(cases())
    try:
        results = run(device, all_cases)
    except KernelError as error:
        return str(error)
    for case, (found, fault) in zip(all_cases, results, strict=True):
        if found != case.expected or fault & ~Fault.overflow != case.fault:
            return f"it differs from the host on {case.name}"
    return None


def are_kernels_compiled(device: Any) -> bool:
    """Whether the self-check could start without waiting for the compiler."""
    return has_gpu() and all(gpu(device.index).is_compiled(KERNELS[name], name) for name in KERNELS)


def passes_self_check(device: Any) -> bool:
    """Whether the device may decode. If not, this warns."""
    with _LOCK:
        found = find_failure(device)
    if found:
        warn(f"decoding on the host, since {device} failed its self-check: {found}")
    return not found
