"""No conversion succeeds with weights left out, unless it was told to leave them."""

import pytest
import safetensors.torch
import torch

import hptio
from hptio import FormatError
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
