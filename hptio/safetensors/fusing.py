"""Puts a tensor together again from the fields that were selected and transposed out of it."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hptio.safetensors.map import Map
from hptio.schema.values import MismatchError
from hptio.tensor import Tensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.indexing import keeping_rank
from hptio.tensor.strided import copy_into, empty

# `[:768]` and `[768:1536]` look complete whether or not the tensor went on, so the shape that each
# loaded selection came from is remembered for as long as that selection lives.
_SOURCE_SHAPES: dict[int, Shape] = {}


def remember_source(value: Any, shape: Shape) -> None:
    _SOURCE_SHAPES[id(value)] = shape
    weakref.finalize(value, _SOURCE_SHAPES.pop, id(value), None)


class Part(NamedTuple):
    field: str
    value: Any
    arm: Map

    def untransposed(self) -> Tensor:
        tensor = Tensor(self.value)
        if not self.arm.transpose:
            return tensor
        if tensor.ndim < 2 or tensor.dtype.kind == "packed":
            raise MismatchError(f"{self.field!r} of shape {tensor.shape} cannot be transposed")
        return Tensor.from_storage(tensor.storage.swapaxes(-1, -2), tensor.dtype)


def same_bits(a: Array, b: Array) -> bool:
    native = a.dtype.newbyteorder("=")
    return (
        a.shape == b.shape
        and a.astype(native, copy=False).tobytes() == b.astype(native, copy=False).tobytes()
    )


def _by_axis(index: tuple[Any, ...], shape: Shape) -> list[tuple[int | slice, int]]:
    """For each axis of the whole: what selects from it, and how many elements that gave."""
    items: list[Any] = list(keeping_rank(index))
    spare = len(shape) - sum(item is None or isinstance(item, slice) for item in items)
    if spare < 0:
        raise MismatchError(f"a part of shape {shape} has too few axes for its selection")
    items[items.index(...) : items.index(...) + 1] = [slice(None)] * spare
    lengths = iter(shape)
    pairs = [(item, 1 if isinstance(item, int) else next(lengths)) for item in items]
    return [(item, length) for item, length in pairs if item is not None]


def _axis_length(uses: Sequence[tuple[int | slice, int]], hinted: list[int]) -> int:
    def fits(length: int) -> bool:
        return all(
            -length <= item < length if isinstance(item, int) else len(range(length)[item]) == count
            for item, count in uses
        )

    side_by_side = sum({repr(item): count for item, count in uses}.values())
    ends = []
    for item, count in uses:
        start, stop, step = (
            (item, 0, 1)
            if isinstance(item, int)
            else (item.start or 0, item.stop or 0, item.step or 1)
        )
        ends += [
            abs(start) + (count - 1) * abs(step) + 1 + skipped for skipped in (0, max(0, -stop))
        ] + [abs(start)]
    for length in (*hinted, side_by_side, *sorted(ends)):
        if fits(length):
            return length
    raise MismatchError("the shapes of its parts do not fit their selections")


def fuse(parts: Sequence[Part]) -> Tensor:
    """Raises `MismatchError` if the parts disagree or leave a gap."""
    tensors = [part.untransposed() for part in parts]
    dtype = tensors[0].dtype
    if any(tensor.dtype != dtype for tensor in tensors):
        raise MismatchError("its parts differ in dtype")
    if len(parts) == 1 and parts[0].arm.select is None:
        return tensors[0]
    if dtype.kind == "packed":
        raise MismatchError(f"{dtype} is packed and cannot be put together from parts")

    indices = [part.arm.select or (...,) for part in parts]
    axes = [_by_axis(index, tensor.shape) for index, tensor in zip(indices, tensors, strict=True)]
    if len({len(each) for each in axes}) > 1:
        raise MismatchError("its parts differ in rank")
    sources = [
        shape
        for part in parts
        if len(shape := _SOURCE_SHAPES.get(id(part.value), ())) == len(axes[0])
    ]
    shape = tuple(
        _axis_length(uses, [source[axis] for source in sources])
        for axis, uses in enumerate(zip(*axes, strict=True))
    )
    if (
        len(parts) == 1
        and not sources
        and any(item != slice(None, None, getattr(item, "step", None)) for item, _ in axes[0])
    ):
        raise MismatchError("one selection alone leaves a gap; map the rest of the tensor too")

    whole, covered = empty(shape, dtype.storage), np.zeros(shape, bool)
    views = list(map(keeping_rank, indices))
    for view, tensor in zip(views, tensors, strict=True):
        copy_into(whole[view], tensor.storage)
        covered[view] = True
    if not covered.all():
        gap = tuple(int(i) for i in np.unravel_index(covered.argmin(), shape))
        raise MismatchError(
            f"the selections leave a gap at {gap} of {shape}; map the rest of the tensor too"
        )
    if not all(
        same_bits(whole[view], tensor.storage) for view, tensor in zip(views, tensors, strict=True)
    ):
        raise MismatchError("its fields hold different values for the same elements")
    return Tensor.from_storage(whole, dtype)
