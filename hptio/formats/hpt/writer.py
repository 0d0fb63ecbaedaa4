"""Writes an `.hpt` file: chunks as they are encoded, rescue records between them, and the index."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import Any, NamedTuple

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.dependencies import BaseLink
from hptio.checkpoint.ranges import MIB, ByteRange, batch_ranges, prefetch, view_ranges
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, Path, paths_by_tensor
from hptio.compress.codecs import NONE, PREDICTED, ChunkCodec, EncodedChunks
from hptio.compress.settings import Settings
from hptio.formats.common.writing import OUTLINE_KEY, Content
from hptio.formats.hpt import framing, nodes, rescue
from hptio.formats.hpt.delta import BaseEntryBuilder
from hptio.formats.hpt.encoder import Batch, choose_encoder
from hptio.formats.hpt.index import pack_column
from hptio.formats.hpt.predictions import PREDICTIONS
from hptio.relatives.counterparts import Placement
from hptio.runtime import limits
from hptio.runtime.memory import Scratch, gc_paused
from hptio.runtime.workers import Workers
from hptio.storage.publish.sinks import Parts, Sink


@dataclass
class _Tables:
    """The tables of tensors and chunks, which grow as a file is written."""

    chunk_bytes: int
    delta: BaseEntryBuilder
    layouts: list[dict[str, Any]] = field(default_factory=list)
    #: For each tensor: the number of its layout, its offset, and its paths in the tree.
    layout: list[int] = field(default_factory=list)
    offset: list[int] = field(default_factory=list)
    paths: list[list[Path]] = field(default_factory=list)
    #: For each chunk, as binary columns.
    codec: bytearray = field(default_factory=bytearray)
    size: bytearray = field(default_factory=bytearray)
    crc: bytearray = field(default_factory=bytearray)
    #: For some chunks, their number and the table of their blocks.
    blocks: list[tuple[int, bytes]] = field(default_factory=list)

    def add_chunks(self, chunks: EncodedChunks) -> None:
        self.blocks += [(len(self.codec) + n, table) for n, table in chunks.blocks.items()]
        self.codec += chunks.codecs
        self.size += pack_column(list(map(len, chunks.stored)), "I")
        self.crc += chunks.crcs
        self.delta.crc += chunks.base_crcs

    def entries(self, tensors: slice, chunks: slice) -> dict[str, Any]:
        """Give the entries of an index or a rescue record, for these tensors and chunks."""
        layouts, codecs = self.layout[tensors], self.codec[chunks]
        renumbered = dict(zip(dict.fromkeys(layouts), count()))
        words = slice(4 * chunks.start, 4 * chunks.stop)
        fields = {
            "chunk_bytes": self.chunk_bytes,
            "layouts": [self.layouts[layout] for layout in renumbered],
            "tensors": {
                "layout": pack_column([*map(renumbered.__getitem__, layouts)], "I"),
                "offset": pack_column(self.offset[tensors], "Q"),
            },
            "chunks": {"codec": codecs, "size": self.size[words], "crc": self.crc[words]},
        }
        if self.delta.used and any(codec in codecs for codec in PREDICTED):
            fields["base"] = self.delta.packed(range(len(self.layout))[tensors], words)
        if tensors.start and self.delta.has_own:
            fields["first"] = tensors.start
        return fields


# Tensors under _SMALL_BYTES share a rescue record, until their sizes, plus _TENSOR_COST for each,
# reach _MOST_WAITING.
_SMALL_BYTES, _MOST_WAITING, _TENSOR_COST = 256 << 10, 1 << 20, 4096


class _EncodedBatch(NamedTuple):
    """Ranges of tensors, the numbers of those tensors, and their chunks."""

    ranges: Sequence[ByteRange[Any]]
    numbers: Sequence[int]
    chunks: EncodedChunks


class _ChunkPlacer:
    """Gives chunks their offsets, and puts padding and rescue records between them.

    Tensors of one chunk wait, so that their record can go before them: a cut then loses none that
    is whole. The result depends only on the tensors, and not on how they are batched.
    """

    def __init__(self, position: int, tables: _Tables, pack: Callable[[Any], bytes]) -> None:
        self._tables, self._pack = tables, pack
        self._ready: list[bytes | memoryview] = []
        self._waiting: list[bytes | memoryview] = []
        self._waiting_tensors: list[int] = []
        self._waiting_cost = 0
        #: How many of the waiting parts have been copied out of their batch's memory.
        self._copied = 0
        #: Where the parts that are ready end, and where those that wait would end without a record.
        self._end = self._position = position
        #: How many tensors, and how many chunks, have been in a record.
        self._recorded = 0, 0

    def place(self, batch: _EncodedBatch) -> Parts:
        """Give the next bytes of the file. Once they are written, the batch's memory is free."""
        tables, waiting, step = self._tables, self._waiting, self._tables.chunk_bytes
        delta, offsets, self._copied = tables.delta, tables.offset, len(waiting)
        stored, codecs = batch.chunks.stored, batch.chunks.codecs
        # The file's chunks before this batch, and the batch's before the range in hand.
        before, first = len(tables.codec), 0
        tables.add_chunks(batch.chunks)
        for number, (tensor, start, size) in zip(batch.numbers, batch.ranges, strict=True):
            nbytes, end = tensor.nbytes, first - (-size // step)
            if not start:
                if nbytes > step and waiting:
                    self._add_record(number, before + first)
                if codecs[first] == NONE and (padding := -self._position % framing.ALIGNMENT):
                    waiting.append(bytes(padding))
                    self._position += padding
                offsets[number] = self._position
            for part in stored[first:end]:
                self._position += len(part)
                waiting.append(part)
            if number in delta.predictions and not set(codecs[first:end]).isdisjoint(PREDICTED):
                delta.used.add(number)
            if nbytes > step:  # Its record can only follow it.
                self._release()
                is_due = start + size == nbytes
            else:
                self._waiting_tensors.append(number)
                self._waiting_cost += nbytes + _TENSOR_COST
                is_due = nbytes >= _SMALL_BYTES or self._waiting_cost >= _MOST_WAITING
            if is_due:
                self._add_record(number + 1, before + end)
            first = end
        # What still waits must outlive the batch's memory.
        waiting[self._copied :] = map(bytes, waiting[self._copied :])
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> Parts:
        """Give the last record, and the bytes that were waiting for it."""
        if (count := len(self._tables.layout)) > self._recorded[0]:
            self._add_record(count, len(self._tables.codec))
        return self.place(_EncodedBatch((), (), EncodedChunks()))

    def _release(self) -> None:
        """Make the waiting parts ready."""
        self._ready += self._waiting
        self._waiting.clear()
        self._end, self._waiting_tensors = self._position, []
        self._waiting_cost = self._copied = 0

    def _add_record(self, end: int, end_chunk: int) -> None:
        """Add a record of the tensors and chunks since the last one, up to these numbers."""
        tables, (first, first_chunk) = self._tables, self._recorded
        self._recorded = end, end_chunk
        fields = tables.entries(slice(first, end), slice(first_chunk, end_chunk))
        record = rescue.pack_record(self._end, fields, tables.paths[first:end], self._pack)
        self._ready.append(record)
        offsets, length = tables.offset, len(record)
        for number in self._waiting_tensors:
            offsets[number] += length
        self._position += length
        self._release()


_LARGE_TABLE_BYTES = 15 * MIB
# So many tables of blocks take at most a third of the room that an index may have.
_MOST_BLOCK_TABLES = 120_000


class HptWriter:
    """Writes tensors as they come, and the index at the end. It keeps no tensor."""

    def __init__(self, sink: Sink, workers: Workers, bases: Sequence[BaseLink] = ()) -> None:
        self._sink, self._workers = sink, workers
        self._tables = _Tables(framing.CHUNK_BYTES, BaseEntryBuilder(bases))
        self._layouts: dict[tuple[Any, ...], int] = {}
        self._codecs: list[ChunkCodec] = []
        self._has_large_tables = False
        sink.write(framing.preamble())
        self._pack = nodes.packer()
        self._placer = _ChunkPlacer(sink.position, self._tables, self._pack)

    def add(
        self,
        tensors: Iterable[tuple[StoredTensor, Settings]],
        paths: Mapping[StoredTensor, list[Path]],
        placements: Mapping[StoredTensor, Placement] = {},
    ) -> dict[StoredTensor, int]:
        """Write distinct tensors, and return their numbers. With a base, all must come at once."""
        tables, delta = self._tables, self._tables.delta
        numbers, codecs, layouts = {}, {}, self._layouts
        for number, (tensor, settings) in enumerate(tensors, len(tables.layout)):
            kind = tensor.dtype, tensor.shape, tensor.framework, settings
            if (layout := layouts.get(kind)) is None:
                layout = layouts[kind] = self._add_layout(tensor, settings)
            tables.layout.append(layout)
            numbers[tensor], codecs[tensor] = number, self._codecs[layout]
        tables.offset += [0] * len(numbers)
        tables.paths += map(paths.get, numbers, repeat([]))
        limits.TENSORS.check(len(tables.layout), "the checkpoint")
        encoder = choose_encoder(numbers, codecs, paths, placements, delta.links, self._workers)
        for tensor, prediction in encoder.predictions.items():
            delta.add(numbers[tensor], tensor, prediction)
        nbytes = sum([tensor.nbytes for tensor in numbers])
        self._workers.expect(nbytes)
        if encoder.counterparts:
            prefetch(ByteRange(each, 0, each.nbytes) for each in encoder.counterparts.values())

        def encode(batch: Batch, scratch: Scratch) -> _EncodedBatch:
            raws = view_ranges(batch, scratch)
            encoded = encoder.encode(batch, raws, scratch)
            self._workers.advance(sum(map(len, raws)))
            return _EncodedBatch(batch, [numbers[each[0]] for each in batch], encoded)

        # Each raw byte needs room to be read into, to be encoded into, and perhaps for its base.
        copies = 2 + bool(encoder.predictions) + self._sink.copies
        encoder_bytes = _LARGE_TABLE_BYTES * self._has_large_tables
        step = tables.chunk_bytes
        size = self._workers.batch_bytes(nbytes, step, copies, encoder_bytes)
        cut = batch_ranges(numbers, size - size % step, gathered=size)
        self._sink.write_batches(cut, encode, self._placer.place, self._workers, copies * size)
        return numbers

    @property
    def needed_bases(self) -> list[BaseLink]:
        return self._tables.delta.needed

    def _add_layout(self, tensor: StoredTensor, settings: Settings) -> int:
        check_shape(tensor.shape, "the checkpoint")
        entry = {"dtype": tensor.dtype.value, "shape": tensor.shape, "framework": tensor.framework}
        self._tables.layouts.append(entry | settings._asdict())
        codec = ChunkCodec(tensor.dtype, tensor.shape, settings)
        self._codecs.append(codec)
        self._has_large_tables |= codec.has_large_tables
        return len(self._codecs) - 1

    def finish(
        self, packed_tree: Node, metadata: dict[str, str], requires: Sequence[str] = (), **more: Any
    ) -> bytes:
        """Write the index and the trailer, and return the trailer.

        Each of `more` that is not None becomes an entry of the index.
        """
        last = self._placer.finish()
        entries = self._tables.entries(slice(None), slice(0, len(self._tables.codec)))
        features = list(requires)
        # A reader that ignored the outline would give fields their defaults.
        if OUTLINE_KEY in metadata:
            features.append(OUTLINE_KEY)
        if "base" in entries and tuple in map(type, entries["base"]["tensors"]):
            features.append(PREDICTIONS)
        fields = {
            "requires": features,
            "metadata": dict(sorted(metadata.items())),
            **entries,
            "tree": packed_tree,
            **{key: value for key, value in more.items() if value is not None},
        }
        if blocks := self._tables.blocks[:_MOST_BLOCK_TABLES]:
            fields["blocks"] = blocks
        index = self._pack(fields)
        limits.INDEX_BYTES.check(len(index), "the checkpoint (store large values as tensors)")
        trailer = framing.trailer(self._sink.position + sum(map(len, last)), index)
        self._sink.write_all([*last, index, trailer])
        return trailer


def write(content: Content, sink: Sink, workers: Workers) -> bytes:
    writer = HptWriter(sink, workers, [content.base] if content.base else [])
    settings, default = content.settings, content.default
    with gc_paused():
        paths = paths_by_tensor(content.root)
    tensors = zip(paths, map(settings.get, paths, repeat(default)), strict=True)
    numbers = writer.add(tensors, paths, content.placements)
    with gc_paused():
        return writer.finish(
            nodes.pack_tree(content.root, numbers),
            content.metadata,
            safetensors_header=content.safetensors_header,
        )
