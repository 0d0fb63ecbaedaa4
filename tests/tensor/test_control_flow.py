from collections import namedtuple
from functools import partial

import numpy as np
import pytest

import hptio
from hptio import Tensor, ops
from tests.support import bits, weights
from tests.support.control_flow import PROGRAMS

X, TABLE = weights(2500, "float32"), weights(16, "float32", seed=1)
N = np.random.default_rng(0).integers(1, 31, 2500, np.int32)
N[1024:2048] = 1  # A whole block that skips a branch, or leaves a loop at once.


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_element_goes_the_way_that_jax_takes_for_it(jax, program):
    # Not under vmap, where a loop in a branch runs for the other branch's elements too.
    table = jax.numpy.asarray(TABLE)
    expected = jax.lax.map(lambda each: program(jax.lax, *each, table), (X, N))
    fused = hptio.fuse(partial(program, ops))
    assert "stepwise" not in str(fused.trace(X, N, TABLE))
    assert bits(fused(X, N, TABLE)) == bits(np.asarray(expected))
    assert bits(program(ops, Tensor(X), Tensor(N), Tensor(TABLE))) == bits(np.asarray(expected))


def until_all_are_small(lib, x):
    state = lib.while_loop(lambda s: abs(s[0]).max() > 1e-3, lambda s: (s[0] / 2, s[1] + 1), (x, 0))
    return state[0] + state[1]


def reversing(lib, x):
    return lib.fori_loop(0, 3, lambda i, y: y[::-1] + x[i], x)


def reduction_in_a_branch_in_a_loop(lib, x):
    def body(i, y):
        return lib.cond(i & 1, lambda: y - y.max(), lambda: y + x.min())

    return lib.fori_loop(0, 4, body, x)


def reduction_in_an_inner_loop(lib, x):
    return lib.fori_loop(0, 2, lambda i, y: lib.fori_loop(0, 2, lambda j, z: z - y.max(), x), x)


def endless_loop_in_the_other_branch(lib, x):
    endless = partial(lib.while_loop, lambda y: y.max() < 9, lambda y: y)
    return lib.cond(x.max() > 9, endless, lambda y: y + 1, x)


@pytest.mark.parametrize(
    "program",
    [
        until_all_are_small,
        reversing,
        reduction_in_a_branch_in_a_loop,
        reduction_in_an_inner_loop,
        endless_loop_in_the_other_branch,
    ],
)
def test_a_state_whose_elements_depend_on_each_other_goes_stepwise(jax, program):
    x = X.reshape(50, 50)
    fused = hptio.fuse(partial(program, ops))
    assert "stepwise" in str(fused.trace(x))
    assert bits(fused(x)) == bits(np.asarray(program(jax.lax, jax.numpy.asarray(x))))


@pytest.mark.parametrize("stepwise", [False, True])
def test_a_break_keeps_its_state_and_ends_only_its_own_elements(stepwise):
    def in_python(n):
        while TABLE[n] < 9:
            n += 1
            if n % 4 == 0:
                break
        return n

    def body(n):
        n = n + 1 + (0 * n.max() if stepwise else 0)
        return ops.break_if(n % 4 == 0, n)

    # After the last break, the test would look beyond the table.
    result = ops.while_loop(lambda n: ops.take(TABLE, n) < 9, body, np.arange(16))
    assert result.numpy().tolist() == list(map(in_python, range(16)))


def test_rows_are_picked_by_the_counter_and_a_result_can_be_indexed():
    rows = X.reshape(5, 20, 25)

    @hptio.fuse
    def total(rows):
        count, result = ops.fori_loop(0, 5, lambda i, s: (s[0] + 1, s[1] + rows[i]), (0, 0))
        return count, result[1:, ::-2] - result[0, 0]

    expected = sum(rows)
    count, result = total(rows)
    assert "stepwise" not in str(total.trace(rows))
    assert (count.shape, count.item()) == ((), 5)
    assert bits(result) == bits(expected[1:, ::-2] - expected[0, 0])


def test_no_passes_no_elements_and_a_named_tuple():
    State = namedtuple("State", "x")
    result = ops.fori_loop(3, 3, lambda i, state: State(state.x + 1), State(X))
    assert bits(result.x) == bits(X)
    assert not np.shares_memory(result.x.numpy(), X)
    assert ops.while_loop(lambda x: x > 0, lambda x: x[::-1], X[:0]).shape == (0,)


def test_an_index_out_of_range_in_the_branch_taken_is_an_error():
    with pytest.raises(IndexError):
        ops.cond(N < 18, lambda n: ops.take(TABLE, n), lambda n: 0, N)


def test_the_trace_shows_the_regions():
    @hptio.fuse
    def shrink(x):
        def body(i, x):
            return ops.break_if(x < 1, ops.cond(x > 9, lambda: x / 2, lambda: x))

        return ops.fori_loop(0, 8, body, x)

    assert str(shrink.trace(X)).splitlines() == [
        "x: float32[2500] = input",
        "%0 = fori_loop(0, x):",
        "  %1: int32[2500] = state",
        "  %2: float32[2500] = state",
        "  %3: bool[2500] = less(%1, 8)",
        "  while %3",
        "  %4: int32[2500] = add(%1, 1)",
        "  %5: bool[2500] = greater(%2, 9.0)",
        "  %6 = cond(%5):",
        "    true:",
        "      %7: float32[2500] = divide(%2, 2.0)",
        "      yield %7",
        "    false:",
        "      yield %2",
        "  %8: float32[2500] = %6[0]",
        "  yield %4, %8",
        "  %9: bool[2500] = less(%2, 1.0)",
        "  break if %9",
        "%10: float32[2500] = %0[1]",
        "return %10",
    ]


def leaking(x):
    leaked = []
    ops.fori_loop(0, 2, lambda i, x: leaked.append(x) or x, x)
    return leaked[-1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.cond(True, lambda: X, lambda: N), "one dtype, found float32 and int32"),
        (lambda: ops.cond(True, lambda: N, lambda: 0.5), "one dtype"),
        (lambda: ops.cond(True, lambda: X > 0, lambda: 2), "one dtype"),
        (lambda: ops.cond(True, lambda: (X, X), lambda: X), "nest alike"),
        (lambda: ops.cond(True, lambda: ops.break_if(True, X), lambda: X), "found break_if"),
        (lambda: ops.fori_loop(0, 2.5, lambda i, x: x, X), "must be integers"),
        (lambda: ops.fori_loop(0, 2, lambda i, n: n / 2, N), "keep its dtype"),
        (lambda: ops.fori_loop(0, 2, lambda i, x: (x,), X), "keep its nesting"),
        (lambda: ops.fori_loop(0, 2, lambda i, x: x[None], X), "keep its shape"),
        (lambda: hptio.fuse(leaking)(X), "used outside"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()
