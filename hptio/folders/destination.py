"""Where a checkpoint goes: a file, a stream, or a model's folder."""

from __future__ import annotations

import copy
import dataclasses
import errno
import os
import posixpath
from contextlib import suppress
from typing import TYPE_CHECKING

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.folders.names import ModelName, WeightsFile, parse
from hptio.folders.options import SaveOptions
from hptio.folders.splitting import shard_limit
from hptio.folders.transaction import Transaction
from hptio.formats.registry import HPT, choose, refuse_foreign_suffix
from hptio.storage import platform
from hptio.storage.access import Access
from hptio.storage.folder import LocalFolder, RemoteFolder, Src, WritableFolder
from hptio.storage.publish.file import Dest, is_stream
from hptio.storage.relative import relative_path
from hptio.storage.stored import exists
from hptio.storage.urls import is_url, writable_path

if TYPE_CHECKING:
    from hptio.storage.remote import Store


def _is_folder(path: str, asked: bool) -> bool:
    if asked and exists(platform.resolve(path)) and not os.path.isdir(path):
        raise NotADirectoryError(errno.ENOTDIR, "expected a folder, found a file", path)
    return asked or os.path.isdir(path)


def _is_remote_folder(store: Store, path: str, asked: bool) -> bool:
    kind = None
    with suppress(PermissionError):  # Whoever may write need not be allowed to look.
        kind = store.kind(path)
    if asked and kind == "file":
        raise NotADirectoryError(errno.ENOTDIR, "expected a folder, found a file", store.name(path))
    return asked or kind == "directory"


class Destination:
    """Made before any work is done, so that a wrong option fails at once."""

    def __init__(self, dest: Dest, options: SaveOptions, replace: bool = True) -> None:
        self.options, self.replace = options, replace
        #: In a folder: the model's name and its subfolder.
        self.model, self.inside = ModelName(), ""
        #: The files there that the new model is made from, and that are to stay.
        self.kept: set[str] = set()
        #: The new files are no more readable than these.
        self.limits: list[Access] = []
        #: The heads among those which are forms of this very model.
        self.kept_heads: list[WeightsFile] = []
        path = named = writable_path(dest) if isinstance(dest, str | os.PathLike) else None
        store = None
        if path and is_url(path):
            from hptio.storage.remote import store_at

            store, path = store_at(path, options.storage_options)
        self.format = choose(dest if path is None else path, options.format)
        if options.base is not None and self.format is not HPT:
            raise FormatError(f"only hpt can be stored over a base, not {self.format.name}")
        self.limit = shard_limit(options.max_shard_size, self.format)
        #: A file object, a pipe or a device, which is written to instead of being replaced.
        self.stream: Dest | None = dest
        #: Where its files will lie. None for a file object.
        self.home: WritableFolder | None = None
        #: The same, if the destination is that folder and not one file in it.
        self.folder: WritableFolder | None = None
        #: Of that one file.
        self.name = os.path.basename(path or "-")
        if named is not None and path is not None:
            self._locate(store, path, bool(self.limit) or named.endswith(platform.SEPARATORS))
        elif self.limit:
            raise ValueError("max_shard_size needs a folder to write to, not a stream")
        if options.format is None and self.folder is None:
            refuse_foreign_suffix(dest if path is None else path)

    def _locate(self, store: Store | None, path: str, asked: bool) -> None:
        is_folder = _is_remote_folder(store, path, asked) if store else _is_folder(path, asked)
        home = path if is_folder else os.path.dirname(path)
        self.home = RemoteFolder(store, home) if store else LocalFolder(home)
        self.folder = self.home if is_folder else None
        self.stream = path if not (store or is_folder) and is_stream(path) else None

    def for_model(self, model: ModelName, inside: str, base: Src | None) -> Destination:
        """The place of one model, if this is a folder."""
        part = copy.copy(self)
        part.model, part.inside, part.kept, part.limits = model, inside, set(), []
        part.options = dataclasses.replace(self.options, base=base)
        if self.folder and inside:
            part.home = part.folder = self.folder.at(inside)
        return part

    def transaction(self, any_format: bool = False) -> Transaction | None:
        """A new one for its folder. None for a stream."""
        if self.home is None or self.stream is not None:
            return None
        return Transaction(
            self.home,
            durable=self.options.durable,
            replace=self.replace,
            replaces_models=self.folder is not None,
            any_format=any_format,
        )

    def path(self, name: str) -> str:
        """Of a file in its folder, for a transaction."""
        return posixpath.join(self.inside, name)

    @property
    def whole_name(self) -> str:
        """The name of its file, if that is a single one."""
        return self.name if self.folder is None else self.model.file(self.format)

    def keep_source(self, source: Checkpoint, is_update: bool) -> None:
        """A source that lies in the folder stays, unless its very name is written.

        An update of the folder's model in its own format rewrites it, whatever its shards.
        """
        if not (self.folder and source.folder and relative_path(self.folder, source.folder) == "."):
            return
        head = os.path.basename(source.name.partition("::")[0])
        file, format = parse(head), self.format
        if (is_update and file and file.suffix in format.suffixes) or head == (
            self.model.index_file(format) if self.limit else self.model.file(format)
        ):
            return
        if file and file.is_model and file.model == self.model:
            self.kept_heads = [*self.kept_heads, file]
        self.kept |= {head, *(os.path.basename(each.name) for each in source.lineage.files)}

    def spool_folder(self) -> str | None:
        """A place for temporary data that is on the destination's disk."""
        if not isinstance(self.home, LocalFolder) or self.stream is not None:
            return None
        path = os.path.abspath(self.home.name)
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        return path
