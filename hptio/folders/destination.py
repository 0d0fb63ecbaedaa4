"""Where a checkpoint goes: a file, a stream, or a model's folder."""

import copy
import dataclasses
import errno
import os
from contextlib import suppress
from typing import cast

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.folders.bases import Footprint
from hptio.folders.in_use import bases_in_use
from hptio.folders.model_folder import Slot
from hptio.folders.names import ModelName, WeightsFile, parse
from hptio.folders.options import SaveOptions
from hptio.folders.splitting import shard_limit
from hptio.formats.registry import HPT, choose, refuse_foreign_suffix
from hptio.storage.folder import LocalFolder, RemoteFolder, Src, WritableFolder
from hptio.storage.publish.file import Dest, is_stream
from hptio.storage.relative import is_same_file, relative_path
from hptio.storage.remote import Store, store_at
from hptio.storage.urls import is_url, writable_path


def _is_folder(path: str, asked: bool) -> bool:
    if asked and os.path.exists(os.path.realpath(path)) and not os.path.isdir(path):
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
        #: In a folder: the model's name, its subfolder, and the files there that must stay.
        self.model, self.inside = ModelName(), ""
        self._spared: list[str] = []
        #: The folder's model, if the new one is made from it in another format.
        self.kept_source: WeightsFile | None = None
        path = named = writable_path(dest) if isinstance(dest, str | os.PathLike) else None
        store = None
        if path and is_url(path):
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
            self._locate(store, path, bool(self.limit) or named.endswith("/"))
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

    def for_model(self, model: ModelName, inside: str, base: Src | None) -> "Destination":
        """The place of one model, if this is a folder."""
        part = copy.copy(self)
        part.model, part.inside = model, inside
        part.options = dataclasses.replace(self.options, base=base)
        if self.folder and inside:
            part.home = part.folder = cast(WritableFolder, self.folder.at(inside))
        return part

    @property
    def slot(self) -> Slot:
        assert self.folder is not None
        return Slot(self.folder, self.model, self.format, self._spared)

    def spare(self, names: list[str]) -> None:
        self._spared = self._spared + names

    def spare_source(self, source: Checkpoint, is_update: bool) -> None:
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
        if is_update and file and file.is_model and file.model == self.model:
            self.kept_source = file
        files = source.lineage.files
        self.spare(
            [
                name
                for name in self.slot.earlier()
                if name == head or any(is_same_file(self.folder, name, each) for each in files)
            ]
        )

    def replaced(self) -> list[str]:
        """The existing files that writing would replace or remove."""
        if self.folder is not None:
            return [os.path.join(self.folder.name, name) for name in self.slot.earlier()]
        if self.home is None or self.stream is not None:
            return []
        if isinstance(self.home, RemoteFolder):
            store, path = self.home.store, self.home.store.join(self.home.path, self.name)
            return [store.name(path)] if store.kind(path) else []
        return [path] if os.path.lexists(path := os.path.join(self.home.name, self.name)) else []

    def footprint(self) -> Footprint:
        return Footprint(self.home, self.slot.earlier() if self.folder else [self.name])

    def spare_open_deltas(self) -> None:
        if needed := bases_in_use():
            self.footprint().spare(needed, "an open delta")

    def spool_folder(self) -> str | None:
        """A place for temporary data that is on the destination's disk."""
        if not isinstance(self.home, LocalFolder) or self.stream is not None:
            return None
        path = os.path.abspath(self.home.name)
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        return path
