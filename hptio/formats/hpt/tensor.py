"""Reading a tensor's chunks: fetch, check, decode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hptio import _core
from hptio.checkpoint import StoredTensor, TensorMeta
from hptio.checkpoint.tree import Node, dotted, leaves
from hptio.compress.codecs import NONE, ChunkCodec, DecodeError
from hptio.errors import CorruptError
from hptio.runtime.scratch import Scratch
from hptio.storage.source import Source
from hptio.tensor.dtype import Shape
from hptio.tensor.frameworks import Framework

# From this size on a chunk gets a request of its own; below it, neighbours share one.
_LARGE_CHUNK = 128 << 10
_MOST_GAP = 4096


@dataclass
class Chunks:
    """A file's chunk table, by column."""

    source: Source
    verify: bool
    raw_bytes: int
    codec: bytes
    offset: list[int]
    size: list[int]
    crc: list[int]
    #: For naming a damaged tensor.
    root: Node = None


# A chunk's tensor and number, the bytes of it to skip, and where the wanted ones go.
_Request = tuple["HptTensor", int, int, memoryview]


class HptTensor(StoredTensor):
    __slots__ = ("_chunks", "_codec", "_first")

    def __init__(
        self,
        chunks: Chunks,
        codec: ChunkCodec,
        framework: Framework | None,
        shape: Shape,
        nbytes: int,
        first: int,
    ) -> None:
        self._chunks, self._codec, self._first = chunks, codec, first
        self.dtype, self.framework, self.shape, self.nbytes = codec.dtype, framework, shape, nbytes

    @property
    def granule(self) -> int:
        return self._chunks.raw_bytes

    @property
    def _numbers(self) -> range:
        return range(self._first, self._first - (-self.nbytes // self.granule))

    @property
    def meta(self) -> TensorMeta:
        stored_bytes = sum(self._chunks.size[number] for number in self._numbers)
        return TensorMeta(self.shape, self.dtype, self.nbytes, stored_bytes, *self._codec.settings)

    def mapped(self) -> memoryview | None:
        chunks = self._chunks
        if (
            not self.nbytes
            or self._codec.swaps
            or any(chunks.codec[n] != NONE for n in self._numbers)
        ):
            return None
        view = chunks.source.mapped(chunks.offset[self._first], self.nbytes)
        if view and chunks.verify:
            for number, start in zip(
                self._numbers, range(0, self.nbytes, self.granule), strict=True
            ):
                self._check(number, view[start : start + self.granule])
        return view

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self.read_pieces([(self, start, out)], scratch)

    @classmethod
    def read_pieces(cls, pieces: Sequence[Any], scratch: Scratch) -> None:
        for chunks, begin, end, requests in _runs(pieces):
            with scratch.borrowed():
                tensor, number, _, out = requests[0]
                if chunks.codec[number] == NONE and end - begin == len(out):
                    chunks.source.read_into(begin, out)
                    tensor._decode(requests[0], out, scratch)
                    continue
                run = scratch.take(end - begin)
                chunks.source.read_into(begin, run)
                offsets, sizes = chunks.offset, chunks.size
                for request in requests:
                    at = offsets[request[1]] - begin
                    request[0]._decode(request, run[at : at + sizes[request[1]]], scratch)

    def _decode(self, request: _Request, stored: memoryview, scratch: Scratch) -> None:
        _, number, skip, out = request
        chunks = self._chunks
        if chunks.verify:
            self._check(number, stored)
        raw_size = min(chunks.raw_bytes, self.nbytes - (number - self._first) * chunks.raw_bytes)
        raw = out if len(out) == raw_size else scratch.take(raw_size)
        try:
            self._codec.decode(chunks.codec[number], stored, raw)
        except DecodeError as error:
            raise self._damaged(number, f"does not decode: {error}") from error
        if raw is not out:
            out[:] = raw[skip : skip + len(out)]

    def _check(self, number: int, stored: memoryview) -> None:
        expected, found = self._chunks.crc[number], _core.crc32c(stored)
        if found != expected:
            raise self._damaged(number, f"has the checksum {found:08x}, not {expected:08x}")

    def _damaged(self, number: int, what: str) -> CorruptError:
        chunks = self._chunks
        names = [dotted(path) for path, leaf in leaves(chunks.root) if leaf is self]
        return CorruptError(
            f"{chunks.source.name}: tensor {' = '.join(map(repr, names))} is damaged: its chunk at "
            f"byte {chunks.offset[number]:,} {what}. Restore the file from another copy",
            names,
        )


def _runs(
    pieces: Sequence[tuple[HptTensor, int, memoryview]],
) -> Iterator[tuple[Chunks, int, int, list[_Request]]]:
    """The chunks under the pieces, in runs that one request fetches, with the run's byte range."""
    requests: list[_Request] = []
    current, begin, end = pieces[0][0]._chunks, 0, 0
    for tensor, start, rest in pieces:
        chunks = tensor._chunks
        index, skip = divmod(start, chunks.raw_bytes)
        number = tensor._first + index
        while rest:
            out, rest = rest[: chunks.raw_bytes - skip], rest[chunks.raw_bytes - skip :]
            offset, size = chunks.offset[number], chunks.size[number]
            joins = chunks is current and 0 <= offset - end <= _MOST_GAP and size < _LARGE_CHUNK
            if requests and not (joins and end - begin < _LARGE_CHUNK):
                yield current, begin, end, requests
                requests = []
            if not requests:
                current, begin = chunks, offset
            requests.append((tensor, number, skip, out))
            end = offset + size
            number, skip = number + 1, 0
    if requests:
        yield current, begin, end, requests
