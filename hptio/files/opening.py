"""From whatever names a checkpoint to a `Checkpoint`."""

import os
from collections.abc import Hashable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.tree import tensors_of
from hptio.errors import CorruptError, FormatError, HptioError, LimitError
from hptio.files.ranks.reader import is_manifest, read_ranks
from hptio.files.shards import read_sharded
from hptio.files.weights import open_weights
from hptio.formats.hpt.delta import counterparts_in
from hptio.formats.registry import DEQUANTISED_GGUF, GGUF, HEAD_BYTES, detect
from hptio.runtime import limits
from hptio.runtime.collector import collector_paused
from hptio.runtime.text import printable
from hptio.storage.folder import Folder, Location, Src, StorageOptions, locate
from hptio.storage.relative import locate_beside
from hptio.storage.source import Source
from hptio.tensor.frameworks import Framework, check_framework


def _identities(checkpoint: Checkpoint) -> set[Hashable]:
    """Equal for one file, by whatever path it was opened."""
    files = checkpoint._lineage.files
    local = [os.fstat(file.descriptor) for file in files if file.descriptor is not None]
    return {(s.st_dev, s.st_ino) for s in local} | {file.address for file in files if file.address}


@dataclass
class _Opener:
    """Opens one checkpoint, and the bases that it needs."""

    verify: bool
    storage_options: StorageOptions
    salvage: bool = False
    bases: int = 0

    def open(
        self, place: Location, base: Src | None = None, dequantize: bool = False, lazy: bool = False
    ) -> Checkpoint:
        return self._linked(self._read(place, dequantize, lazy), base, set())

    def _read(self, place: Location, dequantize: bool = False, lazy: bool = False) -> Checkpoint:
        source, folder = place
        if source is None:
            assert folder is not None
            source = open_weights(folder)
        read = partial(self._read_file, dequantize=dequantize, lazy=lazy)
        if folder and source.name.lower().endswith(".json"):
            with closing(source):
                checkpoint = read_sharded(source, folder, read, self.salvage)
        else:
            checkpoint = read(source, folder)
        checkpoint._folder = folder
        return checkpoint

    def _read_file(
        self, source: Source, folder: Folder | None = None, *, dequantize: bool, lazy: bool
    ) -> Checkpoint:
        try:
            with collector_paused():
                head = source.read(0, HEAD_BYTES)
                if is_manifest(source, head):
                    return read_ranks(source, folder, self.verify, lazy, self.salvage)
                format = detect(source, head)
                if dequantize and format is GGUF:
                    format = DEQUANTISED_GGUF
                checkpoint = format.read(source, self.verify)
        except BaseException:
            source.close()
            raise
        checkpoint._lineage.files.append(source)
        return checkpoint

    def _linked(self, delta: Checkpoint, given: Src | None, waiting: set[Hashable]) -> Checkpoint:
        """With its bases open, if it has any. `waiting` has the files of the deltas over it."""
        lineage = delta._lineage
        if not lineage.links:
            return delta
        groups: dict[str | None, list[BaseLink]] = {}
        for link in lineage.links:
            groups.setdefault(link.location if given is None else None, []).append(link)
        with ExitStack() as opened:
            opened.callback(delta._close)
            if waiting & (own := _identities(delta)):
                raise FormatError("it is the delta itself, or one that depends on it")
            for links in groups.values():
                self.bases += 1
                limits.BASES.check(self.bases, delta._name)
                if given is None:
                    base = self._find(links, delta._folder, waiting | own)
                else:
                    base = self.open(locate(given, self.storage_options))
                tensors = None
                if base is not None:
                    tensors = counterparts_in(opened.enter_context(base)._root)
                    lineage.base_files += base._lineage.files + base._lineage.base_files
                for link in links:
                    link.tensors = tensors
                    opened.callback(link.release)
            delta._close = opened.pop_all().close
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
                return self._linked(self._read(locate_beside(folder, location)), None, waiting)
            except LimitError:
                raise
            except (OSError, UnicodeError, HptioError) as error:
                trouble = f"{location!r:.200} cannot be opened ({printable(str(error))})"
                is_damaged = isinstance(error, CorruptError)
        for link in links:
            link.trouble, link.is_damaged = trouble, is_damaged
        return None


def open_checkpoint(
    src: Src,
    *,
    base: Src | None = None,
    verify: bool = True,
    dequantize: bool = False,
    lazy: bool = False,
    salvage: bool = False,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """With `dequantize`, the quantised tensors of a GGUF file read as float32.

    With `lazy`, the file of a rank is opened only once a read needs it. With `salvage`, a shard or
    a rank's file that cannot be opened is an error only for reads of its tensors.
    """
    opener = _Opener(verify, storage_options, salvage)
    return opener.open(locate(src, storage_options), base, dequantize, lazy)


def open_base(place: Location, storage_options: StorageOptions) -> Checkpoint:
    """A base for a new delta, which must itself be within the limit on chains."""
    return _Opener(True, storage_options, bases=1).open(place)


def open(
    src: Src,
    *,
    framework: Framework | None = None,
    base: Src | None = None,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """Open a checkpoint of any format without reading its tensors.

    with hptio.open("net.hpt") as ckpt:
        rows = ckpt["layers.0.weight"][100:200]

    `base` stands in for the base that a delta records.
    """
    check_framework(framework)
    checkpoint = open_checkpoint(src, base=base, storage_options=storage_options)
    if framework:
        for tensor in tensors_of(checkpoint._root):
            tensor.framework = framework
    return checkpoint
