"""Chooses the differences from the base to keep: the largest for TIES, at random for DARE."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.scan import TensorGroup, scan_groups
from hptio.merging.formulas import compile_formula, difference, magnitude
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.expression.values import Value


class _Mask(StoredTensor):
    """A lazy boolean tensor. Each element follows from its position, whichever thread reads it."""

    __slots__ = ()

    def __init__(self, shape: Shape) -> None:
        self.dtype, self.shape, self.framework = DType.bool, shape, None
        self.nbytes = math.prod(shape)


class PrefixMask(_Mask):
    """True for the elements before position `end`."""

    __slots__ = ("_end",)

    def __init__(self, shape: Shape, end: int) -> None:
        super().__init__(shape)
        self._end = end

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        mask, count = np.frombuffer(out, bool), max(self._end - start, 0)
        mask[:count], mask[count:] = True, False


class RandomMask(_Mask):
    """True with the probability `density`. Equal keys give equal masks."""

    __slots__ = ("_largest", "_seed")

    def __init__(self, shape: Shape, density: float, key: str) -> None:
        super().__init__(shape)
        self._largest = math.ceil(density * 2**32) - 1
        self._seed = int.from_bytes(hashlib.sha256(key.encode(errors="surrogatepass")).digest())

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        # NumPy promises the raw stream of a bit generator, but not the methods of a Generator.
        words, skipped = np.random.PCG64(self._seed).advance(start // 2), start % 2
        draws = words.random_raw(len(out) // 2 + 1).view(np.uint32)[skipped:][: len(out)]
        np.less_equal(draws, self._largest, out=np.frombuffer(out, bool))


class Threshold(NamedTuple):
    """Keeps the larger magnitudes, and those equal to the threshold before position `end`."""

    threshold: float
    end: int


KEEP_ALL = Threshold(0.0, 0)


def _magnitude(value: Value, base: Value) -> Any:
    return magnitude(difference(value, base))


def _magnitude_bits(pair: TensorGroup, data: list[memoryview]) -> Array:
    """Give the float32 bits of each |tuned - base|, which sort as the magnitudes do."""
    bits = np.empty(len(data[0]) * 8 // pair[0].dtype.bits, np.uint32)
    compile_formula(_magnitude, (pair[0].dtype, pair[1].dtype))(bits.data, data, len(bits))
    return bits


def _count_high_halves(pair: TensorGroup, data: list[memoryview]) -> Array:
    """Give a histogram of the high 16 bits of the magnitudes in one block."""
    bits, counts = _magnitude_bits(pair, data), np.zeros(1 << 15, np.int64)
    # bincount widens what it is given, so a part at a time stays in the cache.
    for first in range(0, len(bits), 1 << 16):
        found = np.bincount(bits[first : first + (1 << 16)] >> 16)
        counts[: len(found)] += found
    return counts


def _find_bin(counts: Array, wanted: int) -> tuple[int, int]:
    """Find the bin with the `wanted`th largest value, and how many to take from that bin."""
    above = np.cumsum(counts[::-1])
    place = int(np.searchsorted(above, wanted))
    return len(counts) - 1 - place, wanted - int(above[place] - counts[-1 - place])


class _BlockCounts(NamedTuple):
    """How often each low half occurs in the threshold's bin, in a block of `length` elements."""

    length: int
    lows: Array
    counts: Array


class _LastKept(NamedTuple):
    """The last element to keep: the `number`th with these bits in the block from `first`."""

    pair: TensorGroup
    bits: int
    first: int
    length: int
    number: int

    def locate(self, scratch: Scratch) -> Threshold:
        """Read the block again, to find the element's position."""
        widths = [(each, each.dtype.bits // 8) for each in self.pair]
        data = [each.view(self.first * w, self.length * w, scratch) for each, w in widths]
        places = np.flatnonzero(_magnitude_bits(self.pair, data) == self.bits)
        threshold = float(np.uint32(self.bits).view(np.float32))
        return Threshold(threshold, self.first + int(places[self.number - 1]) + 1)


def _find_last_kept(
    pair: TensorGroup, high: int, wanted: int, parts: Iterable[_BlockCounts]
) -> _LastKept:
    blocks, counts = list(parts), np.zeros(1 << 16, np.int64)
    for each in blocks:
        counts[each.lows] += each.counts
    low, wanted = _find_bin(counts, wanted)
    first = 0
    for each in blocks:
        held = int(each.counts[each.lows == low].sum())
        if wanted <= held:
            break
        wanted, first = wanted - held, first + each.length
    return _LastKept(pair, high << 16 | low, first, each.length, wanted)


def top_k_thresholds(
    densities: Mapping[TensorGroup, float], workers: Workers
) -> dict[TensorGroup, Threshold]:
    """For each pair of a tuned tensor and its base, find the threshold that keeps its density.

    Nothing is sorted or held whole: one pass counts the magnitudes by the high half of their bits,
    and a second those near the threshold by the low half. Pairs that keep all have no entry.
    """
    pairs = [pair for pair, density in densities.items() if density < 1]
    workers.expect(2 * sum(tuned.nbytes for tuned, _ in pairs))
    bins = {}
    for pair, parts in scan_groups(_count_high_halves, pairs, workers):
        wanted = max(1, int(densities[pair] * math.prod(pair[0].shape)))
        bins[pair] = _find_bin(sum(parts, np.zeros(1, np.int64)), wanted)

    def count_low_halves(pair: TensorGroup, data: list[memoryview]) -> _BlockCounts:
        bits = _magnitude_bits(pair, data)
        members = bits[bits >> 16 == bins[pair][0]]
        lows, counts = np.unique(members, return_counts=True)
        return _BlockCounts(len(bits), lows.astype(np.uint16), counts.astype(np.int32))

    found = [
        _find_last_kept(pair, *bins[pair], parts)
        for pair, parts in scan_groups(count_low_halves, bins, workers)
    ]
    return dict(zip(bins, workers.stream(_LastKept.locate, found), strict=True))
