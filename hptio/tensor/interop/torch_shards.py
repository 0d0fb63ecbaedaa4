"""Finding the shards of a distributed torch tensor that this rank holds."""

import math
from typing import Any, NamedTuple, TypeAlias

from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.utils import find_tensor_shard
from torch.distributed.tensor import DTensor

from hptio.tensor.dtype import Shape
from hptio.tensor.interop import torch_interop

#: The start and the stop on each axis.
Box: TypeAlias = tuple[tuple[int, int], ...]


class Shard(NamedTuple):
    """A rectangular part of a tensor, and the local tensor that holds it."""

    box: Box
    values: Any


def whole_box(shape: Shape) -> Box:
    return tuple((0, length) for length in shape)


def box_shape(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def box_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*ends) for ends in box)


def _refuse_interleaved(tensor: Any) -> None:
    """Refuse shards with rows that are apart, which torch calls one box."""
    placements, mesh = tensor.placements, tensor.device_mesh
    for axis, placement in enumerate(placements):
        inner = math.prod(
            mesh.size(later)
            for later in range(axis + 1, len(placements))
            if getattr(placements[later], "dim", None) == getattr(placement, "dim", None)
        )
        if inner % getattr(placement, "split_factor", 1) and mesh.size(axis) > 1:
            raise ValueError(f"{placements} interleaves its shards; redistribute it to Shard")


def local_shards(tensor: Any) -> list[Shard]:
    """This rank's non-empty shards, which share the tensor's memory.

    Raises `ValueError` or `TypeError` if they are not plain rectangular parts.
    """
    if isinstance(tensor, DTensor):
        if any(placement.is_partial() for placement in tensor.placements):
            raise ValueError("it holds partial results; redistribute it first")
        _refuse_interleaved(tensor)
    shards = []
    for item in create_default_local_save_plan({"": tensor}, False).items:
        offsets, sizes = item.tensor_data.chunk.offsets, item.tensor_data.chunk.sizes
        values = find_tensor_shard(tensor, item.index).detach()
        if values.shape != sizes and (values.numel() or sizes.numel()):
            raise ValueError(
                f"expected a local shard of shape {tuple(sizes)}, found {tuple(values.shape)}; "
                "shard it as torch.chunk would"
            )
        torch_interop.check_dense(values)
        if values.numel():
            box = tuple((at, at + size) for at, size in zip(offsets, sizes, strict=True))
            shards.append(Shard(box, values))
    return shards
