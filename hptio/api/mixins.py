"""`Save`, `Load` and `Savable`: base classes that give a dataclass `.save()` and `.load()`."""

from typing import Any, Self, Unpack

from hptio.api.loading import LoadKeywords, load
from hptio.api.saving import SaveKeywords, save
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.schema.builders import MetaBuilder
from hptio.schema.matching import plan_load
from hptio.schema.records import MixinBase
from hptio.storage.folder import Src, StorageOptions
from hptio.storage.publish.file import Dest


class Save(MixinBase):
    """Gives a dataclass `.save()`, with the arguments and errors of `hptio.save`.

    Example:
        >>> @dataclass
        ... class Net(hptio.Save):
        ...     step: int
        >>> Net(7).save("net.hpt")
        >>> hptio.load("net.hpt")
        {'step': 7}
    """

    __slots__ = ()

    def save(self, dest: Dest, **options: Unpack[SaveKeywords]) -> None:
        """See `hptio.save`."""
        save(self, dest, **options)


class Load(MixinBase):
    """Gives a dataclass `.load()` and `.read_meta()`, with the options and errors of `hptio.load`.

    Example:
        >>> @dataclass
        ... class Net(hptio.Load):
        ...     weight: np.ndarray
        >>> hptio.save({"weight": np.ones((2, 3))}, "net.hpt")
        >>> Net.read_meta("net.hpt").weight.shape
        (2, 3)
    """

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
            return plan_load(checkpoint, cls, MetaBuilder(), options)()


class Savable(Save, Load):
    """Gives a dataclass `.save()`, `.load()` and `.read_meta()`: `Save` and `Load` together.

    Example:
        >>> @dataclass
        ... class Net(hptio.Savable):
        ...     weight: np.ndarray
        ...     heads: int
        >>> Net(np.ones(2), 12).save("net.hpt")
        >>> Net.load("net.hpt")
        Net(weight=array([1., 1.]), heads=12)
    """

    __slots__ = ()
