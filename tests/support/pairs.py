"""Pairs of checkpoints of the same weights, each in two sizes.

Those in `BY_OTHERS` come out of another library's converter. Those in `BY_US` follow a
well-known layout, written here in torch.
"""

import json
import re
import warnings
from typing import NamedTuple

import gguf
import safetensors.torch
import torch
import transformers
from diffusers.loaders import single_file_utils


class Size(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head: int
    experts: int

    @property
    def width(self):
        return self.heads * self.head

    def config(self, **more):
        return {
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "hidden_size": self.width,
            "intermediate_size": 2 * self.width + 8,
            **more,
        }

    def decoder(self, **more):
        return self.config(num_key_value_heads=self.kv_heads, vocab_size=100, **more)


# Most of the small one's numbers are 2 or 4, as in a model made for a test.
SMALL, LARGER = Size(2, 4, 2, 8, 4), Size(3, 9, 3, 12, 11)


def noise(*shape):
    return torch.randn(shape)


def randomised(model):
    """A new model's norms and biases are all alike, which hides where each goes."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_()
    return model.eval()


def write(folder, tensors, config=None):
    folder.mkdir()
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    if config is not None:
        values = config if isinstance(config, dict) else config.to_dict()
        (folder / "config.json").write_text(json.dumps(values))
    return folder


def _through_gguf(folder, architecture, model, size, shapes_of=lambda name, shape: shape):
    """Random weights under the gguf package's names, and what transformers reads them as."""
    from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

    writer = gguf.GGUFWriter(path := folder / "b.gguf", gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(size.layers)
    writer.add_embedding_length(size.width)
    writer.add_head_count(size.heads)
    writer.add_head_count_kv(size.kv_heads)
    writer.add_vocab_size(100)
    names = gguf.get_tensor_name_map(architecture, size.layers)
    for name, tensor in model.named_parameters():
        name = names.get_name(name, (".weight", ".bias")) or names.get_name(
            name.partition(".")[2], (".weight", ".bias")
        )
        values = noise(*shapes_of(name, tensor.shape))
        writer.add_tensor(name, (values.half() if values.ndim > 1 else values).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    loaded = load_gguf_checkpoint(str(path), return_tensors=True, model_to_load=model)
    return write(folder / "a", loaded["tensors"], model.config), path


def llama(size):
    config = transformers.LlamaConfig(**size.decoder(tie_word_embeddings=True))
    return randomised(transformers.LlamaForCausalLM(config))


def llama_gguf(folder, size):
    return _through_gguf(folder, gguf.MODEL_ARCH.LLAMA, llama(size), size)


def _gpt2(size):
    config = transformers.GPT2Config(
        n_layer=size.layers, n_head=size.heads, n_embd=size.width, vocab_size=100, n_positions=20
    )
    return randomised(transformers.GPT2LMHeadModel(config))


def gpt2_gguf(folder, size):
    def shapes_of(name, shape):
        return shape[::-1] if name.startswith("blk.") else shape

    return _through_gguf(folder, gguf.MODEL_ARCH.GPT2, _gpt2(size), size, shapes_of)


def bloom_gguf(folder, size):
    config = transformers.BloomConfig(
        n_layer=size.layers, n_head=size.heads, hidden_size=size.width, vocab_size=100
    )
    return _through_gguf(folder, gguf.MODEL_ARCH.BLOOM, transformers.BloomForCausalLM(config), size)


def _saved_and_held(folder, model):
    """transformers' weight converters stand between a model's files and its parameters."""
    randomised(model).save_pretrained(folder / "saved")
    return folder / "saved", write(folder / "held", model.state_dict(), model.config)


def mixtral_transformers(folder, size):
    config = transformers.MixtralConfig(**size.decoder(num_local_experts=size.experts))
    return _saved_and_held(folder, transformers.MixtralForCausalLM(config))


def qwen2_moe_transformers(folder, size):
    """From the stacked experts back to one tensor for each."""
    config = transformers.Qwen2MoeConfig(
        **size.decoder(num_experts=size.experts, num_experts_per_tok=2),
        moe_intermediate_size=size.width // 2,
        shared_expert_intermediate_size=size.width,
    )
    return _saved_and_held(folder, transformers.Qwen2MoeForCausalLM(config))[::-1]


def dinov2_transformers(folder, size):
    config = transformers.Dinov2Config(
        **size.config(use_swiglu_ffn=True, image_size=8, patch_size=4)
    )
    return _saved_and_held(folder, transformers.Dinov2Model(config))


def _linear(name, outputs, inputs):
    return {f"{name}.weight": noise(outputs, inputs), f"{name}.bias": noise(outputs)}


def sd3_diffusers(folder, size):
    d = size.width
    original = {"pos_embed": noise(1, 9, d), "x_embedder.proj.weight": noise(d, 4, 2, 2)}
    original |= {"x_embedder.proj.bias": noise(d)} | _linear("context_embedder", d, 24)
    for name in "t_embedder.mlp.0", "t_embedder.mlp.2", "y_embedder.mlp.0", "y_embedder.mlp.2":
        original |= _linear(name, d, d)
    original |= _linear("final_layer.linear", 16, d)
    original |= _linear("final_layer.adaLN_modulation.1", 2 * d, d)
    for i in range(size.layers + 1):
        for block in "x_block", "context_block":
            at, is_last = f"joint_blocks.{i}.{block}.", (i, block) == (size.layers, "context_block")
            original |= _linear(at + "attn.qkv", 3 * d, d)
            original |= _linear(at + "adaLN_modulation.1", (2 if is_last else 6) * d, d)
            if not is_last:
                original |= _linear(at + "attn.proj", d, d) | _linear(at + "mlp.fc1", 4 * d, d)
                original |= _linear(at + "mlp.fc2", d, 4 * d)
    converted = single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers(dict(original))
    return write(folder / "a", original), write(folder / "b", converted)


def open_clip_diffusers(folder, size):
    d = size.width
    original = {"positional_embedding": noise(20, d), "token_embedding.weight": noise(100, d)}
    original |= {"text_projection": noise(d, d), "ln_final.weight": noise(d)}
    original |= {"ln_final.bias": noise(d)}
    for i in range(size.layers):
        at = f"transformer.resblocks.{i}."
        original |= {
            at + "attn.in_proj_weight": noise(3 * d, d),
            at + "attn.in_proj_bias": noise(3 * d),
        }
        original |= _linear(at + "attn.out_proj", d, d) | _linear(at + "mlp.c_fc", 4 * d, d)
        original |= _linear(at + "mlp.c_proj", d, 4 * d)
        original |= {f"{at}ln_{n}.{kind}": noise(d) for n in (1, 2) for kind in ("weight", "bias")}
    converted = single_file_utils.convert_open_clip_checkpoint(None, original, prefix="")
    return write(folder / "a", original), write(folder / "b", converted)


def bert_onnx(folder, size):
    """The exporter transposes each matrix, and leaves it a name like `onnx::MatMul_412`."""

    class Hidden(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.bert = model

        def forward(self, ids):
            return self.bert(ids, attention_mask=torch.ones(1, 1, 5, 5)).pooler_output

    config = transformers.BertConfig(**size.config(vocab_size=100, attn_implementation="eager"))
    model = randomised(transformers.BertModel(config))
    model.save_pretrained(folder / "a")
    with warnings.catch_warnings(action="ignore"):
        ids = torch.ones(1, 5, dtype=torch.long)
        torch.onnx.export(Hidden(model), (ids,), folder / "b.onnx", dynamo=False)
    return folder / "a", folder / "b.onnx"


def meta_llama(tensors, config):
    """Meta's names and RoPE order, with `wqkv` and `w13` fused."""

    def interleaved(weight, heads):
        return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)

    ported = {"tok_embeddings.weight": tensors["model.embed_tokens.weight"]}
    ported["norm.weight"] = tensors["model.norm.weight"]
    for i in range(config["num_hidden_layers"]):
        at = f"model.layers.{i}."
        old = {n.split(".")[-2]: t for n, t in tensors.items() if n.startswith(at)}
        q = interleaved(old["q_proj"], config["num_attention_heads"])
        k = interleaved(old["k_proj"], config["num_key_value_heads"])
        new = {
            "attention.wqkv": torch.cat([q, k, old["v_proj"]]),
            "attention.wo": old["o_proj"],
            "feed_forward.w13": torch.cat([old["gate_proj"], old["up_proj"]]),
            "feed_forward.w2": old["down_proj"],
            "attention_norm": old["input_layernorm"],
            "ffn_norm": old["post_attention_layernorm"],
        }
        ported |= {f"layers.{i}.{name}.weight": tensor for name, tensor in new.items()}
    return ported


def scanned_llama(tensors, config):
    """As in JAX: each kernel transposed, and the layers stacked."""
    ported, layers = {}, {}
    for name, tensor in meta_llama(tensors, config).items():
        if found := re.fullmatch(r"layers\.\d+\.(.*)\.weight", name):
            layers.setdefault(f"blocks.{found[1]}", []).append(tensor.t())
        else:
            ported[name] = tensor
    return ported | {name: torch.stack(each) for name, each in layers.items()}


def _ported_llama(folder, size, port):
    (model := llama(size)).save_pretrained(folder / "a")
    config = model.config.to_dict()
    return folder / "a", write(folder / "b", port(model.state_dict(), config), config)


def llama_meta(folder, size):
    return _ported_llama(folder, size, meta_llama)


def llama_scanned(folder, size):
    return _ported_llama(folder, size, scanned_llama)


def gpt2_split(folder, size):
    (model := _gpt2(size)).save_pretrained(folder / "a")
    ported = {}
    for name, tensor in model.transformer.state_dict().items():
        tensor = tensor.t() if ".c_" in name else tensor
        parts = zip("qkv", tensor.chunk(3), strict=True) if "c_attn" in name else [("", tensor)]
        ported |= {name.replace("c_attn", part): value.bfloat16() for part, value in parts}
    return folder / "a", write(folder / "b", ported, model.config)


def neox_split(folder, size):
    """Query, key and value take turns, head by head."""
    config = transformers.GPTNeoXConfig(**size.config(vocab_size=100))
    tensors = randomised(transformers.GPTNeoXModel(config)).state_dict()
    ported = {name: tensor for name, tensor in tensors.items() if "query_key_value" not in name}
    for name in tensors.keys() - ported.keys():
        parts = tensors[name].unflatten(0, (size.heads, 3, -1)).unbind(1)
        for part, value in zip("qkv", parts, strict=True):
            ported[name.replace("query_key_value", part)] = value.flatten(0, 1)
    return write(folder / "a", tensors, config), write(folder / "b", ported, config)


def resnet_nhwc(folder, size):
    """Flax's names and axes. Every batch norm has the same count of batches."""
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[size.width, 2 * size.width], depths=[size.layers] * 2
    )
    tensors = randomised(transformers.ResNetModel(config)).state_dict()
    ported = {}
    for name, tensor in tensors.items():
        name = name.replace("normalization.weight", "normalization.scale").replace("running_", "")
        name = name.replace("convolution.weight", "conv.kernel").removeprefix("encoder.")
        ported[name] = tensor.permute(2, 3, 1, 0) if tensor.ndim == 4 else tensor
    return write(folder / "a", tensors, config), write(folder / "b", ported, config)


BY_OTHERS = [
    llama_gguf,
    gpt2_gguf,
    bloom_gguf,
    mixtral_transformers,
    qwen2_moe_transformers,
    dinov2_transformers,
    sd3_diffusers,
    open_clip_diffusers,
    bert_onnx,
]
BY_US = [llama_meta, llama_scanned, gpt2_split, neox_split, resnet_nhwc]


def make(pair, folder, size):
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    return pair(folder, size)
