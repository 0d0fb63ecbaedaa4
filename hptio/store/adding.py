"""`Store.add`: moving files into a store, and rebasing earlier objects onto the new ones."""

import errno
import os
import stat
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from hptio.errors import HptioError
from hptio.formats.common.sources import external_files
from hptio.formats.hpt.framing import MAGIC
from hptio.packing.originals import SkipFileError, external_layouts, open_packing
from hptio.packing.rewriting import FixedTotalWorkers
from hptio.runtime.workers import Workers
from hptio.storage.access import Stamp, is_open_for_writing, version_of
from hptio.storage.source import open_path, sha256_of
from hptio.store.catalogue import Catalogue
from hptio.store.links import CHANGED, LinkRecord, Links, owner_only_record, target_of
from hptio.store.objects import OBJECT_ERRORS, Objects, Original, StagedObject
from hptio.store.planning import Planner
from hptio.store.report import FileOutcome
from hptio.store.scanning import ScannedPaths, is_tracked_by_git, is_unfinished_download
from hptio.store.sketch import Sketch

# How much an object may grow for a shorter chain or a better source, as a share of its original.
_GROWTH_TOLERANCE = 0.002


@contextmanager
def _stage_or_stage_whole(
    objects: Objects, original: Original, bases: Sequence[str], workers: Workers
) -> Iterator[StagedObject]:
    """Stage an object over the bases, or without any if one of them turns out to be damaged."""
    with ExitStack() as stack:
        try:
            staged = stack.enter_context(objects.stage(original, bases, workers))
        except HptioError:
            if not bases:
                raise
            staged = stack.enter_context(objects.stage(original, (), workers))
        yield staged


def rebase(
    catalogue: Catalogue, id: str, bases: Sequence[str], workers: Workers, may_grow: bool
) -> None:
    """Rewrite an object over other bases. Its dependents are not affected: its values stay."""
    with (
        catalogue.objects.open_original(id) as original,
        _stage_or_stage_whole(catalogue.objects, original, bases, workers) as staged,
    ):
        size, stored_before = catalogue.sizes(id) or (original.packing.source.size, 0)
        if may_grow or staged.info.stored_bytes <= stored_before + _GROWTH_TOLERANCE * size:
            catalogue.commit(id, staged, size, catalogue.sketch(id))


def _skip_if_changed(path: str, status: os.stat_result) -> None:
    """Raise if a file's ctime has changed, which also shows a write that has kept the mtime."""
    if os.lstat(path).st_ctime_ns != status.st_ctime_ns:
        raise SkipFileError(CHANGED)


class _WeightsFile(NamedTuple):
    """A file to add."""

    #: Sources come before their copies, so that few objects have to be rebased.
    sort_key: tuple[int, ...]
    hard_links: list[str]
    size: int


class Adder:
    """One call of `Store.add`. It holds the store's lock for one file at a time."""

    def __init__(
        self,
        scanned: ScannedPaths,
        links: Links,
        locked: Callable[[], AbstractContextManager[Catalogue]],
        device: int | None,
        dry_run: bool,
    ) -> None:
        """`locked` gives the catalogue under the lock. `device` is the only disk to add from."""
        self._scanned, self._links, self._locked = scanned, links, locked
        self._device, self._dry_run = device, dry_run
        self._layouts = external_layouts(scanned.all_paths)
        self._reports = [FileOutcome(p, "left", why=why) for p, why in scanned.unlistable.items()]
        #: For each object that was written, the report that counts its bytes.
        self._written: dict[str, FileOutcome] = {}

    def run(self, threads: int | None, progress: bool) -> list[FileOutcome]:
        for path, alias in self._scanned.links.items():
            self._register_link(path, alias)
        files = self._weights_files()
        total_bytes = sum(file.size for file in files)
        with FixedTotalWorkers(threads, "Storing" if progress else None, total_bytes) as bar:
            self._add_files(files, bar)
        with Workers(threads, "Moving relatives" if progress else None) as workers:
            self._rebase_pending(workers)
        self._fill_in_reports()
        return self._reports

    @contextmanager
    def _skip_on_error(self, alias: str) -> Iterator[None]:
        """StoreReport an error that concerns only one file, and go on. Other errors pass."""
        try:
            yield
        except (
            SkipFileError,
            HptioError,
            ImportError,
            PermissionError,
            FileNotFoundError,
        ) as error:
            why = getattr(error, "strerror", None) or str(error)
            self._reports.append(FileOutcome(alias, "left", why=why))

    def _register_link(self, path: str, alias: str) -> None:
        """Record a link that was moved or copied. One to the store's old path is repaired."""
        with self._skip_on_error(alias), self._locked() as catalogue:
            target = target_of(path)
            if self._dry_run or not target:
                return
            (root, id), objects = target, catalogue.objects
            if root != objects.root and os.path.exists(Objects(root).path(id)):
                raise SkipFileError(f"it is in the store {root}")
            if not os.path.exists(objects.path(id)):
                raise SkipFileError(f"its object is missing from the store {root}")
            if not (known := self._links.find(id, path)):
                with objects.open_envelope(id) as envelope:
                    known = owner_only_record(path, envelope)
            if root != objects.root:
                record = known._replace(path=path, alias=alias)
                self._links.create(id, record, lambda each: target_of(each) == target)
            elif not self._links.register(id, path, alias, known):
                return
            self._reports.append(FileOutcome(alias, "learnt", id=id))

    def _weights_files(self) -> list[_WeightsFile]:
        """The files to add, in the order to add them in."""
        by_inode: dict[Hashable, list[str]] = {}
        for path, alias in self._scanned.files.items():
            with self._skip_on_error(alias):
                status = os.lstat(path)
                by_inode.setdefault((status.st_dev, status.st_ino), []).append(path)
        files = []
        for hard_links in by_inode.values():
            with self._skip_on_error(self._scanned.files[hard_links[0]]):
                if file := self._inspect(hard_links):
                    files.append(file)
        for path, alias in self._scanned.outside.items():
            with suppress(*OBJECT_ERRORS, ImportError), ExitStack() as stack:
                if os.path.isdir(path) or stack.enter_context(open_packing(path, {})):
                    why = f"it is a link to {path}, which was not named"
                    self._reports.append(FileOutcome(alias, "left", why=why))
        return sorted(files)

    def _inspect(self, hard_links: list[str]) -> _WeightsFile | None:
        """Parse a file. None if it holds no weights. Raises for weights that must stay."""
        path = hard_links[0]
        if any(map(is_unfinished_download, hard_links)):
            raise SkipFileError("it is an unfinished download")
        with open_packing(path, self._layouts) as packing:
            if packing and (path in self._layouts or external_files(packing.checkpoint)):
                raise SkipFileError(
                    "onnxruntime would refuse external data that lies behind a link"
                )
            if packing and packing.regions:
                self._check_replaceable(hard_links, os.lstat(path))
                if any(map(is_tracked_by_git, hard_links)):
                    raise SkipFileError("git tracks it, and would commit the link in its place")
                size = packing.source.size
                return _WeightsFile(Sketch.of(packing.checkpoint).sort_key(size), hard_links, size)
        with closing(open_path(path)) as source:
            if source.read(0, len(MAGIC)) == MAGIC:
                raise SkipFileError("it is an .hpt file, which is small already")
        return None

    def _check_replaceable(self, hard_links: list[str], status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode):
            raise SkipFileError(CHANGED)
        if status.st_nlink > len(hard_links):
            raise SkipFileError("it has a hard link elsewhere, so no room would be freed")
        if self._device not in (None, status.st_dev):
            raise SkipFileError("it is on another disk than the store")
        if os.geteuid() not in (0, status.st_uid):
            raise SkipFileError("it belongs to another user")
        if not all(os.access(os.path.dirname(path), os.W_OK) for path in hard_links):
            raise SkipFileError("its folder is write-protected")
        if is_open_for_writing(hard_links[0]):
            raise SkipFileError("a program has it open for writing")

    def _add_files(self, files: list[_WeightsFile], workers: Workers) -> None:
        """Add the files. One that finds the disk full is tried again once the others are done."""
        while files:
            postponed: list[_WeightsFile] = []
            for file in files:
                try:
                    with self._skip_on_error(self._scanned.files[file.hard_links[0]]):
                        self._add_file(file.hard_links, workers)
                except OSError as error:
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    postponed.append(file)
                    if len(postponed) == len(files):
                        remedy = "Free about as much room as this file takes, and add it again"
                        why = f"{error.strerror}. {remedy}"
                        raise OSError(error.errno, why, file.hard_links[0]) from error
            files = postponed

    def _add_file(self, hard_links: list[str], workers: Workers) -> None:
        """Store one file, and replace each of its names by a link."""
        with self._locked() as catalogue, ExitStack() as stack:
            hard_links = [path for path in hard_links if not target_of(path)]
            if not hard_links:  # Another process has added it.
                return
            first = hard_links[0]
            status, version, stamp = os.lstat(first), version_of(first), Stamp.of(first)

            def is_unchanged(path: str) -> bool:
                is_same = not os.path.islink(path) and version_of(path) == version
                return is_same and not is_open_for_writing(path)

            self._check_replaceable(hard_links, status)
            packing = stack.enter_context(open_packing(first, self._layouts))
            if not packing:
                raise SkipFileError(CHANGED)
            id = sha256_of(packing.source)
            original = Original(id, packing, stamp.access.mode, stamp.mtime)
            try:
                is_new = self._ensure_object(catalogue, original, workers)
            except HptioError:
                _skip_if_changed(first, status)
                raise
            _skip_if_changed(first, status)
            inode_group = f"{status.st_ino}-{status.st_ctime_ns}"
            for path in hard_links:
                alias = self._scanned.files[path]
                if not self._dry_run:
                    record = LinkRecord(path, alias, stamp, inode_group)
                    self._links.create(id, record, is_unchanged)
                report = FileOutcome(
                    alias, "duplicate", status.st_size if path == first else 0, id=id
                )
                if is_new and path == first:
                    report.action = "stored"
                    self._written[id] = report
                self._reports.append(report)

    def _ensure_object(self, catalogue: Catalogue, original: Original, workers: Workers) -> bool:
        """Write a file's object, unless the store has an intact one. Returns whether it wrote."""
        id, packing = original.id, original.packing
        is_known = bool(catalogue.sizes(id))
        if is_known:
            with suppress(*OBJECT_ERRORS):
                catalogue.objects.check(id, workers)
                return False
        sketch = Sketch.of(packing.checkpoint)
        planner = Planner(catalogue, {id: sketch})
        plan = {id: planner.best_bases(id)} if is_known else planner.plan_new_object(id)
        catalogue.set_pending([each for each in plan if each != id], True)
        with _stage_or_stage_whole(catalogue.objects, original, plan[id], workers) as staged:
            catalogue.commit(id, staged, packing.source.size, sketch)
        if self._links.of(id):  # It had been lost, and its dependents can now be read again.
            catalogue.refresh(always=True)
        return True

    def _rebase_pending(self, workers: Workers) -> None:
        """Rebase the objects for which a better base has arrived, the deepest first."""
        while True:
            with self._locked() as catalogue:
                if not (pending := catalogue.pending()):
                    return
                planner = Planner(catalogue)
                id = max(pending, key=planner.depth)
                bases, before = planner.better_bases(id), catalogue.sizes(id)
                if bases and before:
                    with suppress(HptioError, ImportError, FileNotFoundError):
                        rebase(catalogue, id, bases, workers, may_grow=False)
                    if id not in self._written and catalogue.sizes(id) != before:
                        report = FileOutcome(self._links.name(id), "rebased", before[1], id=id)
                        self._written[id] = report
                        self._reports.append(report)
                catalogue.set_pending([id], False)

    def _fill_in_reports(self) -> None:
        """Enter each written object's final size and bases."""
        with self._locked() as catalogue:
            for id, report in self._written.items():
                _, report.stored_bytes = catalogue.sizes(id) or (0, 0)
                report.bases = [
                    self._written[base].path if base in self._written else self._links.name(base)
                    for base in catalogue.bases(id)
                ]
