"""A folder of numbered checkpoints."""

import errno
import operator
import os
import re
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Self, TypeVar, Unpack, overload

from hptio.api.keywords import LoadKeywords
from hptio.api.loading import load
from hptio.compress import Compress
from hptio.errors import CorruptError, FormatError, listing, warn
from hptio.files.options import SaveOptions
from hptio.storage.folder import StorageOptions
from hptio.training import background
from hptio.training.places import Place

T = TypeVar("T")

_STEP_FILE = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.hpt")
_ABANDONED = "abandoned"


def _file_name(step: int) -> str:
    return f"step-{step:08}.hpt"


class CheckpointManager:
    """Saves the steps of a run in the background. Only one may save to a folder at a time.

    Args:
        folder: A path or a URL.
        keep: How many of the last steps to keep, or None for all.
        compress: As for `save`.
        metadata: As for `save`.
        threads: How many to use. By default one for each core.
        storage_options: For the file system of a URL.

    Raises:
        FileNotFoundError: From `restore`, if there is no such step.
        CorruptError: From `restore`, if no step is intact.

    Example:
        >>> with hptio.CheckpointManager("run", keep=2) as manager:
        ...     for step in range(3):
        ...         manager.save(step, {"step": step})
        >>> manager.steps(), manager.restore()
        ([1, 2], {'step': 2})
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep: int | None = 3,
        *,
        compress: Compress | str | None = None,
        metadata: Mapping[str, str] | None = None,
        threads: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"keep must be at least 1, or None for all, not {keep}")
        self._place, self._keep = Place(folder, storage_options), keep
        self._name = self._place.folder.name
        self._options = SaveOptions(
            compress=compress, metadata=metadata, threads=threads, storage_options=storage_options
        )
        self._lock = threading.RLock()
        #: The save that nobody has waited for, by process: a forked child has none.
        self._pending: dict[int, Future[None]] = {}
        self._damaged: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def steps(self) -> list[int]:
        """The steps that are in the folder now, oldest first."""
        try:
            names = self._place.folder.names()
        except FileNotFoundError:
            return []
        return sorted(int(match[1]) for match in map(_STEP_FILE.fullmatch, names) if match)

    def wait(self) -> None:
        """Wait for the save in progress. If it failed, raise its error, once."""
        with self._lock:
            if future := self._pending.get(os.getpid()):
                future.exception()  # If this is interrupted, the save is still pending.
                self._pending.pop(os.getpid()).result()

    def save(self, step: int, state: Any) -> None:
        """Copy the state and write it in the background.

        This first calls `wait`, so there is never more than one copy in memory. Saving a step
        that is earlier than others rolls the run back: they move to the subfolder `abandoned`.
        """
        if (step := operator.index(step)) < 0:
            raise ValueError(f"a step must not be negative, and this is {step}")
        with self._lock:
            self.wait()
            if later := [each for each in self.steps() if each > step]:
                aside = self._place.folder.at(_ABANDONED).name
                warn(f"step {step} rolls the run back, so the steps {later} will move to {aside}")
            self._place.folder.create(durable=True)
            self._pending[os.getpid()] = background.start(
                state, self._path(step), self._options, lambda: self._tidy(step, later)
            )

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
        options.setdefault("storage_options", self._options.storage_options)
        with self._lock:
            # A failed save is no obstacle to going back; the next `save` or `wait` raises it.
            if future := self._pending.get(os.getpid()):
                future.exception()
            steps = self.steps()
            if step is None and steps:
                return self._newest_intact(steps, cls, options)
            if step not in steps:
                found = f"there is no step {step}, only {steps}" if steps else "there are no steps"
                raise FileNotFoundError(errno.ENOENT, found, self._name)
            return load(self._path(operator.index(step)), cls, **options)

    def _newest_intact(self, steps: list[int], cls: Any, options: LoadKeywords) -> Any:
        passed: list[str] = []
        for step in reversed(steps):
            try:
                state = load(self._path(step), cls, **options)
            except (CorruptError, FormatError) as error:
                self._damaged.add(step)
                passed.append(f"step {step}: {error}")
            else:
                if passed:
                    warn(listing(f"restored step {step}, and passed over", passed))
                return state
        raise CorruptError(listing(f"{self._name} has no intact step", passed))

    def _path(self, step: int) -> str:
        return self._place.address(_file_name(step))

    def _tidy(self, saved: int, later: list[int]) -> None:
        """Runs once `saved` is durable, and always keeps it."""
        self._damaged.discard(saved)
        if later:
            # The newest goes last: if this is cut short, `restore` finds the old run's end.
            self._place.move(list(map(_file_name, later)), _ABANDONED)
        steps = self.steps()
        counted = [step for step in steps if step <= saved and step not in self._damaged]
        if self._keep is not None and len(counted) >= self._keep:
            for step in steps[: steps.index(counted[-self._keep])]:
                self._place.folder.remove(_file_name(step))
