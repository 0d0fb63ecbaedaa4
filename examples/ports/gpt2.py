"""GPT-2 in torch, with `c_attn` split in three and `nn.Linear` in place of `Conv1D`.

python -m examples.ports.gpt2 [FOLDER or hf://org/name]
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

RULES = Path(__file__).with_name("gpt2.json")
SOURCE = "hf://openai-community/gpt2"


@dataclass
class Sizes(hptio.FromSafeTensors):
    width: Annotated[int, Map(config="n_embd")]
    layers: Annotated[int, Map(config="n_layer")]
    heads: Annotated[int, Map(config="n_head")]
    positions: Annotated[int, Map(config="n_positions")]
    words: Annotated[int, Map(config="vocab_size")]
    epsilon: Annotated[float, Map(config="layer_norm_epsilon")]


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.heads = sizes.width, sizes.heads
        self.norm1, self.norm2 = (nn.LayerNorm(width, sizes.epsilon) for _ in range(2))
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(x)
        q, k, v = (
            each(y).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Gpt2(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.words = nn.Embedding(sizes.words, sizes.width)
        self.positions = nn.Embedding(sizes.positions, sizes.width)
        self.blocks = nn.Sequential(*(Block(sizes) for _ in range(sizes.layers)))
        self.norm = nn.LayerNorm(sizes.width, sizes.epsilon)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens) + self.positions.weight[: tokens.shape[-1]]
        return self.norm(self.blocks(x)) @ self.words.weight.T


def load(source: str | Path = SOURCE) -> Gpt2:
    with torch.device("meta"):
        model = Gpt2(Sizes.from_safetensors(source))
    hptio.load_into(model, source, remap=RULES)
    return model


if __name__ == "__main__":
    print(load(*sys.argv[1:])(torch.tensor([[1, 2, 3]])).argmax(-1))
