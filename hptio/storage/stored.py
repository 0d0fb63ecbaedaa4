"""Stored files: those that `hptio store` has replaced by links to `<store>/view/<sha256>/<name>`.

Such a link leads nowhere unless the store is mounted, but hptio always treats it as the file that
it replaced. `open_path` gives that file's bytes, and the functions here stand in for those of `os`.
"""

import importlib
import os
import re
from typing import Any, NamedTuple

from hptio.errors import CorruptError, FormatError
from hptio.storage import platform

_IN_VIEW = re.compile(r"(.*/)?view/([0-9a-f]{64})/[^/]+", re.DOTALL)
_OBJECT = re.compile(r"[0-9a-f]{64}\.hpt")
MOST_LINKS = 40
#: The lock file of a store, which also marks a folder as one.
STORE_LOCK = "hptio-store.lock"


class LostObjectError(CorruptError, OSError):
    """A stored file's object is gone or does not open. This differs from an absent file."""


class StoreAddress(NamedTuple):
    """The store and the object in it that a path stands for."""

    root: str
    sha256: str
    #: The last link on the way, which took the file's place. None for a path inside the view.
    link: str | None = None

    @property
    def object(self) -> str:
        """The path of the packed file that holds the bytes."""
        return platform.join(self.root, "objects", f"{self.sha256}.hpt")


def stored_at(path: str | os.PathLike[str]) -> StoreAddress | None:
    """The object that a path stands for, or None if its links do not lead into a store's view."""
    path, link = os.fsdecode(path), None
    for _ in range(MOST_LINKS):
        if "view/" in path and (match := _IN_VIEW.fullmatch(path)):
            root = match[1] or "."
            # Another program's folder may have such names. A store on an absent disk has nothing.
            if os.path.isdir(platform.join(root, "objects")) or not os.path.exists(path):
                return StoreAddress(platform.resolve(root), match[2], link)
        try:
            target = os.readlink(path)
        except (OSError, ValueError):
            break
        link, path = path, platform.join(os.path.dirname(path), target)
    return None


def is_store(folder: str) -> bool:
    return os.path.lexists(platform.join(folder, STORE_LOCK))


def refuse_object(path: str) -> None:
    """Raise if a path is an object of a store, which only the store may replace or remove."""
    if _OBJECT.fullmatch(os.path.basename(path)):
        home = platform.resolve(os.path.dirname(path))
        if is_store(root := os.path.dirname(home)):
            raise FormatError(
                f"{path} is an object of the store {root}, and may hold the only copy of a model. "
                "Write somewhere else, or use `hptio store restore` or `remove`"
            )


def object_reader() -> Any:
    """The class that reads a store's objects. It is in a higher layer, which knows packed files."""
    return importlib.import_module("hptio.store.reading").StoredFile


def is_file(path: str | os.PathLike[str]) -> bool:
    """As `os.path.isfile`. A stored file is one even if its object is gone."""
    return stored_at(path) is not None or os.path.isfile(path)


def is_folder(path: str | os.PathLike[str]) -> bool:
    """As `os.path.isdir`, without asking a store's mount."""
    return stored_at(path) is None and os.path.isdir(path)


def exists(path: str | os.PathLike[str]) -> bool:
    return stored_at(path) is not None or os.path.exists(path)


def status_of(path: str | os.PathLike[str]) -> os.stat_result:
    """As `os.stat`. A stored file has the size, the mode and the time of its original."""
    stored = stored_at(path)
    return object_reader().status_of(stored, os.fspath(path)) if stored else os.stat(path)


def status_if_any(path: str) -> os.stat_result | None:
    """As `status_of`, but None if the path is absent or cannot be examined."""
    try:
        return status_of(path)
    except (OSError, ValueError):
        return None


def size_of(path: str | os.PathLike[str]) -> int:
    return status_of(path).st_size


def real_path(path: str | os.PathLike[str]) -> str:
    """As `os.path.realpath`, but a stored file lies where its link is."""
    if (stored := stored_at(path)) and stored.link:
        folder, name = os.path.split(stored.link)
        return platform.join(platform.resolve(folder), name)
    return platform.resolve(path)
