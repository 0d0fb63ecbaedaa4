"""Reading from web servers, by range requests where they allow it and otherwise by a download.

fsspec's own reader is not used, since it can mistake a whole file for the range that it asked for.
"""

import errno
import gzip
import os
import posixpath
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPResponse
from typing import IO, NamedTuple, Never, TypeVar
from urllib.parse import quote, unquote, urlsplit

from hptio.runtime.lazy import np
from hptio.storage import platform
from hptio.storage.names import USUAL_COMPANIONS, USUAL_WEIGHTS
from hptio.storage.prefetch import in_background
from hptio.storage.remote.backend import Backend
from hptio.storage.remote.client import Client, RefusedError, origin_of
from hptio.storage.remote.source import HEAD_BYTES, TAIL_BYTES, CachedRange, RemoteSource
from hptio.storage.retries import retried
from hptio.storage.source import FileSource, SelfClosingFile, Source, may_keep_open
from hptio.storage.urls import redacted, remote_errors

R = TypeVar("R")
#: A file's size, and its ETag or its time.
Version = tuple[str, str | None]

_RANGE = re.compile(r"bytes (\d+)-(\d+)/\d+")
_PAGE_BYTES = 4096
_CUT_SHORT = "the server's answer is cut short"


class _SharedFilePart(Source):
    """A download that lies in one temporary file with others."""

    def __init__(self, file: IO[bytes], start: int, size: int, name: str) -> None:
        self._file: IO[bytes] | None = file
        self._start, self.size, self.name = start, size, name

    def _read_some(self, offset: int, out: memoryview) -> int:
        if (file := self._file) is None:
            raise ValueError(f"{self.name} is closed")
        return platform.read_at(
            file.fileno(), out[: max(0, self.size - offset)], self._start + offset
        )

    def close(self) -> None:
        self._file = None


class _Downloads:
    """Keeps files that were downloaded whole, in temporary files. For any number of threads.

    Once descriptors are scarce, the downloads share one file.
    """

    def __init__(self) -> None:
        #: By process, since a forked child would append at its parent's offset.
        self._shared: dict[int, tuple[IO[bytes], IO[bytes], threading.Lock]] = {}

    def keep(self, download: IO[bytes], name: str) -> Source:
        """A source with the bytes of `download`, which the caller may then close."""
        download.flush()
        own = SelfClosingFile(os.dup(download.fileno()))
        if may_keep_open(own.fileno()):
            return FileSource(own, name)
        if (pid := os.getpid()) not in self._shared:
            with tempfile.TemporaryFile() as new:
                file = SelfClosingFile(os.dup(new.fileno()), "r+")
            self._shared.setdefault(pid, (file, platform.reader_of(file), threading.Lock()))
        shared, reader, lock = self._shared[pid]
        size = download.seek(0, os.SEEK_END)
        download.seek(0)
        with lock, open(shared.fileno(), "wb", closefd=False) as buffered:
            start = buffered.tell()
            shutil.copyfileobj(download, buffered)
        return _SharedFilePart(reader, start, size, name)


def _version(response: HTTPResponse) -> Version:
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2]
    return size, headers["ETag"] or headers["Last-Modified"]


def _is_gzipped(response: HTTPResponse) -> bool:
    """Whether the body is in gzip, as a bucket sends a file that was stored so, asked or not."""
    # Uploaders leave other words there too, such as "aws-chunked" and "utf-8".
    words = re.findall(r"\w+", response.headers.get("Content-Encoding", "").lower())
    if others := {"br", "compress", "deflate", "zstd"}.intersection(words):
        why = f"the server sends it encoded by {min(others)}; download it by other means"
        raise OSError(errno.EIO, why)
    return "gzip" in words


def _range_in(response: HTTPResponse) -> range:
    """The range of the file that a response holds, which may be short. Empty if it holds none."""
    match = _RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if match and response.status == 206 and not _is_gzipped(response):
        return range(int(match[1]), int(match[2]) + 1)
    return range(0)


def _receive(response: HTTPResponse, out: memoryview) -> memoryview:
    if response.readinto(out) < len(out):
        raise EOFError(_CUT_SHORT)
    return out


class _FileEnd(NamedTuple):
    """The first or the last bytes of one version of a file, and where redirects led to them."""

    version: Version
    span: CachedRange
    location: str


@dataclass
class _RangeReader:
    """Reads ranges of one version of a file."""

    client: Client
    url: str
    version: Version
    #: Where `url` redirects to. The Hub counts each redirect against a limit.
    location: str

    def fetch(self, start: int, out: memoryview) -> int | None:
        return retried(partial(self._attempt, start, out), self.client.pause_after)

    def _attempt(self, start: int, out: memoryview) -> int | None:
        if (location := self.location) != self.url:
            try:
                return self._range(location, start, out)
            except OSError as error:  # A signed address expires, and a mirror may go.
                if isinstance(error, RefusedError) and error.pause is not None:
                    raise
        return self._range(self.url, start, out)

    def _range(self, location: str, start: int, out: memoryview) -> int | None:
        # Fresh pages cost as much as receiving into them, and the wait is a free time to get them.
        touch = partial(np.asarray(out)[::_PAGE_BYTES].fill, 0)
        span = f"{start}-{start + len(out) - 1}"
        with self.client.get(self.url, span, location=location, meanwhile=touch) as response:
            if response.status == 200:
                raise OSError(errno.EIO, "the server has stopped sending ranges")
            if _version(response) != self.version:
                return None
            if not (held := _range_in(response)) or held.start != start:
                raise OSError(errno.EIO, f"expected the bytes {span}, but the server sends others")
            self.location = response.url
            return len(_receive(response, out[: len(held)]))


class HttpBackend(Backend):
    """A web server. Paths are unquoted, and each request has the URL's credentials and query."""

    #: For a caller that opens the URL's file many times: whether a download of it is kept.
    keeps_download = False
    _download_file: IO[bytes] | None = None

    def _connect(self) -> None:
        self._parts = urlsplit(self._url)
        self._origin = origin_of(self._parts)
        self.path = unquote(self._parts.path) or "/"
        options = dict(self._options)
        own = options.pop(self._parts.scheme, {})
        self._client, self._downloads = Client(options | own), _Downloads()

    @property
    def identity(self) -> Hashable:
        return self._origin

    def _url_of(self, path: str) -> str:
        if path == self.path:
            return self._url
        # The folder keeps its spelling, since %2F need not mean what a slash does.
        home = self._parts.path.rpartition("/")[0] + "/"
        home = home if path.startswith(unquote(home)) else ""
        return self._parts._replace(path=home + quote(path.removeprefix(unquote(home)))).geturl()

    def name(self, path: str) -> str:
        return redacted(self._parts._replace(path=path, query="", fragment="").geturl())

    def _with_retries(self, call: Callable[..., R], *arguments: object) -> R:
        return retried(partial(call, *arguments), self._client.pause_after)

    def kind(self, path: str) -> str | None:
        def ask() -> None:
            with self._client.get(self._url_of(path), "0-0"):
                pass

        if path.endswith("/"):
            return "directory"
        try:
            with remote_errors(self.name(path)):
                self._with_retries(ask)
        except FileNotFoundError:
            return None
        return "file"

    def has(self, path: str) -> bool:
        # A bucket that may not be listed answers 403 for what it lacks.
        with suppress(PermissionError):
            return super().has(path)
        return False

    def walk(self, folder: str, with_version_control: bool = False) -> list[str]:
        return self.names(folder)

    def names(self, folder: str) -> list[str]:
        """Ask for each of the usual names, since a web server has no listing."""
        asked = {
            name: in_background(partial(self.kind, posixpath.join(folder, name)))
            for name in (*USUAL_WEIGHTS, *USUAL_COMPANIONS)
        }
        refused = [n for n, kind in asked.items() if isinstance(kind.exception(), PermissionError)]
        if len(refused) == len(asked):
            refused = []
        return sorted(name for name, kind in asked.items() if name not in refused and kind.result())

    def open(self, path: str) -> Source:
        with remote_errors(self.name(path)):
            if path.endswith("/"):
                raise OSError(errno.EISDIR, "it is a folder")
            if self._download_file and path == self.path:
                return self._downloaded(self._download_file, path)
            return self._with_retries(self._open_ranges, path) or self._with_retries(
                self._download, path
            )

    def _open_ranges(self, path: str) -> Source | None:
        """Open a file for range requests. None unless the server has ranges and file versions."""
        url, tail = self._url_of(path), None
        # An index at the end is asked for at once, which saves a round trip.
        if path.endswith(".hpt"):
            tail = in_background(partial(self._fetch_end, url, f"-{TAIL_BYTES}", TAIL_BYTES))
        try:
            head = self._fetch_end(url, f"0-{HEAD_BYTES - 1}", HEAD_BYTES)
        except Exception:
            if tail:
                tail.exception()  # Wait, so that no request outlives its attempt.
            raise
        ends = [head, tail.result() if tail and not tail.exception() else None]
        if head is None or head.span[0]:
            return None
        spans = [end.span for end in ends if end and end.version == head.version]
        fetch = _RangeReader(self._client, url, head.version, head.location).fetch
        size = int(head.version[0])
        return RemoteSource(self.name(path), (self.identity, path), size, fetch, spans)

    def _fetch_end(self, url: str, span: str, most: int) -> _FileEnd | None:
        with self._client.get(url, span) as response:
            held, version = _range_in(response)[:most], _version(response)
            if not (held and version[1]):
                return None
            data = _receive(response, memoryview(bytearray(len(held))))
            return _FileEnd(version, (held.start, data), response.url)

    def _download(self, path: str) -> Source:
        with tempfile.TemporaryFile() as spool:
            with self._client.get(self._url_of(path)) as response:
                body = gzip.open(response) if _is_gzipped(response) else response  # noqa: SIM115
                shutil.copyfileobj(body, spool)
                if response.length:
                    raise EOFError(_CUT_SHORT)
            if self.keeps_download and path == self.path:
                self._download_file = SelfClosingFile(os.dup(spool.fileno()))
            return self._downloaded(spool, path)

    def _downloaded(self, file: IO[bytes], path: str) -> Source:
        source = self._downloads.keep(file, self.name(path))
        source.address = self.identity, path
        return source

    def upload(self, path: str) -> Never:
        raise OSError(errno.EROFS, "hptio reads from web servers but does not write to them")
