from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

from hptio import DType, Tensor
from tests.support import FLOATS, NUMERIC, bits, noise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NARROW = [dtype for dtype in FLOATS if dtype.bits <= 16]


def patterns(dtype):
    return np.arange(2**dtype.bits, dtype=f"u{dtype.bits // 8}").view(dtype.numpy)


def cast(array, dtype, **options):
    return Tensor(array).astype(dtype, **options).numpy()


def assert_same_numbers(found, expected):
    nan = np.isnan(expected)
    assert np.array_equal(np.isnan(found), nan) and bits(found[~nan]) == bits(expected[~nan])


@pytest.mark.parametrize("source", NARROW)
def test_every_narrow_pattern(isa, source):
    values = patterns(source)
    assert bits(cast(values, "float32")) == bits(values.astype(np.float32))
    assert bits(cast(values, source)) == bits(values)
    for target in FLOATS:
        assert_same_numbers(cast(values, target), values.astype(np.float32).astype(target.numpy))


@pytest.mark.parametrize("target", NARROW)
def test_a_sweep_of_float32(isa, target):
    # Every top half, with low halves on and around each kind of tie.
    lows = np.array(
        [0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xFFFF],
        np.uint32,
    )
    ties = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | lows).view(np.float32)
    for values in (ties, noise((500_000,), "float32")):
        assert bits(cast(values, target)) == bits(values.astype(target.numpy))


def neighbours(dtype):
    values = patterns(dtype).astype(np.float64)
    values = np.unique(values[np.isfinite(values) & (values > 0)])
    return values[:-1], values[1:]


@pytest.mark.parametrize("target", NARROW)
def test_float64_is_rounded_once(target):
    low, high = neighbours(target)
    middle = (low + high) / 2
    assert np.array_equal(cast(np.nextafter(middle, 0), target).astype(np.float64), low)
    assert np.array_equal(cast(np.nextafter(middle, np.inf), target).astype(np.float64), high)
    assert bits(cast(middle, target)) == bits(middle.astype(np.float32).astype(target.numpy))


@pytest.mark.parametrize("source", ["int32", "uint32", "int64", "uint64"])
def test_integers_are_rounded_once(source):
    pairs = [
        (int(low), int(high))
        for low, high in zip(*neighbours(DType.bfloat16), strict=True)
        if 2**10 < low < high < np.iinfo(source).max
    ]
    low, high = np.array(pairs, source).T
    middle = low + (high - low) // 2
    assert [Fraction(float(x)) for x in cast(middle - 1, "bfloat16")] == low.tolist()
    assert [Fraction(float(x)) for x in cast(middle + 1, "bfloat16")] == high.tolist()


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", NUMERIC)
def test_every_pair_of_dtypes(source):
    values = np.array([1, 2, 0.5, 3.75, 100, 0, 17] * 11, np.float32).astype(source.numpy)
    values = values[~np.isnan(values)]
    for target in NUMERIC:
        expected = (
            values.astype(np.complex128).real.astype(np.float32)
            if source.kind != "bool"
            else values.astype(np.float32)
        )
        expected = np.minimum(expected, 127) if target == "int8" else expected
        assert bits(cast(values[::-1], target)) == bits(expected[::-1].astype(target.numpy))


@pytest.mark.parametrize("source", [dtype for dtype in NUMERIC if dtype.kind in ("int", "uint")])
def test_integers_wrap_and_widen_as_in_numpy(source):
    values = noise((999,), source)
    for target in NUMERIC:
        if target.storage.name == target:
            assert bits(cast(values, target)) == bits(values.astype(target.numpy))


@pytest.mark.parametrize("target", ["int8", "uint8", "int32", "int64", "uint64"])
def test_floats_beyond_an_integers_range_saturate(target):
    low, high = np.iinfo(target).min, np.iinfo(target).max
    assert cast(np.float32([np.nan, -np.inf, -1e30, 1e30, high, 2.9, -0.9]), target).tolist() == [
        0,
        low,
        low,
        high,
        high,
        2,
        0,
    ]


@pytest.mark.parametrize(
    "target", [dtype for dtype in FLOATS if dtype.bits < 64 and "e8m0" not in dtype]
)
def test_saturation(target):
    most = float(ml_dtypes.finfo(target.numpy).max)
    found = cast(np.array([1e300, -np.inf, 1.5, np.nan]), target, saturate=True).astype(np.float64)
    assert np.array_equal(found, [most, -most, 1.5, np.nan], equal_nan=True)
    assert cast(np.array([2**40, -3]), target, saturate=True).astype(np.float64).tolist() == [
        min(most, 2**40),
        -3,
    ]


def test_saturation_equals_torchs():
    values = patterns(DType.bfloat16).astype(np.float32)
    assert_same_numbers(
        cast(values, "float8_e4m3fn", saturate=True),
        Tensor(torch.from_numpy(values).to(torch.float8_e4m3fn)).numpy(),
    )
