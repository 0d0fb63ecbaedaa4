"""Finds the tensors of a file that another one in it predicts: copies, casts and averages."""

import math
from collections import defaultdict
from collections.abc import Mapping

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import MemoryTensor
from hptio.checkpoint.ranges import MIB
from hptio.relatives.predictions import DEEPEST_WITHIN, Leaf, Match, can_cast, values_of
from hptio.relatives.samples import Sampler, can_sample, inner_starts, look_alikes, samples
from hptio.runtime.workers import Workers
from hptio.storage.prefetch import OPEN_SOURCES
from hptio.tensor import DType
from hptio.tensor.dtype import Shape

# A smaller tensor is not worth its entry.
_LEAST_BYTES = 4096
# A sample costs about as much as saving 4 KiB.
_BYTES_FOR_A_SAMPLE, _FREE_SAMPLES = 256 << 10, 1
# A delta is slower to save and to load, and from here on it saves less than a tenth.
_CLOSE = 0.02


def _is_cheap_to_sample(tensor: StoredTensor) -> bool:
    """Not if a sample would take a request, a pass over a transpose, or a stream's start."""
    if type(tensor) is MemoryTensor:
        return True
    stored = tensor.underlying
    is_stream = isinstance(stored, StoredTensor) and stored.meta.algo != "none"
    is_remote = OPEN_SOURCES and any(True for _ in tensor.extents(0, tensor.nbytes))
    return tensor.granule <= 4 * MIB and not is_remote and (stored.has_chunks or not is_stream)


def _probes(alike: list[StoredTensor]) -> list[StoredTensor]:
    """As many as their size pays for. A copy of the weights starts the second of a few parts."""
    count = _FREE_SAMPLES + len(alike) * alike[0].nbytes // (4 * _BYTES_FOR_A_SAMPLE)
    if 4 * count >= len(alike):
        return alike
    starts = 0, *(len(alike) // parts for parts in (4, 3, 2))
    return list(dict.fromkeys(each for start in starts for each in alike[start : start + count]))


def _pairs(tensors: list[StoredTensor], workers: Workers) -> dict[StoredTensor, list[StoredTensor]]:
    """For each tensor, those that look like it."""
    if len(tensors := list(filter(_is_cheap_to_sample, tensors))) < 2:
        return {}
    values = map(values_of, tensors)
    rows = samples([(each, inner_starts(math.prod(each.shape))[0]) for each in values], workers)
    return {tensors[n]: [tensors[m] for m in found] for n, found in look_alikes(rows, rows)}


def matches_within(
    numbers: Mapping[StoredTensor, int], workers: Workers
) -> dict[StoredTensor, Match]:
    """The narrower of two relatives is predicted from the wider, or else from the earlier."""
    kinds: dict[tuple[Shape, DType], list[StoredTensor]] = defaultdict(list)
    for tensor in numbers:
        if tensor.nbytes >= _LEAST_BYTES:
            kinds[(tensor.expanded or tensor).shape, tensor.dtype].append(tensor)
    sizes: dict[int, list[list[StoredTensor]]] = defaultdict(list)
    for (shape, _), alike in kinds.items():
        if can_sample(alike[0]):
            sizes[math.prod(shape)].append(alike)
    groups = [each for same in sizes.values() if len(same) + len(same[0]) > 2 for each in same]
    probes = [tensor for alike in groups for tensor in _probes(alike)]
    if not (pairs := _pairs(probes, workers)):
        return {}
    if len(probes) < sum(map(len, groups)):
        pairs = _pairs([tensor for alike in groups for tensor in alike], workers)

    def rank(tensor: StoredTensor) -> tuple[int, int]:
        return -tensor.nbytes, numbers[tensor]

    sampler, depths, found = Sampler((), workers), dict[StoredTensor, int](), {}
    for tensor in sorted(pairs, key=rank):
        target, matches = Leaf(None, numbers[tensor], tensor), []
        for other in sorted(pairs[tensor], key=rank):
            is_earlier = rank(other) < rank(tensor) and depths.get(other, 0) < DEEPEST_WITHIN
            if is_earlier and _is_copy_or_cast(other, tensor):
                source = Leaf(None, numbers[other], other)
                matches.append((sampler.distance_inside((target, 0), source), source))
        if matches and (best := min(matches, key=lambda each: each[0]))[0] < _CLOSE:
            found[tensor], depths[tensor] = Match(*best), depths.get(best[1].tensor, 0) + 1
    return found


def _is_copy_or_cast(source: StoredTensor, target: StoredTensor) -> bool:
    pair = source, target
    sizes = {(math.prod(each.shape), math.prod(values_of(each).shape)) for each in pair}
    return len(sizes) == 1 and can_cast(source.dtype, target.dtype)
