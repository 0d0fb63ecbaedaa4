"""GPT-2 in NumPy, loaded from dataclasses alone.

python examples/gpt2.py [PROMPT] [FOLDER or hf://org/name]
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

import hptio
from hptio import FromSafeTensors, Map

THIRDS = {"split": (1, 1, 1), "axis": -1}


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@dataclass
class Linear:
    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.weight + self.bias


@dataclass
class LayerNorm:
    weight: np.ndarray
    bias: np.ndarray
    epsilon: Annotated[float, Map(config="layer_norm_epsilon")]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        deviation = np.sqrt(x.var(-1, keepdims=True) + self.epsilon)
        return (x - x.mean(-1, keepdims=True)) / deviation * self.weight + self.bias


@dataclass
class Attention:
    query_weight: Annotated[np.ndarray, Map("c_attn.weight", part=0, **THIRDS)]
    key_weight: Annotated[np.ndarray, Map("c_attn.weight", part=1, **THIRDS)]
    value_weight: Annotated[np.ndarray, Map("c_attn.weight", part=2, **THIRDS)]
    query_bias: Annotated[np.ndarray, Map("c_attn.bias", part=0, **THIRDS)]
    key_bias: Annotated[np.ndarray, Map("c_attn.bias", part=1, **THIRDS)]
    value_bias: Annotated[np.ndarray, Map("c_attn.bias", part=2, **THIRDS)]
    output: Annotated[Linear, Map("c_proj")]
    heads: Annotated[int, Map(config="n_head")]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        def by_head(weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
            return (x @ weight + bias).reshape(len(x), self.heads, -1).swapaxes(0, 1)

        query = by_head(self.query_weight, self.query_bias)
        key = by_head(self.key_weight, self.key_bias)
        value = by_head(self.value_weight, self.value_bias)
        scores = query @ key.mT / key.shape[-1] ** 0.5
        attention = softmax(np.where(np.tri(len(x), dtype=bool), scores, -np.inf))
        return self.output((attention @ value).swapaxes(0, 1).reshape(x.shape))


@dataclass
class Block:
    ln_1: LayerNorm
    attention: Annotated[Attention, Map("attn")]
    ln_2: LayerNorm
    up: Annotated[Linear, Map("mlp.c_fc")]
    down: Annotated[Linear, Map("mlp.c_proj")]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = x + self.attention(self.ln_1(x))
        return x + self.down(gelu(self.up(self.ln_2(x))))


@dataclass
class Gpt2(FromSafeTensors):
    embedding: Annotated[np.ndarray, Map("wte.weight")]
    positions: Annotated[np.ndarray, Map("wpe.weight")]
    blocks: Annotated[list[Block], Map("h")]
    ln_f: LayerNorm
    head: Annotated[np.ndarray, Map(tensor_name=("transformer.wte.weight", "wte.weight"))]
    end_token: Annotated[int, Map(config="eos_token_id")]

    def __call__(self, tokens: list[int]) -> np.ndarray:
        """For each position, the logits of the token that follows."""
        x = self.embedding[tokens] + self.positions[: len(tokens)]
        for block in self.blocks:
            x = block(x)
        return self.ln_f(x) @ self.head.T

    def generate(self, prompt: list[int], count: int) -> list[int]:
        """The prompt, and then the likeliest token up to `count` times."""
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self(tokens)[-1].argmax()))
            if tokens[-1] == self.end_token:
                break
        return tokens


def load(source: str | Path) -> Gpt2:
    with hptio.open(source) as checkpoint:
        path = "transformer" if "transformer.wte.weight" in checkpoint else ""
        # Older files also hold each block's causal mask, which is no weight.
        return Gpt2.from_safetensors(checkpoint, path, strict=True, ignore=["*.attn.bias"])


def main(
    prompt: str = "The meaning of life is", source: str = "hf://distilbert/distilgpt2"
) -> None:
    from tokenizers import Tokenizer

    if source.startswith("hf://"):
        tokenizer = Tokenizer.from_pretrained(source.removeprefix("hf://"))
    else:
        tokenizer = Tokenizer.from_file(str(Path(source, "tokenizer.json")))
    print(tokenizer.decode(load(source).generate(tokenizer.encode(prompt).ids, 20)))


if __name__ == "__main__":
    main(*sys.argv[1:])
