"""`dtype=`, `--dtype` and `--dequantize`."""

import json
from dataclasses import dataclass
from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.typing import NDArray

import hptio
from hptio import DType, FormatError, HptioWarning, SchemaError
from tests.support import assert_same, saved, weights

FLOAT8 = "float8_e4m3fn"


@pytest.mark.parametrize(
    ("source", "target"),
    [("float32", "bfloat16"), ("bfloat16", "float64"), ("float64", "float16"), ("float16", FLOAT8)],
)
def test_only_floats_are_cast_and_ties_hold(path, source, target):
    array = weights(1_300_001).astype(DType(source).numpy)
    tree = {
        "a": array,
        "b": [array],
        "ids": np.arange(3),
        "z": np.ones(1, np.complex64),
        "rate": 0.1,
    }
    cast = array.astype(np.float32).astype(DType(target).numpy)
    hptio.convert(saved(tree), path, dtype=target)
    for loaded in (hptio.load(saved(tree), dtype=target), hptio.load(path)):
        assert_same(loaded, tree | {"a": cast, "b": [cast]})
        assert loaded["a"] is loaded["b"][0]


def test_a_requested_cast_satisfies_an_annotation():
    @dataclass
    class Net(hptio.FromSafeTensors):
        w: Annotated[NDArray[np.float32], hptio.Map(transpose=True, select=np.s_[1:])]

    array = weights((4, 3), "bfloat16")
    assert_same(
        Net.from_safetensors({"w": array}, dtype=np.float32).w, array[1:].T.astype(np.float32)
    )


def test_kept_names_and_overflow(path):
    data = saved(
        {"norm.w": np.float32([1e9]), "fc.w": np.float32([1, 1e9]), "mask": np.float32([-np.inf])}
    )
    with pytest.warns(HptioWarning, match=r"'fc\.w' has values that float16 cannot hold") as caught:
        hptio.convert(data, path, dtype="float16", keep=["norm.*"], allow="overflow")
    assert len(caught) == 1
    assert_same(
        hptio.load(path),
        {
            "norm.w": np.float32([1e9]),
            "fc.w": np.float16([1, np.inf]),
            "mask": np.float16([-np.inf]),
        },
    )
    with pytest.raises(ValueError, match="floating"):
        hptio.load(data, dtype="int8")


def quantised(shape):
    return (weights(shape) * 1000).astype(DType(FLOAT8).numpy)


@pytest.mark.parametrize(
    ("shape", "name", "scale_shape", "block"),
    [
        ((), "weight_scale", (), ()),
        ((5, 7), "weight_scale", (), (5, 7)),
        ((5, 7), "scale_weight", (1,), (5, 7)),
        ((7, 7), "weight_scale", (7,), (1, 7)),
        ((900, 1300), "weight_scale", (900, 1), (1, 1300)),
        ((5, 7), "weight_scale", (1, 7), (5, 1)),
        ((1100, 1300), "weight_scale_inv", (9, 11), (128, 128)),
        ((192, 256), "weight_scale_inv", (2, 2), (128, 128)),
        ((3, 256, 64), "scale", (3, 2, 2), (1, 128, 32)),
    ],
)
def test_dequantising(path, shape, name, scale_shape, block):
    weight, scale = (
        np.asarray(quantised(shape)),
        np.asarray(weights(scale_shape, "bfloat16", seed=1)),
    )
    hptio.convert(
        saved({"fc": {"weight": weight, name: scale}, "n": np.ones(1)}), path, dequantize=True
    )
    grid = scale.astype(np.float32).reshape(
        [-(-length // side) for length, side in zip(shape, block, strict=True)]
    )
    spread = np.kron(grid, np.ones(block, np.float32))[tuple(map(slice, shape))]
    assert_same(
        hptio.load(path),
        {"fc": {"weight": np.asarray(weight.astype(np.float32) * spread)}, "n": np.ones(1)},
    )


def test_an_ambiguous_block_needs_the_config(tmp_path):
    source, out = tmp_path / "model.safetensors", tmp_path / "out.hpt"
    hptio.save(
        {"w": np.ones((192, 3), DType(FLOAT8).numpy), "w_scale": np.float32([[1], [2]])}, source
    )
    with pytest.raises(FormatError, match="weight_block_size"):
        hptio.convert(source, out, dequantize=True)
    (tmp_path / "config.json").write_text(
        json.dumps({"quantization_config": {"weight_block_size": [96, 96]}})
    )
    hptio.convert(source, out, dequantize=True, dtype="float16")
    assert_same(hptio.load(out)["w"], np.float16([1, 2]).repeat(96 * 3).reshape(192, 3))


def test_a_weight_without_a_scale_is_reported(path):
    with pytest.warns(HptioWarning, match="no scale.*'w'"):
        hptio.convert(saved({"w": quantised(3)}), path, dequantize=True)


@pytest.mark.parametrize("target", [d.value for d in DType if d.kind == "float" and d.bits < 32])
@pytest.mark.parametrize("value", [1, -1, 0, 460, 470, 7e4, 3.4e38, np.inf, -np.inf, np.nan])
def test_a_cast_is_refused_just_where_ml_dtypes_loses_the_value(target, value):
    old = np.float32([value])
    with np.errstate(all="ignore"):
        new = old.astype(getattr(ml_dtypes, target, target)).astype(np.float32)
    if np.isfinite(new[0]) or np.array_equal(old, new, equal_nan=True):
        assert_same(hptio.load(saved(old), dtype=target).astype(np.float32), new)
    else:
        with pytest.raises(SchemaError, match=rf"(?s){target} cannot hold.*--allow overflow"):
            hptio.load(saved(old), dtype=target)


def test_a_cast_in_place_that_overflows_keeps_the_file(path):
    hptio.save({"w": np.float32([1, 7e4])}, path)
    before = path.read_bytes()
    with pytest.raises(SchemaError, match="'w'"):
        hptio.convert(path, path, dtype="float16", force=True)
    assert path.read_bytes() == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_load_into_refuses_an_overflow_before_it_changes_anything(dtype):
    large = torch.ones(3_000_000)
    large[-1] = 7e4
    data = saved({"a": torch.ones(2), "b": large})
    target = {"a": torch.zeros(2), "b": torch.zeros(len(large), dtype=dtype)}
    with pytest.raises(SchemaError, match="'b' has values"):
        hptio.load_into(target, data)
    assert not any(each.float().any() for each in target.values())
    with pytest.warns(HptioWarning, match="'b' has values"):
        hptio.load_into(target, data, allow="overflow")
    assert target["a"].all() and not target["b"].float()[-1].isfinite()


def test_load_into_refuses_the_few_floats_beyond_bfloat16():
    data = saved({"mask": torch.tensor([torch.finfo(torch.float32).min])})
    with pytest.raises(SchemaError, match="bfloat16 cannot hold"):
        hptio.load_into({"mask": torch.zeros(1).bfloat16()}, data)


def test_from_safetensors_refuses_an_overflow():
    @dataclass
    class Net(hptio.FromSafeTensors):
        w: np.ndarray

    with pytest.raises(SchemaError, match="--allow overflow"):
        Net.from_safetensors({"w": np.float32([7e4])}, dtype="float16")
    with pytest.warns(HptioWarning):
        net = Net.from_safetensors({"w": np.float32([7e4])}, dtype="float16", allow="overflow")
    assert net.w == np.inf


@pytest.mark.parametrize("allow", ["all", ["drop", "overflows"], True])
def test_allow_takes_only_its_own_words(allow):
    with pytest.raises(ValueError, match="drop, overflow, unmatched"):
        hptio.load(saved(1), allow=allow)
