"""A file's chunk table: which chunks hold a range of a tensor, and fetching those.

Every way of reading starts from `Chunks.walk`, whether the core, a batch or a device does the work.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.lineage import Lineage
from hptio.checkpoint.ranges import ByteRange, Ranges, new_record
from hptio.checkpoint.tree import Node, leaves, names_by_tensor
from hptio.compress import quantised
from hptio.compress.codecs import DELTA, SHARED, SPARSE, UNCHANGED, WEIGHTS, Codec, DecodeError
from hptio.errors import CorruptError, HptioError
from hptio.formats.common.damage import parsing
from hptio.formats.hpt.delta import Delta
from hptio.formats.hpt.shared import Shared
from hptio.runtime import _core
from hptio.runtime.scratch import Scratch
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

_MOST_GAP = 4096
_BLOCK_VALUES, _BLOCK_ROW = 32768, struct.Struct("<II")

#: The codecs whose chunks the core gives decoded, and how it is asked to.
DECODINGS = {
    **dict.fromkeys(WEIGHTS, AS_WEIGHTS),
    DELTA: AS_DELTA,
    UNCHANGED: AS_STORED,
    SHARED: AS_STORED,
    Codec.entropy: AS_ENTROPY,
    SPARSE: AS_SPARSE,
}


class Chunk(NamedTuple):
    tensor: StoredTensor
    number: int
    codec: int
    #: Its range of the tensor, and of the file.
    start: int
    size: int
    offset: int
    stored: int
    #: Set if it is stored over the same range of a counterpart.
    lender: Delta | Shared | None

    @property
    def base(self) -> ByteRange[StoredTensor]:
        assert self.lender
        return ByteRange(self.lender.counterpart(self.tensor, self.number), self.start, self.size)

    @property
    def base_crc(self) -> int | None:
        return self.lender.crc[self.number] if self.lender else None

    def wrong_base(self) -> HptioError:
        assert self.lender
        what = f"other values in the {self.size:,} bytes from {self.start:,}"
        return self.lender.mismatch(self.number, what)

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


class _FileBytes(Ranges):
    """A whole file, unchecked."""

    __slots__ = ("_source",)

    def __init__(self, source: Source) -> None:
        self._source = source

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        return self._source.plan(start, out, fetch)

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self._source.read_into(start, out)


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
    #: The same by row, for a `Fetch`.
    table: bytes
    #: Where the chunks of each codec that leans on other tensors find those.
    lenders: dict[int, Delta | Shared]
    index: Mapping[str, Any]
    delta: Delta | None = None
    #: For naming a damaged tensor.
    root: Node = None

    @cached_property
    def _names(self) -> dict[StoredTensor, list[str]]:
        return names_by_tensor(leaves(self.root))

    @cached_property
    def _block_tables(self) -> dict[int, bytes]:
        """Unpacked only once a part of a chunk is wanted."""
        with parsing(self.source.name, "its table of blocks"):
            return dict(self.index.get("blocks", ()))

    @cached_property
    def file(self) -> Ranges:
        """For a device, which checks the chunks by itself."""
        return _FileBytes(self.source)

    def lineage(self) -> Lineage:
        shared = self.lenders.get(SHARED)
        return Lineage(
            links=list(self.delta.links) if self.delta else [],
            siblings=shared.links if isinstance(shared, Shared) else [],
        )

    def close(self) -> None:
        self.source.close()
        if self.delta:
            self.delta.close()
        # The tensors refer to this table, and with that cycle gone they are freed at once.
        self.root = None
        vars(self).pop("_names", None)

    def walk(self, tensor: StoredTensor, first: int, start: int, size: int) -> Iterator[Chunk]:
        """The chunks that hold a range of a tensor, whose first chunk has the number `first`."""
        step, nbytes = self.raw_bytes, tensor.nbytes
        for at in range(start - start % step, start + size if size else 0, step):
            codec, raw = self.codec[n := first + at // step], min(step, nbytes - at)
            lender = self.lenders.get(codec)
            yield new_record(
                Chunk, (tensor, n, codec, at, raw, self.offset[n], self.size[n], lender)
            )

    def blocks(self, chunk: Chunk, start: int, size: int) -> Blocks | None:
        """Those that hold a range of the tensor, if the index lists them and that is a part."""
        start, end = max(start - chunk.start, 0), min(start + size - chunk.start, chunk.size)
        if chunk.codec not in WEIGHTS or end - start == chunk.size:
            return None
        if type(table := self._block_tables.get(chunk.number)) is not bytes or not table:
            return None
        step = _BLOCK_VALUES * (table[0] & 15)
        if not step or len(table) != 1 + _BLOCK_ROW.size * -(-chunk.size // step):
            raise self.damaged(chunk, "its table of blocks has the wrong size")
        first, last = start // step, (end - 1) // step
        begin, before = _BLOCK_ROW.unpack_from(table, 8 * first - 7) if first else (0, 0)
        stop, crc = _BLOCK_ROW.unpack_from(table, 8 * last + 1)
        if not begin < stop <= chunk.stored:
            raise self.damaged(chunk, "its table of blocks leads outside it")
        raw = min((last + 1) * step, chunk.size) - first * step
        return Blocks(first * step, raw, chunk.offset + begin, stop - begin, table[0], before, crc)

    def damaged(self, chunk: Chunk, what: str) -> CorruptError:
        names = self._names.get(chunk.tensor, [])
        part = f"tensor {' = '.join(map(repr, names))}" if names else "the packed file"
        return CorruptError(
            f"{self.source.name}: {part} is damaged, in its chunk "
            f"at byte {chunk.offset:,}: {what}. Restore the file from another copy",
            names,
        )

    def read_blocks(self, chunk: Chunk, blocks: Blocks, out: memoryview, scratch: Scratch) -> None:
        """Behind the chunk's first byte, its blocks decode as a shorter chunk would."""
        stored = scratch.take(blocks.stored + bool(blocks.start))
        stored[0] = blocks.form
        self.source.read_into(blocks.offset, part := stored[-blocks.stored :])
        is_checked = self.crc[chunk.number] is not None
        if is_checked and _core.crc32c(part, blocks.crc_before) != blocks.crc:
            raise self.damaged(chunk, "it fails its checksum")
        if damage := _core.fetch_chunks((0, stored), [(0, len(stored), None, AS_WEIGHTS, out)]):
            raise self.damaged(chunk, damage[1])

    def rebuild(self, chunk: Chunk, stored: memoryview, out: memoryview, scratch: Scratch) -> None:
        """Decode a chunk of quantised blocks, whose stored bytes have passed their check."""
        assert self.delta
        values = self.delta.prediction(chunk.tensor, chunk.number)
        lead, data, dtype = values.for_chunk(chunk.start, chunk.size, scratch)
        with suppress(DecodeError):
            quantised.decode(values.kind, stored, lead, data, dtype, out)
            if _core.crc32c(out) == self.delta.crc[chunk.number]:
                return
        raise chunk._replace(lender=self.delta).wrong_base()

    def fetch(
        self, requests: list[Request], scratch: Scratch, held: tuple[int, memoryview] | None = None
    ) -> None:
        """Read, check and decode chunks. `held` is an offset and bytes, if they are in memory."""
        # Raised here, so that no traceback keeps the descriptor open.
        if damage := self._first_damaged(requests, scratch, held):
            raise self.damaged(*damage)

    def _first_damaged(
        self, requests: list[Request], scratch: Scratch, held: tuple[int, memoryview] | None
    ) -> tuple[Chunk, str] | None:
        descriptor = self.source.descriptor
        for run in _runs(requests) if held is None and descriptor is None else [requests]:
            with scratch.borrowed():
                if (source := held or descriptor) is None:
                    begin, last = run[0][0].offset, run[-1][0]
                    source = (
                        begin,
                        self.source.view(begin, last.offset + last.stored - begin, scratch),
                    )
                rows = [(c.offset, c.stored, self.crc[c.number], how, out) for c, how, out in run]
                if damage := _core.fetch_chunks(source, rows):
                    return run[damage[0]][0], damage[1]
        return None


def _runs(requests: list[Request]) -> Iterator[list[Request]]:
    """Those that lie close together, and in one block of a remote file, which needs no copy."""
    first = 0
    for number, ((chunk, _, _), (after, _, _)) in enumerate(pairwise(requests), 1):
        is_near = 0 <= after.offset - chunk.offset - chunk.stored <= _MOST_GAP
        if (
            not is_near
            or chunk.offset // BLOCK_BYTES != (after.offset + after.stored) // BLOCK_BYTES
        ):
            yield requests[first:number]
            first = number
    if requests:
        yield requests[first:]
