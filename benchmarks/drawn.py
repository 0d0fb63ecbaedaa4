"""Models for a machine without a network: real shapes, with values drawn from trained weights."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

SAMPLE = Path(__file__).parents[1] / "fixtures/weights/smollm2.safetensors"

Tensors = dict[str, torch.Tensor]


class Llama(NamedTuple):
    name: str
    layers: int
    width: int
    keys: int
    inner: int
    vocabulary: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        _, layers, width, keys, inner, vocabulary = self
        rows = {"q": width, "k": keys, "v": keys, "o": width, "gate": inner, "up": inner}
        layer = {name: (count, width) for name, count in rows.items()}
        layer |= {"down": (width, inner), "attention_norm": (width,), "mlp_norm": (width,)}
        inside = {f"layers.{n}.{name}": each for n in range(layers) for name, each in layer.items()}
        return {"embedding": (vocabulary, width), **inside, "norm": (width,)}

    def drawn(self, device: torch.device) -> Tensors:
        values = load_file(SAMPLE)["base"].flatten().to(device)
        return {
            name: values[torch.randint(len(values), shape, device=device)]
            for name, shape in self.shapes().items()
        }


SMALL = Llama("The shapes of SmolLM2-135M", 30, 576, 192, 1536, 49152)
MEDIUM = Llama("The shapes of Llama 3.2 1B", 16, 2048, 512, 8192, 128256)
LARGE = Llama("The shapes of Llama 3.1 8B", 32, 4096, 1024, 14336, 128256)


def are_equal(expected: Tensors, found: Tensors) -> bool:
    return all(torch.equal(found[name], each) for name, each in expected.items())
