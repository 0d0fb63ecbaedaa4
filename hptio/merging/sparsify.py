"""Which differences from the base are kept: the largest for TIES, and a random share for DARE."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.blocks import Group, by_group
from hptio.merging.formulas import difference, magnitude, routine
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.expression.values import Value


class _Flags(StoredTensor):
    """Any range of them follows from its position alone, whichever thread asks."""

    __slots__ = ()

    def __init__(self, shape: Shape) -> None:
        self.dtype, self.shape, self.framework = DType.bool, shape, None
        self.nbytes = math.prod(shape)


class Before(_Flags):
    __slots__ = ("_end",)

    def __init__(self, shape: Shape, end: int) -> None:
        super().__init__(shape)
        self._end = end

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        flags, count = np.frombuffer(out, bool), max(self._end - start, 0)
        flags[:count], flags[count:] = True, False


class Drawn(_Flags):
    """True with the probability `density`. Equal keys draw the same."""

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


class Cut(NamedTuple):
    """Keeps the larger magnitudes, and those equal to the threshold before position `end`."""

    threshold: float
    end: int


KEEP_ALL = Cut(0.0, 0)


def _magnitude(value: Value, base: Value) -> Any:
    return magnitude(difference(value, base))


def _bits(pair: Group, data: list[memoryview]) -> Array:
    """Of the differences' magnitudes. As integers, they are in the same order."""
    bits = np.empty(len(data[0]) * 8 // pair[0].dtype.bits, np.uint32)
    routine(_magnitude, (pair[0].dtype, pair[1].dtype))(bits.data, data, len(bits))
    return bits


def _high_halves(pair: Group, data: list[memoryview]) -> Array:
    bits, counts = _bits(pair, data), np.zeros(1 << 15, np.int64)
    # bincount widens what it is given, so a part at a time stays in the cache.
    for first in range(0, len(bits), 1 << 16):
        found = np.bincount(bits[first : first + (1 << 16)] >> 16)
        counts[: len(found)] += found
    return counts


def _from_top(counts: Array, wanted: int) -> tuple[int, int]:
    """The bin that holds the `wanted` largest value, and how many to take from that bin."""
    above = np.cumsum(counts[::-1])
    place = int(np.searchsorted(above, wanted))
    return len(counts) - 1 - place, wanted - int(above[place] - counts[-1 - place])


class _Stretch(NamedTuple):
    """The distinct low halves of one bin's members, in a run of `length` elements."""

    length: int
    lows: Array
    counts: Array


class _Last(NamedTuple):
    """The last that is kept is the `number`th with these bits in the given run."""

    pair: Group
    bits: int
    first: int
    length: int
    number: int

    def cut(self, scratch: Scratch) -> Cut:
        widths = [(each, each.dtype.bits // 8) for each in self.pair]
        data = [each.view(self.first * w, self.length * w, scratch) for each, w in widths]
        places = np.flatnonzero(_bits(self.pair, data) == self.bits)
        threshold = float(np.uint32(self.bits).view(np.float32))
        return Cut(threshold, self.first + int(places[self.number - 1]) + 1)


def _last(pair: Group, high: int, wanted: int, parts: Iterable[_Stretch]) -> _Last:
    stretches, counts = list(parts), np.zeros(1 << 16, np.int64)
    for each in stretches:
        counts[each.lows] += each.counts
    (low, wanted), first = _from_top(counts, wanted), 0
    for each in stretches:
        if wanted <= (held := int(each.counts[each.lows == low].sum())):
            break
        wanted, first = wanted - held, first + each.length
    return _Last(pair, high << 16 | low, first, each.length, wanted)


def largest(densities: Mapping[Group, float], workers: Workers) -> dict[Group, Cut]:
    """For pairs of a tuned tensor and its base, the cut that keeps exactly that share.

    Nothing is sorted or held whole: one pass counts the magnitudes by the high half of their bits,
    and a second those near the threshold by the low half. Pairs that keep all have no entry.
    """
    pairs = [pair for pair, density in densities.items() if density < 1]
    workers.expect(2 * sum(tuned.nbytes for tuned, _ in pairs))
    bins = {}
    for pair, parts in by_group(_high_halves, pairs, workers):
        wanted = max(1, int(densities[pair] * math.prod(pair[0].shape)))
        bins[pair] = _from_top(sum(parts, np.zeros(1, np.int64)), wanted)

    def low_halves(pair: Group, data: list[memoryview]) -> _Stretch:
        bits = _bits(pair, data)
        members = bits[bits >> 16 == bins[pair][0]]
        lows, counts = np.unique(members, return_counts=True)
        return _Stretch(len(bits), lows.astype(np.uint16), counts.astype(np.int32))

    found = [_last(pair, *bins[pair], parts) for pair, parts in by_group(low_halves, bins, workers)]
    return dict(zip(bins, workers.stream(_Last.cut, found), strict=True))
