"""Tensors that are sliced, permuted, reshaped or joined from others as they are read.

A read is traced back through every view and join, to strided copies out of the stored tensors. So
no tensor in between is ever made, and a slice reads only what it needs.
"""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.ranges import MIB, ByteRange, prefetch
from hptio.checkpoint.selection import Selection, Window, windows
from hptio.formats.common.strided import BAND_BYTES, TransposeCache, TransposedTensor
from hptio.formats.common.strided_copy import StridedCopy, split_at_rows
from hptio.runtime.memory import Scratch, allocate
from hptio.runtime.workers import Workers
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import Extent
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import bytes_of, copy_into, empty

#: The largest block that is cached for small reads, and the room for all of them.
BLOCK_BYTES = 32 * MIB
_ROOM_BYTES = 3 * BLOCK_BYTES

# A stored tensor, and a copy out of it.
_SourceCopy: TypeAlias = tuple[StoredTensor, StridedCopy]
_Fill: TypeAlias = Callable[[memoryview], object]


class _CachedRange:
    """A cached range of a tensor, and how many of its bytes have not been used yet."""

    def __init__(self, size: int) -> None:
        self.size = self.unused = size
        self.lock = threading.Lock()
        self.data: memoryview | None = None


class RangeCache:
    """Keeps ranges that several reads need, from the first read until all their bytes are used."""

    def __init__(self) -> None:
        self.bands = TransposeCache()
        self._lock = threading.Lock()
        self._blocks: dict[ByteRange[Any], _CachedRange] = {}

    def take(self, key: ByteRange[Any], used: int, fill: _Fill) -> memoryview:
        """Give a range's bytes, and count `used` of them as used. `fill` reads them if need be."""
        with self._lock:
            block = self._blocks.pop(key, None) or _CachedRange(key.size)
            block.unused -= used
            if block.unused > 0:
                room = max(_ROOM_BYTES - key.size, key.size if key.size > BLOCK_BYTES else 0)
                while sum([each.size for each in self._blocks.values()]) > room:
                    del self._blocks[next(iter(self._blocks))]
                self._blocks[key] = block
        with block.lock:
            if block.data is None:
                (data,) = allocate([key.size])
                fill(data)
                block.data = data
            return block.data

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()


class ChunkCachingTensor(StoredTensor):
    """Wraps a tensor so that each chunk is decoded once, wherever the reads begin and end."""

    def __init__(self, tensor: StoredTensor, cache: RangeCache) -> None:
        self._tensor, self._cache, self.inputs = tensor, cache, (tensor,)
        self.dtype, self.shape, self.nbytes = tensor.dtype, tensor.shape, tensor.nbytes
        self.framework = tensor.framework

    @property
    def granule(self) -> int:
        return self._tensor.granule

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        return self._tensor.plan(start, out, fetch)

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        tensor, step = self._tensor, self._tensor.granule
        while out:
            skip, end = start % step, start + len(out)
            size = 0 if skip else len(out) - (end % step if end < tensor.nbytes else 0)
            if size:
                tensor.read_into(start, out[:size], scratch)
            else:
                chunk = ByteRange(tensor, start - skip, min(step, tensor.nbytes - start + skip))
                size = min(len(out), chunk.size - skip)
                fill = partial(tensor.read_into, chunk.start, scratch=scratch)
                out[:size] = self._cache.take(chunk, size, fill)[skip : skip + size]
            start, out = start + size, out[size:]


class RearrangedTensor(StoredTensor):
    """A tensor whose elements all lie in others. A subclass says where, by `trace`."""

    def __init__(self, like: StoredTensor, shape: Shape, cache: RangeCache) -> None:
        self.dtype, self.shape, self.framework = like.dtype, shape, like.framework
        self.nbytes, self.cache = self.dtype.nbytes(shape), cache
        self._item, self._size = self.dtype.storage.itemsize, math.prod(shape)

    def trace(self, copy: StridedCopy, in_bands: bool) -> Iterator[_SourceCopy]:
        """Trace a copy out of this tensor back to copies out of stored tensors.

        `in_bands` says that it is one of many small reads, which a transposed view serves from
        bands.
        """
        raise NotImplementedError

    @cached_property
    def _whole(self) -> list[_SourceCopy]:
        """The copies that make up the whole tensor."""
        return list(self.trace(StridedCopy.run(0, self._size), False)) if self.nbytes else []

    @cached_property
    def _blocks(self) -> dict[StoredTensor, tuple[int, int]]:
        """The start and the size of the blocks of each tensor that is read out of order."""
        blocks = {}
        for tensor, copy in self._whole:
            if isinstance(tensor, MemoryTensor):
                continue
            if copy.span > copy.size or tensor in blocks:
                # What lies between belongs to other parts of a fused tensor.
                blocks[tensor] = 0, math.prod(tensor.shape)
            elif (size := copy.first_block().size) > 1:
                blocks[tensor] = copy.offset, size
        return blocks

    @cached_property
    def granule(self) -> int:
        """The size of the blocks that are reordered, if they are large, or else the sources'."""
        copies = [copy for _, copy in self._whole]
        sizes = [each.size if each.span > each.size else each.first_block().size for each in copies]
        size = max(sizes, default=1)
        if size * self._item <= MIB:
            return max([tensor.granule for tensor, _ in self._whole], default=MIB)
        is_tiled = all(copy.at % size == 0 and copy.writes_run for copy in copies)
        return size * self._item if is_tiled else self.nbytes

    def _copies(self, start: int, size: int) -> Iterable[_SourceCopy]:
        """Give the copies that make up a range of bytes."""
        if size in (0, self.nbytes):
            return self._whole if size else ()
        run = StridedCopy.run(start // self._item, size // self._item)
        return self.trace(run, size < self.granule)

    def _block_for(self, tensor: StoredTensor, copy: StridedCopy) -> ByteRange[StoredTensor] | None:
        """Give the range to cache, if this copy uses only a part of what it has to read."""
        origin, size = self._blocks.get(tensor, (0, 1))
        first = copy.offset - (copy.offset - origin) % size
        is_part = copy.size < size and copy.offset + copy.span <= first + size
        # A caller who takes all of a large part at once has the memory for a few more.
        is_affordable = size * self._item <= BLOCK_BYTES or size <= 8 * copy.size == 8 * self._size
        if is_part and is_affordable:
            return ByteRange(tensor, first * self._item, size * self._item)
        return None

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        array, item = np.frombuffer(out, self.dtype.storage), self._item
        for tensor, copy in self._copies(start, len(out)):
            source = ChunkCachingTensor(tensor, self.cache) if tensor.has_chunks else tensor
            if block := self._block_for(tensor, copy):
                fill = partial(source.read_into, block.start, scratch=scratch)
                data = self.cache.take(block, copy.size * item, fill)
                _, shape, strides = copy.source
                skip, steps = copy.offset * item - block.start, [each * item for each in strides]
                copy_into(copy.target(array), np.ndarray(shape, array.dtype, data, skip, steps))
            elif copy.is_run:
                source.read_into(copy.offset * item, bytes_of(copy.target(array)), scratch)
            else:
                for window in windows(tensor, copy.source, copy.target(array)):
                    window.read(source, scratch)

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        item = self._item
        return all(copy.is_run for _, copy in self._whole) and all(
            tensor.plan(copy.offset * item, out[copy.at * item :][: copy.size * item], fetch)
            for tensor, copy in self._copies(start, len(out))
        )

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        for tensor, copy in self._copies(start, size):
            if block := self._block_for(tensor, copy):
                # A block is read once, so it counts for the copy that begins it.
                if block.start == copy.offset * self._item:
                    yield from tensor.extents(block.start, block.size)
            elif copy.span == copy.size:
                yield from tensor.extents(copy.offset * self._item, copy.size * self._item)

    def reads(self, selection: Selection, out: Array) -> Iterator[tuple[StoredTensor, Window]]:
        """Yield the reads that fill a contiguous array with a selection, without the cache."""
        if not out.size:
            return
        for tensor, copy in self.trace(StridedCopy.of_selection(selection), False):
            for window in windows(tensor, copy.source, copy.target(out)):
                yield tensor, window

    def select(self, index: Any) -> Tensor:
        selection = Selection.everything(self.shape).select(index)
        out = empty(selection.shape, self.dtype.storage)
        reads = list(self.reads(selection, out))
        ranges = (ByteRange(tensor, *window.covered()) for tensor, window in reads)
        with closing(prefetch(ranges)), Workers() as workers:
            workers.run(lambda read, scratch: read[1].read(read[0], scratch), reads)
        return Tensor.from_storage(out, self.dtype)


def _trace(tensor: StoredTensor, copy: StridedCopy, in_bands: bool) -> Iterable[_SourceCopy]:
    if isinstance(tensor, RearrangedTensor):
        return tensor.trace(copy, in_bands)
    return [(tensor, copy)]


class ViewTensor(RearrangedTensor):
    """A selection of another tensor, in any shape that has as many elements."""

    def __init__(
        self, base: StoredTensor, layout: Selection, shape: Shape, cache: RangeCache
    ) -> None:
        super().__init__(base, shape, cache)
        self._base, self._layout = base, layout
        #: The length and the stride of each axis, with neighbours joined where they can be.
        self._axes: list[tuple[int, int]] = []
        for length, stride in zip(layout.shape, layout.strides, strict=True):
            if self._axes and self._axes[-1][1] == length * stride:
                self._axes[-1] = self._axes[-1][0] * length, stride
            elif length != 1:
                self._axes.append((length, stride))

    @cached_property
    def _bands(self) -> TransposedTensor | None:
        """A banded view, if each small read would take a pass over more than the cache holds."""
        base, layout = self._base, self._layout
        block = StridedCopy.of_selection(layout).first_block().span * self._item
        inner = base._blocks if isinstance(base, RearrangedTensor) else {}
        reach = max([block, *(size * self._item for _, size in inner.values())])
        if block <= MIB or reach <= BLOCK_BYTES or min(layout.strides) < 0:
            return None
        # Through a view, so that no chunk is decoded twice.
        whole = ViewTensor(base, Selection.everything(base.shape), base.shape, self.cache)
        return TransposedTensor(whole, layout, self.cache.bands, int(self.nbytes <= BAND_BYTES))

    def _position(self, number: int) -> int:
        """Give the distance of this tensor's element `number` from its first, within the base."""
        position = 0
        for length, stride in reversed(self._axes):
            number, index = divmod(number, length)
            position += index * stride
        return position

    def trace(self, copy: StridedCopy, in_bands: bool) -> Iterator[_SourceCopy]:
        if in_bands and self._bands is not None:
            yield self._bands, copy
            return
        for part in split_at_rows(copy, tuple(length for length, _ in self._axes)):
            in_base = part.through(self._layout.offset, self._position)
            yield from _trace(self._base, in_base, in_bands)


class ConcatTensor(RearrangedTensor):
    """Tensors side by side along an axis. For a stack, `shape` has a new first axis."""

    def __init__(
        self, parts: Sequence[StoredTensor], axis: int, shape: Shape, cache: RangeCache
    ) -> None:
        super().__init__(parts[0], shape, cache)
        self._parts = parts
        self._edges = [0, *accumulate(math.prod(part.shape[axis:]) for part in parts)]

    def trace(self, copy: StridedCopy, in_bands: bool) -> Iterator[_SourceCopy]:
        edges, row = self._edges, self._edges[-1]
        waiting = list(split_at_rows(copy, (self._size // row, row)))[::-1]
        while waiting:
            copy = waiting.pop()
            number = bisect_right(edges, copy.offset % row) - 1
            start, end = edges[number : number + 2]
            if copy.last_column(row) >= end:
                waiting += reversed(copy.split(row, end))
            else:
                inner = copy.through(-start, partial(_in_narrower_rows, row, end - start))
                yield from _trace(self._parts[number], inner, in_bands)


def _in_narrower_rows(row: int, width: int, number: int) -> int:
    """Renumber an element in rows of length `row` for rows of length `width`."""
    return number // row * width + number % row


class FunctionTensor(StoredTensor):
    """A tensor that a function computes whole when it is first read."""

    def __init__(
        self,
        make: Callable[[], Array],
        dtype: DType,
        shape: Shape,
        like: StoredTensor,
        cache: RangeCache,
    ) -> None:
        """`make` returns an array of the dtype's storage type."""
        self._make, self._cache = make, cache
        self.dtype, self.shape, self.framework = dtype, shape, like.framework
        self.nbytes = dtype.nbytes(shape)

    @property
    def granule(self) -> int:
        return max(1, self.nbytes)

    def _fill(self, out: memoryview) -> None:
        copy_into(np.ndarray(self.shape, self.dtype.storage, out), self._make())

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        if len(out) == self.nbytes:
            return self._fill(out)
        data = self._cache.take(ByteRange(self, 0, self.nbytes), len(out), self._fill)
        out[:] = data[start : start + len(out)]


def read_on_this_thread(tensor: StoredTensor) -> Tensor:
    """Read a whole tensor on the calling thread, which may be a worker itself."""
    array = empty(tensor.shape, tensor.dtype.storage)
    if tensor.nbytes:
        tensor.read_into(0, bytes_of(array), Scratch())
    return Tensor.from_storage(array, tensor.dtype)
