"""Each scheme against a second reading of its description, however its files are laid out."""

import json
import tracemalloc

import gguf
import numpy as np
import pytest

import hptio
from hptio import HptioWarning
from hptio.formats.common import strided
from hptio.quantised.weights import dequantise
from hptio.runtime.memory import Scratch
from tests.quantised.layers import FLOAT8, MAIN, MAKERS, assert_plain, made


@pytest.mark.parametrize("kind", MAKERS)
def test_a_layer_becomes_one_plain_weight(tmp_path, kind):
    layer = made(kind)
    hptio.convert(layer.write(tmp_path / "in"), tmp_path / "out", dequantize=True)
    assert_plain(tmp_path / "out", layer)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"dtype": "float16"}


@pytest.mark.parametrize("kind", MAKERS)
def test_any_range_of_a_weight_can_be_read(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(strided, "BAND_BYTES", 1024)
    layer, random = made(kind, 96, 160), np.random.default_rng(0)
    expected = layer.values.reshape(-1)
    with hptio.open(layer.write(tmp_path)) as source:
        weight = dequantise(source)[f"fc.{layer.leaf}"]
        for count in 2 ** random.uniform(0, 12, 20):
            first = int(random.integers(expected.size - int(count) + 1))
            found = np.frombuffer(weight.view(4 * first, 4 * int(count), Scratch()), np.float32)
            np.testing.assert_allclose(found, expected[first : first + int(count)], 1e-6)


@pytest.mark.parametrize("kind", ["packed, 3 bits", "gptq", "awq", "bitsandbytes4, nested"])
def test_a_weight_of_many_chunks_streams_on_several_threads(tmp_path, kind):
    layer = made(kind, 1056, 2080)
    source, out = layer.write(tmp_path / "in", "model.hpt"), tmp_path / "out.safetensors"
    tracemalloc.start()
    try:
        hptio.convert(source, out, dequantize=True, threads=2)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_plain(out, layer)
    assert peak < layer.values.nbytes


@pytest.mark.parametrize("kind", MAIN)
def test_a_cast_of_packed_shards_expands_first(tmp_path, kind):
    layer = made(kind)
    source = layer.write(tmp_path / "in", "", format="safetensors", max_shard_size=1)
    assert len(list(source.glob("*.safetensors"))) == len(layer.tensors())
    hptio.pack(source)
    hptio.convert(source, tmp_path / "out", dtype="bfloat16")
    assert_plain(tmp_path / "out", layer, 2**-8)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"dtype": "bfloat16"}


def test_each_component_of_a_pipeline_goes_by_its_own_config(tmp_path):
    layers = {"transformer": made("awq"), "text_encoder": made("gptq"), "vae": made("float8")}
    for name, layer in layers.items():
        layer.write(tmp_path / "in" / name)
    (tmp_path / "in/model_index.json").write_text("{}")
    hptio.convert(tmp_path / "in", tmp_path / "out", dequantize=True)
    for name, layer in layers.items():
        assert_plain(tmp_path / "out" / name, layer)
        assert "quantization" not in (tmp_path / "out" / name / "config.json").read_text()


def test_a_merge_takes_each_input_by_its_values(tmp_path):
    layers = [made(kind, seed=n) for n, kind in enumerate(["gptq", "nvfp4", "int8"])]
    sources = [layer.write(tmp_path / str(n)) for n, layer in enumerate(layers)]
    hptio.merge(sources, tmp_path / "out")
    found = hptio.load(tmp_path / "out")
    assert sorted(found) == ["fc.weight", "norm"]
    np.testing.assert_allclose(found["fc.weight"], sum(x.values for x in layers) / 3, atol=1e-4)
    assert "quantization" not in (tmp_path / "out/config.json").read_text()


def test_nesting_ties_and_plain_values_are_kept(tmp_path, path):
    layer = made("nvfp4")
    hptio.save({"layers": [layer.parts, layer.parts], "step": 7}, tmp_path / "in.hpt")
    hptio.convert(tmp_path / "in.hpt", path, dequantize=True)
    found = hptio.load(path)
    first, second = found.pop("layers")
    assert found == {"step": 7} and list(first) == ["weight"]
    assert first["weight"] is second["weight"]
    np.testing.assert_allclose(first["weight"], layer.values, 1e-6)


@pytest.mark.parametrize(("model_type", "is_conv1d"), [("gpt2", True), ("gpt_bigcode", False)])
def test_a_square_conv1d_is_turned_back(tmp_path, path, model_type, is_conv1d):
    layer = made("gptq", 64, 64)
    hptio.save({"h.c_proj": layer.parts}, tmp_path / "in.hpt")
    config = {"model_type": model_type, "quantization_config": layer.settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    hptio.convert(tmp_path / "in.hpt", path, dequantize=True)
    expected = layer.values.T if is_conv1d else layer.values
    np.testing.assert_array_equal(hptio.load(path)["h.c_proj"]["weight"], expected)


@pytest.mark.parametrize("kind", ["gptq", "bitsandbytes4"])
def test_a_rescue_leaves_out_the_weight_of_a_lost_shard(tmp_path, path, kind):
    source = made(kind).write(tmp_path / "in", "", format="safetensors", max_shard_size=1)
    min(source.glob("*-00002-*")).unlink()
    with pytest.warns(HptioWarning):
        hptio.convert(source, path, dequantize=True, skip_damaged=True)
    assert list(hptio.load(path)) == ["norm"]


def test_comfyui_loses_its_marks(tmp_path, path):
    mark = np.frombuffer(b'{"format": "float8_e4m3fn"}', np.uint8)
    layer = {"weight": np.ones(2, FLOAT8), "scale_weight": np.float32([3]), "comfy_quant": mark}
    hptio.save({"fc": layer, "scaled_fp8": np.ones(0, FLOAT8)}, tmp_path / "in.safetensors")
    hptio.convert(tmp_path / "in.safetensors", path, dequantize=True)
    assert {name: list(value) for name, value in hptio.load(path).items()} == {"fc.weight": [3, 3]}


def test_gguf_nvfp4_has_a_scale_for_each_expert(tmp_path, path):
    kind, random = gguf.GGMLQuantizationType.NVFP4, np.random.default_rng(0)
    blocks, scales = random.integers(120, size=(3, 5, 72), dtype=np.uint8), np.float32([1, 2, 5])
    writer = gguf.GGUFWriter(tmp_path / "in.gguf", "llama")
    writer.add_file_type(39)
    writer.add_tensor("blk.0.ffn_up_exps.weight", blocks, raw_dtype=kind)
    writer.add_tensor("blk.0.ffn_up_exps.scale", scales)
    writer.add_tensor("blk.0.ffn_up_exps.input_scale", scales)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    hptio.convert(tmp_path / "in.gguf", path, dequantize=True)
    with hptio.open(path) as found:
        (weight,) = found.values()
        expected = gguf.dequantize(blocks, kind) * scales[:, None, None]
        np.testing.assert_array_equal(weight.read(), expected)
        assert list(found.metadata) == ["general.architecture"]


def test_the_scales_of_a_rows_blocks_may_have_a_last_axis_of_one(tmp_path):
    codes = np.arange(16.0).reshape(2, 8).astype(hptio.DType.float8_e4m3fn.numpy)
    scales = np.array([[[1], [2]], [[0.5], [4]]], np.float32)
    hptio.save({"p.weight": codes, "p.scale_weight": scales}, tmp_path / "in.safetensors")
    hptio.convert(tmp_path / "in.safetensors", tmp_path / "out.hpt", dequantize=True)
    expected = codes.astype(np.float32).reshape(2, 2, 4) * scales
    assert hptio.load(tmp_path / "out.hpt")["p.weight"].tolist() == expected.reshape(2, 8).tolist()
