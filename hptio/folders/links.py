"""Finding the files that a file leans on: the base of a delta, and siblings with equal tensors."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.lineage import ChangedBaseError
from hptio.errors import FormatError, HptioError, LimitError
from hptio.folders.packed import either, original_name, packed_name
from hptio.formats.common.raw import RawTensor
from hptio.formats.hpt.tensor import HptTensor
from hptio.runtime.text import printable
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder, Location
from hptio.storage.relative import locate_beside
from hptio.storage.source import Source

#: What opening a linked file may raise, to be reported only once a tensor is needed from it.
TROUBLES = (OSError, UnicodeError, HptioError)


def follow(location: str, file: str, folder: Folder | None) -> Location:
    """What a file means by `location`, even if that has been packed or unpacked since."""
    if folder is None:
        raise FormatError("there is no folder to start from")
    bare = original_name(location)
    other = packed_name(location) if bare == location else bare
    try:
        return either(partial(locate_beside, folder), location, other)
    except FileNotFoundError:
        if isinstance(folder, LocalFolder) and os.path.islink(file):
            home = LocalFolder(os.path.dirname(platform.resolve(file)))
            with suppress(FileNotFoundError):
                return either(partial(locate_beside, home), location, other)
        raise


def lend_own(original: Assembled, offset: int, like: StoredTensor) -> StoredTensor:
    tensor = original.tensor_at(offset, like.nbytes)
    if not isinstance(tensor, HptTensor) or tensor.is_shared:
        raise ChangedBaseError(f"{original.name} shares a tensor that it does not hold")
    return tensor


class Sibling:
    """The original of a packed file, opened when it is first needed."""

    def __init__(self, location: str, borrower: str, open: Callable[[], Source]) -> None:
        self._start = f"{borrower} shares tensors with {location!r:.200}, which"
        self._open, self._lock = open, threading.Lock()
        self._found: Source | str | None = None

    def find(self) -> Source | str:
        """The original, or why it cannot be had."""
        with self._lock:
            if self._found is None:
                try:
                    self._found = self._open()
                except LimitError:
                    raise
                except TROUBLES as error:
                    self._found = f"cannot be opened ({printable(str(error))})"
            return self._found

    def lend(self, offset: int, like: StoredTensor) -> StoredTensor:
        original, tensor = self.find(), None
        if isinstance(original, Assembled):
            tensor = original.tensor_at(offset, like.nbytes)
        elif isinstance(original, Source) and 0 <= offset <= original.size - like.nbytes:
            tensor = RawTensor(original, offset, like.dtype, like.shape, like.nbytes)
        if tensor is None:
            why = original if isinstance(original, str) else "has changed"
            raise ChangedBaseError(
                f"{self._start} {why}. Files that were packed together must stay together"
            )
        return tensor

    def release(self) -> None:
        self._found = "has been closed"
