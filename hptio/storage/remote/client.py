"""GET requests over connections that are kept open, with redirects, credentials and proxies.

`http.client` receives a body straight into the caller's memory, without the interpreter's lock.
aiohttp and urllib3 copy it at least once more.
"""

import base64
import errno
import os
import ssl
import string
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from http.cookiejar import CookieJar
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit
from urllib.request import Request, getproxies, proxy_bypass

from hptio.storage.retries import retry_delay

_OPTIONS = ("auth", "headers", "proxy", "ssl", "timeout", "trust_env")
# They tune fsspec's own files and caches, which play no part here. Escapes are always kept.
_UNUSED = ("block_size", "cache_type", "encoded", "skip_instance_cache", "use_listings_cache")
_ERRNOS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 10
_TIMEOUT_SECONDS = 60
# Reading the rest of a short answer costs less than a new connection.
_MOST_SKIPPED = 64 << 10
# A gateway forgets an idle connection without a word.
_IDLE_SECONDS, _MOST_IDLE = 15, 32
#: Each idle connection, the oldest first, with where it leads and since when it waits.
_IDLE: dict[HTTPConnection, tuple[Hashable, float]] = {}


class RefusedError(OSError):
    """A response whose status is that of a failure. `pause` is its `retry_delay`."""

    def __init__(self, response: HTTPResponse) -> None:
        after = response.headers["Retry-After"]
        wish = f", and to retry after {after!r:.40}" if after else ""
        text = f"the server answers {response.status} {response.reason}{wish}"
        super().__init__(_ERRNOS.get(response.status, errno.EIO), text)
        self.pause = retry_delay(response.status, response.headers)


@cache
def _tls_context(verifies: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if not verifies:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _basic_auth(user: str, password: str = "", *_: object) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _login_header(url: SplitResult, header: str) -> dict[str, str]:
    """The header for the user and the password in a URL, if it has them."""
    if url.username is None:
        return {}
    return {header: _basic_auth(unquote(url.username), unquote(url.password or ""))}


def origin_of(url: SplitResult) -> tuple[str, str, int]:
    """A URL's scheme, host and port. No error shows them, since a bad port may be a password."""
    if url.scheme not in ("http", "https") or not url.hostname:
        raise OSError(errno.EINVAL, f"expected a web address, found one at {url.scheme:.20}://")
    with suppress(ValueError):
        return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)
    raise OSError(errno.EINVAL, "the port is not a number; in a password, write /?# as %2F%3F%23")


def _take_idle(route: Hashable) -> HTTPConnection | None:
    """Take an idle connection for a route, and close stale ones on the way.

    Whichever thread pops a connection owns it, so there is no lock for a fork to inherit.
    """
    for connection, (its_route, since) in _IDLE.copy().items():
        is_stale = time.monotonic() - since > _IDLE_SECONDS or len(_IDLE) > _MOST_IDLE
        if (is_stale or its_route == route) and _IDLE.pop(connection, None) is not None:
            if not is_stale:
                return connection
            connection.close()
    return None


class Client:
    """An HTTP client for any number of threads, with the option names of fsspec and aiohttp."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        session = options.get("client_kwargs", {})
        given = {**session, **options}
        if unknown := given.keys() - {*_OPTIONS, *_UNUSED, "client_kwargs"}:
            why = f"a web server takes the options {', '.join(_OPTIONS)}, not {min(unknown)!r}"
            raise OSError(errno.EINVAL, why)
        headers = {**session.get("headers", {}), **given.get("headers", {})}
        self._headers = {"User-Agent": "hptio"} | {k.title(): v for k, v in headers.items()}
        for name, value in self._headers.items():  # http.client's own error would show a token.
            if not str(value).isprintable():
                raise OSError(errno.EINVAL, f"the header {name} holds a line break or the like")
        if auth := given.get("auth"):
            login = auth.split(":", 1) if type(auth) is str else auth
            self._headers["Authorization"] = _basic_auth(*login)
        timeout: Any = given.get("timeout")
        if hasattr(timeout, "sock_read"):  # aiohttp's ClientTimeout.
            timeout = timeout.sock_read or timeout.total
        self._timeout = float(timeout or _TIMEOUT_SECONDS)
        self._ssl, self._proxy = given.get("ssl"), given.get("proxy")
        self._proxies = getproxies() if given.get("trust_env") else {}
        self._cookies, self._was_reached = CookieJar(), False

    def pause_after(self, error: Exception) -> float | None:
        """The least wait before a retry after this error, or None if it is final."""
        if isinstance(error, RefusedError):
            return error.pause
        if isinstance(error, HTTPException | EOFError | ConnectionResetError | BrokenPipeError):
            return 0
        # A server that was reached may be restarting. Otherwise the address is more likely wrong.
        is_ours = getattr(error, "errno", None) in (errno.EINVAL, errno.EIO, errno.ENOSPC)
        return 0 if isinstance(error, OSError) and self._was_reached and not is_ours else None

    def _connect(self, url: SplitResult, proxy: SplitResult | None) -> HTTPConnection:
        _, host, port = origin_of(proxy or url)
        if "https" not in (url.scheme, proxy and proxy.scheme):
            return HTTPConnection(host, port, self._timeout)
        is_context = isinstance(self._ssl, ssl.SSLContext)
        context = self._ssl if is_context else _tls_context(self._ssl is not False)
        connection = HTTPSConnection(host, port, timeout=self._timeout, context=context)
        if proxy and url.scheme == "https":
            if proxy.scheme == "https":
                raise OSError(errno.EINVAL, "expected a proxy at http://, found one at https://")
            connection.set_tunnel(*origin_of(url)[1:], _login_header(proxy, "Proxy-Authorization"))
        return connection

    def _proxy_for(self, url: SplitResult) -> SplitResult | None:
        proxy, host = self._proxy, url.netloc.rpartition("@")[2]
        if not proxy and url.scheme in self._proxies and not proxy_bypass(host):
            proxy = self._proxies[url.scheme]
        return urlsplit(str(proxy) if "://" in str(proxy) else f"http://{proxy}") if proxy else None

    @contextmanager
    def _exchange(
        self, url: SplitResult, headers: dict[str, str], meanwhile: Callable[[], object]
    ) -> Iterator[HTTPResponse]:
        """Send one request and give its response. Afterwards, keep the connection if it is fit."""
        proxy = self._proxy_for(url)
        route = os.getpid(), origin_of(url), proxy, self._ssl, self._timeout
        bare = url._replace(netloc=url.netloc.rpartition("@")[2], fragment="")
        self._cookies.add_cookie_header(request := Request(bare.geturl(), headers=headers))
        headers = dict(request.header_items())
        if proxy and url.scheme == "http":
            headers |= _login_header(proxy, "Proxy-Authorization")
        else:
            bare = bare._replace(scheme="", netloc="")
        target = quote(bare._replace(path=bare.path or "/").geturl(), string.punctuation)

        def ask(connection: HTTPConnection) -> tuple[HTTPConnection, HTTPResponse]:
            try:
                connection.request("GET", target, headers=headers)
                self._was_reached = True
                meanwhile()
                response = connection.getresponse()
                while response.status < 200:  # http.client takes early hints for the answer.
                    response.headers = None  # type: ignore[assignment]
                    response.begin()
                return connection, response
            except BaseException as error:
                connection.close()
                # OpenSSL's numbers are no errnos, and its 1 would pass for a refused permission.
                if isinstance(error, ssl.SSLCertVerificationError):
                    raise OSError(errno.EIO, str(error)) from None
                if isinstance(error, ssl.SSLError):
                    raise OSError(errno.ECONNABORTED, str(error)) from None
                raise

        answer = None
        if idle := _take_idle(route):
            with suppress(ConnectionError):  # The server has closed it since.
                answer = ask(idle)
        connection, response = answer or ask(self._connect(url, proxy))
        is_reusable = False
        try:
            self._cookies.extract_cookies(response, request)
            yield response
            with suppress(OSError, HTTPException):
                if response.length is not None and response.length <= _MOST_SKIPPED:
                    response.read()
                is_reusable = response.isclosed() and not response.will_close
        finally:
            response.close()
            if is_reusable:
                _IDLE[connection] = route, time.monotonic()
            else:
                connection.close()

    @contextmanager
    def get(
        self,
        url: str,
        span: str | None = None,
        *,
        location: str | None = None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> Iterator[HTTPResponse]:
        """Ask for a file, or for a `span` of it as the Range header spells that.

        The answer's `url` is where redirects have led. Given as `location`, it saves following them
        again. `meanwhile` runs while the response is awaited.
        """
        home, there = urlsplit(url), location or url
        trusted = origin_of(home), origin_of(home._replace(scheme="https"))
        for _ in range(_MOST_REDIRECTS):
            headers = self._headers | _login_header(home, "Authorization")
            if origin_of(parts := urlsplit(there)) not in trusted:  # Any header may hold a token.
                headers = {"User-Agent": headers["User-Agent"]}
            headers |= _login_header(parts, "Authorization") | {"Accept-Encoding": "identity"}
            headers |= {"Range": f"bytes={span}"} if span else {}
            with self._exchange(parts, headers, meanwhile) as response:
                if response.status in (200, 203) or (span and response.status in (206, 416)):
                    response.url = there
                    yield response
                    return
            if response.status not in _REDIRECTS or not response.headers["Location"]:
                raise RefusedError(response)
            there = urljoin(
                there, quote(response.headers["Location"], string.punctuation, "latin-1")
            )
        raise OSError(errno.EIO, f"the server redirects more than {_MOST_REDIRECTS} times")
