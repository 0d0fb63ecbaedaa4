"""Saves that run in the background, from a copy of the tensors.

The interpreter's exit waits for them, and fails if one has failed and nobody has seen that.
"""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Unpack

from hptio.api.saving import PreparedSave, SaveKeywords, prepare_save
from hptio.checkpoint.checkpoint import LoadedBase
from hptio.checkpoint.ranges import read_all
from hptio.checkpoint.tree import map_tensors, tensors_of
from hptio.errors import HptioError
from hptio.folders.bases import usable_base_tensors
from hptio.folders.options import SaveOptions
from hptio.folders.save_queue import QueuedSave, absolute_location
from hptio.formats.common.writing import Content
from hptio.relatives.counterparts import counterparts_in
from hptio.runtime.workers import Workers
from hptio.schema.sources import as_base, as_memory_tensors, snapshot_base
from hptio.storage import platform
from hptio.storage.publish.file import Dest
from hptio.storage.urls import redacted

#: The futures of the jobs that are running, and of the failed ones that nobody has looked at.
_unfinished: set[Future[None]] = set()
_unseen_failures: set[Future[None]] = set()
_is_exiting = False


class _WatchedFuture(Future[None]):
    """A running job's future, which records whether anybody has seen its failure."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def set_exception(self, exception: BaseException | None) -> None:
        _unseen_failures.add(self)
        super().set_exception(exception)
        if _is_exiting:
            _fail_exit_if_unseen()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        _unseen_failures.discard(self)
        return failure

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()


class _FailingOutput:
    """Standard output, but its last flush fails if a failure is still unseen.

    That is the one way to change the exit status which skips no clean-up, as `os._exit` would.
    """

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        # A child that multiprocessing has forked flushes, and ends without finalising.
        processes = sys.modules.get("multiprocessing")
        self._is_forked = bool(processes and processes.parent_process())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        if self._stream is not None and not self._stream.closed:
            self._stream.flush()
        if _unseen_failures and (self._is_forked or sys.is_finalizing()):
            failure = Future.exception(next(iter(_unseen_failures)))
            raise HptioError(f"a background save failed: {failure!r}")


def _fail_exit_if_unseen() -> None:
    """Make the exit that has begun fail, unless every failure has been seen by its end."""
    if _unseen_failures and not isinstance(sys.stdout, _FailingOutput):
        sys.stdout = _FailingOutput(sys.stdout)


def _on_exit() -> None:
    global _is_exiting
    wait(list(_unfinished))
    _is_exiting = True
    _fail_exit_if_unseen()


def _on_fork() -> None:
    """Fail the parent's futures in a forked child, which lacks their threads."""
    _unseen_failures.clear()
    while _unfinished:
        future = _unfinished.pop()
        Future.__init__(future)  # A new lock, and none of the parent's callbacks.
        error = HptioError("this save runs in the parent process; wait for it there")
        Future.set_exception(future, error)  # It is no failure of this process.


platform.after_fork(_on_fork)
try:
    # Python shuts all thread pools before it runs `atexit`, and asyncio needs one to look up an
    # object store's host. This hook runs before that, and also in a child of multiprocessing.
    threading._register_atexit(_on_exit)  # type: ignore[attr-defined]
except RuntimeError:
    _is_exiting = True


def _run_on_thread(job: Callable[[], None]) -> Future[None]:
    """Start a job on a new thread, or run it here if no thread can be had."""
    future = _WatchedFuture()

    def run() -> None:
        try:
            job()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the snapshot.
            future.set_exception(error)
        else:
            future.set_result(None)
        finally:
            _unfinished.discard(future)

    _unfinished.add(future)
    # The interpreter waits for such a thread, unless it is already past that point in its exit.
    if threading.main_thread().is_alive():
        with suppress(RuntimeError):
            threading.Thread(target=run, name="hptio-save", daemon=False).start()
            return future
    run()
    return future


def run_in_order(save: Callable[[], None], dest: Dest, base: Any) -> Future[None]:
    """Start a save on a thread, after the earlier ones to its destination and its base."""

    def job() -> None:
        try:
            with turn.running():
                save()
        except BaseException as error:
            # The future may never be looked at, or only after days of training.
            where = redacted(dest) if isinstance(dest, str) else dest
            logging.getLogger("hptio").error("the background save to %r failed: %r", where, error)
            raise

    turn = QueuedSave(dest, base)
    return _run_on_thread(job)


class Snapshot:
    """A copy of the tensors of a save. Encoding has already copied everything else."""

    def __init__(self, content: Content, threads: int | None) -> None:
        with Workers(threads) as workers:
            self._parts = [(content, read_all(tensors_of(content.root), workers))]

    def take(self) -> Content:
        """Give the content with the copies, once, so that this object keeps no tensor alive."""
        content, data = self._parts.pop()
        copies = as_memory_tensors(data)
        return replace(
            content,
            root=map_tensors(content.root, lambda _, old: copies[old]),
            settings={new: content.settings[old] for old, new in copies.items()},
            placements={copies[old]: place for old, place in content.placements.items()},
        )


def start_save(
    obj: Any,
    dest: Dest,
    options: SaveOptions,
    write: Callable[[PreparedSave], None] = lambda saving: saving.write(),
) -> Future[None]:
    """Copy `obj`, and `write` the copy in the background. A base must be a `snapshot_base`."""
    dest = absolute_location(dest)
    saving = prepare_save(obj, dest, options)
    destination, snapshot = saving.destination, Snapshot(saving.content, options.threads)
    return run_in_order(
        lambda: write(PreparedSave(destination, snapshot.take())), dest, options.base
    )


def save_async(obj: Any, dest: Dest, **options: Unpack[SaveKeywords]) -> Future[None]:
    """Like `save`, but return as soon as `obj` has been copied, and write in the background.

    Later changes to `obj`, or to a base in memory, do not reach the file. Saves to one destination
    land in the order of their calls, and the interpreter's exit waits for them.

    Args:
        obj: What to save.
        dest: A path, a URL or a binary file.
        **options: Those of `save`.

    Returns:
        A future. Its `result()` raises a failure to write, which is also logged. If nothing asks
        for that failure, the program exits with a status other than 0.

    Raises:
        SchemaError: At once, if a value cannot be saved.

    Example:
        >>> weight = np.zeros(2)
        >>> saving = hptio.save_async(weight, "weight.hpt")
        >>> weight += 1
        >>> saving.result()
        >>> hptio.load("weight.hpt")
        array([0., 0.])
    """
    if isinstance(base := as_base(options.get("base")), LoadedBase):
        # Once both are copied, nothing would show which tensors were the same.
        tensors = usable_base_tensors(
            counterparts_in(base.root), getattr(as_base(obj), "root", None)
        )
        base = None if tensors is None else LoadedBase(tensors, base.name, base.dependencies)
    options["base"] = snapshot_base(base, options.get("threads"))
    return start_save(obj, dest, SaveOptions(**options))


def _raise_first_failure(futures: list[Future[None]]) -> None:
    """Wait for all futures, and raise the first failure. The others count as seen too."""
    for failure in [future.exception() for future in futures]:
        if failure is not None:
            raise failure


class BackgroundJobs:
    """The saves of a training run that nobody has waited for, and the jobs that follow them.

    A copy in another process, forked or pickled, has nothing to wait for.
    """

    def __init__(self) -> None:
        self._by_process: dict[int, list[Future[None]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BackgroundJobs, ()

    @property
    def _futures(self) -> list[Future[None]]:
        return self._by_process.setdefault(os.getpid(), [])

    def is_running(self) -> bool:
        return not all(future.done() for future in self._futures)

    def add(self, future: Future[None]) -> None:
        self._futures.append(future)

    def then(
        self, job: Callable[[], object], cleanup: AbstractContextManager[Any] | None = None
    ) -> None:
        """Run `job` if all earlier jobs succeed. In any case, exit `cleanup` afterwards."""
        earlier = list(self._futures)

        def run() -> None:
            with cleanup or nullcontext():
                _raise_first_failure(earlier)
                try:
                    job()
                except Exception as error:
                    # Nobody may wait for it until hours of training later.
                    logging.getLogger("hptio").error("a checkpoint was not finished: %r", error)
                    raise

        self.add(_run_on_thread(run))

    def join(self) -> None:
        """Wait for all jobs, but leave a failure for `wait` to raise."""
        wait(self._futures)

    def wait(self) -> None:
        """Wait for all jobs, and raise the first failure, once."""
        self.join()  # If this is interrupted, all jobs are still pending.
        _raise_first_failure(self._by_process.pop(os.getpid(), []))
