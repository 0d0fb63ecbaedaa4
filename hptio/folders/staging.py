"""Where the new files of a transaction wait, and how they appear: on a disk, or in a store."""

import errno
import io
import os
import posixpath
import stat
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import accumulate
from typing import NamedTuple

from hptio.errors import FormatError
from hptio.folders.manifest import PACK_MANIFEST, folders_above
from hptio.folders.names import is_config
from hptio.folders.plan import Plan
from hptio.storage import platform
from hptio.storage.access import Access, access_if_any
from hptio.storage.folder import RemoteFolder
from hptio.storage.listing import lies_in
from hptio.storage.publish.file import Sink, publish, refuse_name
from hptio.storage.publish.folder import make_folders, rename_folder, staged
from hptio.storage.publish.journal import Journal, Step, commit
from hptio.storage.stored import status_of


class Stamp(NamedTuple):
    """The access and the modification time that a file or folder is to have."""

    access: Access
    mtime: int

    @classmethod
    def of(cls, path: str) -> "Stamp":
        return cls(Access.of(path), status_of(path).st_mtime_ns)

    def for_copy(self) -> "Stamp":
        """A copy belongs to whoever makes it."""
        return self._replace(access=self.access._replace(uid=-1))

    def set_time(self, path: str) -> None:
        with suppress(OSError):  # Some file systems keep no time, which is no reason to fail.
            os.utime(path, ns=(time.time_ns(), self.mtime))

    def apply(self, path: str) -> None:
        self.set_time(path)
        self.access.give(path)


def _same_name(path: str) -> FormatError:
    return FormatError(
        f"{path} differs from another name there only in case, and this file system takes the two "
        "for one; rename either"
    )


class LocalStaging:
    """A hidden folder on the same disk, laid out as the folder will be."""

    def __init__(self, folder: str, durable: bool, stack: ExitStack) -> None:
        self.folder, self._durable = folder, durable
        self._root = stack.enter_context(staged(folder, durable))
        #: The files without a stamp, and what they must not be more readable than.
        self._limits: dict[str, Collection[Access]] = {}
        self._folders: dict[str, Stamp | None] = {}
        #: The paths that have been given out, and the folders on the way to them.
        self._taken = {""}

    def path_of(self, path: str) -> str:
        return platform.join(self._root, path)

    def _there(self, *path: str) -> str:
        return platform.join(self.folder, *path)

    def _take(self, path: str) -> None:
        """Refuse a path that the file system would take for another, such as by ignoring case."""
        for each in accumulate(filter(None, path.split("/")), posixpath.join):
            if each not in self._taken:
                refuse_name(each, os.sep.join([self.folder, each]))
                if os.path.lexists(self.path_of(each)):
                    raise _same_name(self._there(each))
                self._taken.add(each)

    def _check_spelling(self, inside: str, names: Collection[str]) -> None:
        """Refuse to replace a file under another name than its own, which may be going as well."""
        if taken := [name for name in names if os.path.lexists(self._there(inside, name))]:
            for name in set(taken).difference(os.listdir(self._there(inside))):
                raise _same_name(self._there(inside, name))

    def place(self, path: str) -> str:
        """Where an entry is to be made."""
        self._take(path)
        make_folders(os.path.dirname(self.path_of(path)), self._durable)
        return self.path_of(path)

    @contextmanager
    def new_file(
        self, path: str, stamp: Stamp | None, limits: Collection[Access]
    ) -> Iterator[Sink]:
        with publish(self.place(path), durable=self._durable) as sink:
            yield sink
            if stamp and sink.preview:
                stamp.apply(sink.preview)
                for limit in limits:
                    limit.limit(sink.preview)
        if stamp and not platform.MOVES_OPEN_FILES:  # There, closing a file may set its time.
            stamp.set_time(self.path_of(path))
        if not stamp:
            self._limits[path] = limits

    def add_folder(self, path: str, stamp: Stamp | None) -> None:
        if not os.path.isdir(self._there(path)):
            self._take(path)
            make_folders(self.path_of(path).rstrip(os.sep), self._durable)
            self._folders[path] = stamp

    def access_of(self, path: str) -> Access | None:
        """That of the new file, or else of the one in the folder."""
        return access_if_any(self.path_of(path)) or access_if_any(self._there(path))

    @contextmanager
    def _with_access(self, plans: Mapping[str, Plan]) -> Iterator[None]:
        """Give every new entry its access, before they appear inside."""
        for inside, plan in plans.items():
            # Where a model's files change their names, they take after its old head.
            models = [model for model in plan.models if model.earlier]
            heads = {name: m.earlier[0].name for m in models for name in (m.head, *m.shards)}
            for name in plan.new:
                if (path := posixpath.join(inside, name)) in self._limits:
                    olds = (self._there(inside, each) for each in (name, heads.get(name, name)))
                    if access := next(filter(None, map(access_if_any, olds)), None):
                        access.give(self.path_of(path))
                    for limit in self._limits[path]:
                        limit.limit(self.path_of(path))
                    if name == PACK_MANIFEST:  # Even a private one is for the folder's owner.
                        with suppress(OSError):
                            platform.set_owner(
                                self.path_of(path), os.stat(self._there(inside)).st_uid, -1
                            )
        stamps = [(path, stamp) for path, stamp in self._folders.items() if stamp]
        stamps = [(path, stamp) for path, stamp in stamps if not os.path.isdir(self._there(path))]
        for path, (access, _) in stamps:  # Its owner must be able to move it.
            access._replace(mode=access.mode | 0o700).give(self.path_of(path))
        yield
        for path, stamp in reversed(stamps):
            if not os.path.lexists(self.path_of(path)):
                with suppress(FileNotFoundError):
                    stamp.apply(self._there(path))

    def become_folder(self, plans: Mapping[str, Plan]) -> bool:
        """Commit by one rename. Returns False, with nothing changed, if the folder exists."""
        with self._with_access(plans):
            return rename_folder(self._root, self.folder, self._durable)

    def _first_missing(self, inside: str) -> str | None:
        """The outermost folder on the way that does not exist yet."""
        for path in accumulate(filter(None, inside.split("/")), posixpath.join):
            if not os.path.isdir(there := self._there(path)):
                if os.path.lexists(there):
                    raise NotADirectoryError(errno.ENOTDIR, "expected a folder", there)
                return path
        return None

    def _check_reachable(self, inside: str) -> None:
        """Refuse a folder in which the steps would fail, or change what lies outside the tree."""
        root, device = platform.resolve(self.folder), os.stat(self.folder).st_dev
        for there in (self._there(each) for each in folders_above(posixpath.join(inside, "_"))):
            if not lies_in(platform.resolve(there), root):
                raise FormatError(
                    f"{there} is a link out of {self.folder}; remove it, or write there"
                )
            if os.stat(there).st_dev != device:
                raise OSError(errno.EXDEV, "it is on another disk; write to it by itself", there)
            if not platform.may_write(there):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), there)

    def _journal(self, plans: Mapping[str, Plan], originals: Collection[str]) -> Journal:
        journal, seen = Journal(), set()
        for inside, plan in plans.items():
            if (plan.new or plan.removed) and not self._first_missing(inside):
                if (real := platform.resolve(self._there(inside))) in seen:
                    raise FormatError(f"links lead to {real} twice, so it would be written twice")
                seen.add(real)
                self._check_reachable(inside)
                self._check_spelling(inside, plan.new)
                paths = {name: posixpath.join(inside, name) for name in plan.removed}
                statuses = {n: os.lstat(self._there(p)) for n, p in paths.items() if p in originals}
                mtimes = {n: s.st_mtime_ns for n, s in statuses.items() if stat.S_ISREG(s.st_mode)}
                part = journal.at(inside)
                part.phases = plan.phases(self.path_of(inside), self._durable, mtimes)
                part.is_always_readable = not any(map(is_config, plan.others + plan.removed))
        for path in sorted(set(filter(None, map(self._first_missing, [*plans, *self._folders])))):
            inside, name = posixpath.split(path)
            self._check_reachable(inside)
            journal.at(inside).phases.insert(0, [Step(name, name)])
        return journal

    def commit(self, plans: Mapping[str, Plan], originals: Collection[str], replace: bool) -> None:
        """`originals` are the files that may go only while their new form is there."""
        # Manifests and repacked files are replaced without `force`.
        replace = replace or bool(originals) or any(PACK_MANIFEST in p.new for p in plans.values())
        with self._with_access(plans):
            journal = self._journal(plans, originals)
            commit(journal, self._root, self.folder, self._durable, replace)


class RemoteStaging:
    """Uploads that nobody sees yet. Configs wait in memory, to change together with the weights.

    A store has neither locks nor links, so no shard is ever overwritten there: each save gives
    its shards new names.
    """

    def __init__(self, folder: RemoteFolder, stack: ExitStack) -> None:
        from hptio.storage.remote.publishing import Uploads

        self._folder, self._uploads = folder, Uploads(folder.store, folder.path)
        self._configs: dict[str, bytes] = {}
        #: Shards that have been committed, and that no index names yet.
        self._orphans: list[str] = []
        stack.push(lambda _, error, __: self._abort(error) if error else None)

    def _abort(self, error: BaseException) -> None:
        self._uploads.abort(error)
        for path in self._orphans:
            with suppress(OSError):
                self._folder.remove(path)

    def path_of(self, path: str) -> None:
        """No file can be read before the commit."""

    def access_of(self, path: str) -> None:
        """A store has no modes."""

    @contextmanager
    def new_file(
        self, path: str, stamp: Stamp | None, limits: Collection[Access]
    ) -> Iterator[Sink]:
        if is_config(name := posixpath.basename(path)) or name == PACK_MANIFEST:
            yield Sink(content := io.BytesIO())
            self._configs[path] = content.getvalue()
        else:
            with self._uploads.new_file(path) as sink:
                yield sink

    def _publish(self, path: str, replace: bool) -> None:
        if path in self._configs:
            with self._uploads.new_file(path) as sink:
                sink.write(self._configs[path])
        self._uploads.commit(path, replace)

    def commit(self, plans: Mapping[str, Plan], originals: Collection[str], replace: bool) -> None:
        # By the manifests, `unpack` tells an upload that broke off from a whole one.
        for inside, plan in sorted(plans.items()):
            if PACK_MANIFEST in plan.new and not plan.replaced:
                self._publish(posixpath.join(inside, PACK_MANIFEST), True)
                plan.new.remove(PACK_MANIFEST)
        # A loader starts from the top folder, so that comes last.
        for inside in sorted(plans, reverse=True):
            self._commit(inside, plans[inside], replace)

    def _commit(self, inside: str, plan: Plan, replace: bool) -> None:
        from hptio.storage.remote.publishing import following

        def path(name: str) -> str:
            return posixpath.join(inside, name)

        folder, pins = self._folder.at(inside), [pin for m in plan.models for pin in m.pins]
        stale = [name for name in (*plan.replaced, *plan.removed, *pins) if name not in plan.new]
        main = next((model for model in plan.models if model.earlier), None)
        with_head: dict[str, bytes | None] = {}
        if main:
            with_head = {n: self._configs[path(n)] for n in plan.others if path(n) in self._configs}
            with_head |= {
                f.name: None for f in main.earlier if not f.is_numbered and f.name in stale
            }
        for name in plan.others:
            if name not in with_head:
                self._publish(path(name), replace or name == PACK_MANIFEST)
        for model in plan.models:
            for name in model.shards:
                self._orphans += [] if name in plan.replaced else [path(name)]
                self._publish(path(name), replace)
            self._orphans = []  # A commit that fails may yet have happened.
            changes = following(folder.store, folder.path, model.head, with_head)
            with changes if model is main and with_head else nullcontext():
                self._publish(path(model.head), replace)
        for name in dict.fromkeys(stale):
            if name not in with_head:
                folder.remove(name)
