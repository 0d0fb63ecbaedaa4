"""Threads for one call. None outlives it, so nothing needs repair after a `fork`."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Generic, Self, TypeVar

from hptio.runtime.progress import ProgressBar
from hptio.runtime.scratch import Scratch

T = TypeVar("T")
R = TypeVar("R")

# Bounds the memory of results that wait for their turn.
_MOST_AHEAD = 16


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _Job(Generic[R]):
    """Offered to the pool, but run by the caller if it gets there first."""

    def __init__(self, run: Callable[[], R], pool: ThreadPoolExecutor | None) -> None:
        self._run = run
        self.future: Future[R] = Future()
        # The pool refuses work once the interpreter is exiting, as in an atexit handler.
        with suppress(RuntimeError):
            if pool:
                self.future = pool.submit(run)

    def steal(self) -> bool:
        if not self.future.cancel():
            return False
        self.future = Future()
        self.future.set_result(self._run())
        return True


class Workers:
    """`threads` threads, the calling one among them, and their progress."""

    def __init__(self, threads: int | None = None, progress: str | None = None) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self.threads = threads or usable_cpus()
        self._pool: ThreadPoolExecutor | None = None
        self._spare: deque[Scratch] = deque()
        self._bar = ProgressBar.on_terminal(progress) if progress else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        if self._bar:
            self._bar.close()

    def expect(self, nbytes: int) -> None:
        if self._bar:
            self._bar.expect(nbytes)

    def advance(self, nbytes: int) -> None:
        if self._bar:
            self._bar.advance(nbytes)

    def stream(self, work: Callable[[T, Scratch], R], items: Iterable[T]) -> Iterator[R]:
        """Results in order, computed a little ahead. Each keeps its scratch until the next."""
        held: deque[Scratch] = deque()

        def jobs() -> Iterator[Callable[[], R]]:
            for item in items:
                held.append(self._borrow())
                yield partial(work, item, held[-1])

        for result in self._in_order(jobs(), min(3 * self.threads, _MOST_AHEAD)):
            yield result
            self._spare.append(held.popleft())

    def run(self, work: Callable[[T, Scratch], object], items: Iterable[T]) -> None:
        """Do all the work, for its effects."""

        def job(item: T) -> None:
            scratch = self._borrow()
            work(item, scratch)
            self._spare.append(scratch)

        for _ in self._in_order((partial(job, item) for item in items), 8 * self.threads):
            pass

    def _borrow(self) -> Scratch:
        try:
            scratch = self._spare.pop()
        except IndexError:
            return Scratch()
        scratch.clear()
        return scratch

    def _in_order(self, calls: Iterator[Callable[[], R]], ahead: int) -> Iterator[R]:
        waiting: deque[_Job[R]] = deque()

        def first_result() -> R:
            while not waiting[0].future.done() and any(job.steal() for job in waiting):
                pass
            return waiting.popleft().future.result()

        for number, call in enumerate(calls):
            # The first job is the caller's, so a lone one starts no thread.
            if number and not self._pool and self.threads > 1:
                self._pool = ThreadPoolExecutor(self.threads - 1, "hptio")
            waiting.append(_Job(call, self._pool if number else None))
            if len(waiting) >= (ahead if self.threads > 1 else 1):
                yield first_result()
        while waiting:
            yield first_result()
