"""From ranges of a tensor to the chunks that hold them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from hptio import _core
from hptio.checkpoint import StoredTensor, TensorMeta
from hptio.checkpoint.ranges import Piece, new_record, read_pieces
from hptio.compress.codecs import NONE, QUANTISED, SHARED, WEIGHTS, ChunkCodec, DecodeError
from hptio.devices.runtime import Memory
from hptio.devices.steps import Steps
from hptio.errors import BaseMismatchError, CorruptError
from hptio.formats.hpt.chunks import DECODINGS, Chunks, Request
from hptio.formats.hpt.on_device import plan_chunks
from hptio.runtime.scratch import Scratch
from hptio.storage.fetch import AS_STORED, Fetch, Place
from hptio.storage.prefetch import Extent
from hptio.tensor.dtype import DType, Shape
from hptio.tensor.frameworks import Framework

# From here on, a GPU decodes with one warp in eight.
_FIRST_MODELLED_LEVEL = 5
_MOST_WIDENING = 4
_DECODED = bytes(list(DECODINGS))
_DECODED_OR_RAW = bytes([*DECODINGS, NONE])


class Layout(NamedTuple):
    """What tensors of one kind and shape have in common."""

    dtype: DType
    shape: Shape
    nbytes: int
    framework: Framework | None
    codec: ChunkCodec


class _Unfinished(NamedTuple):
    """A chunk that the core cannot put in place by itself: other codecs, swaps, or only a part."""

    tensor: "HptTensor"
    number: int
    fetched: memoryview
    raw_size: int
    skip: int
    out: memoryview

    def finish(self, scratch: Scratch) -> None:
        tensor, number, raw, raw_size, skip, out = self
        chunks = tensor._chunks
        codec = chunks.codec[number]
        with scratch.borrowed():
            if codec not in DECODINGS:
                raw = out if len(out) == raw_size else scratch.take(raw_size)
                try:
                    if codec == QUANTISED:
                        start = (number - tensor._first) * chunks.raw_bytes
                        chunks.rebuild(tensor, number, self.fetched, start, raw, scratch)
                    else:
                        tensor._codec.decode(codec, self.fetched, raw)
                except DecodeError as error:
                    raise chunks.damaged(tensor, chunks.offset[number], str(error)) from error
            if raw is not out:
                out[:] = raw[skip : skip + len(out)]


class HptTensor(StoredTensor):
    __slots__ = ("_chunks", "_codec", "_first")

    has_chunks = True

    def __init__(self, chunks: Chunks, layout: Layout, first: int) -> None:
        self._chunks, self._first = chunks, first
        self.dtype, self.shape, self.nbytes, self.framework, self._codec = layout

    @property
    def granule(self) -> int:
        return self._chunks.raw_bytes

    @property
    def is_quick_on_device(self) -> bool:
        is_weights = bool(self.nbytes) and self._chunks.codec[self._first] == WEIGHTS
        return is_weights and self._codec.settings.level < _FIRST_MODELLED_LEVEL

    @property
    def _numbers(self) -> range:
        return range(self._first, self._first - (-self.nbytes // self.granule))

    @property
    def is_shared(self) -> bool:
        """Whether its bytes are stored with an equal tensor."""
        return any(self._chunks.codec[number] == SHARED for number in self._numbers)

    @property
    def meta(self) -> TensorMeta:
        stored_bytes = sum(self._chunks.size[number] for number in self._numbers)
        return TensorMeta(self.shape, self.dtype, self.nbytes, stored_bytes, *self._codec.settings)

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        chunks, step = self._chunks, self.granule
        for number in self._numbers[start // step : -(-(start + size) // step)]:
            at = (number - self._first) * step
            part = at, min(step, self.nbytes - at)
            with suppress(BaseMismatchError, CorruptError):  # That is for the read to report.
                if lender := chunks.lenders.get(chunks.codec[number]):
                    yield from lender.counterpart(self, number).extents(*part)
                elif chunks.delta and chunks.codec[number] == QUANTISED:
                    blocks = chunks.delta.prediction(self, number)
                    yield from blocks.values.extents(*blocks.span(*part))
            if chunks.size[number]:
                yield from chunks.source.extents(chunks.offset[number], chunks.size[number])

    def mapped(self) -> memoryview | None:
        chunks = self._chunks
        if (
            not self.nbytes
            or self._codec.swaps
            or any(chunks.codec[n] != NONE for n in self._numbers)
        ):
            return None
        begin, step = chunks.offset[self._first], self.granule
        view = chunks.source.mapped(begin, self.nbytes)
        if view is not None:
            requests = [
                Request(
                    chunks.offset[n], chunks.size[n], chunks.crc[n], AS_STORED, view[at:][:step]
                )
                for n, at in zip(self._numbers, range(0, self.nbytes, step), strict=True)
            ]
            if damage := _core.fetch_chunks((begin, view), requests):
                raise chunks.damaged(self, requests[damage[0]].offset, damage[1])
        return view

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        read_pieces([Piece(self, start, out)], scratch)

    def plan(self, start: int, out: Place, fetch: Fetch) -> bool:
        chunks, size = self._chunks, len(out)
        step = chunks.raw_bytes
        if start % step or (size % step and start + size != self.nbytes):
            return False
        first = self._first + start // step
        codecs = chunks.codec[first : first - (-size // step)]
        if codecs.strip(_DECODED if self._codec.swaps else _DECODED_OR_RAW):
            return False
        if not (chunks.lenders and (found := [c for c in chunks.lenders if c in codecs])):
            return fetch.decode(chunks.source, chunks.table, first, out)
        leaning = first + codecs.index(found[0])
        counterpart = chunks.lenders[chunks.codec[leaning]].counterpart(self, leaning)
        # A base's bytes should still be in the cache when the differences are added. One of its
        # chunks may be cast to several of ours.
        stretch = step * min(max(1, counterpart.granule // step), _MOST_WIDENING)
        for at in range(0, size, stretch):
            part, later = out[at : at + stretch], len(fetch.afterwards)
            numbers = range(first + at // step, first - (-(at + len(part)) // step))
            if any(chunks.codec[number] in chunks.lenders for number in numbers):
                is_planned = counterpart.plan(start + at, part, fetch)
                if not is_planned or len(fetch.afterwards) > later:  # A call would see it changed.
                    return False
            for n, number in enumerate(numbers):
                chunk = part[n * step : (n + 1) * step]
                if lender := chunks.lenders.get(chunks.codec[number]):
                    fetch.check(chunk, lender.crc[number])
                if chunks.size[number] and not fetch.decode(
                    chunks.source, chunks.table, number, chunk
                ):
                    return False
            if len(numbers) > 1:
                fetch.check(part)
        return True

    def plan_on_device(self, start: int, values: Memory, steps: Steps) -> None:
        swapped = self.dtype.word if self._codec.swaps else 1
        plan_chunks(self._chunks, self, self._first, swapped, start, values, steps)

    @classmethod
    def read_pieces(cls, pieces: Sequence[Piece[Any]], scratch: Scratch) -> None:
        for chunks, of_one_file in groupby(pieces, attrgetter("tensor._chunks")):
            # A base's bytes should still be in the cache when the differences are added.
            for run in _by_chunk(of_one_file) if chunks.lenders else [list(of_one_file)]:
                with scratch.borrowed():
                    _read(run, scratch)


_Piece: TypeAlias = Piece[HptTensor]


def _by_chunk(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """The pieces, cut where chunks end and gathered up to about the size of one."""
    run: list[_Piece] = []
    held = 0
    for tensor, start, rest in pieces:
        while rest:
            part = rest[: tensor.granule - start % tensor.granule]
            run.append(Piece(tensor, start, part))
            start, rest, held = start + len(part), rest[len(part) :], held + len(part)
            if held >= tensor.granule // 2:
                yield run
                run, held = [], 0
    if run:
        yield run


def _read(pieces: list[_Piece], scratch: Scratch) -> None:
    chunks = pieces[0].tensor._chunks
    step = chunks.raw_bytes
    requests: list[Request] = []
    owners, unfinished, borrowed = [], [], []
    for tensor, start, rest in pieces:
        number, skip = tensor._first + start // step, start % step
        ahead = tensor.nbytes - start + skip
        while True:
            codec, raw_size = chunks.codec[number], step if ahead > step else ahead
            is_last = len(rest) <= raw_size - skip
            target = out = rest if is_last else rest[: raw_size - skip]
            decoded = codec in DECODINGS
            if len(out) < raw_size or not (decoded or (codec == NONE and not tensor._codec.swaps)):
                target = scratch.take(raw_size if decoded else chunks.size[number])
                unfinished.append(_Unfinished(tensor, number, target, raw_size, skip, out))
            if codec in chunks.lenders:
                borrowed.append((number, Piece(tensor, (number - tensor._first) * step, target)))
            if chunks.size[number]:
                how = DECODINGS[codec] if decoded else AS_STORED
                fields = chunks.offset[number], chunks.size[number], chunks.crc[number], how, target
                requests.append(new_record(Request, fields))
                owners.append(tensor)
            if is_last:
                break
            number, skip, ahead, rest = number + 1, 0, ahead - step, rest[len(out) :]
    if borrowed:
        chunks.borrow(borrowed, scratch)
    if damage := chunks.fetch(requests, scratch):
        raise chunks.damaged(owners[damage[0]], requests[damage[0]].offset, damage[1])
    for chunk in unfinished:
        chunk.finish(scratch)
