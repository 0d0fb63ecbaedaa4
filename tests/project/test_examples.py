"""The examples compute what independent implementations do."""

from fnmatch import fnmatchcase

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download

from examples import demo, gpt2, resnet
from tests.support import bits, weights
from tests.support.reference_resnet import resnet18, small_resnet18

PROMPT = [464, 361, 286, 120, 318]
TOLERANCE = {"atol": 1e-3, "rtol": 0}


def small_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_embd=48,
        n_layer=2,
        n_inner=64,
        n_positions=32,
        vocab_size=512,
        bos_token_id=0,
        eos_token_id=0,
        # Unlike the real models' values, so that they must come from the config.
        n_head=4,
        layer_norm_epsilon=1e-3,
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    # Fresh biases are all zero, which would hide a wrong split.
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def greedy(reference, prompt, count):
    return reference.generate(torch.tensor([prompt]), max_new_tokens=count)[0].tolist()


def assert_gpt2_matches(model, reference):
    expected = reference(torch.tensor([PROMPT])).logits[0].numpy(force=True)
    np.testing.assert_allclose(model(PROMPT), expected, **TOLERANCE, strict=True)
    assert model.generate(PROMPT, 10) == greedy(reference, PROMPT, 10)
    assert model.head is model.embedding


def assert_gpt2_is_written_back(model, path, original, written):
    model.to_safetensors(written, path)
    expected, found = map(safetensors.numpy.load_file, (original, written))
    assert found.keys() == {name for name in expected if not fnmatchcase(name, "*.attn.bias")}
    assert [name for name in found if bits(found[name]) != bits(expected[name])] == []


@pytest.mark.parametrize("path", ["transformer", ""])
def test_small_gpt2(path, tmp_path):
    reference = small_gpt2()
    (reference if path else reference.transformer).save_pretrained(tmp_path)
    model = gpt2.load(tmp_path)
    assert_gpt2_matches(model, reference)
    assert_gpt2_is_written_back(
        model, path, tmp_path / "model.safetensors", tmp_path / "written.safetensors"
    )


@pytest.mark.network
@pytest.mark.parametrize(
    ("repo", "path"), [("distilbert/distilgpt2", "transformer"), ("openai-community/gpt2", "")]
)
def test_real_gpt2(repo, path, tmp_path):
    model = gpt2.load(f"hf://{repo}")
    assert_gpt2_matches(model, transformers.GPT2LMHeadModel.from_pretrained(repo))
    assert_gpt2_is_written_back(
        model, path, hf_hub_download(repo, "model.safetensors"), tmp_path / "written.safetensors"
    )


def test_gpt2_script_continues_the_prompt(tmp_path, capsys):
    reference = small_gpt2()
    reference.save_pretrained(tmp_path)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(512)}))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    gpt2.main("7", str(tmp_path))
    assert list(map(int, capsys.readouterr().out.split())) == greedy(reference, [7], 20)


def reference_logits(reference, image):
    return reference(torch.from_numpy(image).permute(2, 0, 1)[None])[0].numpy(force=True)


def assert_resnet_matches(model, reference):
    # Unequal sides, one of them odd, expose swapped axes and wrong padding.
    image = np.random.default_rng(0).standard_normal((224, 201, 3), np.float32)
    expected = reference_logits(reference, image)
    np.testing.assert_allclose(model(image), expected, **TOLERANCE, strict=True)


@pytest.fixture
def resnet_file(tmp_path):
    file = tmp_path / "resnet.safetensors"
    safetensors.torch.save_file(small_resnet18().state_dict(), file)
    return file


def test_small_resnet(resnet_file):
    assert_resnet_matches(resnet.load(resnet_file), small_resnet18())


@pytest.mark.network
def test_real_resnet():
    repo, reference = "timm/resnet18.a1_in1k", resnet18()
    reference.load_state_dict(
        safetensors.torch.load_file(hf_hub_download(repo, "model.safetensors"))
    )
    assert_resnet_matches(resnet.load(f"hf://{repo}"), reference)


def test_resnet_script_prints_the_top_classes(resnet_file, tmp_path, capsys):
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    np.save(tmp_path / "image.npy", image)
    resnet.main([str(tmp_path / "image.npy"), "--source", str(resnet_file)])
    printed = [int(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    expected = reference_logits(small_resnet18(), resnet.normalised(image))
    assert printed == np.argsort(-expected)[:5].tolist()


@pytest.mark.parametrize(("tied", "count"), [(True, 20), (False, 21)])
def test_demo_on_a_llama(tied, count, tmp_path, capsys):
    config = transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        vocab_size=64,
        tie_word_embeddings=tied,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    demo.main(str(tmp_path))
    output = capsys.readouterr().out
    assert "-> Llama -> .hpt -> Llama" in output
    assert f"All {count} tensors came back bit for bit" in output


def test_demo_on_another_architecture(tmp_path, capsys):
    file = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"fc.weight": weights((8, 4)), "steps": np.arange(3)}, file)
    demo.main(str(file))
    output = capsys.readouterr().out
    assert "-> AnyModel -> .hpt -> AnyModel" in output
    assert "All 2 tensors came back bit for bit" in output
