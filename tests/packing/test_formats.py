"""Packing the formats beyond safetensors, torch and GGUF. Their own libraries write the inputs."""

import os
import pickle
import shutil
import sys

import flax.serialization
import h5py
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import hptio
from hptio import CorruptError, FormatError, HptioWarning
from hptio.packing.originals import external_layouts, open_packing
from tests.formats.test_bit_flips import flipped
from tests.packing.test_mount import mounted, seen
from tests.support import bits, weights, writers
from tests.support.folders import snapshot
from tests.support.tensors import each

ARRAYS = {name: weights((200, 160), seed=seed) for seed, name in enumerate("abc")}
SMALL = {"bias": weights(5, seed=9)}


def external(arrays, path, **options):
    tensors = [numpy_helper.from_array(array, name) for name, array in (arrays | SMALL).items()]
    onnx.save(writers.onnx_model(tensors), path, save_as_external_data=True, **options)


def mixed_hdf5(arrays, path):
    with h5py.File(path, "w") as file:
        file.attrs["backend"] = "tensorflow"
        for name, array in arrays.items():
            file.create_dataset(f"layer/{name}", data=array)
        file.create_dataset("deflated", data=SMALL["bias"], compression="gzip")


def flax_tree(arrays, path):
    tree = {"params": arrays, "step": np.int32(7), "name": "net", "phase": 1j}
    path.write_bytes(flax.serialization.msgpack_serialize(tree))


KINDS = {
    "model.onnx": writers.inline_onnx,
    "data.onnx": lambda arrays, path: external(arrays, path, location="data.onnx_data"),
    "odd.onnx": lambda arrays, path: external(arrays, path, location="weights.pb"),
    "each.onnx": lambda arrays, path: external(arrays, path, all_tensors_to_one_file=False),
    "flax_model.msgpack": flax_tree,
    "tf_model.h5": writers.hdf5,
    "mixed.h5": mixed_hdf5,
    "model.keras": writers.keras,
    "model.nemo": writers.nemo,
    "model.jit": writers.torchscript,
    "model.pkl": writers.pickle_of(5),
    "a.npy": lambda arrays, path: np.save(path, np.vstack([*arrays.values()])),
    "fortran.npy": lambda arrays, path: np.save(path, np.vstack([*arrays.values()]).T),
    "model.npz": lambda arrays, path: np.savez(path, **arrays),
}


def written(folder, name, arrays=ARRAYS):
    folder.mkdir()
    KINDS[name](arrays, folder / name)
    return folder


def content(src):
    with hptio.open(src) as checkpoint:
        tensors = {name: bits(tensor.read()) for name, tensor in checkpoint.items()}
        return tensors, checkpoint.metadata, repr(checkpoint.tree)


@pytest.mark.parametrize("name", KINDS)
def test_a_packed_file_loads_unpacks_and_shows_as_its_original(tmp_path, name):
    folder = written(tmp_path / "model", name)
    before, expected = snapshot(folder), content(folder / name)
    originals = {path.name: path.read_bytes() for path in folder.iterdir()}
    report = hptio.pack(folder, packed := tmp_path / "packed")
    assert {file.action for file in report.files} == {"packed"}
    assert report.stored_bytes < 0.9 * report.source_bytes
    assert content(packed) == content(packed / name) == content(packed / f"{name}.hpt") == expected
    assert hptio.verify(packed).checksums
    with seen(packed) as files:
        assert {path: file.read(0, file.size) for path, file in files.items()} == originals
    hptio.pack(folder)
    assert content(folder) == expected
    hptio.unpack(folder)
    assert snapshot(folder) == before


@pytest.mark.parametrize("name", ["model.onnx", "data.onnx", "odd.onnx", "tf_model.h5"])
@pytest.mark.parametrize("is_packed_first", [False, True])
def test_deltas_over_a_packed_base(tmp_path, name, is_packed_first):
    hptio.pack(base := written(tmp_path / "base", name))
    tuned = written(tmp_path / "tuned", name, ARRAYS | {"c": weights((200, 160), seed=7)})
    before, expected = snapshot(tuned), content(tuned)
    size = sum(path.stat().st_size for path in tuned.iterdir())
    if is_packed_first:
        hptio.pack(tuned)
    assert hptio.pack(tuned, base=base).stored_bytes < 0.35 * size
    assert content(tuned) == expected
    hptio.pack(tuned, whole := tmp_path / "elsewhere" / "whole")
    hptio.unpack(tuned, tmp_path / "back", base=base.rename(tmp_path / "moved"))
    hptio.unpack(whole)
    assert snapshot(tmp_path / "back") == snapshot(whole) == before


def test_packed_data_stands_alone_and_either_file_may_be_packed(tmp_path):
    folder = written(tmp_path / "model", "odd.onnx")
    expected = content(folder)
    for name in "weights.pb", "odd.onnx":
        hptio.pack(folder / name, packed := tmp_path / f"{name}.hpt")
        shutil.copytree(folder, half := tmp_path / name)
        shutil.copy(packed, half)
        (half / name).unlink()
        assert content(half) == expected
        hptio.pack(half)  # As after a kill.
        assert (half / "weights.pb.hpt").exists()
    (tmp_path / "odd.onnx.hpt").unlink()
    data = tmp_path / "weights.pb.hpt"
    assert each(bits, hptio.load(data)) == each(bits, ARRAYS)
    hptio.save(ARRAYS, delta := tmp_path / "delta.hpt", base=data)
    assert delta.stat().st_size < 2000


def test_exports_are_no_rivals_of_a_folders_model_and_outlast_it(tmp_path):
    folder = written(tmp_path / "model", "odd.onnx")
    writers.hdf5(ARRAYS, folder / "tf_model.h5")
    hptio.save(SMALL, folder, format="torch")
    hptio.pack(folder)
    exports = {"odd.onnx.hpt", "weights.pb.hpt", "tf_model.h5.hpt"}
    assert list(hptio.load(folder)) == ["bias"]
    hptio.convert(folder, copy := tmp_path / "copy", format="safetensors")
    hptio.save({"new": SMALL["bias"]}, folder, format="torch")
    assert list(hptio.load(folder)) == ["new"]
    assert exports <= set(os.listdir(folder)) & set(os.listdir(copy))
    for name in "tf_model.h5.hpt", "weights.pb.hpt":
        with flipped(folder / name, 5000), pytest.raises(CorruptError, match=name):
            hptio.verify(folder)


def test_exports_in_a_subfolder_alone_are_verified(tmp_path):
    written(tmp_path / "onnx", "data.onnx")
    hptio.pack(tmp_path)
    assert list(hptio.verify(tmp_path).components) == [
        "onnx/data.onnx.hpt",
        "onnx/data.onnx_data.hpt",
    ]


def test_an_export_beside_a_packed_form_that_differs_is_refused(tmp_path):
    hptio.pack(written(tmp_path / "other", "model.onnx", SMALL), tmp_path / "packed")
    shutil.copy(tmp_path / "packed/model.onnx.hpt", folder := written(tmp_path / "m", "model.onnx"))
    with pytest.raises(FormatError, match="differ"):
        hptio.load(folder)


def test_what_has_no_range_or_only_looks_like_weights_is_copied_in_silence(tmp_path):
    (folder := tmp_path / "model").mkdir()
    np.savez_compressed(folder / "deflated.npz", **ARRAYS)
    writers.chunked_hdf5(ARRAYS, folder / "chunked.h5")
    writers.gzipped(ARRAYS, folder / "model.gz")
    (folder / "settings").write_bytes(pickle.dumps({"rate": 0.1}))
    (folder / "protobuf").write_bytes(b"\x08\x01\x12\x04text")
    (folder / "msgpack").write_bytes(b"\x81\xa1a\x01")
    assert {file.action for file in hptio.pack(folder, tmp_path / "copy").files} == {"copied"}


def test_what_is_cut_short_or_lacks_its_library_is_copied_with_a_warning(tmp_path, monkeypatch):
    folder = written(tmp_path / "model", "data.onnx")
    os.truncate(folder / "data.onnx_data", 1000)
    writers.hdf5(ARRAYS, folder / "blob")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.warns(HptioWarning) as caught:
        report = hptio.pack(folder, tmp_path / "copy")
    assert [file.action for file in report.files] == ["copied", "packed", "copied"]
    assert "h5py" in str(caught[0].message)
    assert "cut short" in str(caught[1].message)


def test_blobs_are_found_by_content_and_data_by_its_models_link(tmp_path):
    (repo := tmp_path / "models--org--name").mkdir()
    (links := repo / "snapshots" / "0123").mkdir(parents=True)
    for number, file in enumerate(sorted(written(repo / "blobs", "data.onnx").iterdir())):
        (links / file.name).symlink_to(file.rename(file.with_name(str(number))))
    layouts = external_layouts(map(str, links.iterdir()))
    for blob, arrays in ("0", SMALL), ("1", ARRAYS):
        with open_packing(str(repo / "blobs" / blob), layouts) as packing:
            found = [bits(region.read()) for region in packing.regions.values()]
        assert found == [*map(bits, arrays.values())]


def test_the_chunks_of_a_huge_flax_array_are_regions(tmp_path, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 1 << 20)
    flax_tree({"w": weights((1024, 512))}, path := tmp_path / "model.msgpack")
    report = hptio.pack(path, packed := tmp_path / "model.msgpack.hpt")
    assert report.stored_bytes < 0.86 * report.source_bytes
    assert content(packed) == content(path)


@pytest.mark.network
@pytest.mark.parametrize("has_external_data", [False, True])
def test_onnxruntime_runs_a_real_model_through_the_mount(tmp_path, has_external_data):
    from huggingface_hub import hf_hub_download

    runtime = pytest.importorskip("onnxruntime")
    real = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    (folder := tmp_path / "model").mkdir()
    options = {"save_as_external_data": has_external_data, "location": "model.onnx_data"}
    onnx.save(onnx.load(real), folder / "model.onnx", **options)
    report = hptio.pack(folder)
    assert report.stored_bytes < 0.85 * report.source_bytes

    def run(path):
        ids = np.array([[101, 7592, 2088, 102]])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return runtime.InferenceSession(str(path)).run(None, inputs)[0]

    with mounted(folder, tmp_path / "view"):
        assert bits(run(tmp_path / "view" / "model.onnx")) == bits(run(real))
    assert content(folder) == content(real)


@pytest.mark.parametrize("name", ["model.onnx", "odd.onnx", "mixed.h5"])
def test_an_export_and_the_model_that_it_was_made_of_are_bases_of_each_other(tmp_path, name):
    renamed = {f"model.{key}.weight": value for key, value in ARRAYS.items()}
    hptio.save(renamed, model := tmp_path / "model", format="safetensors", max_shard_size=10**9)
    export = written(tmp_path / "export", name)
    for number, (src, base) in enumerate([(export, model), (model, export)]):
        report = hptio.pack(src, packed := tmp_path / str(number), base=base)
        assert report.stored_bytes < 0.03 * report.source_bytes
        assert content(packed) == content(src)
