"""Any Llama in Meta's layout, in torch: fused `wqkv` and `w13`, and RoPE on neighbouring pairs.

python -m examples.ports.llama_torch [FOLDER or hf://org/name]
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

import hptio
from hptio import Map

RULES = Path(__file__).with_name("llama_torch.json")
SOURCE = "hf://HuggingFaceTB/SmolLM2-135M"


@dataclass
class Args(hptio.FromSafeTensors):
    dim: Annotated[int, Map(config="hidden_size")]
    hidden_dim: Annotated[int, Map(config="intermediate_size")]
    n_layers: Annotated[int, Map(config="num_hidden_layers")]
    n_heads: Annotated[int, Map(config="num_attention_heads")]
    n_kv_heads: Annotated[int, Map(config="num_key_value_heads")]
    vocab_size: Annotated[int, Map(config="vocab_size")]
    norm_eps: Annotated[float, Map(config="rms_norm_eps")]
    tied: Annotated[bool, Map(config="tie_word_embeddings")] = False
    # transformers 5 has moved this key.
    theta: Annotated[float | None, Map(config="rope_parameters.rope_theta")] = None
    old_theta: Annotated[float, Map(config="rope_theta")] = 10_000


def rotated(x: Tensor, theta: float) -> Tensor:
    length, width = x.shape[-2:]
    angles = torch.outer(torch.arange(length), theta ** -(torch.arange(0, width, 2) / width))
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2).type_as(x)


class Attention(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.heads = args.n_heads, args.n_kv_heads, args.n_kv_heads
        self.theta = args.theta or args.old_theta
        self.wqkv = nn.Linear(args.dim, sum(self.heads) * args.dim // args.n_heads, bias=False)
        self.wo = nn.Linear(args.dim, args.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.wqkv(x).unflatten(-1, (sum(self.heads), -1)).transpose(1, 2)
        q, k, v = heads.split(self.heads, 1)
        q, k = rotated(q, self.theta), rotated(k, self.theta)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.w13 = nn.Linear(args.dim, 2 * args.hidden_dim, bias=False)
        self.w2 = nn.Linear(args.hidden_dim, args.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.w13(x).chunk(2, -1)
        return self.w2(functional.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, args: Args, feed_forward: nn.Module) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(args.dim, args.norm_eps)
        self.attention = Attention(args)
        self.ffn_norm = nn.RMSNorm(args.dim, args.norm_eps)
        self.feed_forward = feed_forward

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.ffn_norm(x))


class Transformer(nn.Module):
    def __init__(self, args: Args, feed_forward: type[nn.Module] = FeedForward) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(args.vocab_size, args.dim)
        self.layers = nn.Sequential(
            *(Block(args, feed_forward(args)) for _ in range(args.n_layers))
        )
        self.norm = nn.RMSNorm(args.dim, args.norm_eps)
        self.output = nn.Linear(args.dim, args.vocab_size, bias=False)
        if args.tied:
            self.output.weight = self.tok_embeddings.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.output(self.norm(self.layers(self.tok_embeddings(tokens))))


def load(source: str | Path = SOURCE) -> Transformer:
    with torch.device("meta"):
        model = Transformer(Args.from_safetensors(source))
    hptio.load_into(model, source, remap=RULES)
    return model


if __name__ == "__main__":
    print(load(*sys.argv[1:])(torch.tensor([[1, 2, 3]])).argmax(-1))
