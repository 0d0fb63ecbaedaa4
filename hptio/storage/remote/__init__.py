"""Files behind fsspec URLs."""

from collections.abc import Callable, Mapping
from typing import Any

from hptio.runtime.extras import require
from hptio.storage.remote.azure import AzureStore
from hptio.storage.remote.http import HttpStore
from hptio.storage.remote.renaming import RenamingStore
from hptio.storage.remote.s3 import S3Store
from hptio.storage.remote.store import Store
from hptio.storage.urls import failures_at, redacted

__all__ = ["HttpStore", "Store", "store_at"]

_STORES: dict[str, Callable[..., Store]] = {
    "s3": S3Store,
    "s3a": S3Store,
    "az": AzureStore,
    "abfs": AzureStore,
    "abfss": AzureStore,
    "http": HttpStore,
    "https": HttpStore,
}
# Without its options, a request would go to the provider's default endpoint.
_SYNONYMS = ("s3", "s3a"), ("gs", "gcs"), ("az", "abfs", "abfss")


def store_at(url: str, options: Mapping[str, Any] | None) -> tuple[Store, str]:
    """The file system of a URL, and the path in it."""
    fsspec = require("fsspec", "s3")
    protocols = [link.partition("://")[0] for link in url.split("::")]
    if {"s3", "s3a"} & set(protocols):
        require("s3fs", "s3")
    # Options under the name of a protocol are for it alone, so one call can serve two stores.
    others = set(fsspec.available_protocols()) - set(protocols)
    given = dict(options or {})
    for names in _SYNONYMS:
        if found := [given[name] for name in names if name in given]:
            given = dict.fromkeys(set(names) & set(protocols), found[0]) | given
    own = {
        key: value
        for key, value in given.items()
        if not (key in others and isinstance(value, Mapping))
    }
    with failures_at(redacted(url)):
        store = _STORES.get(protocols[0], RenamingStore)(url, own)
    return store, store.path
