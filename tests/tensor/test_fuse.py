import numpy as np
import pytest

import hptio
from hptio import Tensor, ops
from tests.support import bits, run_python, weights

A, B = weights((300, 70), "bfloat16"), weights((300, 70), "bfloat16", seed=1)
WIDE_A, WIDE_B = A.astype(np.float32), B.astype(np.float32)


def test_half_types_are_rounded_once(isa):
    result = hptio.fuse(lambda a, b, share: share * a + (1 - share) * b)(A, B, share=0.75)
    assert bits(result) == bits((0.75 * WIDE_A + 0.25 * WIDE_B).astype(A.dtype))
    assert bits(result) != bits(0.75 * Tensor(A) + 0.25 * Tensor(B))


def test_an_explicit_cast_does_round():
    result = hptio.fuse(lambda a: (a * 0.3).astype("bfloat16").astype("float32") * 3)(A)
    assert bits(result) == bits((WIDE_A * 0.3).astype(A.dtype).astype(np.float32) * 3)


def test_the_trace_is_readable():
    fused = hptio.fuse(lambda a, mask: ops.where(mask, 0.7 * a[1:, 0], len(a)).astype("float32"))
    assert str(fused.trace(A, np.ones(299, bool))).splitlines() == [
        "a: bfloat16[300, 70] = input",
        "mask: bool[299] = input",
        "%0: bfloat16[299] = a[1:, 0]",
        "%1: bfloat16[299] = multiply(0.7, %0)",
        "%2: bfloat16[299] = where(mask, %1, 300.0)",
        "%3: float32[299] = cast(%2)",
        "return %3",
    ]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a,
        lambda a, b: a[0, 0],
        lambda a, b: (a + b[0])[5:9, None, ::-3][1] * b[2, 0],
        lambda a, b: (shared := a * b)[1:] - shared[:-1],
        lambda a, b: sum(row * b[number, 0] for number, row in enumerate(a)) / a.shape[1],
        lambda a, b: (a - a.min()) / (a.max() - a.min()),
        lambda a, b: (a + 1)[(b[:, 0] > 0).astype("int8") * 7][2:] * WIDE_B[0],
        lambda a, b: 1 - (a[0, 0] + np.zeros((3, 2), np.float32))[1:],
    ],
)
def test_a_fused_function_equals_the_same_one_in_numpy(function):
    result = hptio.fuse(function)(WIDE_A, WIDE_B)
    assert bits(result) == bits(function(WIDE_A, WIDE_B))
    assert not np.shares_memory(result.numpy(), WIDE_A)


def test_long_loops_lists_nesting_and_several_results():
    double = hptio.fuse(lambda x: x + x)

    @hptio.fuse
    def count(tensors):
        total = tensors[0]
        for _ in range(3000):
            total += tensors[1]
        return double(total), total.sum()

    doubled, total = count([np.arange(3), np.ones(3, np.int8)])
    assert (doubled.numpy().tolist(), total.item()) == ([6000, 6002, 6004], 9003)


def test_every_thread_count_gives_the_same_sum():
    array = weights(5_000_000, "float64")
    assert (
        len(
            {
                hptio.fuse(lambda x: ops.sum(x * x), threads=threads)(array).item()
                for threads in (1, 2, 5)
            }
        )
        == 1
    )


@pytest.mark.parametrize("function", [lambda x: x if x > 0 else -x, np.exp])
def test_a_traced_tensor_has_no_value(function):
    with pytest.raises(TypeError, match="no value yet"):
        hptio.fuse(function)(WIDE_A)


@pytest.mark.posix("system")
def test_no_temporary_is_full_size():
    code = """
import hptio, numpy
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
a = numpy.ones((4096, 4096), "f4")
before = peak()
hptio.fuse(lambda a, b: (a * 2 + b) * (a - b[0]) / 3, threads=2)(a, a.T)
print(peak() - before)
"""
    assert 64 <= int(run_python(code).stdout) < 64 + 24
