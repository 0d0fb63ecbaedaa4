"""`CheckpointManager`: saves, rotates and restores the numbered checkpoints of a run."""

import errno
import json
import logging
import operator
import os
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from hptio.api.loading import LoadKeywords, load, load_into
from hptio.api.saving import PreparedSave
from hptio.checkpoint.dependencies import BaseLink
from hptio.compress import Compress
from hptio.errors import (
    Allow,
    BaseMismatchError,
    CorruptError,
    FormatError,
    LimitError,
    format_list,
    warn,
)
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions, SaveOptions
from hptio.relatives.counterparts import counterparts_in
from hptio.runtime import limits
from hptio.schema.sources import as_base, snapshot_base
from hptio.storage import platform
from hptio.storage.access import is_write_protected
from hptio.storage.folder import StorageOptions
from hptio.training import background
from hptio.training.lock import WriterLock
from hptio.training.retention import Retention
from hptio.training.steps import (
    ABANDONED,
    BEST_RULE_KEY,
    METRICS_KEY,
    RunFolder,
    Steps,
    file_name,
    folder_name,
)

if TYPE_CHECKING:
    from hptio.distributed.ranks import Ranks

T = TypeVar("T")
#: Writes a step as a delta over the base that its argument opens, or for None in full.
_Write = Callable[[AbstractContextManager[BaseLink] | None], None]

# What reading a step raises if it is damaged, or one that it depends on.
_DAMAGE_ERRORS = (CorruptError, FormatError, BaseMismatchError)


def _checked_step(step: int) -> int:
    if (step := operator.index(step)) < 0:
        raise ValueError(f"step must not be negative, but is {step}")
    return step


def _common_step(steps: list[T]) -> T:
    """Give the step that all ranks name, or raise if they differ."""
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
        self._max_chain = min(full_every, limits.BASES.most)
        self._retention = Retention(keep, best, mode, keep_best)
        self._run_folder = RunFolder(folder, storage_options)
        self._name = self._run_folder.folder.name
        self._options = SaveOptions(
            base=snapshot_base(base, threads),
            compress=compress,
            metadata=metadata,
            threads=threads,
            storage_options=storage_options,
            allow=allow,
        )
        self._group = process_group
        self._ranks: Ranks | None = None
        self._lock = threading.RLock()
        self._writer_lock = WriterLock(self._run_folder.folder)
        #: Reading only joins these. A failed save is raised by the next `save` or `wait`.
        self._jobs = background.BackgroundJobs()
        self._damaged: set[int] = set()
        #: What the writer knows of the folder, so that a save need not list it.
        self._steps = Steps(self._run_folder)
        self._newest: int | None = None
        #: The step that was last saved or restored.
        self._current: int | None = None

    def __enter__(self) -> Self:
        self._writer_lock.users += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._writer_lock.users -= 1
        self.close()

    def close(self) -> None:
        """Call `wait`, and leave the folder to another manager. A later `save` claims it again."""
        with self._lock:
            self._jobs.join()
            self._writer_lock.release()
            self.wait()

    def steps(self) -> list[int]:
        """The steps that are in the folder now, oldest first."""
        return Steps(self._run_folder).listed()

    def metrics(self, step: int) -> dict[str, float]:
        """The metrics that were saved with this step."""
        self._jobs.join()
        return Steps(self._run_folder).metrics(self._existing_step(step, self.steps()))

    def best_step(self) -> int:
        """The best step by the metric `best`, among those not known to be damaged."""
        if (rule := self._retention.rule) is None:
            raise ValueError("best_step needs a metric; name one with CheckpointManager(best=...)")
        self._jobs.join()
        steps = Steps(self._run_folder)
        for step in rule.ranked(steps.listed(), steps.metrics):
            if self._seems_intact(step, steps):
                return step
        found = f"no step has the metric {self._retention.best!r}"
        raise FileNotFoundError(errno.ENOENT, found, self._name)

    def wait(self) -> None:
        """Wait for the save in progress. If it failed, raise its error, once."""
        with self._lock:
            self._jobs.wait()

    def save(self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Copy the state and write it in the background, with its metrics: numbers by name.

        This first calls `wait`, so there is never more than one copy in memory. Saving a step
        that is earlier than others rolls the run back: they move to the subfolder `abandoned`.
        """
        with self._lock, self._writer_lock.in_use():
            if ranks := self._ranks_for(state):
                future = self._start_on_ranks(ranks, step, state, metrics)
            else:
                future = self._start_single(_checked_step(step), state, metrics)
            self._writer_lock.saving = future
            self._jobs.add(future)

    def _ranks_for(self, state: Any) -> "Ranks | None":
        """Give the ranks that save together, or None if this process saves by itself."""
        dist = sys.modules.get("torch.distributed")
        if self._ranks is None and dist and dist.is_available() and dist.is_initialized():
            from hptio.distributed.ranks import Ranks
            from hptio.distributed.save_plan import is_sharded

            if self._group is not None or is_sharded(state):
                self._ranks = Ranks(self._group).in_new_group()
        return self._ranks

    def _start_single(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None
    ) -> Future[None]:
        """Start to save a step as one file."""
        options = self._options_with_metrics(metrics)
        self.wait()
        plan = self._plan_save(step)

        def write(saving: PreparedSave, base_link: AbstractContextManager[BaseLink] | None) -> None:
            with base_link or nullcontext() as link:
                replace(saving, content=replace(saving.content, base=link)).write()

        return background.start_save(
            state,
            self._run_folder.address(file_name(step)),
            options,
            lambda saving: self._write_step(step, *plan, partial(write, saving)),
        )

    def _start_on_ranks(
        self, ranks: "Ranks", step: int, state: Any, metrics: Mapping[str, Any] | None
    ) -> Future[None]:
        """Start to save a step from all ranks. The first holds the lock, and removes old steps."""
        from hptio.distributed.writer import RankSave

        self._jobs.join()  # Until then, the background is using the ranks' group.
        ranks.on_each(self.wait)
        step = ranks.agree(lambda: _checked_step(step), _common_step)
        # In a pipeline, only the last stage has the loss.
        given: dict[str, float] = ranks.agree(
            lambda: {name: float(value) for name, value in (metrics or {}).items()},
            lambda by_rank: dict(ChainMap(*by_rank)),
        )
        metadata, plan = ranks.on_first(
            lambda: (dict(self._options_with_metrics(given).metadata or {}), self._plan_save(step))
        )
        path = self._run_folder.address(folder_name(step))
        save = RankSave(ranks, state, path, replace(self._options, metadata=metadata))
        snapshot = ranks.on_each(lambda: background.Snapshot(save.take(), self._options.threads))

        def run() -> None:
            self._write_step(step, *plan, partial(save.write, snapshot.take()), ranks)

        return background.run_in_order(run, path, self._options.base)

    def _options_with_metrics(self, metrics: Mapping[str, Any] | None) -> SaveOptions:
        """Give the options of a save, with the metrics and the rule for the best as metadata."""
        if not metrics:
            return self._options
        if not all(isinstance(name, str) for name in metrics):
            raise TypeError(f"the names of metrics must be strings, not {list(metrics)}")
        if (best := self._retention.best) is not None and best not in metrics:
            self._check_best_metric(best, list(metrics))
        own = {METRICS_KEY: json.dumps({name: float(value) for name, value in metrics.items()})}
        if rule := self._retention.rule:
            own[BEST_RULE_KEY] = json.dumps(rule._asdict())
        return replace(self._options, metadata={**(self._options.metadata or {}), **own})

    def _check_best_metric(self, best: str, names: list[str]) -> None:
        """Refuse a metric that no step has: if it is mistyped, the best step would be removed."""
        self._jobs.join()
        steps = Steps(self._run_folder)
        if not any(best in steps.metrics(step) for step in reversed(steps.listed())):
            raise ValueError(
                f"the metrics {names} lack {best!r}, and no step has it. Correct the name, or give "
                'it as float("nan") until it is first measured'
            )
        warn(f"the metrics {names} lack {best!r}, so this step cannot be the best")

    def _plan_save(self, step: int) -> tuple[int | None, list[int]]:
        """Lock the folder. Give the step before this one, and the steps that this one replaces."""
        newest = None if self._writer_lock.acquire() else self._newest
        self._newest = None  # Until this save has succeeded.
        if newest is not None and newest < step and not self._steps.name(step):
            return newest, []
        self._steps = Steps(self._run_folder)
        steps = self._steps.clean_and_list()
        if replaced := [each for each in steps if each >= step]:
            for base, path in self._steps.needed_by_others(replaced).items():
                raise FormatError(
                    f"step {step} would take the place of step {base}, which {path} needs as its "
                    "base; `hptio convert` makes that independent"
                )
            if replaced != [step]:
                aside = self._run_folder.folder.at(ABANDONED).name
                warn(f"step {step} rolls the run back: the steps {replaced} will move to {aside}")
        return max((each for each in steps if each < step), default=None), replaced

    def _write_step(
        self,
        step: int,
        previous: int | None,
        replaced: list[int],
        write: _Write,
        ranks: "Ranks | None" = None,
    ) -> None:
        """Write a step in the background. However this is cut short, each step has its bases."""
        on_first: Callable[[Callable[[], Any]], Any] = ranks.on_first if ranks else operator.call
        chain = on_first(partial(self._make_room, step, previous, replaced))
        if not (chain and self._write_delta(chain, write, "../" if ranks else "")):
            write(None)
        on_first(partial(self._finish_save, step, replaced, is_folder=bool(ranks)))

    def _make_room(self, step: int, previous: int | None, replaced: list[int]) -> list[int]:
        """Set replaced steps aside. Give the chain of bases, which is empty for a full step."""
        steps, later = self._steps, [each for each in replaced if each != step]
        if later or (replaced and step != self._current):
            steps.copy_to_abandoned(replaced)
        steps.remove([each for each in later if step in steps.chain(each)])
        if previous is None or self._max_chain == 1 or not self._seems_intact(previous, steps):
            return []
        chain = steps.chain(previous)
        return chain if len(chain) < self._max_chain else []

    def _write_delta(self, chain: list[int], write: _Write, prefix: str) -> bool:
        """Write a step over a chain of bases, or return False if those prove to be damaged.

        `prefix` leads from the step's files to the run's folder.
        """
        options = LoadOptions(
            base=self._options.base, storage_options=self._options.storage_options
        )

        @contextmanager
        def link() -> Iterator[BaseLink]:
            with self._open_chain(chain, options) as base:
                name = self._steps.name(chain[0]) or file_name(chain[0])
                yield BaseLink(prefix + name, name, counterparts_in(base.root))

        try:
            write(link())
        except (*_DAMAGE_ERRORS, FileNotFoundError, LimitError) as error:
            logging.getLogger("hptio").warning("step %d cannot be a base: %s", chain[0], error)
            self._damaged.add(chain[0])
            return False
        return True

    def _finish_save(self, step: int, replaced: list[int], is_folder: bool) -> None:
        """Remove the replaced steps and the old ones, once the new step is durable."""
        steps, later = self._steps, set(replaced) - {step}
        if step in replaced and is_folder:  # The old step may have been a single file.
            self._run_folder.remove([file_name(step)])
        elif step in replaced:
            steps.remove_folder(step)
        steps.forget(step)
        steps.remove(later)
        self._damaged -= {step, *later}
        self._newest = self._current = step
        self._rotate(step)

    def _seems_intact(self, step: int, steps: Steps) -> bool:
        """Whether a step and its bases are intact, as far as is known without their tensors."""
        return all(steps.opens(each) and each not in self._damaged for each in steps.chain(step))

    def _rotate(self, saved: int) -> None:
        """Remove the steps that are not kept, unless they are write-protected, in use or bases."""
        if self._retention.keep is None:
            return
        steps = self._steps
        listed = [step for step in steps.listed() if step <= saved]
        intact = [step for step in listed if self._seems_intact(step, steps)]
        kept = self._retention.steps_to_keep(listed, intact, steps.metrics, steps.rule)
        old = set(listed) - steps.with_bases(kept)
        if old:
            old = {step for step in old if not self._is_protected(step)}
            steps.remove(old - steps.with_bases(steps.needed_by_others(old)))

    def _is_protected(self, step: int) -> bool:
        """Whether a step is write-protected, or another program keeps Windows from removing it."""
        paths = list(map(self._run_folder.address, self._steps.files(step)))
        try:
            for path in filter(os.path.exists, paths):
                platform.refuse_if_in_use(path)
        except PermissionError:
            return True
        return any(map(is_write_protected, paths))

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
        """Call `read` on this step or the newest intact one. Give the step and the result."""
        options.setdefault("storage_options", self._options.storage_options)
        if options.get("base") is None:
            options["base"] = self._options.base
        listed = partial(ranks.on_first, self.steps) if ranks else self.steps
        attempt = partial(self._load_step, read=read, options=options, ranks=ranks)
        with self._lock:
            self._jobs.join()
            step = ranks.agree(lambda: step, _common_step) if ranks else step
            steps = listed()
            if steps and step is None:
                return self._restore_newest(steps, listed, attempt)
            step = self._existing_step(step, steps)
            return step, attempt(step)

    def _existing_step(self, step: int | None, steps: list[int]) -> int:
        if step is None or step not in steps:
            found = f"there is no step {step}, only {steps}" if steps else "there are no steps"
            raise FileNotFoundError(errno.ENOENT, found, self._name)
        return operator.index(step)

    def _restore_newest(
        self, steps: list[int], listed: Callable[[], list[int]], attempt: Callable[[int], T]
    ) -> tuple[int, T]:
        """Try the steps from the newest back, and warn of the damaged ones that are skipped."""
        skipped: dict[int, str] = {}
        while untried := [step for step in steps if step not in skipped]:
            step = untried[-1]
            try:
                state = attempt(step)
            except (*_DAMAGE_ERRORS, FileNotFoundError) as error:
                # If it has gone, the writer has removed it, and has saved a newer one.
                steps = listed()
                if step in steps:
                    skipped[step] = f"step {step}: {error}"
            else:
                self._damaged.update(skipped)
                if skipped:
                    warn(format_list(f"restored step {step}, and passed over", [*skipped.values()]))
                return step, state
        self._damaged.update(skipped)
        raise CorruptError(format_list(f"{self._name} has no intact step", [*skipped.values()]))

    def _load_step(
        self, step: int, read: Callable[..., T], options: dict[str, Any], ranks: "Ranks | None"
    ) -> T:
        """Call `read` on one step's path, with its chain of bases open if the run has a base."""
        opening = LoadOptions(
            base=as_base(options["base"]),
            direct=options.get("direct"),
            storage_options=options["storage_options"],
        )
        with ExitStack() as stack:

            def locate() -> tuple[str, Any]:
                # Without a fixed base, each file finds its own.
                bases = [] if opening.base is None else Steps(self._run_folder).chain(step)[1:]
                return self._path(step), stack.enter_context(self._open_chain(bases, opening))

            path, base = ranks.on_each(locate) if ranks else locate()
            state = read(path, **{**options, "base": base})
        self._current = step
        return state

    @contextmanager
    def _open_chain(self, chain: list[int], options: LoadOptions) -> Iterator[Any]:
        """Open the first of a chain of steps as a base, with `options.base` beneath the last."""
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
