from collections.abc import Iterable, Mapping
from typing import Any

from hptio import _core
from hptio.checkpoint import StoredTensor
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import MIB, ByteRange, batches, new_record, prefetch
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, Path, paths_by_tensor
from hptio.compress.codecs import DELTA, SHARED, UNCHANGED, ChunkCodec
from hptio.compress.settings import Settings
from hptio.formats.common.content import Content
from hptio.formats.hpt import container, nodes
from hptio.formats.hpt.catalogue import Catalogue, Kind
from hptio.formats.hpt.delta import DeltaColumns
from hptio.formats.hpt.placing import Chunk, Placer
from hptio.formats.hpt.shared import Share
from hptio.runtime import limits
from hptio.runtime.collector import collector_paused
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Sink

CHUNK_BYTES = MIB
# As many as keep a save within 64 MiB.
_THREADS, _THREADS_OVER_A_BASE, _THREADS_WITH_LARGE_TABLES = 8, 4, 2

_Batch = list[ByteRange[StoredTensor]]


class HptWriter:
    """Writes tensors as they come, and the index at the end. It keeps no tensor."""

    def __init__(self, sink: Sink, workers: Workers, base: BaseLink | None = None) -> None:
        self._sink, self._workers = sink, workers
        self._catalogue = Catalogue(CHUNK_BYTES, DeltaColumns(base) if base else None)
        self._kinds: dict[tuple[Any, ...], int] = {}
        self._codecs: list[ChunkCodec] = []
        workers.at_most(_THREADS_OVER_A_BASE if base else _THREADS)
        sink.write(container.preamble())
        self._placer = Placer(sink, self._catalogue)

    def add(
        self,
        tensors: Iterable[tuple[StoredTensor, Settings]],
        paths: Mapping[StoredTensor, list[Path]],
        shares: Mapping[StoredTensor, Share] = {},
    ) -> dict[StoredTensor, int]:
        """Write distinct tensors, and return their numbers. Those in `shares` take no room."""
        catalogue, delta = self._catalogue, self._catalogue.delta
        numbers, counterparts = {}, {}
        for tensor, settings in tensors:
            numbers[tensor] = len(catalogue.kind)
            catalogue.kind.append(self._kind_number(tensor, settings))
            catalogue.offset.append(0)
            catalogue.paths.append(own := paths.get(tensor, []))
            if delta and (counterpart := delta.match(tensor, () if tensor in shares else own)):
                counterparts[tensor] = counterpart
        catalogue.shares |= {numbers[tensor]: share for tensor, share in shares.items()}
        limits.TENSORS.check(len(catalogue.kind), "the checkpoint")
        self._workers.expect(sum(tensor.nbytes for tensor in numbers))
        prefetch(ByteRange(each, 0, each.nbytes) for each in counterparts.values() if each.nbytes)

        def encode(batch: _Batch, scratch: Scratch) -> tuple[_Batch, list[Chunk]]:
            chunks = []
            for tensor, start, size in batch:
                chunk_codec = self._codecs[catalogue.kind[number := numbers[tensor]]]
                raw, base_crc = tensor.view(start, size, scratch), 0
                stored: bytes | memoryview
                if tensor in shares:
                    codec, stored = SHARED, b""
                elif tensor in counterparts:
                    base = counterparts[tensor].view(start, size, scratch)
                    codec, stored = chunk_codec.encode_over(base, raw, start, scratch)
                    base_crc = _core.crc32c(base) if codec in (DELTA, UNCHANGED) else 0
                else:
                    codec, stored = chunk_codec.encode(raw, start, scratch)
                crc = _core.crc32c(raw if codec == SHARED else stored)
                fields = number, tensor.nbytes, start, codec, stored, crc, base_crc
                chunks.append(new_record(Chunk, fields))
            return batch, chunks

        for batch, chunks in self._workers.stream(encode, batches(numbers, CHUNK_BYTES)):
            self._placer.place(chunks)
            self._workers.advance(sum(size for _, _, size in batch))
        return numbers

    @property
    def needs_base(self) -> bool:
        return DELTA in self._catalogue.codec or UNCHANGED in self._catalogue.codec

    def _kind_number(self, tensor: StoredTensor, settings: Settings) -> int:
        kind = tensor.dtype, tensor.shape, tensor.framework, settings
        number = self._kinds.setdefault(kind, len(self._kinds))
        if number == len(self._codecs):
            check_shape(tensor.shape, "the checkpoint")
            self._catalogue.kinds.append(Kind(*kind))
            self._codecs.append(ChunkCodec(tensor.dtype, tensor.shape, settings))
            if self._codecs[number].has_large_tables:
                self._workers.at_most(_THREADS_WITH_LARGE_TABLES)
        return number

    def finish(self, packed_tree: Node, metadata: dict[str, str], **more: Any) -> bytes:
        """Returns the trailer. Of `more`, what is not None goes into the index."""
        self._placer.finish()
        fields = {
            "requires": [],
            "metadata": dict(sorted(metadata.items())),
            **self._catalogue.tables(slice(None), slice(None)),
            "tree": packed_tree,
            **{key: value for key, value in more.items() if value is not None},
        }
        index = nodes.dumps(fields)
        limits.INDEX_BYTES.check(len(index), "the checkpoint (store large values as tensors)")
        trailer = container.trailer(self._sink.position, index)
        self._sink.write_all([index, trailer])
        return trailer


def write(content: Content, sink: Sink, workers: Workers) -> bytes:
    writer = HptWriter(sink, workers, content.base)
    settings, default = content.settings, content.default
    with collector_paused():
        paths = paths_by_tensor(content.root)
    numbers = writer.add(((tensor, settings.get(tensor, default)) for tensor in paths), paths)
    with collector_paused():
        return writer.finish(
            nodes.pack_tree(content.root, numbers),
            content.metadata,
            safetensors_header=content.safetensors_header,
        )
