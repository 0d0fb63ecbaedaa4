"""`load_into` over a base in memory, which may be the very memory that is to be filled."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import DeviceTensor, MemoryTensor
from hptio.checkpoint.filling import fill
from hptio.checkpoint.on_device import OnDevices, can_decode
from hptio.checkpoint.ranges import Ranges
from hptio.checkpoint.reading import read_all
from hptio.folders.options import LoadOptions
from hptio.formats.hpt.patch import bases_of, check, patch
from hptio.formats.hpt.tensor import HptTensor
from hptio.runtime import _core
from hptio.runtime.workers import Workers
from hptio.tensor import Tensor
from hptio.tensor.strided import bytes_of


class _Region(NamedTuple):
    """The memory of a tensor. Two of one shape are the same view if these are equal."""

    device: str
    low: int
    high: int
    #: How far each axis goes, in bytes. Empty for C order.
    reaches: list[int]
    is_native: bool


def _region_of(tensor: Any) -> _Region:
    tensor = tensor.storage if isinstance(tensor, Tensor) else tensor
    if isinstance(tensor, np.ndarray):
        device, low, is_native = "", _core.address(tensor), tensor.dtype.isnative
        strides = None if tensor.flags.c_contiguous else tensor.strides
    else:
        device = "" if tensor.is_cpu else str(tensor.device)
        low, is_native = tensor.data_ptr(), True
        strides = (
            None
            if tensor.is_contiguous()
            else tuple(np.multiply(tensor.stride(), tensor.itemsize).tolist())
        )
    if strides is None:
        return _Region(device, low, low + tensor.nbytes, [], is_native)
    high, reaches = low + tensor.itemsize, []
    for stride, length in zip(strides, tensor.shape, strict=True):
        reaches.append(reach := stride * (length - 1))
        low, high = (low + reach, high) if reach < 0 else (low, high + reach)
    return _Region(device, low, high, reaches, is_native)


def _beneath(tensor: Ranges) -> list[tuple[Ranges, int]]:
    """All that reading it would read, starting with itself, each with a distance of 0 to 2.

    1 is for what it uses byte for byte. Each is visited once, however many ways lead to it.
    """
    found, seen = [(tensor, 0)], set[tuple[Ranges, int]]()
    for above, depth in found:
        inputs = [(each, True) for each in above.inputs]
        for each, is_plain in bases_of(above) if isinstance(above, HptTensor) else inputs:
            if (pair := (each, 1 if is_plain and not depth else 2)) not in seen:
                seen.add(pair)
                found.append(pair)
    return found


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


def _plain_memory(base: Ranges) -> memoryview | None:
    """If a chunk can be decoded straight into it."""
    if isinstance(base, MemoryTensor) and base.memory.flags.carray and base.memory.dtype.isnative:
        return bytes_of(base.memory)
    return None


class Filling:
    """Sources and their places. If any has a base in memory, making this checks them all."""

    def __init__(self, pairs: Iterable[tuple[StoredTensor, Any]], options: LoadOptions) -> None:
        self._pairs, self._options = dict(enumerate(pairs)), options
        self._patches: dict[HptTensor, memoryview] = {}
        #: Patches that a device applies, and so checks.
        self._on_devices: dict[int, tuple[StoredTensor, Any]] = {}
        beneath = [_beneath(source) for source, _ in self._pairs.values()]
        reads = [
            _Use(_region_of(each.memory), number, depth)
            for number, found in enumerate(beneath)
            for each, depth in found
            if depth and isinstance(each, MemoryTensor | DeviceTensor)
        ]
        if reads:
            with OnDevices() as on_devices, Workers(options.threads) as workers:
                sources = [source for source, _ in self._pairs.values()]
                spoilt = self._sort_out(reads, beneath)
                stored = dict.fromkeys(
                    each.underlying for n, each in enumerate(sources) if n not in self._on_devices
                )
                check([each for each in stored if isinstance(each, HptTensor)], workers)
                on_devices.decode(self._on_devices.values(), workers, only_check=True)
                self._read_now(spoilt, workers)

    def _sort_out(self, reads: list[_Use], beneath: list[list[tuple[Ranges, int]]]) -> set[int]:
        """Finds the patches, and returns the sources that a change to another place would spoil."""
        pairs, spoilt = self._pairs, set[int]()
        writes = [
            _Use(_region_of(place), n, 0) for n, (each, place) in pairs.items() if each.nbytes
        ]
        for first, *others in _overlapping(reads + writes):
            (source, _), *bases = beneath[first.number]
            is_own = not first.depth and others == [(first.region, first.number, 1)]
            if is_own and isinstance(source, HptTensor) and len(bases) == 1:
                # Otherwise it goes through a buffer, each chunk being read before it is written.
                if memory := _plain_memory(bases[0][0]):
                    self._patches[source] = memory
                    del pairs[first.number]
                elif can_decode(*pairs[first.number], self._options.decode):
                    self._on_devices[first.number] = pairs[first.number]
            elif not all(use.depth for use in (first, *others)):
                spoilt.update(use.number for use in (first, *others) if use.depth)
        return spoilt

    def _read_now(self, numbers: set[int], workers: Workers) -> None:
        data = read_all(list(dict.fromkeys(self._pairs[n][0] for n in numbers)), workers)
        for number in numbers:
            source, place = self._pairs[number]
            values = Tensor.frombuffer(data[source], source.dtype, source.shape)
            self._pairs[number] = MemoryTensor(values, None), place

    def carry_out(self) -> None:
        if self._patches:
            with self._options.workers("Patching") as workers:
                patch(self._patches, workers)
        if self._pairs:
            fill(self._pairs.values(), self._options.workers("Loading"), self._options.decode)
