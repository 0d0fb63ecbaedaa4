from typing import Any, Self, Unpack

from hptio.api import saving as api
from hptio.api.keywords import LoadOptions, SaveOptions
from hptio.schema.records import Record
from hptio.storage.folder import Src, StorageOptions
from hptio.storage.publish.file import Dest


class Save(Record):
    """Gives a dataclass `.save()`."""

    __slots__ = ()

    def save(self, dest: Dest, **options: Unpack[SaveOptions]) -> None:
        """See `hptio.save`."""
        api.save(self, dest, **options)


class Load(Record):
    """Gives a dataclass `.load()` and `.read_meta()`."""

    __slots__ = ()

    @classmethod
    def load(cls, src: Src, **options: Unpack[LoadOptions]) -> Self:
        """See `hptio.load`."""
        instance: Self = api.load(src, cls, **options)
        return instance

    @classmethod
    def read_meta(
        cls, src: Src, *, strict: bool = False, storage_options: StorageOptions = None
    ) -> Any:
        """An instance with a `TensorMeta` for each tensor. Reads no data; runs no `__init__`."""
        return api.read_meta(src, cls, strict=strict, storage_options=storage_options)


class Savable(Save, Load):
    """Gives a dataclass `.save()`, `.load()` and `.read_meta()`."""

    __slots__ = ()
