"""What `pack` and `unpack` share: a tree is copied, or changed in place, and some names change."""

import errno
import hashlib
import os
import re
import time
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from hptio.checkpoint.ranges import MIB
from hptio.errors import FormatError, HptioError
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import CommonOptions, LoadOptions
from hptio.formats.registry import HPT
from hptio.packing.links import relinked
from hptio.packing.report import FileReport, Report
from hptio.packing.tree import FileTree, Link
from hptio.runtime.workers import Workers
from hptio.storage import hub
from hptio.storage.folder import StorageOptions
from hptio.storage.publish import temporaries
from hptio.storage.publish.file import Sink, publish, sync_folder
from hptio.storage.publish.folder import make_folders, new_folder
from hptio.storage.source import address_of, open_path
from hptio.storage.urls import as_path, is_url, redacted

_HUB_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(snapshots|blobs)/")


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


def exists(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "it exists, and only --force replaces it", path)


def stamp(path: str, mode: int, mtime: int) -> None:
    """Some file systems keep neither, which is no reason to lose the file."""
    with suppress(PermissionError):
        os.utime(path, ns=(time.time_ns(), mtime))
        os.chmod(path, mode & 0o777)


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


class Transfer:
    def __init__(
        self,
        src: str | os.PathLike[str],
        dest: str | os.PathLike[str] | None,
        options: TransferOptions,
        change: Callable[[str], str],
        activity: str,
    ) -> None:
        """`change` gives the new name of a file that gets one."""
        self._change, self._activity = change, activity
        self._started, self.options = time.perf_counter(), options
        into = None if dest is None else _local(dest)
        if into is None and hub.is_repo_url(as_path(src)):
            raise FormatError(f"{src} cannot be changed in place; name a destination")
        path = local_source(src, options.storage_options)
        is_folder = os.path.isdir(path)
        if into is not None and is_folder:
            here, there = os.path.realpath(path), os.path.realpath(into)
            if here == there:
                into = None
            elif os.path.commonpath([here, there]) == here:
                raise FormatError(f"{into} lies inside {path}; write somewhere else")
        self.in_place = into is None
        self.tree = FileTree.at(path, to_copy=not self.in_place)
        #: The name that the caller chose for a single file.
        self.chosen: str | None = None
        self.root = self.tree.root if into is None else into
        if into is not None and not (is_folder or into.endswith("/") or os.path.isdir(into)):
            self.root, self.chosen = os.path.split(into)
        elif is_folder and os.path.lexists(self.root) and not os.path.isdir(self.root):
            raise NotADirectoryError(errno.ENOTDIR, "expected a folder, found a file", self.root)
        if self.in_place:
            self._refuse_hub_cache()
        self._staging = self.root
        self._reports: list[FileReport] = []

    def _refuse_hub_cache(self) -> None:
        root = os.path.realpath(self.root)
        if any(_HUB_CACHE.search(os.path.join(root, each)) for each in self.tree.files):
            raise FormatError(
                f"{self.root} is or holds a Hub cache, whose files other programs rely on; name a "
                "destination outside it"
            )

    def final(self, relative: str) -> str:
        return os.path.join(self.root, relative)

    @contextmanager
    def running(
        self, renamed: Collection[str], done: Container[str], nbytes: int
    ) -> Iterator[Workers]:
        """Inside, the caller makes or copies each file. Folders and links are made here.

        Each of `renamed` gets a new name. In place, those in `done` have theirs already.
        """
        tree, options = self.tree, self.options
        links = relinked(tree, renamed, self._change, resuming=self.in_place)
        made = {path: self._change(path) for path in renamed if path not in done}
        if not self.in_place:
            made = {path: self.chosen or made.get(path, path) for path in tree.files}
            links = {path: links.get(path, (path, link)) for path, link in tree.links.items()}
        self._check(made, links)
        with ExitStack() as stack:
            workers = stack.enter_context(
                _Planned(options.threads, self._activity if options.progress else None)
            )
            workers.plan(nbytes)
            if options.dry_run:
                yield workers
                return
            if tree.folders and not os.path.isdir(self.root):
                self._staging = stack.enter_context(new_folder(self.root, durable=True))
            fresh = [each for each in tree.folders if not os.path.isdir(self.final(each))]
            for folder in tree.folders or [""]:
                make_folders(os.path.abspath(os.path.join(self._staging, folder)), durable=True)
                temporaries.sweep(os.path.join(self._staging, folder))
            yield workers
            for path, (new, link) in links.items():
                self._link(path, new, link)
        for folder in reversed(fresh):
            status = os.stat(tree.path(folder))
            stamp(self.final(folder), status.st_mode, status.st_mtime_ns)

    def _check(self, made: Mapping[str, str], links: Mapping[str, tuple[str, Link]]) -> None:
        origins = {folder: folder for folder in self.tree.folders}
        for path, new in [*made.items(), *((path, new) for path, (new, _) in links.items())]:
            if (other := origins.setdefault(new, path)) != path:
                raise FormatError(
                    f"{self.tree.path(path)} and {self.tree.path(other)} would both become "
                    f"{new!r}; move one away"
                )
        replaced = [self.final(new) for new in made.values() if os.path.lexists(self.final(new))]
        for path, (new, link) in links.items():
            there = self.final(new)
            is_ours = self.in_place and (new == path or _says(there, link.text))
            if os.path.lexists(there) and not is_ours:
                replaced.append(there)
        if replaced and not self.options.force:
            raise exists(replaced[0])
        for there in replaced:
            if os.path.isdir(there) and not os.path.islink(there):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), there)
        if replaced:
            self._spare_needed(replaced, sources=[] if self.in_place else self.tree.files)

    def _spare_needed(self, replaced: list[str], sources: list[str]) -> None:
        """Not even `force` replaces a source, or what a file that stays leans on."""
        doomed = {address_of(os.lstat(path)): path for path in replaced}
        stays = FileTree.at(self.root or ".", to_copy=False) if self.tree.folders else None
        home = self.root or "."
        paths = map(stays.path, stays.files) if stays else [e.path for e in os.scandir(home)]
        for path in map(self.tree.path, sources):
            if there := doomed.get(address_of(os.stat(path))):
                raise FormatError(f"this would replace {there}, which is its own source")
        for path in [*paths, *map(self.tree.path, sources)]:
            if path.endswith(HPT.suffix) and address_of(os.lstat(path)) not in doomed:
                for address in _needed_by(path):
                    if there := doomed.get(address):
                        raise FormatError(f"this would replace {there}, which {path} needs")

    def _link(self, path: str, new: str, link: Link) -> None:
        folder = os.path.dirname(there := os.path.join(self._staging, new))
        if not os.path.lexists(there):
            os.symlink(link.text, there)
        elif not _says(there, link.text):
            os.symlink(link.text, temporary := temporaries.new_name(folder))
            os.replace(temporary, there)
        sync_folder(folder or ".")
        if self.in_place and new != path:
            self.remove(path)

    @contextmanager
    def new_file(self, relative: str, mode: int, mtime: int) -> Iterator[Sink]:
        if self.options.dry_run:
            yield Sink(_Nowhere())
            return
        path, force = os.path.join(self._staging, relative), self.options.force
        with publish(path, durable=True, replace=force) as sink:
            yield sink
            if sink.preview:
                stamp(sink.preview, mode, mtime)
        if force and sink.preview:  # It has taken the mode of the file that it replaced.
            stamp(path, mode, mtime)

    def settle(self, relative: str) -> None:
        """Sync a file that was found in place, before its other form goes."""
        if not self.options.dry_run:
            sync_folder(path := self.final(relative))
            sync_folder(os.path.dirname(path) or ".")

    def remove(self, relative: str) -> None:
        if not self.options.dry_run:
            os.unlink(path := self.tree.path(relative))
            sync_folder(os.path.dirname(path) or ".")

    def carry(self, relative: str, workers: Workers, *, hashed: bool) -> bytes:
        """Copy a file, or in place leave it. Returns its SHA-256, if that is wanted."""
        digest, new = hashlib.sha256(), self.chosen or relative
        status = os.stat(path := self.tree.path(relative))
        copies, hashed = not self.in_place, hashed and not self.options.dry_run
        with ExitStack() as stack:
            if copies:
                sink = stack.enter_context(self.new_file(new, status.st_mode, status.st_mtime_ns))
            if hashed or (copies and not self.options.dry_run):
                source = stack.enter_context(closing(open_path(path)))
                for start in range(0, source.size, MIB):
                    block = source.read(start, MIB)
                    if hashed:
                        digest.update(block)
                    if copies:
                        sink.write(block)
                    workers.advance(len(block))
            else:
                workers.advance(status.st_size)
        size = status.st_size
        self.note(FileReport(relative, new, "copied" if copies else "kept", size, size))
        return digest.digest()

    def note(self, report: FileReport) -> None:
        self._reports.append(report)

    def report(self) -> Report:
        files = sorted(self._reports, key=lambda each: each.path)
        return Report(
            files,
            sum(each.source_bytes for each in files),
            sum(each.stored_bytes for each in files),
            time.perf_counter() - self._started,
            self.options.dry_run,
        )


def _says(path: str, text: str) -> bool:
    return os.path.islink(path) and os.readlink(path) == text


def _needed_by(path: str) -> list[object]:
    if os.path.isfile(path):
        with suppress(OSError, HptioError), open_checkpoint(path, LoadOptions()) as checkpoint:
            return [file.address for file in checkpoint.lineage.base_files]
    return []
