"""Adapters whose merge takes more than adding a product to the tensor of the same name."""

import json
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import hptio
from hptio import FormatError, HptioWarning, SchemaError
from tests.support.adapters import (
    ARCHITECTURES,
    TOKENS,
    WORDS,
    assert_acts_as,
    merge_into,
    saved_adapter,
    saved_base,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_merges(adapted, inputs=WORDS):
    merge_into("out", "base", "adapter")
    assert_acts_as("out", adapted, inputs)


def assert_refused(message, *sources):
    with pytest.raises((SchemaError, FormatError), match=message):
        merge_into("out", *sources or ("base", "adapter"))
    assert not Path("out").exists()


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "gpt_bigcode"])
def test_a_square_layer_goes_by_its_family_and_not_by_the_flag(name, use_dora):
    # Only GPT-2's are Conv1D. PEFT saves the flag of the last layer that it met, the head.
    base = saved_base(name, "base", tie_word_embeddings=False)
    options = {"target_modules": ["attn.c_proj", "lm_head"], "use_dora": use_dora}
    assert_merges(saved_adapter(base, "adapter", fan_in_fan_out=True, **options))


def test_a_square_layer_that_nothing_settles_is_refused():
    base = torch.nn.Sequential(hf.Conv1D(4, 4), hf.Conv1D(6, 4), torch.nn.Linear(6, 2))
    hptio.save(base.state_dict(), "base.hpt")
    saved_adapter(base, "adapter", target_modules=["0", "2"])
    assert_refused("'0.weight' is square, and the files do not say", "base.hpt", "adapter")


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [3, 7]}, True),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        (
            {
                "target_modules": ["q_proj"],
                "modules_to_save": ["embed_tokens"],
                "ensure_weight_tying": True,
            },
            True,
        ),
    ],
)
def test_a_head_is_untied_only_if_it_comes_to_differ(options, stays_tied):
    base = saved_base("llama", "base", tie_word_embeddings=True)
    assert_merges(saved_adapter(base, "adapter", **options))
    assert config_of("out")["tie_word_embeddings"] == stays_tied
    assert ("lm_head.weight" in load_file("out/model.safetensors")) != stays_tied


def test_a_single_file_cannot_say_that_it_is_untied(path):
    base = saved_base("llama", "base", tie_word_embeddings=True)
    saved_adapter(base, "adapter", target_modules=["embed_tokens"])
    with pytest.raises(hptio.SchemaError, match="--allow drop"):
        hptio.merge(["base", "adapter"], path, method="lora")
    with pytest.warns(HptioWarning, match="must be loaded with tie_word_embeddings=False"):
        hptio.merge(["base", "adapter"], path, method="lora", allow="drop")


def test_a_head_that_no_config_can_untie_is_refused():
    saved_adapter(saved_base("t5", "base"), "adapter", target_modules=["lm_head"])
    assert_refused("cannot untie them")


@pytest.mark.parametrize(
    ("name", "targets", "copied"),
    [
        ("gpt_neox", ["query_key_value"], ["lm_head"]),
        ("mixtral", ["q_proj"], ["gate"]),
        ("llava", ["v_proj", "linear_1"], None),
        ("vit", ["v_proj", "o_proj", "fc2"], ["classifier"]),
    ],
)
def test_names_that_change_on_loading_stay_as_in_the_file(name, targets, copied):
    base = saved_base(name, "base")
    adapted = saved_adapter(base, "adapter", target_modules=targets, modules_to_save=copied)
    assert_merges(adapted, ARCHITECTURES[name].inputs)
    assert load_file("out/model.safetensors").keys() == load_file("base/model.safetensors").keys()


@pytest.mark.parametrize("stacks", [["gate_up_proj"], ["down_proj"], ["gate_up_proj", "down_proj"]])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_experts_take_their_share_of_a_stack(name, stacks):
    options = {"target_modules": [], "target_parameters": [f"experts.{each}" for each in stacks]}
    assert_merges(saved_adapter(saved_base(name, "base"), "adapter", **options))


def tokenizer(*added):
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(TOKENS)}, unk_token="w0")
    result = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    result.add_tokens(list(added))
    return result


@pytest.mark.parametrize(
    ("name", "is_tied", "options"),
    [
        ("llama", True, {}),
        ("llama", True, {"trainable_token_indices": [TOKENS, TOKENS + 1]}),
        ("llama", False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gemma3", True, {}),
        ("bart", True, {}),
    ],
)
def test_a_grown_vocabulary_comes_with_the_adapters_tokenizer(name, is_tied, options):
    base = saved_base(name, "base", tie_word_embeddings=is_tied)
    tokenizer().save_pretrained("base")
    base.resize_token_embeddings(TOKENS + 2, mean_resizing=False)
    adapted = saved_adapter(base, "adapter", True, target_modules=["q_proj"], **options)
    grown = tokenizer("<user>", "<end>")
    grown.chat_template = "<user>{{ messages[0].content }}<end>"
    grown.save_pretrained("adapter")

    assert_merges(adapted, {"input_ids": torch.tensor([[5, TOKENS, 9, TOKENS + 1]])})

    found = hf.PreTrainedTokenizerFast.from_pretrained("out")
    assert found.get_vocab() == grown.get_vocab() and found.chat_template == grown.chat_template


@pytest.mark.parametrize(
    ("name", "copied", "lacking"),
    [
        ("llama", ["embed_tokens"], "lm_head"),
        ("llama", ["lm_head"], "model.embed_tokens"),
        ("bart", ["shared", "lm_head"], "model.encoder.embed_tokens"),
    ],
)
def test_every_table_and_the_head_must_grow(name, copied, lacking):
    base = saved_base(name, "base", tie_word_embeddings=False)
    base.resize_token_embeddings(TOKENS + 2, mean_resizing=False)
    saved_adapter(base, "adapter", False, target_modules=["q_proj"], modules_to_save=copied)
    assert_refused(f"from 60 to 62, but the adapter has no resized '{lacking}.weight'")


def test_the_biases_of_a_copied_module_are_written_once():
    options = {"target_modules": ["key"], "bias": "all", "task_type": "SEQ_CLS"}
    assert_merges(saved_adapter(saved_base("roberta", "base"), "adapter", **options))


def test_the_bases_vocabulary_does_not_stay_beside_the_adapters():
    saved_adapter(saved_base("llama", "base"), "adapter", target_modules=["q_proj"])
    Path("base/tokenizer.model").write_bytes(b"outdated")
    tokenizer().save_pretrained("adapter")
    with pytest.warns(HptioWarning, match=r"(?s)left out.*tokenizer\.model"):
        merge_into("out", "base", "adapter")
    assert not Path("out/tokenizer.model").exists() and Path("out/tokenizer.json").exists()


def two_adapters(**options):
    for folder, rank in (("one", 2), ("two", 5)):
        base = saved_base("llama", "base")
        torch.manual_seed(rank)
        saved_adapter(base, folder, r=rank, target_modules=["q_proj", "up_proj"], **options)


def test_several_adapters_add_up_as_products():
    two_adapters()
    model = peft.PeftModel.from_pretrained(saved_base("llama", "base"), "one", "one")
    model.load_adapter("two", "two")
    model.add_weighted_adapter(["one", "two"], [0.75, -0.5], "both", combination_type="cat")
    model.set_adapter("both")
    merge_into("out", "base", "one", "two", weights=[0.75, -0.5])
    assert_acts_as("out", model.eval())


def test_adapters_that_disagree_on_a_whole_tensor_or_the_tokenizer_are_refused():
    two_adapters(modules_to_save=["lm_head"])
    assert_refused("'lm_head.weight' is replaced, and another adapter", "base", "one", "two")
    two_adapters()
    for folder in ("one", "two"):
        tokenizer(folder).save_pretrained(folder)
    assert_refused("different tokenizers", "base", "one", "two")


@pytest.mark.parametrize("kind", ["Lora", "Vera", "OFT", "HRA"])
def test_adapters_are_not_blended_tensor_by_tensor(kind):
    config = getattr(peft, f"{kind}Config")(
        target_modules=["q_proj"], **{"oft_block_size": 4} if kind == "OFT" else {}
    )
    for folder in ("one", "two"):
        trained(peft.get_peft_model(saved_base("llama", "base"), config)).save_pretrained(folder)
    with pytest.raises(SchemaError, match="lora method"):
        hptio.merge(["one", "two"], "out")
    assert not Path("out").exists()


def test_a_quantised_base_is_expanded_first():
    base = saved_base("llama", "base")
    tensors = load_file("base/model.safetensors", backend="pread")  # Windows keeps a mapped file.
    name = "model.layers.0.mlp.up_proj.weight"
    scales = tensors[name].abs().amax(1, keepdim=True) / 448
    codes = (tensors[name] / scales).to(torch.float8_e4m3fn)
    save_file(tensors | {name: codes, f"{name}_scale": scales}, "base/model.safetensors")
    config = config_of("base") | {"quantization_config": {"quant_method": "fbgemm_fp8"}}
    Path("base/config.json").write_text(json.dumps(config))
    base.get_parameter(name).data = codes.float() * scales
    assert_merges(saved_adapter(base, "adapter", target_modules=["up_proj"], use_dora=True))
    assert "quantization_config" not in config_of("out")


def stacked_adapters(first, second):
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Embedding(9, 6), torch.nn.Linear(6, 5))
    hptio.save(base.state_dict(), "base.hpt")
    one, two = (peft.LoraConfig(r=2, **{"target_modules": ["0", "1"]} | x) for x in (first, second))
    adapted = peft.get_peft_model(base, one, adapter_name="one")
    adapted.add_adapter("two", two)
    adapted.base_model.set_adapter(["one", "two"])
    for name, value in adapted.named_parameters():
        value.data += 0.2 * torch.randn_like(value) * ("lora_" in name)
    adapted.eval().save_pretrained(".", save_embedding_layers=False)
    return adapted


@pytest.mark.parametrize("doras", [(False, True), (True, True), (True, False)])
def test_dora_scales_the_adapters_before_it(doras):
    adapted = stacked_adapters(*({"use_dora": each} for each in doras))
    hptio.merge(["base.hpt", "one", "two"], "out.hpt", method="lora")
    out = hptio.load("out.hpt")
    found = out["0.weight"] @ out["1.weight"].T + out["1.bias"]
    torch.testing.assert_close(found, adapted(torch.arange(9)), atol=1e-4, rtol=1e-4)


def test_dora_after_a_lora_bias_is_refused():
    stacked_adapters({"lora_bias": True, "target_modules": ["1"]}, {"use_dora": True})
    assert_refused("earlier lora_bias", "base.hpt", "one", "two")
