"""Saves that go on after the call has returned."""

import logging
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

from hptio.api.keywords import SaveKeywords
from hptio.api.saving import Saving, prepare
from hptio.checkpoint.held import HeldBase
from hptio.checkpoint.reading import read_all
from hptio.checkpoint.tree import map_tensors, tensors_of
from hptio.errors import HptioError
from hptio.folders.bases import not_being_saved
from hptio.folders.options import SaveOptions
from hptio.folders.order import Turn, anchored
from hptio.formats.common.content import Content
from hptio.relatives.counterparts import counterparts_in
from hptio.runtime.workers import Workers
from hptio.schema.bases import as_base, as_copies, lasting_base
from hptio.storage import platform
from hptio.storage.publish.file import Dest
from hptio.storage.urls import redacted
from hptio.training.outcomes import Outcome

_unfinished: set[Future[None]] = set()


def _disown_the_parents() -> None:
    """A forked child has the futures but not their threads, and must not wait for ever."""
    while _unfinished:
        future = _unfinished.pop()
        Future.__init__(future)  # A new lock, and none of the parent's callbacks.
        error = HptioError("this save runs in the parent process; wait for it there")
        Future.set_exception(future, error)  # It is no failure of this process.


platform.after_fork(_disown_the_parents)
# Python shuts all thread pools before it joins threads or runs `atexit`, and asyncio needs one to
# look up an object store's host. This hook, which the pools use too, runs before theirs.
with suppress(RuntimeError):  # The exit has begun.
    threading._register_atexit(lambda: wait(list(_unfinished)))  # type: ignore[attr-defined]


class Snapshot:
    """Content with its own copy of the tensors. Encoding has already copied everything else."""

    def __init__(self, content: Content, threads: int | None) -> None:
        with Workers(threads) as workers:
            self._parts = [(content, read_all(tensors_of(content.root), workers))]

    def take(self) -> Content:
        """Only once, so that nothing here keeps the copy or the caller's tensors alive."""
        content, data = self._parts.pop()
        copies = as_copies(data)
        return replace(
            content,
            root=map_tensors(content.root, lambda _, old: copies[old]),
            settings={new: content.settings[old] for old, new in copies.items()},
            placements={copies[old]: place for old, place in content.placements.items()},
        )


def start(
    obj: Any,
    dest: Dest,
    options: SaveOptions,
    write: Callable[[Saving], None] = lambda saving: saving.write(),
) -> Future[None]:
    """`write` runs in the background, with the copy. A base must be a `lasting_base`."""
    dest = anchored(dest)
    saving = prepare(obj, dest, options)
    destination, snapshot = saving.destination, Snapshot(saving.content, options.threads)
    return run_in_turn(lambda: write(Saving(destination, snapshot.take())), dest, options.base)


def run_in_turn(save: Callable[[], None], dest: Dest, base: Any) -> Future[None]:
    """Start a save on a thread, after the earlier ones to its destination and its base."""
    future = Outcome()

    def run() -> None:
        try:
            with turn.taken():
                save()
        except BaseException as error:
            # The future may never be looked at, or only after days of training.
            where = redacted(dest) if isinstance(dest, str) else dest
            logging.getLogger("hptio").error("the background save to %r failed: %r", where, error)
            traceback.clear_frames(error.__traceback__)  # They hold the snapshot.
            future.set_exception(error)
        else:
            future.set_result(None)
        finally:
            _unfinished.discard(future)

    # The interpreter waits for such a thread, unless it is already past that point in its exit.
    thread = threading.Thread(target=run, name="hptio-save", daemon=False)
    _unfinished.add(future)
    turn = Turn(dest, base)
    if threading.main_thread().is_alive():
        with suppress(RuntimeError):  # There is no thread to be had.
            thread.start()
            return future
    run()
    return future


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
    if isinstance(base := as_base(options.get("base")), HeldBase):
        # Once both are copied, nothing would show which tensors were the same.
        tensors = not_being_saved(counterparts_in(base.root), getattr(as_base(obj), "root", None))
        base = None if tensors is None else HeldBase(tensors, base.name, base.lineage)
    options["base"] = lasting_base(base, options.get("threads"))
    return start(obj, dest, SaveOptions(**options))
