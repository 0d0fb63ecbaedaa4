"""The thread pool of one call, and what makes threads safe against Ctrl-C.

No thread outlives its call, so nothing needs repair after a `fork`.

Ctrl-C raises wherever the main thread stands, and `threading` does not survive that. Inside one of
its conditions, the exception leaves a lock held or becomes a `RuntimeError`. Inside the finaliser
of a thread or a pool, Python drops it.
"""

import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Generic, Self, TypeVar

from hptio.runtime.machine import memory_budget, usable_cpus
from hptio.runtime.memory import Scratch
from hptio.runtime.terminal import ProgressBar

T = TypeVar("T")
R = TypeVar("R")

_MAX_BATCH_BYTES = 16 << 20
#: The timeout for a wait that may be long. On Windows, Ctrl-C takes effect only between waits.
WAKE_SECONDS = 0.1 if sys.platform == "win32" else None


class _InterruptibleEvent(threading.Event):
    """An event whose `wait` Ctrl-C can end, on Windows too."""

    def wait(self, timeout: float | None = None) -> bool:
        while WAKE_SECONDS and (timeout is None or timeout > WAKE_SECONDS):
            if super().wait(WAKE_SECONDS):
                return True
            timeout = timeout and timeout - WAKE_SECONDS
        return super().wait(timeout)


#: Set while a Ctrl-C waits for threads to end. A thread that has to sleep waits on this instead.
INTERRUPTED = _InterruptibleEvent()


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Hold back Ctrl-C until the end of the block, so nothing inside may wait for long."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.get_ident() != threading.main_thread().ident:
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


def run_into_future(future: Future[R], call: Callable[[], R]) -> None:
    """Give the future the call's result or exception, unless the future has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


class _JobFailure(list[BaseException]):
    """Holds the exception of a job, until `pop` takes it out."""


class _Job(Generic[R]):
    """A call that either the pool or the calling thread runs, whichever claims it first.

    It is not a `Future`, whose lock a Ctrl-C can leave held.
    """

    def __init__(self, call: Callable[[], R]) -> None:
        self._call, self._claimed = call, threading.Lock()
        self._outcome: SimpleQueue[R | _JobFailure] = SimpleQueue()

    def claim(self) -> bool:
        """Returns True to the first thread that asks, and to no other."""
        return self._claimed.acquire(blocking=False)

    def try_run(self) -> bool:
        """Run the call in this thread. Returns False if another has claimed it."""
        if is_ours := self.claim():
            self._outcome.put(self._call())
        return is_ours

    def run_in_pool(self) -> None:
        try:
            self.try_run()
        except BaseException as error:
            self._outcome.put(_JobFailure([error]))

    def is_done(self) -> bool:
        return not self._outcome.empty()

    def result(self) -> R:
        """Wait for the result, which can be had only once."""
        while True:
            try:
                outcome = self._outcome.get(timeout=WAKE_SECONDS)
                break
            except Empty:
                pass
        if isinstance(outcome, _JobFailure):
            raise outcome.pop()  # Which leaves no reference cycle through this frame.
        return outcome


class Workers:
    """A pool of `threads` threads, of which the caller is one.

    With a label for `progress`, it shows a progress bar if standard error is a terminal.
    """

    def __init__(self, threads: int | None = None, progress: str | None = None) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self.threads = threads or usable_cpus()
        self._is_count_fixed = threads is not None
        self._pool: ThreadPoolExecutor | None = None
        self._has_ended = False
        self._idle_scratch: list[Scratch] = []
        self._bar = ProgressBar(progress) if progress and sys.stderr.isatty() else None

    def __enter__(self) -> Self:
        self._has_ended = False
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_ended = True
        if self._pool:
            try:
                if exception and exception[0] is KeyboardInterrupt:
                    with defer_interrupts():
                        INTERRUPTED.set()
                self._stop_pool()
            finally:
                with defer_interrupts():
                    INTERRUPTED.clear()
        if self._bar:
            self._bar.close()

    def at_most(self, threads: int) -> None:
        """Lower the number of threads, unless the caller chose it. Call this only between jobs."""
        if threads < self.threads and not self._is_count_fixed:
            self._stop_pool()
            self.threads, self._idle_scratch = threads, []

    def expect(self, nbytes: int) -> None:
        """Add to the progress bar's total."""
        if self._bar:
            self._bar.expect(nbytes)

    def advance(self, nbytes: int) -> None:
        """Move the progress bar on."""
        if self._bar:
            self._bar.advance(nbytes)

    def batch_bytes(self, total: int, least: int, copies: int, per_thread: int = 0) -> int:
        """The size of batch that keeps a job of `total` bytes within the memory budget.

        A batch takes `copies` times its size in memory, and a thread `per_thread` bytes besides.
        If the budget does not let every thread have the `least`, there will be fewer threads.
        """
        budget = memory_budget()
        self.at_most(max(1, budget // (copies * least + per_thread)))
        each = (budget - self.threads * per_thread) // (self.threads + 2) // copies
        return max(least, min(each, total // (8 * self.threads), _MAX_BATCH_BYTES))

    def stream(
        self, work: Callable[[T, Scratch], R], items: Iterable[T], room: int = 4 << 20
    ) -> Iterator[R]:
        """Yield `work(item, scratch)` for each item in order, computing a few results ahead.

        A result may lie in its scratch memory, and is then valid until the next is asked for.
        `room` is about the number of bytes that one takes.
        """
        waiting: deque[tuple[_Job[R], Scratch]] = deque()
        ahead = min(self.threads + 4, max(2, memory_budget() // room)) if self.threads > 1 else 1
        numbered = enumerate(items)
        while True:
            for number, item in islice(numbered, ahead - len(waiting)):
                scratch = self._idle_scratch.pop() if self._idle_scratch else Scratch()
                job = _Job(partial(work, item, scratch))
                waiting.append((job, scratch))
                if number:  # The first job is left to the caller, so a lone one starts no thread.
                    self._submit(job)
            if not waiting:
                return
            # Until the next result is ready, the caller runs jobs too.
            while not waiting[0][0].is_done() and any(job.try_run() for job, _ in waiting):
                pass
            job, scratch = waiting.popleft()
            yield job.result()
            scratch.clear()
            self._idle_scratch.append(scratch)

    def run(self, work: Callable[[T, Scratch], object], items: Iterable[T]) -> None:
        """Call `work(item, scratch)` for each item. After a failure, no more calls are started."""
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
            if not helper.claim():
                helper.result()

    def _submit(self, job: _Job[R]) -> None:
        """Offer a job to the pool. If no thread takes it, the caller will run it."""
        if self.threads > 1 and not self._has_ended:
            # The interpreter may be exiting, or the system out of threads.
            with defer_interrupts(), suppress(RuntimeError):
                self._pool = self._pool or ThreadPoolExecutor(self.threads - 1, "hptio")
                self._pool.submit(job.run_in_pool)

    def _stop_pool(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            with defer_interrupts():
                self._pool = None


class Sequencer:
    """Makes parallel jobs take one of their steps one at a time, in the order of their numbers.

    Jobs count from 0, and must be started in that order.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next, self._is_cancelled = 0, False
        #: A lock for each job that waits, so that only the thread that comes next is woken.
        self._waiters: dict[int, threading.Lock] = {}

    def run_in_order(self, number: int, step: Callable[[], R]) -> R | None:
        """Wait for the steps of all earlier jobs, and run this one. Returns None after `cancel`."""
        waiter = threading.Lock()
        with self._lock:
            if number != self._next and not self._is_cancelled:
                waiter.acquire()
                self._waiters[number] = waiter
        waiter.acquire()
        if self._is_cancelled:
            return None
        result = step()
        with self._lock:
            self._next += 1
            if following := self._waiters.get(self._next):
                following.release()
                del self._waiters[self._next]
        return result

    def cancel(self) -> None:
        """Release all waiting jobs, since one has failed and will never run its step."""
        with self._lock:
            self._is_cancelled = True
            for waiter in self._waiters.values():
                if waiter.locked():
                    waiter.release()
