"""A delta that is read into the memory of its own base."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from hptio import _core
from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import TASK_BYTES, ByteRange, Piece, batches, read_pieces
from hptio.compress.codecs import PREDICTED, SHARED
from hptio.formats.hpt.chunks import DECODINGS, Chunks, Request
from hptio.formats.hpt.tensor import HptTensor
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.fetch import AS_STORED

_Wanted = list[tuple[HptTensor, Request]]


def bases_of(tensor: HptTensor) -> list[tuple[StoredTensor, bool]]:
    """The tensors that reading it would read, and whether each is used byte for byte, as it lies.

    Raises if one is missing or does not fit.
    """
    if not (chunks := tensor._chunks).lenders:
        return []
    numbers, found = tensor._numbers, []
    codecs = chunks.codec[numbers.start : numbers.stop]
    if SHARED in codecs:
        found.append(
            (chunks.lenders[SHARED].counterpart(tensor, numbers[codecs.index(SHARED)]), True)
        )
    if chunks.delta and any(codec in codecs for codec in PREDICTED):
        whole = chunks.delta.prediction(tensor, numbers[0])
        for each in chunks.delta.sources(tensor, numbers[0]):
            found.append((each, each is whole and each.shape == tensor.shape))
    return found


def _chunks_in(tensor: HptTensor, start: int, size: int) -> Iterator[tuple[int, slice]]:
    """The number of each, and its place in the range, which must hold whole ones."""
    step = tensor.granule
    for at in range(0, size, step):
        yield tensor._first + (start + at) // step, slice(at, min(at + step, size))


def _request(chunks: Chunks, number: int, how: int, out: memoryview) -> Request:
    return Request(chunks.offset[number], chunks.size[number], chunks.crc[number], how, out)


def _fetch(wanted: _Wanted, scratch: Scratch) -> None:
    for chunks, of_one_file in groupby(wanted, lambda each: each[0]._chunks):
        owners, requests = zip(*of_one_file, strict=True)
        if damage := chunks.fetch(list(requests), scratch):
            raise chunks.damaged(owners[damage[0]], requests[damage[0]].offset, damage[1])


def _check(batch: list[ByteRange[HptTensor]], scratch: Scratch) -> None:
    wanted: _Wanted = []
    for tensor, start, size in batch:
        chunks, bases = tensor._chunks, {}
        for number, part in _chunks_in(tensor, start, size):
            if lender := chunks.lenders.get(chunks.codec[number]):
                if lender not in bases:
                    bases[lender] = lender.counterpart(tensor, number).view(start, size, scratch)
                if _core.crc32c(base := bases[lender][part]) != lender.crc[number]:
                    what = f"other values in the {len(base):,} bytes from {start + part.start:,}"
                    raise lender.mismatch(number, what)
            if stored := chunks.size[number]:
                wanted.append((tensor, _request(chunks, number, AS_STORED, scratch.take(stored))))
    _fetch(wanted, scratch)


def check(tensors: Iterable[HptTensor], workers: Workers) -> None:
    """Every checksum that reading them would check, their bases' too, with nothing decoded."""
    workers.run(_check, batches(tensors, TASK_BYTES, exact=False))


def patch(memory: Mapping[HptTensor, memoryview], workers: Workers) -> None:
    """Turn each tensor's base, which has passed `check`, into the tensor. Nothing checks again."""

    def apply(batch: list[ByteRange[HptTensor]], scratch: Scratch) -> None:
        wanted: _Wanted = []
        whole = []
        for tensor, start, size in batch:
            chunks, out = tensor._chunks, memory[tensor][start : start + size]
            for number, part in _chunks_in(tensor, start, size):
                if (codec := chunks.codec[number]) not in chunks.lenders:
                    whole.append(Piece(tensor, start + part.start, out[part]))
                elif chunks.size[number]:
                    wanted.append((tensor, _request(chunks, number, DECODINGS[codec], out[part])))
        _fetch(wanted, scratch)
        read_pieces(whole, scratch)
        workers.advance(sum([each.size for each in batch]))

    workers.expect(sum([tensor.nbytes for tensor in memory]))
    workers.run(apply, batches(memory, TASK_BYTES, exact=False))
