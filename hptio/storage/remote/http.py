"""Web servers, for reading. fsspec's own reads take a whole file for the range that they asked."""

import asyncio
import errno
import posixpath
import re
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Never, TypeVar
from urllib.parse import quote, unquote, urlsplit

from hptio.runtime.extras import require
from hptio.storage.names import USUAL_COMPANIONS, USUAL_WEIGHTS
from hptio.storage.prefetch import in_background
from hptio.storage.remote.bodies import receive
from hptio.storage.remote.downloads import Downloads
from hptio.storage.remote.source import HEAD_BYTES, TAIL_BYTES, RemoteSource, Span
from hptio.storage.remote.store import Store
from hptio.storage.retries import asked_pause, retried
from hptio.storage.source import Source
from hptio.storage.urls import failures_at, redacted

R = TypeVar("R")

_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_CODES = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}


class _RefusedError(Exception):
    def __init__(self, response: Any) -> None:
        after = response.headers.get("Retry-After")
        wish = f", and to retry after {after!r:.40}" if after else ""
        super().__init__(f"the server answers {response.status} {response.reason}{wish}")
        self.code = _CODES.get(response.status, errno.EIO)
        self.pause = asked_pause(response.status, response.headers)


def _version(response: Any) -> tuple[str, str | None]:
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2]
    return size, headers.get("ETag") or headers.get("Last-Modified")


def _start(response: Any) -> int | None:
    """Where the range that an answer holds starts, if it holds one."""
    match = _RANGE.fullmatch(response.headers.get("Content-Range", ""))
    return int(match[1]) if match and response.status == 206 else None


class _End(NamedTuple):
    """The first or the last bytes of one version of a file."""

    version: tuple[str, str | None]
    span: Span


class HttpStore(Store):
    """Paths are unquoted, and every request carries the credentials and the query of the URL."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._parts = urlsplit(url)
        self._has_answered = False
        super().__init__(url, options)

    def _connect(self) -> None:
        super()._connect()
        self.path = unquote(self._parts.path) or "/"
        self._downloads = Downloads()

    @property
    def identity(self) -> Hashable:
        return self._parts.scheme, self._parts.hostname, self._parts.port

    def _address(self, path: str) -> str:
        return self._url if path == self.path else self._parts._replace(path=quote(path)).geturl()

    def name(self, path: str) -> str:
        return redacted(self._parts._replace(path=path, query="", fragment="").geturl())

    def _run(self, call: Callable[..., Coroutine[Any, Any, R]], *arguments: Any) -> R:
        attempt = partial(require("fsspec.asyn", "s3").sync, self.fs.loop, call, *arguments)
        try:
            result: R = retried(attempt, self._pause_after)
        except _RefusedError as error:
            raise OSError(error.code, str(error)) from None
        return result

    def _pause_after(self, error: Exception) -> float | None:
        aiohttp = require("aiohttp", "s3")
        if isinstance(error, _RefusedError):
            return error.pause
        # A server that has answered may be restarting. Otherwise the address is more likely wrong.
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return (
                0
                if self._has_answered or isinstance(error.__cause__, ConnectionResetError)
                else None
            )
        dropped = aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, TimeoutError
        return 0 if isinstance(error, dropped) else None

    @asynccontextmanager
    async def _get(self, path: str, span: str | None) -> AsyncIterator[Any]:
        """Ask for a file, or for a `span` of it as the Range header spells that."""
        options = dict(self.fs.kwargs)
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span}"
        else:  # aiohttp's limit is five minutes for the whole body.
            options.setdefault("timeout", require("aiohttp", "s3").ClientTimeout(sock_read=300))
        session = await self.fs.set_session()
        url = self.fs.encode_url(self._address(path))
        async with session.get(url, headers=headers, **options) as response:
            self._has_answered = True
            if response.status >= 400 and not (span and response.status == 416):
                raise _RefusedError(response)
            yield response

    def kind(self, path: str) -> str | None:
        async def ask() -> None:
            async with self._get(path, "0-0"):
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

    def walk(self, folder: str) -> list[str]:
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
            return self._run(self._open_ranges, path) or self._run(self._download, path)

    async def _open_ranges(self, path: str) -> Source | None:
        """None unless the server sends ranges, and tells the versions of a file apart."""
        # An index at the end is asked for at once, which saves a round trip.
        asks = [self._fetch_end(path, f"0-{HEAD_BYTES - 1}", HEAD_BYTES)]
        if path.endswith(".hpt"):
            asks.append(self._fetch_end(path, f"-{TAIL_BYTES}", TAIL_BYTES))
        head, *tails = await asyncio.gather(*asks, return_exceptions=True)
        if isinstance(head, BaseException):
            raise head
        if head is None or head.span[0]:
            return None
        spans = [
            e.span for e in (head, *tails) if isinstance(e, _End) and e.version == head.version
        ]
        fetch = partial(self._run, self._range, path, head.version)
        size = int(head.version[0])
        return RemoteSource(self.name(path), (self.identity, path), size, fetch, spans)

    async def _fetch_end(self, path: str, span: str, most: int) -> _End | None:
        async with self._get(path, span) as response:
            start, version = _start(response), _version(response)
            if start is None or not version[1]:
                return None
            count = await receive(response, out := memoryview(bytearray(most)))
            return _End(version, (start, out[: count if count <= most else 0]))

    async def _range(self, path: str, version: object, start: int, out: memoryview) -> int | None:
        async with self._get(path, f"{start}-{start + len(out) - 1}") as response:
            if response.status == 200:
                raise OSError(errno.EIO, "the server has stopped sending ranges")
            is_same = _start(response) == start and _version(response) == version
            return await receive(response, out) if is_same else None

    async def _download(self, path: str) -> Source:
        with tempfile.TemporaryFile() as spool:
            async with self._get(path, None) as response:
                async for data in response.content.iter_any():
                    spool.write(data)
            source = self._downloads.keep(spool, self.name(path))
        source.address = self.identity, path
        return source

    def upload(self, path: str) -> Never:
        raise OSError(errno.EROFS, "hptio reads from web servers but does not write to them")
