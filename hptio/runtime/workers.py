"""Threads for one call. None outlives it, so nothing needs repair after a `fork`."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Generic, Self, TypeVar

from hptio.runtime.machine import memory_budget, usable_cpus
from hptio.runtime.progress import ProgressBar
from hptio.runtime.scratch import Scratch

T = TypeVar("T")
R = TypeVar("R")

_MOST_BATCH_BYTES = 16 << 20
#: Set while Ctrl-C waits for threads. One that pauses for long waits on this, and gives up.
INTERRUPTED = threading.Event()


def fulfil(future: Future[R], call: Callable[[], R]) -> None:
    """Give the future the outcome of the call, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


@dataclass
class _Job(Generic[R]):
    """Offered to the pool, but run by the caller if it gets there first."""

    call: Callable[[], R]
    scratch: Scratch
    future: Future[R]

    def steal(self) -> bool:
        if not self.future.cancel():
            return False
        self.future = Future()
        self.future.set_result(self.call())
        return True


class Workers:
    """`threads` threads, the calling one among them, and their progress."""

    def __init__(self, threads: int | None = None, progress: str | None = None) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self.threads = threads or usable_cpus()
        self._is_callers_choice = threads is not None
        self._pool: ThreadPoolExecutor | None = None
        self._spare: list[Scratch] = []
        self._bar = ProgressBar.on_terminal(progress) if progress else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pool:
            if exception and exception[0] is KeyboardInterrupt:
                INTERRUPTED.set()
            try:
                self._pool.shutdown(cancel_futures=True)
            finally:
                INTERRUPTED.clear()
        if self._bar:
            self._bar.close()

    def at_most(self, threads: int) -> None:
        """Use no more from now on, unless the caller named a number. Not for use in mid-job."""
        if threads < self.threads and not self._is_callers_choice:
            if self._pool:
                self._pool.shutdown()
            self.threads, self._pool, self._spare = threads, None, []

    def expect(self, nbytes: int) -> None:
        if self._bar:
            self._bar.expect(nbytes)

    def advance(self, nbytes: int) -> None:
        if self._bar:
            self._bar.advance(nbytes)

    def batch_bytes(self, total: int, least: int, copies: int, per_thread: int = 0) -> int:
        """How much to `stream` at once, if each byte needs room so many times over.

        If the budget does not let every thread have the `least`, there will be fewer threads.
        """
        self.at_most(max(1, memory_budget() // (copies * least + per_thread)))
        each = (memory_budget() - self.threads * per_thread) // (self.threads + 2) // copies
        return max(least, min(each, total // (8 * self.threads), _MOST_BATCH_BYTES))

    def stream(
        self, work: Callable[[T, Scratch], R], items: Iterable[T], room: int = 4 << 20
    ) -> Iterator[R]:
        """Results in order, computed a little ahead. Each keeps its scratch until the next.

        `room` is about the memory that one takes.
        """
        waiting: deque[_Job[R]] = deque()
        ahead = min(self.threads + 4, max(2, memory_budget() // room)) if self.threads > 1 else 1
        numbered = enumerate(items)
        while True:
            for number, item in islice(numbered, ahead - len(waiting)):
                scratch = self._spare.pop() if self._spare else Scratch()
                call = partial(work, item, scratch)
                # The first job is left to the caller, so a lone one starts no thread.
                waiting.append(_Job(call, scratch, self._submit(call) if number else Future()))
            if not waiting:
                return
            while not waiting[0].future.done() and any(job.steal() for job in waiting):
                pass
            job = waiting.popleft()
            yield job.future.result()
            job.scratch.clear()
            self._spare.append(job.scratch)

    def run(self, work: Callable[[T, Scratch], object], items: Iterable[T]) -> None:
        """Do all the work, for its effects. After a failure nothing more is started."""
        waiting = deque(items)

        def drain() -> None:
            scratch = Scratch()
            try:
                while waiting:
                    try:
                        item = waiting.popleft()
                    except IndexError:
                        return
                    work(item, scratch)
                    scratch.clear()
            finally:
                waiting.clear()

        try:
            helpers = [self._submit(drain) for _ in range(min(self.threads, len(waiting)) - 1)]
            drain()
        finally:
            waiting.clear()  # Ctrl-C may come while the helpers start.
        for helper in helpers:
            if not helper.cancel():
                helper.result()

    def _submit(self, call: Callable[[], R]) -> Future[R]:
        """Without a thread to take it, the future stays pending and the caller does the work."""
        future: Future[R] = Future()
        if self.threads > 1:
            self._pool = self._pool or ThreadPoolExecutor(self.threads - 1, "hptio")
            # The interpreter may be exiting, or the system out of threads. In the second case the
            # pool has queued the work all the same, so the future must be one that we can cancel.
            with suppress(RuntimeError):
                self._pool.submit(fulfil, future, call)
        return future
