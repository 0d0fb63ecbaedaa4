"""Telling URLs from paths, and showing them without their credentials."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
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
# File systems raise these without a number.
_CODES: dict[type[Exception], int] = {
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
    return bool(_CHAIN.search(url))


def as_path(name: str | os.PathLike[str]) -> str:
    """A file:// URL becomes its local path, and any other name stays as it is."""
    path = os.fspath(name)
    if match := _FILE_URL.match(path):
        path = platform.url_path(unquote(path[match.end() :], errors="surrogateescape"))
    return path if is_url(path) else platform.native(path)


def writable_path(name: str | os.PathLike[str]) -> str:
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
    """Without the user, the password and the query of any URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


@contextmanager
def failures_at(name: str) -> Iterator[None]:
    """A file system's failures, of whatever class, as `OSError`s that name the place.

    The cause is left off, since its text may hold a signed URL or a password.
    """
    try:
        yield
    except (HptioError, ImportError, MemoryError):
        raise
    except Exception as error:
        code = _CODES.get(type(error)) or (isinstance(error, OSError) and error.errno) or errno.EIO
        text = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        # Most give only the path. S3 says whether the bucket, the key or the upload is missing.
        if code == errno.ENOENT and "does not exist" not in text:
            text = os.strerror(code)
        raise OSError(code, redacted(text), name) from None
