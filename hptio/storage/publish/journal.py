"""Several changes to a local folder that all happen, or none.

The new files wait in a hidden folder, with a list of steps. Renaming that to `JOURNAL` commits
them. If the writer dies afterwards, whoever next uses the folder takes the remaining steps.
"""

import errno
import json
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hptio.errors import CorruptError, HptioError
from hptio.runtime.interrupts import uninterrupted
from hptio.storage import platform
from hptio.storage.access import is_open_for_writing
from hptio.storage.digests import fingerprint_at
from hptio.storage.names import JOURNAL
from hptio.storage.publish import temporaries
from hptio.storage.publish.copying import copy_in, lacks_rename
from hptio.storage.publish.file import publish
from hptio.storage.publish.freeing import freeing
from hptio.storage.publish.locks import folder_lock, opened_with_lock

_STEPS = ".hptio-steps"

_thread = threading.local()


class Step(NamedTuple):
    """Put a staged entry under a name in the folder, or remove what has that name."""

    name: str
    staged: str | None = None
    #: For a file that goes because its bytes are stored anew: the time that it must still have.
    mtime: int | None = None
    #: The fingerprint of what has the name before this step. If it differs, the step is skipped.
    expected: str | None = None


@dataclass
class Journal:
    """The steps for one folder, and the journals of its subfolders that exist already."""

    #: The folder is synced after each phase.
    phases: list[list[Step]] = field(default_factory=list)
    folders: dict[str, "Journal"] = field(default_factory=dict)
    #: Whether the folder reads as the old or the new one after each of its steps.
    is_always_readable: bool = False

    def at(self, inside: str) -> "Journal":
        journal = self
        for name in filter(None, inside.split("/")):
            journal = journal.folders.setdefault(name, Journal())
        return journal

    def moves(self, staged: str, folder: str) -> Iterator[tuple[str | None, str]]:
        """Each step's staged path, if it has one, and its path in the folder. Subfolders first."""
        for name, inner in self.folders.items():
            yield from inner.moves(platform.join(staged, name), platform.join(folder, name))
        for step in (step for phase in self.phases for step in phase):
            yield (
                step.staged and platform.join(staged, step.staged),
                platform.join(folder, step.name),
            )


def interrupted(folder: str, cause: OSError) -> HptioError:
    return HptioError(
        f"a write to {folder} was interrupted, and cannot be finished ({cause}); run "
        "`hptio info` on it as a user who may write there"
    )


def _record(journal: Journal, staged: str, folder: str, durable: bool) -> None:
    """Write the list of steps among the staged files, and likewise for each subfolder."""
    os.makedirs(staged, exist_ok=True)
    for name, inner in journal.folders.items():
        _record(inner, platform.join(staged, name), platform.join(folder, name), durable)
    found: dict[str, str | None] = {}

    def with_expected(step: Step) -> Step:
        path = found.get(step.name, platform.join(folder, step.name))
        found[step.name] = step.staged and platform.join(staged, step.staged)
        return step._replace(expected=path and fingerprint_at(path))

    fields = {
        "phases": [list(map(with_expected, phase)) for phase in journal.phases if phase],
        "folders": list(journal.folders),
        "is_always_readable": journal.is_always_readable and not journal.folders,
    }
    with publish(platform.join(staged, _STEPS), durable=durable) as sink:
        sink.write(json.dumps(fields).encode())


def _is_own_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and not platform.name_fault(name)


def _read(text: bytes, where: str) -> tuple[list[list[Step]], list[str], bool]:
    """A folder may come from anyone, so its steps may name only its own entries."""
    try:
        fields: Any = json.loads(text)
        phases = [[Step(*step) for step in phase] for phase in fields["phases"]]
        names = [each for phase in phases for step in phase for each in step[:2] if each]
        if all(map(_is_own_name, names + fields["folders"])):
            return phases, fields["folders"], bool(fields["is_always_readable"])
    except (ValueError, LookupError, TypeError):
        pass
    raise CorruptError(f"{where} is no list of steps that hptio wrote; move its folder away")


def _is_as_expected(step: Step, folder: str) -> bool:
    if fingerprint_at(path := platform.join(folder, step.name)) != step.expected:
        return False
    return step.mtime is None or (
        os.stat(path).st_mtime_ns == step.mtime and not is_open_for_writing(path)
    )


def _remaining(phases: list[list[Step]], journal: str) -> list[list[Step]]:
    """Without the moves that have happened, and the removals that made way for them."""
    steps = [step for phase in phases for step in phase]
    last = {
        step.name: number
        for number, step in enumerate(steps)
        if step.staged and not os.path.lexists(platform.join(journal, step.staged))
    }
    numbers = iter(range(len(steps)))
    return [[step for step in phase if next(numbers) > last.get(step.name, -1)] for phase in phases]


def _take(step: Step, staged: str, folder: str, keep_open: Callable[[str], None]) -> None:
    keep_open(path := platform.join(folder, step.name))
    if step.staged:
        platform.replace(platform.join(staged, step.staged), path)
    else:
        with suppress(FileNotFoundError):
            platform.remove(path)


def _take_steps(phases: list[list[Step]], folder: str, durable: bool) -> list[str]:
    """Returns the names that somebody else has changed meanwhile, and that were left alone."""
    journal, skipped = platform.join(folder, JOURNAL), list[str]()
    remaining = _remaining(phases, journal)
    first = {step.name: step for phase in remaining[::-1] for step in phase[::-1]}
    if remaining == phases and any(step.staged for step in first.values()):
        # Nothing has happened yet, so it is still possible for nothing to happen.
        gone = {
            s.name for s in first.values() if not os.path.lexists(platform.join(folder, s.name))
        }
        checked = (step for step in first.values() if step.staged or step.name not in gone)
        if changed := [step.name for step in checked if not _is_as_expected(step, folder)]:
            return changed
    # An original goes only while its new form is there, which a user may have removed by now.
    arrived = {step.name for phase in phases for step in phase if step.staged} - first.keys()
    is_whole = all(os.path.lexists(platform.join(folder, name)) for name in arrived)
    with freeing() as keep_open:
        for phase in filter(None, remaining):
            for step in phase:
                path = platform.join(folder, step.name)
                is_only_copy = step.mtime is not None and (skipped or not is_whole)
                if os.path.lexists(path) and (is_only_copy or not _is_as_expected(step, folder)):
                    skipped.append(step.name)
                else:
                    _take(step, journal, folder, keep_open)
            if durable:
                platform.sync_folder(folder)
    return skipped


@contextmanager
def _working_on(steps: str, folder: str) -> Iterator[bytes]:
    """Lock a list of steps, and read it. Raises `FileNotFoundError` if it is done by then."""
    with ExitStack() as stack:
        if platform.MOVES_OPEN_FILES:
            descriptor = stack.enter_context(opened_with_lock(steps))
            if not platform.is_at(descriptor, steps):  # Its writer was alive, and has finished.
                raise FileNotFoundError(steps)
        else:  # The list moves with the journal, so the lock lies beside that.
            with suppress(PermissionError):  # Whoever may not write there changes nothing.
                stack.enter_context(folder_lock(folder, JOURNAL))
            descriptor = platform.open_to_lock(steps)
        with open(descriptor, "rb", closefd=not platform.MOVES_OPEN_FILES) as file:
            text = file.read()
        _thread.depth = getattr(_thread, "depth", 0) + 1
        try:
            yield text
        finally:
            _thread.depth -= 1


def _finish(folder: str, text: bytes, durable: bool, is_writer: bool) -> list[str]:
    """Hand each subfolder its own journal, so that it can be moved or copied by itself."""
    journal, skipped = platform.join(folder, JOURNAL), []
    phases, folders, is_always_readable = _read(text, platform.join(journal, _STEPS))
    try:
        for name in folders:
            inner, staged = platform.join(folder, name), platform.join(journal, name)
            is_own = is_writer or not (os.path.islink(inner) or os.path.islink(staged))
            if os.path.isdir(inner) and os.path.isdir(staged) and is_own:
                _resume(inner, durable, is_writer)
                platform.rename(staged, platform.join(inner, JOURNAL))
                skipped += [f"{name}/{each}" for each in _resume(inner, durable, is_writer)]
        skipped += _take_steps(phases, folder, durable)
        platform.rename(journal, aside := temporaries.new_name(folder))
    except OSError as error:
        if is_writer:
            error.add_note(f"The next use of {folder} finishes this write.")
            raise
        if not is_always_readable:
            raise interrupted(folder, error) from error
    else:
        temporaries.discard(aside)
    return skipped


def _resume(folder: str, durable: bool, is_writer: bool) -> list[str]:
    platform.recover(folder)
    try:
        status = os.lstat(journal := platform.join(folder, JOURNAL))
    except OSError:
        return []
    # In a folder such as /tmp, another user could have us remove files that they cannot.
    is_foreign = status.st_uid != platform.user_id() and os.stat(folder).st_mode & stat.S_ISVTX
    if stat.S_ISDIR(status.st_mode) and not is_foreign:
        steps = platform.join(journal, _STEPS)
        with suppress(FileNotFoundError), _working_on(steps, folder) as text:
            return _finish(folder, text, durable, is_writer)
    return []


def settle(folder: str) -> None:
    """Before a folder is read: wait for a write that is being committed, or finish a dead one."""
    if not getattr(_thread, "depth", 0):
        _resume(folder or ".", durable=True, is_writer=False)


def settle_from_above(folder: str) -> None:
    """Before a folder is written: also finish a dead write to a tree that it is part of."""
    above = [platform.resolve(folder)]
    while (parent := os.path.dirname(above[-1])) != above[-1]:
        above.append(parent)
    for each in above[:0:-1]:
        with suppress(HptioError, OSError):
            settle(each)
    _resume(folder or ".", durable=True, is_writer=True)


def commit(journal: Journal, staged: str, folder: str, durable: bool, replace: bool) -> None:
    """Take the steps. `staged` holds the new entries, and lies on the folder's file system.

    Without `replace`, a lone new entry raises `FileExistsError` if its name is taken by then.
    """
    if lacks_rename(folder):
        return copy_in(list(journal.moves(staged, folder)), durable)
    steps = [step for phase in journal.phases for step in phase]
    if len(steps) < 2 and not journal.folders and not any(step.mtime for step in steps):
        for step in steps:  # One step is whole by itself.
            with freeing() as keep_open:
                if step.staged and not replace:
                    platform.rename_if_free(
                        platform.join(staged, step.staged), platform.join(folder, step.name)
                    )
                else:
                    _take(step, staged, folder, keep_open)
                if durable:
                    platform.sync_folder(folder)
        return
    _record(journal, staged, folder, durable)
    with _working_on(platform.join(staged, _STEPS), folder) as text, uninterrupted():
        platform.rename(staged, platform.join(folder, JOURNAL))
        if durable:
            platform.sync_folder(folder)
        if skipped := _finish(folder, text, durable, is_writer=True):
            why = "another program changed it meanwhile, so it is left as it is"
            raise OSError(errno.ESTALE, why, platform.join(folder, skipped[0]))
