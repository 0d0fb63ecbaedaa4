"""The one way in which hptio changes a folder: all of a change happens, or none of it."""

import errno
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from types import TracebackType
from typing import NamedTuple, Self

from hptio.checkpoint.lineage import BaseLink
from hptio.errors import FormatError, HptioError, warn
from hptio.folders import registry
from hptio.folders.guard import base_in_use, check_replaceable
from hptio.folders.manifest import PACK_MANIFEST, Digest, encode_manifest, updated_manifests
from hptio.folders.names import parse, with_save_id
from hptio.folders.packed import packed_name
from hptio.folders.plan import Plan, Present
from hptio.folders.staging import LocalStaging, RemoteStaging, Stamp
from hptio.storage import platform
from hptio.storage.access import Access, version_of
from hptio.storage.folder import LocalFolder, RemoteFolder, WritableFolder
from hptio.storage.listing import names_used
from hptio.storage.names import JOURNAL
from hptio.storage.publish import temporaries
from hptio.storage.publish.file import Sink, blaming, publish
from hptio.storage.publish.journal import settle_from_above
from hptio.storage.publish.locks import folder_lock
from hptio.storage.source import address_of
from hptio.storage.stored import refuse_object, status_of
from hptio.storage.urls import is_url


def exists(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "it exists, and only --force replaces it", path)


class _Base(NamedTuple):
    """One file that new deltas need."""

    #: The path that it was opened by, and its real one.
    path: str
    real: str
    key: str
    #: Of a local file that must still be there at the commit.
    address: Hashable
    deltas: list[str]


def _by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for inside, name in map(posixpath.split, dict.fromkeys(paths)):
        found[inside].append(name)
    return found


class Transaction:
    """New files and removals, by their paths in a folder. They take effect at a clean exit.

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
        self._bases: list[_Base] = []
        self._base_names: set[str] = set()
        self._present: dict[str, Present] = {}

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
        if isinstance(self.folder, RemoteFolder):
            return RemoteStaging(self.folder, self._stack)
        return LocalStaging(self.folder.name or ".", self._durable, self._stack)

    @cached_property
    def _save_id(self) -> str:
        return os.urandom(8).hex()

    def _there(self, path: str) -> str:
        return platform.join(self.folder.name, path)

    def lock(self) -> None:
        """Take the folder's turn now and not at the commit, for work that reads what it changes."""
        if isinstance(self.folder, LocalFolder) and os.path.isdir(self.folder.name or "."):
            with blaming(self.folder.name or "."):
                self._stack.enter_context(folder_lock(self.folder.name))
            settle_from_above(self.folder.name)

    def shard_name(self, name: str) -> str:
        """The name to write a shard under. In a store, an index names only its own save's."""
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
        return self._staging.place(path)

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
        """Let a file go because `new` holds the same original, so that its deltas lose nothing."""
        self._repacked[path] = new
        self.remove(path)

    def depends_on(self, versions: Mapping[str, Hashable]) -> None:
        """Commit only if each of these local files still has this `version_of`."""
        self._versions |= versions

    def add_base(self, deltas: list[str], base: BaseLink) -> None:
        """Note the base of new files. If they say where it lies, it must stay there meanwhile."""
        for file in base.files:
            if key := registry.key_of(file):
                names = names_used(file.name)
                address = file.address if base.location and not is_url(file.name) else None
                self._bases.append(_Base(names[0], names[-1], key, address, deltas))
                self._base_names.update(names)

    def _listed(self, inside: str) -> Present:
        if inside not in self._present:
            self._present[inside] = Present(self.folder.at(inside))
        return self._present[inside]

    def _exists(self, inside: str, name: str) -> bool:
        if isinstance(self.folder, LocalFolder):
            if not os.path.lexists(path := self._there(posixpath.join(inside, name))):
                return False
            if os.path.isdir(path) and not os.path.islink(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            return True
        if self._replaces_models:
            return name in self._listed(inside).names
        # Whoever may replace a file in a store need not be allowed to look.
        return self._replace or self.folder.at(inside).has(name)

    def _hidden_by(self, inside: str, name: str) -> list[str]:
        """What a delta may find today, and would not once a single file lies beside it."""
        hidden, file = [], parse(name)
        if isinstance(self.folder, LocalFolder) and self.folder.at(inside).has(packed_name(name)):
            hidden.append(packed_name(name))
        if file and file.is_model and file.model.is_usual:
            with suppress(PermissionError):
                hidden += [old.name for old in self._listed(inside).models.get(file.model, ())]
        return hidden

    def _plans(self, paths: Iterable[str], removed: Iterable[str]) -> dict[str, Plan]:
        new, gone, plans = _by_folder(paths), _by_folder(removed), {}
        for inside in sorted({*new, *gone}):
            plan = plans[inside] = Plan(new[inside], keeps_names=self._writes_manifests)
            going = set(gone[inside]).difference(plan.new)
            plan.removed = [name for name in sorted(going) if self._exists(inside, name)]
            plan.replaced = [name for name in plan.new if self._exists(inside, name)] + plan.removed
            if self._replaces_models:
                where, present = self.folder.at(inside).name or ".", self._listed(inside)
                plan.add_models(where, present, self.kept[inside], self._any_format)
                # A delta beside its source must not come between that and a base that needs it.
                plan.hidden += self.kept[inside] if self._bases else ()
            elif not self._repacked:
                added = set(plan.new).difference(plan.replaced)
                plan.hidden = [old for name in added for old in self._hidden_by(inside, name)]
        return plans

    def _check(self, plans: Mapping[str, Plan]) -> dict[str, str]:
        """Returns the keys of the files that go and have notes, by name."""
        replaced, hidden = [], []
        for inside, plan in plans.items():
            paths = (posixpath.join(inside, name) for name in dict.fromkeys(plan.replaced))
            replaced += [path for path in paths if path not in self._repacked]
            hidden += [posixpath.join(inside, name) for name in plan.hidden]
            for name in plan.replaced if isinstance(self.folder, LocalFolder) else ():
                refuse_object(self._there(posixpath.join(inside, name)))
        if replaced and not self._replace:
            raise exists(self._there(replaced[0]))
        for path in replaced if self._bases else ():
            if (name := registry.name_in(self.folder, path)) in self._base_names:
                raise base_in_use(name, "the new delta")
        return check_replaceable(self.folder, replaced, hidden) if replaced or hidden else {}

    def check(self, paths: Iterable[str], removed: Iterable[str] = ()) -> None:
        """Raise now what the commit would if these files were written, before work is spent."""
        self._check(self._plans(paths, removed))

    def _check_inputs(self) -> None:
        for path, version in self._versions.items():
            if version_of(path) != version:
                raise HptioError(f"{path} changed while it was being read, so nothing is written")
        for base in self._bases:
            with suppress(FileNotFoundError, NotADirectoryError):
                if base.address is None or base.address == address_of(status_of(base.path)):
                    continue
            raise HptioError(f"the base {base.path} changed while its delta was being written")

    def _note_deltas(self, staged: Callable[[str], str | None]) -> None:
        """Keep the registry true. `staged` gives the local path of a new file, if it has one."""

        def key_and_name(path: str) -> tuple[str, str]:
            name = registry.name_in(self.folder, path)
            return registry.key_at(staged(path) or name) or "", name

        try:
            for base in self._bases:
                key, name = key_and_name(base.deltas[0])
                registry.add_notes(base.key, [registry.Note(name, base.real, key)], self._durable)
            for old, new in self._repacked.items():
                if notes := registry.notes_on(registry.key_at(self._there(old))):
                    key, name = key_and_name(new)
                    registry.add_notes(
                        key, [n for old in notes for n in old.for_base(name)], self._durable
                    )
        except OSError as error:
            warn(
                f"this delta cannot be noted ({error}), so hptio protects its base only if they "
                "share a folder. Set XDG_STATE_HOME to a folder that can be written"
            )

    @contextmanager
    def _guarded(self, staged: Callable[[str], str | None]) -> Iterator[dict[str, Plan]]:
        """Check everything once more, and keep it true while the files move inside."""
        self.lock()
        self._present.clear()
        is_addition = not (self._replaces_models or self._bases or self._removed)
        if is_addition and isinstance(self.folder, LocalFolder):
            is_addition = not any(os.path.lexists(self._there(path)) for path in self._new)
        with nullcontext() if is_addition else registry.registry_lock(self.folder):
            keys = self._check(plans := self._plans(self._new, self._removed))
            self._check_inputs()
            self._note_deltas(staged)
            for name in (registry.name_in(self.folder, path) for path in self._repacked):
                if registry.is_in_use() and (key := registry.key_at(name)):
                    keys[name] = key
            for inside, present in self._present.items():
                if JOURNAL in present.names and isinstance(self.folder, RemoteFolder):
                    # Its writer died before the head changed, and must not be taken for us.
                    self.folder.at(inside).remove(JOURNAL)
            yield plans
            for name, key in keys.items():
                registry.forget(key, name)

    def _manifests(self, plans: Mapping[str, Plan]) -> dict[str, dict[str, Digest]]:
        """By subfolder, the manifests that must change. Their paths are relative to the root."""
        written = (posixpath.join(i, n) for i, p in plans.items() for n in (*p.replaced, *p.new))
        return updated_manifests(
            self.folder, dict.fromkeys(written) | self.digests, self._writes_manifests
        )

    def _stage_manifests(self, plans: dict[str, Plan]) -> None:
        for inside, entries in self._manifests(plans).items():
            plan = plans.setdefault(inside, Plan([]))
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
            with self._guarded(staging.path_of) as plans:
                self._stage_manifests(plans)
                if is_new and isinstance(staging, LocalStaging):
                    is_done = staging.become_folder(plans)  # Unless another has made it by now.
                else:
                    staging.commit(plans, self._repacked.keys(), self._replace)
                    is_done = True

    @contextmanager
    def _committing_only(self, name: str, staged: str | None) -> Iterator[None]:
        self._new[name] = None
        with self._stack, self._guarded(lambda _: staged) as plans:
            # A manifest that says less is still true, so it changes first.
            for entries in self._manifests(plans).values():
                with self.folder.new_file(PACK_MANIFEST, self._durable) as sink:
                    sink.write(encode_manifest(entries, ""))
            yield

    @contextmanager
    def _uploading_only(self, name: str) -> Iterator[Sink]:
        upload = self.folder.new_file(name, self._durable, self._replace)
        with ExitStack() as stack, upload as sink:
            yield sink
            stack.enter_context(self._committing_only(name, None))

    def only_file(self, name: str, limits: Collection[Access] = ()) -> AbstractContextManager[Sink]:
        """The sink of the transaction's one file, which needs no staging and leaves no litter."""
        if not isinstance(self.folder, LocalFolder):
            return self._uploading_only(name)
        path, around = self._there(name), partial(self._committing_only, name)
        return publish(
            path, durable=self._durable, replace=self._replace, limits=limits, around=around
        )


def remove_folder(path: str) -> None:
    """Remove a local tree at one stroke, unless one of its files is needed or write-protected."""
    folder = LocalFolder(path)
    with ExitStack() as own_lock, ExitStack() as other_lock:
        own_lock.enter_context(folder_lock(path))
        other_lock.enter_context(registry.registry_lock(folder))
        check_replaceable(folder, folder.walk())
        if not platform.MOVES_OPEN_FILES:  # Whoever takes the lock now makes the rename fail.
            own_lock.close()
        # Under this name, what a kill leaves of it is swept up by a later save.
        platform.rename(path, aside := temporaries.new_name(os.path.dirname(path)))
    temporaries.discard(aside)
