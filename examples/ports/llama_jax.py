"""Any Llama in Equinox, with its layers stacked for `jax.lax.scan` and an axis for its heads.

python -m examples.ports.llama_jax [FOLDER or hf://org/name]
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

import hptio
from hptio import Map

RULES = Path(__file__).with_name("llama_jax.json")
SOURCE = "hf://HuggingFaceTB/SmolLM2-135M"


@dataclass
class Sizes(hptio.FromSafeTensors):
    width: Annotated[int, Map(config="hidden_size")]
    inner: Annotated[int, Map(config="intermediate_size")]
    layers: Annotated[int, Map(config="num_hidden_layers")]
    heads: Annotated[int, Map(config="num_attention_heads")]
    groups: Annotated[int, Map(config="num_key_value_heads")]
    words: Annotated[int, Map(config="vocab_size")]
    epsilon: Annotated[float, Map(config="rms_norm_eps")]
    # transformers 5 has moved this key.
    theta: Annotated[float | None, Map(config="rope_parameters.rope_theta")] = None
    old_theta: Annotated[float, Map(config="rope_theta")] = 10_000


class Layers(eqx.Module):
    """Each array has the layers as its first axis."""

    attention_norm: Array
    query: Array
    key: Array
    value: Array
    out: Array
    mlp_norm: Array
    gate_up: Array
    down: Array

    def __init__(self, sizes: Sizes) -> None:
        count, width, head = sizes.layers, sizes.width, sizes.width // sizes.heads
        self.attention_norm, self.mlp_norm = jnp.ones((2, count, width))
        self.query = jnp.zeros((count, width, sizes.heads, head))
        self.key, self.value = jnp.zeros((2, count, width, sizes.groups, head))
        self.out = jnp.zeros((count, sizes.heads, head, width))
        self.gate_up = jnp.zeros((count, 2, width, sizes.inner))
        self.down = jnp.zeros((count, sizes.inner, width))


class Llama(eqx.Module):
    """Its head is its embedding, as in SmolLM2."""

    embedding: Array
    layers: Layers
    norm: Array
    epsilon: float = eqx.field(static=True)
    theta: float = eqx.field(static=True)

    def __init__(self, sizes: Sizes) -> None:
        self.embedding = jnp.zeros((sizes.words, sizes.width))
        self.layers, self.norm = Layers(sizes), jnp.ones(sizes.width)
        self.epsilon, self.theta = sizes.epsilon, sizes.theta or sizes.old_theta

    def normed(self, x: Array, scale: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon) * scale

    def rotated(self, x: Array) -> Array:
        length, _, head = x.shape
        angles = jnp.outer(jnp.arange(length), self.theta ** -(jnp.arange(0, head, 2) / head))
        cos, sin, (a, b) = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None], jnp.split(x, 2, -1)
        return jnp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def step(self, x: Array, layer: Layers) -> tuple[Array, None]:
        y = self.normed(x, layer.attention_norm)
        q, k, v = (jnp.einsum("td,dhk->thk", y, w) for w in (layer.query, layer.key, layer.value))
        mixed = jax.nn.dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        x += jnp.einsum("thk,hkd->td", mixed, layer.out)
        gate, up = self.normed(x, layer.mlp_norm) @ layer.gate_up
        return x + (jax.nn.silu(gate) * up) @ layer.down, None

    def __call__(self, tokens: Array) -> Array:
        x, _ = jax.lax.scan(lambda *pair: self.step(*pair), self.embedding[tokens], self.layers)
        return self.normed(x, self.norm) @ self.embedding.T


def load(source: str | Path = SOURCE) -> Llama:
    outline = eqx.filter_eval_shape(Llama, Sizes.from_safetensors(source))
    return hptio.load(source, outline, remap=RULES, dtype="float32", strict=True)


if __name__ == "__main__":
    print(load(*sys.argv[1:])(jnp.array([1, 2, 3])).argmax(-1))
