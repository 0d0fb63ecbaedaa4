"""For writers that lay tensors end to end."""

import zlib
from collections.abc import Collection, Iterable, Iterator

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import MIB, batches, views
from hptio.compress.codecs import WINDOW_BITS
from hptio.runtime.workers import Workers
from hptio.storage.publish.sinks import Sink


def read_ahead(tensors: Collection[StoredTensor], workers: Workers) -> Iterator[list[memoryview]]:
    """The bytes of tensors, one after the other. Each batch is valid until the next."""
    workers.expect(nbytes := sum(tensor.nbytes for tensor in tensors))
    size = workers.batch_bytes(nbytes, MIB, copies=2)
    return workers.stream(views, batches(tensors, MIB, gathered=size), 2 * size)


def write_tensors(tensors: Collection[StoredTensor], sink: Sink, workers: Workers) -> None:
    """Their bytes, one after the other."""
    workers.expect(nbytes := sum(tensor.nbytes for tensor in tensors))
    size = workers.batch_bytes(nbytes, MIB, copies := 2 + sink.copies)

    def count(parts: list[memoryview]) -> list[memoryview]:
        workers.advance(sum(map(len, parts)))
        return parts

    sink.write_batches(batches(tensors, MIB, gathered=size), views, count, workers, copies * size)


class Feed:
    """`read_ahead`, cut where the writer likes."""

    def __init__(self, tensors: Collection[StoredTensor], workers: Workers) -> None:
        self._workers = workers
        self._parts = (part for parts in read_ahead(tensors, workers) for part in parts)
        self._rest = memoryview(b"")

    def take(self, size: int) -> Iterator[memoryview]:
        """The next `size` bytes. Each part is valid until the next is asked for."""
        while size:
            rest = self._rest or next(self._parts)
            part, self._rest = rest[:size], rest[size:]
            size -= len(part)
            self._workers.advance(len(part))
            yield part


def compressed(
    parts: Iterable[bytes | memoryview], algo: str, level: int
) -> Iterator[bytes | memoryview]:
    """As one gzip, deflate or zlib stream, or with `none` as they are."""
    if algo == "none":
        yield from parts
    else:
        compressor = zlib.compressobj(level, wbits=WINDOW_BITS[algo])
        yield from map(compressor.compress, parts)
        yield compressor.flush()
