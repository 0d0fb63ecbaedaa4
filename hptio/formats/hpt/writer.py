from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hptio import _core
from hptio.checkpoint import StoredTensor
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import MIB, ByteRange, batches, new_record, prefetch
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, tensors_of
from hptio.compress.codecs import DELTA, NONE, UNCHANGED, ChunkCodec
from hptio.compress.settings import Settings
from hptio.formats.common.content import Content
from hptio.formats.hpt import container, nodes
from hptio.formats.hpt.delta import DeltaColumns, delta_names
from hptio.runtime import limits
from hptio.runtime.collector import collector_paused
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Sink
from hptio.tensor import DType
from hptio.tensor.dtype import Shape
from hptio.tensor.frameworks import Framework

CHUNK_BYTES = MIB
# As many as keep a save within 64 MiB.
_THREADS, _THREADS_OVER_A_BASE, _THREADS_WITH_LARGE_TABLES = 8, 4, 2

_Batch = list[ByteRange[StoredTensor]]


class _Chunk(NamedTuple):
    codec: int
    stored: bytes | memoryview
    crc: int
    base_crc: int


@dataclass
class _Columns:
    layout: list[int] = field(default_factory=list)
    offset: list[int] = field(default_factory=list)
    codec: bytearray = field(default_factory=bytearray)
    size: list[int] = field(default_factory=list)
    crc: list[int] = field(default_factory=list)


class HptWriter:
    """Writes tensors as they come, and the index at the end. It keeps no tensor."""

    def __init__(self, sink: Sink, workers: Workers, base: BaseLink | None = None) -> None:
        self._sink, self._workers = sink, workers
        self._columns = _Columns()
        self._delta = base and DeltaColumns(base)
        self._layouts: dict[tuple[DType, Shape, Framework | None, Settings], int] = {}
        self._codecs: list[ChunkCodec] = []
        workers.at_most(_THREADS_OVER_A_BASE if base else _THREADS)
        sink.write(container.preamble())

    def add(
        self,
        tensors: Iterable[tuple[StoredTensor, Settings]],
        names: Mapping[StoredTensor, list[str]],
    ) -> dict[StoredTensor, int]:
        """Write distinct tensors, and return their numbers. Only a delta needs their `names`."""
        columns, delta = self._columns, self._delta
        numbers, counterparts = {}, {}
        for tensor, settings in tensors:
            numbers[tensor] = len(columns.layout)
            columns.layout.append(self._layout_number(tensor, settings))
            columns.offset.append(0)
            if delta and (counterpart := delta.match(tensor, names.get(tensor, ()))):
                counterparts[tensor] = counterpart
        limits.TENSORS.check(len(columns.layout), "the checkpoint")
        self._workers.expect(sum(tensor.nbytes for tensor in numbers))
        prefetch(ByteRange(each, 0, each.nbytes) for each in counterparts.values() if each.nbytes)

        def encode(batch: _Batch, scratch: Scratch) -> tuple[_Batch, list[_Chunk]]:
            chunks = []
            for tensor, start, size in batch:
                chunk_codec = self._codecs[columns.layout[numbers[tensor]]]
                raw, base_crc = tensor.view(start, size, scratch), 0
                if tensor in counterparts:
                    base = counterparts[tensor].view(start, size, scratch)
                    codec, stored = chunk_codec.encode_over(base, raw, start, scratch)
                    base_crc = _core.crc32c(base) if codec in (DELTA, UNCHANGED) else 0
                else:
                    codec, stored = chunk_codec.encode(raw, start, scratch)
                chunks.append(new_record(_Chunk, (codec, stored, _core.crc32c(stored), base_crc)))
            return batch, chunks

        for batch, chunks in self._workers.stream(encode, batches(numbers, CHUNK_BYTES)):
            parts: list[bytes | memoryview] = []
            position = self._sink.position
            for (tensor, start, _), (codec, stored, _, _) in zip(batch, chunks, strict=True):
                if start == 0:
                    if codec == NONE and (padding := -position % container.ALIGNMENT):
                        parts.append(bytes(padding))
                        position += padding
                    columns.offset[numbers[tensor]] = position
                parts.append(stored)
                position += len(stored)
            self._sink.write_all(parts)
            codecs, all_stored, crcs, base_crcs = zip(*chunks, strict=True)
            columns.codec.extend(codecs)
            columns.size += map(len, all_stored)
            columns.crc += crcs
            if delta:
                delta.crc += base_crcs
            self._workers.advance(sum(size for _, _, size in batch))
        return numbers

    def _layout_number(self, tensor: StoredTensor, settings: Settings) -> int:
        number = self._layouts.setdefault(
            (tensor.dtype, tensor.shape, tensor.framework, settings), len(self._layouts)
        )
        if number == len(self._codecs):
            check_shape(tensor.shape, "the checkpoint")
            self._codecs.append(ChunkCodec(tensor.dtype, tensor.shape, settings))
            if self._codecs[number].has_large_tables:
                self._workers.at_most(_THREADS_WITH_LARGE_TABLES)
        return number

    def finish(
        self, packed_tree: Node, metadata: dict[str, str], safetensors_header: bytes | None = None
    ) -> bytes:
        """Returns the trailer."""
        columns = self._columns
        fields = {
            "requires": [],
            "metadata": dict(sorted(metadata.items())),
            "chunk_bytes": CHUNK_BYTES,
            "layouts": [
                {"dtype": dtype.value, "shape": shape, "framework": framework, **settings._asdict()}
                for dtype, shape, framework, settings in self._layouts
            ],
            "tensors": {
                "layout": np.array(columns.layout, "<u4").tobytes(),
                "offset": np.array(columns.offset, "<u8").tobytes(),
            },
            "chunks": {
                "codec": columns.codec,
                "size": np.array(columns.size, "<u4").tobytes(),
                "crc": np.array(columns.crc, "<u4").tobytes(),
            },
            "tree": packed_tree,
        }
        if self._delta and (DELTA in columns.codec or UNCHANGED in columns.codec):
            fields["base"] = self._delta.packed()
        if safetensors_header is not None:
            fields["safetensors_header"] = safetensors_header
        index = nodes.dumps(fields)
        limits.INDEX_BYTES.check(len(index), "the checkpoint (store large values as tensors)")
        trailer = container.trailer(self._sink.position, index)
        self._sink.write_all([index, trailer])
        return trailer


def write(content: Content, sink: Sink, workers: Workers) -> bytes:
    writer = HptWriter(sink, workers, content.base)
    settings, default = content.settings, content.default
    numbers = writer.add(
        ((tensor, settings.get(tensor, default)) for tensor in tensors_of(content.root)),
        delta_names(content.root) if content.base else {},
    )
    with collector_paused():
        return writer.finish(
            nodes.pack_tree(content.root, numbers), content.metadata, content.safetensors_header
        )
