"""Finds the tensors of a file that equal an earlier one in it."""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Mapping

from hptio import _core
from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import MIB
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.source import Source

# A smaller tensor is not worth its entry.
_LEAST_BYTES = 4096
_SAMPLE_BYTES, _MOST_CANDIDATES = 1024, 8


def _fingerprint(source: Source, offset: int, size: int) -> Hashable:
    """None for what looks constant, which takes no room anyway."""
    starts = (offset + (size - _SAMPLE_BYTES) * half // 16 * 8 for half in range(3))
    sample = b"".join(source.read(start, _SAMPLE_BYTES) for start in starts)
    return None if sample[8:] == sample[:-8] else (size, zlib.crc32(sample))


def _are_equal(source: Source, first: int, second: int, size: int, workers: Workers) -> bool:
    differences: list[int] = []

    def compare(start: int, scratch: Scratch) -> None:
        count = min(MIB, size - start)
        if not differences and not _core.same_bytes(
            source.view(first + start, count, scratch), source.view(second + start, count, scratch)
        ):
            differences.append(start)

    workers.run(compare, range(0, size, MIB))
    return not differences


def equal_tensors(
    source: Source, regions: Mapping[int, StoredTensor], workers: Workers
) -> dict[StoredTensor, int]:
    """For each tensor that repeats an earlier one, the offset of that. `regions` go by offset."""
    shares: dict[StoredTensor, int] = {}
    earlier: dict[Hashable, list[int]] = defaultdict(list)
    for offset, tensor in regions.items():
        if tensor.nbytes >= _LEAST_BYTES and (key := _fingerprint(source, offset, tensor.nbytes)):
            for other in earlier[key][-_MOST_CANDIDATES:]:
                if _are_equal(source, offset, other, tensor.nbytes, workers):
                    shares[tensor] = other
                    break
            else:
                earlier[key].append(offset)
    return shares
