"""As test_fuzz.py, for the formats that are only read. HPTIO_FAULT_SCALE multiplies the rounds."""

import argparse
import io
import pickle
import tarfile
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hptio
from hptio.runtime import limits
from tests.support import mutation, weights, writers
from tests.support.faults import SCALE
from tests.support.foreign import LIBRARIES, torch_bytes
from tests.support.fuzzing import survives
from tests.support.makers import FIXTURES

fuzz = settings(max_examples=40 * SCALE)
pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|beta|Sparse invariant)")
ARRAYS = {"a.w": weights((2, 3)), "b": weights(1), "c": weights(300)}


@cache
def written(source):
    """The bytes of each file, by its name."""
    with tempfile.TemporaryDirectory() as folder:
        if (path := FIXTURES / source).exists():
            path = path / "global_step1" if path.is_dir() else path
        else:
            LIBRARIES[source].write(ARRAYS, path := Path(folder, "source"))
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        return {file.name: file.read_bytes() for file in files}


def file_of(source):
    (data,) = written(source).values()
    return data


@cache
def objects(part):
    with warnings.catch_warnings(action="ignore"):
        model = torch.nn.Sequential(torch.nn.Linear(1, 2))
        model.register_buffer("grid", torch.ones(1), persistent=False)
        holder = argparse.Namespace(w=np.ones(2), items=np.array([None, {}]), file=io.BytesIO(b"a"))
        holder.own, holder.masked = [holder], np.ma.array([1, 2])
        scales = torch.ones(2), torch.zeros(2).long()
        quantised = torch.quantize_per_channel(torch.ones(2, 2), *scales, 0, torch.qint8)
        return [model, holder, [quantised, torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()]][
            part
        ]


@settings(max_examples=120 * SCALE)
@given(st.integers(0, 2), st.data())
def test_objects_in_torch_files(part, data):
    members = mutation.members_of(torch_bytes(objects(part)))
    members["archive/data.pkl"] = mutation.in_pickle(data.draw, members["archive/data.pkl"])
    survives(mutation.zipped(members))


@pytest.mark.parametrize("part", range(3))
def test_an_endless_tuple_in_place_of_each_value_of_an_object(monkeypatch, part):
    monkeypatch.setattr(limits, "REPEATED_VALUES", limits.REPEATED_VALUES._replace(most=100))
    members = mutation.members_of(torch_bytes(objects(part)))
    codes = mutation.split_opcodes(members["archive/data.pkl"], pickles=1)
    for at in range(len(codes)):
        members["archive/data.pkl"] = b"".join([*codes[:at], b"0N" + b"2\x86" * 60, *codes[at:]])
        try:
            with warnings.catch_warnings(action="ignore"):
                hptio.open(mutation.zipped(members))
        except hptio.HptioError as error:
            assert len(str(error)) < 1000


@fuzz
@given(st.sampled_from([0, 2, 5]), st.data())
def test_plain_pickles(protocol, data):
    original = pickle.dumps([weights((20, 20)).T, torch.ones(300), np.int8(1)], protocol)
    survives(mutation.in_pickle(data.draw, original))


@fuzz
@given(st.data())
def test_torchscript_members(data):
    members = mutation.members_of(file_of("torchscript"))
    name = data.draw(st.sampled_from([name for name in members if name.endswith((".pkl", ".py"))]))
    spoil = mutation.in_pickle if name.endswith(".pkl") else mutation.in_bytes
    survives(mutation.zipped(members | {name: spoil(data.draw, members[name])}))


@pytest.mark.parametrize("source", ["first torch", "nemo"])
@fuzz
@given(st.data())
def test_tar_members(source, data):
    with tarfile.open(fileobj=io.BytesIO(file_of(source))) as archive:
        members = {each.name: archive.extractfile(each).read() for each in archive}
    name = data.draw(st.sampled_from(list(members)))
    survives(writers.tar_bytes(members | {name: mutation.in_bytes(data.draw, members[name])}))


@fuzz
@given(st.data())
def test_onnx_without_raw_data(data):
    values = onnx.helper.make_tensor("v", onnx.TensorProto.INT8, [2, 2], [1, -2, 3, 4])
    indices = onnx.helper.make_tensor("i", onnx.TensorProto.INT64, [4], [0, 1, 2, 300])
    sparse = [onnx.helper.make_sparse_tensor(values, indices, [400])]
    branch = writers.onnx_model([values], sparse_initializer=sparse).graph
    node = onnx.helper.make_node("If", [], ["y"], then_branch=branch, value=values)
    survives(mutation.in_bytes(data.draw, writers.onnx_model([], [node]).SerializeToString()))


FILES = ["first torch", "tensors in pickle", "object npy", "flax.msgpack", "onnx", "torch+gzip"]
FILES += ["safetensors+zstd", "hdf5", "chunked hdf5", "keras", "archive.keras", "keras2.h5"]


@pytest.mark.parametrize("source", FILES)
@fuzz
@given(st.data())
def test_any_bytes(source, data):
    survives(mutation.in_bytes(data.draw, file_of(source)))


@pytest.mark.parametrize("source", ["distcp", "zero2", "zero3", "split gguf", "external onnx"])
@fuzz
@given(st.data())
def test_folders(source, data):
    files = dict(written(source))
    name = data.draw(st.sampled_from(list(files)))
    if name.endswith(".pt"):
        members = mutation.members_of(files[name])
        (inner,) = (each for each in members if each.endswith("data.pkl"))
        spoil = data.draw(st.sampled_from([mutation.in_pickle, mutation.in_numbers]))
        files[name] = mutation.zipped(members | {inner: spoil(data.draw, members[inner])})
    elif name == ".metadata":
        spoil = data.draw(st.sampled_from([mutation.in_pickle, mutation.in_numbers]))
        files[name] = spoil(data.draw, files[name])
    else:
        files[name] = mutation.in_bytes(data.draw, files[name])
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        survives(folder)
