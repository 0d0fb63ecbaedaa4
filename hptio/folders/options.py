"""The options of a save and of a load. The public functions make them once, and hand them down."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hptio.errors import Allow, parse_allow
from hptio.formats.common.reading import ReadOptions
from hptio.runtime.workers import Workers
from hptio.storage.folder import StorageOptions
from hptio.tensor.frameworks import Decode, Framework, check_decode


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """The options that saves and loads share."""

    #: The base of a delta: a path, a stream, or tensors in memory.
    base: Any = None
    threads: int | None = None
    progress: bool = False
    storage_options: StorageOptions = None
    allow: Allow = ()

    def __post_init__(self) -> None:
        parse_allow(self.allow)

    def workers(self, activity: str) -> Workers:
        """The threads for one call. `activity` labels its progress bar."""
        return Workers(self.threads, activity if self.progress else None)


@dataclass(frozen=True, kw_only=True)
class SaveOptions(CommonOptions):
    """The keyword arguments of `hptio.save`."""

    compress: Any = None
    format: str | None = None
    max_shard_size: int | str | None = None
    metadata: Mapping[str, str] | None = None
    durable: bool = True


@dataclass(frozen=True, kw_only=True)
class LoadOptions(CommonOptions, ReadOptions):
    """The keyword arguments of `hptio.load`, and a few for internal callers."""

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
