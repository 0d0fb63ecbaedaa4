"""What `pack` and `unpack` share: a tree is copied, or changed in place, and some names change."""

import errno
import os
import re
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from hptio.errors import FormatError, listing, warn
from hptio.folders.components import may_follow
from hptio.folders.guard import check_replaceable
from hptio.folders.manifest import PACK_MANIFEST, Digest
from hptio.folders.options import CommonOptions
from hptio.folders.staging import Stamp
from hptio.folders.transaction import Transaction, exists
from hptio.formats.registry import HPT
from hptio.packing.bases import Bases
from hptio.packing.copying import Copier, indexes_last
from hptio.packing.links import relinked
from hptio.packing.report import Action, FileReport, Report
from hptio.packing.survey import Survey
from hptio.runtime.workers import Workers
from hptio.storage import hub
from hptio.storage.access import is_open_for_writing, version_of
from hptio.storage.digests import sha256_of
from hptio.storage.folder import LocalFolder, StorageOptions
from hptio.storage.listing import Listing, names_used, real_name, scan
from hptio.storage.publish import temporaries
from hptio.storage.publish.file import Sink
from hptio.storage.publish.journal import settle, settle_from_above
from hptio.storage.publish.locks import folder_lock
from hptio.storage.source import address_of, open_path
from hptio.storage.urls import as_path, is_url, redacted

_HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(snapshots|blobs)/")
# In place, small files are committed together, so that a manifest is not written again for each.
_BATCH_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class TransferOptions(CommonOptions):
    force: bool = False
    dry_run: bool = False


class _Planned(Workers):
    """One bar for all files, whose total is known before the first."""

    def plan(self, nbytes: int) -> None:
        super().expect(nbytes)

    def expect(self, nbytes: int) -> None:
        pass


class _Nowhere:
    def write(self, data: memoryview) -> int:
        return len(data)


class LeftAsItIsError(Exception):
    """A file turns out not to be worth rewriting. The message, if any, is for a warning."""


class Rewritten(NamedTuple):
    report: FileReport
    #: For the manifest.
    digest: Digest | None


def _local(name: str | os.PathLike[str]) -> str:
    if is_url(path := as_path(name)):
        raise FormatError(
            f"{redacted(path)} is not local: this command reads a path or hf://org/name, and "
            "writes to a path. `hptio convert` takes any URL"
        )
    return path


def local_source(src: str | os.PathLike[str], storage_options: StorageOptions) -> str:
    path = as_path(src)
    return hub.snapshot(path, storage_options) if hub.is_repo_url(path) else _local(path)


def list_source(path: str, follows_links: bool) -> tuple[Listing, Survey]:
    """A file or a tree, without its manifests, and what those say."""
    if os.path.isdir(path):
        tree = scan(
            path,
            lambda link, is_inside: follows_links and not is_inside and may_follow(link),
            with_version_control=True,
        )
    else:
        settle(os.path.dirname(path))
        if os.stat(path) and not os.path.isfile(path):
            raise FormatError(f"{path} is neither a file nor a folder")
        tree = Listing(os.path.dirname(path), [os.path.basename(path)])
    homes = [home for home, name in map(os.path.split, tree.files) if name == PACK_MANIFEST]
    tree.files = [path for path in tree.files if os.path.basename(path) != PACK_MANIFEST]
    # A link is no loss, whatever it leads to.
    survey = Survey(LocalFolder(tree.root), tree.files, homes)
    survey.listed = {path: each for path, each in survey.listed.items() if path not in tree.links}
    return tree, survey


class Transfer(ABC):
    """A subclass says which files get another form, and writes that."""

    action: Action
    activity: str

    def __init__(
        self,
        src: str | os.PathLike[str],
        dest: str | os.PathLike[str] | None,
        options: TransferOptions,
    ) -> None:
        self._started, self.options = time.perf_counter(), options
        into = None if dest is None else _local(dest)
        if into is None and hub.is_repo_url(as_path(src)):
            raise FormatError(f"{src} cannot be changed in place; name a destination")
        self._src = path = local_source(src, options.storage_options)
        self.is_folder = os.path.isdir(path)
        if into is not None and self.is_folder:
            here, there = os.path.realpath(path), os.path.realpath(into)
            if here == there:
                into = None
            elif os.path.commonpath([here, there]) == here:
                raise FormatError(f"{into} lies inside {path}; write somewhere else")
        self.in_place = into is None
        #: The folder that is written, and the name that the caller chose for a single file.
        self.root, self._chosen = path if self.is_folder else os.path.dirname(path), None
        if into is not None and (self.is_folder or into.endswith("/") or os.path.isdir(into)):
            self.root = into
            if os.path.lexists(into) and not os.path.isdir(into):
                raise NotADirectoryError(errno.ENOTDIR, "expected a folder, found a file", into)
        elif into is not None:
            self.root, self._chosen = os.path.split(into)
        self._reports: list[FileReport] = []
        #: The digests of the files that keep their form.
        self.found: dict[str, Digest] = {}

    @staticmethod
    @abstractmethod
    def rename(name: str) -> str:
        """The name of a file's other form."""

    @abstractmethod
    def choose(self) -> dict[str, str]:
        """The files that are written anew, each with its new path."""

    @abstractmethod
    def rewrite(self, path: str, new: str, change: Transaction, name: str) -> Rewritten:
        """Write a file's other form. Its path is `new` in `root`, and `name` in `change`."""

    @abstractmethod
    def is_hashed(self, path: str) -> bool:
        """Whether the SHA-256 of a file that keeps its form is needed."""

    @abstractmethod
    def manifest_entries(self, others: list[str]) -> dict[str, Digest | None]:
        """What changes in the manifests, beyond the entries of the files that were written anew."""

    def raw_bytes(self, path: str) -> int:
        return os.path.getsize(self.tree.path(path))

    def new_file(
        self, change: Transaction, name: str, stamp: Stamp
    ) -> AbstractContextManager[Sink]:
        if self.options.dry_run:
            return nullcontext(Sink(_Nowhere()))
        return change.new_file(name, stamp if self.in_place else stamp.for_copy())

    def run(self) -> Report:
        options = self.options
        with ExitStack() as stack:
            if self.in_place and not options.dry_run:
                self._refuse_hub_cache([os.path.basename(self._src) * (not self.is_folder)])
                stack.enter_context(folder_lock(self.root))
                settle_from_above(self.root)
            self.tree, self.survey = list_source(self._src, follows_links=not self.in_place)
            self._versions = {path: version_of(self.tree.path(path)) for path in self.tree.files}
            self.bases = Bases(self.tree, options)
            if self.in_place:
                self._refuse_hub_cache([*self.tree.files, *self.tree.links])
            self.renamed = {path: self._chosen or new for path, new in self.choose().items()}
            activity = self.activity if options.progress else None
            self.workers = stack.enter_context(_Planned(options.threads, activity))
            self.workers.plan(sum(map(self.raw_bytes, self.tree.files)))
            if self.in_place:
                self._change_in_place()
            else:
                self._copy()
        if changed := self.survey.changed(self.found, self.survey.expected):
            warn(listing("these files are not as they were when the folder was packed", changed))
        files = sorted(self._reports, key=lambda each: each.path)
        before, after = sum(f.source_bytes for f in files), sum(f.stored_bytes for f in files)
        return Report(files, before, after, time.perf_counter() - self._started, options.dry_run)

    def _refuse_hub_cache(self, paths: list[str]) -> None:
        root = os.path.realpath(self.root)
        if any(_HUB_CACHE.search(os.path.join(root, each)) for each in paths):
            raise FormatError(
                f"{self.root} is or holds a Hub cache, whose files other programs rely on; name a "
                "destination outside it"
            )

    def _refuse_clashes(self, names: dict[str, str]) -> None:
        origins = {folder: folder for folder in self.tree.folders}
        for path, new in names.items():
            if (other := origins.setdefault(new, path)) != path:
                raise FormatError(
                    f"{self.tree.path(path)} and {self.tree.path(other)} would both become "
                    f"{new!r}; move one away"
                )

    def _transaction(self, inside: str = "") -> Transaction:
        return Transaction(
            LocalFolder(os.path.join(self.root, inside) if inside else self.root),
            replace=self.options.force,
            replaces_models=self.is_folder and not self.in_place,
            any_format=True,
            writes_manifests=self.is_folder,
        )

    def _hard_links(self, paths: list[str]) -> list[list[str]]:
        """The paths, with the names of one file together."""
        groups: dict[Hashable, list[str]] = defaultdict(list)
        for path in paths:
            status = os.lstat(self.tree.path(path))
            groups[address_of(status) if status.st_nlink > 1 else path].append(path)
        return list(groups.values())

    def _rewrite_group(self, paths: list[str], change: Transaction, inside: str) -> int | None:
        """Write one file anew under all of its names. Returns its size, or None if it is left."""
        names = [os.path.relpath(self.renamed[path], inside or ".") for path in paths]
        versions = {os.path.abspath(self.tree.path(path)): self._versions[path] for path in paths}
        try:
            report, digest = self.rewrite(paths[0], self.renamed[paths[0]], change, names[0])
        except LeftAsItIsError as error:
            if error.args:
                warn(f"{paths[0]} is not {self.action}: {error}")
            for path in paths:
                del self.renamed[path]
            return None
        for path, name in zip(paths, names, strict=True):
            self._reports.append(replace(report, path=path, new_path=self.renamed[path]))
            if not self.options.dry_run:
                if name != names[0]:
                    change.add_entry(name, partial(os.link, change.staged(names[0])))
                change.digests[name] = digest if self.has_manifest(path) else None
                change.depends_on(versions)
        return report.stored_bytes

    def has_manifest(self, path: str) -> bool:
        """Hidden folders belong to other programs."""
        return "/." not in "/" + os.path.dirname(path)

    def _note_kept(self, path: str, new: str) -> None:
        size = os.path.getsize(self.tree.path(path))
        self._reports.append(
            FileReport(path, new, "kept" if self.in_place else "copied", size, size)
        )

    def _is_same_original(self, path: str, new: str) -> bool:
        """Whether both forms of a file lie side by side, as after a copy or a kill."""
        packed, plain = (path, new) if path in self.survey.packed else (new, path)
        found = Survey(LocalFolder(self.root), [packed], ()).packed.get(packed)
        where = self.tree.path(plain)
        if not found or os.path.islink(where) or found.size != os.path.getsize(where):
            return False
        with closing(open_path(where)) as source:
            return sha256_of(source) == found.digest.sha256

    def why_left(self, paths: list[str]) -> str | None:
        """Why a file with these names cannot be replaced where it lies."""
        if is_open_for_writing(self.tree.path(paths[0])):
            return "a program has it open for writing"
        return None

    def _batches(self, groups: list[list[str]]) -> Iterator[tuple[str, list[list[str]]]]:
        """Each with the deepest folder that holds all of its files."""

        def home(paths: list[str]) -> str:
            return os.path.commonpath([os.path.dirname(path) for path in paths])

        for inside, together in groupby(sorted(groups, key=home), home):
            batch, nbytes = [], 0
            for paths in together:
                batch.append(paths)
                if (nbytes := nbytes + self._sizes[paths[0]]) >= _BATCH_BYTES:
                    yield inside, batch
                    batch, nbytes = [], 0
            if batch:
                yield inside, batch

    def _change_in_place(self) -> None:
        tree, groups = self.tree, []
        for paths in self._hard_links(list(self.renamed)):
            if why := self.why_left(paths):
                warn(f"{paths[0]} is not {self.action}: {why}")
                for path in paths:
                    del self.renamed[path]
            else:
                groups.append(paths)
        for folder in () if self.options.dry_run else tree.folders:
            temporaries.sweep(tree.path(folder))
        self._sizes = {path: self.raw_bytes(path) for path in self.renamed}
        links = relinked(tree, self.renamed, self.rename, resuming=True)
        self._refuse_clashes(self.renamed | {path: new for path, (new, _) in links.items()})
        taken = {
            p: new
            for p, new in self.renamed.items()
            if new != p and os.path.lexists(tree.path(new))
        }
        twins = {
            new
            for path, new in taken.items()
            if os.path.isfile(tree.path(new)) and self._is_same_original(path, new)
        }
        twins |= {
            new
            for new, link in links.values()
            if new in tree.links and tree.links[new].text == link.text
        }
        in_the_way = [
            new
            for path, (new, _) in links.items()
            if new != path and os.path.lexists(tree.path(new))
        ]
        if in_the_way := [new for new in [*taken.values(), *in_the_way] if new not in twins]:
            if not self.options.force:
                raise exists(tree.path(in_the_way[0]))
            check_replaceable(LocalFolder(self.root), in_the_way)
        for inside, batch in self._batches(groups):
            with self._transaction(inside) as change:
                if not self.options.dry_run:
                    change.lock()
                for paths in batch:
                    # Another command may have had its turn in this subfolder meanwhile.
                    if not os.path.lexists(tree.path(paths[0])):
                        continue
                    if self._rewrite_group(paths, change, inside) is None or self.options.dry_run:
                        continue
                    for path in paths:
                        new = self.renamed[path]
                        for old in {path, new} if new in twins else {path}:
                            change.repack(*(os.path.relpath(p, inside or ".") for p in (old, new)))
        written = {*self.renamed, *self.renamed.values()}
        others = [p for p in tree.files if p not in written and os.path.lexists(tree.path(p))]
        for path in others:
            self._note_kept(path, path)
            if self.is_hashed(path) and not self.options.dry_run:
                with closing(open_path(tree.path(path))) as source:
                    self.found[path] = Digest(sha256_of(source))
            self.workers.advance(self.raw_bytes(path))
        if not self.options.dry_run:
            self._finish_in_place(others, twins)

    def _finish_in_place(self, others: list[str], twins: set[str]) -> None:
        """Rename the links to files that have changed their names, and complete the manifests."""
        changes: dict[str, Transaction] = {}

        def change_for(path: str) -> tuple[Transaction, str]:
            inside, name = os.path.split(path)
            return changes.get(inside) or changes.setdefault(
                inside, self._transaction(inside)
            ), name

        for path, digest in self.manifest_entries(others).items():
            change, name = change_for(path)
            change.digests[name] = digest
        links = defaultdict(list)
        for path, (new, link) in relinked(
            self.tree, self.renamed, self.rename, resuming=True
        ).items():
            change, name = change_for(path)
            links[change].append((name, os.path.basename(new), link.text, new in twins))
        for change in changes.values():
            with change:
                for name, new, text, is_there in links[change]:
                    change.add_entry(new, partial(os.symlink, text))
                    for old in {name, new} if is_there else {name}:
                        change.repack(old, new)

    def _refuse_other_source(self) -> None:
        """A glob that matches two files makes the second the destination."""
        there = os.path.join(self.root, self._chosen or "")
        if not (self._chosen and os.path.isfile(there)) or os.path.samefile(there, self._src):
            return
        # What `pack` may replace is packed, and what `unpack` may replace is not.
        if there.endswith(HPT.suffix) != (self.action == "packed"):
            raise FormatError(
                f"{there} exists, and would be the destination. This command takes one source: "
                "run it for each file, or name their folder"
            )

    def _check_copy(self, names: dict[str, str], change: Transaction) -> None:
        tree = self.tree
        for path in tree.special:
            raise FormatError(f"{tree.path(path)} is a pipe, a socket or a device; move it away")
        if not self.options.force:
            self.survey.require_whole()
        self._refuse_other_source()
        self._refuse_clashes(names)
        sources = {name for path in tree.files for name in names_used(tree.path(path))}
        new_names = set(names.values())
        for new in new_names:
            if real_name(there := os.path.join(self.root, new)) in sources:
                raise FormatError(f"this would replace {there}, which is its own source")
        # An earlier `X` would be read in the place of a new `X.hpt`.
        plain = {new.removesuffix(HPT.suffix) for new in self.renamed.values()} - new_names
        self._stale = [p for p in plain if real_name(os.path.join(self.root, p)) not in sources]
        change.check(new_names, self._stale)

    def _copy(self) -> None:
        tree, is_real = self.tree, not self.options.dry_run
        links = relinked(tree, self.renamed, self.rename, resuming=False)
        names = {path: self._chosen or self.renamed.get(path, path) for path in tree.files}
        names |= {path: links[path][0] if path in links else path for path in tree.links}
        with self._transaction() as change:
            self._check_copy(names, change)
            for paths in self._hard_links(list(self.renamed)):
                self._rewrite_group(paths, change, "")
            others = [path for path in tree.files if path not in self.renamed]
            copier = Copier(LocalFolder(tree.root), self.workers, keeps_tree=self.is_folder)
            for first, *more in self._hard_links(indexes_last(others)):
                new, digest = self._chosen or first, None
                if is_real:
                    with self.new_file(change, new, Stamp.of(tree.path(first))) as sink:
                        digest = copier.copy(first, sink, self.is_hashed(first))
                for path in (first, *more):
                    self._note_kept(path, self._chosen or path)
                    self.found |= {path: digest} if digest else {}
                    if is_real and path != first:
                        change.add_entry(path, partial(os.link, change.staged(new)))
            if not is_real:
                return
            links = relinked(tree, self.renamed, self.rename, resuming=False)
            for path, link in tree.links.items():
                new, link = links.get(path, (path, link))
                change.add_entry(new, partial(os.symlink, link.portable_text))
            for path in tree.folders:
                change.add_folder(path, Stamp.of(tree.path(path)).for_copy())
            for path in self._stale:
                change.remove(path)
            change.digests |= self.manifest_entries(others) if self.is_folder else {}
