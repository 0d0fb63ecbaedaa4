"""Taking files into a store, and storing earlier ones anew over them."""

import errno
import os
import stat
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from hptio.errors import HptioError
from hptio.folders.staging import Stamp
from hptio.formats.common.external import external_files
from hptio.formats.hpt.container import MAGIC
from hptio.packing.finding import external_layouts, open_packing
from hptio.packing.transfer import Planned
from hptio.runtime.workers import Workers
from hptio.storage.access import is_open_for_writing, version_of
from hptio.storage.digests import sha256_of
from hptio.storage.source import open_path
from hptio.store.catalogue import Catalogue
from hptio.store.finding import Found, is_tracked, is_unfinished
from hptio.store.links import LeftError, Links, Record, private_record, target_of
from hptio.store.objects import DAMAGE, Objects, Original, Staged
from hptio.store.planning import Planner
from hptio.store.report import FileReport
from hptio.store.sketch import Sketch

# Of an original's size: how much an object may grow for a shorter chain, or a better source.
_TOLERANCE = 0.002


@contextmanager
def _staged(
    catalogue: Catalogue, original: Original, bases: Sequence[str], workers: Workers
) -> Iterator[Staged]:
    """An object over the bases, or whole if one of them turns out to be damaged."""
    with ExitStack() as stack:
        try:
            staged = stack.enter_context(catalogue.objects.staged(original, bases, workers))
        except HptioError:
            if not bases:
                raise
            staged = stack.enter_context(catalogue.objects.staged(original, (), workers))
        yield staged


def rebase(
    catalogue: Catalogue, id: str, bases: Sequence[str], workers: Workers, must_gain: bool
) -> None:
    """Store an object anew. Its dependents stay as they are, since its original does."""
    with (
        catalogue.objects.original(id) as original,
        _staged(catalogue, original, bases, workers) as staged,
    ):
        size, before = catalogue.sizes(id) or (original.packing.source.size, 0)
        if not must_gain or staged.entry.stored_bytes <= before + _TOLERANCE * size:
            catalogue.commit(id, staged, size, catalogue.sketch(id))


def _require_untouched(path: str, status: os.stat_result) -> None:
    """This also shows a write that has kept the time of modification."""
    if os.lstat(path).st_ctime_ns != status.st_ctime_ns:
        raise LeftError("it changed meanwhile")


class _File(NamedTuple):
    #: Sources come before their copies, so that few files are stored twice.
    rank: tuple[int, ...]
    #: Its hard links.
    paths: list[str]
    size: int


class Adder:
    """One call of `add`. It holds the store's lock for one file at a time."""

    def __init__(
        self,
        found: Found,
        links: Links,
        locked: Callable[[], AbstractContextManager[Catalogue]],
        device: int | None,
        dry_run: bool,
    ) -> None:
        """`device` is the only disk to take files from."""
        self._found, self._links, self._locked = found, links, locked
        self._device, self._dry_run = device, dry_run
        self._layouts = external_layouts(found.names)
        self.reports = [FileReport(path, "left", why=why) for path, why in found.unlisted.items()]
        #: By id, the report that accounts for an object's bytes.
        self._owners: dict[str, FileReport] = {}

    @contextmanager
    def _leaving(self, alias: str) -> Iterator[None]:
        """One file's trouble is no reason to stop. That of a disk is."""
        try:
            yield
        except (LeftError, HptioError, ImportError, PermissionError, FileNotFoundError) as error:
            why = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
            self.reports.append(FileReport(alias, "left", why=why))

    def _check_replaceable(self, paths: list[str], status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode):
            raise LeftError("it changed meanwhile")
        if status.st_nlink > len(paths):
            raise LeftError("it has a hard link elsewhere, so no room would be freed")
        if self._device not in (None, status.st_dev):
            raise LeftError("it is on another disk than the store")
        if os.geteuid() not in (0, status.st_uid):
            raise LeftError("it belongs to another user")
        if not all(os.access(os.path.dirname(path), os.W_OK) for path in paths):
            raise LeftError("its folder is write-protected")
        if is_open_for_writing(paths[0]):
            raise LeftError("a program has it open for writing")

    def _inspect(self, paths: list[str]) -> _File | None:
        """None for a file that holds no weights."""
        if any(map(is_unfinished, paths)):
            raise LeftError("it is an unfinished download")
        with open_packing(paths[0], self._layouts) as packing:
            if packing and (paths[0] in self._layouts or external_files(packing.checkpoint)):
                raise LeftError("onnxruntime would refuse external data that lies behind a link")
            if packing and packing.regions:
                self._check_replaceable(paths, os.lstat(paths[0]))
                if any(map(is_tracked, paths)):
                    raise LeftError("git tracks it, and would commit the link in its place")
                size = packing.source.size
                return _File(Sketch.of(packing.checkpoint).rank(size), paths, size)
        with closing(open_path(paths[0])) as source:
            if source.read(0, len(MAGIC)) == MAGIC:
                raise LeftError("it is an .hpt file, which is small already")
        return None

    def _choose(self) -> list[_File]:
        by_inode: dict[Hashable, list[str]] = {}
        for path, alias in self._found.files.items():
            with self._leaving(alias):
                status = os.lstat(path)
                by_inode.setdefault((status.st_dev, status.st_ino), []).append(path)
        files: list[_File] = []
        for paths in by_inode.values():
            with self._leaving(self._found.files[paths[0]]):
                files += filter(None, [self._inspect(paths)])
        for path, alias in self._found.outside.items():
            with suppress(*DAMAGE, ImportError), ExitStack() as stack:
                if os.path.isdir(path) or stack.enter_context(open_packing(path, {})):
                    why = f"it is a link to {path}, which was not named"
                    self.reports.append(FileReport(alias, "left", why=why))
        return sorted(files)

    def _store(self, catalogue: Catalogue, original: Original, workers: Workers) -> bool:
        """See to it that the store has a sound object. Returns whether one had to be written."""
        id, packing = original.id, original.packing
        if is_known := bool(catalogue.sizes(id)):
            with suppress(*DAMAGE):
                catalogue.objects.check(id, workers)
                return False
        sketch = Sketch.of(packing.checkpoint)
        planner = Planner(catalogue, {id: sketch})
        plan = {id: planner.best_bases(id)} if is_known else planner.place(id)
        catalogue.set_pending([each for each in plan if each != id], True)
        with _staged(catalogue, original, plan[id], workers) as staged:
            catalogue.commit(id, staged, packing.source.size, sketch)
        if self._links.of(id):  # It was lost, and what lies over it can be read again.
            catalogue.refresh(always=True)
        return True

    def _add(self, file: _File, workers: Workers) -> None:
        paths, aliases = file.paths, self._found.files
        with self._leaving(aliases[paths[0]]), ExitStack() as stack:
            catalogue = stack.enter_context(self._locked())
            if not (paths := [path for path in paths if not target_of(path)]):
                return  # Another process has taken it in.
            status, version, stamp = os.lstat(paths[0]), version_of(paths[0]), Stamp.of(paths[0])

            def is_unchanged(path: str) -> bool:
                is_same = not os.path.islink(path) and version_of(path) == version
                return is_same and not is_open_for_writing(path)

            self._check_replaceable(paths, status)
            if not (packing := stack.enter_context(open_packing(paths[0], self._layouts))):
                raise LeftError("it changed meanwhile")
            id = sha256_of(packing.source)
            original = Original(id, packing, stamp.access.mode, stamp.mtime)
            try:
                is_new = self._store(catalogue, original, workers)
            except HptioError:
                _require_untouched(paths[0], status)
                raise
            _require_untouched(paths[0], status)
            group = f"{status.st_ino}-{status.st_ctime_ns}"
            for path in paths:
                if not self._dry_run:
                    record = Record(path, aliases[path], stamp, group)
                    self._links.make(id, record, is_unchanged)
                is_first = path == paths[0]
                report = FileReport(aliases[path], "duplicate", status.st_size * is_first, id=id)
                if is_new and is_first:
                    report.action, self._owners[id] = "stored", report
                self.reports.append(report)

    def add_files(self, workers: Planned) -> None:
        """A file that finds no room is tried again once the others have freed theirs."""
        files = self._choose()
        workers.plan(sum(file.size for file in files))
        while files:
            waiting: list[_File] = []
            for file in files:
                try:
                    self._add(file, workers)
                except OSError as error:
                    waiting.append(file)
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    if len(waiting) == len(files):
                        why = f"{error.strerror}. Free about as much room as this file takes"
                        raise OSError(
                            error.errno, f"{why}, and add it again", file.paths[0]
                        ) from error
            files = waiting

    def learn(self, path: str, alias: str) -> None:
        """Record a link that is new to the store. One to where the store used to lie is mended."""
        with self._leaving(alias), self._locked() as catalogue:
            if self._dry_run or not (target := target_of(path)):
                return
            (root, id), objects = target, catalogue.objects
            is_ours = root == objects.root
            if not is_ours and os.path.exists(Objects(root).path(id)):
                raise LeftError(f"it is in the store {root}")
            if not os.path.exists(objects.path(id)):
                raise LeftError(f"its object is missing from the store {root}")
            if not (known := self._links.find(id, path)):
                with objects.opened(id) as envelope:
                    known = private_record(path, envelope)
            if not is_ours:
                record = known._replace(path=path, alias=alias)
                self._links.make(id, record, lambda each: target_of(each) == target)
            if not is_ours or self._links.learn(id, path, alias, known):
                self.reports.append(FileReport(alias, "learnt", id=id))

    def settle(self, workers: Workers) -> None:
        """Move the objects for which a better base has arrived, the deepest first."""
        while True:
            with self._locked() as catalogue:
                if not (pending := catalogue.pending()):
                    return
                planner = Planner(catalogue)
                id = max(pending, key=planner.depth)
                if (bases := planner.better_bases(id)) and (before := catalogue.sizes(id)):
                    with suppress(HptioError, ImportError, FileNotFoundError):
                        rebase(catalogue, id, bases, workers, must_gain=True)
                    if id not in self._owners and catalogue.sizes(id) != before:
                        report = FileReport(self._links.name(id), "rebased", before[1], id=id)
                        self.reports.append(self._owners.setdefault(id, report))
                catalogue.set_pending([id], False)

    def account(self) -> None:
        """Fill in what each file has come to cost."""
        with self._locked() as catalogue:
            for id, report in self._owners.items():
                report.stored_bytes = (catalogue.sizes(id) or (0, 0))[1]
                report.bases = [
                    self._owners[base].path if base in self._owners else self._links.name(base)
                    for base in catalogue.bases(id)
                ]
