"""The ports in examples/ compute what the originals do, and go back into their libraries."""

from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import safetensors.torch
import torch
import transformers
from flax import nnx
from huggingface_hub import snapshot_download

import hptio
from examples.ports import gpt2, llama_jax, llama_torch, mixtral, resnet_nhwc
from tests.support.reference_resnet import resnet18, small_resnet18

TOKENS = np.array([[5, 41, 17, 3, 60, 22, 9]])
IMAGES = np.random.default_rng(0).standard_normal((2, 64, 49, 3), np.float32)
LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 11,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 64,
}


def digests(folder):
    """The dtype, the shape and the bits of each tensor, as the safetensors library reads them."""
    return {
        (file.name, name): (fields["dtype"], fields["shape"], sha256(fields["data"]).digest())
        for file in Path(folder).glob("*.safetensors")
        for name, fields in safetensors.deserialize(file.read_bytes())
    }


def language_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor(TOKENS)).logits.numpy(force=True)


def image_logits(folder):
    state = safetensors.torch.load_file(Path(folder, "model.safetensors"))
    model = resnet18(len(state["bn1.bias"]), len(state["fc.bias"]))
    model.load_state_dict(state)
    return model(torch.from_numpy(IMAGES).permute(0, 3, 1, 2)).numpy(force=True)


def torch_logits(model):
    return model(torch.tensor(TOKENS)).numpy(force=True)


def torch_step(model):
    model(torch.tensor(TOKENS)).logsumexp(-1).mean().backward()
    torch.optim.Adam(model.parameters(), 1e-4).step()
    return model


def equinox_step(model):
    gradients = eqx.filter_grad(lambda m: jax.nn.logsumexp(m(TOKENS[0]), -1).mean())(model)
    return jax.tree.map(lambda value, slope: value - 1e-4 * np.sign(slope), model, gradients)


def nnx_step(model):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jax.nn.logsumexp(m(IMAGES), -1).mean())(model))

    model.train()
    step(model, nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param))
    model.eval()
    return model


def language_model(config, dtype=torch.bfloat16, **options):
    def make(folder):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        # Fresh biases and norms are constant, and fresh attention is flat: both would hide a fault.
        for parameter in model.parameters():
            parameter.data += 0.15 * torch.randn_like(parameter)
        model.to(dtype).save_pretrained(folder, **options)

    return make


def resnet(folder):
    folder.mkdir()
    safetensors.torch.save_file(small_resnet18().state_dict(), folder / "model.safetensors")


class Port(NamedTuple):
    example: ModuleType
    make: Callable
    logits: Callable = torch_logits
    step: Callable = torch_step
    original_logits: Callable = language_logits


TIED = transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True)
MIXTRAL = transformers.MixtralConfig(**LLAMA | {"num_hidden_layers": 2}, num_local_experts=11)
GPT2 = transformers.GPT2Config(
    n_embd=48, n_layer=2, n_head=4, vocab_size=64, bos_token_id=0, eos_token_id=0
)
PORTS = {
    "llama_torch": Port(llama_torch, language_model(TIED)),
    "untied, in shards": Port(
        llama_torch, language_model(transformers.LlamaConfig(**LLAMA), max_shard_size="100KB")
    ),
    "llama_jax": Port(llama_jax, language_model(TIED), lambda m: m(TOKENS[0])[None], equinox_step),
    "mixtral": Port(mixtral, language_model(MIXTRAL)),
    "gpt2": Port(gpt2, language_model(GPT2, torch.float32)),
    "resnet_nhwc": Port(
        resnet_nhwc, resnet, lambda m: nnx.jit(type(m).__call__)(m, IMAGES), nnx_step, image_logits
    ),
}


def assert_ports(port, source, folder, tmp_path):
    model, rules = port.example.load(source), port.example.RULES
    expected = port.original_logits(folder)
    np.testing.assert_allclose(port.logits(model), expected, atol=1e-3, rtol=0)

    hptio.export(model, tmp_path / "same", like=source, remap=rules)
    assert digests(tmp_path / "same") == digests(folder) != {}
    for file in Path(folder).glob("*.json"):
        if not file.name.endswith(".index.json"):
            assert (tmp_path / "same" / file.name).read_bytes() == file.read_bytes()

    model = port.step(model)
    hptio.export(model, tmp_path / "tuned", like=source, remap=rules, dtype="float32")
    tuned = port.original_logits(tmp_path / "tuned")
    assert abs(tuned - expected).max() > 0.02
    np.testing.assert_allclose(port.logits(model), tuned, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", PORTS)
def test_a_small_model(name, tmp_path):
    PORTS[name].make(folder := tmp_path / "original")
    assert_ports(PORTS[name], folder, folder, tmp_path)


@pytest.mark.network
@pytest.mark.parametrize("name", ["llama_torch", "llama_jax", "gpt2", "resnet_nhwc"])
def test_the_published_model(name, tmp_path):
    source = PORTS[name].example.SOURCE
    wanted = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = snapshot_download(source.removeprefix("hf://"), allow_patterns=wanted)
    assert_ports(PORTS[name], source, folder, tmp_path)
