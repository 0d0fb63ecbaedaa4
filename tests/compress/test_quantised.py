"""The codec for GGUF blocks, with the gguf package's quantisers as the oracle."""

import gguf
import numpy as np
import pytest

from hptio import DType
from hptio.compress import codecs
from hptio.compress.codecs import BLOCKS, DecodeError
from hptio.runtime.memory import Scratch
from tests.support.plain import quantised as plain

SIMPLE = [kind for kind in BLOCKS if not kind.endswith("K")]
K_QUANTS = [kind for kind in BLOCKS if kind.endswith("K")]
DTYPES = [dtype.name for dtype in codecs.SOURCE_DTYPES]


def weights(count, dtype="float32", seed=0):
    return np.random.default_rng(seed).normal(0, 0.05, count).astype(DType(dtype).numpy)


def quantise(values, kind):
    return gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[kind]).tobytes()


def _given(values):
    return memoryview(values.view(np.uint8)), DType(values.dtype.name)


def decoded(kind, stored, nbytes, lead, values):
    out = bytearray(nbytes)
    codecs.decode_quantised(kind, memoryview(stored), lead, *_given(values), memoryview(out))
    return out


def round_trip(kind, raw, values, lead=0, met=None):
    """Return the stored chunk, once both decoders have read it."""
    stored = bytes(codecs.encode_quantised(kind, memoryview(raw), lead, *_given(values), Scratch()))
    assert decoded(kind, stored, len(raw), lead, values) == raw
    assert plain.decode(kind, stored, len(raw), lead, values, set() if met is None else met) == raw
    return stored


def test_the_blocks_are_those_of_gguf():
    assert {k: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[k]] for k in plain.TYPES} == BLOCKS


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", SIMPLE)
def test_the_reference_quantiser_is_predicted(isa, kind, dtype):
    values = weights(70_016, dtype)
    values[64:128], values[128:160], values[200:202] = 0, 0.25, (-1, 1)
    assert len(round_trip(kind, quantise(values, kind), values)) < 50


@pytest.mark.parametrize("kind", SIMPLE)
def test_a_quantiser_may_have_read_a_float16_copy(kind):
    values = weights(16_384)
    assert len(round_trip(kind, quantise(values.astype(np.float16), kind), values)) < 50


@pytest.mark.parametrize("kind", K_QUANTS)
def test_codes_follow_from_any_scales(isa, kind):
    """The package only dequantises these, so the source is what random blocks stand for."""
    block, rng = plain.TYPES[kind], np.random.default_rng(0)
    blocks = rng.integers(0, 256, (150, block.nbytes), np.uint8)
    for at in block.halves:
        blocks[:, at : at + 2] = rng.uniform(0.001, 0.002, (150, 1)).astype("f2").view(np.uint8)
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]).ravel()
    scale_bytes = block.nbytes - block.values * block.codes.bits // 8
    # The codes of a group whose factor is 0 are noise, and Q2_K has one in 16.
    assert len(round_trip(kind, blocks.tobytes(), values)) < 150 * (scale_bytes + 15)


@pytest.mark.parametrize("kind", SIMPLE)
def test_a_fine_tune_gains_from_its_base(isa, kind):
    base, met = weights(131_072), set()
    raw = quantise(base + weights(base.size, seed=1) / 100, kind)
    assert len(round_trip(kind, raw, base, met=met)) < 0.35 * len(raw)
    assert ("quantised flag", 4, True) in met


def test_a_long_list_of_misses_is_entropy_coded():
    values, met = weights(400_000), set()
    changed = values.copy()
    changed[::640] = 1
    round_trip("Q4_0", quantise(changed * 1.001, "Q4_0"), values, met=met)
    assert ("list", 1) in met


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", BLOCKS)
def test_any_bytes_over_any_values(isa, kind, dtype):
    rng, (per_block, nbytes), numpy = np.random.default_rng(0), BLOCKS[kind], DType(dtype).numpy
    for lead, count, trail in (0, 0, 0), (5, 0, 0), (0, 0, 7), (1, 1, 0), (17, 37, nbytes - 1):
        values = np.frombuffer(rng.bytes(count * per_block * numpy.itemsize), numpy).copy()
        odd = np.array([np.nan, np.inf, -np.inf, -0.0, 1e-40, 1e-7, 65504], np.float32)
        values[: values.size // 3] = rng.choice(odd, values.size // 3)
        size = lead + count * nbytes + trail
        for raw in rng.bytes(size), bytes(size), b"\xff" * size:
            round_trip(kind, raw, values, lead)


@pytest.mark.parametrize("noise", [0, 0.05])
def test_damage_is_an_error_or_other_bytes(noise):
    values = weights(4096)
    raw = quantise(values + noise * weights(4096, seed=1), "Q5_1")
    stored, rng = round_trip("Q5_1", raw, values), np.random.default_rng(0)
    for bad in stored[:-1], stored + b"\0", b"", b"\x08" + stored[1:]:
        with pytest.raises(DecodeError):
            decoded("Q5_1", bad, len(raw), 0, values)
    for lead, given in (0, values[:-32]), (1, values), (len(raw) + 1, values[:0]):
        with pytest.raises(DecodeError, match="do not fit"):
            decoded("Q5_1", stored, len(raw), lead, given)
    refused = 0
    for at in rng.integers(0, len(stored), 200):
        damaged = bytearray(stored)
        damaged[at] ^= 1 << rng.integers(8)
        try:
            decoded("Q5_1", damaged, len(raw), 0, values)
        except DecodeError:
            refused += 1
    assert refused > 20
