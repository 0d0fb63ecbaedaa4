"""Finds tensors that are stored already, in the file at hand or in one before it."""

import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hptio import _core
from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import MIB
from hptio.formats.hpt.shared import Share
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.source import Source

# A smaller tensor is not worth its entry, and a smaller part of a file not the need for another.
_LEAST_BYTES, _LEAST_PART = 4096, 0.01
_SAMPLE_BYTES, _MOST_CANDIDATES = 1024, 8


@dataclass(eq=False)
class Holder:
    """A packed file, whose tensors others may share."""

    path: str
    original: Source
    #: The addresses of the files that it leans on, which must not lean on it in turn.
    needs: Collection[Hashable] = ()


class _Place(NamedTuple):
    holder: Holder
    offset: int


def _fingerprint(source: Source, offset: int, size: int) -> Hashable:
    """None for what looks constant, which takes no room anyway."""
    starts = (offset + (size - _SAMPLE_BYTES) * half // 16 * 8 for half in range(3))
    sample = b"".join(source.read(start, _SAMPLE_BYTES) for start in starts)
    return None if sample[8:] == sample[:-8] else (size, zlib.crc32(sample))


def same_range(a: Source, at: int, b: Source, offset: int, size: int, workers: Workers) -> bool:
    differences: list[int] = []

    def compare(start: int, scratch: Scratch) -> None:
        count = min(MIB, size - start)
        if not differences and not _core.same_bytes(
            a.view(at + start, count, scratch), b.view(offset + start, count, scratch)
        ):
            differences.append(start)

    workers.run(compare, range(0, size, MIB))
    return not differences


@dataclass
class EqualTensors:
    _places: dict[Hashable, list[_Place]] = field(default_factory=lambda: defaultdict(list))

    def offer(self, holder: Holder, source: Source, sizes: Mapping[int, int]) -> None:
        """`sizes` has the tensors that it stores itself, by their offsets in `source`."""
        for offset, size in sizes.items():
            if size >= _LEAST_BYTES and (key := _fingerprint(source, offset, size)):
                self._places[key] = [*self._places[key][-_MOST_CANDIDATES:], _Place(holder, offset)]

    def shares(
        self, path: str, source: Source, regions: Mapping[int, StoredTensor], workers: Workers
    ) -> dict[StoredTensor, Share]:
        """For a file that is about to be packed as `path`."""
        keys = {
            offset: key
            for offset, tensor in regions.items()
            if tensor.nbytes >= _LEAST_BYTES
            and (key := _fingerprint(source, offset, tensor.nbytes))
        }

        def find(offset: int, places: list[_Place]) -> _Place | None:
            size = regions[offset].nbytes
            for place in places:
                holder = place.holder
                if source.address not in holder.needs and same_range(
                    source, offset, holder.original, place.offset, size, workers
                ):
                    return place
            return None

        found = {at: place for at in keys if (place := find(at, self._places.get(keys[at], [])))}
        saved: Counter[Holder] = Counter()
        for offset, place in found.items():
            saved[place.holder] += regions[offset].nbytes
        shares, home = {}, os.path.dirname(path) or "."
        own, earlier = Holder(path, source), defaultdict[Hashable, list[_Place]](list)
        for offset, key in keys.items():
            if (place := found.get(offset)) and saved[place.holder] >= _LEAST_PART * source.size:
                location = os.path.relpath(place.holder.path, home)
                shares[regions[offset]] = Share(location, place.offset)
            elif place := find(offset, earlier[key][-_MOST_CANDIDATES:]):
                shares[regions[offset]] = Share(None, place.offset)
            else:
                earlier[key].append(_Place(own, offset))
        return shares
