from typing import Any, Self, Unpack

from hptio.api.keywords import LoadKeywords, SaveKeywords
from hptio.api.loading import load
from hptio.api.saving import save
from hptio.files.opening import open_checkpoint
from hptio.files.options import LoadOptions
from hptio.schema.delivery import Delivery
from hptio.schema.matching import plan_load
from hptio.schema.records import Record
from hptio.storage.folder import Src, StorageOptions
from hptio.storage.publish.file import Dest


class Save(Record):
    """Gives a dataclass `.save()`."""

    __slots__ = ()

    def save(self, dest: Dest, **options: Unpack[SaveKeywords]) -> None:
        """See `hptio.save`."""
        save(self, dest, **options)


class Load(Record):
    """Gives a dataclass `.load()` and `.read_meta()`."""

    __slots__ = ()

    @classmethod
    def load(cls, src: Src, **options: Unpack[LoadKeywords]) -> Self:
        """See `hptio.load`."""
        instance: Self = load(src, cls, **options)
        return instance

    @classmethod
    def read_meta(
        cls, src: Src, *, strict: bool = False, storage_options: StorageOptions = None
    ) -> Any:
        """An instance with a `TensorMeta` for each tensor. Reads no data; runs no `__init__`."""
        options = LoadOptions(strict=strict, storage_options=storage_options)
        with open_checkpoint(src, options) as checkpoint:
            return plan_load(checkpoint, cls, Delivery(), options)()


class Savable(Save, Load):
    """Gives a dataclass `.save()`, `.load()` and `.read_meta()`."""

    __slots__ = ()
