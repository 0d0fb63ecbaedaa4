"""Fills tensors from a delta whose base is in memory, and may be those very tensors.

A tensor that is its own base is patched where it is. A source whose base would be overwritten by
the filling of another tensor is read first.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.in_memory import DeviceTensor, MemoryTensor
from hptio.checkpoint.ranges import TensorSource, read_all
from hptio.checkpoint.transfer import DeviceLoader, can_decode_on_device, read_into_tensors
from hptio.folders.options import LoadOptions
from hptio.formats.hpt.patch import bases_of, patch, verify_stored
from hptio.formats.hpt.tensor import HptTensor
from hptio.runtime import _core
from hptio.runtime.workers import Workers
from hptio.tensor import Tensor
from hptio.tensor.strided import bytes_of


class _Region(NamedTuple):
    """The addresses that a tensor occupies. For one shape, equal regions mean the same view."""

    device: str
    low: int
    high: int
    #: How far each axis goes, in bytes. Empty for C order.
    extents: list[int]
    is_native: bool


def _region_of(tensor: Any) -> _Region:
    tensor = tensor.storage if isinstance(tensor, Tensor) else tensor
    if isinstance(tensor, np.ndarray):
        device, low, is_native = "", _core.address(tensor), tensor.dtype.isnative
        strides = None if tensor.flags.c_contiguous else tensor.strides
    else:
        device = "" if tensor.is_cpu else str(tensor.device)
        low, is_native = tensor.data_ptr(), True
        strides = None
        if not tensor.is_contiguous():
            strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    if strides is None:
        return _Region(device, low, low + tensor.nbytes, [], is_native)
    high, extents = low + tensor.itemsize, []
    for stride, length in zip(strides, tensor.shape, strict=True):
        extent = stride * (length - 1)
        extents.append(extent)
        low, high = (low + extent, high) if extent < 0 else (low, high + extent)
    return _Region(device, low, high, extents, is_native)


def _dependencies(tensor: TensorSource) -> list[tuple[TensorSource, int]]:
    """List a tensor and all that a read of it would read, each with a depth.

    The depth is 0 for the tensor, 1 for an input that it uses byte for byte, and 2 for any other.
    """
    found, seen = [(tensor, 0)], set[tuple[TensorSource, int]]()
    for above, depth in found:
        inputs: Iterable[tuple[TensorSource, bool]] = [(each, True) for each in above.inputs]
        if isinstance(above, HptTensor):
            inputs = bases_of(above)
        for each, is_plain in inputs:
            pair = each, 1 if is_plain and not depth else 2
            if pair not in seen:
                seen.add(pair)
                found.append(pair)
    return found


class _Access(NamedTuple):
    """A read or a write of some memory during the load."""

    region: _Region
    #: The number of the source that reads this memory, or that is written to it.
    number: int
    #: 0 for a write. For a read, the depth that `_dependencies` gave.
    depth: int


def _overlapping(accesses: list[_Access]) -> Iterator[list[_Access]]:
    """Group the accesses, so that no two groups share memory."""
    group: list[_Access] = []
    end = "", 0
    for access in sorted(accesses):
        if group and (access.region.device, access.region.low) >= end:
            yield group
            group = []
        group.append(access)
        end = max(end, (access.region.device, access.region.high))
    yield group


def _plain_memory(base: TensorSource) -> memoryview | None:
    """The memory of a base, if a chunk can be decoded straight into it."""
    if isinstance(base, MemoryTensor) and base.memory.flags.carray and base.memory.dtype.isnative:
        return bytes_of(base.memory)
    return None


class FillPlan:
    """Stored tensors, each with the tensor in memory that `run` fills from it.

    If any has a base in memory, the constructor checks all data first: a patch cannot be undone.
    """

    def __init__(self, pairs: Iterable[tuple[StoredTensor, Any]], options: LoadOptions) -> None:
        self._pairs, self._options = dict(enumerate(pairs)), options
        self._patches: dict[HptTensor, memoryview] = {}
        #: Patches that a device applies, and so checks.
        self._on_devices: dict[int, tuple[StoredTensor, Any]] = {}
        dependencies = [_dependencies(source) for source, _ in self._pairs.values()]
        reads = [
            _Access(_region_of(each.memory), number, depth)
            for number, found in enumerate(dependencies)
            for each, depth in found
            if depth and isinstance(each, MemoryTensor | DeviceTensor)
        ]
        if reads:
            with DeviceLoader() as on_devices, Workers(options.threads) as workers:
                sources = [source for source, _ in self._pairs.values()]
                endangered = self._find_patches(reads, dependencies)
                stored = dict.fromkeys(
                    each.underlying for n, each in enumerate(sources) if n not in self._on_devices
                )
                verify_stored([each for each in stored if isinstance(each, HptTensor)], workers)
                on_devices.decode(self._on_devices.values(), workers, only_check=True)
                self._read_now(endangered, workers)

    def _find_patches(
        self, reads: list[_Access], dependencies: list[list[tuple[TensorSource, int]]]
    ) -> set[int]:
        """Set the patches apart. Returns the sources whose bases other writes would destroy."""
        pairs, endangered = self._pairs, set[int]()
        writes = [
            _Access(_region_of(target), n, 0) for n, (each, target) in pairs.items() if each.nbytes
        ]
        for first, *others in _overlapping(reads + writes):
            (source, _), *bases = dependencies[first.number]
            is_own = not first.depth and others == [(first.region, first.number, 1)]
            if is_own and isinstance(source, HptTensor) and len(bases) == 1:
                # Otherwise it goes through a buffer, each chunk being read before it is written.
                if memory := _plain_memory(bases[0][0]):
                    self._patches[source] = memory
                    del pairs[first.number]
                elif can_decode_on_device(*pairs[first.number], self._options.decode):
                    self._on_devices[first.number] = pairs[first.number]
            elif not all(access.depth for access in (first, *others)):
                endangered.update(access.number for access in (first, *others) if access.depth)
        return endangered

    def _read_now(self, numbers: set[int], workers: Workers) -> None:
        """Replace these sources with copies in memory."""
        data = read_all(list(dict.fromkeys(self._pairs[n][0] for n in numbers)), workers)
        for number in numbers:
            source, target = self._pairs[number]
            values = Tensor.frombuffer(data[source], source.dtype, source.shape)
            self._pairs[number] = MemoryTensor(values, None), target

    def run(self) -> None:
        if self._patches:
            with self._options.workers("Patching") as workers:
                patch(self._patches, workers)
        if self._pairs:
            read_into_tensors(
                self._pairs.values(), self._options.workers("Loading"), self._options.decode
            )
