"""The decoder's kernels against the host's decoder, on good chunks and on spoilt ones."""

import itertools
import random
from functools import cache

import pytest

import hptio
from hptio.compress.codecs import DELTA, SPARSE, WEIGHTS, Codec
from hptio.formats.hpt.chunks import DECODINGS
from hptio.gpu import cuda, self_check
from hptio.gpu.decoder import (
    KERNELS,
    WORKSPACE_BYTES,
    Batch,
    DecodeStep,
    Fault,
    HostRange,
    staged_bytes,
)
from hptio.runtime import _core
from tests.support.faults import SCALE
from tests.support.golden import FOLDER
from tests.support.plain import weights as plain_weights

pytestmark = pytest.mark.posix("refused")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_compiles(name, arch):
    pytest.importorskip("cuda.bindings.nvrtc")
    assert f".text.{name}\0".encode() in cuda.cubin(KERNELS[name], arch)


def on_device(runtime, action, stored, before, room=None, start=0, **sums):
    """The values and the faults. The kernels are given no byte beyond the chunk and its values."""
    faults, values = [], runtime.allocate(len(before))
    runtime.upload(values, before)
    step = DecodeStep(action, values, HostRange(stored, start, len(stored)), faults.append, **sums)
    staging = runtime.allocate(staged_bytes(step))
    ends = [at + size for *_, size, at in Batch([step], staging).reads]
    staging = staging.part(0, max(ends, default=staging.size))
    batch = Batch([step], staging)
    runtime.upload(staging, batch.table.ljust(staging.size - len(stored), b"\xa5") + stored)
    batch.launch(runtime, 0, room or runtime.allocate(0), False)
    batch.report(runtime.download(staging))
    return runtime.download(values), faults


@pytest.mark.parametrize("size", [1, 3, 4, 7, 1020, 1024, 1029, 5003, 33_796, 70_001])
def test_checksums(runtime, size):
    data = b"123456789" if size == 7 else random.Random(size).randbytes(size)
    crc, blank = 0xE3069283 if size == 7 else _core.crc32c(data), bytes(len(data))
    for start in range(4):
        assert on_device(runtime, "copy", data, blank, start=start, crc=crc) == (data, [])
    assert on_device(runtime, "copy", data, blank, crc=crc ^ 4) == (blank, [Fault.checksum])
    assert on_device(runtime, "keep", b"", data, base_crc=crc) == (data, [])
    assert on_device(runtime, "keep", b"", blank, base_crc=crc) == (blank, [Fault.wrong_base])


@cache
def small_golden_chunks():
    """Of each length and first byte one, with its codec and with what its values are at first."""
    found = {}
    for pattern in ("planes_*", "sifted_*", "cut_*", "modelled*", "delta_[lfts]*"):
        for path in sorted(FOLDER.glob(pattern)):
            with hptio.open(path, framework="hptio") as checkpoint:
                for tensor in checkpoint.values():
                    chunks, n = tensor._chunks, tensor._first
                    if 0 < tensor.nbytes <= 40_000 and chunks.codec[n] in (*WEIGHTS, DELTA):
                        stored = chunks.source.read(chunks.offset[n], chunks.size[n])
                        before = bytes(tensor.nbytes)
                        if resolver := chunks.resolvers.get(chunks.codec[n]):
                            before = resolver.counterpart(tensor, n).select(...).tobytes()
                        found[len(stored), stored[0]] = chunks.codec[n], stored, before
    (sparse,) = (case for case in self_check.cases() if case.action == "sparse")
    cut = [each for each in found.values() if each[0] == Codec.cut_weights]
    return [*found.values(), *[(SPARSE, sparse.stored, sparse.base), *cut] * (len(found) // 12)]


def spoilt(rng, stored, before):
    stored = bytearray(stored)
    # Most of what is not plain data lies near the start.
    at = rng.randrange(min(len(stored), rng.choice([8, 64, 512, len(stored), len(stored)])))
    match rng.choice(["flip", "flip", "flip", "byte", "byte", "swap", "cut", "add", "values"]):
        case "flip":
            stored[at] ^= 1 << rng.randrange(8)
        case "byte":
            stored[at] = rng.choice([0, 1, 2, 3, 4, 127, 128, 254, 255])
        case "swap":
            stored[at : at + 2] = stored[at : at + 2][::-1]
        case "cut":
            del stored[rng.randrange(1, len(stored)) :]
        case "add":
            stored.insert(rng.choice([at, len(stored)]), 0)
        case "values":
            before = (before + bytes(8))[: max(1, len(before) + rng.choice([-8, -2, -1, 1, 2, 8]))]
    return bytes(stored), before


def test_a_spoilt_chunk_is_refused_or_decoded_just_as_on_the_host(runtime):
    """The checksum is no help against whoever can make one, so here there is none."""
    rng, room, outcomes = random.Random(0), runtime.allocate(WORKSPACE_BYTES), set()
    for turn in range(100 * SCALE):
        codec, *chunk = rng.choice(small_golden_chunks())
        stored, before = spoilt(rng, *chunk)
        expected = memoryview(bytearray(before))
        damage = _core.fetch_chunks(
            (0, stored), [(0, len(stored), None, DECODINGS[codec], expected)]
        )
        action = "sparse" if codec == SPARSE else "weights"
        sums = {} if codec in WEIGHTS else {"base_crc": _core.crc32c(before)}
        found, faults = on_device(runtime, action, stored, before, room, turn, **sums)
        assert faults == ([Fault.malformed] if damage else []), (turn, damage)
        assert damage or found == expected, turn
        outcomes.add((codec, bool(damage)))
    assert outcomes >= {
        *itertools.product(WEIGHTS, [False, True]),
        (DELTA, False),
        (DELTA, True),
        (SPARSE, True),
    }


def test_the_self_check_has_every_form_and_mode():
    met = set()
    for case in self_check.cases():
        if case.action == "weights" and not case.fault:
            plain_weights.decode(case.stored, len(case.expected), case.base or None, met)
    forms = {tuple(rest) for topic, *rest in met if topic == "form"}
    assert {form[:2] for form in forms} == {(1, 0), (1, 16), (1, 32), (6, 0), (6, 32), (6, 48)}
    assert {form[2] for form in forms} == {1, 2, 4, 8}
    assert {rest[0] for topic, *rest in met if topic == "mode"} == set(range(6))
