"""A folder of a repository. Files are fetched into the Hub's cache when they are opened."""

import errno
import os
import posixpath
from collections.abc import Iterable

from hptio.errors import warn
from hptio.storage.abc import Folder
from hptio.storage.hub.repo import Repo, missing
from hptio.storage.names import USUAL_WEIGHTS, content_of
from hptio.storage.source import Source, open_path
from hptio.storage.stored import Stored, stored_at


class HubFolder(Folder):
    def __init__(self, repo: Repo, path: str) -> None:
        self._repo, self._prefix = repo, f"{path}/" if path else ""
        self.name = repo.name + self._prefix

    def pinned(self, name: str) -> str:
        """The URL of a file, or of the folder, at this very commit."""
        return f"{self._repo.pinned}/{self._prefix}{name}".rstrip("/")

    def names(self) -> list[str]:
        # An API that is busy is not waited for, if the usual names find the weights.
        usual = list(filter(self.has, USUAL_WEIGHTS)) if self._repo.files is None else []
        paths = self._inside(self._repo.cached()) if usual else self.walk()
        return sorted({*usual, *(path for path in paths if "/" not in path)})

    def walk(self, complete: bool = False) -> list[str]:
        paths, is_complete = self.known(complete)
        if not is_complete:
            if not paths or (complete and not self._repo.wants_cache):
                raise ConnectionError(
                    f"{self.name} cannot be listed: {self._repo.failure}. Try again"
                    + ", or set HF_HUB_OFFLINE=1 to take only its files in the cache" * bool(paths)
                )
            warn(f"{self.name} cannot be listed, so only its files in the cache are used")
        return paths

    def known(self, complete: bool = False) -> tuple[list[str], bool]:
        """The listing, or without one the files in the cache, and whether that is all of them."""
        files = self._repo.list_files()
        return self._inside(files or self._repo.cached(), complete), files is not None

    def _inside(self, paths: Iterable[str], complete: bool = False) -> list[str]:
        inside = (
            path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)
        )
        return content_of(self.name, inside, complete)

    def has(self, name: str) -> bool:
        return self._repo.has(posixpath.normpath(self._prefix + name))

    def stored(self, name: str) -> Stored | None:
        return stored_at(self._repo.snapshot / self._prefix / name)

    def open(self, name: str) -> Source:
        path = posixpath.normpath(self._prefix + name)
        if self._repo.has_folder(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name + name)
        source = open_path(self._repo.fetch(path))
        source.name = self.name + name
        return source

    def at(self, relative: str) -> Folder:
        path = posixpath.normpath(posixpath.join(self._prefix, relative))
        if path.partition("/")[0] in ("..", ""):
            return super().at(relative)
        return HubFolder(self._repo, "" if path == "." else path)

    def download(self, name: str | None) -> str:
        """The local path of a file, or of the folder with all of its files."""
        if name:
            return self._repo.fetch(self._prefix + name)
        if not (paths := self.walk(complete=True)):
            raise missing(self.name)
        for path in paths:
            self._repo.fetch(self._prefix + path)
        return str(self._repo.snapshot / self._prefix)
