"""Fused functions that cover the GPU back end in few kernels, since each must be compiled."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from hptio import DType, Tensor, ops
from hptio.tensor.dtype import compute_dtype
from tests.support import NUMERIC, noise, weights
from tests.support.control_flow import PROGRAMS

UNARY = "negative abs floor ceil sqrt bitwise_not isnan isinf".split()  # noqa: SIM905
BINARY = """add subtract multiply divide remainder minimum maximum bitwise_and bitwise_or
bitwise_xor left_shift right_shift equal not_equal less less_equal greater
greater_equal""".split()  # noqa: SIM905
SPECIAL = [
    0,
    -0.0,
    1,
    -1,
    2,
    0.5,
    -2.5,
    7,
    8,
    63,
    64,
    127,
    -128,
    255,
    448,
    464,
    65504,
    65520,
    1e-40,
]
SPECIAL += [2**31, -(2**31), 2**63, -(2**63), 2**64, 1e38, 1e300, np.inf, -np.inf, np.nan]
# These round wrongly if they go through float32 to a half type.
SPECIAL += [1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40, 2**40 + 2**32 + 1]


class Case(NamedTuple):
    function: object
    #: Arrays go to the device. A `Tensor` stays on the host.
    arguments: list
    exact: bool = True


def awkward(dtype, size=400, seed=0):
    """Edge values and any bits."""
    edges = Tensor(np.array(SPECIAL, float)).astype(dtype).numpy()
    picked = np.random.default_rng(seed).choice(edges, size // 2 - len(edges))
    return np.concatenate([edges, picked, noise((size - size // 2,), dtype, seed)])


def stacked(rows, results):
    """One kernel for many results: row k of the output is result k."""
    out = results[0]
    for row, result in enumerate(results[1:], 1):
        out = ops.where(rows == row, result, out)
    return out


def rows(count):
    return np.arange(count, dtype=np.int8)[:, None]


def casts_to(dtype):
    def function(rows, sources):
        return stacked(rows, [each.astype(dtype) for each in sources]).astype(dtype)

    return Case(function, [rows(len(NUMERIC)), [awkward(source) for source in NUMERIC]])


def arithmetic_in(dtype):
    left_out = ["divide", "sqrt", "abs"] if dtype.kind == "complex" else []

    def function(rows, a, b):
        results = []
        for name in UNARY + BINARY:
            with suppress(TypeError):  # Not defined for this dtype.
                result = getattr(ops, name)(*((a,) if name in UNARY else (a, b)))
                if name not in left_out and result.dtype in (dtype, DType.bool):
                    results.append(result)
        return stacked(rows, results)

    a, b = awkward(dtype), awkward(dtype, seed=1)[::-1].copy()
    b[:200] = np.random.default_rng(2).permutation(a[:200])
    if dtype.kind == "complex":
        a.imag[:200], b.imag[:200] = b.real[199::-1], a.real[199::-1]
    return Case(function, [rows(len(UNARY + BINARY)), a, b])


def functions_in(dtype):
    def function(rows, a, b, z):
        results = [each(a) for each in (ops.exp, ops.log, ops.log1p, ops.sin, ops.cos, ops.tanh)]
        results += [ops.erf(a), a**b, ops.hypot(a, b), ops.log(a, b), ops.log(a, 10), abs(z)]
        return stacked(rows, results)

    a, b = (abs(weights(100, dtype, seed)) * 100 for seed in range(2))
    return Case(function, [rows(12), a, b, a + 1j * b], exact=False)


def blend(a, b, share):
    return share * a + (1 - share) * b


def until_small(x):
    return ops.while_loop(lambda x: abs(x).max() > 0.02, lambda x: x[::-1] / 2, x)


def with_a_break(x, n):
    return ops.fori_loop(0, n, lambda i, x: ops.break_if(abs(x) > 1, x * 2), x)


A, B = weights((37, 91), "bfloat16"), weights((37, 91), "bfloat16", seed=1)
X, TABLE = weights(300, "float32"), weights(16, "float32", seed=1)
N = np.random.default_rng(0).integers(1, 31, 300, np.int32)
# Of very different sizes, so that a sum in another order has other bits.
UNEVEN = weights(3 * 1024 + 21, "float64") * 10.0 ** (np.arange(3 * 1024 + 21) % 9)

CASES = {
    **{f"casts to {dtype}": casts_to(dtype) for dtype in NUMERIC},
    **{
        f"{dtype} arithmetic": arithmetic_in(dtype)
        for dtype in NUMERIC
        if compute_dtype(dtype) is dtype
    },
    **{f"{dtype} functions": functions_in(dtype) for dtype in ("float32", "float64")},
    **{each.__name__: Case(partial(each, ops), [X, N, TABLE]) for each in PROGRAMS},
    "break": Case(with_a_break, [X, N]),
    "stepwise": Case(until_small, [X]),
    "contiguous": Case(blend, [A, B, 0.7]),
    "misaligned": Case(lambda a, b: blend(a[0, 1:], b[0, :-1], 0.7), [A, B]),
    "strided": Case(lambda a, b: (a + b[0])[30:2:-3, None, ::2] * b[:2, :46], [A, B]),
    "scalar on the device": Case(lambda a, b: a * b[3, 4] - b.max(), [A, B]),
    "operand on the host": Case(blend, [A, Tensor(B), 0.1]),
    "complex number": Case(lambda z: z + (1 - 2j), [X.astype(np.complex128)]),
    "mixed dtypes": Case(lambda x, n: (x.astype("float16") + n) * (n > 9), [X, N]),
    "saturating": Case(lambda x: x.astype("float8_e4m3fn", saturate=True), [awkward("float32")]),
    "copy": Case(lambda x: x, [noise((99,), "float8_e5m2")]),
    "rows": Case(lambda a, n: (a * 2)[n - 15], [A, N[:9]]),
    "table of bools": Case(lambda table, n: ops.take(table, n), [A > 0, N]),
    **{f"sum of {n}": Case(ops.sum, [UNEVEN[:n]]) for n in (2, 15, 16, 17, 1024, len(UNEVEN))},
    "strided sum": Case(lambda a: (a[::-1, 1:] * a[0, 1:]).sum(), [A]),
    "complex sum": Case(ops.sum, [UNEVEN * (1 + 3j)]),
    "sum of bools": Case(ops.sum, [A > 0]),
    "least integer": Case(ops.min, [noise((1500,), "int8")]),
    "greatest with NaN": Case(ops.max, [awkward("float32")]),
}
