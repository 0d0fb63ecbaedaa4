"""ResNet-18 in NumPy, loaded from dataclasses alone.

python examples/resnet.py [IMAGE.npy] [--source FOLDER, FILE or hf://org/name]

The image is RGB from 0 to 255, of shape (height, width, 3), and best about 224 pixels square.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hptio import FromSafeTensors, Map

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def windows(x: np.ndarray, size: int, stride: int, fill: float = 0) -> np.ndarray:
    """(height, width, channels) as (rows, columns, channels, size, size)."""
    margin = (size // 2, size // 2)
    padded = np.pad(x, (margin, margin, (0, 0)), constant_values=fill)
    return sliding_window_view(padded, (size, size), axis=(0, 1))[::stride, ::stride]


def relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


@dataclass
class Conv:
    weight: np.ndarray
    # The file holds no strides, but a convolution's place in the network decides its own.
    stride: Annotated[
        int,
        Map(path="conv1", value=2),
        Map(path="layer[234].0.conv1", value=2),
        Map(path="*.downsample.0", value=2),
        Map(value=1),
    ]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        patches = windows(x, self.weight.shape[-1], self.stride)
        return np.tensordot(patches, self.weight, axes=((2, 3, 4), (1, 2, 3)))


@dataclass
class BatchNorm:
    weight: np.ndarray
    bias: np.ndarray
    running_mean: np.ndarray
    running_var: np.ndarray
    epsilon: Annotated[float, Map(value=1e-5)]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        deviation = np.sqrt(self.running_var + self.epsilon)
        return (x - self.running_mean) / deviation * self.weight + self.bias


@dataclass
class Downsample:
    conv: Annotated[Conv, Map("0")]
    norm: Annotated[BatchNorm, Map("1")]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.norm(self.conv(x))


@dataclass
class Block:
    conv1: Conv
    bn1: BatchNorm
    conv2: Conv
    bn2: BatchNorm
    downsample: Downsample | None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        shortcut = self.downsample(x) if self.downsample else x
        return relu(shortcut + self.bn2(self.conv2(relu(self.bn1(self.conv1(x))))))


@dataclass
class ResNet(FromSafeTensors):
    conv1: Conv
    bn1: BatchNorm
    layer1: list[Block]
    layer2: list[Block]
    layer3: list[Block]
    layer4: list[Block]
    head_weight: Annotated[np.ndarray, Map("fc.weight", transpose=True)]
    head_bias: Annotated[np.ndarray, Map("fc.bias")]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The logits of one normalised image, of shape (height, width, 3)."""
        x = windows(relu(self.bn1(self.conv1(x))), size=3, stride=2, fill=-np.inf).max((3, 4))
        for block in self.layer1 + self.layer2 + self.layer3 + self.layer4:
            x = block(x)
        return x.mean((0, 1)) @ self.head_weight + self.head_bias


def load(source: str | Path) -> ResNet:
    return ResNet.from_safetensors(source, strict=True, ignore=["*.num_batches_tracked"])


def normalised(image: np.ndarray) -> np.ndarray:
    return (image.astype(np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print an image's five likeliest classes.")
    parser.add_argument("image", nargs="?", help="an .npy file; without one, seeded noise")
    parser.add_argument("--source", default="hf://timm/resnet18.a1_in1k")
    args = parser.parse_args(argv)

    noise = np.random.default_rng(0).integers(0, 256, (224, 224, 3))
    logits = load(args.source)(normalised(np.load(args.image) if args.image else noise))
    probabilities = np.exp(logits - np.logaddexp.reduce(logits))
    for index in np.argsort(-logits)[:5]:
        print(f"class {index:3} {probabilities[index]:7.2%}")


if __name__ == "__main__":
    main()
