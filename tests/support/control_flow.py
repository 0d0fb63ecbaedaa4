"""Programs with control flow, written once for `hptio.ops` and for `jax.lax`.

Each takes the library, a float32 `x`, an int32 `n` from 1 to 30, and a table of 16 floats.
"""


def collatz(lib, x, n, table):
    def step(state):
        n, steps = state
        return lib.cond(n & 1, lambda n: 3 * n + 1, lambda n: n >> 1, n), steps + 1

    return lib.while_loop(lambda state: state[0] != 1, step, (n, n * 0))[1]


def swapping_state(lib, x, n, table):
    def step(i, state):
        return {"a": state["b"], "b": state["a"] + state["b"], "c": state["a"]}

    state = lib.fori_loop(0, n, step, dict.fromkeys("abc", n))
    return state["c"] - state["b"]


def nested_loops_over_an_earlier_value(lib, x, n, table):
    earlier = x * 2

    def outer(i, total):
        return lib.fori_loop(i, n & 7, lambda j, total: total + earlier - j, total) - x

    return lib.fori_loop(0, 4, outer, x) + earlier


def guarded_lookup(lib, x, n, table):
    return lib.cond(n < 16, lambda n: table[n] - x, lambda n: x, n)


def lookup_by_the_counter(lib, x, n, table):
    # An element that is done has an index beyond the table.
    return lib.fori_loop(n, 16, lambda i, total: total + table[i], x)


def loop_that_ends_only_in_its_branch(lib, x, n, table):
    def down(n):
        return lib.while_loop(lambda s: s[0] != 10, lambda s: (s[0] - 1, s[1] + s[0]), (n, n))[1]

    return lib.cond(n >= 10, down, lambda n: -n, n)


def half_precision_state(lib, x, n, table):
    half = x.astype("bfloat16")
    return lib.fori_loop(0, n, lambda i, total: total + half, half)


def two_results_of_a_branch(lib, x, n, table):
    a, b = lib.cond(x > 0, lambda: (x + 1, n), lambda: (x - 1, -n))
    return a + b


PROGRAMS = [
    collatz,
    swapping_state,
    nested_loops_over_an_earlier_value,
    guarded_lookup,
    lookup_by_the_counter,
    loop_that_ends_only_in_its_branch,
    half_precision_state,
    two_results_of_a_branch,
]
