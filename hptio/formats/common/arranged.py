"""Tensors that are rearranged from others as they are read.

A read follows its elements back through every view and join, to strided copies out of the stored
tensors. So nothing in between is ever made, and a slice touches only what it needs.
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
from hptio.checkpoint.derived import MemoryTensor
from hptio.checkpoint.ranges import MIB, ByteRange, prefetch
from hptio.checkpoint.selection import Selection, Window, windows
from hptio.formats.common.moves import Move, within_rows
from hptio.formats.common.strided import BAND_BYTES, Bands, TransposedTensor
from hptio.runtime.scratch import Scratch, allocate
from hptio.runtime.workers import Workers
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import Extent
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import bytes_of, copy_into, empty

#: The largest block that is kept for the sake of small reads, and the room for all of them.
BLOCK_BYTES = 32 * MIB
_ROOM_BYTES = 3 * BLOCK_BYTES

_Sourced: TypeAlias = tuple[StoredTensor, Move]
_Fill: TypeAlias = Callable[[memoryview], object]


class _Block:
    def __init__(self, size: int) -> None:
        self.size = self.unused = size
        self.lock = threading.Lock()
        self.data: memoryview | None = None


class Cache:
    """Keeps a range that several reads draw on, from the first until all its bytes are used."""

    def __init__(self) -> None:
        self.bands = Bands()
        self._lock = threading.Lock()
        self._blocks: dict[ByteRange[Any], _Block] = {}

    def take(self, key: ByteRange[Any], used: int, fill: _Fill) -> memoryview:
        with self._lock:
            block = self._blocks.pop(key, None) or _Block(key.size)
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


class ByChunks(StoredTensor):
    """A tensor whose chunks are decoded once, wherever the reads begin and end."""

    def __init__(self, tensor: StoredTensor, cache: Cache) -> None:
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


class Arranged(StoredTensor):
    """A tensor whose elements all lie in others. A subclass says where, by `route`."""

    def __init__(self, like: StoredTensor, shape: Shape, cache: Cache) -> None:
        self.dtype, self.shape, self.framework = like.dtype, shape, like.framework
        self.nbytes, self.cache = self.dtype.nbytes(shape), cache
        self._item, self._size = self.dtype.storage.itemsize, math.prod(shape)

    def route(self, move: Move, in_bands: bool) -> Iterator[_Sourced]:
        """The same copy, out of stored tensors. `in_bands` is for one of many small reads."""
        raise NotImplementedError

    @cached_property
    def _whole(self) -> list[_Sourced]:
        return list(self.route(Move.run(0, self._size), False)) if self.nbytes else []

    @cached_property
    def _blocks(self) -> dict[StoredTensor, tuple[int, int]]:
        """For the tensors that are not read in order: where their blocks begin, and their size."""
        blocks = {}
        for tensor, move in self._whole:
            if isinstance(tensor, MemoryTensor):
                continue
            if move.span > move.size or tensor in blocks:
                # What lies between belongs to other parts of a fused tensor.
                blocks[tensor] = 0, math.prod(tensor.shape)
            elif (size := move.shuffled().size) > 1:
                blocks[tensor] = move.offset, size
        return blocks

    @cached_property
    def granule(self) -> int:
        least = max([min(tensor.granule, MIB) for tensor, _ in self._whole], default=MIB)
        sizes = [(m.size if m.span > m.size else m.shuffled().size) for _, m in self._whole]
        if (size := max(sizes, default=1)) * self._item <= MIB:
            return max([least, *(t.granule for t, _ in self._whole)])
        is_tiled = all(
            move.at % size == 0 and Move.of(0, 0, [(n, o, o) for n, _, o in move.axes]).is_run
            for _, move in self._whole
        )
        return size * self._item if is_tiled else self.nbytes

    def _moves(self, start: int, size: int) -> Iterable[_Sourced]:
        if size in (0, self.nbytes):
            return self._whole if size else ()
        run = Move.run(start // self._item, size // self._item)
        return self.route(run, size < self.granule)

    def _block_for(self, tensor: StoredTensor, move: Move) -> ByteRange[StoredTensor] | None:
        """The range to keep, if this move takes only a part of what it has to read."""
        origin, size = self._blocks.get(tensor, (0, 1))
        first = move.offset - (move.offset - origin) % size
        is_part = move.size < size and move.offset + move.span <= first + size
        # A caller who takes all of a large part at once has the memory for a few more.
        is_affordable = size * self._item <= BLOCK_BYTES or size <= 8 * move.size == 8 * self._size
        if is_part and is_affordable:
            return ByteRange(tensor, first * self._item, size * self._item)
        return None

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        array, item = np.frombuffer(out, self.dtype.storage), self._item
        for tensor, move in self._moves(start, len(out)):
            source = ByChunks(tensor, self.cache) if tensor.has_chunks else tensor
            if block := self._block_for(tensor, move):
                fill = partial(source.read_into, block.start, scratch=scratch)
                data = self.cache.take(block, move.size * item, fill)
                _, shape, strides = move.source
                skip, steps = move.offset * item - block.start, [each * item for each in strides]
                copy_into(move.target(array), np.ndarray(shape, array.dtype, data, skip, steps))
            elif move.is_run:
                source.read_into(move.offset * item, bytes_of(move.target(array)), scratch)
            else:
                for window in windows(tensor, move.source, move.target(array)):
                    window.read(source, scratch)

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        item = self._item
        return all(move.is_run for _, move in self._whole) and all(
            tensor.plan(move.offset * item, out[move.at * item :][: move.size * item], fetch)
            for tensor, move in self._moves(start, len(out))
        )

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        for tensor, move in self._moves(start, size):
            if block := self._block_for(tensor, move):
                # A block is read once, so it counts for the move that begins it.
                if block.start == move.offset * self._item:
                    yield from tensor.extents(block.start, block.size)
            elif move.span == move.size:
                yield from tensor.extents(move.offset * self._item, move.size * self._item)

    def reads(self, selection: Selection, out: Array) -> Iterator[tuple[StoredTensor, Window]]:
        """What fills a contiguous array with a selection, and keeps nothing."""
        for tensor, move in self.route(Move.filling(selection), False) if out.size else ():
            for window in windows(tensor, move.source, move.target(out)):
                yield tensor, window

    def select(self, index: Any) -> Tensor:
        selection = Selection.everything(self.shape).select(index)
        out = empty(selection.shape, self.dtype.storage)
        reads = list(self.reads(selection, out))
        ranges = (ByteRange(tensor, *window.covered()) for tensor, window in reads)
        with closing(prefetch(ranges)), Workers() as workers:
            workers.run(lambda read, scratch: read[1].read(read[0], scratch), reads)
        return Tensor.from_storage(out, self.dtype)


def _followed(tensor: StoredTensor, move: Move, in_bands: bool) -> Iterable[_Sourced]:
    return tensor.route(move, in_bands) if isinstance(tensor, Arranged) else [(tensor, move)]


class Viewed(Arranged):
    """A selection of another tensor, in any shape that has as many elements."""

    def __init__(self, base: StoredTensor, layout: Selection, shape: Shape, cache: Cache) -> None:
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
        """Stands in where each small read would take a pass over more than can be kept."""
        base, layout = self._base, self._layout
        block = Move.filling(layout).shuffled().span * self._item
        inner = [size for _, size in base._blocks.values()] if isinstance(base, Arranged) else []
        reach = max([block, *(size * self._item for size in inner)])
        if block <= MIB or reach <= BLOCK_BYTES or min(layout.strides) < 0:
            return None
        # By way of a view, which decodes no chunk twice.
        whole = Viewed(base, Selection.everything(base.shape), base.shape, self.cache)
        return TransposedTensor(whole, layout, self.cache.bands, int(self.nbytes <= BAND_BYTES))

    def _position(self, number: int) -> int:
        position = 0
        for length, stride in reversed(self._axes):
            number, index = divmod(number, length)
            position += index * stride
        return position

    def route(self, move: Move, in_bands: bool) -> Iterator[_Sourced]:
        if in_bands and self._bands is not None:
            yield self._bands, move
            return
        for part in within_rows(move, tuple(length for length, _ in self._axes)):
            yield from _followed(
                self._base, part.through(self._layout.offset, self._position), in_bands
            )


class Joined(Arranged):
    """Tensors side by side along an axis. For a stack, `shape` has a new first axis."""

    def __init__(
        self, parts: Sequence[StoredTensor], axis: int, shape: Shape, cache: Cache
    ) -> None:
        super().__init__(parts[0], shape, cache)
        self._parts = parts
        self._edges = [0, *accumulate(math.prod(part.shape[axis:]) for part in parts)]

    def route(self, move: Move, in_bands: bool) -> Iterator[_Sourced]:
        edges, row = self._edges, self._edges[-1]
        waiting = list(within_rows(move, (self._size // row, row)))[::-1]
        while waiting:
            move = waiting.pop()
            number = bisect_right(edges, move.offset % row) - 1
            start, end = edges[number : number + 2]
            if move.last_column(row) >= end:
                waiting += reversed(move.cut(row, end))
            else:
                inner = move.through(-start, partial(_in_narrower_rows, row, end - start))
                yield from _followed(self._parts[number], inner, in_bands)


def _in_narrower_rows(row: int, width: int, number: int) -> int:
    return number // row * width + number % row


class Made(StoredTensor):
    """A tensor that a function makes whole, when it is first read."""

    def __init__(
        self,
        make: Callable[[], Array],
        dtype: DType,
        shape: Shape,
        like: StoredTensor,
        cache: Cache,
    ) -> None:
        """`make` gives an array of the dtype's storage."""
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


def in_memory(tensor: StoredTensor) -> Tensor:
    """All of a tensor, read by the calling thread, which may be a worker itself."""
    array = empty(tensor.shape, tensor.dtype.storage)
    if tensor.nbytes:
        tensor.read_into(0, bytes_of(array), Scratch())
    return Tensor.from_storage(array, tensor.dtype)
