import json

import numpy as np
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner

import hptio
from hptio import FormatError, SchemaError
from hptio.cli import main
from tests.support import assert_same, bits, peak_mebibytes, saved, weights


def model(seed, dtype="bfloat16"):
    return {
        "w": weights((700, 1000), dtype, seed),
        "steps": np.array([seed]),
        "mask": np.float32([0, -np.inf]),
    }


def wide(seed):
    return model(seed)["w"].astype(np.float32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, lambda a, b, c: (a + b + c) / 3),
        ({"weights": [0.5, -0.25, 0]}, lambda a, b, c: 0.5 * a - 0.25 * b + 0 * c),
        (
            {"method": "task", "weights": [1, 0.3, 2], "base": saved(model(9))},
            lambda a, b, c: wide(9) + (a - wide(9)) + 0.3 * (b - wide(9)) + 2 * (c - wide(9)),
        ),
    ],
)
def test_formulas_are_rounded_once_across_formats(path, options, expected):
    sources = [
        saved(model(1) | {"note": "first"}),
        saved(model(2), format="safetensors"),
        saved(model(3), compress="zstd"),
    ]
    hptio.merge(sources, path, **options)
    merged = expected(wide(1), wide(2), wide(3))
    assert_same(
        hptio.load(path), model(1) | {"w": merged.astype(model(1)["w"].dtype), "note": "first"}
    )
    hptio.merge(sources, path, dtype="float32", force=True, **options)
    assert bits(hptio.load(path)["w"]) == bits(merged)


def test_ties_hold_only_where_every_input_has_them(path):
    x, y = weights(3), weights(3, seed=1)
    hptio.merge([saved({"a": x, "b": x, "c": x}), saved({"a": x, "b": x, "c": y})], path)
    merged = hptio.load(path)
    assert merged["a"] is merged["b"] and bits(merged["c"]) == bits((x + y) / 2)


def test_every_difference_is_listed_before_writing(path):
    first = {
        "shape": weights(2),
        "lacking": weights(1),
        "kind": weights(1),
        "quantised": weights(1),
    }
    second = {
        "shape": weights(3),
        "kind": np.array([1]),
        "quantised": weights(1, "float8_e5m2"),
        "extra": weights(1),
    }
    with pytest.raises(
        SchemaError,
        match=r"(?s)lacks 'lacking'.*'shape' has.*'kind' is int64.*--dequantize.*'extra' is not in",
    ):
        hptio.merge([saved(first), saved(second)], path)
    assert not path.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"weights": [1]},
        {"weights": [1, np.nan]},
        {"method": "task"},
        {"base": saved({})},
        {"method": "breadcrumbs"},
    ],
)
def test_wrong_options(path, options):
    with pytest.raises(ValueError, match=r"weights|base|method"):
        hptio.merge([saved({}), saved({})], path, **options)


def test_the_command(tmp_path):
    for seed in (1, 2):
        hptio.save(model(seed, "float32"), tmp_path / f"{seed}.hpt")
    arguments = [
        tmp_path / "1.hpt",
        tmp_path / "2.hpt",
        "-o",
        tmp_path / "out.safetensors",
        "--weights",
        "0.7,0.3",
    ]
    assert CliRunner().invoke(main, ["merge", *map(str, arguments)]).exit_code == 0
    assert bits(hptio.load(tmp_path / "out.safetensors")["w"]) == bits(
        0.7 * model(1, "float32")["w"] + 0.3 * model(2, "float32")["w"]
    )


def llama():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_bias=True,
    )
    return transformers.LlamaForCausalLM(config)


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2)
    )


def convolutions():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.Conv2d(5, 5, 1))


def adapted(network, folder, **options):
    """Saves an adapter with random values, and returns the state that PEFT merges it to."""
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(network, peft.LoraConfig(r=4, lora_alpha=6, **options))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    return wrapped.merge_and_unload().state_dict()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (
            llama,
            {
                "target_modules": "all-linear",
                "rank_pattern": {"q_proj": 2},
                "alpha_pattern": {"layers.1.mlp.up_proj": 20},
            },
        ),
        (
            llama,
            {
                "target_modules": ["embed_tokens", "v_proj"],
                "use_rslora": True,
                "modules_to_save": ["lm_head"],
                "bias": "lora_only",
            },
        ),
        (llama, {"target_modules": ["o_proj"], "lora_bias": True}),
        (gpt2, {"target_modules": ["c_attn", "c_proj"]}),
        (convolutions, {"target_modules": ["0", "1"]}),
    ],
)
def test_lora_matches_peft(tmp_path, path, make, options):
    network = make()
    base = saved(network.state_dict())
    expected = adapted(network, tmp_path / "adapter", **options)
    hptio.merge([base, tmp_path / "adapter"], path, method="lora")
    torch.testing.assert_close(hptio.load(path), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "edit",
    [
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"peft_type": "LOHA"},
    ],
)
def test_other_kinds_of_adapter_are_refused(tmp_path, path, edit):
    base = saved(convolutions().state_dict())
    adapted(convolutions(), tmp_path / "adapter", target_modules=["0"])
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    with pytest.raises((FormatError, SchemaError), match=next(iter(edit))):
        hptio.merge([tmp_path / "adapter"], path, method="lora", base=base)


def test_an_adapter_for_another_base_is_explained(tmp_path, path):
    adapted(convolutions(), tmp_path / "adapter", target_modules=["0", "1"])
    with pytest.raises(
        SchemaError, match=r"(?s)'0\.weight' has \(2,\).*'1\.weight' is adapted, but the base lacks"
    ):
        hptio.merge([saved({"0.weight": weights(2)}), tmp_path / "adapter"], path, method="lora")


@pytest.mark.network
def test_averaging_real_models_in_bounded_memory(path):
    sources = [f"hf://HuggingFaceTB/SmolLM2-135M{kind}" for kind in ("", "-Instruct")]
    a, b = map(hptio.load, sources)
    assert peak_mebibytes("merge", *sources, "-o", path) < 256
    assert_same(
        hptio.load(path),
        {
            name: ((x.astype(np.float32) + b[name].astype(np.float32)) / 2).astype(x.dtype)
            for name, x in a.items()
        },
    )


@pytest.mark.network
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_lora_matches_peft_on_real_models(tmp_path, path, name):
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = adapted(network, tmp_path / "adapter", target_modules="all-linear")
    hptio.merge([f"hf://{name}", tmp_path / "adapter"], path, method="lora", dtype="float32")
    merged = hptio.load(path, framework="torch")
    for key in expected.keys() - {"lm_head.weight"}:
        torch.testing.assert_close(
            merged[key.removeprefix("transformer.")], expected[key], rtol=1e-6, atol=1e-7
        )


def test_the_base_that_a_source_is_given_is_not_replaced(tmp_path):
    tensors, paths = {"w": weights((64, 64))}, [tmp_path / f"{n}.hpt" for n in "abc"]
    base, delta, other = paths
    hptio.save(tensors, base)
    hptio.save({"w": tensors["w"] * np.float32(1.0001)}, delta, base=tensors)
    hptio.save({"w": tensors["w"] * 2}, other)
    with pytest.raises(hptio.FormatError, match="needs as its base"):
        hptio.merge([other, delta], base, base=base, force=True)
    assert hptio.load(delta, base=base)["w"].shape == (64, 64)
