"""Going through the values of tensors a stretch at a time, to measure or to compare them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby
from operator import itemgetter
from typing import TypeAlias, TypeVar

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import MIB, ByteRange, prefetch
from hptio.runtime import _core
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array

#: Tensors with equally many elements, which are read side by side.
TensorGroup: TypeAlias = tuple[StoredTensor, ...]
_Stretch: TypeAlias = list[ByteRange[StoredTensor]]
R = TypeVar("R")

# Short enough for NumPy to stay in the cache.
_ARRAY_ELEMENTS = 1 << 15


def _stretches(groups: Collection[TensorGroup]) -> Iterator[_Stretch]:
    """Cut each group into stretches: the same elements of each tensor, in whole chunks."""
    for group in groups:
        widths = [tensor.dtype.storage.itemsize for tensor in group]
        length, step = group[0].nbytes // widths[0], MIB // min(widths)
        for first in range(0, length, step):
            count = min(step, length - first)
            yield [ByteRange(t, first * w, count * w) for t, w in zip(group, widths, strict=True)]


def scan_groups(
    measure: Callable[[TensorGroup, list[memoryview]], R],
    groups: Collection[TensorGroup],
    workers: Workers,
) -> Iterator[tuple[TensorGroup, Iterator[R]]]:
    """Call `measure` on each stretch of each group, and yield the results by group.

    They come in order. Threads share the work of even a single large tensor.
    """

    def work(stretch: _Stretch, scratch: Scratch) -> tuple[TensorGroup, R]:
        group = tuple(tensor for tensor, _, _ in stretch)
        result = measure(group, [t.view(start, size, scratch) for t, start, size in stretch])
        workers.advance(stretch[0].size)
        return group, result

    with closing(prefetch(each for stretch in _stretches(groups) for each in stretch)):
        for group, results in groupby(workers.stream(work, _stretches(groups)), itemgetter(0)):
            yield group, map(itemgetter(1), results)


def scan_all(
    measure: Callable[[TensorGroup, list[memoryview]], R],
    groups: Collection[TensorGroup],
    workers: Workers,
) -> dict[TensorGroup, list[R]]:
    """All results of `scan_groups`, in lists. That of a group of empty tensors is empty."""
    found = {group: list(results) for group, results in scan_groups(measure, groups, workers)}
    return {group: found.get(group, []) for group in groups}


def all_same_bits(
    pairs: Iterable[TensorGroup], threads: int | None = None, *, fetch_ahead: bool = True
) -> bool:
    """Whether the two tensors of each pair are equal in dtype, shape and bytes."""

    def is_same(stretch: _Stretch, scratch: Scratch) -> bool:
        return _core.same_bytes(*(t.view(start, size, scratch) for t, start, size in stretch))

    pairs = [(a, b) for a, b in pairs if a is not b]
    if any((a.dtype, a.shape) != (b.dtype, b.shape) for a, b in pairs):
        return False
    ranges = chain.from_iterable(_stretches(pairs)) if fetch_ahead else ()
    with closing(prefetch(ranges)), Workers(threads) as workers:
        return all(workers.stream(is_same, _stretches(pairs)))


def same_bits(first: StoredTensor, second: StoredTensor) -> bool:
    """Compare two tensors in the calling thread, reading only as far as the first difference."""
    return first is second or all_same_bits([(first, second)], 1, fetch_ahead=False)


def value_arrays(data: memoryview, dtype: DType) -> Iterator[Array]:
    """The values in some bytes, as short arrays. Floats that NumPy lacks become float32."""
    values = np.frombuffer(data, dtype.storage)
    if dtype.kind == "float" and dtype.storage.kind != "f":
        values = Tensor.frombuffer(data, dtype, values.shape).astype(DType.float32).numpy()
    for first in range(0, values.size, _ARRAY_ELEMENTS):
        yield values[first : first + _ARRAY_ELEMENTS]
