"""Any prediction that the specification allows, against NumPy and the plain reader."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hptio
from hptio import CorruptError, DType, FormatError, LimitError
from hptio.checkpoint.selection import Selection
from hptio.relatives.arrangements import divisors
from hptio.relatives.predictions import CASTABLE, ConcatPrediction, View, Zeros
from tests.support import assert_same, noise, plain, saved, weights, with_index
from tests.support.plain.predictions import cast
from tests.support.predicted import save_predicted, shares_of


@pytest.mark.parametrize("target", sorted(CASTABLE))
@pytest.mark.parametrize("source", sorted(CASTABLE))
def test_every_cast_is_as_specified_and_as_ml_dtypes_has_it(isa, source, target):
    bits = np.arange(1 << min(source.bits, 16)).astype(f"u{source.bits // 8}")
    if source.bits == 32:  # With each kind of tail: none, ties, and just beside those.
        tails = [0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
        bits = np.add.outer(bits << 16, np.array(tails, "u4")).ravel()
    found = hptio.Tensor.frombuffer(bits.data, source, bits.shape).astype(target).numpy()
    assert found.tobytes() == cast(bits.tobytes(), source, target)
    with np.errstate(all="ignore"):
        expected = bits.view(source.numpy).astype(np.float32).astype(target.numpy)
        np.testing.assert_array_equal(found.astype(np.float32), expected.astype(np.float32))


BASE = {"a": weights(720, "bfloat16"), "b": weights((6, 40), seed=1), "c": weights(36, "float16")}


@st.composite
def predictions(draw, depth=3):
    """A function from `leaf` to a prediction, and what NumPy makes of that."""
    kind = draw(st.sampled_from(["leaf", "view", "view", "concat"] if depth else ["leaf"]))
    if kind == "leaf":
        name = draw(st.sampled_from(list(BASE)))
        return lambda leaf: leaf(name, 0), BASE[name].astype(np.float32).ravel()
    make, values = draw(predictions(depth - 1))
    if kind == "concat":
        other, more = draw(predictions(depth - 1))
        rows = draw(st.sampled_from(divisors(math.gcd(values.size, more.size))))
        parts = [each.reshape(rows, -1) for each in (values, np.zeros(2 * rows, "f4"), more)]
        whole = np.concatenate(parts, axis=1).ravel()
        return lambda leaf: ConcatPrediction(
            (make(leaf), Zeros(2 * rows), other(leaf)), rows
        ), whole
    shape = [values.size]
    for _ in range(draw(st.integers(0, 3))):
        length = draw(st.sampled_from(divisors(shape[-1])))
        shape[-1:] = length, shape[-1] // length
    index = tuple(slice(draw(st.integers(0, n // 2)), None, draw(st.integers(1, 2))) for n in shape)
    order = draw(st.permutations(range(len(shape))))
    offset, *axes = Selection.everything(tuple(shape)).select(index)
    selection = Selection(offset, *(tuple(each[n] for n in order) for each in axes))
    chosen = values.reshape(shape)[index].transpose(order).ravel()
    return lambda leaf: View(make(leaf), selection), chosen


@settings(max_examples=150)
@given(predictions())
def test_any_prediction(drawn):
    make, values = drawn
    with tempfile.TemporaryDirectory() as scratch:
        hptio.save(BASE, base := Path(scratch, "base.hpt"), durable=False)
        path = Path(scratch, "x.hpt")
        save_predicted({"w": values}, path, lambda leaf: {"w": make(leaf)}, [base])
        assert shares_of(path) == {"w": 0}
        assert_same(hptio.load(path), {"w": values})
        assert plain.read_file(path, set()).tree["w"].data == values.tobytes()


def own(number, dtype="float32", size=2048):
    return ["tensor", None, number, dtype, size]


def nested(depth):
    return ["concat", [nested(depth - 1)], 1] if depth else own(0)


@pytest.mark.parametrize(
    ("entries", "error", "words"),
    [
        ([own(1)], CorruptError, "circle"),
        ([own(2), own(1)], CorruptError, "circle"),
        ([own(0), own(1), own(2)], CorruptError, "too long a chain"),
        ([own(9)], CorruptError, "found none"),
        ([own(0, "float16")], CorruptError, "found float32"),
        ([own(0, "int32")], CorruptError, "casts int32"),
        ([own(0, size=2047)], CorruptError, "another size"),
        ([["tensor", 0, "w", "float32", 2048]], CorruptError, "not listed"),
        (["w"], CorruptError, "expected tuple"),
        ([None], CorruptError, "expected tuple"),
        ([["zeros", 2048]], CorruptError, "other values"),
        ([["view", own(0), 1, [2048], [1]]], CorruptError, "outside"),
        ([["view", own(0), 0, [2, 1024], [1, 1]]], CorruptError, "twice"),
        ([["view", own(0), 2047, [2048], [-1]]], CorruptError, "twice"),
        ([["concat", [own(0)], 3]], CorruptError, "fill its rows"),
        ([["quantised", own(0), "Q8_0", "float32"]], CorruptError, "whole number"),
        ([["quantised", own(0), "Q9", "float32"]], FormatError, "upgrade"),
        ([["from the future", 1]], FormatError, "upgrade"),
        ([nested(17)], LimitError, "depth of a prediction"),
    ],
)
def test_what_the_specification_forbids(entries, error, words):
    def edit(index):
        index["base"]["tensors"][1 : 1 + len(entries)] = entries

    data = saved([weights(2048) for _ in range(4)])
    with pytest.raises(error, match=words):
        hptio.load(with_index(data, edit))


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.kind != "packed"])
def test_any_bits_come_back_from_a_tensor_of_the_same_file(tmp_path, dtype):
    one, other = (noise((5001,), dtype, seed) for seed in (0, 1))
    other[1:] = one[1:]
    tree = {"copy": other, "one": one}
    path = save_predicted(tree, tmp_path / "x.hpt", lambda leaf: {"copy": leaf("one")})
    assert shares_of(path)["copy"] < 0.02
    assert_same(hptio.load(path), tree)
