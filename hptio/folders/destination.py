"""Where a checkpoint goes: to a file, a stream, or a model's folder."""

from __future__ import annotations

import copy
import dataclasses
import errno
import os
import posixpath
import re
import stat
from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.folders.names import ModelName, WeightsFile, parse_name
from hptio.folders.options import SaveOptions
from hptio.folders.transaction import SingleFileTransaction, Transaction
from hptio.formats.registry import (
    HPT,
    SAFETENSORS,
    TORCH,
    Format,
    choose_format,
    refuse_foreign_suffix,
)
from hptio.storage import platform
from hptio.storage.access import Access
from hptio.storage.folder import LocalFolder, RemoteFolder, Src, WritableFolder
from hptio.storage.locating import relative_path
from hptio.storage.publish.file import Dest
from hptio.storage.stored import exists, status_if_any
from hptio.storage.urls import is_url, writable_path

if TYPE_CHECKING:
    from hptio.storage.remote import Backend


_NOT_A_FOLDER = "expected a folder, found a file"
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def _shard_limit(size: int | str | None, format: Format) -> int | None:
    """The most bytes in a shard, from a number or a text such as "5GB" or "500MiB"."""
    if size is None:
        return None
    if format not in (HPT, SAFETENSORS, TORCH):
        raise FormatError(f"{format.name} is never sharded; hpt, safetensors and torch can be")
    limit = 0
    if match := _SIZE.fullmatch(str(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        limit = int(Fraction(number) * (1024 if binary else 1000) ** power)
    if limit < 1:
        raise ValueError(f"max_shard_size must be a size such as '5GB' or '500MiB', not {size!r}")
    return limit


class Destination:
    """The place, the format and the options of one save.

    It is made before any work is done, so that a wrong option fails at once.
    """

    def __init__(self, dest: Dest, options: SaveOptions, replace: bool = True) -> None:
        self.options, self.replace = options, replace
        #: In a folder: the model's name and its subfolder.
        self.model, self.inside = ModelName(), ""
        #: The files there that the new model is made from, and that are to stay.
        self.kept: set[str] = set()
        #: The entry files in `kept` that hold this very model in another format.
        self.kept_entry_files: list[WeightsFile] = []
        #: The new files are no more readable than these.
        self.limits: list[Access] = []
        path = named = writable_path(dest) if isinstance(dest, str | os.PathLike) else None
        backend = None
        if path and is_url(path):
            from hptio.storage.remote import backend_at

            backend, path = backend_at(path, options.storage_options)
        self.format = choose_format(dest if path is None else path, options.format)
        if options.base is not None and self.format is not HPT:
            raise FormatError(f"only hpt can be stored over a base, not {self.format.name}")
        #: The most bytes in a shard, if there are to be shards.
        self.limit = _shard_limit(options.max_shard_size, self.format)
        #: A file object, a pipe or a device, which is written to instead of being replaced.
        self.stream: Dest | None = dest
        #: Where its files will lie. None for a file object.
        self.home: WritableFolder | None = None
        #: The same, if the destination is that folder and not one file in it.
        self.folder: WritableFolder | None = None
        #: The file's name, if the destination is one file.
        self.name = os.path.basename(path or "-")
        if named is not None and path is not None:
            wants_folder = bool(self.limit) or named.endswith(platform.SEPARATORS)
            if backend:
                self._locate_remote(backend, path, wants_folder)
            else:
                self._locate_local(path, wants_folder)
        elif self.limit:
            raise ValueError("max_shard_size needs a folder to write to, not a stream")
        if options.format is None and self.folder is None:
            refuse_foreign_suffix(dest if path is None else path)

    def _locate_local(self, path: str, wants_folder: bool) -> None:
        status = status_if_any(path)
        is_folder = status is not None and stat.S_ISDIR(status.st_mode)
        if wants_folder and not is_folder and exists(platform.resolve(path)):
            raise NotADirectoryError(errno.ENOTDIR, _NOT_A_FOLDER, path)
        if wants_folder or is_folder:
            self.home = self.folder = LocalFolder(path)
            self.stream = None
        else:
            self.home = LocalFolder(os.path.dirname(path))
            self.stream = path if platform.is_stream(path, status) else None

    def _locate_remote(self, backend: Backend, path: str, wants_folder: bool) -> None:
        kind, self.stream = None, None
        with suppress(PermissionError):  # Whoever may write need not be allowed to look.
            kind = backend.kind(path)
        if wants_folder and kind == "file":
            raise NotADirectoryError(errno.ENOTDIR, _NOT_A_FOLDER, backend.name(path))
        if wants_folder or kind == "directory":
            self.home = self.folder = RemoteFolder(backend, path)
        else:
            self.home = RemoteFolder(backend, os.path.dirname(path))

    def for_model(self, model: ModelName, inside: str, base: Src | None) -> Destination:
        """The destination of one model of a tree, by its name and its subfolder."""
        part = copy.copy(self)
        part.model, part.kept, part.limits = model, set(), []
        part.options = dataclasses.replace(self.options, base=base)
        if self.folder and inside:
            part.inside = inside
            part.home = part.folder = self.folder.at(inside)
        return part

    def transaction(self, any_format: bool = False) -> Transaction | None:
        """A new transaction for writing here. None for a stream."""
        if self.home is None or self.stream is not None:
            return None
        durable = self.options.durable
        if self.folder is None:
            return SingleFileTransaction(self.home, durable=durable, replace=self.replace)
        return Transaction(self.home, durable=durable, replace=self.replace, any_format=any_format)

    def path(self, name: str) -> str:
        """The path in the transaction of one of this model's files."""
        return posixpath.join(self.inside, name)

    @property
    def whole_name(self) -> str:
        """The name of the model's file, if it is not sharded."""
        return self.name if self.folder is None else self.model.file(self.format)

    def keep_source(self, source: Checkpoint, is_update: bool) -> None:
        """Keep the files of a source that lies in the folder, unless its very name is written.

        An update of the folder's model in its own format rewrites it, whatever its shards.
        """
        if not (self.folder and source.folder and relative_path(self.folder, source.folder) == "."):
            return
        entry_file = os.path.basename(source.name.partition("::")[0])
        file, format = parse_name(entry_file), self.format
        written = self.model.index_file(format) if self.limit else self.model.file(format)
        if entry_file == written or (is_update and file and file.suffix in format.suffixes):
            return
        if file and file.is_model and file.model == self.model:
            self.kept_entry_files = [*self.kept_entry_files, file]
        self.kept |= {
            entry_file,
            *(os.path.basename(each.name) for each in source.dependencies.files),
        }

    def spool_folder(self) -> str | None:
        """A folder for temporary data that is on the destination's disk, if that is local."""
        if not isinstance(self.home, LocalFolder) or self.stream is not None:
            return None
        path = os.path.abspath(self.home.name)
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        return path
