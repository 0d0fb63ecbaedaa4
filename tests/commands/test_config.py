"""The config.json beside changed weights stays true."""

import json

import numpy as np
import pytest
import torch
import transformers

import hptio
from hptio import FormatError
from tests.quantised.layers import assert_plain, made
from tests.support import saved


def model_with(folder, text):
    folder.mkdir()
    hptio.save({"w": np.ones(3, np.float32)}, folder / "model.safetensors")
    (folder / "config.json").write_text(text)
    return folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def nested(dtype):
    return {
        "torch_dtype": dtype,
        "text_config": {"dtype": dtype, "audio_config": {"dtype": dtype}},
        "vision_config": {"dtype": None},
        "encoder": {"model_type": "bert", "dtype": dtype},
        "features": {"dtype": "float32", "name": "é"},
    }


@pytest.mark.parametrize("command", ["convert", "convert a file", "merge"])
def test_every_part_follows_a_cast(tmp_path, command):
    source, out = model_with(tmp_path / "in", json.dumps(nested("float32"))), f"{tmp_path}/out/"
    if command == "merge":
        hptio.merge([source, source], out, dtype="float16")
    else:
        src = source if command == "convert" else source / "model.safetensors"
        hptio.convert(src, out, dtype=np.float16)
    assert config_in(tmp_path / "out") == nested("float16")
    assert config_in(source) == nested("float32")


@pytest.mark.parametrize("dtype", [None, "float32", "float8_e4m3fn"])
def test_a_config_with_nothing_to_change_keeps_its_bytes(tmp_path, dtype):
    source = model_with(tmp_path / "in", text := '{ "dtype":"float32" }')
    hptio.convert(source, tmp_path / "out", dtype=dtype, dequantize=not dtype)
    assert (tmp_path / "out/config.json").read_text() == text


def test_a_config_that_is_not_carried_is_not_written(tmp_path):
    source = model_with(tmp_path / "in", '{"dtype": "float32"}')
    hptio.save({"w": np.ones(3)}, source / "ema.pt")
    hptio.convert(source / "ema.pt", f"{tmp_path}/out/", dtype="float16")
    hptio.convert(source / "model.safetensors", source / "half.hpt", dtype="float16")
    assert not (tmp_path / "out/config.json").exists()
    assert config_in(source) == {"dtype": "float32"}


def test_a_broken_config_stops_only_what_depends_on_it(tmp_path):
    source = model_with(tmp_path / "in", "{")
    with pytest.raises(hptio.FormatError, match=r"config\.json is not valid JSON.*repair it"):
        hptio.convert(source, tmp_path / "out", dtype="float16")
    assert not (tmp_path / "out").exists()
    hptio.convert(source, tmp_path / "out")
    assert (tmp_path / "out/config.json").read_text() == "{"


def test_a_folder_may_be_expanded_in_place(tmp_path):
    (layer := made("gptq")).write(tmp_path)
    (tmp_path / "quantize_config.json").write_text("{}")
    hptio.convert(tmp_path, tmp_path, dtype="float32", format="safetensors", force=True)
    assert not (tmp_path / "quantize_config.json").exists()
    assert_plain(tmp_path, layer)
    assert config_in(tmp_path) == {"dtype": "float32"}


@pytest.mark.parametrize("place", ["text_config", "quantize_config.json"])
def test_the_quantisation_is_found_and_removed_wherever_it_is_stated(tmp_path, place):
    source = (layer := made("gptq")).write(tmp_path / "in")
    config = {"text_config": {"quantization_config": layer.settings}}
    if place != "text_config":
        config = {"text_config": {}}
        (source / place).write_text('{"bits": 4, "desc_act": true}')
    (source / "config.json").write_text(json.dumps(config))
    written = hptio.convert(source, tmp_path / "out", dequantize=True)
    assert_plain(tmp_path / "out", layer)
    assert config_in(tmp_path / "out") == {"text_config": {}}
    assert sorted(written.files) == sorted(path.name for path in (tmp_path / "out").iterdir())
    assert written.files == ["model.hpt", "config.json"]


def test_keep_may_hold_all_quantised_weights_out_of_a_cast(tmp_path, path):
    source = (layer := made("float8")).write(tmp_path / "in")
    hptio.convert(source, tmp_path / "out", dtype="bfloat16", keep="fc.weight")
    found = {name: each.dtype for name, each in hptio.load(tmp_path / "out").items()}
    assert found == {name: each.dtype for name, each in layer.tensors().items()} | {
        "norm": hptio.DType.bfloat16.numpy
    }
    expected = {"dtype": "bfloat16", "quantization_config": layer.settings}
    assert config_in(tmp_path / "out") == expected
    two = saved({"a": made("int8").parts, "b": made("int8").parts})
    with pytest.raises(FormatError, match=r"keep matches the quantised 'a\.weight'"):
        hptio.convert(two, path, dtype="float16", keep="a.*")


def test_transformers_loads_a_cast_model_in_its_new_dtype(tmp_path):
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    transformers.GPT2Model(config).save_pretrained(tmp_path / "in")
    hptio.convert(tmp_path / "in", tmp_path / "out", dtype="bfloat16", format="safetensors")
    assert transformers.GPT2Model.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


def test_a_cast_optimizer_goes_on_from_its_step(path):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer, weight.grad = torch.optim.AdamW([weight]), torch.ones(2)
    optimizer.step()
    optimizer.state[weight]["step"].fill_(10_001)
    state = {"optimizer": optimizer.state_dict(), "ssm.log_step": torch.ones(4)}
    hptio.convert(saved(state), path, dtype="bfloat16")
    for found in (hptio.load(path), hptio.load(saved(state), dtype="bfloat16")):
        assert found["optimizer"]["state"][0]["exp_avg"].dtype == torch.bfloat16
        assert found["ssm.log_step"].dtype == torch.bfloat16
        optimizer.load_state_dict(found["optimizer"])
        optimizer.step()
        assert optimizer.state[weight]["step"] == 10_002
