"""Finds the tensors that another in the same file predicts: copies, casts and moving averages."""

import math
from collections import defaultdict
from collections.abc import Mapping

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.ranges import MIB
from hptio.relatives.predictions import (
    MAX_SAME_FILE_DEPTH,
    Leaf,
    ScoredPrediction,
    can_cast,
    values_of,
)
from hptio.relatives.samples import Sampler, can_sample, inner_starts, read_samples, similar_rows
from hptio.runtime.workers import Workers
from hptio.storage.prefetch import OPEN_SOURCES
from hptio.tensor import DType
from hptio.tensor.dtype import Shape

# A smaller tensor saves less than its prediction takes in the index.
_MIN_BYTES = 4096
# A sample costs about as much time as saving 4 KiB, so the first pass takes few.
_BYTES_PER_SAMPLE = 256 << 10
# A delta is slower to save and to load, and beyond this distance it saves less than a tenth.
_MAX_USEFUL_DISTANCE = 0.02


def _is_cheap_to_sample(tensor: StoredTensor) -> bool:
    """False if a sample would need a request, a pass over a transpose, or decoding a stream."""
    if type(tensor) is MemoryTensor:
        return True
    stored = tensor.underlying
    is_stream = isinstance(stored, StoredTensor) and stored.meta.algo != "none"
    is_remote = OPEN_SOURCES and any(True for _ in tensor.extents(0, tensor.nbytes))
    return tensor.granule <= 4 * MIB and not is_remote and (stored.has_chunks or not is_stream)


def _groups(tensors: Mapping[StoredTensor, int]) -> list[list[StoredTensor]]:
    """The tensors by shape and dtype, without those that are alone in their number of values."""
    by_type: dict[tuple[Shape, DType], list[StoredTensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.nbytes >= _MIN_BYTES:
            by_type[(tensor.expanded or tensor).shape, tensor.dtype].append(tensor)
    by_size: dict[int, list[list[StoredTensor]]] = defaultdict(list)
    for (shape, _), group in by_type.items():
        if can_sample(group[0]):
            by_size[math.prod(shape)].append(group)
    return [group for same in by_size.values() if sum(map(len, same)) > 1 for group in same]


def _probes(group: list[StoredTensor]) -> list[StoredTensor]:
    """The tensors of a group that the first pass samples.

    A checkpoint is two to four parts, such as the weights, their average and an optimizer's
    moments. So a copy of the first tensors lies a half, a third or a quarter of the way in.
    """
    count = 1 + len(group) * group[0].nbytes // (4 * _BYTES_PER_SAMPLE)
    if 4 * count >= len(group):
        return group
    starts = 0, len(group) // 4, len(group) // 3, len(group) // 2
    return list(dict.fromkeys(each for start in starts for each in group[start : start + count]))


def _similar(
    tensors: list[StoredTensor], workers: Workers
) -> dict[StoredTensor, list[StoredTensor]]:
    """For each tensor, the others whose samples resemble its own."""
    tensors = list(filter(_is_cheap_to_sample, tensors))
    if len(tensors) < 2:
        return {}
    requests = [(each, inner_starts(math.prod(each.shape))[0]) for each in map(values_of, tensors)]
    rows = read_samples(requests, workers)
    return {tensors[n]: [tensors[m] for m in others] for n, others in similar_rows(rows, rows)}


def _could_be_cast_of(source: StoredTensor, target: StoredTensor) -> bool:
    sizes = {(math.prod(each.shape), math.prod(values_of(each).shape)) for each in (source, target)}
    return len(sizes) == 1 and can_cast(source.dtype, target.dtype)


def find_near_duplicates(
    numbers: Mapping[StoredTensor, int], workers: Workers
) -> dict[StoredTensor, ScoredPrediction]:
    """Predict tensors from others of the same file. `numbers` has each one's number there.

    Of two near duplicates, the one with the wider dtype is the source, or else the earlier one.
    """
    groups = _groups(numbers)
    probes = [tensor for group in groups for tensor in _probes(group)]
    similar = _similar(probes, workers)
    if similar and len(probes) < sum(map(len, groups)):
        similar = _similar([tensor for group in groups for tensor in group], workers)

    def rank(tensor: StoredTensor) -> tuple[int, int]:
        return -tensor.nbytes, numbers[tensor]

    sampler = Sampler((), workers)
    found: dict[StoredTensor, ScoredPrediction] = {}
    depths: dict[StoredTensor, int] = defaultdict(int)
    for tensor in sorted(similar, key=rank):
        target, best = Leaf(None, numbers[tensor], tensor), _MAX_USEFUL_DISTANCE
        for other in sorted(similar[tensor], key=rank):
            may_be_source = rank(other) < rank(tensor) and depths[other] < MAX_SAME_FILE_DEPTH
            if may_be_source and _could_be_cast_of(other, tensor):
                source = Leaf(None, numbers[other], other)
                if (distance := sampler.inner_distance((target, 0), source)) < best:
                    best, depths[tensor] = distance, depths[other] + 1
                    found[tensor] = ScoredPrediction(distance, source)
    return found
