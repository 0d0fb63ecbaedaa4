"""What `pack` and `unpack` share: their options, their report, and the state of one call."""

import errno
import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, TypeAlias

from hptio.errors import FormatError, warn
from hptio.folders.options import CommonOptions
from hptio.folders.packed import Digest, folders_above
from hptio.folders.transaction import Transaction
from hptio.packing.inputs import FileBases, input_at, renamed_links
from hptio.packing.originals import NullFile, SkipFileError
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.access import Access, Stamp, access_if_any, is_open_for_writing
from hptio.storage.folder import LocalFolder, RemoteFolder, WritableFolder
from hptio.storage.listing import Link
from hptio.storage.locating import relative_path, writable_folder
from hptio.storage.publish.sinks import Sink
from hptio.storage.urls import as_path, is_url, redacted, writable_path

Action: TypeAlias = Literal["packed", "unpacked", "copied", "kept"]


@dataclass(frozen=True)
class FileReport:
    """What became of one file. In place, a file that needed no change is `kept`."""

    path: str
    new_path: str
    action: Action
    source_bytes: int
    stored_bytes: int
    #: Its base, if it is a delta.
    needs: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    """What `pack` or `unpack` did, or after a dry run would do."""

    files: list[FileReport]
    source_bytes: int
    stored_bytes: int
    seconds: float
    dry_run: bool


@dataclass(frozen=True, kw_only=True)
class TransferOptions(CommonOptions):
    """The keywords of `pack` and `unpack`."""

    force: bool = False
    dry_run: bool = False


class FixedTotalWorkers(Workers):
    """Workers with one progress bar for many files, whose total is known at the start."""

    def __init__(self, threads: int | None, progress: str | None, total_bytes: int) -> None:
        super().__init__(threads, progress)
        super().expect(total_bytes)

    def expect(self, nbytes: int) -> None:
        pass


def has_manifest(path: str) -> bool:
    """Whether a manifest lists this file. Hidden folders belong to other programs."""
    return "/." not in "/" + os.path.dirname(path)


def _refuse_url(src: str | os.PathLike[str]) -> None:
    if is_url(as_path(src)):
        url = redacted(os.fspath(src))
        raise FormatError(f"{url} cannot be changed in place; name a destination")


class Rewriter(ABC):
    """One call of `pack` or `unpack`, which `transfer` runs.

    A subclass chooses the files to rewrite, and writes their new form. Paths are relative to the
    input's folder, and new paths to `target`.
    """

    action: Action
    progress_label: str
    workers: Workers

    def __init__(
        self,
        src: str | os.PathLike[str],
        dest: str | os.PathLike[str] | None,
        options: TransferOptions,
    ) -> None:
        self.options = options
        dest = None if dest is None else writable_path(dest)
        if dest is None:
            _refuse_url(src)
        self.input = input_at(src, options.storage_options)
        self.is_folder = self.input.is_folder
        #: The folder that is written, and the name that the caller chose for a single file.
        self.target, self.dest_name = (
            (self.input.folder, None) if dest is None else self._split_destination(dest)
        )
        self.in_place = dest is None or (self.is_folder and self._is_input_folder(self.target))
        if self.in_place:
            _refuse_url(src)
            self.target = self.input.folder
        #: Whether modes, links and empty folders can pass from the input to the result.
        self.is_local = not any(
            isinstance(each, RemoteFolder) for each in (self.input.folder, self.target)
        )
        self.reports: list[FileReport] = []
        #: The digests that were taken of files that are not rewritten.
        self.other_digests: dict[str, Digest] = {}

    def _split_destination(self, dest: str) -> tuple[WritableFolder, str | None]:
        """The folder that `dest` names, or else the one above it and the file's name."""
        target = writable_folder(dest, self.options.storage_options)
        if isinstance(target, RemoteFolder):
            kind = target.backend.kind(target.path)
            above, name = posixpath.split(target.path)
            parent: WritableFolder = RemoteFolder(target.backend, above)
        else:
            kind = "directory" if os.path.isdir(dest) else "file" if os.path.lexists(dest) else None
            above, name = os.path.split(dest)
            parent = LocalFolder(above)
        if not (self.is_folder or dest.endswith(platform.SEPARATORS) or kind == "directory"):
            return parent, name
        if kind == "file":
            raise NotADirectoryError(errno.ENOTDIR, "expected a folder, found a file", target.name)
        return target, None

    def _is_input_folder(self, target: WritableFolder) -> bool:
        """Whether `target` is the input's own folder. Raises if it lies inside that."""
        path = relative_path(self.input.folder, target)
        if path is not None and path != "." and path.split("/")[0] != "..":
            why = f"{target.name} lies inside {self.input.folder.name}; write somewhere else"
            raise FormatError(why)
        return path == "."

    @staticmethod
    @abstractmethod
    def rename(name: str) -> str:
        """The name of a file's new form."""

    @abstractmethod
    def choose_files(self) -> dict[str, str]:
        """The files to rewrite, each with its new path."""

    @abstractmethod
    def rewrite(
        self, path: str, change: Transaction, name: str
    ) -> tuple[FileReport, Digest | None]:
        """Write a file's new form as `name` in `change`. The digest is for the manifest."""

    @abstractmethod
    def needs_digest(self, path: str) -> bool:
        """Whether to hash a file that is not rewritten."""

    @abstractmethod
    def manifest_changes(self, others: list[str]) -> dict[str, Digest | None]:
        """New manifest entries, or None to remove one. `others` are the files not rewritten."""

    def original_bytes(self, path: str) -> int:
        """The size that a file counts for in the progress bar."""
        if path in self.new_paths and path in self.packed.readable:
            return self.packed.readable[path].original_bytes
        return self.input.size(path)

    def list_files(self) -> None:
        """List the input, and choose the files to rewrite. In place, this needs the lock."""
        self.tree, self.packed = self.input.list(not self.in_place, keeps_links=self.is_local)
        self.bases = FileBases(self.input.src, self.tree, self.options)
        #: The files to rewrite, each with its new path.
        self.new_paths = {path: self.dest_name or new for path, new in self.choose_files().items()}

    def new_links(self) -> dict[str, tuple[str, Link]]:
        """The links that change their names together with their files."""
        return renamed_links(self.tree, self.new_paths, self.rename, resuming=self.in_place)

    def new_file(
        self, change: Transaction, name: str, stamp: Stamp | None
    ) -> AbstractContextManager[Sink]:
        """Create a file that is no more public than the one whose `stamp` is given."""
        if self.options.dry_run:
            return nullcontext(Sink(NullFile()))
        if self.in_place or stamp is None:
            return change.new_file(name, stamp)
        # A new folder is as private as the input's. In a more public one, the files have to be.
        limits = []
        if self.is_folder and self.is_local:
            for folder in folders_above(name):
                old = Access.of(self.tree.path(folder))
                new = access_if_any(platform.join(self.target.name, folder))
                if new and new.mode & ~old.mode & 0o055:
                    limits.append(old)
        return change.new_file(name, stamp.for_copy(), limits)

    def reason_to_skip(self, hard_links: list[str]) -> str | None:
        """Why the file with these names cannot be replaced in place, if it cannot."""
        if is_open_for_writing(self.tree.path(hard_links[0])):
            return "a program has it open for writing"
        return None

    def skip(self, hard_links: list[str], why: str) -> None:
        if why:
            warn(f"{hard_links[0]} is not {self.action}: {why}")
        for path in hard_links:
            del self.new_paths[path]

    def stage(self, hard_links: list[str], change: Transaction, subfolder: str = "") -> bool:
        """Rewrite one file under all its names. False after a dry run, or if it is skipped.

        `change` is a transaction on `subfolder`.
        """
        names = [posixpath.relpath(self.new_paths[path], subfolder or ".") for path in hard_links]
        try:
            report, digest = self.rewrite(hard_links[0], change, names[0])
        except SkipFileError as error:
            self.skip(hard_links, str(error))
            return False
        self.reports += [replace(report, path=p, new_path=self.new_paths[p]) for p in hard_links]
        if self.options.dry_run:
            return False
        for name in names[1:]:
            change.add_entry(name, partial(os.link, change.staged(names[0])))
        for path, name in zip(hard_links, names, strict=True):
            change.digests[name] = digest if has_manifest(path) else None
        change.depends_on(self.versions(hard_links))
        return True

    def versions(self, paths: Iterable[str]) -> dict[str, Hashable]:
        """The versions of local files when they were listed, by their full paths."""
        known = self.tree.versions
        return {self.tree.path(path): known[path] for path in paths if path in known}

    def report_unchanged(self, path: str) -> None:
        action: Action = "kept" if self.in_place else "copied"
        size = self.input.size(path)
        self.reports.append(FileReport(path, self.dest_name or path, action, size, size))
