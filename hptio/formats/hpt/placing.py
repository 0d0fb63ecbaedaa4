"""Lays chunks into a file, with rescue records between the tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hptio.checkpoint.ranges import ByteRange
from hptio.compress.codecs import NONE, PREDICTED, Encoded
from hptio.formats.hpt import container, rescue
from hptio.formats.hpt.catalogue import Catalogue
from hptio.storage.publish.sinks import Parts

# Small tensors wait for a common record, which goes before them so that a cut costs no whole one.
_SMALL_BYTES, _MOST_WAITING, _TENSOR_COST = 256 << 10, 1 << 20, 4096


class EncodedBatch(NamedTuple):
    """Ranges of tensors, the numbers of those tensors, and their chunks."""

    ranges: Sequence[ByteRange[Any]]
    numbers: Sequence[int]
    chunks: Encoded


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

    def place(self, batch: EncodedBatch) -> Parts:
        """What the file goes on with. Once that is written, the chunks' bytes are not needed."""
        catalogue, waiting, step = self._catalogue, self._waiting, self._catalogue.chunk_bytes
        delta, offsets, self._copied = catalogue.delta, catalogue.offset, len(waiting)
        stored, codecs = batch.chunks.stored, batch.chunks.codecs
        # The file's chunks before this batch, and the batch's before the range in hand.
        before, first = len(catalogue.codec), 0
        catalogue.add_chunks(batch.chunks)
        for number, (tensor, start, size) in zip(batch.numbers, batch.ranges, strict=True):
            nbytes, end = tensor.nbytes, first - (-size // step)
            if not start:
                if nbytes > step and waiting:
                    self._record(number, before + first)
                if codecs[first] == NONE and (padding := -self._position % container.ALIGNMENT):
                    waiting.append(bytes(padding))
                    self._position += padding
                offsets[number] = self._position
            for part in stored[first:end]:
                self._position += len(part)
                waiting.append(part)
            if number in delta.predictions and not set(codecs[first:end]).isdisjoint(PREDICTED):
                delta.used.add(number)
            if nbytes > step:  # Its record can only follow it.
                self._release()
                is_due = start + size == nbytes
            else:
                self._waiting_tensors.append(number)
                self._waiting_cost += nbytes + _TENSOR_COST
                is_due = nbytes >= _SMALL_BYTES or self._waiting_cost >= _MOST_WAITING
            if is_due:
                self._record(number + 1, before + end)
            first = end
        # What still waits must outlive the batch's memory.
        waiting[self._copied :] = map(bytes, waiting[self._copied :])
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> Parts:
        if (count := len(self._catalogue.layout)) > self._recorded[0]:
            self._record(count, len(self._catalogue.codec))
        return self.place(EncodedBatch((), (), Encoded()))

    def _release(self) -> None:
        self._ready += self._waiting
        self._waiting.clear()
        self._end, self._waiting_tensors = self._position, []
        self._waiting_cost = self._copied = 0

    def _record(self, end: int, end_chunk: int) -> None:
        """Add a record of the tensors and chunks before these numbers that have been in none."""
        catalogue, (first, first_chunk) = self._catalogue, self._recorded
        self._recorded = end, end_chunk
        fields = catalogue.tables(slice(first, end), slice(first_chunk, end_chunk))
        record = rescue.record(self._end, fields, catalogue.paths[first:end], self._pack)
        self._ready.append(record)
        offsets, length = catalogue.offset, len(record)
        for number in self._waiting_tensors:
            offsets[number] += length
        self._position += length
        self._release()
