"""A folder of numbered checkpoints."""

import errno
import json
import logging
import operator
import os
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from hptio.api.keywords import LoadKeywords
from hptio.api.loading import load, load_into
from hptio.api.saving import Saving
from hptio.checkpoint.lineage import BaseLink
from hptio.compress import Compress
from hptio.errors import (
    Allow,
    BaseMismatchError,
    CorruptError,
    FormatError,
    LimitError,
    listing,
    warn,
)
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions, SaveOptions
from hptio.relatives.counterparts import counterparts_in
from hptio.runtime import limits
from hptio.schema.bases import as_base, lasting_base
from hptio.storage.access import is_write_protected
from hptio.storage.folder import StorageOptions
from hptio.training import background
from hptio.training.lock import WriterLock
from hptio.training.retention import Retention
from hptio.training.run_folder import RunFolder
from hptio.training.steps import ABANDONED, BEST, METRICS, Steps, file_name, folder_name

if TYPE_CHECKING:
    from hptio.distributed.ranks import Ranks

T = TypeVar("T")
#: Writes a step over the base that its argument opens, or else in full.
_Write = Callable[[AbstractContextManager[BaseLink] | None], None]

# What reading a step raises if it is damaged, or one that it depends on.
_DAMAGE = (CorruptError, FormatError, BaseMismatchError)


def _checked(step: int) -> int:
    if (step := operator.index(step)) < 0:
        raise ValueError(f"a step must not be negative, and this is {step}")
    return step


def _the_same(steps: list[T]) -> T:
    if len(set(steps)) > 1:
        raise ValueError(f"every rank must name the same step, but they name {steps}")
    return steps[0]


class CheckpointManager:
    """Saves the steps of a run in the background. One may save to a folder, and any number read it.

    If a state is sharded, every rank has a manager and makes each `save` and `restore_into`.

    Args:
        folder: A path or a URL.
        keep: How many of the last steps to keep, or None for all. Their bases stay too.
        full_every: One save in so many is full. Each other is a delta over the step before it.
        base: The full steps are deltas over this, which must not change. One in memory is copied.
        best: The name of a metric. The steps that are best by it are kept as well, by later
            managers too.
        mode: Whether the best has the "min" or the "max".
        keep_best: How many of the best to keep.
        compress: As for `save`.
        metadata: As for `save`.
        threads: How many to use. By default one for each core.
        storage_options: For the file system of a URL.
        process_group: The ranks that save together, even a state without sharded tensors. By
            default all ranks, once a state has any.
        allow: For ranks that save together, as for `hptio.distributed.save`.

    Raises:
        HptioError: From `save`, if another manager is saving to the folder.
        FileNotFoundError: From `restore`, `metrics` and `best_step`, if there is no such step.
        CorruptError: From `restore`, if no step is intact.

    Example:
        >>> with hptio.CheckpointManager("run", keep=2, best="loss") as manager:
        ...     for step, loss in enumerate([0.9, 0.2, 0.5, 0.4, 0.3]):
        ...         manager.save(step, {"step": step}, metrics={"loss": loss})
        >>> manager.steps(), manager.best_step(), manager.restore()
        ([1, 3, 4], 1, {'step': 4})
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep: int | None = 3,
        *,
        full_every: int = 1,
        base: Any = None,
        best: str | None = None,
        mode: str = "min",
        keep_best: int = 1,
        compress: Compress | str | None = None,
        metadata: Mapping[str, str] | None = None,
        threads: int | None = None,
        storage_options: StorageOptions = None,
        process_group: Any = None,
        allow: Allow = (),
    ) -> None:
        if operator.index(full_every) < 1:
            raise ValueError(f"full_every must be at least 1, not {full_every}")
        self._longest_chain = min(full_every, limits.BASES.most)
        self._retention = Retention(keep, best, mode, keep_best)
        self._run_folder = RunFolder(folder, storage_options)
        self._name = self._run_folder.folder.name
        self._options = SaveOptions(
            base=lasting_base(base, threads),
            compress=compress,
            metadata=metadata,
            threads=threads,
            storage_options=storage_options,
            allow=allow,
        )
        self._group = process_group
        self._ranks: Ranks | None = None
        self._lock = threading.RLock()
        self._writer = WriterLock(self._run_folder.folder)
        #: The save that nobody has waited for, by process: a forked child has none.
        self._pending: dict[int, Future[None]] = {}
        self._damaged: set[int] = set()
        #: What the writer knows of the folder, so that a save need not list it.
        self._steps = Steps(self._run_folder)
        self._newest: int | None = None
        #: The step that was last saved or restored.
        self._current: int | None = None

    def __enter__(self) -> Self:
        self._writer.users += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._writer.users -= 1
        self.close()

    def close(self) -> None:
        """Call `wait`, and leave the folder to another manager. A later `save` claims it again."""
        with self._lock:
            self._settle()
            self._writer.release()
            self.wait()

    def steps(self) -> list[int]:
        """The steps that are in the folder now, oldest first."""
        return Steps(self._run_folder).listed()

    def metrics(self, step: int) -> dict[str, float]:
        """Those that were saved with this step."""
        self._settle()
        return Steps(self._run_folder).metrics(self._existing(step, self.steps()))

    def best_step(self) -> int:
        """By the metric `best`, of those that are not known to be damaged."""
        if (rule := self._retention.rule) is None:
            raise ValueError("no step is the best unless best= names a metric")
        self._settle()
        steps = Steps(self._run_folder)
        for step in rule.ranked(steps.listed(), steps.metrics):
            if self._is_sound(step, steps):
                return step
        found = f"no step has the metric {self._retention.best!r}"
        raise FileNotFoundError(errno.ENOENT, found, self._name)

    def wait(self) -> None:
        """Wait for the save in progress. If it failed, raise its error, once."""
        with self._lock:
            self._settle()  # If this is interrupted, the save is still pending.
            if future := self._pending.pop(os.getpid(), None):
                future.result()

    def _settle(self) -> None:
        """A failed save is no obstacle to reading; the next `save` or `wait` raises it."""
        if future := self._pending.get(os.getpid()):
            wait([future])

    def save(self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Copy the state and write it in the background, with its metrics: numbers by name.

        This first calls `wait`, so there is never more than one copy in memory. Saving a step
        that is earlier than others rolls the run back: they move to the subfolder `abandoned`.
        """
        with self._lock, self._writer.in_use():
            if ranks := self._ranks_for(state):
                future = self._start_together(ranks, step, state, metrics)
            else:
                future = self._start_alone(_checked(step), state, metrics)
            self._pending[os.getpid()] = self._writer.saving = future

    def _ranks_for(self, state: Any) -> "Ranks | None":
        """None if this process saves and restores by itself."""
        dist = sys.modules.get("torch.distributed")
        if self._ranks is None and dist and dist.is_available() and dist.is_initialized():
            from hptio.distributed.holdings import is_sharded
            from hptio.distributed.ranks import Ranks

            if self._group is not None or is_sharded(state):
                self._ranks = Ranks(self._group).apart()
        return self._ranks

    def _start_alone(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None
    ) -> Future[None]:
        options = self._options_with(metrics)
        self.wait()
        plan = self._plan(step)

        def write(saving: Saving, over: AbstractContextManager[BaseLink] | None) -> None:
            with over or nullcontext() as link:
                replace(saving, content=replace(saving.content, base=link)).write()

        return background.start(
            state,
            self._run_folder.address(file_name(step)),
            options,
            lambda saving: self._write(step, *plan, partial(write, saving)),
        )

    def _start_together(
        self, ranks: "Ranks", step: int, state: Any, metrics: Mapping[str, Any] | None
    ) -> Future[None]:
        """The first rank holds the lock, and alone decides what is removed."""
        from hptio.distributed.share import Share

        self._settle()  # Until then, the background is using the ranks' group.
        ranks.on_each(self.wait)
        step = ranks.agree(lambda: _checked(step), _the_same)
        # In a pipeline, only the last stage has the loss.
        given: dict[str, float] = ranks.agree(
            lambda: {name: float(value) for name, value in (metrics or {}).items()},
            lambda offers: dict(ChainMap(*offers)),
        )
        metadata, plan = ranks.on_first(
            lambda: (dict(self._options_with(given).metadata or {}), self._plan(step))
        )
        place = self._run_folder.address(folder_name(step))
        share = Share(ranks, state, place, replace(self._options, metadata=metadata))
        snapshot = ranks.on_each(lambda: background.Snapshot(share.take(), self._options.threads))

        def run() -> None:
            self._write(step, *plan, partial(share.write, snapshot.take()), ranks)

        return background.run_in_turn(run, place, self._options.base)

    def _options_with(self, metrics: Mapping[str, Any] | None) -> SaveOptions:
        if not metrics:
            return self._options
        if not all(isinstance(name, str) for name in metrics):
            raise TypeError(f"the names of metrics must be strings, not {list(metrics)}")
        if (best := self._retention.best) is not None and best not in metrics:
            self._check_is_recorded(best, list(metrics))
        own = {METRICS: json.dumps({name: float(value) for name, value in metrics.items()})}
        if rule := self._retention.rule:
            own[BEST] = json.dumps(rule._asdict())
        return replace(self._options, metadata={**(self._options.metadata or {}), **own})

    def _check_is_recorded(self, best: str, names: list[str]) -> None:
        """Refuse a metric that no step has: if it is mistyped, the best step would be removed."""
        self._settle()
        steps = Steps(self._run_folder)
        if not any(best in steps.metrics(step) for step in reversed(steps.listed())):
            raise ValueError(
                f"the metrics {names} lack {best!r}, and no step has it. Correct the name, or give "
                'it as float("nan") until it is first measured'
            )
        warn(f"the metrics {names} lack {best!r}, so this step cannot be the best")

    def _plan(self, step: int) -> tuple[int | None, list[int]]:
        """Claim the folder. Returns the step before this one, and those that make way for it."""
        newest = None if self._writer.acquire() else self._newest
        self._newest = None  # Until this save has succeeded.
        if newest is not None and newest < step and not self._steps.name(step):
            return newest, []
        self._steps = Steps(self._run_folder)
        steps = self._steps.swept()
        if leaving := [each for each in steps if each >= step]:
            for base, path in self._steps.needed_by_others(leaving).items():
                raise FormatError(
                    f"step {step} would take the place of step {base}, which {path} needs as its "
                    "base; `hptio convert` makes that independent"
                )
            if leaving != [step]:
                aside = self._run_folder.folder.at(ABANDONED).name
                warn(f"step {step} rolls the run back, so the steps {leaving} will move to {aside}")
        return max((each for each in steps if each < step), default=None), leaving

    def _write(
        self,
        step: int,
        previous: int | None,
        leaving: list[int],
        write: _Write,
        ranks: "Ranks | None" = None,
    ) -> None:
        """In the background. Wherever this is cut short, each step in the folder has its bases."""
        once: Callable[[Callable[[], Any]], Any] = ranks.on_first if ranks else operator.call
        chain = once(partial(self._make_way, step, previous, leaving))
        if not (chain and self._write_over(chain, write, "../" if ranks else "")):
            write(None)
        once(partial(self._finish, step, leaving, is_folder=bool(ranks)))

    def _make_way(self, step: int, previous: int | None, leaving: list[int]) -> list[int]:
        """Returns the chain of steps to write over, which is empty if a full step is due."""
        steps, later = self._steps, [each for each in leaving if each != step]
        if later or (leaving and step != self._current):
            steps.copy_aside(leaving)
        steps.remove([each for each in later if step in steps.chain(each)])
        if previous is None or self._longest_chain == 1 or not self._is_sound(previous, steps):
            return []
        return chain if len(chain := steps.chain(previous)) < self._longest_chain else []

    def _write_over(self, chain: list[int], write: _Write, way_up: str) -> bool:
        """All that the delta needs is read, and so is checked."""
        options = LoadOptions(
            base=self._options.base, storage_options=self._options.storage_options
        )

        @contextmanager
        def link() -> Iterator[BaseLink]:
            with self._opened(chain, options) as base:
                name = self._steps.name(chain[0]) or file_name(chain[0])
                yield BaseLink(way_up + name, name, counterparts_in(base.root))

        try:
            write(link())
        except (*_DAMAGE, FileNotFoundError, LimitError) as error:
            logging.getLogger("hptio").warning("step %d cannot be a base: %s", chain[0], error)
            self._damaged.add(chain[0])
            return False
        return True

    def _finish(self, step: int, leaving: list[int], is_folder: bool) -> None:
        """Once the step is durable, and every rank's file with it."""
        steps, later = self._steps, set(leaving) - {step}
        if step in leaving and is_folder:  # It may have been there in the other form.
            self._run_folder.remove([file_name(step)])
        elif step in leaving:
            steps.remove_folder(step)
        steps.forget(step)
        steps.remove(later)
        self._damaged -= {step, *later}
        self._newest = self._current = step
        self._rotate(step)

    def _is_sound(self, step: int, steps: Steps) -> bool:
        """As far as is known without reading its tensors."""
        return all(steps.opens(each) and each not in self._damaged for each in steps.chain(step))

    def _rotate(self, saved: int) -> None:
        if self._retention.keep is None:
            return
        steps = self._steps
        listed = [step for step in steps.listed() if step <= saved]
        sound = [step for step in listed if self._is_sound(step, steps)]
        wanted = self._retention.wanted(listed, sound, steps.metrics, steps.rule)
        if old := set(listed) - steps.with_bases(wanted):
            paths = (
                (step, self._run_folder.address(path)) for step in old for path in steps.files(step)
            )
            old -= {step for step, path in paths if is_write_protected(path)}
            steps.remove(old - steps.with_bases(steps.needed_by_others(old)))

    @overload
    def restore(
        self, step: int | None = None, *, cls: type[T], **options: Unpack[LoadKeywords]
    ) -> T: ...
    @overload
    def restore(
        self, step: int | None = None, cls: Any = None, **options: Unpack[LoadKeywords]
    ) -> Any: ...
    def restore(
        self, step: int | None = None, cls: Any = None, **options: Unpack[LoadKeywords]
    ) -> Any:
        """Load this step, or else the newest intact one. `cls` and the options are for `load`."""
        return self._restore(step, partial(load, cls=cls), dict(options), None)[1]

    def restore_into(self, state: Any, step: int | None = None, **options: Any) -> int:
        """Fill `state` from this step, or else from the newest intact one, and return that step.

        The options are for `load_into`, or if the ranks save together for `hptio.distributed.load`.
        All ranks then restore the same step, however many there were when it was saved.
        """
        with self._lock:
            if (ranks := self._ranks_for(state)) is None:
                return self._restore(step, partial(load_into, state), options, None)[0]
            from hptio.distributed.api import load as load_together

            options["process_group"] = ranks.group
            return self._restore(step, partial(load_together, state), options, ranks)[0]

    def _restore(
        self,
        step: int | None,
        read: Callable[..., T],
        options: dict[str, Any],
        ranks: "Ranks | None",
    ) -> tuple[int, T]:
        options.setdefault("storage_options", self._options.storage_options)
        if options.get("base") is None:
            options["base"] = self._options.base
        listed = partial(ranks.on_first, self.steps) if ranks else self.steps
        attempt = partial(self._load, read=read, options=options, ranks=ranks)
        with self._lock:
            self._settle()
            step = ranks.agree(lambda: step, _the_same) if ranks else step
            if (steps := listed()) and step is None:
                return self._newest_intact(steps, listed, attempt)
            return (step := self._existing(step, steps)), attempt(step)

    def _existing(self, step: int | None, steps: list[int]) -> int:
        if step is None or step not in steps:
            found = f"there is no step {step}, only {steps}" if steps else "there are no steps"
            raise FileNotFoundError(errno.ENOENT, found, self._name)
        return operator.index(step)

    def _newest_intact(
        self, steps: list[int], listed: Callable[[], list[int]], attempt: Callable[[int], T]
    ) -> tuple[int, T]:
        passed: dict[int, str] = {}
        while untried := [step for step in steps if step not in passed]:
            try:
                state = attempt(step := untried[-1])
            except (*_DAMAGE, FileNotFoundError) as error:
                # If it has gone, the writer has removed it, and has saved a newer one.
                if step in (steps := listed()):
                    passed[step] = f"step {step}: {error}"
            else:
                self._damaged.update(passed)
                if passed:
                    warn(listing(f"restored step {step}, and passed over", [*passed.values()]))
                return step, state
        self._damaged.update(passed)
        raise CorruptError(listing(f"{self._name} has no intact step", [*passed.values()]))

    def _load(
        self, step: int, read: Callable[..., T], options: dict[str, Any], ranks: "Ranks | None"
    ) -> T:
        opening = LoadOptions(
            base=as_base(options["base"]),
            direct=options.get("direct"),
            storage_options=options["storage_options"],
        )
        with ExitStack() as stack:

            def locate() -> tuple[str, Any]:
                # Without a fixed base, each file finds its own.
                bases = [] if opening.base is None else Steps(self._run_folder).chain(step)[1:]
                return self._path(step), stack.enter_context(self._opened(bases, opening))

            path, base = ranks.on_each(locate) if ranks else locate()
            state = read(path, **{**options, "base": base})
        self._current = step
        return state

    @contextmanager
    def _opened(self, chain: list[int], options: LoadOptions) -> Iterator[Any]:
        """The first of a chain of steps as a base, with `options.base` beneath the last."""
        with ExitStack() as stack:
            for step in reversed(chain):
                try:
                    opened = stack.enter_context(open_checkpoint(self._path(step), options))
                except FileNotFoundError:
                    if self._steps.name(step):
                        raise
                    missing = f"step {step} of {self._name} is needed as a base, but is missing"
                    raise BaseMismatchError(missing) from None
                options = replace(options, base=as_base(opened))
            yield options.base

    def _path(self, step: int) -> str:
        return self._run_folder.address(self._steps.name(step) or file_name(step))
