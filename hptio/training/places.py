"""What a `CheckpointManager` does to its folder, on a disk or behind a URL."""

import os
from abc import ABC, abstractmethod
from contextlib import closing, suppress

from hptio.checkpoint.ranges import TASK_BYTES
from hptio.storage.folder import Folder, LocalFolder, RemoteFolder, StorageOptions
from hptio.storage.publish.file import sync_folder
from hptio.storage.publish.folder import make_folders
from hptio.storage.remote import store_at
from hptio.storage.remote.publishing import upload
from hptio.storage.urls import is_url, writable_path


class Place(ABC):
    folder: Folder

    @abstractmethod
    def address(self, name: str) -> str:
        """Of a file in it, for `save` and `load`."""

    @abstractmethod
    def create(self) -> None: ...

    @abstractmethod
    def remove(self, name: str) -> None:
        """A file that is gone already is no error."""

    @abstractmethod
    def move(self, names: list[str], subfolder: str) -> None: ...


class _Local(Place):
    def __init__(self, path: str) -> None:
        self._path = os.path.realpath(path)
        self.folder = LocalFolder(self._path)

    def address(self, name: str) -> str:
        return os.path.join(self._path, name)

    def create(self) -> None:
        make_folders(self._path, durable=True)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.address(name))

    def move(self, names: list[str], subfolder: str) -> None:
        target = self.address(subfolder)
        os.makedirs(target, exist_ok=True)
        for name in names:
            os.replace(self.address(name), os.path.join(target, name))
        sync_folder(target)
        sync_folder(self._path)


class _Remote(Place):
    def __init__(self, url: str, options: StorageOptions) -> None:
        self._url = url
        self._store, self._path = store_at(url, options)
        self.folder = RemoteFolder(self._store, self._path)

    def address(self, name: str) -> str:
        # In a chain such as "dir://run::s3://bucket", the first path is the folder's.
        protocols, _, rest = self._url.partition("://")
        path, link, outer = rest.partition("::")
        return f"{protocols}://{os.path.join(path, name)}{link}{outer}"

    def create(self) -> None:
        self._store.make_folder(self._path)

    def remove(self, name: str) -> None:
        self._store.remove(self._store.join(self._path, name))

    def move(self, names: list[str], subfolder: str) -> None:
        """By way of this process, since file systems differ in whether they can copy or rename."""
        store = self._store
        store.make_folder(target := store.join(self._path, subfolder))
        for name in names:
            with (
                closing(self.folder.open(name)) as source,
                upload(store, store.join(target, name)) as sink,
            ):
                for start in range(0, source.size, TASK_BYTES):
                    sink.write(source.read(start, TASK_BYTES))
            self.remove(name)


def place_at(folder: str | os.PathLike[str], options: StorageOptions) -> Place:
    # The Hub and web servers would seem to hold no steps, and the run would start anew.
    path = writable_path(folder)
    return _Remote(path, options) if is_url(path) else _Local(path)
