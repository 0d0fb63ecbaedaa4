"""Which of a folder's files is loaded, and what a suffix says about a file that is written."""

import json
import shutil

import pytest
import torch
import transformers
from click.testing import CliRunner

import hptio
from hptio import FormatError, HptioWarning
from hptio.cli import main
from hptio.formats.registry import READABLE
from tests.support import weights, writers


@pytest.fixture(scope="module")
def model():
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 4)
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    return transformers.BertModel(config)


def consolidated(folder, model):
    hptio.save({"native": weights(1)}, folder / "consolidated.safetensors")


def stale_index(folder, model):
    model.save_pretrained(folder / "whole")
    for shard in folder.glob("model-*"):
        shard.unlink()
    shutil.move(folder / "whole" / "model.safetensors", folder)


def variant(folder, model):
    type(model)(model.config).save_pretrained(folder, max_shard_size=400, variant="fp16")


def training_state(folder, model):
    hptio.save({"exp_avg": weights(1)}, folder / "optimizer.hpt")


def exports(folder, model):
    for name in "model.onnx", "tf_model.h5", "flax_model.msgpack", "model.pkl", "data.json.gz":
        (folder / name).write_bytes(b"")


@pytest.mark.parametrize("add", [consolidated, stale_index, variant, training_state, exports])
def test_a_folder_gives_what_transformers_loads(tmp_path, model, add):
    model.save_pretrained(tmp_path, max_shard_size=400)
    add(tmp_path, model)
    expected = type(model).from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(
        hptio.load(tmp_path, framework="torch"), dict(expected), rtol=0, atol=0
    )


def test_a_tensor_that_the_index_omits_is_kept(tmp_path):
    hptio.save({"a": weights(1), "mtp": weights(1)}, tmp_path / "model-00001-of-00001.safetensors")
    index = {"weight_map": {"a": "model-00001-of-00001.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.warns(HptioWarning, match="does not list 'mtp'"):
        assert list(hptio.load(tmp_path)) == ["a", "mtp"]


def test_an_export_is_loaded_only_if_there_is_nothing_else_and_is_never_replaced(tmp_path):
    writers.inline_onnx({"exported": weights(1)}, tmp_path / "model.onnx")
    assert list(hptio.load(tmp_path)) == ["exported"]
    writers.flax({"flax": weights(1)}, tmp_path / "flax_model.msgpack")
    with pytest.raises(FormatError, match="several checkpoints"):
        hptio.load(tmp_path)
    hptio.save({"new": weights(1)}, tmp_path)
    assert list(hptio.load(tmp_path)) == ["new"] and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("name", ["m.onnx", "m.H5", "m.keras", "m.pkl", "m.pt.gz", "m.pth.tar"])
def test_hpt_under_another_formats_suffix_is_refused_unless_it_was_named(tmp_path, name):
    with pytest.raises(FormatError, match='format="hpt"'):
        hptio.save(weights(1), tmp_path / name)
    hptio.save(weights(1), tmp_path / name, format="hpt")
    assert hptio.verify(tmp_path / name).format == "hpt"


def test_on_the_command_line_pth_tar_means_torch(tmp_path):
    hptio.save({"w": torch.ones(1)}, src := str(tmp_path / "a.hpt"))
    dest = str(tmp_path / "best.pth.tar")
    for arguments in ["convert", src, dest], ["merge", src, src, "--force", "-o", dest]:
        assert CliRunner().invoke(main, arguments).exit_code == 0
        assert torch.load(dest, weights_only=True) == {"w": torch.ones(1)}


def test_the_help_and_the_manual_list_every_format(request):
    page = (request.config.rootpath / "docs" / "reference" / "formats.md").read_text()
    named = "".join(line.split("|")[1] for line in page.splitlines() if line.startswith("|"))
    text = CliRunner().invoke(main, ["convert", "--help"]).output.lower()
    for name in *(format.name for format in READABLE), "distcp", "zero":
        assert name in text and f"`{name}`" in named
