"""How one file lies with respect to another, on any file system."""

import errno
import os
import posixpath
from contextlib import suppress

from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder, Location, RemoteFolder
from hptio.storage.source import Source, address_of
from hptio.storage.stored import is_file, status_of


def _is_special(path: str) -> bool:
    """A pipe or a device, which could block whoever opens it."""
    return not (is_file(path) or os.path.isdir(path)) and os.path.exists(path)


def locate_beside(folder: Folder, relative: str) -> Location:
    """What a path such as "../base/model.safetensors" names, on the folder's own file system.

    The path may come from a file: it is never a URL or a chain. Raises `FileNotFoundError`.
    """
    if posixpath.isabs(relative) or "://" in relative or "\0" in relative:
        raise FileNotFoundError(errno.ENOENT, f"{relative!r:.200} is no relative path", folder.name)
    parent, name = posixpath.split(relative)
    if name not in ("", ".", ".."):
        home = folder.at(parent)
        if isinstance(home, LocalFolder) and _is_special(platform.join(home.name, name)):
            raise FileNotFoundError(
                errno.ENOENT, f"{relative!r:.200} is no plain file", folder.name
            )
        with suppress(IsADirectoryError):
            return Location(home.open(name), home)
    return Location(None, folder.at(relative))


def relative_path(start: Folder, target: Folder, name: str = "") -> str | None:
    """From a folder to another, or to the file `name` in it, as `locate_beside` takes it.

    None unless both are local, or in one remote file system and bucket.
    """
    if isinstance(start, LocalFolder) and isinstance(target, LocalFolder):
        # The system resolves ".." after links.
        here, there = platform.resolve(start.name), platform.resolve(target.name)
        return platform.relative(platform.join(there, name), here)
    if (
        isinstance(start, RemoteFolder)
        and isinstance(target, RemoteFolder)
        and start.store.identity == target.store.identity
    ):
        relative = posixpath.relpath(posixpath.join("/", target.path, name), f"/{start.path}")
        with suppress(FileNotFoundError):
            start.at(relative)
            return relative
    return None


def is_same_file(folder: Folder, name: str, source: Source) -> bool:
    """Whether `source` reads the file of this name, by whatever path or link it was opened."""
    if isinstance(folder, RemoteFolder):
        return source.address == (folder.store.identity, folder.store.join(folder.path, name))
    if isinstance(folder, LocalFolder):
        with suppress(FileNotFoundError):
            return source.address == address_of(status_of(platform.join(folder.name, name)))
    return False
