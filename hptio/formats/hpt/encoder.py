"""Chooses what each tensor of a new file is predicted from, and encodes its chunks over that."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.dependencies import BaseLink
from hptio.checkpoint.ranges import ByteRange, split_ranges, view_ranges
from hptio.checkpoint.tree import Path
from hptio.compress.codecs import (
    QUANTISED,
    SOURCE_DTYPES,
    ChunkCodec,
    EncodedChunks,
    encode_all,
    encode_quantised,
)
from hptio.errors import HptioError
from hptio.formats.common.rearranged import RangeCache
from hptio.formats.hpt import framing
from hptio.formats.hpt.predictions import BlockValues, entry_of, evaluate_entry
from hptio.relatives.counterparts import Placement, address_in_memory, find_counterparts, names_at
from hptio.relatives.duplicates import find_near_duplicates
from hptio.relatives.predictions import Leaf, Prediction, Quantised, ScoredPrediction, leaves_of
from hptio.relatives.samples import MAX_DISTANCE
from hptio.runtime import _core
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor import DType

# A base is used only if it saves this share of the file's size.
_LEAST_SAVING = 0.01

Batch: TypeAlias = list[ByteRange[StoredTensor]]


class _MustNotChange(StoredTensor):
    """Guards a tensor that is read twice: to be stored, and to predict another.

    It raises if the two reads differ, since the other tensor could then never be decoded.
    """

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor, self._crcs = tensor, dict[int, int]()
        self.dtype, self.shape, self.nbytes = tensor.dtype, tensor.shape, tensor.nbytes
        self.framework = tensor.framework

    def check(self, start: int, data: memoryview) -> None:
        for at in range(0, len(data), framing.CHUNK_BYTES):
            crc = _core.crc32c(data[at : at + framing.CHUNK_BYTES])
            if self._crcs.setdefault(start + at, crc) != crc:
                raise HptioError(
                    f"a tensor of shape {self.shape} changed while it was being saved. Pause what "
                    "changes it, or use save_async, which copies it first"
                )

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self._tensor.read_into(start, out, scratch)
        self.check(start, out)


def _compute_prediction(
    node: Prediction, dtype: DType, guards: Mapping[StoredTensor, _MustNotChange], cache: RangeCache
) -> Any:
    tensors = {
        leaf[:2]: guards[leaf.tensor] if leaf.base is None else leaf.tensor
        for leaf in leaves_of(node)
    }
    return evaluate_entry(entry_of(node, int), dtype, lambda *leaf: tensors[leaf[:2]], cache)


def _encode_blocks(
    values: BlockValues, raw: memoryview, start: int, scratch: Scratch
) -> EncodedChunks:
    stored, raw_crcs = list[bytes | memoryview](), array("I")
    for at in range(0, len(raw), framing.CHUNK_BYTES):
        chunk = raw[at : at + framing.CHUNK_BYTES]
        with scratch.borrowed():
            source = values.for_chunk(start + at, len(chunk), scratch)
            stored.append(bytes(encode_quantised(values.kind, chunk, *source, scratch)))
        raw_crcs.append(_core.crc32c(chunk))
    crcs = array("I", map(_core.crc32c, stored))
    return EncodedChunks(stored, bytearray([QUANTISED]) * len(stored), crcs, raw_crcs)


def _with_quantiser(tensor: StoredTensor, node: Prediction) -> Prediction:
    """Add quantisation to a prediction, if it predicts GGUF blocks from plain values."""
    sources = [leaf.tensor for leaf in leaves_of(node)]
    if not tensor.expanded or sources[0].expanded:
        return node
    first, *others = {each.dtype for each in sources}
    dtype = first if first in SOURCE_DTYPES and not others else DType.float32
    return Quantised(node, tensor.expanded.meta.algo, dtype)


class PredictingEncoder:
    """Encodes ranges of tensors, each over its prediction if it has one."""

    def __init__(
        self,
        codecs: Mapping[StoredTensor, ChunkCodec],
        matches: Mapping[StoredTensor, ScoredPrediction],
    ) -> None:
        self._codecs = codecs
        self.predictions = {t: _with_quantiser(t, each.prediction) for t, each in matches.items()}
        self.counterparts: dict[StoredTensor, StoredTensor] = {}
        self._blocks: dict[StoredTensor, BlockValues] = {}
        leaves = (leaf for node in self.predictions.values() for leaf in leaves_of(node))
        self._guards = {
            leaf.tensor: _MustNotChange(leaf.tensor) for leaf in leaves if leaf.base is None
        }
        cache = RangeCache()
        for tensor, node in self.predictions.items():
            if not isinstance(node, Quantised):
                self.counterparts[tensor] = _compute_prediction(
                    node, tensor.dtype, self._guards, cache
                )
            elif codecs[tensor].settings.algo != "none":
                self._blocks[tensor] = _compute_prediction(node, tensor.dtype, self._guards, cache)

    def _encode_values(
        self, batch: Batch, raws: list[memoryview], scratch: Scratch
    ) -> EncodedChunks:
        known, (tensors, starts, _) = self.counterparts, zip(*batch, strict=True)
        over = [each._replace(tensor=known[each.tensor]) for each in batch if each[0] in known]
        found = iter(view_ranges(over, scratch))
        bases = [next(found) if tensor in known else b"" for tensor in tensors]
        codecs = list(map(self._codecs.__getitem__, tensors))
        return encode_all(codecs, raws, bases, starts, framing.CHUNK_BYTES, scratch)

    def encode(self, batch: Batch, raws: list[memoryview], scratch: Scratch) -> EncodedChunks:
        """Encode the ranges in `batch`, whose bytes are `raws`."""
        if self._guards:
            for number, (tensor, start, size) in enumerate(batch):
                if guard := self._guards.get(tensor):
                    # A copy, so that the bytes that are checked are those that are stored.
                    copy = scratch.take(size)
                    copy[:] = raws[number]
                    guard.check(start, copy)
                    raws[number] = copy
        if not self._blocks:
            return self._encode_values(batch, raws, scratch)
        encoded = EncodedChunks()
        for each, raw in zip(batch, raws, strict=True):
            values = self._blocks.get(each.tensor)
            candidates = [_encode_blocks(values, raw, each.start, scratch)] if values else []
            if not candidates or candidates[0].nbytes > len(raw) // 2:
                candidates.insert(0, self._encode_values([each], [raw], scratch))
            encoded.extend(min(candidates, key=lambda candidate: candidate.nbytes))
        return encoded


def _is_base_worthwhile(
    tensors: list[StoredTensor], over: PredictingEncoder, alone: PredictingEncoder, workers: Workers
) -> bool:
    """Tell whether a delta saves enough to be worth its need for another file.

    Chunks are encoded with and without the base only until that is certain, which for a fine-tune
    is soon.
    """
    using_base = {t for t, node in over.predictions.items() if alone.predictions.get(t) != node}

    def measure(batch: Batch, scratch: Scratch) -> tuple[int, int, int]:
        """Give a batch's raw size, its stored size without the base, and what the base saves."""
        raws = view_ranges(batch, scratch)
        encoders = (alone, over) if batch[0].tensor in using_base else (alone,)
        sizes = [encoder.encode(batch, raws, scratch).nbytes for encoder in encoders]
        return sum(each.size for each in batch), sizes[0], sizes[0] - sizes[-1]

    # What is not yet measured counts as raw, and the tensors that can save nothing come last.
    whole, saved = sum(tensor.nbytes for tensor in tensors), 0
    order = sorted(tensors, key=lambda tensor: tensor not in using_base) if using_base else []
    step = framing.CHUNK_BYTES
    for raw, stored, saving in workers.stream(measure, split_ranges(order, step, True, step)):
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
) -> PredictingEncoder:
    """Make an encoder that predicts each tensor from its nearest match.

    That match is in the file itself, or in one of the bases, if those save enough.
    """
    # An uncompressed tensor is meant to lie in the file as it does in memory.
    compressed = {t: n for t, n in numbers.items() if codecs[t].settings.algo != "none"}
    within = find_near_duplicates(compressed, workers)
    alone = PredictingEncoder(codecs, within)
    if not bases:
        return alone
    stored = {tensor.blocks or tensor: each for tensor, each in paths.items()}
    names = {Leaf(None, n, t): names_at(stored.get(t, ())) for t, n in numbers.items() if t.nbytes}
    found = find_counterparts(names, placements, bases, workers)
    for leaf in (leaf for match in found.values() for leaf in leaves_of(match.prediction)):
        bases[leaf.base or 0].has_counterparts = True

    def is_better(tensor: StoredTensor, match: ScoredPrediction) -> bool:
        if tensor not in within or match.distance < within[tensor].distance:
            return True
        # Prefer a base in memory, since whoever patches that may hold only some of the tensors.
        is_in_memory = address_in_memory(next(leaves_of(match.prediction)).tensor) is not None
        return is_in_memory and match.distance < MAX_DISTANCE

    nearer = {tensor: match for tensor, match in found.items() if is_better(tensor, match)}
    over = PredictingEncoder(codecs, within | nearer)
    return over if _is_base_worthwhile(list(numbers), over, alone, workers) else alone
