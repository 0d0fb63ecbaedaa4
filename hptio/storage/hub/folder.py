"""A folder of a repository. Files are fetched into the Hub's cache when they are opened."""

import errno
import os
import posixpath
import re
from collections.abc import Iterable

from hptio.errors import warn
from hptio.storage.abc import Folder
from hptio.storage.hub.repo import Repo, missing
from hptio.storage.names import USUAL_WEIGHTS, content_of, forms_of
from hptio.storage.source import Source, open_path

# As in transformers, the first of these hides other weights, such as a consolidated copy.
_MAIN_WEIGHTS = forms_of("model.safetensors")
_MAIN_SHARD = re.compile(r"model[\w.-]*-\d+-of-\d+\.safetensors(\.hpt)?")


class HubFolder(Folder):
    def __init__(self, repo: Repo, path: str) -> None:
        self._repo, self._prefix = repo, f"{path}/" if path else ""
        self.name = repo.name + self._prefix

    def names(self) -> list[str]:
        main = next(filter(self.has, _MAIN_WEIGHTS), None)
        if main and main.endswith(".json"):
            known = self._inside(self._repo.files or self._repo.cached())
            return [*filter(_MAIN_SHARD.fullmatch, known), main]
        if main:
            return [main]
        if self._repo.list_files() is None:
            if found := sorted(filter(self.has, forms_of("pytorch_model.bin"))):
                return found
            if found := sorted(filter(self.has, USUAL_WEIGHTS)):
                warn(f"{self.name} cannot be listed, so {found[0]} is taken for its weights")
                return found
        return self.all_names()

    def all_names(self) -> list[str]:
        return [path for path in self.walk() if "/" not in path]

    def walk(self) -> list[str]:
        if (files := self._repo.list_files()) is not None:
            return self._inside(files)
        if not (cached := self._inside(self._repo.cached())):
            raise ConnectionError(
                f"{self.name} cannot be listed, and the cache has none of it: {self._repo.failure}"
            )
        warn(f"{self.name} cannot be listed, so only its files in the cache are used")
        return cached

    def known(self) -> tuple[list[str], bool]:
        """The listing, or without one the files in the cache, and whether that is all of them."""
        files = self._repo.list_files()
        return self._inside(files or self._repo.cached()), files is not None

    def _inside(self, paths: Iterable[str]) -> list[str]:
        start = len(self._prefix)
        return content_of(self.name, (p[start:] for p in paths if p.startswith(self._prefix)))

    def has(self, name: str) -> bool:
        return self._repo.has(posixpath.normpath(self._prefix + name))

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
        if not (paths := self.walk()):
            raise missing(self.name)
        for path in paths:
            self._repo.fetch(self._prefix + path)
        return str(self._repo.snapshot / self._prefix)
