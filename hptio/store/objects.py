"""The objects of a store: packed files that are named by their originals' SHA-256."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.envelope import Envelope
from hptio.checkpoint.lineage import BaseLink
from hptio.errors import CorruptError, FormatError, HptioError
from hptio.folders.bases import linked_base
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.folders.packed import envelope_of
from hptio.formats.common.options import ReadOptions
from hptio.formats.hpt.heading import read_heading
from hptio.formats.packing import Packing, repacking
from hptio.formats.registry import HPT
from hptio.packing.originals import write_original, write_packed
from hptio.packing.rewriting import Nowhere
from hptio.relatives.counterparts import counterparts_in
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.folder import LocalFolder, Location
from hptio.storage.publish.file import Sink, publish
from hptio.storage.publish.temporaries import work_folder
from hptio.storage.source import open_path

#: What reading a damaged or missing object raises.
DAMAGE = (HptioError, OSError)
#: Of an id.
SHOWN_DIGITS = 12


class Original(NamedTuple):
    """A file to make an object of."""

    id: str
    packing: Packing
    mode: int
    mtime: int


class Entry(NamedTuple):
    """What an object takes on the disk, and which others it needs."""

    stored_bytes: int
    bases: tuple[str, ...]


class Staged(NamedTuple):
    """An object that has been written and checked, and is not in its place yet."""

    entry: Entry
    commit: Callable[[], None]


def ids_in(folder: str, suffix: str) -> list[str]:
    pattern = re.compile(f"([0-9a-f]{{64}}){re.escape(suffix)}")
    with suppress(FileNotFoundError):
        return sorted(match[1] for match in map(pattern.fullmatch, os.listdir(folder)) if match)
    return []


def _forget_pages(path: str) -> None:
    """So that the next read tests the disk, and not the page cache."""
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Objects:
    def __init__(self, root: str) -> None:
        self.root, self.folder = root, os.path.join(root, "objects")

    def path(self, id: str) -> str:
        return os.path.join(self.folder, id + HPT.suffix)

    def ids(self) -> list[str]:
        return ids_in(self.folder, HPT.suffix)

    def entry(self, id: str) -> Entry:
        with closing(open_path(self.path(id))) as source:
            needs = filter(None, read_heading(source).needs)
            return Entry(source.size, tuple(each.removesuffix(HPT.suffix) for each in needs))

    def source_bytes(self, id: str) -> int:
        with closing(open_path(self.path(id))) as source:
            return envelope_of(HPT.read(source, ReadOptions()), id).original.size

    def _open(self, path: str) -> Checkpoint:
        place = Location(open_path(path), LocalFolder(self.folder))
        return open_packed(place, LoadOptions(), lambda _: None)

    @contextmanager
    def opened(self, id: str) -> Iterator[Envelope]:
        with self._open(self.path(id)) as packed:
            yield envelope_of(packed, id)

    @contextmanager
    def original(self, id: str) -> Iterator[Original]:
        with self.opened(id) as envelope:
            packing = repacking(envelope.original, None)
            with packing.checkpoint:
                yield Original(id, packing, envelope.mode, envelope.mtime)

    def check(self, id: str, workers: Workers, staged: str | None = None) -> None:
        """Decode an object from the disk. Raises one of `DAMAGE` unless that gives its SHA-256."""
        _forget_pages(path := staged or self.path(id))
        with self._open(path) as packed:
            # The old form would stand in for the new one until that replaces it.
            if any(id in os.path.basename(file.name) for file in packed.lineage.base_files):
                raise CorruptError(f"{self.path(id)} would be its own base")
            write_original(envelope_of(packed, id), Sink(Nowhere()), workers)

    def _offers(self, path: str) -> set[str]:
        """The names by which dependents know an object's tensors."""
        with suppress(*DAMAGE), closing(open_path(path)) as source:
            return set(counterparts_in(HPT.read(source, ReadOptions()).root))
        return set()

    def _write(
        self, original: Original, bases: Sequence[str], sink: Sink, workers: Workers
    ) -> Entry:
        id, packing, mode, mtime = original
        with ExitStack() as stack:
            links: dict[BaseLink, str] = {}
            for base in bases:
                with suppress(*DAMAGE):  # Also a part of a model, which does not open alone.
                    link = linked_base(self.path(base), LocalFolder(self.folder), None)
                    links[stack.enter_context(link)] = base
            settings, sha256 = HPT.outermost(None).settings, bytes.fromhex(id)
            _, needed = write_packed(
                packing, sink, workers, settings, mode, mtime, bases=list(links), sha256=sha256
            )
        return Entry(sink.position, tuple(links[each] for each in needed))

    @contextmanager
    def staged(
        self, original: Original, bases: Sequence[str], workers: Workers
    ) -> Iterator[Staged]:
        """Write an object, sync it and check it. Without `commit`, it is gone at the exit."""
        with work_folder(self.root) as work:
            path = os.path.join(work, "object")
            with publish(path, durable=True) as sink:
                entry = self._write(original, bases, sink, workers)
            os.chmod(path, 0o400)
            with Workers(workers.threads) as quiet:
                self.check(original.id, quiet, path)

            # Another release may have parsed the same file into another tree.
            if (names := self._offers(self.path(original.id))) and names - self._offers(path):
                raise FormatError(f"{self.path(original.id)} would lose tensors that others need")

            def commit() -> None:
                os.replace(path, self.path(original.id))
                platform.sync_folder(self.folder)

            yield Staged(entry, commit)


class TrialObjects(Objects):
    """For a dry run. Objects are only measured, and their originals stand in for them."""

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._files: dict[str, str] = {}

    def path(self, id: str) -> str:
        return self._files.get(id) or super().path(id)

    @contextmanager
    def original(self, id: str) -> Iterator[Original]:
        if id not in self._files:
            with super().original(id) as original:
                yield original
            return
        with closing(open_path(self._files[id])) as source:
            packing = repacking(source, None)
            with packing.checkpoint:
                yield Original(id, packing, 0, 0)

    def check(self, id: str, workers: Workers, staged: str | None = None) -> None:
        if id not in self._files:
            super().check(id, workers)

    @contextmanager
    def staged(
        self, original: Original, bases: Sequence[str], workers: Workers
    ) -> Iterator[Staged]:
        if not os.path.exists(self.path(original.id)):
            self._files[original.id] = original.packing.source.name
        yield Staged(self._write(original, bases, Sink(Nowhere()), workers), lambda: None)
