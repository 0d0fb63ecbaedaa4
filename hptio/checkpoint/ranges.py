"""The one thing that a format implements for its tensors: reading byte ranges."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, groupby
from typing import Any, Generic, NamedTuple, TypeVar

from hptio.devices.runtime import Memory
from hptio.devices.steps import Steps
from hptio.errors import LimitError
from hptio.runtime.collector import collector_paused
from hptio.runtime.scratch import Scratch, allocate
from hptio.runtime.workers import Workers
from hptio.storage.fetch import Fetch
from hptio.storage.prefetch import OPEN_SOURCES, Extent, Plan
from hptio.tensor.dtype import DType, Shape
from hptio.tuning.choices import ReadSize
from hptio.tuning.winners import chosen

MIB = 1 << 20
# What a thread takes on at once. For fresh memory, `ReadSize` decides instead.
TASK_BYTES = 8 * MIB
# Ctrl-C waits for the task in hand.
_MOST_JOINED = 4
# What the handling of one more piece counts for, so that a batch of tiny ones stays short.
_PIECE_COST = 4096
#: Makes a named tuple in a third of the time, for the loops that run once for each tensor.
new_record = tuple.__new__


# No ABC: its isinstance is slow enough to show with many tensors.
class Ranges:
    """A tensor's bytes in C order and native byte order. Ranges hold whole elements."""

    __slots__ = ("dtype", "nbytes", "shape")

    dtype: DType
    shape: Shape
    nbytes: int
    #: The tensors that this one is computed from, element by element.
    inputs: Sequence["Ranges"] = ()
    #: Whether a device could decode it.
    has_chunks = False

    @property
    def granule(self) -> int:
        """Reading a byte costs as much as reading this many around it."""
        return 64 << 10

    @property
    def underlying(self) -> "Ranges":
        """The tensor that is stored for this one: itself, unless it is a view or is computed."""
        return self.inputs[0].underlying if self.inputs else self

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        raise NotImplementedError

    def plan(self, start: int, out: memoryview, fetch: Fetch) -> bool:
        """Leave `read_into` to the core, if it can do all of that. If not, steps may be left."""
        return False

    def plan_on_device(self, start: int, values: Memory, steps: Steps) -> None:
        """Add the steps that fill a device's memory with a range."""
        steps.upload(values, self, start)

    def view(self, start: int, size: int, scratch: Scratch) -> memoryview:
        """A range to look at, which need not be a copy."""
        out = scratch.take(size)
        self.read_into(start, out, scratch)
        return out

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        """What reading this range would fetch remotely. Too little is slow, but never wrong."""
        for each in self.inputs:
            yield from each.extents(
                start * each.nbytes // self.nbytes, size * each.nbytes // self.nbytes
            )

    def mapped(self) -> memoryview | None:
        """All bytes, mapped copy-on-write, if they lie in a file as they would in memory."""
        return None

    @classmethod
    def read_pieces(cls, pieces: Sequence["Piece[Any]"], scratch: Scratch) -> None:
        """Read ranges of tensors of this class. A format may join neighbours into one request."""
        for tensor, start, out in pieces:
            tensor.read_into(start, out, scratch)


T = TypeVar("T", bound=Ranges)


class ByteRange(NamedTuple, Generic[T]):
    tensor: T
    start: int
    size: int


class Piece(NamedTuple, Generic[T]):
    """A range of a tensor, and the memory that it is to fill."""

    tensor: T
    start: int
    out: memoryview


def _fetch(pieces: Iterable[Piece[Any]], scratch: Scratch) -> list[Piece[Any]]:
    """Reads what the core can read by itself, and returns the rest."""
    rest: list[Piece[Any]] = []
    waiting = iter(pieces)
    while True:
        fetch, planned = Fetch(), []
        for piece in waiting:
            steps, calls = len(fetch.steps), len(fetch.afterwards)
            if piece.tensor.plan(piece.start, piece.out, fetch):
                planned.append(piece)
            else:
                del fetch.steps[steps:], fetch.afterwards[calls:]
                rest.append(piece)
            if fetch.is_full:
                break
        if planned and not fetch.run(scratch):
            rest += planned
        if not fetch.is_full:
            return rest


def read_pieces(pieces: Iterable[Piece[Any]], scratch: Scratch) -> None:
    """Read ranges of tensors of any classes, so that neighbours can be joined."""
    held, group = 0, list[Piece[Any]]()
    for piece in (rest := _fetch(pieces, scratch)):
        group.append(piece)
        held += len(piece.out)
        if held >= TASK_BYTES or piece is rest[-1]:
            for cls, alike in groupby(group, lambda piece: type(piece.tensor)):
                with scratch.borrowed():
                    cls.read_pieces(list(alike), scratch)
            held, group = 0, []


def views(batch: Iterable[ByteRange[Any]], scratch: Scratch) -> list[memoryview]:
    """Each range's `view`. Those that lie in files are read together."""
    found, pieces = [], []
    for tensor, start, size in batch:
        if type(tensor).view is Ranges.view:
            pieces.append(new_record(Piece, (tensor, start, scratch.take(size))))
            found.append(pieces[-1].out)
        else:
            found.append(tensor.view(start, size, scratch))
    read_pieces(pieces, scratch)
    return found


def tapered(cut: Iterable[list[ByteRange[T]]], threads: int) -> list[list[ByteRange[T]]]:
    """Batches joined into tasks that start long and end short.

    Each task costs a wait for the interpreter's lock and for the disk's first answer, while the
    short ones let all threads end together. Remote batches are best read in their order.
    """
    waiting, tasks = deque(cut), []
    while waiting:
        count = 1 if OPEN_SOURCES else min(_MOST_JOINED, -(-len(waiting) // (2 * threads)))
        tasks.append([each for _ in range(count) for each in waiting.popleft()])
    return tasks


def prefetch(ranges: Iterable[ByteRange[Any]]) -> Plan:
    """Announce ranges in the order that they are about to be read."""
    ranges = ranges if OPEN_SOURCES else ()
    return Plan(extent for tensor, start, size in ranges for extent in tensor.extents(start, size))


def batches(
    tensors: Iterable[T], size: int, *, exact: bool = True, gathered: int = 0
) -> Iterator[list[ByteRange[T]]]:
    """Ranges, cut at multiples of `size` and gathered up to about as much, or to `gathered`.

    Unless `exact`, no cut falls inside a granule. Remote ranges are prefetched, in this order.
    """
    cut = _batches(tensors, size, exact, gathered or size)
    if OPEN_SOURCES:
        known = list(cut)
        prefetch(chain.from_iterable(known))
        return iter(known)
    return cut


def _batches(
    tensors: Iterable[T], size: int, exact: bool, most: int
) -> Iterator[list[ByteRange[T]]]:
    batch: list[ByteRange[T]] = []
    held = 0
    for tensor in tensors:
        nbytes = tensor.nbytes
        step = size if exact or nbytes <= size else size + -size % tensor.granule
        start = 0
        while start < nbytes:
            length = step if nbytes - start > step else nbytes - start
            if held + length > most and batch:
                yield batch
                batch, held = [], 0
            batch.append(new_record(ByteRange, (tensor, start, length)))
            held += length + _PIECE_COST
            start += step
    if batch:
        yield batch


def _room_for(tensors: Sequence[Ranges]) -> list[memoryview]:
    """Pages that cost nothing until data reaches them, so a false size takes no memory."""
    sizes = [tensor.nbytes for tensor in tensors]
    try:
        return allocate(sizes)
    except MemoryError:
        raise LimitError(
            f"the tensors take {sum(sizes):,} bytes, more than this process can allocate; "
            "read them in parts through hptio.open"
        ) from None


def read_all(
    tensors: Sequence[T],
    workers: Workers,
    *,
    mmap: bool = False,
    meanwhile: Callable[[dict[T, memoryview]], object] | None = None,
) -> dict[T, memoryview]:
    """The bytes of distinct tensors, each in memory of its own.

    In a large job, the first thread out of work gives `meanwhile` the buffers, perhaps unfilled.
    """
    results: dict[T, memoryview] = {}
    nbytes = sum(tensor.nbytes for tensor in tensors)
    workers.expect(nbytes)
    if mmap:
        for tensor, mapped in zip(
            tensors, workers.stream(lambda t, _: t.mapped(), tensors), strict=True
        ):
            if mapped:
                results[tensor] = mapped
                workers.advance(len(mapped))
        tensors = [tensor for tensor in tensors if tensor not in results]
    with collector_paused():
        results.update(zip(tensors, _room_for(tensors), strict=True))

    def read(batch: list[ByteRange[T]], scratch: Scratch) -> None:
        pieces: list[Piece[T]] = []
        for tensor, start, size in batch:
            out = results[tensor]
            out = out if size == len(out) else out[start : start + size]
            pieces.append(new_record(Piece, (tensor, start, out)))
        read_pieces(pieces, scratch)
        workers.advance(sum([each.size for each in batch]))

    size = chosen(ReadSize(nbytes, workers.threads))
    cut = tapered(_batches(tensors, size, False, size), workers.threads)
    tasks: list[Callable[[Scratch], object]] = [partial(read, batch) for batch in cut]
    if meanwhile and min(len(tasks), workers.threads) > 1:
        tasks.append(lambda _: meanwhile(results))
    with closing(prefetch(chain.from_iterable(cut))):
        workers.run(operator.call, tasks)
    return results
