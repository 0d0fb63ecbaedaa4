"""A file's chunk table, and fetching the chunks that it locates."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from hptio import _core
from hptio.checkpoint import StoredTensor
from hptio.checkpoint.lineage import Lineage
from hptio.checkpoint.ranges import Piece, Ranges, read_pieces
from hptio.checkpoint.tree import Node, leaves, names_by_tensor
from hptio.compress import quantised
from hptio.compress.codecs import DELTA, SHARED, SPARSE, UNCHANGED, WEIGHTS, Codec, DecodeError
from hptio.errors import CorruptError
from hptio.formats.hpt.delta import Delta
from hptio.formats.hpt.shared import Shared
from hptio.runtime.scratch import Scratch
from hptio.storage.fetch import AS_DELTA, AS_ENTROPY, AS_SPARSE, AS_STORED, AS_WEIGHTS, Fetch, Place
from hptio.storage.source import Source

_MOST_GAP = 4096

#: The codecs whose chunks the core gives decoded, and how it is asked to.
DECODINGS = {
    WEIGHTS: AS_WEIGHTS,
    DELTA: AS_DELTA,
    UNCHANGED: AS_STORED,
    SHARED: AS_STORED,
    Codec.entropy: AS_ENTROPY,
    SPARSE: AS_SPARSE,
}


class Request(NamedTuple):
    """A chunk for the core to read, check and decode."""

    offset: int
    size: int
    crc: int | None
    decoding: int
    out: memoryview


class _FileBytes(Ranges):
    """A whole file, unchecked."""

    __slots__ = ("_source",)

    def __init__(self, source: Source) -> None:
        self._source = source

    def plan(self, start: int, out: Place, fetch: Fetch) -> bool:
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
    delta: Delta | None = None
    #: For naming a damaged tensor.
    root: Node = None

    @cached_property
    def _names(self) -> dict[StoredTensor, list[str]]:
        return names_by_tensor(leaves(self.root))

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

    def damaged(self, tensor: StoredTensor, offset: int, what: str) -> CorruptError:
        names = self._names.get(tensor, [])
        part = f"tensor {' = '.join(map(repr, names))}" if names else "the packed file"
        return CorruptError(
            f"{self.source.name}: {part} is damaged, in its chunk "
            f"at byte {offset:,}: {what}. Restore the file from another copy",
            names,
        )

    def borrow(self, wanted: Sequence[tuple[int, Piece[Any]]], scratch: Scratch) -> None:
        """Read and check the counterparts of whole chunks, each given with its number."""
        lenders = [self.lenders[self.codec[number]] for number, _ in wanted]
        read_pieces(
            [
                piece._replace(tensor=lender.counterpart(piece.tensor, number))
                for lender, (number, piece) in zip(lenders, wanted, strict=True)
            ],
            scratch,
        )
        for lender, (number, (_, start, out)) in zip(lenders, wanted, strict=True):
            if _core.crc32c(out) != lender.crc[number]:
                what = f"other values in the {len(out):,} bytes from {start:,}"
                raise lender.mismatch(number, what)

    def rebuild(
        self,
        tensor: StoredTensor,
        number: int,
        stored: memoryview,
        start: int,
        out: memoryview,
        scratch: Scratch,
    ) -> None:
        """Decode a chunk of quantised blocks, whose stored bytes have passed their check."""
        assert self.delta
        values = self.delta.prediction(tensor, number)
        lead, data, dtype = values.for_chunk(start, len(out), scratch)
        with suppress(DecodeError):
            quantised.decode(values.kind, stored, lead, data, dtype, out)
            if _core.crc32c(out) == self.delta.crc[number]:
                return
        raise self.delta.mismatch(number, f"other values for the {len(out):,} bytes from {start:,}")

    def fetch(self, requests: list[Request], scratch: Scratch) -> tuple[int, str] | None:
        """Returns the first damaged request and what is wrong with it."""
        if (descriptor := self.source.descriptor) is not None:
            return _core.fetch_chunks(descriptor, requests)
        for first, run in _runs(requests):
            begin, end = run[0].offset, run[-1].offset + run[-1].size
            with scratch.borrowed():
                if damage := _core.fetch_chunks(
                    (begin, self.source.view(begin, end - begin, scratch)), run
                ):
                    return first + damage[0], damage[1]
        return None


def _runs(requests: list[Request]) -> Iterator[tuple[int, list[Request]]]:
    first = 0
    for number, (offset, size, *_) in enumerate(requests, 1):
        if number == len(requests) or not 0 <= requests[number].offset - offset - size <= _MOST_GAP:
            yield first, requests[first:number]
            first = number
