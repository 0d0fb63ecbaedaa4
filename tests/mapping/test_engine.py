"""The lazy tensors give what NumPy and einops compute, and read each byte once."""

import math

import einops
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import hptio
from hptio import Map, Remap
from hptio.runtime.scratch import Scratch
from tests.support import assert_same, saved, weights

ROPE = "(h two r) d -> (h r two) d"


def grouped(draw, names):
    cuts = sorted(draw(st.sets(st.integers(1, max(1, len(names) - 1)), max_size=2)))
    groups = [names[a:b] for a, b in zip([0, *cuts], [*cuts, len(names)], strict=True)]
    return " ".join(f"({' '.join(group)})" for group in groups)


@st.composite
def rearranged(draw, rule, array):
    """The options of a random pattern over the prime factors of the array's axes."""
    sizes, left = {}, []
    for length in array.shape:
        factors = [p for p in (2, 3, 5) for k in range(1, 8) if length % p**k == 0]
        factors = draw(st.permutations([*factors, length // math.prod(factors)]))
        names = [f"a{len(sizes) + n}" for n in range(len(factors))]
        sizes |= zip(names, factors, strict=True)
        left.append(f"({' '.join(names)})")
    pattern = f"{' '.join(left)} -> {grouped(draw, draw(st.permutations(list(sizes))))}"
    rule = Map(concat=[rule], rearrange=pattern, sizes=sizes)
    return rule, einops.rearrange(array, pattern, **sizes)


@st.composite
def ports(draw):
    """Tensors, a rule of nested steps over them, and what NumPy and einops make of it."""
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=3)))
    tensors = {
        f"{kind}.{e}": weights(shape, seed=e + 10 * seed)
        for seed, kind in enumerate("ab")
        for e in range(draw(st.shared(st.integers(1, 3), key="experts")))
    }
    axis, count = draw(st.integers(-1, len(shape) - 1)), len(tensors) // 2
    rule = Map(concat=["a.{e}", "b.{e}"], axis=axis, stack="e")
    array = np.stack([np.concat([tensors[f"{k}.{e}"] for k in "ab"], axis) for e in range(count)])
    for _ in range(draw(st.integers(1, 2))):
        rule, array = draw(rearranged(rule, array))
    return tensors, rule, array


@settings(max_examples=150)
@given(ports(), st.data())
def test_nested_steps_agree_with_numpy_and_einops(port, data):
    tensors, rule, expected = port
    with hptio.open(saved(tensors, format="safetensors"), remap=Remap({"x": rule})) as opened:
        tensor = opened["x"]
        assert_same(tensor.read(), np.ascontiguousarray(expected))
        index = data.draw(basic_indices(expected.shape, allow_newaxis=True))
        np.testing.assert_array_equal(tensor[index], expected[index], strict=True)
        start = data.draw(st.integers(0, expected.size - 1))
        stop = data.draw(st.integers(start + 1, expected.size))
        found = tensor.view(4 * start, 4 * (stop - start), Scratch())
        assert bytes(found) == expected.reshape(-1)[start:stop].tobytes()
