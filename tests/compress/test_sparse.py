"""The codec for sparse changes. tests/native has its kernels and its fuzzing under sanitisers."""

import numpy as np
import pytest

import hptio
from hptio import DType
from hptio.runtime import _core
from hptio.storage.fetch import AS_SPARSE
from tests.support import assert_same, chunk_ranges, noise, saved, using_isa, weights
from tests.support.faults import SCALE
from tests.support.plain import sparse
from tests.support.steps import SPARSE, codecs_in, stepped


def entropy_bytes(new, old, mantissa_bits):
    """Of the differences, given the base's exponent."""
    old, new = old.view(np.uint16).ravel(), new.view(np.uint16).ravel()
    exponents, total = (old & 0x7FFF) >> mantissa_bits, 0
    for exponent in np.unique(exponents):
        counts = np.unique((new - old)[exponents == exponent], return_counts=True)[1]
        total -= (counts * np.log2(counts / counts.sum())).sum()
    return total / 8


@pytest.mark.parametrize(
    ("dtype", "mantissa_bits", "size"), [("bfloat16", 7, 3e-6), ("float16", 10, 5e-7)]
)
def test_a_step_costs_about_its_entropy_and_every_kernel_agrees(isa, dtype, mantissa_bits, size):
    old = weights((1031, 577), dtype)
    data = saved(new := stepped(old, size=size), base=old)
    assert codecs_in(data) == {SPARSE}
    assert len(data) < 1.3 * entropy_bytes(new, old, mantissa_bits)
    assert_same(hptio.load(data, base=old), new)
    with hptio.open(data, base=old) as checkpoint:
        assert_same(checkpoint[""][900:920, 3], new[900:920, 3])
    with using_isa("scalar"):
        assert saved(new, base=old, threads=1) == data


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_any_bits_may_change_to_any_others(dtype):
    old = noise((200_001,), dtype)
    new, places = old.copy(), np.r_[0:30_000:31, 199_000:200_001:8]
    new[places] = noise(places.shape, dtype, seed=1)
    data = saved(new, base=old)
    assert codecs_in(data) == {SPARSE}
    assert_same(hptio.load(data, base=old), new)
    ((start, end),) = chunk_ranges(data)
    assert sparse.decode(data[start:end], old.tobytes(), set()) == new.tobytes()


def test_only_a_sparse_delta_needs_the_codec():
    old = weights((300, 400), "bfloat16")
    one_changed = old.copy()
    one_changed[5, 5] = 1
    all_by_one = (old.view(np.uint16) + 1 + noise(old.shape, "bool")).view(old.dtype)
    for new in (stepped(old, size=2e-4), all_by_one, one_changed):
        assert codecs_in(saved(new, base=old)) == {6}
    assert codecs_in(saved(stepped(old), base=old, compress="weights")) == {6}


def test_a_chunk_with_a_right_checksum_and_wrong_content_is_refused_or_read_as_specified(isa):
    old = weights(20_000, "bfloat16")
    new = stepped(old)
    new[::300] = DType.bfloat16.numpy.type(1)
    data = saved(new, base=old)
    ((start, end),) = chunk_ranges(data)
    assert codecs_in(data) == {SPARSE}
    rng, refused, rounds = np.random.default_rng(0), 0, 150 * SCALE
    for _ in range(rounds):
        stored, out = bytearray(data[start:end]), bytearray(old.tobytes())
        at = rng.integers(min(len(stored), 1 << rng.integers(3, 12)))
        stored[at] ^= 1 << rng.integers(8)
        if rng.random() < 0.1:
            del stored[at + 1 :]
        if _core.fetch_chunks((0, stored), [(0, len(stored), None, AS_SPARSE, memoryview(out))]):
            refused += 1
        else:
            assert out == sparse.decode(bytes(stored), old.tobytes(), set())
    assert rounds / 2 < refused < rounds
