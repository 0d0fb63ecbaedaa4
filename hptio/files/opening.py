"""From whatever names a checkpoint to a `Checkpoint`."""

from collections.abc import Hashable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.lineage import BaseLink
from hptio.errors import CorruptError, FormatError, HptioError, LimitError
from hptio.files.in_use import note_open
from hptio.files.options import LoadOptions
from hptio.files.ranks.reader import is_manifest, read_ranks
from hptio.files.shards import read_sharded
from hptio.files.weights import read_weights
from hptio.formats.hpt.delta import counterparts_in
from hptio.formats.registry import HEAD_BYTES, detect
from hptio.runtime import limits
from hptio.runtime.collector import collector_paused
from hptio.runtime.text import printable
from hptio.storage.folder import Folder, Location, Src, StorageOptions, locate
from hptio.storage.relative import locate_beside
from hptio.storage.source import Source


def _identities(checkpoint: Checkpoint) -> set[Hashable]:
    """Equal for one file, by whatever path it was opened."""
    return {file.address for file in checkpoint.lineage.files if file.address}


def _read_file(source: Source, folder: Folder | None, options: LoadOptions) -> Checkpoint:
    try:
        with collector_paused():
            head = source.read(0, HEAD_BYTES)
            if is_manifest(source, head):
                return read_ranks(source, folder, options)
            checkpoint = detect(source, head).read(source, options)
    except BaseException:
        source.close()
        raise
    checkpoint.lineage.files.append(source)
    return checkpoint


@dataclass
class _Opener:
    """Opens one checkpoint, and the bases that it needs."""

    options: LoadOptions
    bases: int = 0

    def open(self, place: Location) -> Checkpoint:
        return self._linked(self._read(place, self.options), self.options.base, set())

    def _open_base(self, place: Location, waiting: set[Hashable]) -> Checkpoint:
        options = replace(self.options, dequantize=False, lazy=False)
        return self._linked(self._read(place, options), None, waiting)

    def _read(self, place: Location, options: LoadOptions) -> Checkpoint:
        source, folder = place
        if source is None:
            assert folder is not None
            return read_weights(folder, lambda head: self._read(Location(head, folder), options))
        if folder and source.name.lower().endswith(".json"):
            with closing(source):
                read = partial(_read_file, folder=None, options=options)
                checkpoint = read_sharded(source, folder, read, options.salvage)
        else:
            checkpoint = _read_file(source, folder, options)
        checkpoint.folder = folder
        return checkpoint

    def _linked(self, delta: Checkpoint, given: Src | None, waiting: set[Hashable]) -> Checkpoint:
        """With its bases open, if it has any. `waiting` has the files of the deltas over it."""
        lineage = delta.lineage
        if not lineage.links:
            return delta
        groups: dict[str | None, list[BaseLink]] = {}
        for link in lineage.links:
            groups.setdefault(link.location if given is None else None, []).append(link)
        with ExitStack() as opened:
            opened.callback(delta.on_close)
            if waiting & (own := _identities(delta)):
                raise FormatError("it is the delta itself, or one that depends on it")
            for links in groups.values():
                self.bases += 1
                limits.BASES.check(self.bases, delta.name)
                if given is None:
                    base = self._find(links, delta.folder, waiting | own)
                else:
                    base = self._open_base(locate(given, self.options.storage_options), set())
                tensors = None
                if base is not None:
                    tensors = counterparts_in(opened.enter_context(base).root)
                    lineage.base_files += base.lineage.files + base.lineage.base_files
                for link in links:
                    link.tensors = tensors
                    opened.callback(link.release)
            delta.on_close = opened.pop_all().close
        note_open(lineage)
        return delta

    def _find(
        self, links: list[BaseLink], folder: Folder | None, waiting: set[Hashable]
    ) -> Checkpoint | None:
        """A base that cannot be had is no error yet, since the header can be read without it."""
        trouble, is_damaged = "it does not say where that lies", False
        if (location := links[0].location) is not None:
            try:
                if folder is None:
                    raise FormatError("the delta has no folder to start from")
                return self._open_base(locate_beside(folder, location), waiting)
            except LimitError:
                raise
            except (OSError, UnicodeError, HptioError) as error:
                trouble = f"{location!r:.200} cannot be opened ({printable(str(error))})"
                is_damaged = isinstance(error, CorruptError)
        for link in links:
            link.trouble, link.is_damaged = trouble, is_damaged
        return None


def open_checkpoint(src: Src, options: LoadOptions) -> Checkpoint:
    return _Opener(options).open(locate(src, options.storage_options))


def open_base(place: Location, storage_options: StorageOptions) -> Checkpoint:
    """A base for a new delta, which must itself be within the limit on chains."""
    return _Opener(LoadOptions(storage_options=storage_options), bases=1).open(place)
