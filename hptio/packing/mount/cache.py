"""Decoded blocks of the mount's files: a bounded number, made a little ahead of each reader."""

import threading
import weakref
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np

from hptio.checkpoint.ranges import MIB
from hptio.runtime.machine import usable_cpus
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import fulfil

# A block is smaller than this and one chunk, which together fill two huge pages.
_BLOCK_BYTES = 3 * MIB
_MOST_BLOCKS, _MOST_AHEAD = 24, 8


class Decoded(Protocol):
    """A file whose bytes have to be decoded, as those of an `Assembled` do."""

    def cuts(self, step: int) -> list[int]: ...

    def fill(self, offset: int, out: memoryview, scratch: Scratch) -> None: ...


class _Block:
    """Its memory is used again once nobody holds it: fresh pages cost more than the decoding."""

    def __init__(self, size: int, spare: list[Scratch]) -> None:
        try:
            self.scratch = spare.pop()
        except IndexError:
            self.scratch = Scratch()
        self.scratch.clear()
        self.bytes = self.scratch.take(_BLOCK_BYTES + MIB)[:size]
        self.filled: Future[None] = Future()
        self.unread = size
        weakref.finalize(self, spare.append, self.scratch)


class _Progress:
    """Where a file's blocks start, and which of them was asked for last."""

    def __init__(self, file: Decoded) -> None:
        self.cuts, self.last = file.cuts(_BLOCK_BYTES), -3


class BlockCache:
    def __init__(self, threads: int | None) -> None:
        threads = min(threads or usable_cpus(), _MOST_AHEAD)
        self._pool = ThreadPoolExecutor(threads, "hptio")
        self._ahead = min(threads + 1, _MOST_AHEAD)
        self._blocks: OrderedDict[tuple[Decoded, int], _Block] = OrderedDict()
        self._files = weakref.WeakKeyDictionary[Decoded, _Progress]()
        self._spare: list[Scratch] = []
        self._lock = threading.Lock()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def forget(self, file: object) -> None:
        with self._lock:
            for key in [key for key in self._blocks if key[0] is file]:
                del self._blocks[key]

    def read_into(self, file: Decoded, offset: int, out: memoryview) -> None:
        """Fill `out`, which must end within the file."""
        with self._lock:
            progress = self._files.get(file) or self._files.setdefault(file, _Progress(file))
        while out:
            number = bisect_right(progress.cuts, offset) - 1
            block = self._block(file, progress, number)
            part = block.bytes[offset - progress.cuts[number] :][: len(out)]
            np.copyto(np.asarray(out[: len(part)]), np.asarray(part))  # It lets other threads run.
            offset, out = offset + len(part), out[len(part) :]
            with self._lock:
                block.unread -= len(part)
                if block.unread <= 0:  # The kernel keeps what it has read.
                    self._blocks.pop((file, number), None)

    def _add(self, file: Decoded, cuts: list[int], number: int) -> Callable[[], None]:
        """Make room for a block. Returns the call that decodes it."""
        block = self._blocks[file, number] = _Block(cuts[number + 1] - cuts[number], self._spare)
        if len(self._blocks) > _MOST_BLOCKS:
            self._blocks.popitem(last=False)
        return lambda: fulfil(
            block.filled, lambda: file.fill(cuts[number], block.bytes, block.scratch)
        )

    def _block(self, file: Decoded, progress: _Progress, number: int) -> _Block:
        key, cuts = (file, number), progress.cuts
        with self._lock:
            decode = None if key in self._blocks else self._add(file, cuts, number)
            self._blocks.move_to_end(key)
            block = self._blocks[key]
            if 0 < number - progress.last <= 2:  # Someone is reading in order.
                for later in range(number + 1, min(number + 1 + self._ahead, len(cuts) - 1)):
                    if (file, later) not in self._blocks:
                        self._pool.submit(self._add(file, cuts, later))
            progress.last = number
        if decode:
            decode()
        if block.filled.exception():  # The cause may pass, as that of a remote base's failure does.
            with self._lock:
                self._blocks.pop(key, None)
        block.filled.result()
        return block
