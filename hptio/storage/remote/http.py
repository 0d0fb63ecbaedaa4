"""Web servers, for reading. fsspec's own reads take a whole file for the range that they asked."""

import errno
import gzip
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPResponse
from typing import IO, NamedTuple, Never, TypeVar
from urllib.parse import quote, unquote, urlsplit

from hptio.runtime.lazy import np
from hptio.storage.descriptors import SelfClosingFile
from hptio.storage.names import USUAL_COMPANIONS, USUAL_WEIGHTS
from hptio.storage.prefetch import in_background
from hptio.storage.remote.client import Client, RefusedError, origin_of
from hptio.storage.remote.downloads import Downloads
from hptio.storage.remote.source import HEAD_BYTES, TAIL_BYTES, RemoteSource, Span
from hptio.storage.remote.store import Store
from hptio.storage.retries import retried
from hptio.storage.source import Source
from hptio.storage.urls import failures_at, redacted

R = TypeVar("R")
#: A file's size, and its ETag or its time.
Version = tuple[str, str | None]

_RANGE = re.compile(r"bytes (\d+)-(\d+)/\d+")
_PAGE_BYTES = 4096
_CUT_SHORT = "the server's answer is cut short"


def _version(response: HTTPResponse) -> Version:
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2]
    return size, headers["ETag"] or headers["Last-Modified"]


def _is_gzipped(response: HTTPResponse) -> bool:
    """A bucket sends a file that was stored so, whatever the request accepts."""
    # Uploaders leave other words there too, such as "aws-chunked" and "utf-8".
    words = re.findall(r"\w+", response.headers.get("Content-Encoding", "").lower())
    if others := {"br", "compress", "deflate", "zstd"}.intersection(words):
        why = f"the server sends it encoded by {min(others)}; download it by other means"
        raise OSError(errno.EIO, why)
    return "gzip" in words


def _held(response: HTTPResponse) -> range:
    """The bytes of the file that an answer holds, if it holds a range. It may be a short one."""
    match = _RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if match and response.status == 206 and not _is_gzipped(response):
        return range(int(match[1]), int(match[2]) + 1)
    return range(0)


def _receive(response: HTTPResponse, out: memoryview) -> memoryview:
    if response.readinto(out) < len(out):
        raise EOFError(_CUT_SHORT)
    return out


class _End(NamedTuple):
    """The first or the last bytes of one version of a file, and where redirects led to them."""

    version: Version
    span: Span
    location: str


@dataclass
class _File:
    """One version of a file on a server that sends ranges."""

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
            if not (held := _held(response)) or held.start != start:
                raise OSError(errno.EIO, f"expected the bytes {span}, but the server sends others")
            self.location = response.url
            return len(_receive(response, out[: len(held)]))


class HttpStore(Store):
    """Paths are unquoted, and every request carries the credentials and the query of the URL."""

    #: For a caller that opens the URL's file many times: whether a download of it is kept.
    keeps_download = False
    _kept: IO[bytes] | None = None

    def _connect(self) -> None:
        self._parts = urlsplit(self._url)
        self._origin = origin_of(self._parts)
        self.path = unquote(self._parts.path) or "/"
        options = dict(self._options)
        own = options.pop(self._parts.scheme, {})
        self._client, self._downloads = Client(options | own), Downloads()

    @property
    def identity(self) -> Hashable:
        return self._origin

    def _address(self, path: str) -> str:
        if path == self.path:
            return self._url
        # The folder keeps its spelling, since %2F need not mean what a slash does.
        home = self._parts.path.rpartition("/")[0] + "/"
        home = home if path.startswith(unquote(home)) else ""
        return self._parts._replace(path=home + quote(path.removeprefix(unquote(home)))).geturl()

    def name(self, path: str) -> str:
        return redacted(self._parts._replace(path=path, query="", fragment="").geturl())

    def _run(self, call: Callable[..., R], *arguments: object) -> R:
        return retried(partial(call, *arguments), self._client.pause_after)

    def kind(self, path: str) -> str | None:
        def ask() -> None:
            with self._client.get(self._address(path), "0-0"):
                pass

        if path.endswith("/"):
            return "directory"
        try:
            with failures_at(self.name(path)):
                self._run(ask)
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
        """A server has no listing, so it is asked for the usual names."""
        asked = {
            name: in_background(partial(self.kind, posixpath.join(folder, name)))
            for name in (*USUAL_WEIGHTS, *USUAL_COMPANIONS)
        }
        refused = [n for n, kind in asked.items() if isinstance(kind.exception(), PermissionError)]
        if len(refused) == len(asked):
            refused = []
        return sorted(name for name, kind in asked.items() if name not in refused and kind.result())

    def open(self, path: str) -> Source:
        with failures_at(self.name(path)):
            if path.endswith("/"):
                raise OSError(errno.EISDIR, "it is a folder")
            if self._kept and path == self.path:
                return self._downloaded(self._kept, path)
            return self._run(self._open_ranges, path) or self._run(self._download, path)

    def _open_ranges(self, path: str) -> Source | None:
        """None unless the server sends ranges, and tells the versions of a file apart."""
        url, tail = self._address(path), None
        # An index at the end is asked for at once, which saves a round trip.
        if path.endswith(".hpt"):
            tail = in_background(partial(self._fetch_end, url, f"-{TAIL_BYTES}", TAIL_BYTES))
        try:
            head = self._fetch_end(url, f"0-{HEAD_BYTES - 1}", HEAD_BYTES)
        except Exception:
            _ = tail and tail.exception()  # No request outlives its attempt.
            raise
        ends = [head, tail.result() if tail and not tail.exception() else None]
        if head is None or head.span[0]:
            return None
        spans = [end.span for end in ends if end and end.version == head.version]
        fetch = _File(self._client, url, head.version, head.location).fetch
        size = int(head.version[0])
        return RemoteSource(self.name(path), (self.identity, path), size, fetch, spans)

    def _fetch_end(self, url: str, span: str, most: int) -> _End | None:
        with self._client.get(url, span) as response:
            held, version = _held(response)[:most], _version(response)
            if not (held and version[1]):
                return None
            data = _receive(response, memoryview(bytearray(len(held))))
            return _End(version, (held.start, data), response.url)

    def _download(self, path: str) -> Source:
        with tempfile.TemporaryFile() as spool:
            with self._client.get(self._address(path)) as response:
                body = gzip.open(response) if _is_gzipped(response) else response  # noqa: SIM115
                shutil.copyfileobj(body, spool)
                if response.length:
                    raise EOFError(_CUT_SHORT)
            if self.keeps_download and path == self.path:
                self._kept = SelfClosingFile(os.dup(spool.fileno()))
            return self._downloaded(spool, path)

    def _downloaded(self, file: IO[bytes], path: str) -> Source:
        source = self._downloads.keep(file, self.name(path))
        source.address = self.identity, path
        return source

    def upload(self, path: str) -> Never:
        raise OSError(errno.EROFS, "hptio reads from web servers but does not write to them")
