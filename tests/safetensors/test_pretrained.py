"""Published architectures pass through `scaffold` and `convert` unchanged."""

import hashlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.support import peak_mebibytes
from tests.support.reference_resnet import small_resnet18

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"
RESNET = "timm/resnet18.a1_in1k"

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL_TRANSFORMERS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=32, tie_word_embeddings=True)
    ).bfloat16(),
    "gpt2": lambda: transformers.GPT2Model(transformers.GPT2Config(**SIZES)),
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**SIZES, intermediate_size=32)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(d_model=24, d_kv=12, d_ff=32, num_layers=2, num_heads=2)
    ),
    "whisper": lambda: transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(d_model=24, encoder_layers=2, decoder_layers=2)
    ),
}


def python(*args):
    command = [sys.executable, *args]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def sha256(file):
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def contents(file):
    """Each tensor's dtype, shape and digest, as the safetensors library reads them."""
    return {
        name: (tensor["dtype"], tensor["shape"], hashlib.sha256(tensor["data"]).hexdigest())
        for name, tensor in safetensors.deserialize(Path(file).read_bytes())
    }


@pytest.fixture
def through_scaffold(tmp_path, monkeypatch):
    """Loads a source into the classes that `scaffold` writes for it, and writes it out again."""

    def run(src):
        code, written = tmp_path / "scaffolded.py", tmp_path / "written.safetensors"
        code.write_text(python("-m", "hptio", "scaffold", src))
        spec = importlib.util.spec_from_file_location(code.stem, code)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        module.Model.from_safetensors(src, strict=True).to_safetensors(written)
        return written

    return run


@pytest.mark.parametrize("architecture", SMALL_TRANSFORMERS)
def test_scaffold_of_a_small_transformer(architecture, through_scaffold, tmp_path):
    torch.manual_seed(0)
    model, folder = SMALL_TRANSFORMERS[architecture](), tmp_path / "model"
    # Fresh norms and biases are all alike, which would hide two names swapped.
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model.save_pretrained(folder)
    assert contents(through_scaffold(folder)) == contents(folder / "model.safetensors")


def test_scaffold_of_a_small_resnet(through_scaffold, tmp_path):
    file = tmp_path / "model.safetensors"
    safetensors.torch.save_file(small_resnet18().state_dict(), file)
    assert contents(through_scaffold(file)) == contents(file)


@pytest.mark.network
@pytest.mark.parametrize("repo", [SMOLLM2, GPT2, MINILM, T5, WHISPER, RESNET])
def test_scaffold_of_a_real_model(repo, through_scaffold):
    original = hf_hub_download(repo, "model.safetensors")
    assert contents(through_scaffold(f"hf://{repo}")) == contents(original)


@pytest.mark.network
@pytest.mark.parametrize(("repo", "largest_share"), [(SMOLLM2, 0.67), (GPT2, 1), (WHISPER, 1)])
def test_convert_there_and_back_in_little_memory(repo, largest_share, tmp_path):
    original = Path(hf_hub_download(repo, "model.safetensors"))
    packed, restored = tmp_path / "m.hpt", tmp_path / "m.safetensors"
    assert peak_mebibytes("convert", original, packed) < 256
    assert peak_mebibytes("convert", packed, restored) < 256
    assert sha256(restored) == sha256(original)
    assert packed.stat().st_size <= largest_share * original.stat().st_size
