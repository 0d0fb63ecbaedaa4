"""The objects of a store: packed files that are named by their originals' SHA-256."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.dependencies import BaseLink
from hptio.checkpoint.virtual_file import Envelope
from hptio.errors import CorruptError, FormatError, HptioError
from hptio.folders.bases import linked_base
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.folders.packed import envelope_of
from hptio.formats.common.reading import ReadOptions
from hptio.formats.hpt.reader import read_index_summary
from hptio.formats.packing import Packing, reparse_packed
from hptio.formats.registry import HPT
from hptio.packing.originals import NullFile, write_original, write_packed
from hptio.relatives.counterparts import counterparts_in
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.folder import LocalFolder, Location
from hptio.storage.publish.file import publish
from hptio.storage.publish.sinks import Sink
from hptio.storage.publish.temporaries import work_folder
from hptio.storage.source import open_path

#: What reading a damaged or missing object raises.
OBJECT_ERRORS = (HptioError, OSError)
#: How many digits of an id are shown.
SHORT_ID_LENGTH = 12


class Original(NamedTuple):
    """A file to make an object of."""

    id: str
    packing: Packing
    mode: int
    mtime: int


class ObjectInfo(NamedTuple):
    """What an object takes on the disk, and which others it needs."""

    stored_bytes: int
    bases: tuple[str, ...]


class StagedObject(NamedTuple):
    """An object that has been written and checked, and that `commit` moves into the store."""

    info: ObjectInfo
    commit: Callable[[], None]


def ids_in(folder: str, suffix: str) -> list[str]:
    """The ids that name entries of a folder, before this suffix."""
    pattern = re.compile(f"([0-9a-f]{{64}}){re.escape(suffix)}")
    with suppress(FileNotFoundError):
        return sorted(match[1] for match in map(pattern.fullmatch, os.listdir(folder)) if match)
    return []


def _drop_page_cache(path: str) -> None:
    """Make the next read of a file come from the disk."""
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Objects:
    """Reads, checks and writes the files in `<root>/objects`."""

    def __init__(self, root: str) -> None:
        self.root, self.folder = root, os.path.join(root, "objects")

    def path(self, id: str) -> str:
        return os.path.join(self.folder, id + HPT.suffix)

    def ids(self) -> list[str]:
        return ids_in(self.folder, HPT.suffix)

    def info(self, id: str) -> ObjectInfo:
        with closing(open_path(self.path(id))) as source:
            needs = filter(None, read_index_summary(source).needs)
            return ObjectInfo(source.size, tuple(each.removesuffix(HPT.suffix) for each in needs))

    def source_bytes(self, id: str) -> int:
        with closing(open_path(self.path(id))) as source:
            return envelope_of(HPT.read(source, ReadOptions()), id).original.size

    def _open(self, path: str) -> Checkpoint:
        location = Location(open_path(path), LocalFolder(self.folder))
        return open_packed(location, LoadOptions(), lambda _: None)

    @contextmanager
    def open_envelope(self, id: str) -> Iterator[Envelope]:
        with self._open(self.path(id)) as packed:
            yield envelope_of(packed, id)

    @contextmanager
    def open_original(self, id: str) -> Iterator[Original]:
        """Parse an object's original, to write the object again."""
        with self.open_envelope(id) as envelope:
            packing = reparse_packed(envelope.original, None)
            with packing.checkpoint:
                yield Original(id, packing, envelope.mode, envelope.mtime)

    def check(self, id: str, workers: Workers, staged: str | None = None) -> None:
        """Decode an object, or its `staged` file, from the disk. Raises unless the SHA-256 fits."""
        path = staged or self.path(id)
        _drop_page_cache(path)
        with self._open(path) as packed:
            # A staged file with such a circle would decode, but only until it replaces the old one.
            if any(id in os.path.basename(file.name) for file in packed.dependencies.base_files):
                raise CorruptError(f"{self.path(id)} would be its own base")
            write_original(envelope_of(packed, id), Sink(NullFile()), workers)

    def _tensor_names(self, path: str) -> set[str]:
        """The names by which dependents know an object's tensors."""
        with suppress(*OBJECT_ERRORS), closing(open_path(path)) as source:
            return set(counterparts_in(HPT.read(source, ReadOptions()).root))
        return set()

    def _write(
        self, original: Original, bases: Sequence[str], sink: Sink, workers: Workers
    ) -> ObjectInfo:
        id, packing, mode, mtime = original
        with ExitStack() as stack:
            links: dict[BaseLink, str] = {}
            for base in bases:
                with suppress(*OBJECT_ERRORS):  # Or it is a shard, which does not open alone.
                    link = linked_base(self.path(base), LocalFolder(self.folder), None)
                    links[stack.enter_context(link)] = base
            settings, sha256 = HPT.default_compression(None).settings, bytes.fromhex(id)
            _, needed = write_packed(
                packing, sink, workers, settings, mode, mtime, bases=list(links), sha256=sha256
            )
        return ObjectInfo(sink.position, tuple(links[each] for each in needed))

    @contextmanager
    def stage(
        self, original: Original, bases: Sequence[str], workers: Workers
    ) -> Iterator[StagedObject]:
        """Write an object, sync it and check it. Without `commit`, it is gone at the exit."""
        with work_folder(self.root) as work:
            path = os.path.join(work, "object")
            with publish(path, durable=True) as sink:
                info = self._write(original, bases, sink, workers)
            os.chmod(path, 0o400)
            with Workers(workers.threads) as quiet:
                self.check(original.id, quiet, path)

            # Another release may have parsed the same file into another tree.
            old_names = self._tensor_names(self.path(original.id))
            if old_names and old_names - self._tensor_names(path):
                raise FormatError(f"{self.path(original.id)} would lose tensors that others need")

            def commit() -> None:
                os.replace(path, self.path(original.id))
                platform.sync_folder(self.folder)

            yield StagedObject(info, commit)


class DryRunObjects(Objects):
    """Objects that are only measured, and not written. Their originals stand in for them."""

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._files: dict[str, str] = {}

    def path(self, id: str) -> str:
        return self._files.get(id) or super().path(id)

    @contextmanager
    def open_original(self, id: str) -> Iterator[Original]:
        if id not in self._files:
            with super().open_original(id) as original:
                yield original
            return
        with closing(open_path(self._files[id])) as source:
            packing = reparse_packed(source, None)
            with packing.checkpoint:
                yield Original(id, packing, 0, 0)

    def check(self, id: str, workers: Workers, staged: str | None = None) -> None:
        if id not in self._files:
            super().check(id, workers)

    @contextmanager
    def stage(
        self, original: Original, bases: Sequence[str], workers: Workers
    ) -> Iterator[StagedObject]:
        if not os.path.exists(self.path(original.id)):
            self._files[original.id] = original.packing.source.name
        yield StagedObject(self._write(original, bases, Sink(NullFile()), workers), lambda: None)
