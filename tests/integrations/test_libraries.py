"""diffusers, sentence-transformers and PEFT."""

import copy

import diffusers
import peft
import pytest
import sentence_transformers
import torch
import transformers

import hptio
from tests.integrations import models
from tests.integrations.models import (
    assert_bit_equal,
    copied,
    damage,
    embeddings,
    image,
    logits,
    packed,
)


def test_a_pipeline(pipeline, tmp_path):
    expected = image(diffusers.DiffusionPipeline.from_pretrained(pipeline))
    folder = packed(pipeline, tmp_path / "packed")
    pipe = hptio.from_pretrained(diffusers.DiffusionPipeline, folder)
    assert_bit_equal(image(pipe), expected)
    assert pipe.name_or_path == str(folder)
    assert pipe.unet.config._name_or_path == pipe.unet.config["_name_or_path"]
    assert pipe.unet.config._name_or_path == str(folder / "unet")
    assert pipe.text_encoder.name_or_path == str(folder / "text_encoder")
    pipe.save_pretrained(again := tmp_path / "again")
    assert_bit_equal(image(diffusers.DiffusionPipeline.from_pretrained(again)), expected)


def test_a_pipeline_of_packed_plain_and_converted_parts(pipeline, tmp_path):
    hptio.pack(copied(pipeline, mixed := tmp_path / "mixed") / "text_encoder")
    weights = mixed / "unet/diffusion_pytorch_model.safetensors"
    hptio.convert(weights, weights.with_suffix(".hpt"))
    weights.unlink()
    cls, options = diffusers.AutoPipelineForText2Image, {"torch_dtype": torch.bfloat16}
    pipe = hptio.from_pretrained(cls, mixed, **options)
    assert_bit_equal(image(pipe), image(cls.from_pretrained(pipeline, **options)))


def test_a_pipelines_variant_in_shards_and_as_a_delta(pipeline, tmp_path):
    cls, plain = diffusers.StableDiffusionPipeline, copied(pipeline, tmp_path / "plain")
    other = cls.from_pretrained(pipeline)
    other.unet.conv_out.bias.data += 1
    other.save_pretrained(plain, variant="ema", max_shard_size="100KB")
    assert list(plain.glob("unet/*ema-00002-of*"))
    pipe = hptio.from_pretrained(cls, packed(plain, tmp_path / "packed"), variant="ema")
    assert_bit_equal(image(pipe), image(cls.from_pretrained(plain, variant="ema")))
    hptio.save_pretrained(other, tmp_path / "delta", base=packed(pipeline, tmp_path / "base"))
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(hptio.BaseMismatchError):
        hptio.from_pretrained(cls, tmp_path / "delta")
    found = hptio.from_pretrained(cls, tmp_path / "delta", base=tmp_path / "moved")
    assert_bit_equal(image(found), image(pipe))


@pytest.mark.parametrize(
    "options", [{}, {"low_cpu_mem_usage": False}, {"disable_mmap": True}, {"device_map": "cpu"}]
)
def test_a_model_of_diffusers(pipeline, tmp_path, options):
    options = {"subfolder": "vae", "output_loading_info": True, **options}
    stock, stock_info = diffusers.AutoencoderKL.from_pretrained(str(pipeline), **options)
    folder = packed(pipeline, tmp_path / "packed")
    model, info = hptio.from_pretrained(diffusers.AutoencoderKL, folder, **options)
    latents = torch.randn(1, 4, 4, 4)
    assert_bit_equal(model.decode(latents).sample, stock.decode(latents).sample)
    assert info == stock_info


@pytest.mark.parametrize("part", ["unet", "text_encoder"])
def test_damage_in_a_pipeline_raises(pipeline, tmp_path, part):
    damage(next(packed(pipeline, tmp_path / "packed").glob(f"{part}/*.hpt")))
    with pytest.raises(hptio.CorruptError, match=part):
        hptio.from_pretrained(diffusers.DiffusionPipeline, tmp_path / "packed")


def test_sentence_embeddings_with_a_dense_module(embedder, tmp_path):
    cls, folder = sentence_transformers.SentenceTransformer, packed(embedder, tmp_path / "packed")
    model = hptio.from_pretrained(cls, folder, device="cpu")
    assert_bit_equal(embeddings(model), embeddings(cls(str(embedder), device="cpu")))
    assert model.tokenizer.name_or_path == str(folder)
    dense = hptio.from_pretrained(type(model[2]), folder, subfolder="2_Dense")
    assert_bit_equal(dense.linear.weight, model[2].linear.weight)
    damage(folder / "2_Dense/model.safetensors.hpt")
    with pytest.raises(hptio.CorruptError, match="2_Dense"):
        hptio.from_pretrained(cls, folder)


def test_a_cross_encoder(tmp_path):
    plain = models.bert(tmp_path / "a", transformers.BertForSequenceClassification, num_labels=1)
    cls, pairs = sentence_transformers.CrossEncoder, [models.TEXTS, models.TEXTS[::-1]]
    options = {"device": "cpu", "model_kwargs": {"dtype": torch.float64}}
    model = hptio.from_pretrained(cls, packed(plain, tmp_path / "b"), **copy.deepcopy(options))
    scores = (
        each.predict(pairs, convert_to_tensor=True) for each in (model, cls(plain, **options))
    )
    assert_bit_equal(*scores)


def test_a_lora_adapter_over_a_model(tmp_path):
    models.lora(models.llama()).save_pretrained(plain := tmp_path / "plain")
    stock = peft.PeftModel.from_pretrained(models.llama(), plain)
    folder = packed(plain, tmp_path / "packed")
    model = hptio.from_pretrained(peft.PeftModel, folder, model=models.llama(), is_trainable=True)
    assert any(each.requires_grad for each in model.parameters())
    assert_bit_equal(logits(model.eval()), logits(stock))
    assert not torch.equal(logits(model), logits(models.llama()))
    damage(folder / "adapter_model.safetensors.hpt")
    with pytest.raises(hptio.CorruptError):
        hptio.from_pretrained(peft.PeftModel, folder, model=models.llama())


@pytest.mark.parametrize("library", ["transformers", "peft"])
@pytest.mark.parametrize("parts", [["adapter"], ["base"], ["adapter", "base"]], ids="+".join)
def test_an_adapters_folder_given_to_an_auto_class(llama, tmp_path, library, parts):
    auto = transformers.AutoModelForCausalLM
    cls = peft.AutoPeftModelForCausalLM if library == "peft" else auto
    base, adapter = copied(llama, tmp_path / "base"), tmp_path / "adapter"
    models.lora(auto.from_pretrained(base)).save_pretrained(adapter)
    expected, config = logits(cls.from_pretrained(adapter)), adapter / "adapter_config.json"
    before = config.read_bytes()
    for part in parts:
        hptio.pack(tmp_path / part)
    model = hptio.from_pretrained(cls, adapter)
    assert_bit_equal(logits(model), expected)
    assert not torch.equal(expected, logits(models.llama()))
    assert model.peft_config["default"].base_model_name_or_path == str(base)
    assert config.read_bytes() == before
