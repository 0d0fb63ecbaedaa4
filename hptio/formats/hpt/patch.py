"""Applies a delta in place, to memory that holds its base."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import cast

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import TASK_BYTES, ByteRange, ReadRequest, batch_ranges, read_requests
from hptio.compress.codecs import PREDICTED, SHARED
from hptio.formats.hpt.chunks import DECODINGS, Chunk, ChunkTable, Request
from hptio.formats.hpt.tensor import HptTensor
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.fetch import AS_STORED


def bases_of(tensor: HptTensor) -> list[tuple[StoredTensor, bool]]:
    """Give each tensor that reading this one would read, and whether it is used unchanged.

    Raises if one is missing or does not fit.
    """
    chunks = tensor._chunks
    if not chunks.resolvers:
        return []
    found: list[tuple[StoredTensor, bool]] = []
    codecs = chunks.codec[tensor._rows]
    if SHARED in codecs:
        number = tensor._first + codecs.index(SHARED)
        found.append((chunks.resolvers[SHARED].counterpart(tensor, number), True))
    if chunks.delta and any(codec in codecs for codec in PREDICTED):
        whole = chunks.delta.prediction(tensor, tensor._first)
        for each in chunks.delta.sources(tensor, tensor._first):
            found.append((each, each is whole and each.shape == tensor.shape))
    return found


def _by_file(batch: list[ByteRange[HptTensor]]) -> Iterator[tuple[ChunkTable, Iterator[Chunk]]]:
    """Yield the chunks that hold a batch of ranges, grouped by their chunk table."""
    for chunks, ranges in groupby(batch, lambda each: each.tensor._chunks):
        yield chunks, (c for tensor, start, size in ranges for c in tensor._walk(start, size))


def _check_batch(batch: list[ByteRange[HptTensor]], scratch: Scratch) -> None:
    for chunks, wanted in _by_file(batch):
        requests: list[Request] = []
        for chunk in wanted:
            if chunk.resolver:
                with scratch.borrowed():
                    chunk.check_base(chunk.base.tensor.view(chunk.start, chunk.size, scratch))
            if chunk.stored:
                requests.append((chunk, AS_STORED, scratch.take(chunk.stored)))
        chunks.fetch(requests, scratch)


def verify_stored(tensors: Iterable[HptTensor], workers: Workers) -> None:
    """Compare every checksum of the tensors and their bases, and decode nothing."""
    workers.run(_check_batch, batch_ranges(tensors, TASK_BYTES, exact=False))


def patch(memory: Mapping[HptTensor, memoryview], workers: Workers) -> None:
    """Turn each tensor's base into the tensor. The bases must have passed `verify_stored`."""

    def apply(batch: list[ByteRange[HptTensor]], scratch: Scratch) -> None:
        for chunks, wanted in _by_file(batch):
            requests: list[Request] = []
            whole = []
            for chunk in wanted:
                out = memory[cast(HptTensor, chunk.tensor)][chunk.start : chunk.start + chunk.size]
                if not chunk.resolver:
                    whole.append(ReadRequest(chunk.tensor, chunk.start, out))
                elif chunk.stored:
                    requests.append((chunk, DECODINGS[chunk.codec], out))
            chunks.fetch(requests, scratch)
            read_requests(whole, scratch)
        workers.advance(sum([each.size for each in batch]))

    workers.expect(sum([tensor.nbytes for tensor in memory]))
    workers.run(apply, batch_ranges(memory, TASK_BYTES, exact=False))
