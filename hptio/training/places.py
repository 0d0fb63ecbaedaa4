"""A `CheckpointManager`'s folder, on a disk or behind a URL."""

import os
from contextlib import closing

from hptio.storage.folder import LocalFolder, StorageOptions, writable_folder
from hptio.storage.publish.file import sync_folder
from hptio.storage.urls import is_url, writable_path


class Place:
    def __init__(self, folder: str | os.PathLike[str], options: StorageOptions) -> None:
        # The Hub and web servers would seem to hold no steps, and the run would start anew.
        path = writable_path(folder)
        self._path, self._options = path if is_url(path) else os.path.realpath(path), options
        self.folder = writable_folder(self._path, options)

    def address(self, name: str) -> str:
        """Of a file in it, for `save` and `load`."""
        # In a chain such as "dir://run::s3://bucket", the first path is the folder's.
        protocols, mark, rest = self._path.partition("://")
        path, link, outer = rest.partition("::")
        url = f"{protocols}://{os.path.join(path, name)}{link}{outer}"
        return url if mark else os.path.join(self._path, name)

    def move(self, names: list[str], subfolder: str) -> None:
        target = writable_folder(self.address(subfolder), self._options)
        target.create(durable=False)
        if isinstance(self.folder, LocalFolder):
            for name in names:
                os.replace(self.address(name), os.path.join(target.name, name))
            sync_folder(target.name)
            sync_folder(self._path)
            return
        # By way of this process, since file systems differ in whether they can copy or rename.
        for name in names:
            with closing(self.folder.open(name)) as source, target.new_file(name, True) as sink:
                sink.copy(source)
            self.folder.remove(name)
