"""The transcendental functions over the whole range of floats, against wider arithmetic."""

import itertools

import numpy as np
import pytest
import torch

from hptio import ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ORACLES = {
    "erf": lambda x: torch.erf(torch.from_numpy(x)).numpy(),
    "log_base": lambda x, base: np.log(x) / np.log(base),
}


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 2, 3, 4, 20, 1e6, info.max]
    sizes += [2.0**power for power in (22, 23, 24, 28)]
    sizes += [np.log(each) for each in (info.max, info.tiny, info.smallest_subnormal)]
    sizes = np.array([*sizes, np.inf, np.nan], dtype)
    near = np.concatenate([sizes, np.nextafter(sizes, np.inf), np.nextafter(sizes, -np.inf)])
    return np.concatenate([near, -near])


def scattered(dtype, seed, size=40_000):
    """Any bits, usual sizes, sizes that overflow `exp`, whole numbers, and numbers around 1."""
    rng = np.random.default_rng(seed)
    parts = [
        np.frombuffer(rng.bytes(size * np.dtype(dtype).itemsize), dtype),
        rng.standard_normal(size) * 2,
        rng.uniform(-1.2, 1.2, size) * np.log(np.finfo(dtype).max),
        rng.integers(-40, 40, size),
        1 + rng.standard_normal(size) * 10.0 ** rng.integers(-7, 0, size),
        rng.integers(-700_000, 700_000, size) * (np.pi / 2),
    ]
    return rng.permutation(np.concatenate(parts, dtype=dtype))


def check(name, ulps, *operands):
    dtype = operands[0].dtype
    found = getattr(ops, name.removesuffix("_base"))(*operands).numpy()
    wider = np.float64 if dtype == np.float32 else np.longdouble
    oracle = ORACLES.get(name) or getattr(np, name)
    expected = oracle(*(each.astype(wider) for each in operands)).astype(dtype)
    is_nan = np.isnan(expected)
    assert np.array_equal(np.isnan(found), is_nan)
    found, expected = found[~is_nan], expected[~is_nan]
    assert np.array_equal(np.signbit(found), np.signbit(expected))
    # Neighbouring floats have neighbouring bits, up to infinity.
    whole = f"i{dtype.itemsize}"
    assert np.abs(found.view(whole) - expected.view(whole)).max(initial=0) <= ulps


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *itertools.product(["exp", "log", "log1p", "tanh"], ["float32", "float64"]),
        *itertools.product(["erf", "sin", "cos"], ["float32"]),
    ],
)
def test_functions_of_one_operand(isa, name, dtype):
    check(name, 3, np.concatenate([edges(dtype), scattered(dtype, 0)]))


@pytest.mark.parametrize(
    ("name", "ulps"), [("pow", 1), ("hypot", 1), ("log_base", 1), ("remainder", 0)]
)
def test_functions_of_two_operands(isa, name, ulps):
    # NumPy and C libraries differ on 1 to the power of a signalling NaN.
    a, b = (scattered("float32", seed) * 1 for seed in (1, 2))
    check(name, ulps, a, b)
    check(name, ulps, *np.meshgrid(edges("float32"), edges("float32")))
    for number in np.float32([-3, 0.5, 1.7, 10]):
        check(name, ulps, a, np.array(number))


def test_results_that_floats_hold_are_exact(isa):
    base, power = np.meshgrid(np.float32([-7, -2, 2, 3, 10]), np.arange(9, dtype=np.float32))
    exact = (base.astype(int) ** power.astype(int)).astype(np.float32)
    assert np.array_equal(ops.pow(base, power), exact)
    assert np.array_equal(ops.log(abs(exact), abs(base)), power)
    x = scattered("float32", 3)
    assert np.array_equal(ops.pow(x, 2), x * x, equal_nan=True)
    assert ops.tanh(np.float32([10, np.inf])).numpy().tolist() == [1, 1]
    assert ops.erf(np.float32([4, np.inf])).numpy().tolist() == [1, 1]
