"""The one way in which hptio changes a folder: all of a change happens, or none of it.

New files wait in `staging`. At the commit, and under the folder's lock, `plan` works out what they
replace, `guard` checks that nothing still needs that, and the files move in.
"""

import errno
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from types import TracebackType
from typing import NamedTuple, Self

from hptio.checkpoint.dependencies import BaseLink
from hptio.errors import FormatError, HptioError, warn
from hptio.folders import delta_notes
from hptio.folders.guard import base_in_use, check_replaceable
from hptio.folders.names import parse_name, with_save_id
from hptio.folders.packed import (
    PACK_MANIFEST,
    Digest,
    encode_manifest,
    packed_name,
    updated_manifests,
)
from hptio.folders.plan import ExistingFiles, FolderPlan
from hptio.folders.staging import LocalStaging, RemoteStaging
from hptio.storage import platform
from hptio.storage.access import Access, Stamp, version_of
from hptio.storage.folder import LocalFolder, RemoteFolder, WritableFolder
from hptio.storage.listing import link_chain
from hptio.storage.names import JOURNAL
from hptio.storage.publish import temporaries
from hptio.storage.publish.file import errors_with_path, publish
from hptio.storage.publish.folder import finish_enclosing_commits
from hptio.storage.publish.locks import folder_lock
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import address_of
from hptio.storage.stored import refuse_object, status_of
from hptio.storage.urls import is_url


class _BaseFile(NamedTuple):
    """One file of a base that new deltas need."""

    #: The path that it was opened by, and its real one.
    path: str
    real: str
    #: Its key in `delta_notes`.
    key: str
    #: The `Source.address` that it must still have at the commit, if it is local.
    address: Hashable
    deltas: list[str]


def _by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    """The names of the files in each subfolder, from their paths."""
    found = defaultdict(list)
    for inside, name in map(posixpath.split, dict.fromkeys(paths)):
        found[inside].append(name)
    return found


class Transaction:
    """New files and removals, by their paths in a folder. They take effect at a clean exit.

    A new file always replaces the one of its name. With `replaces_models`, a new model also
    replaces all the other files of the earlier one, such as shards that it no longer has.

    Args:
        replace: Whether existing files may go. If not, one that is in the way is an error.
        replaces_models: Whether a new model replaces all the earlier files of its name and format.
        any_format: Whether it replaces those of its name in other formats too.
        writes_manifests: Whether folders without a manifest get one, from `digests`.
    """

    def __init__(
        self,
        folder: WritableFolder,
        *,
        durable: bool = True,
        replace: bool = True,
        replaces_models: bool = True,
        any_format: bool = False,
        writes_manifests: bool = False,
    ) -> None:
        self.folder, self._durable, self._replace = folder, durable, replace
        self._replaces_models, self._any_format = replaces_models, any_format
        self._writes_manifests = writes_manifests
        #: By subfolder: earlier weights that stay, since the new ones are made from them.
        self.kept: dict[str, set[str]] = defaultdict(set)
        #: What the manifests are to say. None drops a file from them.
        self.digests: dict[str, Digest | None] = {}
        self._stack = ExitStack()
        self._new: dict[str, None] = {}
        self._removed: dict[str, None] = {}
        #: Files that go, each with the new one that holds the same original.
        self._repacked: dict[str, str] = {}
        self._versions: dict[str, Hashable] = {}
        self._bases: list[_BaseFile] = []
        self._base_names: set[str] = set()
        self._existing: dict[str, ExistingFiles] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self._stack.__exit__(kind, error, traceback)
            return
        with self._stack:
            if self._removed or self.digests or "_staging" in vars(self):
                self._commit()

    @cached_property
    def _staging(self) -> LocalStaging | RemoteStaging:
        """Where the new files wait. It is made on first use, so a mere `check` writes nothing."""
        if isinstance(self.folder, RemoteFolder):
            return RemoteStaging(self.folder, self._stack)
        return LocalStaging(self.folder.name or ".", self._durable, self._stack)

    @cached_property
    def _save_id(self) -> str:
        return os.urandom(8).hex()

    def _full_path(self, path: str) -> str:
        return platform.join(self.folder.name, path)

    def lock(self) -> None:
        """Take the folder's lock now and not at the commit, for work that reads what it changes."""
        if isinstance(self.folder, LocalFolder) and os.path.isdir(self.folder.name or "."):
            with errors_with_path(self.folder.name or "."):
                self._stack.enter_context(folder_lock(self.folder.name))
            finish_enclosing_commits(self.folder.name)

    def shard_name(self, name: str) -> str:
        """The name to write a shard under. At a URL, each save's shards have names of their own."""
        return with_save_id(name, self._save_id) if isinstance(self.folder, RemoteFolder) else name

    @contextmanager
    def new_file(
        self, path: str, stamp: Stamp | None = None, limits: Collection[Access] = ()
    ) -> Iterator[Sink]:
        """The sink of a new file. Without a `stamp`, it gets the access of the one it replaces.

        It is no more readable than any of `limits`.
        """
        with self._staging.new_file(path, stamp, limits) as sink:
            yield sink
        self._new[path] = None

    def staged(self, path: str) -> str:
        """Where a new entry of a local folder lies until the commit."""
        if not isinstance(self._staging, LocalStaging):
            raise FormatError(f"{path!r} is a link, which {self.folder.name} cannot hold; move it")
        return self._staging.staged_path(path)

    def add_entry(self, path: str, make: Callable[[str], object]) -> None:
        """Let `make` put a link or a finished file at the local path that it is given."""
        make(self.staged(path))
        self._new[path] = None

    def add_folder(self, path: str, stamp: Stamp | None = None) -> None:
        """Make a local folder even if it stays empty. One that exists is left as it is."""
        if isinstance(self._staging, LocalStaging):
            self._staging.add_folder(path, stamp)

    def remove(self, path: str) -> None:
        self._removed[path] = None

    def repack(self, path: str, new: str) -> None:
        """Remove a file whose original `new` holds too, so that its deltas lose nothing."""
        self._repacked[path] = new
        self.remove(path)

    def depends_on(self, versions: Mapping[str, Hashable]) -> None:
        """Commit only if each of these local files still has this `version_of`."""
        self._versions |= versions

    def add_base(self, deltas: list[str], base: BaseLink) -> None:
        """Note the base of new files. If they say where it lies, it must stay there meanwhile."""
        for file in base.files:
            if key := delta_notes.key_of(file):
                names = link_chain(file.name)
                address = file.address if base.location and not is_url(file.name) else None
                self._bases.append(_BaseFile(names[0], names[-1], key, address, deltas))
                self._base_names.update(names)

    def _existing_in(self, inside: str) -> ExistingFiles:
        if inside not in self._existing:
            self._existing[inside] = ExistingFiles(self.folder.at(inside))
        return self._existing[inside]

    def _exists(self, inside: str, name: str) -> bool:
        """Whether a new file of this name would replace one. Raises if a folder has the name."""
        if isinstance(self.folder, LocalFolder):
            if not os.path.lexists(path := self._full_path(posixpath.join(inside, name))):
                return False
            if os.path.isdir(path) and not os.path.islink(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            return True
        if self._replaces_models:
            return name in self._existing_in(inside).names
        # Whoever may replace a file in a bucket need not be allowed to look.
        return self._replace or self.folder.at(inside).has(name)

    def _files_hidden_by(self, inside: str, name: str) -> list[str]:
        """The files that a load or a delta would pass over once this file lies beside them."""
        hidden, file = [], parse_name(name)
        if isinstance(self.folder, LocalFolder) and self.folder.at(inside).has(packed_name(name)):
            hidden.append(packed_name(name))
        if file and file.is_model and file.model.is_usual:
            with suppress(PermissionError):
                hidden += [old.name for old in self._existing_in(inside).models.get(file.model, ())]
        return hidden

    def _plans(self, paths: Iterable[str], removed: Iterable[str]) -> dict[str, FolderPlan]:
        """What these new files and removals would do to each subfolder as it is now."""
        new, gone = _by_folder(paths), _by_folder(removed)
        plans = {}
        for inside in sorted({*new, *gone}):
            plan = plans[inside] = FolderPlan(new[inside], keeps_names=self._writes_manifests)
            going = set(gone[inside]).difference(plan.new)
            plan.removed = [name for name in sorted(going) if self._exists(inside, name)]
            plan.replaced = [name for name in plan.new if self._exists(inside, name)] + plan.removed
            if self._replaces_models:
                where, existing = self.folder.at(inside).name or ".", self._existing_in(inside)
                plan.add_models(where, existing, self.kept[inside], self._any_format)
                # A delta beside its source must not come between that and a base that needs it.
                if self._bases:
                    plan.hidden += self.kept[inside]
            elif not self._repacked:
                for name in set(plan.new).difference(plan.replaced):
                    plan.hidden += self._files_hidden_by(inside, name)
        return plans

    def _check(self, plans: Mapping[str, FolderPlan]) -> dict[str, str]:
        """Raise if a file may not go. Returns the keys of those that go and have notes, by name."""
        replaced, hidden = [], []
        for inside, plan in plans.items():
            paths = (posixpath.join(inside, name) for name in dict.fromkeys(plan.replaced))
            replaced += [path for path in paths if path not in self._repacked]
            hidden += [posixpath.join(inside, name) for name in plan.hidden]
            for name in plan.replaced if isinstance(self.folder, LocalFolder) else ():
                refuse_object(self._full_path(posixpath.join(inside, name)))
        if replaced and not self._replace:
            why = "it exists, and only --force (force=True) replaces it"
            raise FileExistsError(errno.EEXIST, why, self._full_path(replaced[0]))
        for path in replaced if self._bases else ():
            if (name := delta_notes.full_name(self.folder, path)) in self._base_names:
                raise base_in_use(name, "the new delta")
        return check_replaceable(self.folder, replaced, hidden) if replaced or hidden else {}

    def check(self, paths: Iterable[str], removed: Iterable[str] = ()) -> None:
        """Raise now what the commit would if these files were written, before work is spent."""
        self._check(self._plans(paths, removed))

    def _check_inputs(self) -> None:
        """Raise if a source or a base has changed since it was read."""
        for path, version in self._versions.items():
            if version_of(path) != version:
                raise HptioError(f"{path} changed while it was being read, so nothing is written")
        for base in self._bases:
            with suppress(FileNotFoundError, NotADirectoryError):
                if base.address is None or base.address == address_of(status_of(base.path)):
                    continue
            raise HptioError(f"the base {base.path} changed while its delta was being written")

    def _note_deltas(self, staged: Callable[[str], str | None]) -> None:
        """Write the notes for new deltas, and for the deltas of repacked files.

        `staged` gives the local path of a new file, if it has one.
        """

        def key_and_name(path: str) -> tuple[str, str]:
            name = delta_notes.full_name(self.folder, path)
            return delta_notes.key_at(staged(path) or name) or "", name

        try:
            for base in self._bases:
                key, name = key_and_name(base.deltas[0])
                delta_notes.add_notes(
                    base.key, [delta_notes.Note(name, base.real, key)], self._durable
                )
            for old, new in self._repacked.items():
                if notes := delta_notes.notes_on(delta_notes.key_at(self._full_path(old))):
                    key, name = key_and_name(new)
                    moved = [each for note in notes for each in note.for_base(name)]
                    delta_notes.add_notes(key, moved, self._durable)
        except OSError as error:
            warn(
                f"this delta cannot be noted ({error}), so hptio protects its base only if they "
                "share a folder. Set XDG_STATE_HOME to a folder that can be written"
            )

    @contextmanager
    def _checked_plans(
        self, staged: Callable[[str], str | None]
    ) -> Iterator[dict[str, FolderPlan]]:
        """Take the locks, and plan and check afresh. The files are moved inside this context."""
        self.lock()
        self._existing.clear()
        # What only adds files, and no deltas, cannot harm a base and needs no lock on the notes.
        is_addition = not (self._replaces_models or self._bases or self._removed)
        if is_addition and isinstance(self.folder, LocalFolder):
            is_addition = not any(os.path.lexists(self._full_path(path)) for path in self._new)
        with nullcontext() if is_addition else delta_notes.notes_lock(self.folder):
            plans = self._plans(self._new, self._removed)
            keys = self._check(plans)
            self._check_inputs()
            self._note_deltas(staged)
            for name in (delta_notes.full_name(self.folder, path) for path in self._repacked):
                if delta_notes.has_any_notes() and (key := delta_notes.key_at(name)):
                    keys[name] = key
            for inside, existing in self._existing.items():
                if JOURNAL in existing.names and isinstance(self.folder, RemoteFolder):
                    # Its writer died before the entry file changed, and must not be taken for us.
                    self.folder.at(inside).remove(JOURNAL)
            yield plans
            for name, key in keys.items():
                delta_notes.forget(key, name)

    def _manifests(self, plans: Mapping[str, FolderPlan]) -> dict[str, dict[str, Digest]]:
        """By subfolder, the manifests that must change. Their paths are relative to the root."""
        changes: dict[str, Digest | None] = {}
        for inside, plan in plans.items():
            for name in plan.replaced + plan.new:
                changes[posixpath.join(inside, name)] = None
        return updated_manifests(self.folder, changes | self.digests, self._writes_manifests)

    def _stage_manifests(self, plans: dict[str, FolderPlan]) -> None:
        """Add the manifests that change to the plans."""
        for inside, entries in self._manifests(plans).items():
            plan = plans.setdefault(inside, FolderPlan([]))
            (plan.new if entries else plan.removed).append(PACK_MANIFEST)
            # The digest of a short secret gives it away.
            plain = [p for p, each in entries.items() if p in self.digests and not each.is_packed]
            limits = [*filter(None, map(self._staging.access_of, plain))]
            if entries:
                path = posixpath.join(inside, PACK_MANIFEST)
                with self._staging.new_file(path, None, limits) as sink:
                    sink.write(encode_manifest(entries, inside))

    def _commit(self) -> None:
        staging, is_done = self._staging, False
        while not is_done:
            is_new = isinstance(staging, LocalStaging) and not os.path.isdir(staging.folder)
            with self._checked_plans(staging.path_of) as plans:
                self._stage_manifests(plans)
                if is_new and isinstance(staging, LocalStaging):
                    # If another writer has made the folder by now, the next round plans again.
                    is_done = staging.commit_as_new_folder(plans)
                else:
                    staging.commit(plans, self._repacked.keys(), self._replace)
                    is_done = True


class SingleFileTransaction(Transaction):
    """A transaction of one file, which commits as soon as that file's sink closes.

    It makes the same checks. But one rename is atomic by itself, so it needs no staging folder
    and no journal.
    """

    def __init__(self, folder: WritableFolder, *, durable: bool, replace: bool) -> None:
        super().__init__(folder, durable=durable, replace=replace, replaces_models=False)

    @contextmanager
    def new_file(
        self, path: str, stamp: Stamp | None = None, limits: Collection[Access] = ()
    ) -> Iterator[Sink]:
        assert stamp is None
        durable, replace = self._durable, self._replace
        if isinstance(self.folder, LocalFolder):
            dest, around = self._full_path(path), partial(self._committing, path)
            file = publish(dest, durable=durable, replace=replace, limits=limits, around=around)
            with file as sink:
                yield sink
        else:
            with ExitStack() as stack, self.folder.new_file(path, durable, replace) as sink:
                yield sink
                stack.enter_context(self._committing(path, None))

    @contextmanager
    def _committing(self, name: str, staged: str | None) -> Iterator[None]:
        """Hold the locks and make the checks, around the rename or the end of the upload."""
        self._new[name] = None
        with self._stack, self._checked_plans(lambda _: staged) as plans:
            # A manifest that says less is still true, so it changes first.
            for entries in self._manifests(plans).values():
                with self.folder.new_file(PACK_MANIFEST, self._durable) as sink:
                    sink.write(encode_manifest(entries, ""))
            yield


def remove_folder(path: str) -> None:
    """Remove a local tree atomically, unless one of its files is needed or write-protected."""
    folder = LocalFolder(path)
    with ExitStack() as own_lock, ExitStack() as other_lock:
        own_lock.enter_context(folder_lock(path))
        other_lock.enter_context(delta_notes.notes_lock(folder))
        check_replaceable(folder, folder.walk())
        if not platform.MOVES_OPEN_FILES:  # Whoever takes the lock now makes the rename fail.
            own_lock.close()
        # Under this name, what a kill leaves of it is swept up by a later save.
        aside = temporaries.new_name(os.path.dirname(path))
        platform.rename(path, aside)
    temporaries.discard(aside)
