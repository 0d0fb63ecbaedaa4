import functools
import itertools
import math
import operator
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from hptio import DType, Tensor, ops
from hptio.tensor.dtype import promote
from tests.support import NUMERIC, arrays, bits, noise, views, weights

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ORDERED = {"bool", "int", "uint", "float"}
EVERY, SIGNABLE, INTEGER = (
    ORDERED | {"complex"},
    {"int", "uint", "float", "complex"},
    {"int", "uint"},
)
# For each operation: the kinds that it takes, and its error in units in the last place.
BINARY = {
    **dict.fromkeys(["add", "multiply", "equal", "not_equal", "divide"], (EVERY, 0)),
    **dict.fromkeys(
        ["minimum", "maximum", "less", "less_equal", "greater", "greater_equal"], (ORDERED, 0)
    ),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], (INTEGER | {"bool"}, 0)),
    **dict.fromkeys(["left_shift", "right_shift"], (INTEGER, 0)),
    "subtract": (SIGNABLE, 0),
    "remainder": (INTEGER | {"float"}, 0),
    "pow": (EVERY, 3),
    "hypot": (ORDERED, 3),
    "log": (EVERY, 3),
}
UNARY = {
    **dict.fromkeys(["abs", "isnan", "isinf", "sqrt"], (EVERY, 0)),
    **dict.fromkeys(["floor", "ceil"], (ORDERED, 0)),
    **dict.fromkeys(["exp", "log", "sin", "cos", "tanh"], (EVERY, 3)),
    **dict.fromkeys(["log1p", "erf"], (ORDERED, 3)),
    "negative": (SIGNABLE, 0),
    "bitwise_not": (INTEGER | {"bool"}, 0),
}
FLOAT_OUT = {"divide", "pow", "hypot", "log", "exp", "log1p", "sqrt", "sin", "cos", "tanh", "erf"}


def expected_promotion(a, b):
    a, b = (DType.float32 if "float8" in dtype else dtype for dtype in (a, b))
    try:
        return DType(torch.promote_types(a.torch, b.torch))
    except RuntimeError:
        return (
            None
            if "uint64" in (a, b) and "int" in (a.kind, b.kind)
            else DType(np.promote_types(a.numpy, b.numpy))
        )


def sample(dtype, seed):
    rng = np.random.default_rng(seed)
    if dtype.kind == "complex":
        return (rng.standard_normal(96) + 1j * rng.standard_normal(96)).astype(dtype.numpy)
    if dtype.kind == "float":
        special = np.array([0, -0.0, 1, -1, 2, 10, np.inf, -np.inf, np.nan]).repeat(2)
        values = np.concatenate(
            [special, rng.standard_normal(46) * 4, rng.integers(-3, 4, 32)]
        ).astype(dtype.numpy)
    else:
        extremes = (
            [0, 1] if dtype == "bool" else [np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max]
        )
        small = rng.integers(-2, 70, 30), rng.integers(-1, 3, 32)
        values = np.concatenate(
            [
                np.array(extremes * 2, dtype.numpy),
                noise((30,), dtype, seed),
                *(s.astype(dtype.numpy) for s in small),
            ]
        )
    return rng.permutation(values)


def oracle(name, dtype, operands, exact):
    """NumPy on the promoted operands: in float32 for half types, and wider where it is inexact."""
    operands = [
        operand.astype(np.float32).astype(dtype.numpy)
        if DType(operand.dtype).bits == 8 and "float" in operand.dtype.name
        else operand.astype(dtype.numpy)
        for operand in operands
    ]
    if dtype.kind == "float":
        operands = [
            operand.astype(np.promote_types(operand.dtype, np.float32) if exact else np.longdouble)
            for operand in operands
        ]
    if name == "erf":
        result = torch.erf(torch.from_numpy(operands[0].astype(np.float64))).numpy()
    elif name == "log" and len(operands) == 2:
        result = np.log(operands[0]) / np.log(operands[1])
    else:
        result = getattr(np, name)(*operands)
    if result.dtype.kind == "f" and dtype.kind == "float":
        return result.astype(np.float64).astype(dtype.numpy)
    return result


def assert_close(found, expected, ulps, context):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), context
    if found.dtype.kind in "biu":
        assert np.array_equal(found, expected), context
        return
    is_complex = found.dtype.kind == "c"
    spacing = np.abs(np.spacing(np.abs(expected))).astype(np.float64)
    found, expected = (
        each.astype(np.complex128 if is_complex else np.float64) for each in (found, expected)
    )
    close = (found == expected) | (np.isnan(found) & np.isnan(expected))
    if is_complex:
        # Poles and overflow are left to the C library, and extreme powers are ill-conditioned.
        close |= (
            ~np.isfinite(expected) | ~np.isfinite(found) | (np.abs(np.log(np.abs(expected))) > 10)
        )
    assert (close | (np.abs(found - expected) <= (256 if is_complex else ulps) * spacing)).all(), (
        context
    )


def check(name, kinds, ulps, *dtypes):
    operands = [sample(dtype, seed) for seed, dtype in enumerate(dtypes)]
    dtype = expected_promotion(dtypes[0], dtypes[-1])
    if dtype is None or dtype.kind not in kinds:
        with pytest.raises(TypeError):
            getattr(ops, name)(*operands)
        return
    if name in FLOAT_OUT and dtype.kind not in ("float", "complex"):
        dtype = DType.float32
    ulps = 2 if name == "abs" and dtype.kind == "complex" else ulps
    assert_close(
        getattr(ops, name)(*operands).numpy(),
        oracle(name, dtype, operands, not ulps),
        ulps,
        (name, *dtypes),
    )


def test_promotion_is_torchs_or_else_numpys():
    for a, b in itertools.product(NUMERIC, repeat=2):
        if expected := expected_promotion(a, b):
            assert promote(a, b) is promote(b, a) is expected


@pytest.mark.parametrize("name", BINARY)
def test_binary_operations_on_every_pair_of_dtypes(name):
    for pair in itertools.product(NUMERIC, repeat=2):
        check(name, *BINARY[name], *pair)


@pytest.mark.parametrize("name", UNARY)
def test_unary_operations_on_every_dtype(isa, name):
    for dtype in NUMERIC:
        check(name, *UNARY[name], dtype)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float32", "float64", "complex64"]
)
@pytest.mark.parametrize("number", [True, 3, 0.1, 2j])
def test_python_numbers_as_in_torch(dtype, number):
    tensor = Tensor(torch.arange(1, 70).to(DType(dtype).torch))
    if dtype == "float16" and number == 2j:
        assert (tensor * number).dtype == "complex64"
        return
    for apply in (operator.mul, operator.eq):
        assert (
            bits(apply(tensor, number))
            == bits(apply(number, tensor))
            == bits(Tensor(apply(tensor.torch(), number)))
        )


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "mod",
        "pow",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
    ],
)
def test_operators(name):
    apply, a, b = getattr(operator, name), np.arange(1, 5), np.array([3, 2, 1, 2])
    for left, right in ((Tensor(a), Tensor(b)), (Tensor(a), 2), (2, Tensor(b)), (a, Tensor(b))):
        result = apply(left, right)
        assert isinstance(result, Tensor) and np.allclose(
            result, apply(np.asarray(left), np.asarray(right))
        )
    if in_place := getattr(operator, f"i{name.rstrip('_')}", None):
        target = a.astype(np.float32 if name in ("truediv", "pow") else np.int8)
        in_place(Tensor(target), 2)
        assert np.allclose(target, apply(a, 2))


def test_numbers_out_of_range():
    with pytest.raises(OverflowError):
        Tensor(np.uint8([1])) + 300
    assert (Tensor(np.uint8([1])) > -1).item() is True
    assert ops.log(np.float64([1000, 8]), np.float64([10, 2])).numpy().tolist() == [3, 3]


@settings(max_examples=200)
@given(mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=40, max_dims=3), st.data())
def test_broadcasting_and_views(shapes, data):
    a, b, c = (
        data.draw(views(arrays([DType.int16], st.just(shape)))) for shape in shapes.input_shapes
    )
    try:
        expected = np.where(c > 0, a - b, a)
    except ValueError:
        with pytest.raises(ValueError):
            ops.where(ops.greater(c, 0), ops.subtract(a, b), a)
    else:
        assert bits(ops.where(ops.greater(c, 0), ops.subtract(a, b), a)) == bits(expected)


def test_large_strided_operands_and_targets():
    a, b = weights((2100, 1100)), weights((1100, 2100), seed=1).astype(">f4")
    assert bits(Tensor(a) * b.T) == bits(a * b.T)
    expected, target = b + a.T, Tensor(b)
    target += a.T
    assert bits(b) == bits(expected)


def test_in_place_with_overlap():
    array = np.arange(9000).reshape(3, 3000)
    tensor, expected = Tensor(array), array.copy()
    for each in (tensor, expected):
        each[:, 1:] += each[:, :-1]
        each -= each[0, 1]
        each[::-1] = each
        each[1, ::2] = 7
    assert bits(array) == bits(expected)
    with pytest.raises(TypeError, match="float32 result"):
        tensor /= 2
    with pytest.raises(ValueError, match="read-only"):
        tensor.broadcast_to((2, 3, 3000))[0] = 1


@pytest.mark.parametrize("dtype", NUMERIC)
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_take(dtype, axis):
    table, indices = noise((5, 4, 3), dtype).transpose(1, 0, 2), np.int8([[0, -3], [2, 2]])
    assert bits(ops.take(table, indices, axis)) == bits(np.take(table, indices, axis))


@pytest.mark.parametrize("indices", [[6], [-7], [2**62], np.uint64([2**64 - 1]), [-(2**63)]])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_indices_out_of_range(indices, axis):
    with pytest.raises(IndexError):
        ops.take(np.ones((2, 3)), indices, axis)


@pytest.mark.parametrize("axis", [None, 0])
def test_no_index_is_in_the_range_of_an_empty_tensor(axis):
    with pytest.raises(IndexError):
        ops.take(np.ones((0, 3)), [0], axis)


@pytest.mark.parametrize("dtype", NUMERIC)
@pytest.mark.parametrize("size", [1, 17, 1025, 2_200_000])
def test_reductions(dtype, size):
    array = np.random.default_rng(0).integers(1, 4, size).astype(np.float32).astype(dtype.numpy)
    wide, total = array.astype(np.complex128).real, ops.sum(array)
    expected = (
        expected_promotion(dtype, dtype)
        if dtype.kind in ("float", "complex") or dtype == "uint64"
        else DType.int64
    )
    assert bits(total) == bits(np.array(wide.sum()).astype(expected.numpy))
    if dtype.kind != "complex":
        assert (ops.min(array).item(), Tensor(array).max().item()) == (wide.min(), wide.max())


def test_reductions_of_nan_and_of_nothing():
    array = np.arange(5000.0)
    array[3001] = np.nan
    assert all(math.isnan(reduce(array)) for reduce in (ops.sum, ops.min, ops.max))
    assert ops.sum(np.ones((2, 0))).item() == 0
    with pytest.raises(ValueError, match="empty"):
        ops.max(np.ones(0))


def in_the_documented_order(combine, values):
    """Blocks of 1,024 elements, each by 16 running totals and then its leftovers."""
    if len(values) > 1024:
        blocks = np.split(values, range(1024, len(values), 1024))
        partials = [in_the_documented_order(combine, block) for block in blocks]
        return in_the_documented_order(combine, np.array(partials))
    whole = len(values) // 16 * 16
    lanes = functools.reduce(combine, values[:whole].reshape(-1, 16)) if whole else []
    return functools.reduce(combine, [*lanes, *values[whole:]])


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16, DType.float32, DType.float64])
@pytest.mark.parametrize("size", [7, 64, 1024, 3000])
def test_reductions_of_floats_keep_their_order(isa, dtype, size):
    rng = np.random.default_rng(size)
    combining = {
        ops.sum: np.add,
        ops.min: lambda a, b: np.where((a < b) | (a != a), a, b),
        ops.max: lambda a, b: np.where((a > b) | (a != a), a, b),
    }
    spread = rng.standard_normal(size) * 10.0 ** rng.integers(-12, 3, size)
    samples = [spread, abs(spread), rng.choice([0.0, -0.0, 1], size), rng.choice([0.0, 1], size)]
    samples += [np.where(np.arange(size) == 5, odd, spread) for odd in (np.inf, np.nan)]
    for each, sign, reduce in itertools.product(samples, (1, -1), combining):
        array = (each if sign > 0 else -each).astype(dtype.numpy)
        expected = in_the_documented_order(combining[reduce], array.astype(np.float64))
        assert bits(reduce(array)) == bits(ops.cast(np.array(expected), dtype))


def test_a_plan_is_not_shared_by_numbers_that_only_compare_equal():
    flags, one = Tensor([True]), Tensor([1.0])
    assert [(flags + number).dtype for number in (True, 1, 1.0)] == ["bool", "int64", "float32"]
    assert [(one / zero).item() for zero in (0.0, -0.0)] == [math.inf, -math.inf]


def test_a_plan_keeps_no_tensor():
    for value in (1.0, 2.0):
        array = np.full(5000, value)
        tensor, alive = Tensor(array), weakref.ref(array)
        tensor += tensor
        assert (tensor * tensor).sum().item() == 20_000 * value**2
        del array, tensor
        assert alive() is None
