"""A `CheckpointManager`'s folder, on a disk or behind a URL."""

import os
import posixpath
from contextlib import closing, suppress

from hptio.storage import platform
from hptio.storage.folder import LocalFolder, StorageOptions, writable_folder
from hptio.storage.urls import is_url, writable_path


class Place:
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

    def at(self, subfolder: str) -> "Place":
        return Place(self.address(subfolder), self._options)

    def copy(self, names: list[str], subfolder: str) -> None:
        """Durably. Where there are hard links, it takes no room."""
        target = self.at(subfolder).folder
        target.create(durable=True)
        is_local = isinstance(self.folder, LocalFolder)
        for name in names:
            if is_local:
                with suppress(OSError):
                    os.link(platform.resolve(self.address(name)), platform.join(target.name, name))
                    continue
            # By way of this process, since file systems differ in whether they can copy.
            with closing(self.folder.open(name)) as source, target.new_file(name, True) as sink:
                sink.copy(source)
        if is_local:
            platform.sync_folder(target.name)
