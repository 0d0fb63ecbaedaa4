"""From whatever names a checkpoint to a `Checkpoint`."""

import posixpath
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.tree import tensors_of
from hptio.errors import FormatError, HptioError, LimitError
from hptio.formats.folders import open_weights
from hptio.formats.ranks.reader import is_manifest, read_ranks
from hptio.formats.registry import DEQUANTISED_GGUF, GGUF, HEAD_BYTES, detect
from hptio.formats.shards import read_sharded
from hptio.runtime import limits
from hptio.runtime.collector import collector_paused
from hptio.runtime.text import printable
from hptio.storage.folder import Folder, Location, Src, StorageOptions, locate
from hptio.storage.relative import is_same_file, locate_beside
from hptio.storage.source import Source
from hptio.tensor.frameworks import Framework, check_framework


@dataclass
class _Opener:
    """Opens one checkpoint, and the bases that it needs."""

    verify: bool
    storage_options: StorageOptions
    bases: int = 0
    #: The files of the deltas whose base is being looked for.
    waiting: list[Source] = field(default_factory=list)

    def open(
        self, place: Location, base: Src | None = None, dequantize: bool = False, lazy: bool = False
    ) -> Checkpoint:
        source, folder = place
        if source is None:
            assert folder is not None
            source = open_weights(folder)
        read = partial(self._read_file, dequantize=dequantize, lazy=lazy)
        if folder and source.name.lower().endswith(".json"):
            with closing(source):
                checkpoint = read_sharded(source, folder, read)
        else:
            checkpoint = read(source, folder)
        checkpoint._folder = folder
        if checkpoint._lineage.links:
            with ExitStack() as opened:
                opened.callback(checkpoint._close)
                self._link(checkpoint, base, opened)
                checkpoint._close = opened.pop_all().close
        return checkpoint

    def _read_file(
        self, source: Source, folder: Folder | None = None, *, dequantize: bool, lazy: bool
    ) -> Checkpoint:
        try:
            with collector_paused():
                head = source.read(0, HEAD_BYTES)
                if is_manifest(source, head):
                    return read_ranks(source, folder, self.verify, lazy)
                format = detect(source, head)
                if dequantize and format is GGUF:
                    format = DEQUANTISED_GGUF
                checkpoint = format.read(source, self.verify)
        except BaseException:
            source.close()
            raise
        checkpoint._lineage.files.append(source)
        return checkpoint

    def _link(self, delta: Checkpoint, given: Src | None, opened: ExitStack) -> None:
        """A base that cannot be had is no error yet, since the header can be read without it."""
        lineage = delta._lineage
        groups: dict[str | None, list[BaseLink]] = {}
        for link in lineage.links:
            groups.setdefault(link.location if given is None else None, []).append(link)
        self.waiting += lineage.files
        for location, links in groups.items():
            self.bases += 1
            limits.BASES.check(self.bases, delta._name)
            base, trouble = None, "it does not say where that lies"
            if given is not None:
                base = self.open(locate(given, self.storage_options))
            elif location is not None:
                try:
                    base = self._open_beside(delta._folder, location)
                except LimitError:
                    raise
                except (OSError, HptioError) as error:
                    trouble = f"{location!r:.200} cannot be opened ({printable(str(error))})"
            if base is not None:
                opened.enter_context(base)
                lineage.base_files += base._lineage.files + base._lineage.base_files
            for link in links:
                link.tensors, link.trouble = base, trouble

    def _open_beside(self, folder: Folder | None, location: str) -> Checkpoint:
        if folder is None:
            raise FormatError("the delta has no folder to start from")
        source, home = place = locate_beside(folder, location)
        name = posixpath.basename(location)
        if source and home and any(is_same_file(home, name, each) for each in self.waiting):
            source.close()
            raise FormatError("it is the delta itself, or one that depends on it")
        return self.open(place)


def open_checkpoint(
    src: Src,
    *,
    base: Src | None = None,
    verify: bool = True,
    dequantize: bool = False,
    lazy: bool = False,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """With `dequantize`, the quantised tensors of a GGUF file read as float32.

    With `lazy`, the file of a rank is opened only once a read needs it.
    """
    opener = _Opener(verify, storage_options)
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
