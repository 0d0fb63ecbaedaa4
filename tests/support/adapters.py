"""Tiny models of transformers, PEFT adapters for them, and the judging of a merge by its logits."""

import random
from typing import NamedTuple

import peft
import torch
import transformers as hf

import hptio

TOKENS, IMAGE_TOKEN = 60, 59
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
ENCODER = LAYERS | {"vocab_size": TOKENS}
TEXT = ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
VISION = LAYERS | {"image_size": 8, "patch_size": 4}
GPT = {"vocab_size": TOKENS, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
SEQ2SEQ = {"vocab_size": TOKENS, "d_model": 16} | {
    f"{stack}_{key}": value
    for stack in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
EXPERTS = {"num_experts_per_tok": 2}

# Every token, so that no row of a table goes unseen.
WORDS = {"input_ids": torch.arange(TOKENS).reshape(-1, 10)}
PAIRS = WORDS | {"decoder_input_ids": WORDS["input_ids"].flip(0)}
PICTURE = {"pixel_values": torch.arange(192.0).sin().reshape(1, 3, 8, 8)}
CAPTIONED = PICTURE | {"input_ids": torch.tensor([[1, *[IMAGE_TOKEN] * 4, *range(IMAGE_TOKEN)]])}
SPEECH = {
    "input_features": torch.arange(384.0).sin().reshape(6, 8, 8),
    "decoder_input_ids": WORDS["input_ids"],
}


class Architecture(NamedTuple):
    model: str
    settings: dict
    inputs: dict = WORDS
    task: str | None = "CAUSAL_LM"

    def build(self, **more):
        model = getattr(hf, self.model)
        return model(model.config_class(**self.settings | more))


ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", TEXT | {"attention_bias": True}),
    "gpt2": Architecture("GPT2LMHeadModel", GPT),
    "gpt_bigcode": Architecture("GPTBigCodeForCausalLM", GPT),
    "gpt_neox": Architecture("GPTNeoXForCausalLM", ENCODER),
    "gemma2": Architecture("Gemma2ForCausalLM", TEXT),
    "phi3": Architecture("Phi3ForCausalLM", TEXT),
    "opt": Architecture("OPTForCausalLM", ENCODER | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "bloom": Architecture("BloomForCausalLM", ENCODER),
    "mixtral": Architecture("MixtralForCausalLM", TEXT | EXPERTS | {"num_local_experts": 3}),
    # Its gate_up_proj is square, and gpt-oss's down_proj.
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM", TEXT | EXPERTS | {"num_experts": 3, "moe_intermediate_size": 8}
    ),
    "gpt_oss": Architecture(
        "GptOssForCausalLM", TEXT | EXPERTS | {"num_local_experts": 3, "intermediate_size": 16}
    ),
    "granitemoe": Architecture("GraniteMoeForCausalLM", TEXT | EXPERTS | {"num_local_experts": 3}),
    "bert": Architecture("BertForMaskedLM", ENCODER, task=None),
    "roberta": Architecture(
        "RobertaForSequenceClassification", ENCODER | {"num_labels": 5}, task="SEQ_CLS"
    ),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        {
            "vocab_size": TOKENS,
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 24,
            "num_layers": 1,
            "num_heads": 2,
        },
        PAIRS,
        "SEQ_2_SEQ_LM",
    ),
    "bart": Architecture("BartForConditionalGeneration", SEQ2SEQ, PAIRS, "SEQ_2_SEQ_LM"),
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 4, "pad_token_id": 0},
        SPEECH,
        None,
    ),
    "vit": Architecture("ViTForImageClassification", VISION | {"num_labels": 5}, PICTURE, None),
    "llava": Architecture(
        "LlavaForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
        }
        | {"image_token_index": IMAGE_TOKEN, "vision_feature_layer": -1},
        CAPTIONED,
    ),
    "gemma3": Architecture(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": TEXT,
            "vision_config": VISION,
            "image_token_index": IMAGE_TOKEN,
            "mm_tokens_per_image": 4,
        },
        CAPTIONED,
    ),
}


@torch.no_grad()
def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def saved_base(name, folder, **settings):
    """As it is loaded again."""
    torch.manual_seed(0)
    model = trained(ARCHITECTURES[name].build(**settings))
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def saved_adapter(base, folder, save_embedding_layers="auto", **options):
    model = trained(
        peft.get_peft_model(base, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | options))
    )
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model


@torch.no_grad()
def assert_acts_as(folder, adapted, inputs=WORDS):
    model = type(adapted.get_base_model())
    found, report = model.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    found, expected = found(**inputs).logits, adapted(**inputs).logits
    assert found.shape == expected.shape
    assert (found - expected).norm() < 2e-5 * expected.norm()
    # transformers 5 unties what differs, but other loaders go by the config alone.
    found = model.from_pretrained(folder)
    if (head := found.get_output_embeddings()) and found.config.tie_word_embeddings:
        assert head.weight is found.get_input_embeddings().weight


def merge_into(folder, *sources, **options):
    hptio.merge(sources, folder, method="lora", format="safetensors", **options)


def _leaf(model, module):
    return next(name for name, each in model.named_modules() if each is module).split(".")[-1]


def random_options(model, task, rng: random.Random):
    """For `saved_adapter`. It may resize the model's vocabulary."""

    def chance(share):
        return rng.random() < share

    kinds = (torch.nn.Linear, torch.nn.Conv2d, hf.Conv1D)
    head = model.get_output_embeddings()
    modules = [
        n for n, each in model.named_modules() if isinstance(each, kinds) and each is not head
    ]
    leaves = sorted({name.split(".")[-1] for name in modules} - {"classifier"})
    targets = rng.sample(leaves, rng.randint(1, len(leaves)))
    options = {
        "r": rng.randint(1, 5),
        "lora_alpha": rng.choice([1, 4, 6.5]),
        "use_rslora": chance(0.3),
    }
    options |= {
        "task_type": rng.choice([task, None]),
        "bias": rng.choice(["none", "none", "all", "lora_only"]),
    }
    options |= {"fan_in_fan_out": chance(0.2), "use_dora": chance(0.3)}
    options["lora_bias"] = not options["use_dora"] and chance(0.1)
    options["init_lora_weights"] = rng.choice([True, True, "gaussian"])
    if chance(0.4):
        patterns = [
            rng.choice(targets),
            rf".*\.0\..*({'|'.join(targets[:2])})$",
            f"^{rng.choice(modules)}",
            r"experts\.down_proj",
        ]
        options["rank_pattern"] = {key: rng.randint(1, 6) for key in rng.sample(patterns, 2)}
        options["alpha_pattern"] = {key: rng.randint(1, 9) for key in rng.sample(patterns, 1)}
    stacks = sorted(
        {
            ".".join(n.split(".")[-2:])
            for n, p in model.named_parameters()
            if "experts" in n and p.ndim == 3
        }
    )
    if stacks and chance(0.7):
        options["target_parameters"] = rng.sample(stacks, rng.randint(1, len(stacks)))
        options |= {"use_dora": False, "lora_bias": False, "fan_in_fan_out": False}
    saved = []
    if norms := sorted(
        {n.split(".")[-1] for n, m in model.named_modules() if "Norm" in type(m).__name__}
    ):
        saved += [rng.choice(norms)] * chance(0.3)
    saved += ["classifier"] * (hasattr(model, "classifier") and chance(0.7))
    if isinstance(table := model.get_input_embeddings(), torch.nn.Embedding):
        ends = [_leaf(model, each) for each in (table, head) if each is not None]
        if chance(0.2):
            model.resize_token_embeddings(TOKENS + 7, mean_resizing=False)
            options["save_embedding_layers"] = True
        way, chosen = rng.randrange(6), rng.sample(ends, rng.randint(1, len(ends)))
        if way == 0:
            targets, options["lora_bias"] = targets + chosen, False
        elif way == 1:
            saved += chosen
        elif way == 2:
            options["trainable_token_indices"] = rng.sample(range(TOKENS), 3)
        options["ensure_weight_tying"] = way < 3 and chance(0.3)
    return options | {
        "target_modules": "all-linear" if chance(0.15) else targets,
        "modules_to_save": saved or None,
    }
