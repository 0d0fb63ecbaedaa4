"""timm's and torchvision's ResNet-18 in Flax NNX, on images with their channels last.

python -m examples.ports.resnet_nhwc [FOLDER, FILE or hf://org/name]
"""

import sys
from pathlib import Path

import jax.numpy as jnp
from flax import nnx
from jax import Array

import hptio

RULES = Path(__file__).with_name("resnet_nhwc.json")
SOURCE = "hf://timm/resnet18.a1_in1k"


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, use_running_average=True, momentum=0.9, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = outputs // inputs
        self.unit1 = ConvNorm(inputs, outputs, 3, stride, rngs)
        self.unit2 = ConvNorm(outputs, outputs, 3, 1, rngs)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, rngs) if stride > 1 else None

    def __call__(self, x: Array) -> Array:
        residual = self.unit2(nnx.relu(self.unit1(x)))
        return nnx.relu(residual + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    def __init__(self, width: int, classes: int, rngs: nnx.Rngs) -> None:
        self.stem = ConvNorm(3, width, 7, 2, rngs)
        self.stage1, self.stage2, self.stage3, self.stage4 = (
            nnx.List([Block(a * width, b * width, rngs), Block(b * width, b * width, rngs)])
            for a, b in ((1, 1), (1, 2), (2, 4), (4, 8))
        )
        self.head = nnx.Linear(8 * width, classes, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        x = nnx.max_pool(nnx.relu(self.stem(images)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in (*self.stage1, *self.stage2, *self.stage3, *self.stage4):
            x = block(x)
        return self.head(x.mean((1, 2)))


def load(source: str | Path = SOURCE) -> ResNet:
    with hptio.open(source, remap=RULES) as checkpoint:
        features, classes = checkpoint["head.kernel"].shape
        model = nnx.eval_shape(lambda: ResNet(features // 8, classes, nnx.Rngs(0)))
        hptio.load_into(model, checkpoint)
    return model


if __name__ == "__main__":
    print(load(*sys.argv[1:])(jnp.ones((1, 224, 224, 3))).argmax(-1))
