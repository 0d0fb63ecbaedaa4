"""Lays chunks into a file, with rescue records between the tensors."""

from collections.abc import Iterable
from typing import NamedTuple

from hptio.compress.codecs import NONE
from hptio.formats.hpt import container, rescue
from hptio.formats.hpt.catalogue import Catalogue
from hptio.storage.publish.sinks import Parts

# Small tensors wait for a common record, which goes before them so that a cut costs no whole one.
_SMALL_BYTES, _MOST_WAITING, _TENSOR_COST = 256 << 10, 1 << 20, 4096


class Chunk(NamedTuple):
    """Encoded, with the number and the size of its tensor, and where in that it starts."""

    number: int
    nbytes: int
    start: int
    codec: int
    stored: bytes | memoryview
    crc: int
    base_crc: int


class Placer:
    """Where records go depends on the tensors alone, and not on how they are handed over."""

    def __init__(self, position: int, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._ready: list[bytes | memoryview] = []
        self._waiting: list[bytes | memoryview] = []
        self._waiting_tensors: list[int] = []
        self._waiting_cost = 0
        #: Where the parts that are ready end, and where those that wait would end without a record.
        self._end = self._position = position
        #: How many tensors, and how many chunks, have been in a record.
        self._recorded = 0, 0

    def place(self, chunks: Iterable[Chunk]) -> Parts:
        """What the file goes on with. Once that is written, the chunks' bytes are not needed."""
        catalogue, waiting, step = self._catalogue, self._waiting, self._catalogue.chunk_bytes
        for number, nbytes, start, codec, stored, crc, base_crc in chunks:
            if not start:
                if nbytes > step and waiting:
                    self._record(number)
                if codec == NONE and (padding := -self._position % container.ALIGNMENT):
                    waiting.append(bytes(padding))
                    self._position += padding
                catalogue.offset[number] = self._position
            self._position += len(stored)
            catalogue.codec.append(codec)
            catalogue.size.append(len(stored))
            catalogue.crc.append(crc)
            if catalogue.delta:
                catalogue.delta.crc.append(base_crc)
            waiting.append(bytes(stored) if nbytes < _SMALL_BYTES else stored)
            if nbytes > step:  # Its record can only follow it.
                self._release()
                is_due = start + step >= nbytes
            else:
                self._waiting_tensors.append(number)
                self._waiting_cost += nbytes + _TENSOR_COST
                is_due = nbytes >= _SMALL_BYTES or self._waiting_cost >= _MOST_WAITING
            if is_due:
                self._record(number + 1)
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> Parts:
        if (count := len(self._catalogue.kind)) > self._recorded[0]:
            self._record(count)
        return self.place(())

    def _release(self) -> None:
        self._ready += self._waiting
        self._waiting.clear()
        self._end, self._waiting_tensors, self._waiting_cost = self._position, [], 0

    def _record(self, end: int) -> None:
        """Of the tensors before number `end` that have been in none."""
        catalogue, (first, first_chunk) = self._catalogue, self._recorded
        self._recorded = end, len(catalogue.codec)
        fields = catalogue.tables(slice(first, end), slice(first_chunk, len(catalogue.codec)))
        self._ready.append(record := rescue.record(self._end, fields, catalogue.paths[first:end]))
        for number in self._waiting_tensors:
            catalogue.offset[number] += len(record)
        self._position += len(record)
        self._release()
