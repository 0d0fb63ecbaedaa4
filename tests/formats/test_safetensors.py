"""The safetensors format, judged by its own library."""

import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import hptio
from hptio import CorruptError, FormatError, HptioWarning
from tests.support import (
    NUMERIC,
    assert_same,
    bits,
    excessive,
    noise,
    run_python,
    safetensors_bytes,
    saved,
    weights,
)

ARRAYS = {str(dtype): noise((3, 5), dtype) for dtype in NUMERIC if dtype.safetensors}


def entry(start, end, dtype="U8", shape=None):
    return {
        "dtype": dtype,
        "shape": [end - start] if shape is None else shape,
        "data_offsets": [start, end],
    }


def test_we_read_what_the_library_writes(tmp_path):
    tensors = {name: hptio.Tensor(array).torch() for name, array in ARRAYS.items()}
    safetensors.torch.save_file(tensors, tmp_path / "wrong.CKPT")
    assert {name: bits(array) for name, array in hptio.load(tmp_path / "wrong.CKPT").items()} == {
        name: bits(array) for name, array in ARRAYS.items()
    }


def test_the_library_reads_what_we_write(tmp_path):
    path = tmp_path / "x.SAFETENSORS"
    hptio.save({name: array.T for name, array in ARRAYS.items()}, path, metadata={"é": "\n"})
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"é": "\n"}
        for name, array in ARRAYS.items():
            tensor = file.get_tensor(name)
            assert (str(tensor.dtype), tensor.shape) == (f"torch.{name}", (5, 3))
            assert tensor.view(torch.uint8).numpy().tobytes() == array.T.tobytes()


def test_torch_tensors_are_marked_for_transformers_and_ties_are_repeated():
    tied = torch.ones(2)
    data = saved({"a": tied, "b": tied}, format="safetensors")
    assert safetensors.torch.load(data).keys() == {"a", "b"}
    assert hptio.open(data).metadata == {"format": "pt"}


@pytest.mark.parametrize(
    "metadata",
    [{}, {"__metadata__": None}, {"__metadata__": {}}, {"__metadata__": {"z": "1", "a": "2"}}],
)
@pytest.mark.parametrize("padding", [0, 3])
def test_other_writers_files_come_back_byte_for_byte(tmp_path, metadata, padding):
    header = {
        "late": entry(3, 7, "F32", []),
        **metadata,
        "empty": entry(3, 3),
        "early": entry(0, 3),
    }
    original = safetensors_bytes(header, b"1234567", padding)
    assert (
        safetensors.numpy.load(original)["early"].tobytes()
        == hptio.load(original)["early"].tobytes()
        == b"123"
    )
    hptio.convert(original, tmp_path / "a.hpt")
    hptio.convert(tmp_path / "a.hpt", tmp_path / "b.hpt", compress="gzip", endian="big")
    hptio.convert(tmp_path / "b.hpt", tmp_path / "c.safetensors")
    assert (tmp_path / "c.safetensors").read_bytes() == original


def test_changed_metadata_gets_a_new_header(tmp_path):
    hptio.convert(
        safetensors.numpy.save({"x": weights(3)}, {"a": "1"}),
        tmp_path / "x.safetensors",
        metadata={"b": "2"},
    )
    with safetensors.safe_open(tmp_path / "x.safetensors", "np") as file:
        assert file.metadata() == {"a": "1", "b": "2"}


def test_stray_bytes_are_dropped_with_a_warning(tmp_path):
    clean = safetensors.numpy.save({"x": weights(3)})
    with pytest.warns(HptioWarning, match="5 bytes"):
        hptio.convert(clean + b"stray", tmp_path / "x.safetensors")
    assert (tmp_path / "x.safetensors").read_bytes() == clean


def test_a_short_download_gives_both_sizes():
    data = safetensors.numpy.save({"x": weights(100)})
    with pytest.raises(CorruptError, match=f"expected {len(data)} bytes, found 300"):
        hptio.load(data[:300])


@pytest.mark.parametrize(
    "header",
    [
        {"a": entry(0, 4), "b": entry(2, 8)},
        {"a": entry(0, 2), "b": entry(4, 8)},
        {"a": entry(0, 8, "F32")},
        {"a": entry(0, 8, shape=[-2, -4])},
        {"a": entry(0, 8, shape=[8.0])},
        {"a": entry(0, 8, shape=[[8]])},
        {"a": entry(0, 8, "F4", [17])},
        {"a": 3},
        {"a": entry(0, 8), "__metadata__": [1]},
    ],
)
def test_we_refuse_what_the_library_refuses(header):
    data = safetensors_bytes(header, bytes(8))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    with pytest.raises(CorruptError, match="malformed"):
        hptio.load(data)


def test_metadata_that_is_no_text_becomes_text_that_the_library_reads(tmp_path):
    metadata = {"epoch": 3, "lr": 0.5, "ema": True, "tags": ["a"], "name": "x"}
    data = safetensors_bytes({"a": entry(0, 8), "__metadata__": metadata}, bytes(8))
    hptio.convert(data, tmp_path / "x.safetensors")
    with safetensors.safe_open(tmp_path / "x.safetensors", "numpy") as file:
        expected = {"epoch": "3", "lr": "0.5", "ema": "true", "tags": '["a"]', "name": "x"}
        assert file.metadata() == expected


def test_a_name_that_two_tensors_have_is_given_as_the_cause():
    data = safetensors_bytes({"a": entry(0, 4), "b": entry(4, 8)}, bytes(8))
    with pytest.raises(hptio.FormatError, match="the name 'a' more than once"):
        hptio.load(data.replace(b'"b"', b'"a"'))


FIELDS = '"dtype":"U8","shape":[1],"data_offsets":[0,1]'


@pytest.mark.parametrize(
    "text",
    [
        '{"a":{%s},"__metadata__":[]}',
        '{"a":{%s},"__metadata__":0}',
        '{"a":{%s},"__metadata__":{},"__metadata__":{}}',
        '{"a":{%s},"__metadata__":{"k":"1","k":"2"}}',
        r'{"a":{%s},"__metadata__":{"k":"\udc80"}}',
        r'{"\ud800":{%s}}',
        r'{"\ud83d\ude00\"\u0000":{%s}}',
        '{"a":{"dtype":"I8",%s}}',
        '{"a":{"dtype":"I8","shape":[1],"data_offsets":[0,1]},"a":{%s}}',
        '{"a":{%s,"later":NaN}}',
        '{"a":{%s,"later":1e999}}',
        '{"a":{%s,"later":[{"x":1}],"later":2}}',
        ' \n{"a":{%s}}\t\r\n',
        '{"a":{%s}}\0',
    ],
)
def test_the_json_is_judged_as_the_library_judges_it(text):
    data = excessive.safetensors((text % FIELDS).encode()) + b"\7"
    try:
        ((name, fields),) = safetensors.deserialize(data)
    except safetensors.SafetensorError:
        with pytest.raises(CorruptError, match="malformed"):
            hptio.open(data)
    else:
        assert hptio.open(data)[name].dtype.safetensors == fields["dtype"]


@pytest.mark.parametrize(
    ("tree", "named"),
    [
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, r"'a\.b'"),
        ({0: np.ones(1), "0": np.ones(1)}, "'0'"),
        ({"__metadata__": np.ones(1)}, "__metadata__"),
        ({"z": np.ones(1, complex)}, "'z', which is complex128"),
        ({"bad\udc80": np.ones(1)}, "bad"),
    ],
)
def test_what_the_format_cannot_hold_is_named(tmp_path, tree, named):
    with pytest.raises(FormatError, match=named):
        hptio.save(tree, tmp_path / "x.safetensors")
    assert not list(tmp_path.iterdir())


def test_plain_values_and_compression_are_refused():
    tree = {"state": {"step": 3, "w": [np.ones(1), np.int8(2)]}}
    with pytest.raises(FormatError, match=r"(?s)'state\.step'.*--allow drop"):
        saved(tree, format="safetensors")
    with pytest.warns(HptioWarning, match=r"'state\.step'"):
        data = saved(tree, format="safetensors", allow="drop")
    assert_same(hptio.load(data), {"state.w.0": np.ones(1), "state.w.1": np.array(2, np.int8)})
    with pytest.raises(FormatError, match="uncompressed"):
        saved({}, format="safetensors", compress="zstd")


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html>", "HTML"),
        (b"", "empty"),
        (b"hello", "no checkpoint"),
    ],
)
def test_files_that_are_no_weights_are_explained(content, advice):
    with pytest.raises(FormatError, match=advice):
        hptio.load(content)


def test_converting_needs_neither_torch_nor_ml_dtypes(tmp_path):
    hptio.save(ARRAYS, tmp_path / "a.safetensors")
    code = """
import sys, hptio
hptio.convert("a.safetensors", "b.hpt")
hptio.convert("b.hpt", "c.safetensors")
print({"torch", "jax", "ml_dtypes", "pydantic", "rich"} & set(sys.modules))
"""
    assert run_python(code, cwd=tmp_path).stdout == "set()\n"


@pytest.fixture
def sharded(tmp_path):
    shards = {
        name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", 1)
    }
    for name, shard in shards.items():
        safetensors.numpy.save_file({name: np.full(2, ord(name))}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin").write_bytes(b"ignored")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return index


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_load_from_their_folder_or_index(sharded, encoding):
    sharded.write_text(sharded.read_text() + "\r\n", encoding)
    for source in (sharded, sharded.parent):
        assert_same(hptio.load(source), {"a": np.full(2, 97), "b": np.full(2, 98)})


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("absent.safetensors", "'absent.safetensors', which is missing"),
        ("../x.safetensors", "outside"),
        ("/x", "outside"),
        ("model-00001-of-00002.safetensors", "lacks 'b'"),
    ],
)
def test_a_wrong_index_is_explained(sharded, shard, message):
    index = json.loads(sharded.read_text())
    index["weight_map"]["b"] = shard
    sharded.write_text(json.dumps(index))
    with pytest.raises(hptio.HptioError, match=message):
        hptio.load(sharded)


def test_unrelated_candidates_are_listed(sharded):
    hptio.save({}, sharded.with_name("other.safetensors"))
    with pytest.raises(FormatError, match=r"(?s)index\.json.*other\.safetensors"):
        hptio.load(sharded.parent)


def test_zipnns_bytes_do_not_pass_for_weights(tmp_path):
    shapes = json.dumps({"w": {"dtype": "bfloat16", "shape": "[2, 2]"}})
    path = tmp_path / "model.znn.safetensors"
    safetensors.numpy.save_file(
        {"w": np.zeros(5, np.uint8)}, path, {"znn_compressed_vectors": shapes}
    )
    with pytest.raises(FormatError, match="decompress it with ZipNN"):
        hptio.load(path)
