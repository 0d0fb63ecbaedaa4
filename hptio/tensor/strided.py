"""Strided NumPy arrays: basic indexing, and copies between layouts and byte orders."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

from hptio.runtime import _core
from hptio.runtime.lazy import np
from hptio.tensor.dtype import Array, Shape


def basic_index(index: Any) -> tuple[Any, ...]:
    """The index as a tuple of integers, slices, `...` and `None`."""
    return tuple(map(_basic_item, index if isinstance(index, tuple) else (index,)))


def _basic_item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, bool | np.bool_) or np.ndim(item) > 0 or not hasattr(item, "__index__"):
        raise IndexError(
            f"expected integers, slices, ... or None, found {type(item).__name__}; "
            "read the tensor first for other kinds of index"
        )
    return operator.index(item)


def with_ellipsis(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """The index with a `...`, under which NumPy gives an array and never a scalar."""
    return items if ... in items else (*items, ...)


def indexed_shape(shape: Shape, items: tuple[Any, ...]) -> Shape:
    """The shape that a basic index gives. A bad index raises as in NumPy."""
    # A broadcast array takes no memory.
    result: Shape = np.broadcast_to(np.empty((), bool), shape)[with_ellipsis(items)].shape
    return result


def broadcasts(shape: Shape, into: Shape) -> bool:
    """Whether `shape` can be broadcast to the shape `into`."""
    return len(shape) <= len(into) and all(
        length in (1, other) for length, other in zip(shape[::-1], into[::-1], strict=False)
    )


def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`, but aligned, and on huge pages when it is large."""
    block: Any = _core.allocate([math.prod(shape) * dtype.itemsize])[0]
    return np.ndarray(shape, dtype, block)


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.data.cast("B") if array.size else memoryview(bytearray())


def copy_into(target: Array, source: Array) -> None:
    """Copy between arrays of one shape and type, whatever their strides and byte orders."""
    swap = target.dtype.isnative != source.dtype.isnative
    if swap and source.dtype.kind == "c":
        _core.copy(target.real, source.real, swap)
        _core.copy(target.imag, source.imag, swap)
    else:
        _core.copy(target, source, swap)


def contiguous_copy(array: Array) -> Array:
    """A copy in C order and native byte order."""
    result = empty(array.shape, array.dtype.newbyteorder("="))
    copy_into(result, array)
    return result


def swap_words(target: memoryview, source: memoryview, word: int) -> None:
    """Copy bytes, reversing each group of `word` of them."""
    _core.copy(np.frombuffer(target, f"u{word}"), np.frombuffer(source, f"u{word}"), True)


def boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """Cover elements `start` to `stop`, counted in C order, with a few rectangular slices."""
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


def _match_parts(array: Array, start: int, buffer: memoryview) -> Iterator[tuple[Array, Array]]:
    """Pair rectangular parts of the array, from element `start` on, with the buffer's."""
    flat = np.frombuffer(buffer, array.dtype.newbyteorder("="))
    for box in boxes(array.shape, start, start + flat.size):
        part = array[box] if box else array
        yield part, flat[: part.size].reshape(part.shape)
        flat = flat[part.size :]


def gather(array: Array, start: int, out: memoryview) -> None:
    """Fill `out` with the elements from number `start` on, in C order and native byte order."""
    for part, flat_part in _match_parts(array, start, out):
        copy_into(flat_part, part)


def scatter(array: Array, start: int, buffer: memoryview) -> None:
    """The inverse of `gather`: store the buffer's elements from number `start` on."""
    for part, flat_part in _match_parts(array, start, buffer):
        copy_into(part, flat_part)
