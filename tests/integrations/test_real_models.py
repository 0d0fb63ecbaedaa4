"""Models from the Hub, packed, compute the very bits that they did."""

import os

import huggingface_hub
import pytest
import sentence_transformers
import torch
import transformers
from transformers import AutoModelForCausalLM as Auto

import hptio
from tests.integrations.models import assert_bit_equal, embeddings, logits, packed

pytestmark = pytest.mark.network

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
IDS = torch.tensor([[1, 5, 9, 2, 7]])


def download(name):
    patterns = ["model.safetensors", "*.json", "*.txt", "*.model"]
    return huggingface_hub.snapshot_download(name, allow_patterns=patterns)


@pytest.mark.parametrize("form", ["plain", "sharded", "delta", "saved"])
def test_smollm(tmp_path, form):
    stock, folder = Auto.from_pretrained(plain := download(f"{SMOLLM}-Instruct")), tmp_path / "a"
    if form == "sharded":
        stock.save_pretrained(plain := tmp_path / "shards", max_shard_size="100MB")
    if form == "saved":
        hptio.save_pretrained(stock, folder)
    else:
        packed(plain, folder, base=download(SMOLLM) if form == "delta" else None)
    model = hptio.from_pretrained(Auto, folder)
    assert_bit_equal(logits(model), logits(stock))
    assert_bit_equal(*(each.generate(IDS, max_new_tokens=4) for each in (model, stock)))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai/whisper-tiny"])
def test_encoders_with_decoders(tmp_path, name):
    cls, inputs = transformers.AutoModelForSeq2SeqLM, IDS
    if "whisper" in name:
        cls, inputs = transformers.AutoModelForSpeechSeq2Seq, torch.randn(1, 80, 3000)
    stock = cls.from_pretrained(plain := download(name))
    model = hptio.from_pretrained(cls, packed(plain, tmp_path / "packed"))
    with torch.no_grad():
        assert_bit_equal(*(each(inputs, decoder_input_ids=IDS).logits for each in (model, stock)))
    assert model.generation_config.to_dict() == stock.generation_config.to_dict()


def test_minilm(tmp_path):
    cls = sentence_transformers.SentenceTransformer
    plain = download("sentence-transformers/all-MiniLM-L6-v2")
    options = {"device": "cpu", "local_files_only": True}
    model = hptio.from_pretrained(cls, packed(plain, tmp_path / "packed"), **options)
    assert_bit_equal(embeddings(model), embeddings(cls(os.fspath(plain), **options)))
