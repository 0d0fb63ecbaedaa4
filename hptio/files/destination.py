"""Where a checkpoint goes: a file, a stream, or a model's folder."""

import errno
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Never

from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import MIB
from hptio.errors import FormatError
from hptio.files.bases import Footprint, linked_base
from hptio.files.model_folder import (
    check_rivals,
    model_files,
    new_model,
    present,
    with_fresh_names,
)
from hptio.files.splitting import model_name, shard_limit, split
from hptio.formats.common.content import Content
from hptio.formats.hpt.delta import check_matches
from hptio.formats.registry import HPT, choose
from hptio.runtime.workers import Workers
from hptio.storage.folder import Folder, LocalFolder, RemoteFolder, Src, StorageOptions
from hptio.storage.publish.file import Dest, Sink, is_stream, publish
from hptio.storage.remote import Store, store_at
from hptio.storage.remote.publishing import upload
from hptio.storage.source import Source
from hptio.storage.urls import is_url, writable_path


class _AcceptedError(Exception):
    """A format made its checks and began to write."""


class _Nowhere:
    def write(self, data: object) -> Never:
        raise _AcceptedError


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

    def __init__(
        self,
        dest: Dest,
        format: str | None,
        max_shard_size: int | str | None,
        durable: bool,
        storage_options: StorageOptions = None,
        base: Src | None = None,
    ) -> None:
        self._base, self._storage_options = base, storage_options
        self._store: Store | None = None
        self._path = path = writable_path(dest) if isinstance(dest, str | os.PathLike) else None
        if path and is_url(path):
            self._store, self._path = store_at(path, storage_options)
        self._dest, self._durable = dest if self._path is None else self._path, durable
        self.format = choose(self._dest, format)
        if base is not None and self.format is not HPT:
            raise FormatError(f"only hpt can be stored over a base, not {self.format.name}")
        self.limit = shard_limit(max_shard_size, self.format)
        #: Where its files will lie. None for a file object.
        self.home: Folder | None = None
        #: The same, if the destination is that folder and not one file in it.
        self.folder: Folder | None = None
        if path is None or self._path is None:
            if self.limit:
                raise ValueError("max_shard_size needs a folder to write to, not a stream")
            return
        asked = bool(self.limit) or path.endswith("/")
        if store := self._store:
            is_folder = _is_remote_folder(store, self._path, asked)
            self.home = RemoteFolder(
                store, self._path if is_folder else os.path.dirname(self._path)
            )
        else:
            is_folder = _is_folder(path, asked)
            self.home = LocalFolder(path if is_folder else os.path.dirname(path))
        self.folder = self.home if is_folder else None

    def replaced(self, companions: Iterable[str] = ()) -> list[str]:
        """The existing files that writing would replace or remove."""
        if self.folder is not None:
            names = model_files(self.folder) + sorted(set(companions) & set(present(self.folder)))
            return [os.path.join(self.folder.name, name) for name in names]
        path = self._path
        if path and self._store:
            return [self._store.name(path)] if self._store.kind(path) else []
        return [path] if path and os.path.lexists(path) and not is_stream(path) else []

    def _footprint(self) -> Footprint:
        names = model_files(self.folder) if self.folder else [os.path.basename(self._path or "")]
        return Footprint(self.home, names)

    def spare(self, base_files: Iterable[Source]) -> None:
        """Refuse to replace or remove a file that a delta needs."""
        self._footprint().spare(base_files)

    def opened_base(self) -> AbstractContextManager[BaseLink | None]:
        if self._base is None:
            return nullcontext()
        return linked_base(self._base, self._footprint(), self._storage_options)

    def spool_folder(self) -> str | None:
        """A place for temporary data that is on the destination's disk."""
        if self._path is None or self._store or (self.folder is None and is_stream(self._path)):
            return None
        path = os.path.abspath(self._path)
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        return path

    @contextmanager
    def single_file(self) -> Iterator[Sink]:
        name = model_name(self.format)
        if self.folder is not None:
            with (
                new_model(self.folder, [name], self.format, self._durable) as new_file,
                new_file(name) as sink,
            ):
                yield sink
        elif self._store and self._path:
            with upload(self._store, self._path) as sink:
                yield sink
        else:
            with publish(self._dest, durable=self._durable) as sink:
                yield sink

    def _files(self, content: Content) -> tuple[dict[str, Content], dict[str, Any]]:
        if self.folder is None:
            return {os.path.basename(self._path or "-"): content}, {}
        shards, index = split(content, self.format, self.limit)
        return with_fresh_names(shards, index) if self._store and index else (shards, index)

    def rehearse(self, content: Content) -> list[str]:
        """Raise and warn as `write` would before its first byte. Returns the files' names."""
        files, index = self._files(content)
        if self.folder is not None:
            check_rivals(self.folder, [*files, *index])
        with self.opened_base() as base:
            check_matches(content.root, base)
        for part in files.values():
            with suppress(_AcceptedError):
                self.format.write(part, Sink(_Nowhere()), Workers(1))
        return [*files, *index]

    def write(
        self, content: Content, workers: Workers, companions: Iterable[tuple[Folder, str]] = ()
    ) -> dict[str, int]:
        """Returns the sizes of the files that make up the checkpoint. `companions` are copied."""
        with nullcontext(content.base) if content.base else self.opened_base() as base:
            check_matches(content.root, base)
            return self._write(replace(content, base=base), workers, companions)

    def _write(
        self, content: Content, workers: Workers, companions: Iterable[tuple[Folder, str]]
    ) -> dict[str, int]:
        files, index = self._files(content)
        if self.folder is None:
            with self.single_file() as sink:
                self.format.write(content, sink, workers)
            return dict.fromkeys(files, sink.position)
        sizes, trailers = {}, {}
        with new_model(self.folder, [*files, *index], self.format, self._durable) as new_file:
            for origin, name in companions:
                with closing(origin.open(name)) as source, new_file(name) as sink:
                    for start in range(0, source.size, MIB):
                        sink.write(source.read(start, MIB))
            for name, part in files.items():
                with new_file(name) as sink:
                    trailers[name] = self.format.write(part, sink, workers).hex()
                sizes[name] = sink.position
            for name, fields in index.items():
                if self.format is HPT:
                    fields["trailers"] = trailers
                with new_file(name) as sink:
                    sink.write(json.dumps(fields, indent=2).encode() + b"\n")
                sizes[name] = sink.position
        return sizes
