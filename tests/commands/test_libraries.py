"""Folders that real libraries wrote give the same results after our commands."""

import copy
import os

import pytest
import torch

import hptio

TOKENS = torch.arange(5)[None]


def there_and_back(tmp_path, format="safetensors", **options):
    hptio.convert(tmp_path / "in", tmp_path / "small")
    hptio.convert(tmp_path / "small", tmp_path / "back", format=format, **options)
    assert not list((tmp_path / "small").rglob("*.safetensors*"))
    assert hptio.diff(tmp_path / "in", tmp_path / "back").same
    return str(tmp_path / "back")


def files_in(root):
    return sorted(path.relative_to(root) for path in root.rglob("*"))


def gpt2():
    import transformers

    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, n_positions=8)
    return transformers.GPT2LMHeadModel(config).eval()


def test_sentence_transformers_gives_the_same_embeddings(tmp_path):
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "there"]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(bert := str(tmp_path / "bert"))
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(bert)
    parts = [modules.Transformer(bert), modules.Pooling(16), modules.Dense(16, 4)]
    model = SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu")
    model.save(str(tmp_path / "in"), create_model_card=False)
    back = SentenceTransformer(there_and_back(tmp_path), device="cpu")
    assert files_in(tmp_path / "back") == files_in(tmp_path / "in")
    found, expected = (each.encode(["hello there"]) for each in (back, model))
    assert expected.shape == (1, 4) and (found == expected).all()


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "20kB"}, {"format": "torch"}], ids=lambda o: str(list(o))
)
def test_diffusers_draws_the_same_images_with_each_variant(tmp_path, options):
    import diffusers

    def draw(folder, variant):
        pipeline = diffusers.DDPMPipeline.from_pretrained(folder, variant=variant)
        # Mapped weights are aligned as their file has them, and rounding depends on alignment.
        pipeline.unet = copy.deepcopy(pipeline.unet)
        generator = torch.Generator().manual_seed(0)
        return pipeline(num_inference_steps=2, generator=generator, output_type="np").images

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    for variant, size in [(None, "1GB"), ("fp16", "30KB")]:
        unet = diffusers.UNet2DModel(4, block_out_channels=[8], norm_num_groups=4, **blocks)
        pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(10))
        pipeline.save_pretrained(tmp_path / "in", variant=variant, max_shard_size=size)
    assert list((tmp_path / "in/unet").glob("*.index.fp16.json"))
    back = there_and_back(tmp_path, **options)
    images = [draw(tmp_path / "in", variant) for variant in (None, "fp16")]
    assert (images[0] != images[1]).any()
    assert (draw(back, None) == images[0]).all() and (draw(back, "fp16") == images[1]).all()


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_transformers_finds_a_sharded_variant(tmp_path, format):
    model = gpt2()
    model.save_pretrained(tmp_path / "in", variant="ema", max_shard_size="20KB")
    back = type(model).from_pretrained(
        there_and_back(tmp_path, format, max_shard_size="30kB"), variant="ema"
    )
    assert torch.equal(back(TOKENS).logits, model(TOKENS).logits)


def test_peft_finds_its_adapter_and_a_merge_keeps_the_bases_files(tmp_path):
    import peft

    base = gpt2()
    base.save_pretrained(folder := tmp_path / "base")
    (folder / "README.md").touch()
    config = peft.LoraConfig(
        target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "in")
    adapter = there_and_back(tmp_path)
    back = peft.PeftModel.from_pretrained(type(base).from_pretrained(folder), adapter)
    assert torch.equal(back(TOKENS).logits, model(TOKENS).logits)
    hptio.merge([folder, adapter], tmp_path / "merged", method="lora", format="safetensors")
    assert sorted(os.listdir(tmp_path / "merged")) == sorted(os.listdir(folder))
    merged = type(base).from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits)


def test_a_trainers_output_keeps_its_state(tmp_path):
    import transformers

    arguments = transformers.TrainingArguments(
        tmp_path / "in", max_steps=2, save_steps=1, report_to=[], use_cpu=True, disable_tqdm=True
    )
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 2
    transformers.Trainer(gpt2(), arguments, train_dataset=data).train()
    back = tmp_path / there_and_back(tmp_path)
    assert files_in(back) == files_in(tmp_path / "in")
    for path in filter(lambda path: path.is_file(), back.rglob("*")):
        assert path.read_bytes() == (tmp_path / "in" / path.relative_to(back)).read_bytes()
    assert "checkpoint-2/optimizer.pt" in hptio.verify(back).components
    assert not hptio.diff(back / "checkpoint-1", back / "checkpoint-2").same
