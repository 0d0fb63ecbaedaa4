"""Prefetching: remote ranges that are about to be read are joined and requested early.

A plan is only advice. A read that it does not list is fetched by itself, with the same result.
"""

import errno
import threading
import weakref
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from hptio.runtime.memory import allocate
from hptio.runtime.workers import INTERRUPTED, WAKE_SECONDS, defer_interrupts, run_into_future

R = TypeVar("R")

#: No request is larger, or crosses a multiple of this.
BLOCK_BYTES = 8 << 20
#: How many requests run at once. botocore keeps as many connections.
IN_FLIGHT = 10
# Ranges that lie further apart are not joined.
_MOST_GAP = 16 << 10
# Ranges are joined only if they are read this close together, so that no block is kept for long.
_GROUP_BYTES = 8 * BLOCK_BYTES
_MOST_HELD = 2 * IN_FLIGHT * BLOCK_BYTES


class SlowSource(Protocol):
    """A source in which each request takes long."""

    plans: list["PrefetchPlan"]

    def fetch(self, start: int, out: memoryview) -> memoryview:
        """Fill `out` by one request, and return it."""


class Extent(NamedTuple):
    """A range of a remote file."""

    source: SlowSource
    offset: int
    size: int


#: The remote files that are open. While there are none, nobody need spend time on a plan.
OPEN_SOURCES: weakref.WeakSet[SlowSource] = weakref.WeakSet()


def in_background(call: Callable[[], R]) -> Future[R]:
    """Run a call on a thread of its own.

    A thread costs little beside a request. A pool would outlive the call, and break at a `fork`.
    """
    future: Future[R] = Future()
    run = partial(run_into_future, future, call)
    try:
        with defer_interrupts():
            threading.Thread(target=run, name="hptio-request", daemon=True).start()
    except RuntimeError:  # The interpreter is exiting, and a last save must still finish.
        run()
    return future


@dataclass(eq=False)
class _FetchedBlock:
    """The range that one request fetches."""

    source: SlowSource
    start: int
    stop: int
    #: Its place in the order of reading.
    position: int
    #: How many bytes are yet to be read. A byte counts as often as it is to be read.
    unread: int
    #: The stretches between the joined extents, which nobody has asked for.
    gaps: list[tuple[int, int]] = field(default_factory=list)

    def mark_read(self, start: int, stop: int) -> None:
        gaps = self.gaps[bisect_left(self.gaps, (start,)) : bisect_left(self.gaps, (stop,))]
        self.unread -= stop - start - sum(min(end, stop) - begin for begin, end in gaps)


def _groups(extents: Iterable[Extent]) -> Iterator[list[_FetchedBlock]]:
    """Cut extents into blocks, and gather those that are read at about the same time."""
    group: list[_FetchedBlock] = []
    held = 0
    for source, start, size in extents:
        end = start + size
        while start < end:
            stop = min(end, start - start % BLOCK_BYTES + BLOCK_BYTES)
            # Not between neighbours: a read of both would miss the plan in the gap between them.
            if held >= _GROUP_BYTES and not (
                _page(source, start) == _page(group[-1].source, group[-1].start)
                and start >= group[-1].stop
            ):
                yield group
                group, held = [], 0
            group.append(_FetchedBlock(source, start, stop, len(group), stop - start))
            held, start = held + stop - start, stop
    yield group


def _page(source: SlowSource, offset: int) -> tuple[int, int]:
    """Which `BLOCK_BYTES` of which source an offset lies in."""
    return id(source), offset // BLOCK_BYTES


def _joined(group: list[_FetchedBlock]) -> list[_FetchedBlock]:
    """Join the blocks that lie close together in one page, and keep the order of reading."""
    blocks: list[_FetchedBlock] = []
    for block in sorted(group, key=lambda block: (id(block.source), block.start)):
        last = blocks[-1] if blocks else None
        if (
            last is None
            or _page(last.source, last.start) != _page(block.source, block.start)
            or block.start - last.stop > _MOST_GAP
        ):
            blocks.append(block)
            continue
        if block.start > last.stop:
            last.gaps.append((last.stop, block.start))
        last.stop, last.position = max(last.stop, block.stop), min(last.position, block.position)
        last.unread += block.unread
    return sorted(blocks, key=lambda block: block.position)


class PrefetchPlan:
    """Fetches extents ahead of their reads, from the first read until the last."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        self._lock = threading.Lock()
        self._blocks = [block for group in _groups(extents) for block in _joined(group)]
        self._pages: dict[tuple[int, int], list[_FetchedBlock]] = defaultdict(list)
        for position, block in enumerate(self._blocks):
            block.position = position
            self._pages[_page(block.source, block.start)].append(block)
        self._remaining = set(self._blocks)
        self._requests: dict[_FetchedBlock, Future[memoryview]] = {}
        self._held = 0
        self._free_buffers: list[memoryview] = []
        self._sources = {block.source for block in self._blocks}
        for source in self._sources:
            source.plans.append(self)

    def take(self, source: SlowSource, offset: int, size: int) -> memoryview | None:
        """Wait for the first bytes of a range, and give them. None if the plan does not list it."""
        with self._lock:
            page = self._pages.get(_page(source, offset), ())
            block = next((each for each in page if each.start <= offset < each.stop), None)
            if block is None:
                return None
            request = self._request(block)
            stop = min(offset + size, block.stop)
            block.mark_read(offset, stop)
            if block.unread <= 0:
                self._drop(block)
        try:
            while not (request.done() or wait([request], WAKE_SECONDS or 1).done):
                if INTERRUPTED.is_set():
                    raise InterruptedError(errno.EINTR, "Ctrl-C ended the wait for a server")
            return request.result()[offset - block.start : stop - block.start]
        except BaseException:
            self.close()
            raise
        finally:
            if not self._remaining:
                self.close()

    def _request(self, wanted: _FetchedBlock) -> Future[memoryview]:
        """Start the requests for a block and for those that follow it, and give the first."""
        ahead = self._blocks[wanted.position : wanted.position + IN_FLIGHT]
        for block in ahead:
            if block in self._remaining and block not in self._requests:
                fetch = partial(block.source.fetch, block.start, self._buffer_for(block))
                self._requests[block] = in_background(fetch)
                self._held += block.stop - block.start
                self._trim(ahead)
        return self._requests[wanted]

    def _buffer_for(self, block: _FetchedBlock) -> memoryview:
        """Memory for a request. A full block's is used again once no reader has a view of it."""
        import ctypes

        if (size := block.stop - block.start) < BLOCK_BYTES:
            return allocate([size])[0]
        memory = self._free_buffers.pop() if self._free_buffers else allocate([size])[0]
        lent = (ctypes.c_ubyte * size).from_buffer(memory)
        weakref.finalize(lent, self._free_buffers.append, memory)
        return memoryview(lent).cast("B")

    def _trim(self, kept: list[_FetchedBlock]) -> None:
        """Drop the oldest blocks, to bound the memory of a reader that skips what it announced."""
        while self._held > _MOST_HELD:
            self._drop(next(block for block in self._requests if block not in kept))

    def _drop(self, block: _FetchedBlock) -> None:
        self._remaining.remove(block)
        self._pages[_page(block.source, block.start)].remove(block)
        del self._requests[block]
        self._held -= block.stop - block.start

    def close(self) -> None:
        with self._lock:
            self._pages.clear()
            self._requests.clear()
            self._free_buffers = []
            for source in self._sources:
                with suppress(ValueError):
                    source.plans.remove(self)
