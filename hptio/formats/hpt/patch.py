"""A delta that is read into the memory of its own base."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from hptio import _core
from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import TASK_BYTES, ByteRange, Piece, batches, read_pieces
from hptio.formats.hpt.chunks import DECODINGS, Chunks, Request
from hptio.formats.hpt.tensor import HptTensor
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.fetch import AS_STORED

_Wanted = list[tuple[HptTensor, Request]]


def bases_of(tensor: HptTensor) -> list[StoredTensor]:
    """The tensors that reading it would read. Raises if one is missing or does not fit."""
    if not (chunks := tensor._chunks).lenders:
        return []
    numbers = tensor._numbers
    codecs = chunks.codec[numbers.start : numbers.stop]
    leaning = {
        each: codecs.index(codec) for codec, each in chunks.lenders.items() if codec in codecs
    }
    return [lender.counterpart(tensor, numbers[at]) for lender, at in leaning.items()]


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
        chunks = tensor._chunks
        for number, part in _chunks_in(tensor, start, size):
            if lender := chunks.lenders.get(chunks.codec[number]):
                at, length = start + part.start, part.stop - part.start
                with scratch.borrowed():
                    found = lender.counterpart(tensor, number).view(at, length, scratch)
                    if _core.crc32c(found) != lender.crc[number]:
                        what = f"other values in the {length:,} bytes from {at:,}"
                        raise lender.mismatch(number, what)
            if stored := chunks.size[number]:
                wanted.append((tensor, _request(chunks, number, AS_STORED, scratch.take(stored))))
    _fetch(wanted, scratch)


def check(tensors: Iterable[HptTensor], workers: Workers) -> None:
    """Every checksum that reading them would check, their bases' too, with nothing decoded."""
    workers.run(_check, batches(tensors, TASK_BYTES, exact=False))


class Patch(StoredTensor):
    """A tensor that has passed `check`, and whose only base is its target, at `address`.

    A read straight into that memory touches only what has changed, so it must happen only once.
    """

    __slots__ = ("_address", "_tensor", "inputs")

    def __init__(self, tensor: HptTensor, address: int) -> None:
        self._tensor, self._address, self.inputs = tensor, address, (tensor,)
        self.dtype, self.shape, self.nbytes = tensor.dtype, tensor.shape, tensor.nbytes
        self.framework = tensor.framework

    @property
    def granule(self) -> int:
        return self._tensor.granule

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self.read_pieces([Piece(self, start, out)], scratch)

    def _is_in_place(self, start: int, out: memoryview) -> bool:
        step, end = self.granule, start + len(out)
        is_whole = not start % step and (not end % step or end == self.nbytes)
        return is_whole and _core.address(out) == self._address + start

    @classmethod
    def read_pieces(cls, pieces: Sequence[Piece[Any]], scratch: Scratch) -> None:
        wanted: _Wanted = []
        plain = []
        for patch, start, out in pieces:
            tensor, chunks = patch._tensor, patch._tensor._chunks
            if not patch._is_in_place(start, out):
                plain.append(Piece(tensor, start, out))
                continue
            for number, part in _chunks_in(tensor, start, len(out)):
                if (codec := chunks.codec[number]) not in chunks.lenders:
                    plain.append(Piece(tensor, start + part.start, out[part]))
                elif chunks.size[number]:
                    wanted.append((tensor, _request(chunks, number, DECODINGS[codec], out[part])))
        _fetch(wanted, scratch)
        read_pieces(plain, scratch)
