"""Expands float8 weights by the scale tensors that lie beside them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import ComputedTensor
from hptio.checkpoint.tree import Node, dotted, map_tensors
from hptio.errors import FormatError, listing, warn
from hptio.runtime.scratch import Scratch
from hptio.schema.sources import read_config
from hptio.schema.values import MismatchError
from hptio.tensor import DType
from hptio.tensor.dtype import Shape
from hptio.tensor.expression.running import Streaming
from hptio.tensor.strided import boxes


def _scale_names(name: str) -> list[str]:
    """As transformers, vLLM, ComfyUI and DeepSeek name them. All multiply, `_inv` too."""
    names = [f"{name}_scale", f"{name}_scale_inv"]
    if name.rpartition(".")[2] == "weight":
        names += [name.removesuffix("weight") + leaf for leaf in ("scale_weight", "scale")]
    return names


class _SpreadScale(StoredTensor):
    """A scale for each element of a weight, from one for each block."""

    __slots__ = ("_block", "_scale")

    def __init__(self, scale: StoredTensor, shape: Shape, block: Shape) -> None:
        self._scale, self._block = scale, block
        self.dtype, self.shape, self.framework = scale.dtype, shape, None
        self.nbytes = scale.dtype.nbytes(shape)

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        target = np.frombuffer(out, self.dtype.storage)
        first = start // target.itemsize
        grid = [-(-length // side) for length, side in zip(self.shape, self._block, strict=True)]
        for box in boxes(self.shape, first, first + target.size):
            padded = (*box, *[slice(None)] * (len(self.shape) - len(box)))
            cells = [
                np.arange(*part.indices(length)) // side
                for part, length, side in zip(padded, self.shape, self._block, strict=True)
            ]
            # In C order, the scales of one box lie in one short run.
            low, high = (
                int(np.ravel_multi_index([c[end] for c in cells], grid)) if cells else 0
                for end in (0, -1)
            )
            run = self._scale.view(
                low * target.itemsize, (high + 1 - low) * target.itemsize, scratch
            )
            part = np.frombuffer(run, target.dtype).reshape([c[-1] - c[0] + 1 for c in cells])
            for axis in reversed(range(len(cells))):
                part = part.take(cells[axis] - cells[axis][0], axis)
            target[: part.size] = part.reshape(-1)
            target = target[part.size :]


def _sides(length: int, blocks: int) -> set[int]:
    """The plausible sides of a block: an even share, or a power of two with a short last block."""
    if blocks in (1, length):
        return {length // blocks}
    options = {length // blocks} if blocks and length % blocks == 0 else set()
    return options | {
        1 << n for n in range(length.bit_length()) if -(-length // (1 << n)) == blocks
    }


def _block_shape(weight: Shape, scale: Shape, configured: Sequence[int]) -> Shape:
    if 0 in weight or np.prod(scale) == 1:
        return tuple(max(length, 1) for length in weight)
    if len(scale) > len(weight) or (len(scale) < len(weight) and scale != weight[: len(scale)]):
        raise MismatchError(f"a scale of shape {scale} does not fit the shape {weight}")
    grid = scale + (1,) * (len(weight) - len(scale))
    stated = (1,) * (len(weight) - len(configured)) + tuple(configured)
    if configured and grid == tuple(
        -(-length // side) for length, side in zip(weight, stated, strict=False)
    ):
        return stated
    sides = [_sides(length, blocks) for length, blocks in zip(weight, grid, strict=True)]
    if not all(sides):
        raise MismatchError(f"a scale of shape {scale} does not fit the shape {weight}")
    if len(sides) > 1 and len(square := sides[-1] & sides[-2]) == 1:
        sides[-2:] = square, square
    if any(len(options) > 1 for options in sides):
        raise MismatchError(
            f"the shapes {weight} and {scale} leave the size of a block open; state it as "
            "quantization_config.weight_block_size in config.json"
        )
    return tuple(min(options) for options in sides)


def _configured_block(checkpoint: Checkpoint) -> list[int]:
    try:
        settings: Any = read_config(checkpoint).get("quantization_config")
    except MismatchError:
        return []
    block = settings.get("weight_block_size") if isinstance(settings, dict) else None
    return (
        block
        if isinstance(block, list) and all(type(side) is int and side > 0 for side in block)
        else []
    )


@cache
def _product(weight: DType, scale: DType) -> Streaming:
    return Streaming(
        lambda values, scales: (values * scales).astype(DType.float32), [weight, scale]
    )


def dequantized(checkpoint: Checkpoint) -> Node:
    """The tree with scaled float8 weights as float32, and without their scales."""
    configured = _configured_block(checkpoint)
    expanded: dict[str, StoredTensor | None] = {}
    problems, unscaled = [], []
    for name, weight in checkpoint.items():
        if (
            weight.dtype.kind != "float"
            or weight.dtype.bits != 8
            or weight.dtype is DType.float8_e8m0fnu
        ):
            continue
        scales = [each for each in _scale_names(str(name)) if each in checkpoint]
        try:
            if not scales:
                unscaled.append(repr(name))
                continue
            scale = checkpoint[scales[0]]
            if len(scales) > 1 or scale.dtype.kind != "float":
                raise MismatchError(f"expected one floating scale, found {scales} ({scale.dtype})")
            spread = _SpreadScale(
                scale, weight.shape, _block_shape(weight.shape, scale.shape, configured)
            )
            expanded |= {
                name: ComputedTensor(_product(weight.dtype, scale.dtype), [weight, spread]),
                scales[0]: None,
            }
        except MismatchError as error:
            problems.append(f"{name!r}: {error}")
    if problems:
        raise FormatError(listing(f"cannot dequantise {checkpoint.name}", problems))
    if unscaled:
        warn(f"float8 tensors with no scale beside them keep their values: {', '.join(unscaled)}")
    return map_tensors(checkpoint.root, lambda path, tensor: expanded.get(dotted(path), tensor))
