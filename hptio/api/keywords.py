"""The keyword options of `save` and `load`, for the methods that pass them on."""

from collections.abc import Mapping
from typing import Any, TypedDict

from hptio.compress import Compress
from hptio.errors import Allow
from hptio.mapping.remap import Rules
from hptio.storage.folder import StorageOptions
from hptio.tensor.frameworks import Decode, Framework


class SaveKeywords(TypedDict, total=False):
    compress: Compress | str | None
    format: str | None
    max_shard_size: int | str | None
    metadata: Mapping[str, str] | None
    base: Any
    allow: Allow
    durable: bool
    threads: int | None
    progress: bool
    storage_options: StorageOptions


class LoadKeywords(TypedDict, total=False):
    remap: Rules | None
    framework: Framework | None
    device: Any
    dtype: Any
    base: Any
    strict: bool
    allow: Allow
    mmap: bool
    direct: bool | None
    decode: Decode
    verify: bool
    threads: int | None
    progress: bool
    storage_options: StorageOptions
