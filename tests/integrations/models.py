"""Tiny models with random weights, made by the real libraries."""

import json
import shutil
import string

import torch
import transformers

import hptio

IDS = [[1, 5, 9, 2, 7]]
TEXTS = ["a cab", "bad deed"]
SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def is_transformers4():
    return transformers.__version__.startswith("4.")


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**{**SIZES, "tie_word_embeddings": True, **changes})
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config.update(max_new_tokens=3, repetition_penalty=1.25)
    return model


def mixtral():
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=4)
    return transformers.MixtralForCausalLM(config).eval()


def lora(model):
    import peft

    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config).eval()


def pipeline(scratch):
    import diffusers

    torch.manual_seed(0)
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    words = ["<|startoftext|>", "<|endoftext|>", *letters]
    (scratch / "vocab.json").write_text(json.dumps({word: n for n, word in enumerate(words)}))
    (scratch / "merges.txt").write_text("#version: 0.2\n")
    sizes = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    text = transformers.CLIPTextConfig(**SIZES, bos_token_id=0, eos_token_id=1)
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            **sizes,
        ),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            cross_attention_dim=32,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            **sizes,
        ),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer.from_pretrained(scratch, model_max_length=16),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def bert(folder, cls, **changes):
    torch.manual_seed(0)
    cls(transformers.BertConfig(**SIZES, **changes)).save_pretrained(folder)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cab", "bad", "deed"]
    (folder / "vocab.txt").write_text("\n".join(words))
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return str(folder)


def embedder(scratch):
    import sentence_transformers as library

    model = library.SentenceTransformer(bert(scratch, transformers.BertModel), device="cpu")
    model.append(library.sentence_transformer.modules.Dense(32, 8))
    model.append(library.sentence_transformer.modules.Normalize())
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.tensor(IDS)).logits


def image(pipe):
    pipe.set_progress_bar_config(disable=True)
    noise = torch.Generator().manual_seed(0)
    return pipe("a cab", num_inference_steps=1, generator=noise, output_type="pt").images


def embeddings(model):
    return model.encode(TEXTS, convert_to_tensor=True)


def assert_bit_equal(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert expected.isfinite().all() and expected.unique().numel() > 1
    assert torch.equal(*(each.contiguous().view(torch.uint8) for each in (found, expected)))


def files_in(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def packed(folder, dest, **options):
    hptio.pack(folder, dest, **options)
    assert not [*dest.rglob("*.safetensors"), *dest.rglob("*.bin")]
    return dest


def copied(folder, dest):
    return shutil.copytree(folder, dest)


def damage(path):
    """A bit in the middle of the tensors."""
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 4
    path.write_bytes(data)
