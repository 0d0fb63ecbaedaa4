"""Threads for one call. None outlives it, so nothing needs repair after a `fork`."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Generic, Self, TypeVar

from hptio.runtime.interrupts import WAKE_SECONDS, Event, uninterrupted
from hptio.runtime.machine import memory_budget, usable_cpus
from hptio.runtime.progress import ProgressBar
from hptio.runtime.scratch import Scratch

T = TypeVar("T")
R = TypeVar("R")

_MOST_BATCH_BYTES = 16 << 20
#: Set while Ctrl-C waits for threads. One that pauses for long waits on this, and gives up.
INTERRUPTED = Event()


def fulfil(future: Future[R], call: Callable[[], R]) -> None:
    """Give the future the outcome of the call, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


class _Failure(list[BaseException]):
    pass


class _Job(Generic[R]):
    """Offered to the pool, but run by the caller if it gets there first.

    Not a `Future`, whose lock a Ctrl-C can leave held.
    """

    def __init__(self, call: Callable[[], R]) -> None:
        self._call, self._taken = call, threading.Lock()
        self._outcome: SimpleQueue[R | _Failure] = SimpleQueue()

    def take(self) -> bool:
        """True for the first to ask, and for nobody else."""
        return self._taken.acquire(blocking=False)

    def help(self) -> None:
        try:
            self.steal()
        except BaseException as error:
            self._outcome.put(_Failure([error]))

    def steal(self) -> bool:
        if is_ours := self.take():
            self._outcome.put(self._call())
        return is_ours

    def is_done(self) -> bool:
        return not self._outcome.empty()

    def result(self) -> R:
        """Waits for it, and gives it once."""
        while True:
            try:
                outcome = self._outcome.get(timeout=WAKE_SECONDS)
                break
            except Empty:
                pass
        if isinstance(outcome, _Failure):
            raise outcome.pop()  # Which leaves no cycle through this frame.
        return outcome


class Workers:
    """`threads` threads, the calling one among them, and their progress."""

    def __init__(self, threads: int | None = None, progress: str | None = None) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self.threads = threads or usable_cpus()
        self._is_callers_choice = threads is not None
        self._pool: ThreadPoolExecutor | None = None
        self._has_ended = False
        self._spare: list[Scratch] = []
        self._bar = ProgressBar.on_terminal(progress) if progress else None

    def __enter__(self) -> Self:
        self._has_ended = False
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_ended = True
        if self._pool:
            try:
                if exception and exception[0] is KeyboardInterrupt:
                    with uninterrupted():
                        INTERRUPTED.set()
                self._stop_helpers()
            finally:
                with uninterrupted():
                    INTERRUPTED.clear()
        if self._bar:
            self._bar.close()

    def at_most(self, threads: int) -> None:
        """Use no more from now on, unless the caller named a number. Not for use in mid-job."""
        if threads < self.threads and not self._is_callers_choice:
            self._stop_helpers()
            self.threads, self._spare = threads, []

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
        budget = memory_budget()
        self.at_most(max(1, budget // (copies * least + per_thread)))
        each = (budget - self.threads * per_thread) // (self.threads + 2) // copies
        return max(least, min(each, total // (8 * self.threads), _MOST_BATCH_BYTES))

    def stream(
        self, work: Callable[[T, Scratch], R], items: Iterable[T], room: int = 4 << 20
    ) -> Iterator[R]:
        """Results in order, computed a little ahead. Each keeps its scratch until the next.

        `room` is about the memory that one takes.
        """
        waiting: deque[tuple[_Job[R], Scratch]] = deque()
        ahead = min(self.threads + 4, max(2, memory_budget() // room)) if self.threads > 1 else 1
        numbered = enumerate(items)
        while True:
            for number, item in islice(numbered, ahead - len(waiting)):
                scratch = self._spare.pop() if self._spare else Scratch()
                waiting.append((job := _Job(partial(work, item, scratch)), scratch))
                if number:  # The first job is left to the caller, so a lone one starts no thread.
                    self._submit(job)
            if not waiting:
                return
            while not waiting[0][0].is_done() and any(job.steal() for job, _ in waiting):
                pass
            job, scratch = waiting.popleft()
            yield job.result()
            scratch.clear()
            self._spare.append(scratch)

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

        helpers = [_Job(drain) for _ in range(min(self.threads, len(waiting)) - 1)]
        try:
            for helper in helpers:
                self._submit(helper)
            drain()
        finally:
            waiting.clear()  # Ctrl-C may come while the helpers start.
        for helper in helpers:
            if not helper.take():
                helper.result()

    def _submit(self, job: _Job[R]) -> None:
        """Without a thread to take it, the job stays for the caller."""
        if self.threads > 1 and not self._has_ended:
            # The interpreter may be exiting, or the system out of threads.
            with uninterrupted(), suppress(RuntimeError):
                self._pool = self._pool or ThreadPoolExecutor(self.threads - 1, "hptio")
                self._pool.submit(job.help)

    def _stop_helpers(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            with uninterrupted():
                self._pool = None
