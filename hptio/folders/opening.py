"""From whatever names a checkpoint to a `Checkpoint`."""

from __future__ import annotations

import itertools
import os
import posixpath
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.held import HeldBase
from hptio.checkpoint.lineage import BaseLink, SiblingLink
from hptio.errors import CorruptError, FormatError, LimitError
from hptio.folders.choosing import read_model, read_steadily
from hptio.folders.names import KERAS_INDEX
from hptio.folders.options import LoadOptions
from hptio.folders.packed import locate_packed
from hptio.folders.ranks.reader import is_manifest, read_ranks
from hptio.folders.registry import note_open
from hptio.folders.sets.finding import completed, find_set, read_set
from hptio.formats.packing import contents_of
from hptio.formats.registry import HEAD_BYTES, HPT, detect
from hptio.runtime import limits
from hptio.runtime.collector import collector_paused
from hptio.runtime.text import printable
from hptio.storage.fetch import choose_direct
from hptio.storage.folder import Folder, Location, Src, StorageOptions
from hptio.storage.hub import cached_path
from hptio.storage.source import Source

if TYPE_CHECKING:
    from hptio.folders.links import Sibling

#: For a file, what stands in for the base that it records.
GivenBase: TypeAlias = Callable[[Source], Src | HeldBase | None]


class _Base(NamedTuple):
    """What came of looking for one, as a `BaseLink` has it."""

    tensors: dict[str, StoredTensor] | None
    trouble: str = ""
    is_damaged: bool = False


@dataclass
class _Opener:
    """Opens one checkpoint, and what its files lean on. All of that closes with the checkpoint."""

    options: LoadOptions
    given: GivenBase = lambda source: None
    #: Whether to look into a packed file that has no tree of its own.
    parses: bool = True
    #: The files of the deltas over this checkpoint.
    waiting: frozenset[Hashable] = frozenset()
    bases: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    #: Through how many siblings it was reached.
    depth: int = 0
    #: Every file that has been opened for the first checkpoint, other than its own.
    needed: list[Source] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._opened = ExitStack()
        self._bases: dict[Hashable, _Base] = {}
        self._siblings: dict[str, Sibling] = {}
        self._lock = threading.Lock()  # Remote shards are opened several at a time.

    def open(self, place: Location) -> Checkpoint:
        source, folder = place
        with ExitStack() as failing:
            failing.enter_context(self._opened)
            if source is None:
                assert folder is not None
                checkpoint = read_steadily(folder, partial(self._read_folder, folder))
            else:
                checkpoint = self._read_head(source, folder)
            failing.callback(checkpoint.on_close)
            checkpoint.on_close = failing.pop_all().close
        checkpoint.folder, checkpoint.lineage.base_files = folder, self.needed
        return checkpoint

    def _read_folder(self, folder: Folder, names: list[str]) -> Checkpoint:
        if found := find_set(folder, names, folder.walk):
            return read_set(found, self.options, partial(self._read, folder=found.folder))
        return read_model(folder, names, partial(self._read_head, folder=folder))

    def _read_head(self, source: Source, folder: Folder | None) -> Checkpoint:
        read = partial(self._read, folder=folder)
        if folder and source.name.partition("::")[0].endswith(KERAS_INDEX):
            from hptio.folders.sets.keras import read_keras

            return read_keras(source, folder, read)
        if folder and any(link.endswith(".json") for link in source.name.lower().split("::")):
            from hptio.folders.shards import read_sharded

            with closing(source):
                return read_sharded(source, folder, self._read, self.options.salvage)
        checkpoint = read(source)
        return completed(checkpoint, folder, self.options, read) if self.parses else checkpoint

    def _read(self, source: Source, folder: Folder | None) -> Checkpoint:
        source.direct = choose_direct(self.options.direct)
        try:
            with collector_paused():
                head = source.read(0, HEAD_BYTES)
                if is_manifest(source, head):
                    return read_ranks(source, folder, self.options, partial(self._link, folder))
                checkpoint = detect(source, head).read(source, self.options)
            checkpoint.lineage.files.append(source)
            self._link(folder, checkpoint, source)
            return contents_of(checkpoint, self.options) if self.parses else checkpoint
        except BaseException:
            source.close()
            raise

    def _link(self, folder: Folder | None, checkpoint: Checkpoint, source: Source) -> None:
        with self._lock:
            for link in checkpoint.lineage.links:
                self._link_base(link, source, folder)
            for sibling in checkpoint.lineage.siblings:
                self._link_sibling(sibling, checkpoint, folder)

    def _keep(self, opener: _Opener, place: Location, dependent: Source) -> Checkpoint:
        opener.options = replace(self.options, dequantize=False, lazy=False)
        opener.needed = self.needed
        other = self._opened.enter_context(opener.open(place))
        self.needed += other.lineage.files
        note_open(dependent, other.lineage.files)
        return other

    def _link_base(self, link: BaseLink, delta: Source, folder: Folder | None) -> None:
        from hptio.relatives.counterparts import counterparts_in

        if delta.address and delta.address in self.waiting:
            raise FormatError("it is the delta itself, or one that depends on it")
        key: Hashable = folder and folder.name, link.location or (link.name,)
        if (given := self.given(delta)) is not None:
            key = os.fspath(given) if isinstance(given, str | os.PathLike) else id(given)
        if key not in self._bases:
            limits.BASES.check(next(self.bases), delta.name)
            opener = _Opener(self.options, bases=self.bases, depth=self.depth)
            if given is None:
                opener.waiting = self.waiting | {delta.address}
                self._bases[key] = self._recorded_base(opener, link, delta, folder)
            elif isinstance(given, HeldBase):
                self.needed += given.lineage.files + given.lineage.base_files
                note_open(delta, given.lineage.files)
                self._bases[key] = _Base(counterparts_in(given.root))
            else:
                base = self._keep(opener, locate_packed(given, self.options.storage_options), delta)
                self._bases[key] = _Base(counterparts_in(base.root))
        link.tensors, link.trouble, link.is_damaged = self._bases[key]
        self._opened.callback(link.release)
        self._opened.callback(self._bases.pop, key, None)

    def _recorded_base(
        self, opener: _Opener, link: BaseLink, delta: Source, folder: Folder | None
    ) -> _Base:
        """A base that cannot be had is no error yet, since the header can be read without it."""
        from hptio.folders.links import TROUBLES, follow
        from hptio.relatives.counterparts import counterparts_in

        location = link.location
        try:
            if location is not None:
                place = follow(location, delta.name, folder)
            elif path := cached_path(link.name, self.options.storage_options):
                place = locate_packed(path, None)
            else:
                return _Base(None, "it does not say where that lies")
            base = self._keep(opener, place, delta)
            return _Base(counterparts_in(base.root))
        except LimitError:
            raise
        except (*TROUBLES, ValueError, ImportError) as error:
            what = "its copy in the Hub's cache" if location is None else f"{location!r:.200}"
            trouble = f"{what} cannot be opened ({printable(str(error))})"
            return _Base(None, trouble, isinstance(error, CorruptError))

    def _link_sibling(self, link: SiblingLink, packed: Checkpoint, folder: Folder | None) -> None:
        from hptio.folders.links import Sibling, lend_own

        self._opened.callback(setattr, link, "lend", None)
        if link.location is None:
            if packed.envelope:
                link.lend = partial(lend_own, packed.envelope.original)
            return
        key = posixpath.normpath(posixpath.join(folder.name if folder else "", link.location))
        if key not in self._siblings:
            find = partial(self._original, link.location, packed.lineage.files[0], folder)
            sibling = self._siblings[key] = Sibling(link.location, packed.name, find)
            self._opened.callback(sibling.release)
            # The nearest are opened now, so that they are noted as needed. Beyond those,
            # files may share with each other, and are opened as their tensors are read.
            if not self.depth:
                sibling.find()
        link.lend = self._siblings[key].lend

    def _original(self, location: str, borrower: Source, folder: Folder | None) -> Source:
        from hptio.folders.links import follow

        limits.SIBLINGS.check(self.depth + 1, borrower.name)
        source, home = follow(location, borrower.name, folder)
        if source is None:
            raise FormatError("it is a folder")
        if not HPT.recognises(source, source.read(0, HEAD_BYTES)):
            source.direct = choose_direct(self.options.direct)
            self.needed.append(self._opened.enter_context(closing(source)))
            note_open(borrower, [source])
            return source
        opener = _Opener(self.options, self.given, parses=False, depth=self.depth + 1)
        if envelope := self._keep(opener, Location(source, home), borrower).envelope:
            return envelope.original
        raise FormatError("it is no longer a packed file")


def open_checkpoint(src: Src | HeldBase, options: LoadOptions) -> Checkpoint:
    if isinstance(src, HeldBase):
        return src
    opener = _Opener(options, lambda source: options.base)
    return opener.open(locate_packed(src, options.storage_options))


def read_in(folder: Folder, options: LoadOptions, source: Source) -> Checkpoint:
    """The checkpoint of a file that has been opened in that folder."""
    return _Opener(options, lambda source: options.base).open(Location(source, folder))


def open_packed(place: Location, options: LoadOptions, given: GivenBase) -> Checkpoint:
    """For its `envelope`, which needs nothing of the original's own format."""
    return _Opener(options, given, parses=False).open(place)


def open_base(place: Location, storage_options: StorageOptions) -> Checkpoint:
    """A base for a new delta, which must itself be within the limit on chains."""
    options = LoadOptions(storage_options=storage_options)
    return _Opener(options, bases=itertools.count(2)).open(place)
