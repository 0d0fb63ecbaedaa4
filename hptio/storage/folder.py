"""Folders on a local disk or at a URL, behind one interface. The Hub's are in `hub`."""

from __future__ import annotations

import errno
import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias

from hptio.storage import platform
from hptio.storage.listing import leads_to_folder, scan
from hptio.storage.names import JOURNAL, safe_paths
from hptio.storage.publish.file import publish
from hptio.storage.publish.folder import finish_pending_commit, make_folders
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import Source, open_path
from hptio.storage.stored import StoreAddress, is_file, stored_at


class Folder(ABC):
    """Files that lie side by side, such as weights, their shards and `config.json`."""

    #: Its path or URL.
    name: str

    @abstractmethod
    def names(self) -> list[str]:
        """The files directly inside. On a server without a listing, those with the usual names."""

    @abstractmethod
    def walk(self, complete: bool = False) -> list[str]:
        """The sorted relative paths of the files at any depth, without version control's and ours.

        A web server has no listing, and gives only the usual names. With `complete`, any other
        reason to leave a file out is an error.
        """

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether there is a file of this name. Nothing is downloaded or listed."""

    @abstractmethod
    def open(self, name: str) -> Source:
        """Open a file, or raise `FileNotFoundError`."""

    def stored(self, name: str) -> StoreAddress | None:
        """The object that a file stands for, if the file is a link into a store."""
        return None

    def at(self, relative: str) -> Folder:
        """Another folder of the same file system. `relative` is never taken for a URL."""
        raise FileNotFoundError(errno.ENOENT, f"{relative!r} cannot be reached from it", self.name)


class WritableFolder(Folder):
    """A folder in which single files can be written and removed."""

    @abstractmethod
    def at(self, relative: str) -> WritableFolder: ...

    @abstractmethod
    def create(self, durable: bool) -> None:
        """Make the folder and its parents, unless they exist."""

    @abstractmethod
    def new_file(
        self, name: str, durable: bool, replace: bool = True
    ) -> AbstractContextManager[Sink]:
        """A sink whose content takes the place of the file on a clean exit.

        Without `replace`, a file that is there by then stays, and raises `FileExistsError`.
        """

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file. One that is gone already is no error."""


if TYPE_CHECKING:
    from hptio.storage.remote import Backend


class FileIn(NamedTuple):
    """A file at any depth of a `Folder`, or with an empty path that folder itself."""

    folder: Folder
    path: str


#: Whatever can be read from.
Src: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | FileIn
StorageOptions: TypeAlias = Mapping[str, Any] | None


class LocalFolder(WritableFolder):
    """A folder on a local disk. Listing it first finishes a commit that was interrupted."""

    def __init__(self, path: str) -> None:
        self.name = path

    def path(self, relative: str) -> str:
        """The local path of an entry at any depth. The name of a drive or a device is refused."""
        if fault := platform.name_fault(relative):
            raise FileNotFoundError(
                errno.ENOENT, f"{relative!r:.200} is not there: {fault}", self.name
            )
        return platform.join(self.name, relative)

    def names(self) -> list[str]:
        finish_pending_commit(self.name)
        with os.scandir(self.name or ".") as entries:
            return sorted(entry.name for entry in entries if not leads_to_folder(entry))

    def walk(self, complete: bool = False) -> list[str]:
        return sorted(scan(self.name, lambda path, is_inside: is_inside or is_file(path)).files)

    def has(self, name: str) -> bool:
        return not platform.name_fault(name) and is_file(self.path(name))

    def stored(self, name: str) -> StoreAddress | None:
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
    """A folder, or a prefix of keys, at one of fsspec's URLs."""

    def __init__(self, backend: Backend, path: str) -> None:
        self.backend, self.path, self.name = backend, path, backend.name(path)

    def key(self, relative: str) -> str:
        """The backend's path for an entry at any depth."""
        return self.backend.join(self.path, relative)

    def names(self) -> list[str]:
        names = self.backend.names(self.path)
        return self.backend.names(self.path) if self._finish_commits(names) else names

    def walk(self, complete: bool = False) -> list[str]:
        paths = self.backend.walk(self.path)
        if self._finish_commits(paths):
            paths = self.backend.walk(self.path)
        return safe_paths(self.name, paths, complete)

    def _finish_commits(self, paths: list[str]) -> bool:
        """Finish the interrupted commits that a listing shows. Returns whether there were any."""
        from hptio.storage.remote.publishing import finish_remote_commit

        folders = [inside for inside, name in map(posixpath.split, paths) if name == JOURNAL]
        finished = [finish_remote_commit(self.backend, self.key(each)) for each in folders]
        return any(finished)

    def has(self, name: str) -> bool:
        return self.backend.has(self.key(name))

    def open(self, name: str) -> Source:
        return self.backend.open(self.key(name))

    def at(self, relative: str) -> RemoteFolder:
        return RemoteFolder(self.backend, self.key(relative)) if relative else self

    def create(self, durable: bool) -> None:
        self.backend.make_folder(self.path)

    def new_file(
        self, name: str, durable: bool, replace: bool = True
    ) -> AbstractContextManager[Sink]:
        from hptio.storage.remote.publishing import upload

        return upload(self.backend, self.key(name), replace=replace)

    def remove(self, name: str) -> None:
        self.backend.remove(self.key(name))


class Location(NamedTuple):
    """An open file with the folder that it lies in, or only one of the two."""

    source: Source | None
    folder: Folder | None
