"""torch's files, judged by `torch.load`."""

import argparse
import io
import json
import os
import pathlib
import zipfile
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hptio
from hptio import CorruptError, FormatError, HptioWarning
from hptio.formats.common import strided
from hptio.formats.containers import zip as zip_writer
from hptio.runtime import limits
from hptio.runtime.memory import Scratch
from tests.support import CountingFile, assert_same, bits, noise, run_python, saved
from tests.support.foreign import ALL, LEGACY, from_torch, to_torch, torch_bytes

LEGACY_FILE = {"_use_new_zipfile_serialization": False}


def comparable(value):
    if isinstance(value, torch.Tensor):
        return "tensor", bits(from_torch(value))
    if isinstance(value, dict):
        items = [(key, comparable(item)) for key, item in value.items()]
        return type(value), items, getattr(value, "_metadata", None)
    if isinstance(value, list | tuple):
        return type(value), [comparable(item) for item in value]
    return type(value), repr(value) if isinstance(value, float | complex) else value


def torch_load(data, weights_only=True):
    return torch.load(io.BytesIO(data), weights_only=weights_only)


def rezipped(data, edit=lambda name, content: content, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w", method) as new:
        for name in old.namelist():
            new.writestr(name, edit(name.partition("/")[2], old.read(name)))
    return file.getvalue()


def with_pickle(pickled, obj=None):
    return rezipped(torch_bytes(obj), lambda name, old: pickled if name == "data.pkl" else old)


@st.composite
def views(draw, dtypes):
    """Any strides at all: overlapping, broadcast, stepped and permuted."""
    dtype = draw(st.sampled_from(sorted(dtypes)))
    storage = to_torch(noise((500,), dtype, draw(st.integers(0, 9))))
    axes = st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 1, 2, 3, 5, 25])), max_size=4)
    return [
        storage.as_strided([n for n, _ in view], [s for _, s in view], draw(st.integers(0, 9)))
        for view in draw(st.lists(axes, min_size=1, max_size=3))
    ]


def state_dicts(dtypes):
    keys = st.text(max_size=3) | st.integers() | st.tuples(st.integers(), st.none())
    values = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
    return st.recursive(
        views(dtypes) | views(dtypes).map(tuple) | values,
        lambda inner: (
            st.dictionaries(keys, inner, max_size=3)
            | st.dictionaries(keys, inner, max_size=3).map(OrderedDict)
        ),
        max_leaves=5,
    )


@settings(max_examples=150)
@given(st.data(), st.booleans(), st.integers(1, 5))
def test_generated_state_dicts_read_and_write_as_torch_does(data, legacy, protocol):
    state = {"state": data.draw(state_dicts(LEGACY if legacy else ALL))}
    original = torch_bytes(state, pickle_protocol=protocol, **(LEGACY_FILE if legacy else {}))
    expected = comparable(torch_load(original, weights_only=False))
    assert comparable(hptio.load(original)) == expected
    assert comparable(torch_load(saved(hptio.open(original), format="torch"))) == expected


@pytest.mark.parametrize("options", [{}, LEGACY_FILE])
@pytest.mark.parametrize("protocol", range(6))
def test_a_training_checkpoint_comes_back_whole(options, protocol):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "parameters": dict(model.named_parameters()),
        "optimizer": optimizer.state_dict(),
        "plain": [Counter({30: 1}), {1, 2}, 1 - 2j, b"\xff", b"", 2**200, torch.bfloat16, "é\n"],
    }
    data = torch_bytes(state, pickle_protocol=protocol, **options)
    assert comparable(hptio.load(data)) == comparable(state)
    assert comparable(torch_load(saved(hptio.open(data), format="torch"))) == comparable(state)


def test_ties_are_kept_and_views_drag_nothing_along():
    big = torch.arange(100_000.0)
    tied = big[:4]
    loaded = hptio.load(torch_bytes({"a": tied, "b": tied.detach(), "c": big[2:6]}))
    assert loaded["a"] is loaded["b"] and loaded["c"].untyped_storage().nbytes() == 16
    again = torch_load(saved(loaded, format="torch"))
    assert again["a"] is again["b"] and again["c"].tolist() == [2, 3, 4, 5]


def test_lazy_flags_are_resolved():
    z = torch.randn(3, 4, dtype=torch.complex64)
    lazy = [z.conj(), z.conj().T, z.clone().conj().imag, torch._neg_view(z.conj()), z]
    lazy += [torch._neg_view(torch.arange(-2, 3).to(dtype)) for dtype in (torch.int8, torch.half)]
    assert comparable(hptio.load(torch_bytes(lazy))) == comparable(lazy)


def test_pairs_of_4_bit_floats_keep_their_bytes():
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2).T
    checkpoint = hptio.open(torch_bytes({"x": pairs}))
    assert checkpoint["x"].shape == (3, 4)
    again = torch_load(saved(checkpoint, format="torch"))["x"]
    assert again.dtype == pairs.dtype and again.view(torch.uint8).equal(pairs.view(torch.uint8))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_big_endian_and_rezipped_files(method):
    state = {"real": torch.randn(3, 2).T, "complex": torch.randn(3, dtype=torch.complex64)}

    def swap(name, content):
        if name.startswith("data/"):
            return np.frombuffer(content, "u4").byteswap().tobytes()
        return b"big" if name == "byteorder" else content

    data = rezipped(torch_bytes(state), swap, method)
    assert comparable(hptio.load(data)) == comparable(torch_load(data)) == comparable(state)


@pytest.mark.parametrize("band", [64, 1024, 1 << 20])
def test_a_transposed_tensor_is_read_a_few_times_at_most(monkeypatch, band):
    monkeypatch.setattr(strided, "BAND_BYTES", band)
    tensor = torch.randn(9, 10, 31).permute(2, 0, 1)[:, ::2]
    file = CountingFile(torch_bytes({"x": tensor}))
    stored, found = hptio.open(file)["x"], b""
    file.ranges.clear()
    for start in range(0, stored.nbytes, 100):
        found += stored.view(start, min(100, stored.nbytes - start), Scratch())
    assert found == tensor.numpy().tobytes()
    assert file.bytes_read() <= 4 * tensor.untyped_storage().nbytes()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("options", [{}, LEGACY_FILE])
@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_a_lightning_file_gives_weights_and_plain_values(tmp_path, options, protocol):
    array = noise((2, 3, 4), "float32")
    kept = {
        "best": np.float32(0.25),
        "arrays": [array, array.T, array.transpose(1, 0, 2), np.zeros((0, 2)), np.array(True)],
        "folder": pathlib.Path("/runs/1"),
        "counts": defaultdict(list, a=[frozenset([1])]),
        "dtype": np.dtype("int16"),
    }
    unknown = {
        "trap": Trap(tmp_path / "called"),
        "texts": np.array(["a"]),
    }
    state = {"state_dict": {"w": torch.ones(2)}, "big": array.astype(">f4"), "list": [print, 1]}
    data = torch_bytes(state | kept | unknown, pickle_protocol=protocol, **options)
    with pytest.warns(HptioWarning, match=r"list\.0.*trap.*texts"):
        loaded = hptio.load(data)
    assert loaded.pop("state_dict")["w"].equal(torch.ones(2))
    assert_same(loaded, {"big": array, "list": [None, 1]} | kept)
    assert not (tmp_path / "called").exists()


def test_a_tensors_attributes_are_reported():
    tensor, parameter = torch.ones(2), torch.nn.Parameter(torch.ones(1))
    tensor.note = parameter.note = "x"
    with pytest.warns(HptioWarning, match=r"'0' \(only the attributes.*'1'"):
        loaded = hptio.load(torch_bytes([tensor, parameter]))
    assert comparable(loaded) == comparable([tensor, parameter])


def test_shared_containers_come_back_at_each_place():
    shared = [torch.ones(1), {"unknown": print, "n": 1}]
    with pytest.warns(HptioWarning, match=r"'a\.1\.unknown' \(.*print\), 'b\.\*' \(.*print\)"):
        loaded = hptio.load(torch_bytes({"a": shared, "b": shared}))
    assert loaded["a"][0] is loaded["b"][0] and loaded["a"][1] == loaded["b"][1] == {"n": 1}


def test_a_flat_buffer_beside_its_views_is_within_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "VIEW_BYTES", limits.VIEW_BYTES._replace(most=0))
    flat = torch.arange(100.0)
    state = [flat, *flat.split(10), *(part.view(2, 5) for part in flat.split(10))]
    assert comparable(hptio.load(torch_bytes(state))) == comparable(state)


@pytest.mark.parametrize("text", [rb"'caf\xc3\xa9'", rb'"it\'s\n"', rb"'\\ \'\"'", b"''"])
def test_python_2_strings(text):
    data = with_pickle(b"S%b\n." % text)
    assert hptio.load(data) == torch_load(data, weights_only=False)


def test_a_class_may_have_a_name_in_any_script():
    with pytest.warns(HptioWarning, match="模型.设置"):
        assert hptio.load(with_pickle("(c模型\n设置\n)RK\1l.".encode())) == [None, 1]


def test_every_dtype_passes_the_safe_loader():
    dtypes = [dtype.torch for dtype in ALL]
    assert torch_load(saved(dtypes, format="torch")) == dtypes


def test_a_tensor_does_not_pass_for_a_size():
    class Size:
        def __reduce__(self):
            return torch.Size, (torch.ones(2),)

    with pytest.raises(CorruptError, match="expected a list of integers"):
        hptio.open(torch_bytes(Size()))


def test_declared_sizes_are_checked():
    with pytest.raises(CorruptError, match="cut short"):
        hptio.open(with_pickle(b"\x8e" + (2**60).to_bytes(8, "little")))
    tensor = torch.ones(7)
    pickled = zipfile.ZipFile(io.BytesIO(torch_bytes(tensor))).read("archive/data.pkl")
    with pytest.raises(CorruptError, match="beyond its storage"):
        hptio.open(with_pickle(pickled.replace(b"K\0K\7", b"K\1K\7"), tensor))


def test_verify_claims_only_the_checks_that_it_makes():
    big = torch.arange(900_000.0).reshape(900, 1000)
    for tensor in (big, big.T):
        data = bytearray(torch_bytes({"big": tensor, "small": torch.ones(1)}))
        assert hptio.verify(data).checksums
        data[len(data) // 2] ^= 1
        with pytest.raises(CorruptError) as caught:
            hptio.verify(data)
        assert caught.value.tensors == ("big",)
        assert not hptio.load(data, verify=False)["big"].equal(tensor)
    assert not hptio.verify(torch_bytes({"part": big[1:]})).checksums
    torch.serialization.set_crc32_options(False)
    try:
        assert not hptio.verify(torch_bytes({"big": big})).checksums
    finally:
        torch.serialization.set_crc32_options(True)


def test_opening_reads_no_tensor():
    file = CountingFile(torch_bytes({"x": torch.ones(1_000_000)}))
    assert hptio.open(file)["x"].shape == (1_000_000,) and file.bytes_read() < 100_000


@pytest.mark.parametrize("threshold", [0, 600])
def test_zip64_records_open_everywhere(tmp_path, monkeypatch, threshold):
    monkeypatch.setattr(zip_writer, "ZIP64_FROM", threshold)
    state = {"a": torch.randn(300), "b": torch.randn(2)}
    hptio.save(state, path := tmp_path / "x.pt")
    assert b"PK\6\6" in path.read_bytes() and zipfile.ZipFile(path).testzip() is None
    for loaded in (torch.load(path), torch.load(path, mmap=True), hptio.load(path, mmap=True)):
        assert comparable(loaded) == comparable(state)


def test_what_the_safe_loader_lacks_is_reported_or_refused():
    tree = {"scalar": np.float16(2), "path": pathlib.Path("a"), "frozen": frozenset([1])}
    with pytest.warns(HptioWarning, match="'scalar' as a tensor, 'path' as a string, 'frozen'"):
        loaded = torch_load(saved(tree, format="torch"))
    assert loaded == {"scalar": torch.tensor(2.0).half(), "path": "a", "frozen": {1}}
    with pytest.raises(FormatError, match="'huge'"):
        saved({"huge": 2**3000}, format="torch")


def test_a_state_dict_fills_a_dataclass():
    @dataclass
    class Linear:
        weight: np.ndarray
        bias: torch.Tensor

    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    (layer,) = hptio.load(torch_bytes(model.state_dict()), list[Linear])
    assert layer.weight.tolist() == model[0].weight.tolist() and layer.bias.equal(model[0].bias)


def test_shards_load_from_their_folder(tmp_path):
    state = torch.nn.Linear(2, 3).state_dict()
    shards = {name: f"pytorch_model-0000{n}-of-00002.bin" for n, name in enumerate(state, 1)}
    for name, shard in shards.items():
        part = OrderedDict({name: state[name]})
        part._metadata = state._metadata
        torch.save(part, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    assert comparable(hptio.load(tmp_path)) == comparable(state)


def test_torch_is_not_needed(tmp_path):
    torch.save({"w": torch.ones(2, 3).T}, tmp_path / "a.pt")
    torch.save({"dtype": torch.half}, tmp_path / "dtype.pt")
    code = """
import sys
sys.modules["torch"] = None
import hptio
hptio.convert("a.pt", "b.pt")
hptio.convert("b.pt", "c.safetensors")
print(hptio.load("b.pt", framework="numpy")["w"].sum(), hptio.load("dtype.pt")["dtype"])
"""
    assert run_python(code, cwd=tmp_path).stdout == "6.0 float16\n"
    with safetensors.safe_open(tmp_path / "c.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.large
def test_a_storage_over_4_gib(tmp_path):
    row = torch.arange(2**20, dtype=torch.int32)
    state = {"huge": row.expand(1025, -1), "after": torch.ones(3)}
    hptio.save(state, path := tmp_path / "x.pt", durable=False)
    loaded = torch.load(path, weights_only=True, mmap=True)
    assert loaded["huge"][-1].equal(row) and loaded["after"].equal(state["after"])
    assert hptio.verify(path).checksums
    path.unlink()
