"""The base class for remote file systems, which uses only the methods that all of fsspec's have."""

import copy
import errno
import os
import posixpath
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from hptio.runtime.lazy import require
from hptio.storage.names import JOURNAL, is_ignored, is_internal
from hptio.storage.remote.source import RemoteSource
from hptio.storage.source import Source
from hptio.storage.urls import is_chain, redacted, remote_errors

# What file systems call the marks of a version. Not all of `info`: that may hold the access time.
_VERSION_KEYS = frozenset(
    {"size", "etag", "generation", "ino", "mtime", "created", "modify", "modificationtime"}
    | {"updated", "lastmodified", "last_modified", "sha", "md5", "crc", "blob_id", "xet_hash"}
)
# These list a whole tree at once. Elsewhere, `find` passes over a folder that it cannot list.
_FLAT_PROTOCOLS = frozenset({"s3", "gs", "abfs"})
_LOCKS: dict[Hashable, threading.RLock] = {}
#: Every file system in use, by its process and its id.
_CONNECTED: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
#: If a forked child collected these, it would take its parent's sockets out of their shared poll.
_INHERITED: dict[tuple[int, int], Any] = {}


class Upload(ABC):
    """A remote file that is being written, and that nobody sees until it is committed."""

    @abstractmethod
    def write(self, data: memoryview) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """After the last write, send what is buffered, so that it takes no memory meanwhile."""

    @abstractmethod
    def commit(self, replace: bool) -> None:
        """Make the file appear. Without `replace`, raises `FileExistsError` if there is one."""

    @abstractmethod
    def abort(self) -> None:
        """Remove what has been sent."""


class Backend(ABC):
    """One remote file system. Its paths are never parsed as URLs or expanded as globs."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._connect()
        self._redacted_url = redacted(url)

    def _connect(self) -> None:
        _INHERITED.update(each for each in _CONNECTED.copy().items() if each[0][0] != os.getpid())
        # fsspec changes the nested options.
        options = {k: copy.copy(v) if type(v) is dict else v for k, v in self._options.items()}
        self._fs, self.path = require("fsspec", "s3").url_to_fs(self._url, **options)
        self._pid = os.getpid()
        _CONNECTED[self._pid, id(self._fs)] = self._fs

    @property
    def connection_lock(self) -> AbstractContextManager[Any]:
        """The lock to hold around each call, for a file system with a single connection, like FTP.

        Asynchronous ones need none. In a chain that flag is not to be trusted: `dir` always has it,
        and caches borrow it.
        """
        if self.fs.async_impl and not is_chain(self._url):
            return nullcontext()
        return _LOCKS.setdefault((self._pid, self.identity), threading.RLock())

    @property
    def fs(self) -> Any:
        """fsspec's file system object."""
        if self._pid != os.getpid():  # Connections do not survive a fork.
            self._connect()
        return self._fs

    @property
    def identity(self) -> Hashable:
        """Equal for two backends in which equal paths are the same file."""
        return repr((type(self._fs), self._fs.storage_args, self._fs.storage_options))

    def name(self, path: str) -> str:
        """The URL of a path, for messages: spelled like the given one, without its credentials."""
        *outer, inner = self._redacted_url.partition("://")
        inner, chain, rest = inner.partition("::")
        host = inner.rstrip("/").removesuffix(self.path.strip("/"))
        return f"{''.join(outer)}{host and host.rstrip('/') + '/'}{path.lstrip('/')}{chain}{rest}"

    def join(self, folder: str, relative: str) -> str:
        """Join and normalise a path. Raises `FileNotFoundError` if it leads out of the root."""
        path = posixpath.normpath(posixpath.join(folder.lstrip("/"), relative))
        if path.partition("/")[0] in ("..", ""):
            raise FileNotFoundError(
                errno.ENOENT, f"{relative!r} leads out of the file system", self.name(folder)
            )
        root = "/" if (folder or self.path).startswith("/") else ""
        return root if path == "." else root + path

    def _info(self, path: str) -> Any:
        """fsspec's description of a path, fresh from the server."""
        with self.connection_lock:
            self.fs.invalidate_cache(path)
            self.fs.invalidate_cache(posixpath.dirname(path))
            return self.fs.info(path)

    def kind(self, path: str) -> str | None:
        """One of "file" and "directory", or None where there is nothing."""
        with suppress(FileNotFoundError), remote_errors(self.name(path)):
            return "directory" if self._info(path)["type"] == "directory" else "file"
        return None

    def has(self, path: str) -> bool:
        return self.kind(path) == "file"

    def version_text(self, path: str) -> str | None:
        """A text that changes when the file is replaced. None if it is absent."""
        with suppress(FileNotFoundError), remote_errors(self.name(path)):
            return repr(sorted(version_in(self._info(path)).items()))
        return None

    def check_absent(self, path: str) -> None:
        if self.has(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self.name(path))

    def _entries(self, folder: str) -> list[Any]:
        with remote_errors(self.name(folder)), self.connection_lock:
            self.fs.invalidate_cache(folder)
            return list(self.fs.ls(folder, detail=True))

    def names(self, folder: str) -> list[str]:
        """The files directly inside, as they are now."""
        entries = self._entries(folder)
        names = (
            posixpath.basename(each["name"]) for each in entries if each["type"] != "directory"
        )
        return sorted(filter(None, names))

    def walk(self, folder: str, with_version_control: bool = False) -> list[str]:
        """The relative paths of the files at any depth, as the server spells them.

        Version control's may be among them in any case.
        """
        protocol = self.fs.protocol
        protocols = [protocol] if isinstance(protocol, str) else protocol
        if _FLAT_PROTOCOLS.intersection(protocols):
            with remote_errors(self.name(folder)), self.connection_lock:
                self.fs.invalidate_cache()
                keys = self.fs.find(folder)
            prefix = folder.rstrip("/") + "/"
            # A key that ends in a slash stands for a folder.
            if files := [k[len(prefix) :] for k in keys if k.startswith(prefix) and k[-1] != "/"]:
                return files
        return list(self._descend(folder, is_internal if with_version_control else is_ignored))

    def _descend(self, folder: str, skips: Callable[[str], bool]) -> Iterator[str]:
        for entry in self._entries(folder):
            name = posixpath.basename(entry["name"].rstrip("/"))
            is_itself = entry["name"].strip("/") == folder.strip("/")
            if is_itself or name in ("", ".", "..") or (skips(name) and name != JOURNAL):
                continue
            path = posixpath.join(folder, name)
            kind = entry["type"] if entry["type"] in ("file", "directory") else self.kind(path)
            if kind == "directory":
                yield from (f"{name}/{inner}" for inner in self._descend(path, skips))
            elif kind:
                yield name

    def open(self, path: str) -> Source:
        """Open a file. Raises `FileNotFoundError` or `IsADirectoryError`."""
        with remote_errors(name := self.name(path)):
            info = self._info(path)
            if info["type"] == "directory":
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            fetch = partial(self._fetch, path, info)
            return RemoteSource(name, (self.identity, path), int(info["size"]), fetch)

    def _fetch(self, path: str, info: Any, start: int, out: memoryview) -> int | None:
        """Request one range, as a `FetchRange`. `info` is from when the file was opened."""
        with self.connection_lock:
            data: bytes = self.fs.cat_file(path, start=start, end=start + len(out))
        if len(data) <= len(out):
            out[: len(data)] = data
        # Asked afterwards, so the bytes are older than the answer.
        return len(data) if version_in(self._info(path)) == version_in(info) else None

    @abstractmethod
    def upload(self, path: str) -> Upload:
        """Start to write a file."""

    def make_folder(self, path: str) -> None:
        with remote_errors(self.name(path)), self.connection_lock:
            self.fs.makedirs(path, exist_ok=True)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError), remote_errors(self.name(path)), self.connection_lock:
            self.fs.rm_file(path)


def version_in(info: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a file's description that change when it is replaced."""
    return {key: value for key, value in info.items() if key.lower() in _VERSION_KEYS}
