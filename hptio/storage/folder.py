"""Places that hold files side by side: weights, their shards and `config.json`."""

import errno
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import IO, Any, NamedTuple, TypeAlias

from hptio.errors import warn
from hptio.runtime.extras import require
from hptio.storage.publish.file import Sink, publish
from hptio.storage.publish.folder import make_folders
from hptio.storage.remote import Store, store_at
from hptio.storage.remote.publishing import upload
from hptio.storage.source import BytesSource, Source, open_path, open_stream
from hptio.storage.urls import as_path, is_url

Src: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_HUB_URL = re.compile(
    r"hf://(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<file>.*))?"
)
# Only once the listing shows no safetensors, or cannot be had: they are large to fetch in vain.
_TORCH_NAMES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class Folder(ABC):
    name: str

    @abstractmethod
    def names(self) -> list[str]:
        """The files directly inside. Where listing is slow, the usual weights may stand for all."""

    def all_names(self) -> list[str]:
        return self.names()

    @abstractmethod
    def open(self, name: str) -> Source:
        """Raises `FileNotFoundError`."""

    def at(self, relative: str) -> "Folder":
        """Another folder of the same file system. `relative` is a path, whatever it looks like."""
        raise FileNotFoundError(errno.ENOENT, f"{relative!r} cannot be reached from it", self.name)


class WritableFolder(Folder):
    @abstractmethod
    def create(self, durable: bool) -> None: ...

    @abstractmethod
    def new_file(self, name: str, durable: bool) -> AbstractContextManager[Sink]:
        """A sink whose content takes the place of the file on a clean exit."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """A file that is gone already is no error."""


class LocalFolder(WritableFolder):
    def __init__(self, path: str) -> None:
        self.name = path

    def names(self) -> list[str]:
        with os.scandir(self.name or ".") as entries:
            return sorted(entry.name for entry in entries if not entry.is_dir())

    def open(self, name: str) -> Source:
        return open_path(os.path.join(self.name, name))

    def at(self, relative: str) -> Folder:
        return LocalFolder(os.path.join(self.name, relative))

    def create(self, durable: bool) -> None:
        make_folders(os.path.abspath(self.name), durable)

    def new_file(self, name: str, durable: bool) -> AbstractContextManager[Sink]:
        return publish(os.path.join(self.name, name), durable=durable)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self.name, name))


class RemoteFolder(WritableFolder):
    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path, self.name = store, path, store.name(path)

    def names(self) -> list[str]:
        return self.store.names(self.path)

    def open(self, name: str) -> Source:
        return self.store.open(self.store.join(self.path, name))

    def at(self, relative: str) -> Folder:
        return RemoteFolder(self.store, self.store.join(self.path, relative))

    def create(self, durable: bool) -> None:
        self.store.make_folder(self.path)

    def new_file(self, name: str, durable: bool) -> AbstractContextManager[Sink]:
        return upload(self.store, self.store.join(self.path, name))

    def remove(self, name: str) -> None:
        self.store.remove(self.store.join(self.path, name))


class HubFolder(Folder):
    """A folder of a model on the Hugging Face Hub. Files are fetched into its cache when opened."""

    def __init__(self, repo: str, revision: str | None, subfolder: str) -> None:
        self._hub = require("huggingface_hub", "hub")
        self._repo, self._revision = repo, revision
        self._prefix = f"{subfolder}/" if subfolder else ""
        self.name = f"hf://{repo}{f'@{revision}' if revision else ''}/{self._prefix}"

    def names(self) -> list[str]:
        # Asking for the usual names first also works offline, from the cache.
        for usual in ("model.safetensors", "model.safetensors.index.json"):
            try:
                self._fetch(usual)
            except FileNotFoundError:
                continue
            return [usual]
        try:
            return self._listing()
        except Exception:  # Offline, the type depends on the HTTP library.
            if files := [name for name in _TORCH_NAMES if self._is_cached(name)]:
                return files
            raise

    def all_names(self) -> list[str]:
        try:
            return self._listing()
        except Exception:
            cached = os.path.dirname(self._fetch(self.names()[0]))
            warn(f"{self.name} cannot be listed, so only its files in the cache are used")
            return LocalFolder(cached).names()

    def _listing(self) -> list[str]:
        files = self._hub.list_repo_files(self._repo, revision=self._revision)
        inside = (
            file.removeprefix(self._prefix) for file in files if file.startswith(self._prefix)
        )
        return sorted(name for name in inside if "/" not in name)

    def open(self, name: str) -> Source:
        source = open_path(self._fetch(name))
        source.name = self.name + name
        return source

    def at(self, relative: str) -> Folder:
        path = posixpath.normpath(self._prefix + relative)
        if path.partition("/")[0] in ("..", ""):
            return super().at(relative)
        return HubFolder(self._repo, self._revision, "" if path == "." else path)

    def _is_cached(self, name: str) -> bool:
        path = self._hub.try_to_load_from_cache(
            self._repo, self._prefix + name, revision=self._revision
        )
        return isinstance(path, str)

    def _fetch(self, name: str) -> str:
        try:
            return str(
                self._hub.hf_hub_download(self._repo, self._prefix + name, revision=self._revision)
            )
        except self._hub.errors.RemoteEntryNotFoundError as error:
            raise FileNotFoundError(
                errno.ENOENT, os.strerror(errno.ENOENT), self.name + name
            ) from error


class Location(NamedTuple):
    """A file, a folder, or a file and the folder that it was named in."""

    source: Source | None
    folder: Folder | None


def _hub_parts(url: str) -> tuple[str, str | None, str, str]:
    """The repository, the revision, the subfolder, and the file if one is named."""
    match = _HUB_URL.fullmatch(url)
    if not match:
        raise ValueError(f"expected hf://org/name[@revision][/file], found {url!r}")
    subfolder, _, file = (match["file"] or "").rpartition("/")
    if "." not in file:
        subfolder, file = (match["file"] or "").rstrip("/"), ""
    return match["repo"], match["revision"], subfolder, file


def names_a_folder(src: Src, storage_options: StorageOptions = None) -> bool:
    if not isinstance(src, str | os.PathLike):
        return False
    path = as_path(src)
    if path.startswith("hf://"):
        return not _hub_parts(path)[-1]
    if is_url(path):
        store, path = store_at(path, storage_options)
        return store.kind(path) == "directory"
    return os.path.isdir(path)


def locate(src: Src, storage_options: StorageOptions = None) -> Location:
    if isinstance(src, bytes | bytearray | memoryview):
        return Location(BytesSource(src), None)
    if not isinstance(src, str | os.PathLike):
        return Location(open_stream(src), None)
    path = as_path(src)
    if path.startswith("hf://"):
        repo, revision, subfolder, file = _hub_parts(path)
        folder = HubFolder(repo, revision, subfolder)
        return Location(folder.open(file) if file else None, folder)
    if is_url(path):
        store, path = store_at(path, storage_options)
        with suppress(IsADirectoryError):
            return Location(store.open(path), RemoteFolder(store, posixpath.dirname(path)))
        return Location(None, RemoteFolder(store, path))
    if os.path.isdir(path):
        return Location(None, LocalFolder(path))
    # Links are left unresolved: in a Hub cache, the siblings lie beside the link.
    return Location(open_path(path), LocalFolder(os.path.dirname(path)))


def writable_folder(path: str, options: StorageOptions) -> WritableFolder:
    return RemoteFolder(*store_at(path, options)) if is_url(path) else LocalFolder(path)
