"""What `pack` and `unpack` share: a source, a destination, and files that get another form."""

import errno
import os
import posixpath
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from hptio.errors import FormatError, warn
from hptio.folders.inventory import may_follow
from hptio.folders.manifest import PACK_MANIFEST, Digest, folders_above
from hptio.folders.options import CommonOptions
from hptio.folders.staging import Stamp
from hptio.folders.transaction import Transaction
from hptio.packing.bases import Bases
from hptio.packing.report import Action, FileReport
from hptio.packing.survey import Survey
from hptio.runtime.workers import Workers
from hptio.storage import hub, platform
from hptio.storage.access import Access, access_if_any, is_open_for_writing, version_of
from hptio.storage.folder import LocalFolder, StorageOptions
from hptio.storage.listing import Listing, lies_in, scan
from hptio.storage.publish.file import Sink
from hptio.storage.publish.journal import settle
from hptio.storage.stored import is_file, size_of, status_of
from hptio.storage.urls import as_path, is_url, redacted


@dataclass(frozen=True, kw_only=True)
class TransferOptions(CommonOptions):
    force: bool = False
    dry_run: bool = False


class Nowhere:
    """A file that keeps nothing, for measuring and checking."""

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
        if status_of(path) and not is_file(path):
            raise FormatError(f"{path} is neither a file nor a folder")
        home, name = os.path.split(path)
        tree = Listing(home, [name], versions={name: version_of(path)})
    homes = [home for home, name in map(os.path.split, tree.files) if name == PACK_MANIFEST]
    tree.files = [path for path in tree.files if os.path.basename(path) != PACK_MANIFEST]
    # A link is no loss, whatever it leads to.
    survey = Survey(LocalFolder(tree.root), tree.files, homes, tree.folders)
    survey.listed = {path: each for path, each in survey.listed.items() if path not in tree.links}
    return tree, survey


class Rewriter(ABC):
    """A subclass says which files get another form, and writes that."""

    action: Action
    activity: str
    workers: Workers

    def __init__(
        self,
        src: str | os.PathLike[str],
        dest: str | os.PathLike[str] | None,
        options: TransferOptions,
    ) -> None:
        self.options = options
        into = None if dest is None else _local(dest)
        if into is None and hub.is_repo_url(as_path(src)):
            raise FormatError(f"{src} cannot be changed in place; name a destination")
        self.src = path = local_source(src, options.storage_options)
        self.is_folder = os.path.isdir(path)
        if into is not None and self.is_folder:
            here, there = platform.resolve(path), platform.resolve(into)
            if here == there:
                into = None
            elif lies_in(there, here):
                raise FormatError(f"{into} lies inside {path}; write somewhere else")
        self.in_place = into is None
        #: The folder that is written, and the name that the caller chose for a single file.
        self.root, self.chosen = path if self.is_folder else os.path.dirname(path), None
        if into is not None and (
            self.is_folder or into.endswith(platform.SEPARATORS) or os.path.isdir(into)
        ):
            self.root = into
            if os.path.lexists(into) and not os.path.isdir(into):
                raise NotADirectoryError(errno.ENOTDIR, "expected a folder, found a file", into)
        elif into is not None:
            self.root, self.chosen = os.path.split(into)
        self.reports: list[FileReport] = []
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
        return size_of(self.tree.path(path))

    def new_file(
        self, change: Transaction, name: str, stamp: Stamp
    ) -> AbstractContextManager[Sink]:
        if self.options.dry_run:
            return nullcontext(Sink(Nowhere()))
        if self.in_place:
            return change.new_file(name, stamp)
        # A new folder is as private as the source's. In an open one, the files have to be.
        homes = folders_above(name) if self.is_folder else ()
        pairs = (
            (Access.of(self.tree.path(h)), access_if_any(platform.join(self.root, h)))
            for h in homes
        )
        limits = [ours for ours, theirs in pairs if theirs and theirs.mode & ~ours.mode & 0o055]
        return change.new_file(name, stamp.for_copy(), limits)

    def list_files(self) -> None:
        self.tree, self.survey = list_source(self.src, follows_links=not self.in_place)
        self.bases = Bases(self.tree, self.options)
        self.renamed = {path: self.chosen or new for path, new in self.choose().items()}

    def has_manifest(self, path: str) -> bool:
        """Whether a file is listed in one. Hidden folders belong to other programs."""
        return "/." not in "/" + os.path.dirname(path)

    def why_left(self, paths: list[str]) -> str | None:
        """Why the file with these names cannot be replaced where it lies."""
        if is_open_for_writing(self.tree.path(paths[0])):
            return "a program has it open for writing"
        return None

    def leave(self, paths: list[str], why: str) -> None:
        if why:
            warn(f"{paths[0]} is not {self.action}: {why}")
        for path in paths:
            del self.renamed[path]

    def rewrite_all_names(self, paths: list[str], change: Transaction, inside: str = "") -> bool:
        """Write one file anew, with its hard links. Returns whether `change` has got it."""
        names = [posixpath.relpath(self.renamed[path], inside or ".") for path in paths]
        try:
            report, digest = self.rewrite(paths[0], self.renamed[paths[0]], change, names[0])
        except LeftAsItIsError as error:
            self.leave(paths, str(error))
            return False
        self.reports += [replace(report, path=path, new_path=self.renamed[path]) for path in paths]
        if self.options.dry_run:
            return False
        for name in names[1:]:
            change.add_entry(name, partial(os.link, change.staged(names[0])))
        for path, name in zip(paths, names, strict=True):
            change.digests[name] = digest if self.has_manifest(path) else None
            change.depends_on({self.tree.path(path): self.tree.versions[path]})
        return True

    def report_kept(self, path: str) -> None:
        size, new = size_of(self.tree.path(path)), self.chosen or path
        self.reports.append(
            FileReport(path, new, "kept" if self.in_place else "copied", size, size)
        )
