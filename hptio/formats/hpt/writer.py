from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import MIB, ByteRange, batches, prefetch, views
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, Path, paths_by_tensor
from hptio.compress.codecs import ChunkCodec
from hptio.compress.settings import Settings
from hptio.formats.common.content import Content
from hptio.formats.common.flat import OUTLINE_KEY
from hptio.formats.hpt import container, nodes
from hptio.formats.hpt.catalogue import Catalogue, layout_entry
from hptio.formats.hpt.delta import DeltaColumns
from hptio.formats.hpt.placing import EncodedBatch, Placer
from hptio.formats.hpt.predicting import Batch, choose_encoder
from hptio.formats.hpt.predictions import PREDICTIONS
from hptio.relatives.counterparts import Placement
from hptio.runtime import limits
from hptio.runtime.collector import collector_paused
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Sink

_LARGE_TABLE_BYTES = 15 * MIB
# They take at most a third of the room that an index may have.
_MOST_BLOCK_TABLES = 120_000


class HptWriter:
    """Writes tensors as they come, and the index at the end. It keeps no tensor."""

    def __init__(self, sink: Sink, workers: Workers, bases: Sequence[BaseLink] = ()) -> None:
        self._sink, self._workers = sink, workers
        self._catalogue = Catalogue(container.CHUNK_BYTES, DeltaColumns(bases))
        self._layouts: dict[tuple[Any, ...], int] = {}
        self._codecs: list[ChunkCodec] = []
        self._has_large_tables = False
        sink.write(container.preamble())
        self._pack = nodes.packer()
        self._placer = Placer(sink.position, self._catalogue, self._pack)

    def add(
        self,
        tensors: Iterable[tuple[StoredTensor, Settings]],
        paths: Mapping[StoredTensor, list[Path]],
        placements: Mapping[StoredTensor, Placement] = {},
    ) -> dict[StoredTensor, int]:
        """Write distinct tensors, and return their numbers. With a base, all must come at once."""
        catalogue, delta = self._catalogue, self._catalogue.delta
        numbers, codecs, layouts = {}, {}, self._layouts
        for number, (tensor, settings) in enumerate(tensors, len(catalogue.layout)):
            kind = tensor.dtype, tensor.shape, tensor.framework, settings
            if (layout := layouts.get(kind)) is None:
                layout = layouts[kind] = self._add_layout(tensor, settings)
            catalogue.layout.append(layout)
            numbers[tensor], codecs[tensor] = number, self._codecs[layout]
        catalogue.offset += [0] * len(numbers)
        catalogue.paths += map(paths.get, numbers, repeat([]))
        limits.TENSORS.check(len(catalogue.layout), "the checkpoint")
        encoder = choose_encoder(numbers, codecs, paths, placements, delta.links, self._workers)
        for tensor, prediction in encoder.predictions.items():
            delta.add(numbers[tensor], tensor, prediction)
        self._workers.expect(nbytes := sum([tensor.nbytes for tensor in numbers]))
        if encoder.counterparts:
            prefetch(ByteRange(each, 0, each.nbytes) for each in encoder.counterparts.values())

        def encode(batch: Batch, scratch: Scratch) -> EncodedBatch:
            encoded = encoder.encode(batch, raws := views(batch, scratch), scratch)
            self._workers.advance(sum(map(len, raws)))
            return EncodedBatch(batch, [numbers[each[0]] for each in batch], encoded)

        # Each raw byte needs room to be read into, to be encoded into, and perhaps for its base.
        copies = 2 + bool(encoder.predictions) + self._sink.copies
        tables = _LARGE_TABLE_BYTES * self._has_large_tables
        step = catalogue.chunk_bytes
        size = self._workers.batch_bytes(nbytes, step, copies, tables)
        cut = batches(numbers, size - size % step, gathered=size)
        self._sink.write_batches(cut, encode, self._placer.place, self._workers, copies * size)
        return numbers

    @property
    def needed_bases(self) -> list[BaseLink]:
        return self._catalogue.delta.needed

    def _add_layout(self, tensor: StoredTensor, settings: Settings) -> int:
        check_shape(tensor.shape, "the checkpoint")
        self._catalogue.layouts.append(layout_entry(tensor, settings))
        self._codecs.append(codec := ChunkCodec(tensor.dtype, tensor.shape, settings))
        self._has_large_tables |= codec.has_large_tables
        return len(self._codecs) - 1

    def finish(
        self, packed_tree: Node, metadata: dict[str, str], requires: Sequence[str] = (), **more: Any
    ) -> bytes:
        """Returns the trailer. Of `more`, what is not None goes into the index."""
        last = self._placer.finish()
        tables = self._catalogue.tables(slice(None), slice(0, len(self._catalogue.codec)))
        features = list(requires)
        # A release that passed over an outline would give fields their defaults.
        if OUTLINE_KEY in metadata:
            features.append(OUTLINE_KEY)
        if "base" in tables and tuple in map(type, tables["base"]["tensors"]):
            features.append(PREDICTIONS)
        fields = {
            "requires": features,
            "metadata": dict(sorted(metadata.items())),
            **tables,
            "tree": packed_tree,
            **{key: value for key, value in more.items() if value is not None},
        }
        if blocks := self._catalogue.blocks[:_MOST_BLOCK_TABLES]:
            fields["blocks"] = blocks
        index = self._pack(fields)
        limits.INDEX_BYTES.check(len(index), "the checkpoint (store large values as tensors)")
        trailer = container.trailer(self._sink.position + sum(map(len, last)), index)
        self._sink.write_all([*last, index, trailer])
        return trailer


def write(content: Content, sink: Sink, workers: Workers) -> bytes:
    writer = HptWriter(sink, workers, [content.base] if content.base else [])
    settings, default = content.settings, content.default
    with collector_paused():
        paths = paths_by_tensor(content.root)
    tensors = zip(paths, map(settings.get, paths, repeat(default)), strict=True)
    numbers = writer.add(tensors, paths, content.placements)
    with collector_paused():
        return writer.finish(
            nodes.pack_tree(content.root, numbers),
            content.metadata,
            safetensors_header=content.safetensors_header,
        )
