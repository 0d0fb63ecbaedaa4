"""Decoded blocks of the mount's files: a bounded number, made a little ahead of each reader."""

import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.ranges import MIB
from hptio.runtime.machine import usable_cpus
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import fulfil

# A block is between one and two of these.
_BLOCK_BYTES = MIB
_MOST_BLOCKS, _MOST_AHEAD = 48, 8


class BlockCache:
    def __init__(self, threads: int | None) -> None:
        threads = min(threads or usable_cpus(), _MOST_AHEAD)
        self._pool, self._ahead = (
            ThreadPoolExecutor(threads, "hptio"),
            min(threads + 3, _MOST_AHEAD),
        )
        self._blocks: OrderedDict[tuple[Assembled, int], Future[bytearray]] = OrderedDict()
        self._cuts: dict[Assembled, list[int]] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def read(self, file: Assembled, offset: int, size: int) -> Iterator[memoryview]:
        """The range in parts, as far as the file goes."""
        if (cuts := self._cuts.get(file)) is None:
            cuts = self._cuts[file] = file.cuts(_BLOCK_BYTES)
        end = min(offset + size, file.size)
        while offset < end:
            number = bisect_right(cuts, offset) - 1
            block = memoryview(self._block(file, number))
            yield (part := block[offset - cuts[number] : end - cuts[number]])
            offset += len(part)

    def _decode(self, file: Assembled, number: int) -> bytearray:
        start, end = self._cuts[file][number : number + 2]
        file.fill(start, memoryview(block := bytearray(end - start)), Scratch())
        return block

    def _block(self, file: Assembled, number: int) -> bytearray:
        blocks, key = self._blocks, (file, number)
        with self._lock:
            if is_new := key not in blocks:
                blocks[key] = Future()
            blocks.move_to_end(key)
            future = blocks[key]
            if (file, number - 1) in blocks:  # Someone is reading in order.
                last = min(number + self._ahead, len(self._cuts[file]) - 2)
                for later in range(number + 1, last + 1):
                    if (file, later) not in blocks:
                        blocks[file, later] = self._pool.submit(self._decode, file, later)
            while len(blocks) > _MOST_BLOCKS:
                blocks.popitem(last=False)
        if is_new:
            fulfil(future, lambda: self._decode(file, number))
        if future.exception():  # The cause may pass, as that of a remote base's failure does.
            with self._lock:
                blocks.pop(key, None)
        return future.result()
