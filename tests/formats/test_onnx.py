"""ONNX, judged by the onnx package."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import hptio
from hptio import CorruptError, FormatError, HptioWarning
from tests.support import NUMERIC, bits, noise, weights
from tests.support.tensors import each
from tests.support.writers import external_onnx, onnx_model


def initialisers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def loaded(model):
    return each(bits, hptio.load(model.SerializeToString()))


def test_values_in_the_typed_fields():
    tensors = []
    for dtype in NUMERIC:
        count = 150_000 if dtype in ("int64", "float16") else 6
        array = np.nan_to_num(noise((count // 2, 2), dtype), nan=1) if "int" in dtype.kind else None
        array = (
            (weights((count // 2, 2)) ** 2 * 999).astype(dtype.numpy) if array is None else array
        )
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensors.append(helper.make_tensor(dtype.value, kind, array.shape, array.ravel()))
    model = onnx_model(tensors)
    assert not any(tensor.raw_data for tensor in tensors)
    assert loaded(model) == each(bits, initialisers(model))


def test_weights_in_branches_constants_and_sparse_initialisers():
    a, b, c, d = (weights(3, seed=seed) for seed in range(4))
    then, otherwise = (onnx_model([numpy_helper.from_array(x, "w")]).graph for x in (a, b))
    nodes = [helper.make_node("If", ["flag"], ["y"], then_branch=then, else_branch=otherwise)]
    constants = {"kernel": c, "shape": np.array([1, 2]), "half": np.array(0.5)}
    for name, value in constants.items():
        nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value)))
    parts = numpy_helper.from_array(d, "s"), numpy_helper.from_array(np.arange(3))
    model = onnx_model([], nodes, sparse_initializer=[helper.make_sparse_tensor(*parts, [2, 4])])
    helper.set_model_props(model, {"author": "someone"})
    expected = {"w": b, "w#1": a, "kernel": c, "s.values": d, "s.indices": np.arange(3)}
    assert loaded(model) == each(bits, expected | {"s.size": np.array([2, 4])})
    assert hptio.open(model.SerializeToString()).metadata == {"author": "someone"}


def test_what_cannot_be_read_is_named():
    nibbles = helper.make_tensor("nibbles", onnx.TensorProto.INT4, [2], [1, 2])
    text = helper.make_tensor("labels", onnx.TensorProto.STRING, [1], [b"cat"])
    linear = helper.make_node("LinearRegressor", [], ["y"], domain="ai.onnx.ml", coefficients=[1.0])
    with pytest.warns(HptioWarning, match=r"'y'.*'nibbles' \(a tensor of int4.*'labels'"):
        checkpoint = hptio.open(onnx_model([nibbles, text], [linear]).SerializeToString())
    assert list(checkpoint.omitted) == [("y",), ("nibbles",)]
    with pytest.raises(FormatError, match="without weights"):
        hptio.open(onnx_model([]).SerializeToString())


@pytest.fixture
def model(tmp_path):
    external_onnx({"a": weights(5), "b": weights((2, 3), seed=1)}, tmp_path / "model")
    return tmp_path / "model" / "model.onnx"


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())


def test_external_data_in_a_folder_below(model):
    (model.parent / "data").mkdir()
    model.with_suffix(".onnx_data").rename(model.parent / "data" / "all")
    with pytest.raises(CorruptError, match=r"'model\.onnx_data', which is missing"):
        hptio.load(model)
    relocate(model, "./data/all")
    assert each(bits, hptio.load(model)) == each(bits, initialisers(onnx.load(model)))
    with pytest.raises(FormatError, match="open it by its path"):
        hptio.load(model.read_bytes())


def test_external_data_never_lies_outside_the_folder(model, tmp_path):
    secret = model.with_suffix(".onnx_data").rename(tmp_path / "secret")
    (model.parent / "link").symlink_to(secret)
    (model.parent / "up").symlink_to(tmp_path)
    for location in "../secret", str(secret), "link", "up/secret", f"file://{secret}", "..\\secret":
        relocate(model, location)
        with pytest.raises(FormatError, match=r"(outside|leaves) its folder"):
            hptio.load(model)
    os.mkfifo(model.parent / "pipe")
    relocate(model, "pipe")
    with pytest.raises(CorruptError, match="missing"):
        hptio.load(model)


def test_external_data_in_the_hubs_cache(model, tmp_path):
    expected, repo = hptio.load(model), tmp_path / "models--org--name"
    (snapshot := repo / "snapshots" / "0123" / "onnx").mkdir(parents=True)
    for file in model.parent.rename(repo / "blobs").iterdir():
        (snapshot / file.name).symlink_to(f"../../../blobs/{file.name}")
    assert each(bits, hptio.load(snapshot / "model.onnx")) == each(bits, expected)


@pytest.mark.network
@pytest.mark.parametrize("file", ["onnx/model.onnx", "onnx/model_quantized.onnx"])
def test_a_real_model(file):
    from huggingface_hub import hf_hub_download

    expected = initialisers(onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", file)))
    found = hptio.load(f"hf://Xenova/all-MiniLM-L6-v2/{file}")
    assert len(expected) > 100 and each(bits, found) == each(bits, expected)
