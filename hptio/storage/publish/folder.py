"""Changing several files of a local folder atomically: all the changes happen, or none.

1. The new files are written into a hidden `staging_folder`.
2. `commit` adds a list of steps to it, and renames it to `JOURNAL`. That rename is the commit.
3. The steps move the files into place and remove the old ones, and then the journal goes.

If the writer dies during 3, whoever next uses the folder takes the remaining steps, by calling
`finish_pending_commit`. A folder that does not exist yet needs only `rename_folder`.
"""

import errno
import json
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hptio.errors import CorruptError, HptioError
from hptio.runtime.workers import defer_interrupts
from hptio.storage import platform
from hptio.storage.access import is_open_for_writing
from hptio.storage.names import JOURNAL
from hptio.storage.publish import temporaries
from hptio.storage.publish.file import (
    copy_in,
    errors_with_path,
    lacks_rename,
    publish,
    refuse_name,
)
from hptio.storage.publish.locks import folder_lock, opened_with_lock
from hptio.storage.source import fingerprint_at

_STEPS_FILE = ".hptio-steps"


class _Thread(threading.local):
    """How many journals this thread is working on. Inside one, it must not wait for another."""

    open_journals = 0


_thread = _Thread()


class FileStep(NamedTuple):
    """Move the entry `staged` to `name` in the folder, or with no `staged` remove `name`."""

    name: str
    staged: str | None = None
    #: For a file that goes because it has been packed or unpacked: the time it must still have.
    mtime: int | None = None
    #: The fingerprint of what has the name before this step. If it differs, the step is skipped.
    expected: str | None = None


@dataclass
class Journal:
    """The steps for one folder, and the journals of its subfolders that exist already."""

    #: Groups of steps. The folder is synced after each group.
    phases: list[list[FileStep]] = field(default_factory=list)
    folders: dict[str, "Journal"] = field(default_factory=dict)
    #: Whether the folder reads as the old or the new one after each of its steps.
    is_always_readable: bool = False

    @property
    def steps(self) -> list[FileStep]:
        return [step for phase in self.phases for step in phase]

    def at(self, inside: str) -> "Journal":
        """The journal of a subfolder at any depth, which is added if it is new."""
        journal = self
        for name in filter(None, inside.split("/")):
            journal = journal.folders.setdefault(name, Journal())
        return journal

    def moves(self, staged: str, folder: str) -> Iterator[tuple[str | None, str]]:
        """Each step's staged path, if it has one, and its path in the folder. Subfolders first."""
        for name, inner in self.folders.items():
            yield from inner.moves(platform.join(staged, name), platform.join(folder, name))
        for step in self.steps:
            source = step.staged and platform.join(staged, step.staged)
            yield source, platform.join(folder, step.name)


# Staging and committing.


def make_folders(path: str, durable: bool) -> None:
    """As `os.makedirs`, but check each new name, and if `durable` sync each parent."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    if parent != path:  # Or it is a drive that is absent.
        refuse_name(os.path.basename(path), path)
        make_folders(parent, durable)
    os.makedirs(path, exist_ok=True)
    if durable:
        platform.sync_folder(parent)


@contextmanager
def staging_folder(path: str, durable: bool) -> Iterator[str]:
    """An empty, hidden folder for the new content of `path`. What is left in it goes at the exit.

    It lies inside `path` if that exists, to get its file system, group and default permissions.
    """
    refuse_name(os.path.basename(platform.slashed(path).rstrip("/")), path)
    folder = platform.resolve(path)
    home = os.path.dirname(folder)
    make_folders(home, durable)
    if os.path.isdir(folder):
        temporaries.sweep(home)
        home = folder
    with temporaries.deferred_close() as keep_open, ExitStack() as stack:
        with errors_with_path(path):
            work = stack.enter_context(
                temporaries.work_folder(None if lacks_rename(home) else home)
            )
            new = platform.join(work, ".hptio-new")
            os.mkdir(new)
        try:
            yield new
        except KeyboardInterrupt:
            for file in Path(new).rglob("*"):
                keep_open(str(file))
            raise


def rename_folder(new: str, path: str, durable: bool) -> bool:
    """Make a staging folder the folder `path`. Returns False, with nothing moved, if it exists."""
    folder = platform.resolve(path)
    if lacks_rename(os.path.dirname(folder)):
        os.makedirs(folder, exist_ok=True)
    if os.path.isdir(folder):
        return False
    try:
        with errors_with_path(path):
            platform.rename(new, folder)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    if durable:
        platform.sync_folder(os.path.dirname(folder))
    return True


def commit(journal: Journal, staged: str, folder: str, durable: bool, replace: bool) -> None:
    """Take a journal's steps. `staged` holds the new entries, on the folder's file system.

    Without `replace`, a lone new entry raises `FileExistsError` if its name is taken by then.
    """
    if lacks_rename(folder):
        return copy_in(list(journal.moves(staged, folder)), durable)
    steps = journal.steps
    if len(steps) < 2 and not journal.folders and not any(step.mtime for step in steps):
        for step in steps:  # One step is atomic by itself.
            with temporaries.deferred_close() as keep_open:
                if step.staged and not replace:
                    source = platform.join(staged, step.staged)
                    platform.rename_if_free(source, platform.join(folder, step.name))
                else:
                    _take_step(step, staged, folder, keep_open)
                if durable:
                    platform.sync_folder(folder)
        return
    _write_steps(journal, staged, folder, durable)
    with _locked_steps(platform.join(staged, _STEPS_FILE), folder) as text, defer_interrupts():
        platform.rename(staged, platform.join(folder, JOURNAL))
        if durable:
            platform.sync_folder(folder)
        if skipped := _run_journal(folder, text, durable, is_writer=True):
            why = "another program changed it meanwhile, so it is left as it is"
            raise OSError(errno.ESTALE, why, platform.join(folder, skipped[0]))


# The list of steps on the disk.


def _write_steps(journal: Journal, staged: str, folder: str, durable: bool) -> None:
    """Write the list of steps among the staged files, and likewise for each subfolder."""
    os.makedirs(staged, exist_ok=True)
    for name, inner in journal.folders.items():
        _write_steps(inner, platform.join(staged, name), platform.join(folder, name), durable)
    # For each name, where the entry lies now that will have it after the steps so far.
    holders: dict[str, str | None] = {}

    def with_expected(step: FileStep) -> FileStep:
        path = holders.get(step.name, platform.join(folder, step.name))
        holders[step.name] = step.staged and platform.join(staged, step.staged)
        return step._replace(expected=path and fingerprint_at(path))

    fields = {
        "phases": [list(map(with_expected, phase)) for phase in journal.phases if phase],
        "folders": list(journal.folders),
        "is_always_readable": journal.is_always_readable and not journal.folders,
    }
    with publish(platform.join(staged, _STEPS_FILE), durable=durable) as sink:
        sink.write(json.dumps(fields).encode())


def _is_plain_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and not platform.name_fault(name)


def _parse_steps(text: bytes, where: str) -> Journal:
    """Parse a list of steps. A folder may come from anyone, so they may name only its entries."""
    with suppress(ValueError, LookupError, TypeError):
        fields: Any = json.loads(text)
        journal = Journal(
            [[FileStep(*step) for step in phase] for phase in fields["phases"]],
            {name: Journal() for name in fields["folders"]},
            bool(fields["is_always_readable"]),
        )
        names = [name for step in journal.steps for name in (step.name, step.staged) if name]
        if all(map(_is_plain_name, names + fields["folders"])):
            return journal
    raise CorruptError(f"{where} is not a list of steps that hptio wrote; move its folder away")


@contextmanager
def _locked_steps(path: str, folder: str) -> Iterator[bytes]:
    """Lock a list of steps, and read it. Raises `FileNotFoundError` if it is done by then."""
    with ExitStack() as stack:
        if platform.MOVES_OPEN_FILES:
            descriptor = stack.enter_context(opened_with_lock(path))
            if not platform.is_at(descriptor, path):  # Its writer was alive, and has finished.
                raise FileNotFoundError(path)
        else:  # The list moves with the journal, so the lock lies beside that.
            with suppress(PermissionError):  # Whoever may not write there changes nothing.
                stack.enter_context(folder_lock(folder, JOURNAL))
            descriptor = platform.open_to_lock(path)
        with open(descriptor, "rb", closefd=not platform.MOVES_OPEN_FILES) as file:
            text = file.read()
        _thread.open_journals += 1
        try:
            yield text
        finally:
            _thread.open_journals -= 1


# Taking the steps, as the writer or after its death.


def finish_pending_commit(folder: str) -> None:
    """Before a folder is read: wait for a commit that is under way, or finish a dead writer's."""
    if not _thread.open_journals:
        _resume(folder or ".", durable=True, is_writer=False)


def finish_enclosing_commits(folder: str) -> None:
    """Before a folder is written: finish its pending commit, and those of the folders above."""
    chain = [platform.resolve(folder)]
    while (parent := os.path.dirname(chain[-1])) != chain[-1]:
        chain.append(parent)
    for ancestor in reversed(chain[1:]):
        with suppress(HptioError, OSError):
            finish_pending_commit(ancestor)
    _resume(folder or ".", durable=True, is_writer=True)


def unfinished_commit_error(folder: str, cause: OSError) -> HptioError:
    return HptioError(
        f"a write to {folder} was interrupted, and cannot be finished ({cause}); run "
        "`hptio info` on it as a user who may write there"
    )


def _resume(folder: str, durable: bool, is_writer: bool) -> list[str]:
    """Run the folder's journal, if it has one. Returns the names whose steps were skipped."""
    platform.undo_interrupted_replace(folder)
    journal = platform.join(folder, JOURNAL)
    try:
        status = os.lstat(journal)
    except OSError:
        return []
    # In a folder such as /tmp, another user could have us remove files that they cannot.
    is_foreign = status.st_uid != platform.user_id() and os.stat(folder).st_mode & stat.S_ISVTX
    if stat.S_ISDIR(status.st_mode) and not is_foreign:
        steps = platform.join(journal, _STEPS_FILE)
        with suppress(FileNotFoundError), _locked_steps(steps, folder) as text:
            return _run_journal(folder, text, durable, is_writer)
    return []


def _run_journal(folder: str, text: bytes, durable: bool, is_writer: bool) -> list[str]:
    """Take a locked journal's steps and remove it. Returns the names whose steps were skipped.

    Each subfolder is handed its own journal, so that it can be moved or copied by itself.
    """
    path = platform.join(folder, JOURNAL)
    journal = _parse_steps(text, platform.join(path, _STEPS_FILE))
    skipped = []
    try:
        for name in journal.folders:
            inner, staged = platform.join(folder, name), platform.join(path, name)
            is_trusted = is_writer or not (os.path.islink(inner) or os.path.islink(staged))
            if os.path.isdir(inner) and os.path.isdir(staged) and is_trusted:
                _resume(inner, durable, is_writer)
                platform.rename(staged, platform.join(inner, JOURNAL))
                skipped += [f"{name}/{each}" for each in _resume(inner, durable, is_writer)]
        skipped += _take_steps(journal, folder, durable)
        done = temporaries.new_name(folder)
        platform.rename(path, done)
    except OSError as error:
        if is_writer:
            error.add_note(f"The next use of {folder} finishes this write.")
            raise
        if not journal.is_always_readable:
            raise unfinished_commit_error(folder, error) from error
    else:
        temporaries.discard(done)
    return skipped


def _remaining(journal: Journal, staged: str) -> Journal:
    """A journal without the moves that have happened, and the removals that made way for them."""
    last_moves = {
        step.name: number
        for number, step in enumerate(journal.steps)
        if step.staged and not os.path.lexists(platform.join(staged, step.staged))
    }
    remaining, first = Journal(), 0
    for phase in journal.phases:
        numbered = enumerate(phase, first)
        remaining.phases.append([step for n, step in numbered if n > last_moves.get(step.name, -1)])
        first += len(phase)
    return remaining


def _is_as_expected(step: FileStep, folder: str) -> bool:
    """Whether the entry that a step replaces or removes is still what the writer saw."""
    path = platform.join(folder, step.name)
    if fingerprint_at(path) != step.expected:
        return False
    return step.mtime is None or (
        os.stat(path).st_mtime_ns == step.mtime and not is_open_for_writing(path)
    )


def _take_steps(journal: Journal, folder: str, durable: bool) -> list[str]:
    """Take the remaining steps, but not for entries that changed meanwhile. Returns those."""

    def exists(name: str) -> bool:
        return os.path.lexists(platform.join(folder, name))

    staged = platform.join(folder, JOURNAL)
    remaining = _remaining(journal, staged)
    next_steps = {step.name: step for step in reversed(remaining.steps)}
    if remaining.phases == journal.phases and any(step.staged for step in next_steps.values()):
        # Nothing has happened yet, so it is still possible for nothing to happen.
        checked = [step for step in next_steps.values() if step.staged or exists(step.name)]
        if changed := [step.name for step in checked if not _is_as_expected(step, folder)]:
            return changed
    # An original goes only while its new form is there, which a user may have removed by now.
    arrived = {step.name for step in journal.steps if step.staged} - next_steps.keys()
    is_whole = all(map(exists, arrived))
    skipped: list[str] = []
    with temporaries.deferred_close() as keep_open:
        for phase in filter(None, remaining.phases):
            for step in phase:
                is_only_copy = step.mtime is not None and (skipped or not is_whole)
                if exists(step.name) and (is_only_copy or not _is_as_expected(step, folder)):
                    skipped.append(step.name)
                else:
                    _take_step(step, staged, folder, keep_open)
            if durable:
                platform.sync_folder(folder)
    return skipped


def _take_step(step: FileStep, staged: str, folder: str, keep_open: Callable[[str], None]) -> None:
    path = platform.join(folder, step.name)
    keep_open(path)
    if step.staged:
        platform.replace(platform.join(staged, step.staged), path)
    else:
        with suppress(FileNotFoundError):
            platform.remove(path)
