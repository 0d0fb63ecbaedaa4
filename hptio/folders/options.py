"""The options of a save and of a load: made once at the front door, and handed down."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hptio.errors import Allow, losses_in
from hptio.formats.common.options import ReadOptions
from hptio.runtime.workers import Workers
from hptio.storage.folder import StorageOptions
from hptio.tensor.frameworks import Decode, Framework, check_decode


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    #: As `schema.bases.as_base` gives it.
    base: Any = None
    threads: int | None = None
    progress: bool = False
    storage_options: StorageOptions = None
    allow: Allow = ()

    def __post_init__(self) -> None:
        losses_in(self.allow)

    def workers(self, activity: str) -> Workers:
        return Workers(self.threads, activity if self.progress else None)


@dataclass(frozen=True, kw_only=True)
class SaveOptions(CommonOptions):
    compress: Any = None
    format: str | None = None
    max_shard_size: int | str | None = None
    metadata: Mapping[str, str] | None = None
    durable: bool = True


@dataclass(frozen=True, kw_only=True)
class LoadOptions(CommonOptions, ReadOptions):
    framework: Framework | None = None
    device: Any = None
    dtype: Any = None
    strict: bool = False
    mmap: bool = False
    direct: bool | None = None
    decode: Decode = "auto"
    #: Whether the file of a rank is opened only once a read needs it.
    lazy: bool = False
    #: Whether a shard or a rank's file that cannot be opened fails only the reads of its tensors.
    salvage: bool = False
    #: Whether a safetensors file of one rank's slices counts as whole, as it does for the library.
    takes_slices: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_decode(self.decode)
