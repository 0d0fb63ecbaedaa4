"""The one thing that a format implements for its tensors: reading byte ranges."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from hptio.runtime.memory import Scratch
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import OPEN_SOURCES, Extent, Plan
from hptio.tensor.dtype import DType, Shape

if TYPE_CHECKING:
    from hptio.gpu.cuda import DeviceMemory
    from hptio.gpu.decoder import DecodeSteps

MIB = 1 << 20
# What a thread takes on at once. For fresh memory, `ReadSize` decides instead.
TASK_BYTES = 8 * MIB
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
    inputs: Sequence[Ranges] = ()
    #: Whether a device could decode it.
    has_chunks = False

    @property
    def is_quick_on_device(self) -> bool:
        """Whether a device would decode it faster than the host does."""
        return False

    @property
    def granule(self) -> int:
        """Reading a byte costs as much as reading this many around it."""
        return 64 << 10

    @property
    def underlying(self) -> Ranges:
        """The tensor that is stored for this one: itself, unless it is a view or is computed."""
        return self.inputs[0].underlying if self.inputs else self

    @property
    def origin(self) -> Ranges:
        """The tensor whose stored bytes it is made from: its own, or another's of its file."""
        return self.inputs[0].origin if self.inputs else self

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        raise NotImplementedError

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        """Leave `read_into` to the core, if it can do all of that. If not, steps may be left."""
        return False

    def plan_on_device(self, start: int, values: DeviceMemory, steps: DecodeSteps) -> None:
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
    def read_pieces(cls, pieces: Sequence[Piece[Any]], scratch: Scratch) -> None:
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


def fetch_pieces(pieces: Iterable[Piece[T]], run: Callable[[Fetch], int]) -> list[Piece[T]]:
    """Has the core read what it can by itself, and returns the rest."""
    rest: list[Piece[T]] = []
    waiting = iter(pieces)
    while True:
        fetch, planned, ends = Fetch(), [], [0]
        for piece in waiting:
            if piece.tensor.plan(piece.start, piece.out, fetch):
                planned.append(piece)
                ends.append(len(fetch.steps))
                fetch.nbytes += len(piece.out)
            else:
                fetch.rewind(ends[-1])
                rest.append(piece)
            if fetch.is_full:
                break
        if fetch.steps and (done := run(fetch)) < ends[-1]:
            return [*planned[bisect_right(ends, done) - 1 :], *rest, *waiting]
        if not fetch.is_full:
            return rest


def read_pieces(pieces: Iterable[Piece[Any]], scratch: Scratch) -> None:
    """Read ranges of tensors of any classes, so that neighbours can be joined."""
    held, group = 0, list[Piece[Any]]()
    for piece in (rest := fetch_pieces(pieces, lambda fetch: fetch.run(scratch))):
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
        if type(tensor).view is not Ranges.view:
            found.append(tensor.view(start, size, scratch))
            continue
        found.append(out := scratch.take(size))
        # A tensor that is computed needs room for its inputs, which should stay in the cache.
        for at in range(0, size, MIB):
            pieces.append(new_record(Piece, (tensor, start + at, out[at : at + MIB])))
    if pieces:
        read_pieces(pieces, scratch)
    return found


def prefetch(ranges: Iterable[ByteRange[Any]]) -> Plan:
    """Announce ranges in the order that they are about to be read."""
    ranges = ranges if OPEN_SOURCES else ()
    return Plan(extent for tensor, start, size in ranges for extent in tensor.extents(start, size))


def batches(
    tensors: Iterable[T],
    size: int,
    *,
    exact: bool = True,
    gathered: int = 0,
    any_order: bool = False,
) -> Iterator[list[ByteRange[T]]]:
    """Ranges, cut at multiples of `size` and gathered up to about as much, or to `gathered`.

    Unless `exact`, no cut falls inside a granule, and the order may change as with `any_order`.
    Remote ranges are prefetched, in the order that is given back.
    """
    cut = cut_up(tensors, size, exact, gathered or size, any_order)
    if OPEN_SOURCES:
        known = list(cut)
        prefetch(chain.from_iterable(known))
        return iter(known)
    return cut


def _in_step(family: list[T], size: int) -> Iterator[list[ByteRange[T]]]:
    """The same part of each in turn, so that what they have in common is downloaded once."""
    widest = max(each.nbytes for each in family)
    # Whole chunks of the narrowest, which has at least a quarter of the bytes.
    step = size + -size % (4 * MIB)
    for start in range(0, widest, step):
        for tensor in family:
            first, end = (at * tensor.nbytes // widest // 64 * 64 for at in (start, start + step))
            end = tensor.nbytes if start + step >= widest else end
            if end > first:
                yield [ByteRange(tensor, first, end - first)]


def cut_up(
    tensors: Iterable[T], size: int, exact: bool, most: int, any_order: bool = False
) -> Iterator[list[ByteRange[T]]]:
    """`batches`, with nothing announced."""
    if OPEN_SOURCES and (any_order or not exact):
        families: dict[Ranges, list[T]] = {}
        for tensor in tensors:
            families.setdefault(tensor.origin if tensor.granule <= MIB else tensor, []).append(
                tensor
            )
        tensors = [alone for alone, *others in families.values() if not others]
        yield from chain.from_iterable(
            _in_step(each, size) for each in families.values() if each[1:]
        )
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
