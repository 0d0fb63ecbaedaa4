"""A `CheckpointManager`'s folder, on a disk or behind a URL."""

import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import groupby

from hptio.folders.transaction import Transaction
from hptio.storage import platform
from hptio.storage.folder import LocalFolder, StorageOptions, WritableFolder, writable_folder
from hptio.storage.urls import is_url, writable_path


class RunFolder:
    def __init__(self, folder: str | os.PathLike[str], options: StorageOptions) -> None:
        # The Hub and web servers would seem to hold no steps, and the run would start anew.
        path = writable_path(folder)
        self._path, self._options = path if is_url(path) else platform.resolve(path), options
        self.folder = writable_folder(self._path, options)

    def address(self, name: str) -> str:
        """Of a file in it, for `save` and `load`."""
        # In a chain such as "dir://run::s3://bucket", the first path is the folder's.
        protocols, mark, rest = self._path.partition("://")
        path, link, outer = rest.partition("::")
        url = f"{protocols}://{posixpath.join(path, name)}{link}{outer}"
        return url if mark else platform.join(self._path, name)

    def at(self, subfolder: str) -> "RunFolder":
        return RunFolder(self.address(subfolder), self._options)

    def paths(self, subfolders: re.Pattern[str]) -> list[str]:
        """Of its files, and at least of those in the subfolders whose names match."""
        with suppress(FileNotFoundError):
            if not isinstance(self.folder, LocalFolder):
                return self.folder.walk()
            paths, inner = self.folder.names(), os.listdir(self.folder.name)
            for inside in filter(subfolders.fullmatch, inner):
                paths += [f"{inside}/{name}" for name in self.names_in(inside)]
            return paths
        return []

    def names_in(self, subfolder: str) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.folder.at(subfolder).names()
        return []

    def remove(self, names: Iterable[str], subfolder: str = "") -> None:
        """Remove files, unless another needs them. A subfolder goes with its last file."""
        folder = self.folder.at(subfolder)
        with Transaction(folder, durable=False, replaces_models=False) as change:
            for name in names:
                change.remove(name)
        if subfolder and isinstance(folder, LocalFolder):
            with suppress(OSError):
                os.rmdir(folder.name)

    def copy(self, paths: Iterable[str], subfolder: str) -> None:
        """Durably, and in this order. Where there are hard links, it takes no room."""
        for inside, group in groupby(paths, posixpath.dirname):
            target = self.at(subfolder).folder.at(inside)
            target.create(durable=True)
            for path in group:
                self._copy_file(path, target)
            if isinstance(target, LocalFolder):
                platform.sync_folder(target.name)

    def _copy_file(self, path: str, target: WritableFolder) -> None:
        name = posixpath.basename(path)
        if isinstance(target, LocalFolder):
            with suppress(OSError):
                os.link(platform.resolve(self.address(path)), platform.join(target.name, name))
                return
        # By way of this process, since file systems differ in whether they can copy.
        with closing(self.folder.open(path)) as source, target.new_file(name, True) as sink:
            sink.copy(source)
