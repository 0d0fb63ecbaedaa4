"""`match` on whole architectures, against what real converters made of them.

With `--durations=0`, pytest shows how long each pair takes.
"""

import json
import warnings
from pathlib import Path

import gguf
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

import hptio
from benchmarks.ggufs import write_f16
from tests.support import pairs

ALL = pairs.BY_OTHERS + pairs.BY_US
# These rules name each layer or expert: SD3's last block is unlike the rest, ONNX numbers its
# matrices as it meets them, and a stack is taken apart index by index.
OF_ONE_SIZE = [pairs.sd3_diffusers, pairs.bert_onnx, pairs.qwen2_moe_transformers]
SMOL = "HuggingFaceTB/SmolLM2-135M"


def read(path):
    """By the format's own library."""
    if path.suffix == ".gguf":
        return {t.name: torch.tensor(np.array(t.data)) for t in gguf.GGUFReader(path).tensors}
    if path.suffix == ".onnx":
        weights = onnx.load(path).graph.initializer
        return {t.name: torch.tensor(onnx.numpy_helper.to_array(t)) for t in weights}
    return safetensors.torch.load_file(path / "model.safetensors")


def assert_gives(remap, source, expected):
    found = hptio.load(source, remap=remap, framework="torch")
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        narrower = min(tensor.dtype, found[name].dtype, key=lambda dtype: dtype.itemsize)
        assert torch.equal(found[name].to(narrower), tensor.to(narrower)), name


def rules_for(pair, a, b):
    """Only what is known to be open may be mentioned."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        # The exporter folds the attention mask into a constant of its own.
        remap = hptio.match(a, b, allow="unmatched" if pair is pairs.bert_onnx else ())
    said = "\n".join(str(each.message) for each in caught if each.category is hptio.HptioWarning)
    return remap, said


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    known = {}

    def make(pair, size=pairs.SMALL):
        if (pair, size) not in known:
            known[pair, size] = pairs.make(pair, tmp_path_factory.mktemp(pair.__name__), size)
        return known[pair, size]

    return make


def name_of(pair):
    return pair.__name__


@pytest.mark.parametrize("pair", ALL, ids=name_of)
def test_the_rules_give_the_converted_checkpoint(pair, made, tmp_path):
    a, b = made(pair)
    remap, said = rules_for(pair, a, b)
    remap.save(tmp_path / "rules.json")
    assert_gives(tmp_path / "rules.json", a, read(b))
    assert not remap.ignore
    expected = {
        pairs.bert_onnx: "all its elements are equal",
        pairs.qwen2_moe_transformers: "a stack is taken apart",
        pairs.resnet_nhwc: "num_batches_tracked",
    }
    assert expected[pair] in said if pair in expected else not said


@pytest.mark.parametrize("pair", ALL, ids=name_of)
def test_the_way_back_is_found_too(pair, made):
    a, b = made(pair)
    assert_gives(rules_for(pair, b, a)[0], b, read(a))


@pytest.mark.parametrize("pair", [pair for pair in ALL if pair not in OF_ONE_SIZE], ids=name_of)
def test_the_rules_of_a_small_model_convert_a_larger_one(pair, made):
    a, b = made(pair, pairs.LARGER)
    assert_gives(rules_for(pair, *made(pair))[0], a, read(b))


@pytest.mark.parametrize(
    ("size", "doubt"),
    [
        (pairs.Size(1, 4, 2, 8, 0), ""),
        (pairs.Size(4, 4, 1, 8, 0), "num_key_value_heads is 1"),
        (pairs.Size(2, 2, 1, 8, 0), "num_key_value_heads is 1"),
        (pairs.Size(2, 8, 4, 16, 0), ""),
        (
            pairs.Size(2, 4, 4, 8, 0),
            "taken for num_key_value_heads, but is also num_attention_heads",
        ),
        (
            pairs.Size(2, 2, 2, 8, 0),
            "taken for num_attention_heads, but is also num_key_value_heads",
        ),
        (pairs.Size(2, 4, 2, 4, 0), "either may be the fixed one"),
    ],
)
def test_sizes_that_coincide_in_the_small_model(size, doubt, made):
    remap, said = rules_for(pairs.llama_meta, *made(pairs.llama_meta, size))
    assert doubt in said if doubt else not said
    a, b = made(pairs.llama_meta, pairs.LARGER)
    assert_gives(remap, a, read(b))


@pytest.mark.parametrize(
    "pair",
    [pairs.llama_meta, pairs.llama_scanned, pairs.neox_split, pairs.sd3_diffusers],
    ids=name_of,
)
def test_an_export_runs_the_rules_backwards(pair, made, tmp_path):
    a, b = made(pair)
    hptio.export(b, tmp_path / "back", like=a, remap=hptio.match(a, b))
    found, expected = read(tmp_path / "back"), read(a)
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], tensor) for name, tensor in expected.items())


def downloaded(name, *files):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", *files]))


@pytest.mark.network
@pytest.mark.parametrize(
    ("pair", "port"),
    [(pairs.llama_meta, pairs.meta_llama), (pairs.llama_scanned, pairs.scanned_llama)],
    ids=["meta", "scanned"],
)
def test_rules_of_a_tiny_llama_port_smollm2(pair, port, made):
    smol = downloaded(SMOL, "model.safetensors")
    expected = port(read(smol), json.loads((smol / "config.json").read_text()))
    assert_gives(hptio.match(*made(pair)), smol, expected)


@pytest.mark.network
def test_smollm2_and_its_gguf(made, tmp_path):
    smol = downloaded(SMOL, "model.safetensors")
    write_f16(smol, path := tmp_path / "smol.gguf")
    remap = hptio.match(smol, path)
    assert_gives(remap, smol, read(path))
    tiny = hptio.match(*made(pairs.llama_gguf))
    assert json.loads(remap.to_json()) == json.loads(tiny.to_json())


@pytest.mark.network
def test_minilm_and_its_published_onnx_export():
    a = downloaded("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    b = downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx") / "onnx/model.onnx"
    with pytest.warns(hptio.HptioWarning, match="unused:\n  'pooler.dense.bias'"):
        remap = hptio.match(a, b)
    assert_gives(remap, a, read(b))
