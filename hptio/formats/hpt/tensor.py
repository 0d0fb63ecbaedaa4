"""A tensor of an `.hpt` file, which is read by the core where it can be, and else in batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from hptio.checkpoint import StoredTensor, TensorMeta
from hptio.checkpoint.ranges import Piece, Ranges, read_pieces
from hptio.compress.codecs import NONE, QUANTISED, SHARED, WEIGHTS, ChunkCodec, DecodeError
from hptio.errors import BaseMismatchError, CorruptError
from hptio.formats.hpt.chunks import DECODINGS, Chunk, Chunks, Request
from hptio.runtime.scratch import Scratch
from hptio.storage.fetch import AS_STORED, Fetch, ReadTarget
from hptio.storage.prefetch import Extent
from hptio.tensor.dtype import DType, Shape
from hptio.tensor.frameworks import Framework

if TYPE_CHECKING:
    from hptio.gpu.runtime import Memory
    from hptio.gpu.steps import Steps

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
        is_weights = bool(self.nbytes) and self._chunks.codec[self._first] in WEIGHTS
        return is_weights and self._codec.settings.level < _FIRST_MODELLED_LEVEL

    @property
    def origin(self) -> Ranges:
        source = (
            self._chunks.delta and self.nbytes and self._chunks.delta.source_within(self._first)
        )
        return source.origin if source else self

    @property
    def _rows(self) -> slice:
        """Its rows of the chunk table."""
        return slice(self._first, self._first - (-self.nbytes // self.granule))

    @property
    def is_shared(self) -> bool:
        """Whether its bytes are stored with an equal tensor."""
        return SHARED in self._chunks.codec[self._rows]

    @property
    def meta(self) -> TensorMeta:
        stored_bytes = sum(self._chunks.size[self._rows])
        return TensorMeta(self.shape, self.dtype, self.nbytes, stored_bytes, *self._codec.settings)

    def _walk(self, start: int, size: int) -> Iterator[Chunk]:
        return self._chunks.walk(self, self._first, start, size)

    def _is_aligned(self, start: int, size: int) -> bool:
        step = self._chunks.raw_bytes
        return not start % step and (not size % step or start + size == self.nbytes)

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        chunks = self._chunks
        for chunk in self._walk(start, size):
            with suppress(BaseMismatchError, CorruptError):  # That is for the read to report.
                if chunk.lender:
                    yield from chunk.base.tensor.extents(chunk.start, chunk.size)
                elif chunks.delta and chunk.codec == QUANTISED:
                    source = chunks.delta.prediction(self, chunk.number)
                    yield from source.values.extents(*source.span(chunk.start, chunk.size))
                if (part := chunks.blocks(chunk, start, size) or chunk).stored:
                    yield from chunks.source.extents(part.offset, part.stored)

    def mapped(self) -> memoryview | None:
        chunks = self._chunks
        if not self.nbytes or self._codec.swaps or any(chunks.codec[self._rows]):
            return None
        begin = chunks.offset[self._first]
        if (view := chunks.source.mapped(begin, self.nbytes)) is not None:
            requests = [
                (c, AS_STORED, view[c.start :][: c.size]) for c in self._walk(0, self.nbytes)
            ]
            chunks.fetch(requests, Scratch(), (begin, view))
        return view

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        if self._is_aligned(start, len(out)) or len(out) > 2 * self.granule:
            return read_pieces([Piece(self, start, out)], scratch)
        self.read_pieces([Piece(self, start, out)], scratch)

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        chunks, size = self._chunks, len(out)
        step = chunks.raw_bytes
        first = self._first + start // step
        codecs = chunks.codec[first : first - (-size // step)]
        if not self._is_aligned(start, size):
            return False
        if codecs.strip(_DECODED if self._codec.swaps else _DECODED_OR_RAW):
            return False
        if not (chunks.lenders and any(codec in codecs for codec in chunks.lenders)):
            return fetch.decode(chunks.source, chunks.table, first, out)
        counterpart = next(each for each in self._walk(start, size) if each.lender).base.tensor
        # A base's bytes should still be in the cache when the differences are added. One of its
        # chunks may be cast to several of ours.
        count = min(max(1, counterpart.granule // step), _MOST_WIDENING)
        waiting = self._walk(start, size)
        while run := list(islice(waiting, count)):
            part, later = out[run[0].start - start :][: count * step], len(fetch.afterwards)
            if any(chunk.lender for chunk in run):
                is_planned = counterpart.plan(run[0].start, part, fetch)
                if not is_planned or len(fetch.afterwards) > later:  # A call would see it changed.
                    return False
            for chunk in run:
                place = out[chunk.start - start :][: chunk.size]
                if (crc := chunk.base_crc) is not None:
                    fetch.check(place, crc)
                if chunk.stored and not fetch.decode(
                    chunks.source, chunks.table, chunk.number, place
                ):
                    return False
            if len(run) > 1:
                fetch.check(part)
        return True

    def plan_on_device(self, start: int, values: Memory, steps: Steps) -> None:
        from hptio.formats.hpt.on_device import plan_chunks

        if not self._is_aligned(start, values.size):
            return steps.upload(values, self, start)
        swapped = self.dtype.word if self._codec.swaps else 1
        plan_chunks(self._chunks, self._walk(start, values.size), swapped, values, steps)

    @classmethod
    def read_pieces(cls, pieces: Sequence[Piece[Any]], scratch: Scratch) -> None:
        for chunks, of_one_file in groupby(pieces, attrgetter("tensor._chunks")):
            batch: list[_Part] = []
            held = 0
            for tensor, start, out in of_one_file:
                for chunk in tensor._walk(start, len(out)):
                    first = max(start, chunk.start)
                    batch.append(
                        (chunk, first, out[first - start : chunk.start + chunk.size - start])
                    )
                    # A base's bytes should still be in the cache when the differences are added.
                    if (held := held + chunk.size) >= chunks.raw_bytes // 2 and chunks.lenders:
                        _read(chunks, batch, scratch)
                        batch, held = [], 0
            _read(chunks, batch, scratch)


#: A chunk, where in its tensor the wanted part starts, and the memory for that part.
_Part = tuple[Chunk, int, memoryview]


def _read(chunks: Chunks, batch: list[_Part], scratch: Scratch) -> None:
    """Read the bases and check them, fetch the chunks, and finish those that the core cannot."""
    requests: list[Request] = []
    over_bases, undecoded, cut = [], [], []
    with scratch.borrowed():
        for chunk, start, out in batch:
            raw = out
            if len(out) < chunk.size:
                blocks = chunks.blocks(chunk, start, len(out))
                raw = scratch.take((blocks or chunk).size)
                cut.append((out, raw[start - chunk.start - (blocks.start if blocks else 0) :]))
                if blocks:
                    chunks.read_blocks(chunk, blocks, raw, scratch)
                    continue
            if chunk.lender:
                over_bases.append((chunk, raw))
            if not chunk.stored:
                continue
            if chunk.codec in DECODINGS or (chunk.codec == NONE and not _codec_of(chunk).swaps):
                requests.append((chunk, DECODINGS.get(chunk.codec, AS_STORED), raw))
            else:
                requests.append((chunk, AS_STORED, stored := scratch.take(chunk.stored)))
                undecoded.append((chunk, stored, raw))
        if over_bases:
            read_pieces([Piece(c.base.tensor, c.start, raw) for c, raw in over_bases], scratch)
            for chunk, raw in over_bases:
                chunk.check_base(raw)
        if requests:
            chunks.fetch(requests, scratch)
        for chunk, stored, raw in undecoded:
            _decode(chunks, chunk, stored, raw, scratch)
        for out, raw in cut:
            out[:] = raw[: len(out)]


def _codec_of(chunk: Chunk) -> ChunkCodec:
    assert isinstance(chunk.tensor, HptTensor)
    return chunk.tensor._codec


def _decode(
    chunks: Chunks, chunk: Chunk, stored: memoryview, out: memoryview, scratch: Scratch
) -> None:
    try:
        if chunk.codec != QUANTISED:
            return _codec_of(chunk).decode(chunk.codec, stored, out)
    except DecodeError as error:
        raise chunks.damaged(chunk, str(error)) from error
    with scratch.borrowed():
        chunks.rebuild(chunk, stored, out, scratch)
