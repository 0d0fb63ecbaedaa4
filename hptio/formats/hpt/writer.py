from collections.abc import Iterable, Mapping
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import MIB, ByteRange, batches, cut_up, prefetch, views
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, Path, paths_by_tensor
from hptio.compress.codecs import OVER_BASE, SHARED, ChunkCodec, Encoded, encode_all
from hptio.compress.settings import Settings
from hptio.formats.common.content import Content
from hptio.formats.common.flat import OUTLINE_KEY
from hptio.formats.hpt import container, nodes
from hptio.formats.hpt.catalogue import Catalogue, layout_entry
from hptio.formats.hpt.delta import DeltaColumns
from hptio.formats.hpt.placing import Placer, Run
from hptio.runtime import limits
from hptio.runtime.collector import collector_paused
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Sink

CHUNK_BYTES = MIB
_LARGE_TABLE_BYTES = 15 * MIB
_LEAST_SAVING = 0.01

_Batch = list[ByteRange[StoredTensor]]


def _as_shared(unchanged: Encoded) -> Encoded:
    zeros = unchanged.sizes
    return Encoded(
        [b""], bytes([SHARED]) * len(unchanged.codecs), zeros, unchanged.base_crcs, zeros
    )


def _base_pays(
    codecs: Mapping[StoredTensor, ChunkCodec],
    counterparts: Mapping[StoredTensor, StoredTensor],
    workers: Workers,
) -> bool:
    """Whether a delta saves enough to be worth its need for another file.

    Chunks are encoded both ways only until that is certain, which for a fine-tune is soon.
    """

    def measure(batch: _Batch, scratch: Scratch) -> tuple[int, int, int]:
        """Its raw size, its stored size without the base, and what the base saves."""
        pairs = list(zip(batch, views(batch, scratch), strict=True))
        over = [r._replace(tensor=counterparts[r.tensor]) for r in batch if r[0] in counterparts]
        bases, chosen = iter(views(over, scratch)), [codecs[each.tensor] for each in batch]
        sizes = []
        for has_base in (False, True) if over else (False,):
            jobs = [
                codecs[tensor].job(
                    raw, start, next(bases) if has_base and tensor in counterparts else b""
                )
                for (tensor, start, _), raw in pairs
            ]
            encoded = encode_all(chosen, jobs, CHUNK_BYTES, scratch)
            sizes.append(sum(len(part) for each in encoded for part in each.stored))
        return sum(each.size for each in batch), sizes[0], sizes[0] - sizes[-1]

    # What is not yet measured counts as raw, and the tensors that can save nothing come last.
    whole, saved = sum(tensor.nbytes for tensor in codecs), 0
    order = sorted(codecs, key=lambda tensor: tensor not in counterparts) if counterparts else []
    cut = cut_up(order, CHUNK_BYTES, True, CHUNK_BYTES)
    for raw, stored, saving in workers.stream(measure, cut):
        whole, saved = whole - raw + stored, saved + saving
        if saved and saved >= _LEAST_SAVING * whole:
            return True
    return False


class HptWriter:
    """Writes tensors as they come, and the index at the end. It keeps no tensor."""

    def __init__(self, sink: Sink, workers: Workers, base: BaseLink | None = None) -> None:
        self._sink, self._workers = sink, workers
        self._catalogue = Catalogue(CHUNK_BYTES, DeltaColumns(base) if base else None)
        self._layouts: dict[tuple[Any, ...], int] = {}
        self._codecs: list[ChunkCodec] = []
        self._has_large_tables = False
        sink.write(container.preamble())
        self._placer = Placer(sink.position, self._catalogue)

    def add(
        self,
        tensors: Iterable[tuple[StoredTensor, Settings]],
        paths: Mapping[StoredTensor, list[Path]],
        shares: Mapping[StoredTensor, int] = {},
    ) -> dict[StoredTensor, int]:
        """Write distinct tensors, and return their numbers. With a base, all must come at once.

        Those in `shares` take no room: each equals the one at that offset of a packed original.
        """
        catalogue, delta = self._catalogue, self._catalogue.delta
        numbers, counterparts = {}, {}
        for tensor, settings in tensors:
            numbers[tensor] = len(catalogue.layout)
            catalogue.layout.append(self._layout_number(tensor, settings))
            catalogue.offset.append(0)
            catalogue.paths.append(own := paths.get(tensor, []))
            if delta and (counterpart := delta.match(tensor, () if tensor in shares else own)):
                counterparts[tensor] = counterpart
        catalogue.shares |= {numbers[tensor]: share for tensor, share in shares.items()}
        limits.TENSORS.check(len(catalogue.layout), "the checkpoint")
        if delta:
            stored = {
                t: self._codecs[catalogue.layout[n]] for t, n in numbers.items() if t not in shares
            }
            if not _base_pays(stored, counterparts, self._workers):
                catalogue.delta, counterparts = None, {}
        self._workers.expect(nbytes := sum(tensor.nbytes for tensor in numbers))
        prefetch(ByteRange(each, 0, each.nbytes) for each in counterparts.values() if each.nbytes)

        def encode(batch: _Batch, scratch: Scratch) -> Iterable[Run]:
            raws, owners = views(batch, scratch), [numbers[each.tensor] for each in batch]
            codecs = [self._codecs[catalogue.layout[number]] for number in owners]
            over = [
                r._replace(tensor=counterparts[r.tensor]) for r in batch if r[0] in counterparts
            ]
            bases, jobs = iter(views(over, scratch)), []
            for (tensor, start, _), raw, codec in zip(batch, raws, codecs, strict=True):
                # A shared chunk is its own base, which gives just its checksum.
                base = next(bases) if tensor in counterparts else raw if tensor in shares else b""
                jobs.append(codec.job(raw, start, base))
            encoded = encode_all(codecs, jobs, CHUNK_BYTES, scratch)
            if shares:
                pairs = zip(batch, encoded, strict=True)
                encoded = [_as_shared(e) if each.tensor in shares else e for each, e in pairs]
            self._workers.advance(sum(map(len, raws)))
            return zip(owners, batch, encoded, strict=True)

        # Each raw byte needs room to be read into, to be encoded into, and perhaps for its base.
        copies = 2 + bool(counterparts) + self._sink.copies
        tables = _LARGE_TABLE_BYTES * self._has_large_tables
        size = self._workers.batch_bytes(nbytes, CHUNK_BYTES, copies, tables)
        cut = batches(numbers, size - size % CHUNK_BYTES, gathered=size)
        self._sink.write_batches(cut, encode, self._placer.place, self._workers, copies * size)
        return numbers

    @property
    def needs_base(self) -> bool:
        return any(codec in self._catalogue.codec for codec in OVER_BASE)

    def _layout_number(self, tensor: StoredTensor, settings: Settings) -> int:
        layout = tensor.dtype, tensor.shape, tensor.framework, settings
        number = self._layouts.setdefault(layout, len(self._layouts))
        if number == len(self._codecs):
            check_shape(tensor.shape, "the checkpoint")
            self._catalogue.layouts.append(layout_entry(tensor, settings))
            self._codecs.append(ChunkCodec(tensor.dtype, tensor.shape, settings))
            self._has_large_tables |= self._codecs[number].has_large_tables
        return number

    def finish(self, packed_tree: Node, metadata: dict[str, str], **more: Any) -> bytes:
        """Returns the trailer. Of `more`, what is not None goes into the index."""
        last = self._placer.finish()
        fields = {
            # A release that passed over an outline would give its fields their defaults.
            "requires": [OUTLINE_KEY] if OUTLINE_KEY in metadata else [],
            "metadata": dict(sorted(metadata.items())),
            **self._catalogue.tables(slice(None), 0),
            "tree": packed_tree,
            **{key: value for key, value in more.items() if value is not None},
        }
        index = nodes.dumps(fields)
        limits.INDEX_BYTES.check(len(index), "the checkpoint (store large values as tensors)")
        trailer = container.trailer(self._sink.position + sum(map(len, last)), index)
        self._sink.write_all([*last, index, trailer])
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
