"""Compares tensors by samples of a few consecutive values, without reading the rest.

Samples only propose a prediction. Its errors are stored, so a bad one costs time and no more.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import TypeAlias

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import cast_function
from hptio.checkpoint.dependencies import BaseLink, ChangedBaseError
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.ranges import ByteRange, prefetch, view_ranges
from hptio.checkpoint.stored import SelectedTensor
from hptio.errors import CorruptError
from hptio.relatives.predictions import (
    CASTABLE,
    Leaf,
    Prediction,
    View,
    first_leaf,
    value_count,
    values_of,
)
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor import DType
from hptio.tensor.dtype import Array
from hptio.tensor.strided import bytes_of

SAMPLE_LENGTH = 256
#: A fine-tune's distance is about 0.01, that of 2-bit blocks 0.1, and an unrelated tensor's 2.
MAX_DISTANCE = 0.4
#: What reading a damaged tensor raises.
READ_ERRORS = CorruptError, ChangedBaseError
# Out of the 128 bits of a signature. Unrelated samples differ in 64, give or take 6.
_MAX_DIFFERENT_BITS = 32
_MAX_CANDIDATES, _WINDOW, _PAIRS_AT_ONCE = 8, 2048, 1 << 18
_SAMPLES_PER_BATCH = 32

#: Where a sample lies: a leaf or a view of one, and the index of the first value.
SamplePoint: TypeAlias = tuple[Prediction, int]
#: The same in a tensor.
_Request: TypeAlias = tuple[StoredTensor, int]


def can_sample(tensor: StoredTensor) -> bool:
    values = values_of(tensor)
    is_real = values.dtype.kind not in ("packed", "complex")
    return is_real and math.prod(values.shape) >= SAMPLE_LENGTH


def inner_starts(size: int) -> tuple[int, int]:
    """Two indices at which to sample `size` values. They seldom hit padding, or a head's start."""
    last = size - SAMPLE_LENGTH
    return last * 377 // 610, last * 144 // 610


def _cast(data: memoryview, source: DType, target: DType) -> Array:
    out = np.empty(len(data) // source.storage.itemsize, target.storage)
    cast_function(source, target)(bytes_of(out), [data], out.size)
    return out


def _byte_ranges(requests: Iterable[_Request]) -> Iterator[ByteRange[StoredTensor]]:
    for tensor, start in requests:
        width = tensor.dtype.bits // 8
        yield ByteRange(tensor, start * width, SAMPLE_LENGTH * width)


def _read(requests: Sequence[_Request], scratch: Scratch) -> Array:
    """Read each sample as a row of float32. NaN and infinities become 0."""
    rows_by_dtype: dict[DType, list[int]] = defaultdict(list)
    for row, (tensor, _) in enumerate(requests):
        rows_by_dtype[tensor.dtype].append(row)
    data = view_ranges(_byte_ranges(requests), scratch)
    samples = np.empty((len(requests), SAMPLE_LENGTH), np.float32)
    for dtype, rows in rows_by_dtype.items():
        joined = memoryview(b"".join([data[row] for row in rows]))
        if dtype is DType.float32:
            values = np.frombuffer(joined, np.float32)
        else:
            values = _cast(joined, dtype, DType.float32)
        samples[rows] = values.reshape(-1, SAMPLE_LENGTH)
    samples[~np.isfinite(samples)] = 0
    return samples


def _read_or_zeros(requests: Sequence[_Request], scratch: Scratch) -> Array:
    """`_read`, with zeros for a damaged sample. They match nothing, so its tensor is not used."""
    try:
        return _read(requests, scratch)
    except READ_ERRORS:
        if len(requests) == 1:
            return np.zeros((1, SAMPLE_LENGTH), np.float32)
        return np.concatenate([_read_or_zeros([each], scratch) for each in requests])


def read_samples(requests: Sequence[_Request], workers: Workers) -> Array:
    """A row of float32 values for each pair of a tensor and an index."""
    step = _SAMPLES_PER_BATCH
    if len(requests) <= step or all(type(tensor) is MemoryTensor for tensor, _ in requests):
        return _read_or_zeros(requests, Scratch())
    batches = [requests[first : first + step] for first in range(0, len(requests), step)]
    with closing(prefetch(_byte_ranges(requests))):
        return np.concatenate(list(workers.stream(_read_or_zeros, batches)))


def first_sample(tensor: StoredTensor) -> Array | None:
    """The first values of a tensor as float32, or None if it cannot be sampled."""
    stored = tensor.blocks or tensor
    return _read([(values_of(stored), 0)], Scratch())[0] if can_sample(stored) else None


def _signatures(samples: Array) -> tuple[Array, Array]:
    """The sorted signatures of the samples that are not constant, and those samples' row numbers.

    A signature has a bit for each pair of neighbours, which says whether the first is greater.
    That survives rounding, training and quantising.
    """
    signatures = np.packbits(samples[:, ::2] > samples[:, 1::2], axis=1).view(np.uint64)
    rows = np.flatnonzero(samples.min(axis=1) < samples.max(axis=1))
    rows = rows[np.argsort(signatures[rows, 0], kind="stable")]
    return signatures[rows], rows


def similar_rows(queries: Array, candidates: Array) -> Iterator[tuple[int, list[int]]]:
    """Yield a row number of `queries` with those of the `candidates` that resemble it, best first.

    No row is paired with itself. A query is compared only with a window of the sorted signatures,
    so the time stays linear.
    """
    ours, our_rows = _signatures(queries)
    theirs, their_rows = (ours, our_rows) if candidates is queries else _signatures(candidates)
    nearest = theirs[:, 0].searchsorted(ours[:, 0])
    step = _PAIRS_AT_ONCE // (len(theirs) + 1) + 1
    for first in range(0, len(ours), step):
        block, rows = ours[first : first + step], our_rows[first : first + step]
        window = slice(max(0, nearest[first] - _WINDOW), nearest[first + len(block) - 1] + _WINDOW)
        different_bits = np.bitwise_count(block[:, :1] ^ theirs[window, 0])
        different_bits += np.bitwise_count(block[:, 1:] ^ theirs[window, 1])
        is_close = different_bits <= _MAX_DIFFERENT_BITS
        if candidates is queries:
            is_close &= rows[:, None] != their_rows[window]
        for query in np.flatnonzero(is_close.any(axis=1)):
            close = their_rows[window][is_close[query]]
            order = np.lexsort((close, different_bits[query, is_close[query]]))
            yield int(rows[query]), close[order[:_MAX_CANDIDATES]].tolist()


def _as_tensor(node: Prediction) -> StoredTensor:
    if isinstance(node, View):
        return SelectedTensor(_as_tensor(node.of), node.selection)
    assert isinstance(node, Leaf)
    return values_of(node.tensor)


class Sampler:
    """Reads, caches and compares samples. A base keeps its own cache, for the next shard."""

    def __init__(self, bases: Sequence[BaseLink], workers: Workers) -> None:
        self.workers, self._bases = workers, bases
        self._own_cache: dict[SamplePoint, Array] = {}

    def _cache_for(self, point: SamplePoint) -> dict[SamplePoint, Array]:
        base = first_leaf(point[0]).base
        return self._own_cache if base is None else self._bases[base].samples

    def read(self, points: Sequence[SamplePoint]) -> Array:
        """A row of float32 values for each point."""
        with_caches = [(point, self._cache_for(point)) for point in points]
        if unread := {point: cache for point, cache in with_caches if point not in cache}:
            new = read_samples([(_as_tensor(node), start) for node, start in unread], self.workers)
            for (point, cache), row in zip(unread.items(), new, strict=True):
                cache[point] = row
        rows = [cache[point] for point, cache in with_caches]
        return np.array(rows, np.float32).reshape(-1, SAMPLE_LENGTH)

    def distance(self, target: SamplePoint, source: SamplePoint) -> float:
        """The squared error of the source, cast to the target's dtype, over the target's variance.

        It is 0 for equal samples.
        """
        actual, predicted = self.read([target, source])
        dtype = values_of(first_leaf(target[0]).tensor).dtype
        if dtype in CASTABLE and dtype is not DType.float32:
            rounded = _cast(bytes_of(predicted), DType.float32, dtype)
            predicted = _cast(bytes_of(rounded), dtype, DType.float32)
        actual = actual.astype(np.float64)
        error = float(np.square(actual - predicted).sum())
        if not error:
            return 0
        spread = float(np.square(actual - actual.mean()).sum())
        return error / spread if spread and math.isfinite(error) else math.inf

    def inner_distance(self, target: SamplePoint, source: Prediction) -> float:
        """The distance of all of `source` from the target's values that begin at that point.

        It is the worse of two inner samples, since tensors may start alike and differ in order.
        """
        (node, start), worst = target, 0.0
        for offset in inner_starts(value_count(source)):
            worst = max(worst, self.distance((node, start + offset), (source, offset)))
            if worst >= MAX_DISTANCE:
                break
        return worst
