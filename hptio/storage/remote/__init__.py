"""Files behind fsspec URLs. Each kind of file system has a `Backend`."""

from collections.abc import Callable, Mapping
from typing import Any

from hptio.runtime.lazy import require
from hptio.storage.remote.azure import AzureBackend
from hptio.storage.remote.backend import Backend
from hptio.storage.remote.http import HttpBackend
from hptio.storage.remote.renaming import RenamingBackend
from hptio.storage.remote.s3 import S3Backend
from hptio.storage.urls import redacted, remote_errors

__all__ = ["Backend", "HttpBackend", "backend_at"]

_BACKENDS: dict[str, Callable[..., Backend]] = {
    "s3": S3Backend,
    "s3a": S3Backend,
    "az": AzureBackend,
    "abfs": AzureBackend,
    "abfss": AzureBackend,
    "http": HttpBackend,
    "https": HttpBackend,
}
# Options under one name serve its aliases too, or a request would go to the default endpoint.
_ALIASES = ("s3", "s3a"), ("gs", "gcs"), ("az", "abfs", "abfss")


def backend_at(url: str, options: Mapping[str, Any] | None) -> tuple[Backend, str]:
    """Connect to the file system of a URL. Returns its backend, and the URL's path in it."""
    fsspec = require("fsspec", "s3")
    protocols = [link.partition("://")[0] for link in url.split("::")]
    if {"s3", "s3a"} & set(protocols):
        require("s3fs", "s3")
    # Options under the name of a protocol are for it alone, so one call can serve two backends.
    others = set(fsspec.available_protocols()) - set(protocols)
    given = dict(options or {})
    for names in _ALIASES:
        if found := [given[name] for name in names if name in given]:
            given = dict.fromkeys(set(names) & set(protocols), found[0]) | given
    own = {
        key: value
        for key, value in given.items()
        if not (key in others and isinstance(value, Mapping))
    }
    with remote_errors(redacted(url)):
        backend = _BACKENDS.get(protocols[0], RenamingBackend)(url, own)
    return backend, backend.path
