"""Reading a tensor's chunks: fetch, check, decode."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from hptio import _core
from hptio.checkpoint import StoredTensor, TensorMeta
from hptio.checkpoint.tree import Node, dotted, leaves
from hptio.compress.codecs import DELTA, NONE, UNCHANGED, WEIGHTS, ChunkCodec, DecodeError
from hptio.errors import BaseMismatchError, CorruptError
from hptio.formats.hpt.delta import Delta
from hptio.runtime.scratch import Scratch
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source
from hptio.tensor.dtype import DType, Shape
from hptio.tensor.frameworks import Framework

_MOST_GAP = 4096

# For the core: offset, stored size, checksum, how to decode, and where to.
_Request: TypeAlias = tuple[int, int, int | None, int, memoryview]
_AS_STORED = 0
# The codecs whose chunks the core gives decoded, and how it is asked to.
_DECODINGS = {WEIGHTS: 1, DELTA: 2, UNCHANGED: _AS_STORED}


class Layout(NamedTuple):
    """What tensors of one kind and shape have in common."""

    dtype: DType
    shape: Shape
    nbytes: int
    framework: Framework | None
    codec: ChunkCodec


@dataclass(eq=False)
class Chunks:
    """A file's chunk table, by column."""

    source: Source
    raw_bytes: int
    codec: bytes
    offset: list[int]
    size: list[int]
    #: None where checksums are not to be verified.
    crc: Sequence[int | None]
    delta: Delta | None
    #: For naming a damaged tensor.
    root: Node = None

    @cached_property
    def names(self) -> dict[StoredTensor, list[str]]:
        names: dict[StoredTensor, list[str]] = {}
        for path, leaf in leaves(self.root):
            if isinstance(leaf, StoredTensor):
                names.setdefault(leaf, []).append(dotted(path))
        return names

    def close(self) -> None:
        self.source.close()
        # The tensors refer to this table, and with that cycle gone they are freed at once.
        self.root = None
        vars(self).pop("names", None)

    def fetch(self, requests: list[_Request], scratch: Scratch) -> tuple[int, str] | None:
        """Returns the first damaged request and what is wrong with it."""
        if (descriptor := self.source.descriptor) is not None:
            return _core.fetch_chunks(descriptor, requests)
        for first, run in _runs(requests):
            begin, end = run[0][0], run[-1][0] + run[-1][1]
            with scratch.borrowed():
                if damage := _core.fetch_chunks(
                    (begin, self.source.view(begin, end - begin, scratch)), run
                ):
                    return first + damage[0], damage[1]
        return None


def _runs(requests: list[_Request]) -> Iterator[tuple[int, list[_Request]]]:
    first = 0
    for number, (offset, size, *_) in enumerate(requests, 1):
        if number == len(requests) or not 0 <= requests[number][0] - offset - size <= _MOST_GAP:
            yield first, requests[first:number]
            first = number


class _Unfinished(NamedTuple):
    """A chunk that the core cannot put in place by itself: other codecs, swaps, or only a part."""

    tensor: "HptTensor"
    number: int
    fetched: memoryview
    raw_size: int
    skip: int
    out: memoryview

    def finish(self, scratch: Scratch) -> None:
        tensor, number, raw, raw_size, skip, out = self
        codec = tensor._chunks.codec[number]
        with scratch.borrowed():
            if codec not in _DECODINGS:
                raw = out if len(out) == raw_size else scratch.take(raw_size)
                try:
                    tensor._codec.decode(codec, self.fetched, raw)
                except DecodeError as error:
                    raise tensor._damaged(tensor._chunks.offset[number], str(error)) from error
            if raw is not out:
                out[:] = raw[skip : skip + len(out)]


class HptTensor(StoredTensor):
    __slots__ = ("_chunks", "_codec", "_first")

    def __init__(self, chunks: Chunks, layout: Layout, first: int) -> None:
        self._chunks, self._first = chunks, first
        self.dtype, self.shape, self.nbytes, self.framework, self._codec = layout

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

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        chunks, step = self._chunks, self.granule
        for number in self._numbers[start // step : -(-(start + size) // step)]:
            if chunks.codec[number] in (DELTA, UNCHANGED) and chunks.delta:
                at = (number - self._first) * step
                with suppress(BaseMismatchError):  # That is for the read to report.
                    counterpart = chunks.delta.counterpart(self, number)
                    yield from counterpart.extents(at, min(step, self.nbytes - at))
            if chunks.size[number]:
                yield from chunks.source.extents(chunks.offset[number], chunks.size[number])

    def mapped(self) -> memoryview | None:
        chunks = self._chunks
        if (
            not self.nbytes
            or self._codec.swaps
            or any(chunks.codec[n] != NONE for n in self._numbers)
        ):
            return None
        begin = chunks.offset[self._first]
        view = chunks.source.mapped(begin, self.nbytes)
        if view is not None:
            requests = [
                (
                    chunks.offset[n],
                    chunks.size[n],
                    chunks.crc[n],
                    _AS_STORED,
                    view[at : at + self.granule],
                )
                for n, at in zip(self._numbers, range(0, self.nbytes, self.granule), strict=True)
            ]
            if damage := _core.fetch_chunks((begin, view), requests):
                raise self._damaged(requests[damage[0]][0], damage[1])
        return view

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self.read_pieces([(self, start, out)], scratch)

    @classmethod
    def read_pieces(cls, pieces: Sequence[Any], scratch: Scratch) -> None:
        for chunks, of_one_file in groupby(pieces, lambda piece: piece[0]._chunks):
            # A base's bytes should still be in the cache when the differences are added.
            for run in _by_chunk(of_one_file) if chunks.delta else [list(of_one_file)]:
                with scratch.borrowed():
                    _read(run, scratch)

    def _damaged(self, offset: int, what: str) -> CorruptError:
        chunks = self._chunks
        names = chunks.names.get(self, [])
        return CorruptError(
            f"{chunks.source.name}: tensor {' = '.join(map(repr, names))} is damaged, in its chunk "
            f"at byte {offset:,}: {what}. Restore the file from another copy",
            names,
        )


_Piece: TypeAlias = tuple[HptTensor, int, memoryview]


def _by_chunk(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """The pieces, cut where chunks end and gathered up to about the size of one."""
    run: list[_Piece] = []
    held = 0
    for tensor, start, rest in pieces:
        while rest:
            part = rest[: tensor.granule - start % tensor.granule]
            run.append((tensor, start, part))
            start, rest, held = start + len(part), rest[len(part) :], held + len(part)
            if held >= tensor.granule // 2:
                yield run
                run, held = [], 0
    if run:
        yield run


def _read(pieces: list[_Piece], scratch: Scratch) -> None:
    chunks = pieces[0][0]._chunks
    step = chunks.raw_bytes
    requests: list[_Request] = []
    owners, unfinished, over_base = [], [], []
    for tensor, start, rest in pieces:
        number, skip = tensor._first + start // step, start % step
        ahead = tensor.nbytes - start + skip
        while True:
            codec, raw_size = chunks.codec[number], step if ahead > step else ahead
            is_last = len(rest) <= raw_size - skip
            target = out = rest if is_last else rest[: raw_size - skip]
            decoded = codec in _DECODINGS
            if len(out) < raw_size or not (decoded or (codec == NONE and not tensor._codec.swaps)):
                target = scratch.take(raw_size if decoded else chunks.size[number])
                unfinished.append(_Unfinished(tensor, number, target, raw_size, skip, out))
            if codec in (DELTA, UNCHANGED):
                over_base.append((tensor, number, (number - tensor._first) * step, target))
            if codec != UNCHANGED:
                place = chunks.offset[number], chunks.size[number], chunks.crc[number]
                requests.append((*place, _DECODINGS.get(codec, _AS_STORED), target))
                owners.append(tensor)
            if is_last:
                break
            number, skip, ahead, rest = number + 1, 0, ahead - step, rest[len(out) :]
    if chunks.delta:
        chunks.delta.fill(over_base, scratch)
    if damage := chunks.fetch(requests, scratch):
        raise owners[damage[0]]._damaged(requests[damage[0]][0], damage[1])
    for chunk in unfinished:
        chunk.finish(scratch)
