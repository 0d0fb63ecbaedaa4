"""A few consecutive values stand for a tensor, in the search for those that are like it.

Samples only propose a prediction. What it misses is stored, so a bad one costs time and no more.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import TypeAlias

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import cast_routine
from hptio.checkpoint.derived import MemoryTensor, SelectedTensor
from hptio.checkpoint.lineage import BaseLink, ChangedBaseError
from hptio.checkpoint.ranges import ByteRange, prefetch, views
from hptio.errors import CorruptError
from hptio.relatives.predictions import (
    CASTABLE,
    Leaf,
    Prediction,
    View,
    leaves_of,
    value_count,
    values_of,
)
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor import DType
from hptio.tensor.dtype import Array
from hptio.tensor.strided import bytes_of

LENGTH = 256
#: The distance of a fine-tune is about a hundredth, of 2-bit blocks a tenth, and of a stranger 2.
NEAR = 0.4
# Of the 128 bits of a signature. Strangers differ in 64, give or take 6.
_MOST_FLIPS = 32
_MOST_CANDIDATES, _WINDOW, _PAIRS_AT_ONCE = 8, 2048, 1 << 18
_BATCH = 32
UNREADABLE = CorruptError, ChangedBaseError

#: A leaf or a view of one, and the number of a sample's first value in it.
Spot: TypeAlias = tuple[Prediction, int]


def can_sample(tensor: StoredTensor) -> bool:
    values = values_of(tensor)
    return values.dtype.kind not in ("packed", "complex") and math.prod(values.shape) >= LENGTH


def inner_starts(size: int) -> tuple[int, int]:
    """Two places to sample a run at. They are seldom padding, or the first row of a head."""
    return (size - LENGTH) * 377 // 610, (size - LENGTH) * 144 // 610


def _cast(data: memoryview, source: DType, target: DType) -> Array:
    out = np.empty(len(data) // source.storage.itemsize, target.storage)
    cast_routine(source, target)(bytes_of(out), [data], out.size)
    return out


def _read(batch: Sequence[tuple[StoredTensor, int]], scratch: Scratch) -> Array:
    """A row of float32 for each tensor and start. What is not finite counts as 0."""
    rows: dict[DType, list[int]] = defaultdict(list)
    for number, (tensor, _) in enumerate(batch):
        rows[tensor.dtype].append(number)
    data, found = views(_ranges(batch), scratch), np.empty((len(batch), LENGTH), np.float32)
    for dtype, numbers in rows.items():
        joined = memoryview(b"".join([data[number] for number in numbers]))
        is_wanted = dtype is DType.float32
        values = (
            np.frombuffer(joined, np.float32) if is_wanted else _cast(joined, dtype, DType.float32)
        )
        found[numbers] = values.reshape(-1, LENGTH)
    found[~np.isfinite(found)] = 0
    return found


def _read_sound(batch: Sequence[tuple[StoredTensor, int]], scratch: Scratch) -> Array:
    """A damaged sample is zeros, which match nothing. If its tensor is needed, that will show."""
    try:
        return _read(batch, scratch)
    except UNREADABLE:
        if len(batch) == 1:
            return np.zeros((1, LENGTH), np.float32)
        return np.concatenate([_read_sound([each], scratch) for each in batch])


def _ranges(batch: Iterable[tuple[StoredTensor, int]]) -> Iterator[ByteRange[StoredTensor]]:
    for tensor, start in batch:
        item = tensor.dtype.bits // 8
        yield ByteRange(tensor, start * item, LENGTH * item)


def samples(wanted: Sequence[tuple[StoredTensor, int]], workers: Workers) -> Array:
    """The values from each start on, as rows of float32."""
    if len(wanted) <= _BATCH or all(type(tensor) is MemoryTensor for tensor, _ in wanted):
        return _read_sound(wanted, Scratch())
    batches = [wanted[at : at + _BATCH] for at in range(0, len(wanted), _BATCH)]
    with closing(prefetch(_ranges(wanted))):
        return np.concatenate(list(workers.stream(_read_sound, batches)))


def sample(tensor: StoredTensor, start: int = 0) -> Array | None:
    """`LENGTH` values of a tensor as float32, if it has so many."""
    if not can_sample(stored := tensor.blocks or tensor):
        return None
    row: Array = _read([(values_of(stored), start)], Scratch())[0]
    return row


def _lazy(node: Prediction) -> StoredTensor:
    if isinstance(node, View):
        return SelectedTensor(_lazy(node.of), node.selection)
    assert isinstance(node, Leaf)
    return values_of(node.tensor)


def distance(target: Array, source: Array, dtype: DType) -> float:
    """The squared error of predicting `target` from `source` in its dtype, over its variance."""
    if dtype in CASTABLE and dtype is not DType.float32:
        narrow = _cast(bytes_of(source), DType.float32, dtype)
        source = _cast(bytes_of(narrow), dtype, DType.float32)
    values = target.astype(np.float64)
    if not (error := float(np.square(values - source).sum())):
        return 0
    spread = float(np.square(values - values.mean()).sum())
    return error / spread if spread and math.isfinite(error) else math.inf


def _signatures(rows: Array) -> tuple[Array, Array]:
    """For each row that is not constant, which of each two neighbours is the greater.

    That survives rounding, training and quantising. Returns those rows' numbers too.
    """
    words = np.packbits(rows[:, ::2] > rows[:, 1::2], axis=1).view(np.uint64)
    numbers = np.flatnonzero(rows.min(axis=1) < rows.max(axis=1))
    numbers = numbers[np.argsort(words[numbers, 0], kind="stable")]
    return words[numbers], numbers


def look_alikes(queries: Array, anchors: Array) -> Iterator[tuple[int, list[int]]]:
    """The rows of `anchors` that each query may be near to. No row is paired with itself.

    Among many, a query meets only those whose signatures begin like its own, so time stays linear.
    """
    ours, our_rows = _signatures(queries)
    theirs, their_rows = (ours, our_rows) if anchors is queries else _signatures(anchors)
    places, step = theirs[:, 0].searchsorted(ours[:, 0]), _PAIRS_AT_ONCE // (len(theirs) + 1) + 1
    for first in range(0, len(ours), step):
        block, rows = ours[first : first + step], our_rows[first : first + step]
        window = slice(max(0, places[first] - _WINDOW), places[first + len(block) - 1] + _WINDOW)
        flips = np.bitwise_count(block[:, :1] ^ theirs[window, 0])
        flips += np.bitwise_count(block[:, 1:] ^ theirs[window, 1])
        is_close = flips <= _MOST_FLIPS
        if anchors is queries:
            is_close &= rows[:, None] != their_rows[window]
        for number in np.flatnonzero(is_close.any(axis=1)):
            found, counts = their_rows[window][is_close[number]], flips[number, is_close[number]]
            best = found[np.lexsort((found, counts))[:_MOST_CANDIDATES]]
            yield int(rows[number]), best.tolist()


class Sampler:
    """Reads each sample once. Those of a base stay with it, for the next shard."""

    def __init__(self, bases: Sequence[BaseLink], workers: Workers) -> None:
        self.workers, self._bases = workers, bases
        self._own: dict[Spot, Array] = {}

    def _store_of(self, spot: Spot) -> dict[Spot, Array]:
        base = next(leaves_of(spot[0])).base
        return self._own if base is None else self._bases[base].samples

    def rows(self, spots: Sequence[Spot]) -> Array:
        stores = [self._store_of(spot) for spot in spots]
        new = {spot: store for spot, store in zip(spots, stores, strict=True) if spot not in store}
        if new:
            found = samples([(_lazy(node), start) for node, start in new], self.workers)
            for (spot, store), row in zip(new.items(), found, strict=True):
                store[spot] = row
        rows = [store[spot] for spot, store in zip(spots, stores, strict=True)]
        return np.array(rows, np.float32).reshape(-1, LENGTH)

    def distance(self, target: Spot, source: Spot) -> float:
        ours, theirs = self.rows([target, source])
        return distance(ours, theirs, values_of(next(leaves_of(target[0])).tensor).dtype)

    def distance_inside(self, target: Spot, source: Prediction) -> float:
        """How far all of `source` is from the run of the target that starts there.

        Two tensors may start alike and go on in different orders, so this looks at two places.
        """
        (node, start), worst = target, 0.0
        for at in inner_starts(value_count(source)):
            worst = max(worst, self.distance((node, start + at), (source, at)))
            if worst >= NEAR:
                break
        return worst
