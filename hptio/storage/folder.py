"""Places that hold files side by side: weights, their shards and `config.json`."""

from __future__ import annotations

import errno
import os
import posixpath
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias

from hptio.storage import platform
from hptio.storage.abc import Folder, WritableFolder
from hptio.storage.hub import is_repo_url, on_hub
from hptio.storage.listing import leads_to_folder, scan
from hptio.storage.names import JOURNAL, content_of
from hptio.storage.publish.file import Sink, publish
from hptio.storage.publish.folder import make_folders
from hptio.storage.publish.journal import settle
from hptio.storage.source import BytesSource, Source, open_path, open_stream
from hptio.storage.stored import Stored, is_file, is_folder, stored_at
from hptio.storage.urls import as_path, is_url

if TYPE_CHECKING:
    from hptio.storage.remote import Store

__all__ = [
    "FileIn",
    "Folder",
    "LocalFolder",
    "Location",
    "RemoteFolder",
    "Src",
    "StorageOptions",
    "WritableFolder",
    "folder_at",
    "locate",
    "writable_folder",
]


class FileIn(NamedTuple):
    """A file at any depth of a folder that has been found already, or with no path that folder."""

    folder: Folder
    path: str


Src: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | FileIn
StorageOptions: TypeAlias = Mapping[str, Any] | None


class LocalFolder(WritableFolder):
    def __init__(self, path: str) -> None:
        self.name = path

    def path(self, relative: str) -> str:
        """Of an entry at any depth. A file may have named it, so it is no drive or device."""
        if fault := platform.name_fault(relative):
            raise FileNotFoundError(
                errno.ENOENT, f"{relative!r:.200} is not there: {fault}", self.name
            )
        return platform.join(self.name, relative)

    def names(self) -> list[str]:
        settle(self.name)
        with os.scandir(self.name or ".") as entries:
            return sorted(entry.name for entry in entries if not leads_to_folder(entry))

    def walk(self, complete: bool = False) -> list[str]:
        return sorted(scan(self.name, lambda path, is_inside: is_inside or is_file(path)).files)

    def has(self, name: str) -> bool:
        return not platform.name_fault(name) and is_file(self.path(name))

    def stored(self, name: str) -> Stored | None:
        return stored_at(platform.join(self.name, name))

    def open(self, name: str) -> Source:
        return open_path(self.path(name))

    def at(self, relative: str) -> LocalFolder:
        return LocalFolder(self.path(relative)) if relative else self

    def create(self, durable: bool) -> None:
        make_folders(os.path.abspath(self.name), durable)

    def new_file(
        self, name: str, durable: bool, replace: bool = True
    ) -> AbstractContextManager[Sink]:
        return publish(platform.join(self.name, name), durable=durable, replace=replace)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            platform.remove(self.path(name))


class RemoteFolder(WritableFolder):
    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path, self.name = store, path, store.name(path)

    def names(self) -> list[str]:
        names = self.store.names(self.path)
        return self.store.names(self.path) if self._settle(names) else names

    def walk(self, complete: bool = False) -> list[str]:
        paths = self.store.walk(self.path)
        paths = self.store.walk(self.path) if self._settle(paths) else paths
        return content_of(self.name, paths, complete)

    def _settle(self, paths: list[str]) -> bool:
        """Finish the interrupted writes that a listing shows. Returns whether there were any."""
        from hptio.storage.remote.publishing import resume

        found = [inside for inside, name in map(posixpath.split, paths) if name == JOURNAL]
        return sum(resume(self.store, self.store.join(self.path, each)) for each in found) > 0

    def has(self, name: str) -> bool:
        return self.store.has(self.store.join(self.path, name))

    def open(self, name: str) -> Source:
        return self.store.open(self.store.join(self.path, name))

    def at(self, relative: str) -> RemoteFolder:
        return RemoteFolder(self.store, self.store.join(self.path, relative)) if relative else self

    def create(self, durable: bool) -> None:
        self.store.make_folder(self.path)

    def new_file(
        self, name: str, durable: bool, replace: bool = True
    ) -> AbstractContextManager[Sink]:
        from hptio.storage.remote.publishing import upload

        return upload(self.store, self.store.join(self.path, name), replace=replace)

    def remove(self, name: str) -> None:
        self.store.remove(self.store.join(self.path, name))


class Location(NamedTuple):
    """A file, a folder, or a file and the folder that it was named in."""

    source: Source | None
    folder: Folder | None


def folder_at(src: Src, storage_options: StorageOptions = None) -> Folder | None:
    """None if `src` names no folder. No file is opened."""
    if not isinstance(src, str | os.PathLike):
        return None
    path = as_path(src)
    if is_repo_url(path):
        folder, file = on_hub(path, storage_options)
        return None if file else folder
    if is_url(path):
        from hptio.storage.remote import HttpStore, store_at

        store, path = store_at(path, storage_options)
        if isinstance(store, HttpStore) and not path.endswith("/"):
            return None
        with suppress(PermissionError):
            return RemoteFolder(store, path) if store.kind(path) == "directory" else None
        return None
    return LocalFolder(path) if is_folder(path) else None


def locate(src: Src, storage_options: StorageOptions = None) -> Location:
    if isinstance(src, FileIn):
        inside, name = posixpath.split(src.path)
        home = src.folder.at(inside)
        return Location(home.open(name) if name else None, home)
    if isinstance(src, bytes | bytearray | memoryview):
        return Location(BytesSource(src), None)
    if not isinstance(src, str | os.PathLike):
        return Location(open_stream(src), None)
    path = as_path(src)
    if is_repo_url(path):
        folder, file = on_hub(path, storage_options)
        return Location(folder.open(file) if file else None, folder)
    if is_url(path):
        from hptio.storage.remote import store_at

        store, path = store_at(path, storage_options)
        with suppress(IsADirectoryError):
            return Location(store.open(path), RemoteFolder(store, posixpath.dirname(path)))
        return Location(None, RemoteFolder(store, path))
    if not (stored := stored_at(path)) and os.path.isdir(path):
        return Location(None, LocalFolder(path))
    if stored and not stored.link:  # Nothing lies beside it in a store's view.
        return Location(open_path(path), None)
    settle(parent := os.path.dirname(path))
    # Links are left unresolved: in a Hub cache, the siblings lie beside the link.
    return Location(open_path(path), LocalFolder(parent))


def writable_folder(path: str, options: StorageOptions) -> WritableFolder:
    if not is_url(path):
        return LocalFolder(path)
    from hptio.storage.remote import store_at

    return RemoteFolder(*store_at(path, options))
