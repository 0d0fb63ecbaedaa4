import gzip
import zlib
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import hptio
from hptio import Compress, CorruptError, Savable
from hptio.compress.codecs import WEIGHTS, Codec
from hptio.runtime import _core
from tests.support import MIB, assert_same, chunk_ranges, index_of, noise, plain, saved, weights

DECODERS = {
    "none": bytes,
    "gzip": gzip.decompress,
    "zlib": zlib.decompress,
    "deflate": lambda data: zlib.decompress(data, -15),
    "zstd": zstandard.decompress,
}


@pytest.mark.parametrize("algo", DECODERS)
@pytest.mark.parametrize(("endian", "order"), [("little", "<"), ("big", ">")])
@pytest.mark.parametrize("code", ["f4", "i2", "c16"])
def test_chunks_open_with_standard_decoders(algo, endian, order, code):
    array = (np.arange(3 * MIB // 2 // np.dtype(code).itemsize) % 1000).astype(code)
    data = saved(array, compress=Compress(algo, endian=endian))
    chunks = [DECODERS[algo](data[start:end]) for start, end in chunk_ranges(data)]
    assert list(map(len, chunks)) == [MIB, MIB // 2]
    assert b"".join(chunks) == array.astype(order + code).tobytes()


def test_uncompressed_tensors_are_aligned_and_contiguous():
    tree = [noise((size,), "uint8", size) for size in (33, 2 * MIB + 1, 77)]
    data = saved(tree, compress="none")
    assert [data.index(array.tobytes()) % 64 for array in tree] == [0, 0, 0]


def test_each_setting_is_inherited_on_its_own():
    @dataclass
    class Inner:
        inherits: np.ndarray
        algo: Annotated[np.ndarray, Compress("GZIP")]
        level: Annotated[np.ndarray, Compress(level=2)] | None
        items: list[Annotated[np.ndarray, Compress("none", endian="native")]]

    @dataclass
    class Outer(Savable):
        inner: Annotated[Inner, Compress("zstd", level=19)]
        plain: np.ndarray
        tied: Annotated[np.ndarray, Compress("zlib")]

    a, b, c, d, e = (weights(9, seed=seed) for seed in range(5))
    outer = Outer(Inner(a, b, c, [d]), e, e)
    data = saved(outer, compress=Compress(endian="big"))
    meta = Outer.read_meta(data)
    found = [
        meta.inner.inherits,
        meta.inner.algo,
        meta.inner.level,
        meta.inner.items[0],
        meta.plain,
        meta.tied,
    ]
    assert [(each.algo, each.level, each.endian) for each in found] == [
        ("zstd", 19, "big"),
        ("gzip", 9, "big"),
        ("zstd", 2, "big"),
        ("none", 0, "little"),
        ("auto", 1, "big"),
        ("auto", 1, "big"),
    ]
    assert_same(Outer.load(data), outer)


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "lz4"},
        {"algo": "gzip", "level": 10},
        {"algo": "auto", "level": 0},
        {"endian": "middle"},
        {"level": 1.5},
    ],
)
def test_a_bad_setting_fails_where_it_is_written(options):
    with pytest.raises((ValueError, TypeError), match=list(options)[-1]):
        Compress(**options)


def exponent_bound(array, mantissa_bits):
    """The size, in bits a value, if only the exponents were coded and perfectly so."""
    width = array.itemsize * 8
    exponents = (array.view(f"u{array.itemsize}") << 1) >> (mantissa_bits + 1)
    shares = np.unique(exponents, return_counts=True)[1] / array.size
    return min(width, mantissa_bits + 1 - (shares * np.log2(shares)).sum())


@pytest.mark.parametrize(
    ("dtype", "mantissa_bits", "slack"),
    [
        ("bfloat16", 7, 0.08),
        ("float16", 10, 0.08),
        ("float32", 23, 0.08),
        ("float64", 52, 0.5),
        ("float8_e4m3fn", 3, 0.08),
        ("float8_e5m2", 2, 0.12),
    ],
)
def test_weights_come_close_to_the_entropy(dtype, mantissa_bits, slack):
    array = (weights(500_000) * 500).astype(hptio.DType(dtype).numpy)
    assert (
        8 * len(saved(array, compress="weights")) / array.size
        < exponent_bound(array, mantissa_bits) + slack
    )


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
def test_constant_bits_cost_nothing(half):
    narrow = weights(500_000, half)
    assert len(saved(narrow.astype(np.float32), compress="weights")) < 1.015 * len(
        saved(narrow, compress="weights")
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(700, 1001), (20_000, 3, 3, 4), (9, 70_000)])
def test_level_9_learns_the_scale_of_rows_and_columns(isa, dtype, shape):
    random = np.random.default_rng(0)
    flat = random.normal(size=(shape[0], np.prod(shape[1:])))
    flat *= 2 ** random.uniform(-4, 4, (shape[0], 1)) * 2 ** random.uniform(-1, 1, flat.shape[1])
    array = (flat * (1 + 1j) if dtype == "complex64" else flat).astype(hptio.DType(dtype).numpy)
    array = array.reshape(shape)
    fast, small = (saved(array, compress=Compress("weights", level=level)) for level in (1, 9))
    assert_same(hptio.load(small), array)
    assert 8 * (len(fast) - len(small)) / array.size > (0.05 if shape[0] == 9 else 0.5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_level_9_keeps_every_bit_pattern(isa, dtype):
    scales = 2.0 ** (np.arange(500) % 8)
    array = (weights(500_000).reshape(500, -1) * scales[:, None]).astype(hptio.DType(dtype).numpy)
    array.reshape(-1)[:65536] = np.arange(65536, dtype=np.uint16).view(array.dtype)
    data = saved(array, compress=Compress("weights", level=9))
    assert data[chunk_ranges(data)[0][0]] == 32 + 2
    assert_same(hptio.load(data), array)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8", "int32"])
def test_level_9_codes_bytes_within_a_third_of_a_point_of_their_entropy(isa, dtype):
    narrow = hptio.DType("int8" if dtype == "int32" else dtype).numpy
    raw = np.random.default_rng(0).normal(0, 25, MIB + 400_004).clip(-127, 127).astype(narrow)
    shares = np.unique(raw.view(np.uint8), return_counts=True)[1] / raw.size
    array = raw.view(hptio.DType(dtype).numpy)
    data = saved(array, compress=Compress(level=9))
    assert len(data) / raw.size < -(shares * np.log2(shares)).sum() / 8 + 0.003
    assert_same(hptio.load(data), array)
    # Planes load faster, and a GPU decodes them.
    assert set(index_of(saved(array))[1]["chunks"]["codec"]) <= set(WEIGHTS)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8", "float16"])
@pytest.mark.parametrize("count", [20_001, 70_001])
def test_noisy_bits_are_cut_off_narrow_values(isa, tmp_path, dtype, count):
    array = np.random.default_rng(0).normal(0, 25, count).astype(hptio.DType(dtype).numpy)
    hptio.save(array, path := tmp_path / "a.hpt")
    assert plain.read_file(path, met := set()).tree.data == array.tobytes()
    assert ("codec", Codec.cut_weights, "little") in met
    assert_same(hptio.load(path), array)
    assert path.stat().st_size < len(saved(array, compress=Compress(level=9))) + count / 40


def test_bits_are_not_cut_off_where_the_rest_would_code_badly():
    """Two common symbols and a rare one take a bit and a half."""
    random = np.random.default_rng(0)
    array = random.integers(0, 32, MIB, np.uint8) * 8
    array[random.integers(0, MIB, 300)] = 1
    assert 8 * len(saved(array)) / MIB < 5.1


@pytest.mark.parametrize("kind", ["distant repeats", "few values"])
def test_level_9_finds_what_only_zstd_can_use(kind):
    array = weights(MIB // 4)
    if kind == "few values":
        array = np.random.default_rng(0).choice(array[:200], array.size)
    else:
        array[100_000:180_000] = array[:80_000]
    sizes = [len(saved(array, compress=Compress(algo, level=9))) for algo in ("auto", "weights")]
    assert sizes[0] < 0.9 * sizes[1]


@pytest.mark.parametrize("kind", ["distant repeats", "short period"])
def test_the_default_gives_zstd_the_integers_that_repeat(kind):
    array = np.random.default_rng(0).normal(0, 25, MIB).astype(np.int8)
    array[300_000:600_000] = np.resize(array[: 50 if kind == "short period" else None], 300_000)
    assert len(saved(array)) < 0.8 * len(saved(array, compress="weights"))


def test_a_few_values_among_zeros_cost_little():
    array = weights(500_000, "bfloat16") * (np.random.default_rng(0).random(500_000) < 0.01)
    array[array == 0] = 0
    data = saved(array, compress="weights")
    assert len(data) < 0.025 * array.nbytes
    assert_same(hptio.load(data), array)


def test_auto_picks_per_chunk_and_never_expands():
    mask = np.tril(np.ones((512, 512), np.float32)).ravel()
    data = saved(np.concatenate([weights(MIB // 4), mask, noise((MIB // 4,), "float32")]))
    sizes = [end - start for start, end in chunk_ranges(data)]
    assert sizes[0] < 0.84 * MIB and sizes[1] < 0.01 * MIB and sizes[2] == MIB


def bitwise_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def test_crc32c(isa):
    assert _core.crc32c(b"123456789") == 0xE3069283
    data = noise((21_000,), "uint8").tobytes()
    for size in (0, 1, 7, 8, 9, 255, 256, 257, 511, 512, 4351, 4352, 4353, 7935, 7936, 20_999):
        assert _core.crc32c(data[1 : 1 + size]) == bitwise_crc32c(data[1 : 1 + size])


@pytest.mark.parametrize(
    "compress", ["weights", Compress("weights", level=9), "zstd", "gzip", "deflate"]
)
@given(st.data())
def test_decoders_survive_damage_without_checksums(isa, compress, data):
    array = weights(data.draw(st.sampled_from([300, 5000])), "bfloat16")
    file = bytearray(saved(array, compress=compress))
    ((start, end),) = chunk_ranges(file)
    for at in data.draw(
        st.lists(
            st.integers(start, end - 1) | st.integers(start, start + 8), min_size=1, max_size=4
        )
    ):
        file[at] = data.draw(st.integers(0, 255))
    try:
        assert hptio.load(file, verify=False).shape == array.shape
    except CorruptError as error:
        assert "chunk" in str(error)


@pytest.mark.parametrize(("level", "form"), [(1, 16), (9, 32)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_the_specification_describes_the_weights_codec(tmp_path, dtype, level, form):
    values = weights((141, 501), "float64") * 2 ** (np.arange(141)[:, None] % 19 / 3)
    changed = values + weights(values.shape, seed=1) / 50
    met, base = set(), None
    for name, array in [("base.hpt", values), ("delta.hpt", changed)]:
        array, path = array.astype(hptio.DType(dtype).numpy), tmp_path / name
        hptio.save(array, path, compress=Compress("weights", level=level), base=base)
        assert plain.read_file(path, met).tree == plain.Tensor(dtype, array.shape, array.tobytes())
        base = path
    assert {
        ("form", 1, form, array.itemsize),
        ("form", 6, 32 if level == 9 else 48, array.itemsize),
    } <= met


@pytest.mark.parametrize("level", [1, 9])
def test_a_base_never_makes_a_chunk_larger(tmp_path, level):
    base = weights((4, MIB // 2)).astype(hptio.DType.bfloat16.numpy)
    moves = weights(base.shape, seed=1) * np.array([[0.02], [0.5], [1], [30]])
    tuned = (base + moves).astype(base.dtype)
    hptio.save(base, tmp_path / "base.hpt")
    sizes, compress = [], Compress("weights", level=level)
    for over in (None, tmp_path / "base.hpt"):
        hptio.save(tuned, tmp_path / "tuned.hpt", base=over, compress=compress)
        sizes.append([b - a for a, b in chunk_ranges((tmp_path / "tuned.hpt").read_bytes())])
    alone, delta = np.array(sizes)
    assert delta[0] < 0.7 * alone[0] and (delta <= alone).all() and delta[-1] == alone[-1]
