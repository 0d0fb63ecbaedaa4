"""The tensors of an `.hpt` file, and the reading of the index's tables into them.

The core reads whole chunks of its own codecs by itself (`plan`). Other reads go through Python in
batches (`read_requests`), or are decoded on a GPU (`plan_on_device`).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, islice, repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from hptio.checkpoint import StoredTensor, TensorMeta
from hptio.checkpoint.ranges import MIB, ReadRequest, TensorSource, read_requests
from hptio.checkpoint.stored import check_shape
from hptio.compress.codecs import (
    DELTA,
    NONE,
    OVER_BASE,
    PREDICTED,
    QUANTISED,
    SHARED,
    SPARSE,
    UNCHANGED,
    WEIGHTS,
    ChunkCodec,
    Codec,
    DecodeError,
)
from hptio.compress.settings import LEVELS, Settings
from hptio.errors import BaseMismatchError, CorruptError
from hptio.formats.hpt import framing
from hptio.formats.hpt.chunks import DECODINGS, Chunk, ChunkTable, Request
from hptio.formats.hpt.delta import BaseResolver, OwnTensors, SharedResolver
from hptio.formats.hpt.index import unpack_columns
from hptio.formats.hpt.nodes import expect, expect_known
from hptio.runtime import _core, limits
from hptio.runtime.memory import Scratch
from hptio.storage.fetch import AS_STORED, Fetch, ReadTarget
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source
from hptio.tensor.dtype import DType, Shape
from hptio.tensor.frameworks import FRAMEWORKS, Framework

if TYPE_CHECKING:
    from hptio.gpu.cuda import DeviceMemory
    from hptio.gpu.decoder import Action, DecodeSteps, Fault

# From this level on, a GPU decodes with only one warp in eight.
_FIRST_SLOW_LEVEL_ON_GPU = 5
_MOST_WIDENING = 4
_DECODED = bytes(list(DECODINGS))
_DECODED_OR_RAW = bytes([*DECODINGS, NONE])


class Layout(NamedTuple):
    """What tensors of one dtype, shape, framework and compression have in common."""

    dtype: DType
    shape: Shape
    nbytes: int
    framework: Framework | None
    codec: ChunkCodec


class HptTensor(StoredTensor):
    """A tensor that is stored as consecutive chunks, starting at the chunk number `first`."""

    __slots__ = ("_chunks", "_codec", "_first")

    has_chunks = True

    def __init__(self, chunks: ChunkTable, layout: Layout, first: int) -> None:
        self._chunks, self._first = chunks, first
        self.dtype, self.shape, self.nbytes, self.framework, self._codec = layout

    @property
    def granule(self) -> int:
        return self._chunks.raw_bytes

    @property
    def is_quick_on_device(self) -> bool:
        is_weights = bool(self.nbytes) and self._chunks.codec[self._first] in WEIGHTS
        return is_weights and self._codec.settings.level < _FIRST_SLOW_LEVEL_ON_GPU

    @property
    def origin(self) -> TensorSource:
        delta = self._chunks.delta
        source = delta.source_within(self._first) if delta and self.nbytes else None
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
            with suppress(BaseMismatchError, CorruptError):  # The read will report these.
                if chunk.resolver:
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
            return read_requests([ReadRequest(self, start, out)], scratch)
        self.read_requests([ReadRequest(self, start, out)], scratch)

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        chunks, size = self._chunks, len(out)
        step = chunks.raw_bytes
        first = self._first + start // step
        codecs = chunks.codec[first : first - (-size // step)]
        if not self._is_aligned(start, size):
            return False
        if codecs.strip(_DECODED if self._codec.swaps else _DECODED_OR_RAW):
            return False
        if chunks.resolvers and any(codec in codecs for codec in chunks.resolvers):
            return self._plan_over_base(start, out, fetch)
        return fetch.decode(chunks.source, chunks.table, first, out)

    def _plan_over_base(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        """Plan to read the base into `out`, check it there, and add the differences."""
        chunks, size, step = self._chunks, len(out), self._chunks.raw_bytes
        counterpart = next(each for each in self._walk(start, size) if each.resolver).base.tensor
        # A base's bytes should still be in the cache when the differences are added. One of its
        # chunks may be cast to several of ours.
        count = min(max(1, counterpart.granule // step), _MOST_WIDENING)
        waiting = self._walk(start, size)
        while run := list(islice(waiting, count)):
            part, callbacks = out[run[0].start - start :][: count * step], len(fetch.afterwards)
            if any(chunk.resolver for chunk in run):
                is_planned = counterpart.plan(run[0].start, part, fetch)
                # A callback that the base added would run after its bytes have been changed.
                if not is_planned or len(fetch.afterwards) > callbacks:
                    return False
            for chunk in run:
                target = out[chunk.start - start :][: chunk.size]
                if (crc := chunk.base_crc) is not None:
                    fetch.check(target, crc)
                if chunk.stored and not fetch.decode(
                    chunks.source, chunks.table, chunk.number, target
                ):
                    return False
            if len(run) > 1:
                fetch.check(part)
        return True

    def plan_on_device(self, start: int, values: DeviceMemory, steps: DecodeSteps) -> None:
        from hptio.gpu.decoder import DecodeStep, HostRange

        if not self._is_aligned(start, values.size):
            return steps.upload(values, self, start)
        chunks, swapped = self._chunks, self.dtype.word if self._codec.swaps else 1
        parts = values.parts(chunks.raw_bytes)
        for chunk, (_, part) in zip(self._walk(start, values.size), parts, strict=True):
            action = _ACTIONS.get(chunk.codec)
            if action is None:
                steps.upload(part, self, chunk.start)
                continue
            if chunk.resolver:
                chunk.base.tensor.plan_on_device(chunk.start, part, steps.earlier)
            stored = HostRange(chunks.file, chunk.offset, chunk.stored)
            report = partial(_raise_fault, chunks, chunk)
            crc = None if action == "keep" else chunks.crc[chunk.number]
            steps.append(
                DecodeStep(action, part, stored, report, crc, chunk.base_crc, (swapped, 0))
            )

    @classmethod
    def read_requests(cls, pieces: Sequence[ReadRequest[Any]], scratch: Scratch) -> None:
        for chunks, of_one_file in groupby(pieces, attrgetter("tensor._chunks")):
            batch: list[_ChunkPart] = []
            held = 0
            for tensor, start, out in of_one_file:
                for chunk in tensor._walk(start, len(out)):
                    first = max(start, chunk.start)
                    batch.append(
                        (chunk, first, out[first - start : chunk.start + chunk.size - start])
                    )
                    # A base's bytes should still be in the cache when the differences are added.
                    held += chunk.size
                    if held >= chunks.raw_bytes // 2 and chunks.resolvers:
                        _read_batch(chunks, batch, scratch)
                        batch, held = [], 0
            _read_batch(chunks, batch, scratch)


#: A chunk, where in its tensor the wanted part starts, and the memory for that part.
_ChunkPart = tuple[Chunk, int, memoryview]


def _read_batch(chunks: ChunkTable, batch: list[_ChunkPart], scratch: Scratch) -> None:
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
            if chunk.resolver:
                over_bases.append((chunk, raw))
            if not chunk.stored:
                continue
            if chunk.codec in DECODINGS or (chunk.codec == NONE and not _codec_of(chunk).swaps):
                requests.append((chunk, DECODINGS.get(chunk.codec, AS_STORED), raw))
            else:
                stored = scratch.take(chunk.stored)
                requests.append((chunk, AS_STORED, stored))
                undecoded.append((chunk, stored, raw))
        if over_bases:
            read_requests(
                [ReadRequest(c.base.tensor, c.start, raw) for c, raw in over_bases], scratch
            )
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
    chunks: ChunkTable, chunk: Chunk, stored: memoryview, out: memoryview, scratch: Scratch
) -> None:
    """Decode a chunk that the core fetched and checked, but cannot decode."""
    try:
        if chunk.codec != QUANTISED:
            return _codec_of(chunk).decode(chunk.codec, stored, out)
    except DecodeError as error:
        raise chunks.damaged(chunk, str(error)) from error
    with scratch.borrowed():
        chunks.decode_quantised(chunk, stored, out, scratch)


# What a GPU does for each codec. Chunks of any other are decoded on the host.
_ACTIONS: dict[int, Action] = {
    NONE: "copy",
    **dict.fromkeys(WEIGHTS, "weights"),
    DELTA: "weights",
    UNCHANGED: "keep",
    SHARED: "keep",
    SPARSE: "sparse",
}


def _raise_fault(chunks: ChunkTable, chunk: Chunk, fault: Fault) -> None:
    from hptio.gpu.decoder import Fault

    if Fault.wrong_base in fault:
        raise chunk.wrong_base()
    what = "it fails its checksum" if Fault.checksum in fault else "it does not decode"
    raise chunks.damaged(chunk, what)


_LEAST_CHUNK_BYTES = 4096
_CODECS = frozenset(Codec)
# For the core, by codec: how to decode a chunk, and whether it stores no bytes.
_DECODINGS = bytes(DECODINGS.get(codec, AS_STORED) for codec in Codec)
_IS_EMPTY = bytes(codec in (UNCHANGED, SHARED) for codec in Codec)


def _read_layout(fields: Any, where: str) -> Layout:
    dtype = DType(expect_known(expect(fields, dict)["dtype"], DType.__members__, "dtype"))
    shape = fields["shape"]
    check_shape(shape, where)
    algo = expect_known(fields["algo"], LEVELS, "algorithm")
    endian = expect_known(fields["endian"], ("little", "big"), "byte order")
    codec = ChunkCodec(dtype, shape, Settings(algo, expect(fields["level"], int), endian))
    # The framework is only a preference, so one from a later release is no obstacle.
    framework = fields["framework"] if fields["framework"] in FRAMEWORKS else None
    return Layout(dtype, shape, dtype.nbytes(shape), framework, codec)


def read_tables(
    index: Mapping[str, Any], source: Source, data_end: int, verify: bool, own: OwnTensors
) -> tuple[ChunkTable, list[HptTensor]]:
    """Read and check the tables of tensors and chunks.

    The caller must call `own.check`, once it has read all the tables of the file.
    """
    chunk_bytes = expect(index["chunk_bytes"], int)
    if not _LEAST_CHUNK_BYTES <= chunk_bytes <= MIB or chunk_bytes.bit_count() != 1:
        raise ValueError(
            f"expected a power of two up to 1 MiB for the chunk size, found {chunk_bytes}"
        )
    tensor_table, chunk_columns = index["tensors"], index["chunks"]
    limits.TENSORS.check(len(tensor_table["layout"]) // 4, source.name)
    layouts = [_read_layout(fields, source.name) for fields in expect(index["layouts"], tuple)]
    numbers, starts = unpack_columns(tensor_table, layout="I", offset="Q")
    kinds = [layouts[number] for number in numbers]
    nbytes = [layout.nbytes for layout in kinds]
    limits.TENSOR_BYTES.check(sum(nbytes), source.name)
    codecs, sizes, crcs = unpack_columns(chunk_columns, codec="B", size="I", crc="I")
    used = {expect_known(codec, _CODECS, "codec") for codec in set(codecs)}
    table, firsts, owners, offsets = _core.place_chunks(
        (nbytes, starts),
        (codecs, sizes, crcs if verify else b""),
        (_DECODINGS, _IS_EMPTY),
        (chunk_bytes, framing.ALIGNMENT, framing.PREAMBLE_BYTES, data_end),
    )

    resolvers: dict[int, BaseResolver | SharedResolver] = {}
    if SHARED in used:
        owner_of = {n: owners[n] for n, codec in enumerate(codecs) if codec == SHARED}
        resolvers[SHARED] = SharedResolver(index["shared"], source.name, owner_of, crcs.tolist())
    chunks = ChunkTable(
        source,
        chunk_bytes,
        chunk_columns["codec"],
        offsets,
        sizes.tolist(),
        crcs if verify else [None] * len(crcs),
        table,
        resolvers,
        index,
    )
    tensors = list(map(HptTensor, repeat(chunks), kinds, firsts))
    if not used.isdisjoint(PREDICTED):
        needed = {n: codec == QUANTISED for n, codec in enumerate(codecs) if codec in PREDICTED}
        chunks.delta = BaseResolver(index["base"], source.name, tensors, owners, needed, own)
        resolvers |= dict.fromkeys(OVER_BASE, chunks.delta)
    return chunks, tensors
