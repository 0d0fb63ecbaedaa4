"""Opening a checkpoint, with the other files that it needs.

Those are the base of a delta, and the *siblings* of a packed file: the files that were packed with
it and hold tensors that it shares. A missing one is an error only once a tensor is needed from it.
"""

from __future__ import annotations

import itertools
import os
import posixpath
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.checkpoint import LoadedBase
from hptio.checkpoint.dependencies import BaseLink, ChangedBaseError, SiblingLink
from hptio.checkpoint.virtual_file import VirtualFile
from hptio.errors import CorruptError, FormatError, HptioError, LimitError
from hptio.folders.choosing import read_model, read_with_retries
from hptio.folders.delta_notes import note_open
from hptio.folders.multifile.finding import multifile_to_load, read_multifile
from hptio.folders.multifile.related import read_keras, with_related_files
from hptio.folders.names import KERAS_INDEX
from hptio.folders.options import LoadOptions
from hptio.folders.packed import locate_packed, locate_recorded
from hptio.folders.ranks.reader import is_manifest, read_ranks
from hptio.formats.common.raw import RawTensor
from hptio.formats.hpt.tensor import HptTensor
from hptio.formats.packing import unwrap_opaque
from hptio.formats.registry import HEAD_BYTES, HPT, detect_format
from hptio.runtime import limits
from hptio.runtime.memory import gc_paused
from hptio.runtime.terminal import printable
from hptio.storage.fetch import choose_direct
from hptio.storage.folder import Folder, Location, Src, StorageOptions
from hptio.storage.source import Source

# What opening a base or a sibling may raise.
_OPEN_ERRORS = (OSError, UnicodeError, HptioError)


def _own_tensor(original: VirtualFile, offset: int, like: StoredTensor) -> StoredTensor:
    """The tensor that a packed file shares with itself: the one at this offset of its original."""
    tensor = original.tensor_at(offset, like.nbytes)
    if not isinstance(tensor, HptTensor) or tensor.is_shared:
        raise ChangedBaseError(f"{original.name} shares a tensor that it does not hold")
    return tensor


class _Sibling:
    """The original bytes of a sibling, which is opened when it is first needed."""

    def __init__(self, location: str, dependent: str, open: Callable[[], Source]) -> None:
        self._start = f"{dependent} shares tensors with {location!r:.200}, which"
        self._open, self._lock = open, threading.Lock()
        self._found: Source | str | None = None

    def find(self) -> Source | str:
        """Open the original, and give it or the reason why it cannot be opened."""
        with self._lock:
            if self._found is None:
                try:
                    self._found = self._open()
                except LimitError:
                    raise
                except _OPEN_ERRORS as error:
                    self._found = f"cannot be opened ({printable(str(error))})"
            return self._found

    def lend(self, offset: int, like: StoredTensor) -> StoredTensor:
        """The tensor at this offset of the original, with the size of `like`."""
        original, tensor = self.find(), None
        if isinstance(original, VirtualFile):
            tensor = original.tensor_at(offset, like.nbytes)
        elif isinstance(original, Source) and 0 <= offset <= original.size - like.nbytes:
            tensor = RawTensor(original, offset, like.dtype, like.shape, like.nbytes)
        if tensor is None:
            why = original if isinstance(original, str) else "has changed"
            raise ChangedBaseError(
                f"{self._start} {why}. Files that were packed together must stay together"
            )
        return tensor

    def release(self) -> None:
        self._found = "has been closed"


#: Gives the base that the user has named for a delta's file, or None for the one that it records.
GivenBase: TypeAlias = Callable[[Source], Src | LoadedBase | None]


class _Base(NamedTuple):
    """The tensors of a base, or why it could not be opened. These are fields of a `BaseLink`."""

    tensors: dict[str, StoredTensor] | None
    problem: str = ""
    is_damaged: bool = False


@dataclass
class _Opener:
    """Opens one checkpoint with its bases and siblings, which then close with the checkpoint."""

    options: LoadOptions
    given: GivenBase = lambda source: None
    #: Whether to look into a packed file that has no tree of its own.
    reads_contents: bool = True
    #: The addresses of the deltas that this checkpoint is a base of, to find cycles.
    deltas_above: frozenset[Hashable] = frozenset()
    #: Counts the bases of the whole chain, against their limit.
    bases: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    #: Through how many siblings it was reached.
    sibling_depth: int = 0
    #: Every file that has been opened for the first checkpoint, other than its own.
    needed: list[Source] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._opened = ExitStack()
        self._bases: dict[Hashable, _Base] = {}
        self._siblings: dict[str, _Sibling] = {}
        self._lock = threading.Lock()  # Remote shards are opened several at a time.

    def open(self, located: Location) -> Checkpoint:
        source, folder = located
        with ExitStack() as failing:
            failing.enter_context(self._opened)
            if source is None:
                assert folder is not None
                checkpoint = read_with_retries(folder, partial(self._read_folder, folder))
            else:
                checkpoint = self._read_entry_file(source, folder)
            failing.callback(checkpoint.on_close)
            checkpoint.on_close = failing.pop_all().close
        checkpoint.folder, checkpoint.dependencies.base_files = folder, self.needed
        return checkpoint

    def _read_folder(self, folder: Folder, names: list[str]) -> Checkpoint:
        if found := multifile_to_load(folder, names, folder.walk):
            return read_multifile(found, self.options, partial(self._read, folder=found.folder))
        return read_model(folder, names, partial(self._read_entry_file, folder=folder))

    def _read_entry_file(self, source: Source, folder: Folder | None) -> Checkpoint:
        """Read a file that a load starts from, and the files that it names."""
        read = partial(self._read, folder=folder)
        if folder and source.name.partition("::")[0].endswith(KERAS_INDEX):
            return read_keras(source, folder, read)
        if folder and any(link.endswith(".json") for link in source.name.lower().split("::")):
            from hptio.folders.shards import read_sharded

            with closing(source):
                return read_sharded(source, folder, self._read, self.options.salvage)
        checkpoint = read(source)
        if not self.reads_contents:
            return checkpoint
        return with_related_files(checkpoint, folder, self.options, read)

    def _read(self, source: Source, folder: Folder | None) -> Checkpoint:
        """Read one file of any format, and open its bases and siblings."""
        source.direct = choose_direct(self.options.direct)
        try:
            with gc_paused():
                head = source.read(0, HEAD_BYTES)
                if is_manifest(source, head):
                    return read_ranks(source, folder, self.options, partial(self._link, folder))
                checkpoint = detect_format(source, head).read(source, self.options)
            checkpoint.dependencies.files.append(source)
            self._link(folder, checkpoint, source)
            return unwrap_opaque(checkpoint, self.options) if self.reads_contents else checkpoint
        except BaseException:
            source.close()
            raise

    def _link(self, folder: Folder | None, checkpoint: Checkpoint, source: Source) -> None:
        with self._lock:
            for link in checkpoint.dependencies.links:
                self._link_base(link, source, folder)
            for sibling in checkpoint.dependencies.siblings:
                self._link_sibling(sibling, checkpoint, folder)

    def _open_dependency(self, opener: _Opener, located: Location, dependent: Source) -> Checkpoint:
        """Open a base or a sibling of the file `dependent`, until this checkpoint closes."""
        opener.options = replace(self.options, dequantize=False, lazy=False)
        opener.needed = self.needed
        other = self._opened.enter_context(opener.open(located))
        self.needed += other.dependencies.files
        note_open(dependent, other.dependencies.files)
        return other

    def _link_base(self, link: BaseLink, delta: Source, folder: Folder | None) -> None:
        from hptio.relatives.counterparts import counterparts_in

        if delta.address and delta.address in self.deltas_above:
            raise FormatError("it is the delta itself, or one that depends on it")
        key: Hashable = folder and folder.name, link.location or (link.name,)
        if (given := self.given(delta)) is not None:
            key = os.fspath(given) if isinstance(given, str | os.PathLike) else id(given)
        if key not in self._bases:
            limits.BASES.check(next(self.bases), delta.name)
            opener = _Opener(self.options, bases=self.bases, sibling_depth=self.sibling_depth)
            if given is None:
                opener.deltas_above = self.deltas_above | {delta.address}
                self._bases[key] = self._recorded_base(opener, link, delta, folder)
            elif isinstance(given, LoadedBase):
                self.needed += given.dependencies.files + given.dependencies.base_files
                note_open(delta, given.dependencies.files)
                self._bases[key] = _Base(counterparts_in(given.root))
            else:
                base = self._open_dependency(
                    opener, locate_packed(given, self.options.storage_options), delta
                )
                self._bases[key] = _Base(counterparts_in(base.root))
        link.tensors, link.problem, link.is_damaged = self._bases[key]
        self._opened.callback(link.release)
        self._opened.callback(self._bases.pop, key, None)

    def _recorded_base(
        self, opener: _Opener, link: BaseLink, delta: Source, folder: Folder | None
    ) -> _Base:
        """Open the base that a delta names. A failure is only noted: the header needs no base."""
        from hptio.relatives.counterparts import counterparts_in
        from hptio.storage.hub import cached_path

        location = link.location
        try:
            if location is not None:
                located = locate_recorded(location, delta.name, folder)
            elif path := cached_path(link.name, self.options.storage_options):
                located = locate_packed(path, None)
            else:
                return _Base(None, "it does not say where that lies")
            base = self._open_dependency(opener, located, delta)
            return _Base(counterparts_in(base.root))
        except LimitError:
            raise
        except (*_OPEN_ERRORS, ValueError, ImportError) as error:
            what = "its copy in the Hub's cache" if location is None else f"{location!r:.200}"
            problem = f"{what} cannot be opened ({printable(str(error))})"
            return _Base(None, problem, isinstance(error, CorruptError))

    def _link_sibling(self, link: SiblingLink, packed: Checkpoint, folder: Folder | None) -> None:

        self._opened.callback(setattr, link, "resolve_reference", None)
        if link.location is None:
            if packed.envelope:
                link.resolve_reference = partial(_own_tensor, packed.envelope.original)
            return
        key = posixpath.normpath(posixpath.join(folder.name if folder else "", link.location))
        if key not in self._siblings:
            find = partial(self._open_sibling, link.location, packed.dependencies.files[0], folder)
            sibling = self._siblings[key] = _Sibling(link.location, packed.name, find)
            self._opened.callback(sibling.release)
            # The nearest are opened now, so that they are noted as needed. Beyond those,
            # files may share with each other, and are opened as their tensors are read.
            if not self.sibling_depth:
                sibling.find()
        link.resolve_reference = self._siblings[key].lend

    def _open_sibling(self, location: str, dependent: Source, folder: Folder | None) -> Source:
        """The original bytes of a sibling, whether it is packed or not."""
        limits.SIBLINGS.check(self.sibling_depth + 1, dependent.name)
        source, home = locate_recorded(location, dependent.name, folder)
        if source is None:
            raise FormatError("it is a folder")
        if not HPT.recognises(source, source.read(0, HEAD_BYTES)):
            source.direct = choose_direct(self.options.direct)
            self.needed.append(self._opened.enter_context(closing(source)))
            note_open(dependent, [source])
            return source
        opener = _Opener(
            self.options, self.given, reads_contents=False, sibling_depth=self.sibling_depth + 1
        )
        if envelope := self._open_dependency(opener, Location(source, home), dependent).envelope:
            return envelope.original
        raise FormatError("it is no longer a packed file")


def open_checkpoint(src: Src | LoadedBase, options: LoadOptions) -> Checkpoint:
    """Open whatever a user may name as a checkpoint. Only its index is read."""
    if isinstance(src, LoadedBase):
        return src
    opener = _Opener(options, lambda source: options.base)
    return opener.open(locate_packed(src, options.storage_options))


def read_in(folder: Folder, options: LoadOptions, source: Source) -> Checkpoint:
    """Read the checkpoint of a file that has been opened in a folder."""
    return _Opener(options, lambda source: options.base).open(Location(source, folder))


def open_packed(located: Location, options: LoadOptions, given: GivenBase) -> Checkpoint:
    """Open a packed file for its `envelope`, without parsing the original's own format."""
    return _Opener(options, given, reads_contents=False).open(located)


def open_base(located: Location, storage_options: StorageOptions) -> Checkpoint:
    """Open a base for a new delta, which counts towards the limit on chains of bases."""
    options = LoadOptions(storage_options=storage_options)
    return _Opener(options, bases=itertools.count(2)).open(located)
