"""A file's chunk table: finds the chunks that hold a range of a tensor, and fetches them.

Every way of reading starts from `ChunkTable.walk`, whether the core, Python or a GPU does the work.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.dependencies import Dependencies
from hptio.checkpoint.ranges import ByteRange, TensorSource, new_tuple
from hptio.checkpoint.tree import Node, leaves, names_by_tensor
from hptio.compress.codecs import (
    DELTA,
    SHARED,
    SPARSE,
    UNCHANGED,
    WEIGHTS,
    Codec,
    DecodeError,
    decode_quantised,
)
from hptio.errors import CorruptError, HptioError
from hptio.formats.common.reading import errors_as_damage
from hptio.formats.hpt.delta import BaseResolver, SharedResolver
from hptio.runtime import _core
from hptio.runtime.memory import Scratch
from hptio.storage.fetch import (
    AS_DELTA,
    AS_ENTROPY,
    AS_SPARSE,
    AS_STORED,
    AS_WEIGHTS,
    Fetch,
    ReadTarget,
)
from hptio.storage.prefetch import BLOCK_BYTES
from hptio.storage.source import Source

# Chunks that are at most so many bytes apart are fetched in one read.
_MOST_GAP = 4096
_BLOCK_VALUES, _BLOCK_ROW = 32768, struct.Struct("<II")

#: The codecs that the core decodes as it fetches, and the mode for each.
DECODINGS = {
    **dict.fromkeys(WEIGHTS, AS_WEIGHTS),
    DELTA: AS_DELTA,
    UNCHANGED: AS_STORED,
    SHARED: AS_STORED,
    Codec.entropy: AS_ENTROPY,
    SPARSE: AS_SPARSE,
}


class Chunk(NamedTuple):
    """One chunk of a tensor. `number` is its row in the file's chunk table."""

    tensor: StoredTensor
    number: int
    codec: int
    #: Its start and size in the tensor, and its offset and stored size in the file.
    start: int
    size: int
    offset: int
    stored: int
    #: What finds its base, if it is stored as a difference from another tensor's bytes.
    resolver: BaseResolver | SharedResolver | None

    @property
    def base(self) -> ByteRange[StoredTensor]:
        """The bytes that this chunk is a difference from."""
        assert self.resolver
        return ByteRange(self.resolver.counterpart(self.tensor, self.number), self.start, self.size)

    @property
    def base_crc(self) -> int | None:
        return self.resolver.crc[self.number] if self.resolver else None

    def wrong_base(self) -> HptioError:
        """Make the error for a base whose bytes are not those that this chunk was saved over."""
        assert self.resolver
        what = f"other values in the {self.size:,} bytes from {self.start:,}"
        return self.resolver.mismatch(self.number, what)

    def check_base(self, data: memoryview) -> None:
        if _core.crc32c(data) != self.base_crc:
            raise self.wrong_base()


class Blocks(NamedTuple):
    """Some blocks of a chunk of the weights codec, which can be checked and decoded alone."""

    #: Their range of the chunk's raw bytes, and of the file.
    start: int
    size: int
    offset: int
    stored: int
    #: The chunk's first byte, and its checksum up to them and up to their end.
    form: int
    crc_before: int
    crc: int


#: A chunk for the core to read and check, how it is to be decoded, and where to.
Request = tuple[Chunk, int, memoryview]


class _FileBytes(TensorSource):
    """The bytes of a whole file as they are stored, with no checksums compared."""

    __slots__ = ("_source",)

    def __init__(self, source: Source) -> None:
        self._source = source

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        return self._source.plan(start, out, fetch)

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self._source.read_into(start, out)


@dataclass(eq=False)
class ChunkTable:
    """A file's chunk table, by column."""

    source: Source
    #: The size of a chunk before it is encoded.
    raw_bytes: int
    codec: bytes
    offset: list[int]
    size: list[int]
    #: None where checksums are not to be verified.
    crc: Sequence[int | None]
    #: The same table by row, for the core.
    table: bytes
    #: For each codec that needs another tensor's bytes, what finds that tensor.
    resolvers: dict[int, BaseResolver | SharedResolver]
    index: Mapping[str, Any]
    delta: BaseResolver | None = None
    #: The tree, in which to look up the name of a damaged tensor.
    root: Node = None

    @cached_property
    def _names(self) -> dict[StoredTensor, list[str]]:
        return names_by_tensor(leaves(self.root))

    @cached_property
    def _block_tables(self) -> dict[int, bytes]:
        """The table of blocks of each chunk that has one, by the chunk's number."""
        with errors_as_damage(self.source.name, "its table of blocks"):
            return dict(self.index.get("blocks", ()))

    @cached_property
    def file(self) -> TensorSource:
        """The stored bytes, for a GPU, which checks the chunks by itself."""
        return _FileBytes(self.source)

    def dependencies(self) -> Dependencies:
        """Give the other files that this one needs."""
        shared = self.resolvers.get(SHARED)
        return Dependencies(
            links=list(self.delta.links) if self.delta else [],
            siblings=shared.links if isinstance(shared, SharedResolver) else [],
        )

    def close(self) -> None:
        self.source.close()
        if self.delta:
            self.delta.close()
        # The tensors refer to this table, and with that cycle gone they are freed at once.
        self.root = None
        vars(self).pop("_names", None)

    def walk(self, tensor: StoredTensor, first: int, start: int, size: int) -> Iterator[Chunk]:
        """Yield the chunks that hold a range of a tensor, whose first chunk is number `first`."""
        step, nbytes = self.raw_bytes, tensor.nbytes
        for at in range(start - start % step, start + size if size else 0, step):
            n = first + at // step
            codec, raw = self.codec[n], min(step, nbytes - at)
            resolver = self.resolvers.get(codec)
            yield new_tuple(
                Chunk, (tensor, n, codec, at, raw, self.offset[n], self.size[n], resolver)
            )

    def blocks(self, chunk: Chunk, start: int, size: int) -> Blocks | None:
        """Give the blocks of a chunk that hold a range of its tensor, or None to read it whole."""
        start, end = max(start - chunk.start, 0), min(start + size - chunk.start, chunk.size)
        if chunk.codec not in WEIGHTS or end - start == chunk.size:
            return None
        table = self._block_tables.get(chunk.number)
        if type(table) is not bytes or not table:
            return None
        # The table has the chunk's first byte, whose low bits give the size of a word, and then
        # for each block its end and the checksum up to there.
        step = _BLOCK_VALUES * (table[0] & 15)
        if not step or len(table) != 1 + _BLOCK_ROW.size * -(-chunk.size // step):
            raise self.damaged(chunk, "its table of blocks has the wrong size")
        first, last = start // step, (end - 1) // step
        begin, before = _BLOCK_ROW.unpack_from(table, 8 * first - 7) if first else (0, 0)
        stop, crc = _BLOCK_ROW.unpack_from(table, 8 * last + 1)
        if not begin < stop <= chunk.stored:
            raise self.damaged(chunk, "its table of blocks points outside it")
        raw = min((last + 1) * step, chunk.size) - first * step
        return Blocks(first * step, raw, chunk.offset + begin, stop - begin, table[0], before, crc)

    def damaged(self, chunk: Chunk, what: str) -> CorruptError:
        """Make the error for a damaged chunk, which names its tensor."""
        names = self._names.get(chunk.tensor, [])
        part = f"tensor {' = '.join(map(repr, names))}" if names else "the packed file"
        return CorruptError(
            f"{self.source.name}: {part} is damaged, in its chunk "
            f"at byte {chunk.offset:,}: {what}. Restore the file from another copy",
            names,
        )

    def read_blocks(self, chunk: Chunk, blocks: Blocks, out: memoryview, scratch: Scratch) -> None:
        """Read and decode some blocks. After the chunk's first byte, they form a shorter chunk."""
        stored = scratch.take(blocks.stored + bool(blocks.start))
        stored[0] = blocks.form
        part = stored[-blocks.stored :]
        self.source.read_into(blocks.offset, part)
        is_checked = self.crc[chunk.number] is not None
        if is_checked and _core.crc32c(part, blocks.crc_before) != blocks.crc:
            raise self.damaged(chunk, "it fails its checksum")
        if damage := _core.fetch_chunks((0, stored), [(0, len(stored), None, AS_WEIGHTS, out)]):
            raise self.damaged(chunk, damage[1])

    def decode_quantised(
        self, chunk: Chunk, stored: memoryview, out: memoryview, scratch: Scratch
    ) -> None:
        """Decode a chunk of quantised blocks, whose stored bytes have passed their check."""
        assert self.delta
        values = self.delta.prediction(chunk.tensor, chunk.number)
        lead, data, dtype = values.for_chunk(chunk.start, chunk.size, scratch)
        with suppress(DecodeError):
            decode_quantised(values.kind, stored, lead, data, dtype, out)
            if _core.crc32c(out) == self.delta.crc[chunk.number]:
                return
        raise chunk._replace(resolver=self.delta).wrong_base()

    def fetch(
        self, requests: list[Request], scratch: Scratch, held: tuple[int, memoryview] | None = None
    ) -> None:
        """Read, check and decode chunks. `held` is an offset and bytes, if they are in memory."""
        # Raised from this frame, so that no traceback keeps the descriptor open.
        if damage := self._first_damaged(requests, scratch, held):
            raise self.damaged(*damage)

    def _first_damaged(
        self, requests: list[Request], scratch: Scratch, held: tuple[int, memoryview] | None
    ) -> tuple[Chunk, str] | None:
        """Do the work of `fetch`. Return the first damaged chunk, and what is wrong with it."""
        descriptor = self.source.descriptor
        core_can_read = held is not None or descriptor is not None
        for run in [requests] if core_can_read else _nearby_runs(requests):
            with scratch.borrowed():
                source = held or descriptor
                if source is None:
                    begin, last = run[0][0].offset, run[-1][0]
                    size = last.offset + last.stored - begin
                    source = begin, self.source.view(begin, size, scratch)
                rows = [(c.offset, c.stored, self.crc[c.number], how, out) for c, how, out in run]
                if damage := _core.fetch_chunks(source, rows):
                    return run[damage[0]][0], damage[1]
        return None


def _nearby_runs(requests: list[Request]) -> Iterator[list[Request]]:
    """Group chunks that lie close together, and in one cached block of a remote file."""
    first = 0
    for number, ((chunk, _, _), (after, _, _)) in enumerate(pairwise(requests), 1):
        is_near = 0 <= after.offset - chunk.offset - chunk.stored <= _MOST_GAP
        in_one_block = chunk.offset // BLOCK_BYTES == (after.offset + after.stored) // BLOCK_BYTES
        if not (is_near and in_one_block):
            yield requests[first:number]
            first = number
    if requests:
        yield requests[first:]
