"""Telling URLs from paths, and showing them without their credentials."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote

from hptio.errors import FormatError, HptioError
from hptio.storage import platform

_URL = re.compile(r"([\w+.-]+::)*[a-zA-Z][\w+.-]+://")  # One letter is a drive.
_CHAIN = re.compile(r"::[\w+.-]+://")
_FILE_URL = re.compile(r"(file|local)://(localhost(?=/))?", re.IGNORECASE)
_CACHE = re.compile(r"(^|::)(simplecache|filecache|blockcache|cached)(::|://)")
# The second form is a password with a slash that should have been escaped.
_USER = re.compile(r"(?<=://)([^/?\s]*@|[^/:@\[\s]*:(?!:|\d*(?:[/?:]|$))[^@\s]*@)")
_QUERY = re.compile(r"(://[^?]*)\?(?:(?!::)[^\s'\"])*")
# fsspec's file systems raise these without an errno.
_ERRNOS: dict[type[Exception], int] = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    IsADirectoryError: errno.EISDIR,
    PermissionError: errno.EACCES,
    TimeoutError: errno.ETIMEDOUT,
    NotImplementedError: errno.ENOTSUP,
}


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def is_chain(url: str) -> bool:
    """Whether a URL stacks several of fsspec's file systems, as `zip://a::s3://b` does."""
    return bool(_CHAIN.search(url))


def _as_listed(path: str) -> str:
    """Spell a file's name as its folder lists it or its packed form, on a disk that ignores case.

    Names are compared with listings everywhere, so another spelling would pass for another file.
    """
    name = os.path.basename(path)
    if name == (other_case := name.swapcase()):
        return path
    start = path.removesuffix(name)
    for suffix in ("", ".hpt"):
        with suppress(OSError, ValueError):
            if os.access(start + other_case + suffix, os.F_OK) and os.path.exists(path + suffix):
                same = platform.spellings(path + suffix)
                return start + same[0][: len(name)] if len(same) == 1 else path
    return path


def as_path(name: str | os.PathLike[str]) -> str:
    """A user's path or URL as a string. A file:// URL becomes its local path."""
    path = os.fspath(name)
    if match := _FILE_URL.match(path):
        path = platform.url_path(unquote(path[match.end() :], errors="surrogateescape"))
    return path if is_url(path) else _as_listed(platform.native(path))


def writable_path(name: str | os.PathLike[str]) -> str:
    """As `as_path`, but raise for a URL that cannot be written to."""
    path = as_path(name)
    if path.startswith(("hf://", "http://", "https://")):
        raise FormatError(
            f"cannot write to {redacted(path)!r}: the Hub and web servers are only read from"
        )
    if is_url(path) and _CACHE.search(path):
        raise FormatError(
            f"cannot write to {redacted(path)!r}: its cache would go on giving the old file; "
            "leave the cache out of the URL"
        )
    return path


def redacted(text: str) -> str:
    """The text without the user, the password and the query of any URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


@contextmanager
def remote_errors(name: str) -> Iterator[None]:
    """Turn a remote file system's exceptions, of whatever class, into `OSError`s about `name`.

    The cause is left off, since its text may hold a signed URL or a password.
    """
    try:
        yield
    except (HptioError, ImportError, MemoryError):
        raise
    except Exception as error:
        own_code = error.errno if isinstance(error, OSError) else None
        code = _ERRNOS.get(type(error)) or own_code or errno.EIO
        text = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        # Most give only the path. S3 says whether the bucket, the key or the upload is missing.
        if code == errno.ENOENT and "does not exist" not in text:
            text = os.strerror(code)
        raise OSError(code, redacted(text), name) from None
