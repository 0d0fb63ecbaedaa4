"""Where the new files of a transaction wait, and how they appear: on a disk, or at a URL."""

import errno
import io
import os
import posixpath
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import accumulate

from hptio.errors import FormatError
from hptio.folders.names import is_config
from hptio.folders.packed import PACK_MANIFEST, folders_above
from hptio.folders.plan import FolderPlan
from hptio.storage import platform
from hptio.storage.access import Access, Stamp, access_if_any
from hptio.storage.folder import RemoteFolder
from hptio.storage.listing import lies_in
from hptio.storage.publish.file import publish, refuse_name
from hptio.storage.publish.folder import (
    FileStep,
    Journal,
    commit,
    make_folders,
    rename_folder,
    staging_folder,
)
from hptio.storage.publish.sinks import Sink


def _case_clash_error(path: str) -> FormatError:
    return FormatError(
        f"{path} differs from another name there only in case, and this file system takes the two "
        "for one; rename either"
    )


class LocalStaging:
    """A hidden folder on the same disk, laid out as the folder will be after the commit."""

    def __init__(self, folder: str, durable: bool, stack: ExitStack) -> None:
        self.folder, self._durable = folder, durable
        self._root = stack.enter_context(staging_folder(folder, durable))
        #: The files without a stamp, and what they must not be more readable than.
        self._limits: dict[str, Collection[Access]] = {}
        self._folders: dict[str, Stamp | None] = {}
        #: The paths that have been given out, and the folders on the way to them.
        self._claimed = {""}

    def path_of(self, path: str) -> str:
        """Where a new entry lies until the commit."""
        return platform.join(self._root, path)

    def _final_path(self, *path: str) -> str:
        return platform.join(self.folder, *path)

    def _claim(self, path: str) -> None:
        """Note a new path. Refuse it if the file system, ignoring case, takes it for another."""
        for each in accumulate(filter(None, path.split("/")), posixpath.join):
            if each not in self._claimed:
                refuse_name(each, os.sep.join([self.folder, each]))
                if os.path.lexists(self.path_of(each)):
                    raise _case_clash_error(self._final_path(each))
                self._claimed.add(each)

    def _check_spelling(self, inside: str, names: Collection[str]) -> None:
        """Refuse to replace a file whose name differs in case, as that name may be removed too."""
        if taken := [name for name in names if os.path.lexists(self._final_path(inside, name))]:
            for name in set(taken).difference(os.listdir(self._final_path(inside))):
                raise _case_clash_error(self._final_path(inside, name))

    def staged_path(self, path: str) -> str:
        """Make the parent folders for a new entry, and give the path at which to make it."""
        self._claim(path)
        make_folders(os.path.dirname(self.path_of(path)), self._durable)
        return self.path_of(path)

    @contextmanager
    def new_file(
        self, path: str, stamp: Stamp | None, limits: Collection[Access]
    ) -> Iterator[Sink]:
        with publish(self.staged_path(path), durable=self._durable) as sink:
            yield sink
            if stamp and sink.preview:
                stamp.apply(sink.preview)
                for limit in limits:
                    limit.restrict(sink.preview)
        if stamp and not platform.MOVES_OPEN_FILES:  # There, closing a file may set its time.
            stamp.set_time(self.path_of(path))
        if not stamp:
            self._limits[path] = limits

    def add_folder(self, path: str, stamp: Stamp | None) -> None:
        if not os.path.isdir(self._final_path(path)):
            self._claim(path)
            make_folders(self.path_of(path).rstrip(os.sep), self._durable)
            self._folders[path] = stamp

    def access_of(self, path: str) -> Access | None:
        """The access of the new file at a path, or else of the existing one."""
        return access_if_any(self.path_of(path)) or access_if_any(self._final_path(path))

    def _set_file_access(self, inside: str, plan: FolderPlan) -> None:
        """Give each new file without a stamp the access of the one that it replaces."""
        # Where a model's files change their names, they take after its old entry file.
        old_entry_files = {
            name: model.earlier[0].name
            for model in plan.models
            if model.earlier
            for name in (model.entry_file, *model.shards)
        }
        for name in plan.new:
            path = posixpath.join(inside, name)
            if path not in self._limits:
                continue
            staged = self.path_of(path)
            for old in (name, old_entry_files.get(name, name)):
                if access := access_if_any(self._final_path(inside, old)):
                    access.apply(staged)
                    break
            for limit in self._limits[path]:
                limit.restrict(staged)
            if name == PACK_MANIFEST:  # Even a private one is for the folder's owner.
                with suppress(OSError):
                    platform.set_owner(staged, os.stat(self._final_path(inside)).st_uid, -1)

    @contextmanager
    def _with_access(self, plans: Mapping[str, FolderPlan]) -> Iterator[None]:
        """Give every new entry its access before the commit, and new folders their stamp after."""
        for inside, plan in plans.items():
            self._set_file_access(inside, plan)
        stamps = [
            (path, stamp)
            for path, stamp in self._folders.items()
            if stamp and not os.path.isdir(self._final_path(path))
        ]
        for path, (access, _) in stamps:  # Its owner must be able to move it.
            access._replace(mode=access.mode | 0o700).apply(self.path_of(path))
        yield
        for path, stamp in reversed(stamps):
            if not os.path.lexists(self.path_of(path)):
                with suppress(FileNotFoundError):
                    stamp.apply(self._final_path(path))

    def commit_as_new_folder(self, plans: Mapping[str, FolderPlan]) -> bool:
        """Commit by one rename. Returns False, with nothing changed, if the folder exists."""
        with self._with_access(plans):
            return rename_folder(self._root, self.folder, self._durable)

    def _first_missing(self, inside: str) -> str | None:
        """The outermost folder on the way that does not exist yet."""
        for path in accumulate(filter(None, inside.split("/")), posixpath.join):
            if not os.path.isdir(there := self._final_path(path)):
                if os.path.lexists(there):
                    raise NotADirectoryError(errno.ENOTDIR, "expected a folder", there)
                return path
        return None

    def _check_reachable(self, inside: str) -> None:
        """Refuse a folder in which the steps would fail, or change what lies outside the tree."""
        root, device = platform.resolve(self.folder), os.stat(self.folder).st_dev
        for there in (
            self._final_path(each) for each in folders_above(posixpath.join(inside, "_"))
        ):
            if not lies_in(platform.resolve(there), root):
                raise FormatError(
                    f"{there} is a link out of {self.folder}; remove it, or write there"
                )
            if os.stat(there).st_dev != device:
                raise OSError(errno.EXDEV, "it is on another disk; write to it by itself", there)
            if not platform.may_write(there):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), there)

    def _mtimes(self, inside: str, plan: FolderPlan, originals: Collection[str]) -> dict[str, int]:
        """The times of the `originals` that a plan removes. One that changes later will stay."""
        mtimes = {}
        for name in plan.removed:
            if (path := posixpath.join(inside, name)) in originals:
                status = os.lstat(self._final_path(path))
                if stat.S_ISREG(status.st_mode):
                    mtimes[name] = status.st_mtime_ns
        return mtimes

    def _journal(self, plans: Mapping[str, FolderPlan], originals: Collection[str]) -> Journal:
        """The steps for all the plans. A subfolder that is new moves in whole, by one step."""
        journal, seen = Journal(), set()
        for inside, plan in plans.items():
            if not (plan.new or plan.removed) or self._first_missing(inside):
                continue
            real = platform.resolve(self._final_path(inside))
            if real in seen:
                raise FormatError(f"links lead to {real} twice, so it would be written twice")
            seen.add(real)
            self._check_reachable(inside)
            self._check_spelling(inside, plan.new)
            for name in plan.new + plan.removed:  # Or the commit would stop halfway.
                platform.refuse_if_in_use(self._final_path(inside, name))
            mtimes = self._mtimes(inside, plan, originals)
            part = journal.at(inside)
            part.phases = plan.phases(self.path_of(inside), self._durable, mtimes)
            part.is_always_readable = not any(map(is_config, plan.others + plan.removed))
        new_folders = set(filter(None, map(self._first_missing, [*plans, *self._folders])))
        for path in sorted(new_folders):
            inside, name = posixpath.split(path)
            self._check_reachable(inside)
            journal.at(inside).phases.insert(0, [FileStep(name, name)])
        return journal

    def commit(
        self, plans: Mapping[str, FolderPlan], originals: Collection[str], replace: bool
    ) -> None:
        """Commit by a journal. The files in `originals` go only while their new form exists."""
        # Manifests and repacked files are replaced without `force`.
        replace = replace or bool(originals) or any(PACK_MANIFEST in p.new for p in plans.values())
        with self._with_access(plans):
            journal = self._journal(plans, originals)
            commit(journal, self._root, self.folder, self._durable, replace)


class RemoteStaging:
    """Uploads that nobody sees yet. Configs wait in memory, to change together with the weights.

    A bucket has neither locks nor links, so no shard is ever overwritten there: each save gives
    its shards new names.
    """

    def __init__(self, folder: RemoteFolder, stack: ExitStack) -> None:
        from hptio.storage.remote.publishing import PendingUploads

        self._folder, self._uploads = folder, PendingUploads(folder.backend, folder.path)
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
        """None, since no upload can be read before the commit."""

    def access_of(self, path: str) -> None:
        """None, since a bucket has no modes."""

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

    def commit(
        self, plans: Mapping[str, FolderPlan], originals: Collection[str], replace: bool
    ) -> None:
        # By the manifests, `unpack` tells an upload that broke off from a whole one.
        for inside, plan in sorted(plans.items()):
            if PACK_MANIFEST in plan.new and not plan.replaced:
                self._publish(posixpath.join(inside, PACK_MANIFEST), True)
                plan.new.remove(PACK_MANIFEST)
        # A loader starts from the top folder, so that comes last.
        for inside in sorted(plans, reverse=True):
            self._commit(inside, plans[inside], replace)

    def _commit(self, inside: str, plan: FolderPlan, replace: bool) -> None:
        """Commit one folder: other files, each model's shards and entry file, then removals."""
        from hptio.storage.remote.publishing import journaled_changes

        def path(name: str) -> str:
            return posixpath.join(inside, name)

        folder = self._folder.at(inside)
        markers = [marker for model in plan.models for marker in model.markers]
        stale = [name for name in plan.replaced + plan.removed + markers if name not in plan.new]
        # Configs change, and old entry files go, together with the first model that is replaced.
        main = next((model for model in plan.models if model.earlier), None)
        journaled: dict[str, bytes | None] = {}
        if main:
            journaled = {n: self._configs[path(n)] for n in plan.others if path(n) in self._configs}
            for file in main.earlier:
                if not file.is_numbered and file.name in stale:
                    journaled[file.name] = None
        for name in plan.others:
            if name not in journaled:
                self._publish(path(name), replace or name == PACK_MANIFEST)
        for model in plan.models:
            for name in model.shards:
                if name not in plan.replaced:
                    self._orphans.append(path(name))
                self._publish(path(name), replace)
            self._orphans = []  # A commit that fails may yet have happened.
            changes = journaled_changes(folder.backend, folder.path, model.entry_file, journaled)
            with changes if model is main and journaled else nullcontext():
                self._publish(path(model.entry_file), replace)
        for name in dict.fromkeys(stale):
            if name not in journaled:
                folder.remove(name)
