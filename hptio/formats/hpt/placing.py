"""Lays chunks into a file, with rescue records between the tensors."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from hptio.checkpoint.ranges import ByteRange
from hptio.compress.codecs import NONE, PREDICTED, Encoded
from hptio.formats.hpt import container, rescue
from hptio.formats.hpt.catalogue import Catalogue
from hptio.storage.publish.sinks import Parts

# Small tensors wait for a common record, which goes before them so that a cut costs no whole one.
_SMALL_BYTES, _MOST_WAITING, _TENSOR_COST = 256 << 10, 1 << 20, 4096


#: The number of a tensor, a range of it, and that range's chunks.
Run: TypeAlias = tuple[int, ByteRange[Any], Encoded]


class Placer:
    """Where records go depends on the tensors alone, and not on how they are handed over."""

    def __init__(self, position: int, catalogue: Catalogue, pack: Callable[[Any], bytes]) -> None:
        self._catalogue, self._pack = catalogue, pack
        self._ready: list[bytes | memoryview] = []
        self._waiting: list[bytes | memoryview] = []
        self._waiting_tensors: list[int] = []
        self._waiting_cost = 0
        #: How many of the waiting parts are copies.
        self._copied = 0
        #: Where the parts that are ready end, and where those that wait would end without a record.
        self._end = self._position = position
        #: How many tensors, and how many chunks, have been in a record.
        self._recorded = 0, 0

    def place(self, runs: Iterable[Run]) -> Parts:
        """What the file goes on with. Once that is written, the chunks' bytes are not needed."""
        catalogue, waiting, step = self._catalogue, self._waiting, self._catalogue.chunk_bytes
        delta, offsets, self._copied = catalogue.delta, catalogue.offset, len(waiting)
        for number, (tensor, start, size), (stored, codecs, sizes, crcs, base_crcs, blocks) in runs:
            nbytes = tensor.nbytes
            if not start:
                if nbytes > step and waiting:
                    self._record(number)
                if codecs[0] == NONE and (padding := -self._position % container.ALIGNMENT):
                    waiting.append(bytes(padding))
                    self._position += padding
                offsets[number] = self._position
            for part in stored:
                self._position += len(part)
            waiting += stored
            for at, table in blocks:
                catalogue.blocks.append((len(catalogue.codec) + at, table))
            catalogue.codec += codecs
            catalogue.size += sizes
            catalogue.crc += crcs
            delta.crc += base_crcs
            if number in delta.predictions and any(codec in codecs for codec in PREDICTED):
                delta.used.add(number)
            if nbytes > step:  # Its record can only follow it.
                self._release()
                is_due = start + size == nbytes
            else:
                self._waiting_tensors.append(number)
                self._waiting_cost += nbytes + _TENSOR_COST
                is_due = nbytes >= _SMALL_BYTES or self._waiting_cost >= _MOST_WAITING
            if is_due:
                self._record(number + 1)
        # What still waits must outlive the batch's memory.
        waiting[self._copied :] = map(bytes, waiting[self._copied :])
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> Parts:
        if (count := len(self._catalogue.layout)) > self._recorded[0]:
            self._record(count)
        return self.place(())

    def _release(self) -> None:
        self._ready += self._waiting
        self._waiting.clear()
        self._end, self._waiting_tensors = self._position, []
        self._waiting_cost = self._copied = 0

    def _record(self, end: int) -> None:
        """Of the tensors before number `end` that have been in none."""
        catalogue, (first, first_chunk) = self._catalogue, self._recorded
        self._recorded = end, len(catalogue.codec)
        fields = catalogue.tables(slice(first, end), first_chunk)
        record = rescue.record(self._end, fields, catalogue.paths[first:end], self._pack)
        self._ready.append(record)
        offsets, length = catalogue.offset, len(record)
        for number in self._waiting_tensors:
            offsets[number] += length
        self._position += length
        self._release()
