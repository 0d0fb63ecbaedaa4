"""No conversion succeeds with weights left out, unless it was told to leave them."""

import gzip
import pickle
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch

import hptio
from hptio import FormatError
from hptio.formats.packing import Packing
from hptio.formats.registry import TORCH
from hptio.safetensors.torch import load_file
from hptio.storage.source import BytesSource
from tests.support import weights, writers
from tests.support.foreign import torch_bytes
from tests.support.makers import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::hptio.HptioWarning")
META = torch.ones(1, device="meta")


@pytest.mark.parametrize("dest", ["out.safetensors", "out.hpt", "out/"])
@pytest.mark.parametrize("dry_run", [False, True])
def test_lost_weights_are_listed_and_nothing_is_written(tmp_path, dest, dry_run):
    scaled = torch.ones(1)
    scaled.scale = torch.ones(1)
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False, device="meta"))
    data = torch_bytes({"model": model, "list": [META, scaled], "w": torch.ones(1)})
    lost = r"(?s)'model\.0\.weight': a placeholder.*'list\.0'.*'list\.1\.<attributes>'"
    with pytest.raises(FormatError, match=lost):
        hptio.convert(data, f"{tmp_path}/{dest}", dry_run=dry_run)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("edit", "names"),
    [
        ({"exclude": "ema.*"}, ["module.w"]),
        ({"include": "module.*"}, ["module.w"]),
        ({"subtree": "module"}, ["w"]),
        ({"unwrap": True, "exclude": "ema.w"}, ["w"]),
    ],
)
def test_weights_that_are_excluded_are_not_missed(tmp_path, edit, names):
    data = torch_bytes({"module": {"w": torch.ones(1)}, "ema": {"w": META}})
    hptio.convert(data, tmp_path / "out.safetensors", **edit)
    assert list(safetensors.torch.load_file(tmp_path / "out.safetensors")) == names


def test_neither_packing_nor_merging_hides_a_loss(tmp_path):
    torch.save({"w": torch.ones(1), "lost": META}, path := tmp_path / "a.pt")
    with pytest.raises(FormatError, match="'lost'"):
        hptio.merge([path, path], tmp_path / "merged.hpt")
    hptio.pack(path)
    with pytest.raises(FormatError, match="'lost'"):
        hptio.convert(tmp_path / "a.pt.hpt", tmp_path / "out.safetensors")


def test_placeholders_and_parts_of_a_set_are_refused(tmp_path):
    empty = safetensors.torch.save({"fc.weight": torch.empty(0), "fc.bias": torch.empty(0)})
    step = FIXTURES / "zero3" / "global_step1"
    for src in empty, *step.glob("*rank_0_*"):
        with pytest.raises(FormatError, match="ZeRO"):
            hptio.convert(src, tmp_path / "out.hpt")
    writers.split_gguf({"a": weights(8), "b": weights(8)}, tmp_path / "split")
    (tmp_path / "split" / "m-00002-of-00002.gguf").unlink()
    with pytest.raises(FormatError, match=r"'m-00002-of-00002\.gguf' is missing"):
        hptio.convert(tmp_path / "split" / "m-00001-of-00002.gguf", tmp_path / "out.hpt")


@pytest.mark.parametrize("write", [writers.split_gguf, writers.distcp, writers.zero_of(3)])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_set_converts_to_one_model_in_a_folder(tmp_path, write, is_packed):
    write(arrays := {"a": weights(8), "b": weights(9)}, tmp_path / "set")
    (tmp_path / "set" / "config.json").write_text("{}")
    if is_packed and write is not writers.distcp:
        hptio.pack(tmp_path / "set")
    written = hptio.convert(tmp_path / "set", tmp_path / "out")
    assert sorted(written.files) == ["config.json", "model.hpt"]
    found = hptio.load(tmp_path / "out", framework="numpy")
    assert {name: array.tolist() for name, array in found.items()} == {
        name: array.tolist() for name, array in arrays.items()
    }


def test_no_way_of_loading_passes_over_lost_weights(tmp_path):
    @dataclass
    class Net(hptio.FromSafeTensors):
        layers: list[torch.Tensor]

    torch.save({"layers.0": torch.ones(1), "layers.1": META}, path := tmp_path / "a.pt")
    with hptio.open(path) as opened:
        for load in [
            lambda **more: hptio.load(path, **more),
            lambda **more: hptio.load_into({"layers.0": torch.zeros(1)}, path, **more),
            lambda **more: Net.from_safetensors(path, **more),
            lambda **more: hptio.save(opened, tmp_path / "b.hpt", **more),
        ]:
            with pytest.raises(FormatError, match=r"(?s)'layers\.1'.*--allow drop"):
                load()
            load(allow="drop")
    with pytest.raises(safetensors.SafetensorError, match=r"(?s)'layers\.1'.*--exclude"):
        load_file(path)
    with pytest.raises(FormatError, match="--exclude them"):
        hptio.convert(path, tmp_path / "c.hpt", allow="drop")


@pytest.mark.parametrize("name", ["a.npz", "a.pt"])
@pytest.mark.parametrize("way", [{"exclude": "labels"}, {"include": "w"}, {"allow": "drop"}])
def test_text_that_cannot_be_read_is_dropped_only_on_request(tmp_path, name, way):
    tree, path = {"w": np.ones(1), "labels": np.array(["cat", "dog"])}, tmp_path / name
    np.savez(path, **tree) if name == "a.npz" else torch.save(tree, path)
    with pytest.raises(FormatError, match=r"(?s)'labels'.*--exclude.*--allow drop"):
        hptio.convert(path, path, force=True)
    hptio.convert(path, path, force=True, **way)
    assert list(hptio.load(path)) == ["w"]


def test_code_in_a_pickle_does_not_stop_a_conversion(tmp_path):
    data = torch_bytes({"w": torch.ones(1), "activation": torch.nn.GELU})
    assert hptio.convert(data, tmp_path / "a.hpt").tensors == 1


def test_packing_leaves_the_warnings_of_other_threads_alone():
    class Noisy(BytesSource):
        def read_into(self, offset, out):
            warnings.warn("as if from another thread", stacklevel=1)
            return super().read_into(offset, out)

    with pytest.warns(UserWarning, match="another thread"):
        packing = Packing.of(Noisy(torch_bytes({"w": torch.ones(1)})), TORCH)
    assert not packing.checkpoint.notices


def model_beside(tmp_path, path, data):
    hptio.save({"w": weights(2)}, f"{tmp_path}/model/", format="safetensors")
    (file := tmp_path / "model" / path).parent.mkdir(exist_ok=True)
    file.write_bytes(data)
    return tmp_path / "model"


@pytest.mark.parametrize(
    "path",
    [
        *("sparse_linear.pt", "codec/pytorch_model.bin", "head.pth.tar", "vocoder.onnx"),
        *("vision/__0_0.distcp", "w/.zarray", "variables/variables.data-00000-of-00001"),
        *("head.th", "checkpoint_9", "head.joblib", "speaker_model.onnx", "head_states.pt"),
    ],
)
def test_weights_that_are_neither_read_nor_carried_stop_a_conversion(tmp_path, path):
    folder = model_beside(tmp_path, path, torch_bytes({"more": torch.ones(1)}))
    with pytest.raises(FormatError, match=f"(?s)left out.*{path}.*--allow drop"):
        hptio.convert(folder, tmp_path / "out.hpt")
    with pytest.raises(FormatError, match="left out"):
        hptio.merge([folder, folder], tmp_path / "out.hpt", allow="unmatched")
    assert hptio.convert(folder, tmp_path / "out.hpt", allow="drop").tensors == 1
    written = hptio.convert(folder, tmp_path / "out").files
    assert path in written or "codec/model.hpt" in written


@pytest.mark.parametrize(
    "path",
    [
        *("pytorch_model.bin", "model.fp16.safetensors", "tf_model.h5", "onnx/decoder.onnx"),
        *("optimizer.pt", "random_states_0.pkl", "optimizer_0/__0_0.distcp", "vocab.txt.gz"),
        *("pytorch_model_fsdp_0/__0_0.distcp", "global_step9/mp_rank_00_model_states.pt"),
        *("original/consolidated.00.pth", "checkpoint-5/pytorch_model.bin", "dl_state_dict.bin"),
        *("flax_model-00001-of-00002.msgpack", "decoder_with_past_model.onnx"),
    ],
)
def test_other_forms_of_the_model_and_training_state_are_not_missed(tmp_path, path):
    folder = model_beside(tmp_path, path, torch_bytes({"w": torch.ones(1)}))
    (folder / "labels.pkl").write_bytes(pickle.dumps(["cat"]))
    (folder / "data.tgz").write_bytes(gzip.compress(b"text"))
    (folder / "events.out").write_bytes(torch_bytes({"w": torch.ones(1)})[:99])
    (folder / "tokens.bin").write_bytes(b"\1\2\3")
    assert hptio.convert(folder, tmp_path / "out.hpt").tensors == 1


def test_a_pickle_that_cannot_be_read_may_hold_weights(tmp_path):
    """As SetFit keeps its head."""
    folder = model_beside(tmp_path, "model_head.pkl", b"")
    pytest.importorskip("joblib").dump({"coef": np.ones(3)}, folder / "model_head.pkl")
    with pytest.raises(FormatError, match=r"(?s)left out.*model_head"):
        hptio.convert(folder, tmp_path / "out.hpt")
