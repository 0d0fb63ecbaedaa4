"""Chooses what each tensor of a file is predicted from, and encodes it over that."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import ByteRange, cut_up, views
from hptio.checkpoint.tree import Path
from hptio.compress import quantised
from hptio.compress.codecs import QUANTISED, ChunkCodec, Encoded, encode_all
from hptio.errors import HptioError
from hptio.formats.common.arranged import Cache
from hptio.formats.hpt import container
from hptio.formats.hpt.predictions import BlockValues, counterpart_of, entry_of
from hptio.relatives.counterparts import Placement, address_in_memory, find_counterparts, names_at
from hptio.relatives.predictions import Leaf, Match, Prediction, Quantised, leaves_of
from hptio.relatives.samples import NEAR
from hptio.relatives.within import matches_within
from hptio.runtime import _core
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor import DType

_LEAST_SAVING = 0.01

Batch: TypeAlias = list[ByteRange[StoredTensor]]


class _Steady(StoredTensor):
    """A tensor that is read twice, to be stored and to predict another.

    If it changed in between, the other could never be decoded.
    """

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor, self._crcs = tensor, dict[int, int]()
        self.dtype, self.shape, self.nbytes = tensor.dtype, tensor.shape, tensor.nbytes
        self.framework = tensor.framework

    def check(self, start: int, data: memoryview) -> None:
        for at in range(0, len(data), container.CHUNK_BYTES):
            crc = _core.crc32c(data[at : at + container.CHUNK_BYTES])
            if self._crcs.setdefault(start + at, crc) != crc:
                raise HptioError(
                    f"a tensor of shape {self.shape} changed while it was being saved. Pause what "
                    "changes it, or use save_async, which copies it first"
                )

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self._tensor.read_into(start, out, scratch)
        self.check(start, out)


def _computed(
    node: Prediction, dtype: DType, steady: Mapping[StoredTensor, _Steady], cache: Cache
) -> Any:
    tensors = {
        leaf[:2]: steady[leaf.tensor] if leaf.base is None else leaf.tensor
        for leaf in leaves_of(node)
    }
    return counterpart_of(entry_of(node, int), dtype, lambda *leaf: tensors[leaf[:2]], cache)


def _encode_blocks(values: BlockValues, raw: memoryview, start: int, scratch: Scratch) -> Encoded:
    stored, raw_crcs = list[bytes | memoryview](), array("I")
    for at in range(0, len(raw), container.CHUNK_BYTES):
        chunk = raw[at : at + container.CHUNK_BYTES]
        with scratch.borrowed():
            source = values.for_chunk(start + at, len(chunk), scratch)
            stored.append(bytes(quantised.encode(values.kind, chunk, *source, scratch)))
        raw_crcs.append(_core.crc32c(chunk))
    crcs = array("I", map(_core.crc32c, stored))
    return Encoded(stored, bytearray([QUANTISED]) * len(stored), crcs, raw_crcs)


def _with_quantiser(tensor: StoredTensor, node: Prediction) -> Prediction:
    """Blocks that come from values are predicted from those in their own dtype, if they can be."""
    sources = [leaf.tensor for leaf in leaves_of(node)]
    if not tensor.expanded or sources[0].expanded:
        return node
    first, *others = {each.dtype for each in sources}
    dtype = first if first in quantised.SOURCE_DTYPES and not others else DType.float32
    return Quantised(node, tensor.expanded.meta.algo, dtype)


class Encoder:
    """Encodes ranges of tensors, each over its prediction if it has one."""

    def __init__(
        self, codecs: Mapping[StoredTensor, ChunkCodec], matches: Mapping[StoredTensor, Match]
    ) -> None:
        self._codecs = codecs
        self.predictions = {t: _with_quantiser(t, each.prediction) for t, each in matches.items()}
        self.counterparts: dict[StoredTensor, StoredTensor] = {}
        self._blocks: dict[StoredTensor, BlockValues] = {}
        leaves = (leaf for node in self.predictions.values() for leaf in leaves_of(node))
        self._steady = {leaf.tensor: _Steady(leaf.tensor) for leaf in leaves if leaf.base is None}
        cache = Cache()
        for tensor, node in self.predictions.items():
            if not isinstance(node, Quantised):
                self.counterparts[tensor] = _computed(node, tensor.dtype, self._steady, cache)
            elif codecs[tensor].settings.algo != "none":
                self._blocks[tensor] = _computed(node, tensor.dtype, self._steady, cache)

    def _encode_values(self, batch: Batch, raws: list[memoryview], scratch: Scratch) -> Encoded:
        known, (tensors, starts, _) = self.counterparts, zip(*batch, strict=True)
        over = [each._replace(tensor=known[each.tensor]) for each in batch if each[0] in known]
        found = iter(views(over, scratch))
        bases = [next(found) if tensor in known else b"" for tensor in tensors]
        codecs = list(map(self._codecs.__getitem__, tensors))
        return encode_all(codecs, raws, bases, starts, container.CHUNK_BYTES, scratch)

    def encode(self, batch: Batch, raws: list[memoryview], scratch: Scratch) -> Encoded:
        for number, (tensor, start, size) in enumerate(batch) if self._steady else ():
            if steady := self._steady.get(tensor):
                (copy := scratch.take(size))[:] = raws[number]
                steady.check(start, copy)
                raws[number] = copy
        if not self._blocks:
            return self._encode_values(batch, raws, scratch)
        encoded = Encoded()
        for each, raw in zip(batch, raws, strict=True):
            values = self._blocks.get(each.tensor)
            ways = [_encode_blocks(values, raw, each.start, scratch)] if values else []
            if not ways or ways[0].nbytes > len(raw) // 2:
                ways.insert(0, self._encode_values([each], [raw], scratch))
            encoded.extend(min(ways, key=lambda way: way.nbytes))
        return encoded


def _base_pays(
    tensors: list[StoredTensor], over: Encoder, alone: Encoder, workers: Workers
) -> bool:
    """Whether a delta saves enough to be worth its need for another file.

    Chunks are encoded both ways only until that is certain, which for a fine-tune is soon.
    """
    leaning = {t for t, node in over.predictions.items() if alone.predictions.get(t) != node}

    def measure(batch: Batch, scratch: Scratch) -> tuple[int, int, int]:
        """Its raw size, its stored size without the base, and what the base saves."""
        raws, ways = (
            views(batch, scratch),
            (alone, over) if batch[0].tensor in leaning else (alone,),
        )
        sizes = [way.encode(batch, raws, scratch).nbytes for way in ways]
        return sum(each.size for each in batch), sizes[0], sizes[0] - sizes[-1]

    # What is not yet measured counts as raw, and the tensors that can save nothing come last.
    whole, saved = sum(tensor.nbytes for tensor in tensors), 0
    order = sorted(tensors, key=lambda tensor: tensor not in leaning) if leaning else []
    step = container.CHUNK_BYTES
    for raw, stored, saving in workers.stream(measure, cut_up(order, step, True, step)):
        whole, saved = whole - raw + stored, saved + saving
        if saved and saved >= _LEAST_SAVING * whole:
            return True
    return False


def choose_encoder(
    numbers: Mapping[StoredTensor, int],
    codecs: Mapping[StoredTensor, ChunkCodec],
    paths: Mapping[StoredTensor, list[Path]],
    placements: Mapping[StoredTensor, Placement],
    bases: Sequence[BaseLink],
    workers: Workers,
) -> Encoder:
    """Each tensor gets its nearest relative, in the file itself or in a base that pays."""
    # An uncompressed tensor is meant to lie in the file as it does in memory.
    compressed = {t: n for t, n in numbers.items() if codecs[t].settings.algo != "none"}
    within = matches_within(compressed, workers)
    alone = Encoder(codecs, within)
    if not bases:
        return alone
    stored = {tensor.blocks or tensor: each for tensor, each in paths.items()}
    names = {Leaf(None, n, t): names_at(stored.get(t, ())) for t, n in numbers.items() if t.nbytes}
    found = find_counterparts(names, placements, bases, workers)
    for leaf in (leaf for match in found.values() for leaf in leaves_of(match.prediction)):
        bases[leaf.base or 0].has_counterparts = True

    def is_better(tensor: StoredTensor, match: Match) -> bool:
        # Whoever patches a model in memory may hold only some of its tensors.
        is_in_memory = address_in_memory(next(leaves_of(match.prediction)).tensor) is not None
        return tensor not in within or match.distance < max(
            within[tensor].distance, is_in_memory * NEAR
        )

    nearer = {tensor: match for tensor, match in found.items() if is_better(tensor, match)}
    over = Encoder(codecs, within | nearer)
    return over if _base_pays(list(numbers), over, alone, workers) else alone
