"""Copies between layouts and byte orders, in the core."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from hptio.runtime import _core
from hptio.runtime.lazy import np
from hptio.tensor.dtype import Array, Shape


def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`, but aligned, and on huge pages when it is large."""
    block: Any = _core.allocate([math.prod(shape) * dtype.itemsize])[0]
    return np.ndarray(shape, dtype, block)


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.data.cast("B") if array.size else memoryview(bytearray())


def copy_into(target: Array, source: Array) -> None:
    swap = target.dtype.isnative != source.dtype.isnative
    if swap and source.dtype.kind == "c":
        _core.copy(target.real, source.real, swap)
        _core.copy(target.imag, source.imag, swap)
    else:
        _core.copy(target, source, swap)


def packed_copy(array: Array) -> Array:
    """A copy in C order and native byte order."""
    result = empty(array.shape, array.dtype.newbyteorder("="))
    copy_into(result, array)
    return result


def swap_words(target: memoryview, source: memoryview, word: int) -> None:
    _core.copy(np.frombuffer(target, f"u{word}"), np.frombuffer(source, f"u{word}"), True)


def boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """The few rectangular selections that make up elements `start` to `stop`, in C order."""
    if start == stop:
        return
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        whole_rows = 0 if inside else (stop - start) // row
        if whole_rows:
            yield (slice(index, index + whole_rows),)
            start += whole_rows * row
        else:
            end = min(row, inside + stop - start)
            for box in boxes(shape[1:], inside, end):
                yield slice(index, index + 1), *box
            start += end - inside


def _paired(array: Array, start: int, run: memoryview) -> Iterator[tuple[Array, Array]]:
    """Parts of the array from element `start` on, each with its place in a flat, native run."""
    flat = np.frombuffer(run, array.dtype.newbyteorder("="))
    for box in boxes(array.shape, start, start + flat.size):
        part = array[box] if box else array
        yield part, flat[: part.size].reshape(part.shape)
        flat = flat[part.size :]


def gather(array: Array, start: int, out: memoryview) -> None:
    for part, place in _paired(array, start, out):
        copy_into(place, part)


def scatter(array: Array, start: int, run: memoryview) -> None:
    for part, place in _paired(array, start, run):
        copy_into(part, place)
