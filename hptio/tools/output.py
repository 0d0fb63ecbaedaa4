"""The writing half of `convert` and `merge`."""

import errno
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.tree import Node, dotted, leaves, tensors_of
from hptio.compress import Compress
from hptio.files.destination import Destination
from hptio.files.options import SaveOptions
from hptio.files.writing import rehearse, write
from hptio.formats.common.content import Content, checked_metadata
from hptio.formats.registry import SUFFIXES
from hptio.storage.folder import Src, StorageOptions, names_a_folder
from hptio.storage.publish.file import Dest
from hptio.storage.remote import store_at
from hptio.storage.urls import as_path, is_url
from hptio.tools.companions import companions_of
from hptio.tools.patterns import ByGlob, CompressionRules


@dataclass(frozen=True)
class Written:
    """What a command wrote. `nbytes` counts the raw tensors, and tied ones once."""

    tensors: int
    nbytes: int
    source_bytes: int
    stored_bytes: int
    seconds: float
    files: list[str]
    #: Only after a dry run: each tensor's name, dtype, shape, size and settings.
    plan: list[dict[str, Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class OutputOptions(SaveOptions):
    level: ByGlob[int] = None
    endian: ByGlob[str] = None
    force: bool = False
    dry_run: bool = False


class OutputKeywords(TypedDict, total=False):
    format: str | None
    compress: ByGlob[Compress | str]
    level: ByGlob[int]
    endian: ByGlob[str]
    max_shard_size: int | str | None
    metadata: Mapping[str, str] | None
    force: bool
    dry_run: bool
    durable: bool
    threads: int | None
    progress: bool
    storage_options: StorageOptions


def _exists(path: str, storage_options: StorageOptions) -> bool:
    if not is_url(path):
        return os.path.lexists(path)
    store, path = store_at(path, storage_options)
    return store.kind(path) is not None


def like_source(dest: Dest, src: Src, storage_options: StorageOptions) -> Dest:
    """A model's folder converts to a folder, unless `dest` is a file or is named like one."""
    if not isinstance(dest, str | os.PathLike):
        return dest
    path = as_path(dest)
    if path.lower().endswith(SUFFIXES) or path.startswith("hf://"):
        return dest
    is_new_folder = names_a_folder(src, storage_options) and not _exists(path, storage_options)
    return os.path.join(path, "") if is_new_folder else dest


def _plan(content: Content) -> list[dict[str, Any]]:
    return [
        {"name": dotted(path), "dtype": leaf.dtype, "shape": leaf.shape, "nbytes": leaf.nbytes}
        | content.settings.get(leaf, content.default)._asdict()
        for path, leaf in leaves(content.root)
        if isinstance(leaf, StoredTensor)
    ]


class Output:
    """Made before any source is opened, so that a wrong option fails at once."""

    def __init__(self, dest: Dest, options: OutputOptions) -> None:
        self._started, self.options = time.perf_counter(), options
        self._destination = Destination(dest, options)
        self._rules = CompressionRules(
            self._destination.format, options.compress, options.level, options.endian
        )
        self._metadata = checked_metadata(options.metadata)
        self._refuse_existing()

    def _refuse_existing(self, companions: Iterable[str] = ()) -> None:
        if not self.options.force and (files := self._destination.replaced(companions)):
            raise FileExistsError(errno.EEXIST, "it exists, and only --force replaces it", files[0])

    def write(self, root: Node, source: Checkpoint, activity: str) -> Written:
        """Write a tree that was made from `source`, whose metadata and companions it keeps."""
        content = Content(
            root,
            source.metadata | self._metadata,
            self._rules.default,
            self._rules.settings(root),
            source.safetensors_header,
        )
        self._destination.footprint().spare(source.lineage.base_files)
        companions = companions_of(source, self._destination.folder)
        copied = [name for _, name in companions]
        self._refuse_existing(copied)
        if self.options.dry_run:
            sizes = dict.fromkeys(rehearse(content, self._destination), 0)
        else:
            with self.options.workers(activity) as workers:
                sizes = write(content, self._destination, workers, companions)
        tensors = tensors_of(root)
        return Written(
            len(tensors),
            sum(tensor.nbytes for tensor in tensors),
            source.stored_bytes,
            sum(sizes.values()),
            time.perf_counter() - self._started,
            [*sizes, *copied],
            _plan(content) if self.options.dry_run else None,
        )
