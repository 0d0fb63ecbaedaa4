"""What `pack` and `unpack` share: a source, a destination, and files that get another form."""

import errno
import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from hptio.errors import FormatError, warn
from hptio.folders.manifest import Digest, folders_above
from hptio.folders.options import CommonOptions
from hptio.folders.staging import Stamp
from hptio.folders.transaction import Transaction
from hptio.packing.bases import Bases
from hptio.packing.origin import origin_at
from hptio.packing.report import Action, FileReport
from hptio.runtime.workers import Workers
from hptio.storage import hub, platform
from hptio.storage.access import Access, access_if_any, is_open_for_writing
from hptio.storage.folder import (
    LocalFolder,
    RemoteFolder,
    StorageOptions,
    WritableFolder,
    writable_folder,
)
from hptio.storage.publish.file import Sink
from hptio.storage.relative import relative_path
from hptio.storage.urls import as_path, is_url, redacted, writable_path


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


def local_source(src: str | os.PathLike[str], storage_options: StorageOptions) -> str:
    if is_url(path := as_path(src)) and not hub.is_repo_url(path):
        raise FormatError(f"{redacted(path)} is not local; name a path or hf://org/name")
    return origin_at(path, storage_options).src


def _not_in_place(url: str | os.PathLike[str]) -> FormatError:
    return FormatError(f"{redacted(os.fspath(url))} cannot be changed in place; name a destination")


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
        into = None if dest is None else writable_path(dest)
        if into is None and is_url(as_path(src)):
            raise _not_in_place(src)
        self.origin = origin_at(src, options.storage_options)
        self.src, self.is_folder = self.origin.src, self.origin.is_folder
        #: The folder that is written, and the name that the caller chose for a single file.
        self.target, self.chosen = (self.origin.folder, None) if into is None else self._split(into)
        self.in_place = into is None or (self.is_folder and self._is_source(self.target))
        if self.in_place and is_url(as_path(src)):
            raise _not_in_place(src)
        if self.in_place:
            self.target = self.origin.folder
        self.root = self.target.name
        #: Whether modes, links and empty folders can pass from the source to the result.
        self.is_local = not any(
            isinstance(each, RemoteFolder) for each in (self.origin.folder, self.target)
        )
        self.reports: list[FileReport] = []
        #: The digests of the files that keep their form.
        self.found: dict[str, Digest] = {}

    def _split(self, into: str) -> tuple[WritableFolder, str | None]:
        """The folder that a destination names, or else the one above it and the file's name."""
        target = writable_folder(into, self.options.storage_options)
        if isinstance(target, RemoteFolder):
            kind, (home, name) = target.store.kind(target.path), posixpath.split(target.path)
            parent: WritableFolder = RemoteFolder(target.store, home)
        else:
            kind = "directory" if os.path.isdir(into) else "file" if os.path.lexists(into) else None
            home, name = os.path.split(into)
            parent = LocalFolder(home)
        if not (self.is_folder or into.endswith(platform.SEPARATORS) or kind == "directory"):
            return parent, name
        if kind == "file":
            raise NotADirectoryError(errno.ENOTDIR, "expected a folder, found a file", target.name)
        return target, None

    def _is_source(self, target: WritableFolder) -> bool:
        """Whether a folder is the source's. Raises if it lies inside."""
        way = relative_path(self.origin.folder, target)
        if way not in (None, ".") and str(way).split("/")[0] != "..":
            why = f"{target.name} lies inside {self.origin.folder.name}; write somewhere else"
            raise FormatError(why)
        return way == "."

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
        return self.origin.size(path)

    def new_file(
        self, change: Transaction, name: str, stamp: Stamp | None
    ) -> AbstractContextManager[Sink]:
        if self.options.dry_run:
            return nullcontext(Sink(Nowhere()))
        if self.in_place or stamp is None:
            return change.new_file(name, stamp)
        # A new folder is as private as the source's. In an open one, the files have to be.
        homes = folders_above(name) if self.is_folder and self.is_local else ()
        pairs = (
            (Access.of(self.tree.path(h)), access_if_any(platform.join(self.root, h)))
            for h in homes
        )
        limits = [ours for ours, theirs in pairs if theirs and theirs.mode & ~ours.mode & 0o055]
        return change.new_file(name, stamp.for_copy(), limits)

    def list_files(self) -> None:
        self.tree, self.survey = self.origin.list(not self.in_place, keeps_links=self.is_local)
        self.bases = Bases(self.src, self.tree, self.options)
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
        change.depends_on(self.versions(paths))
        return True

    def versions(self, paths: Iterable[str]) -> dict[str, Hashable]:
        """For `depends_on`. A store lists none: each of its files is read in one version."""
        known = self.tree.versions
        return {self.tree.path(path): known[path] for path in paths if path in known}

    def report_kept(self, path: str) -> None:
        size, new = self.origin.size(path), self.chosen or path
        self.reports.append(
            FileReport(path, new, "kept" if self.in_place else "copied", size, size)
        )
