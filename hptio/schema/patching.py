"""`load_into` over a base in memory, which may be the very memory that is to be filled."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from hptio import _core
from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import DeviceTensor, MemoryTensor
from hptio.checkpoint.ranges import Ranges, read_all
from hptio.formats.hpt.patch import Patch, bases_of, check
from hptio.formats.hpt.tensor import HptTensor
from hptio.runtime.workers import Workers
from hptio.tensor import Tensor


class _Region(NamedTuple):
    """The memory of a tensor. Two of one shape are the same view if these are equal."""

    device: str
    low: int
    high: int
    #: How far each axis goes, in bytes.
    reaches: list[int]
    is_native: bool


def _region_of(tensor: Any) -> _Region:
    tensor = tensor.storage if isinstance(tensor, Tensor) else tensor
    if isinstance(tensor, np.ndarray):
        device, low, is_native = "", _core.address(tensor), tensor.dtype.isnative
        strides, unit = tensor.strides, 1
    else:
        device, low, is_native = (
            "" if tensor.is_cpu else str(tensor.device),
            tensor.data_ptr(),
            True,
        )
        strides, unit = tensor.stride(), tensor.itemsize
    high, reaches = low + tensor.itemsize, []
    for stride, length in zip(strides, tensor.shape, strict=True):
        reaches.append(reach := stride * unit * (length - 1))
        low, high = (low + reach, high) if reach < 0 else (low, high + reach)
    return _Region(device, low, high, reaches, is_native)


def _beneath(tensor: Ranges, depth: int = 0) -> Iterator[tuple[Ranges, int]]:
    """All that reading it would read, each with its distance, starting with itself."""
    yield tensor, depth
    for each in bases_of(tensor) if isinstance(tensor, HptTensor) else tensor.inputs:
        yield from _beneath(each, depth + 1)


class _Use(NamedTuple):
    region: _Region
    #: Of the source that reads this memory, or that is written to it.
    number: int
    #: 0 for the writing, and 1 for the source's own base.
    depth: int


def _overlapping(uses: list[_Use]) -> Iterator[list[_Use]]:
    """In groups that share no memory with each other."""
    group: list[_Use] = []
    end = "", 0
    for use in sorted(uses):
        if group and (use.region.device, use.region.low) >= end:
            yield group
            group = []
        group.append(use)
        end = max(end, (use.region.device, use.region.high))
    yield group


def checked_first(
    sources: Sequence[StoredTensor], places: Sequence[Any], threads: int | None
) -> list[StoredTensor]:
    """The sources to fill the places from. If any has a base in memory, all have been checked."""
    beneath = [list(_beneath(source)) for source in sources]
    uses = [
        _Use(_region_of(each.memory), number, depth)
        for number, found in enumerate(beneath)
        for each, depth in found
        if depth and isinstance(each, MemoryTensor | DeviceTensor)
    ]
    result = list(sources)
    if not uses:
        return result
    uses += [_Use(_region_of(each), n, 0) for n, each in enumerate(places) if sources[n].nbytes]
    # What a change to the places could spoil is read at once: a tie that only the file has, say.
    early: set[int] = set()
    for first, *others in _overlapping(uses):
        source, is_own = sources[first.number], others == [first._replace(depth=1)]
        is_alone = isinstance(source, HptTensor) and len(beneath[first.number]) == 2
        if is_own and is_alone and not first.depth:
            result[first.number] = Patch(cast(HptTensor, source), first.region.low)
        elif not all(use.depth for use in (first, *others)):
            early.update(use.number for use in (first, *others) if use.depth)
    with Workers(threads) as workers:
        stored = dict.fromkeys(source.underlying for source in sources)
        check([each for each in stored if isinstance(each, HptTensor)], workers)
        data = read_all(list(dict.fromkeys(sources[number] for number in early)), workers)
    for number in early:
        source = sources[number]
        result[number] = MemoryTensor(
            Tensor.frombuffer(data[source], source.dtype, source.shape), None
        )
    return result
