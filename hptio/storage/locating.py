"""From a path, a URL or a stream to a file or a folder, and from one folder to another.

The modules for URLs and the Hub are imported only when needed, to keep start-up short.
"""

import errno
import os
import posixpath
from contextlib import suppress

from hptio.storage import platform
from hptio.storage.folder import (
    FileIn,
    Folder,
    LocalFolder,
    Location,
    RemoteFolder,
    Src,
    StorageOptions,
    WritableFolder,
)
from hptio.storage.publish.folder import finish_pending_commit
from hptio.storage.source import BytesSource, Source, address_of, open_path, open_stream
from hptio.storage.stored import is_file, is_folder, status_of, stored_at
from hptio.storage.urls import as_path, is_url


def locate(src: Src, storage_options: StorageOptions = None) -> Location:
    """Open the file that `src` names, or find the folder."""
    if isinstance(src, FileIn):
        inside, name = posixpath.split(src.path)
        home = src.folder.at(inside)
        return Location(home.open(name) if name else None, home)
    if isinstance(src, bytes | bytearray | memoryview):
        return Location(BytesSource(src), None)
    if not isinstance(src, str | os.PathLike):
        return Location(open_stream(src), None)
    path = as_path(src)
    if is_url(path):
        return _locate_url(path, storage_options)
    stored = stored_at(path)
    if not stored and os.path.isdir(path):
        return Location(None, LocalFolder(path))
    if stored and not stored.link:  # Nothing lies beside it in a store's view.
        return Location(open_path(path), None)
    # Links are left unresolved: in a Hub cache, the siblings lie beside the link.
    parent = os.path.dirname(path)
    finish_pending_commit(parent)
    return Location(open_path(path), LocalFolder(parent))


def _locate_url(url: str, storage_options: StorageOptions) -> Location:
    from hptio.storage import hub

    if hub.is_repo_url(url):
        folder, file = hub.locate_on_hub(url, storage_options)
        return Location(folder.open(file) if file else None, folder)
    from hptio.storage.remote import backend_at

    backend, path = backend_at(url, storage_options)
    with suppress(IsADirectoryError):
        return Location(backend.open(path), RemoteFolder(backend, posixpath.dirname(path)))
    return Location(None, RemoteFolder(backend, path))


def folder_at(src: Src, storage_options: StorageOptions = None) -> Folder | None:
    """The folder that `src` names, or None if it names none. No file is opened."""
    if not isinstance(src, str | os.PathLike):
        return None
    path = as_path(src)
    if is_url(path):
        return _folder_at_url(path, storage_options)
    return LocalFolder(path) if is_folder(path) else None


def _folder_at_url(url: str, storage_options: StorageOptions) -> Folder | None:
    from hptio.storage import hub

    if hub.is_repo_url(url):
        folder, file = hub.locate_on_hub(url, storage_options)
        return None if file else folder
    from hptio.storage.remote import HttpBackend, backend_at

    backend, path = backend_at(url, storage_options)
    if isinstance(backend, HttpBackend) and not path.endswith("/"):
        return None
    with suppress(PermissionError):
        return RemoteFolder(backend, path) if backend.kind(path) == "directory" else None
    return None


def writable_folder(path: str, options: StorageOptions) -> WritableFolder:
    """The folder at a path or a URL, which need not exist yet."""
    if not is_url(path):
        return LocalFolder(path)
    from hptio.storage.remote import backend_at

    return RemoteFolder(*backend_at(path, options))


def _is_special(path: str) -> bool:
    """Whether a path is a pipe or a device, which could block whoever opens it."""
    return not (is_file(path) or os.path.isdir(path)) and os.path.exists(path)


def locate_beside(folder: Folder, relative: str) -> Location:
    """Open what a path such as "../base/model.safetensors" names, starting from a folder.

    The path may come from a file, so it is never taken for a URL. Raises `FileNotFoundError`.
    """
    if posixpath.isabs(relative) or "://" in relative or "\0" in relative:
        raise FileNotFoundError(
            errno.ENOENT, f"{relative!r:.200} is not a relative path", folder.name
        )
    parent, name = posixpath.split(relative)
    if name not in ("", ".", ".."):
        home = folder.at(parent)
        if isinstance(home, LocalFolder) and _is_special(platform.join(home.name, name)):
            raise FileNotFoundError(
                errno.ENOENT, f"{relative!r:.200} is not a regular file", folder.name
            )
        with suppress(IsADirectoryError):
            return Location(home.open(name), home)
    return Location(None, folder.at(relative))


def relative_path(start: Folder, target: Folder, name: str = "") -> str | None:
    """The path from a folder to another, or to the file `name` in it, for `locate_beside`.

    None unless both are local, or in one remote file system and bucket.
    """
    if isinstance(start, LocalFolder) and isinstance(target, LocalFolder):
        # The system resolves ".." after links.
        here, there = platform.resolve(start.name), platform.resolve(target.name)
        return platform.relative(platform.join(there, name), here)
    if (
        isinstance(start, RemoteFolder)
        and isinstance(target, RemoteFolder)
        and start.backend.identity == target.backend.identity
    ):
        relative = posixpath.relpath(posixpath.join("/", target.path, name), f"/{start.path}")
        with suppress(FileNotFoundError):
            start.at(relative)
            return relative
    return None


def is_same_file(folder: Folder, name: str, source: Source) -> bool:
    """Whether `source` reads the file of this name, by whatever path or link it was opened."""
    if isinstance(folder, RemoteFolder):
        return source.address == (folder.backend.identity, folder.key(name))
    if isinstance(folder, LocalFolder):
        with suppress(FileNotFoundError):
            return source.address == address_of(status_of(platform.join(folder.name, name)))
    return False
