"""Reading a stored file from its object. `storage` imports this by name."""

import errno
import os
import stat
import weakref
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.envelope import Envelope
from hptio.errors import CorruptError, FormatError, HptioError
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.formats.registry import HPT
from hptio.runtime.scratch import Scratch
from hptio.storage.access import version_of
from hptio.storage.fetch import Fetch, Place
from hptio.storage.folder import LocalFolder, Location
from hptio.storage.source import Source, address_of, open_path
from hptio.storage.stored import LostObjectError, Stored, stored_at

_MOST_ATTEMPTS, _MOST_REMEMBERED = 10, 4096


@contextmanager
def _reporting_loss(stored: Stored, name: str) -> Iterator[None]:
    try:
        if stored_at(stored.object) or not stat.S_ISREG(os.stat(stored.object).st_mode):
            raise FormatError(f"{stored.object} is no plain file")
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise LostObjectError(
            f"{name} is a link into the store {stored.root}, but its object {stored.sha256}.hpt is "
            "gone. Put the store back where it was, or get the file again"
        ) from None
    except (CorruptError, FormatError) as error:
        raise LostObjectError(
            f"{name} is a link into a store, but its object cannot be read: {error}"
        ) from error


def _envelope(packed: Checkpoint, stored: Stored) -> Envelope:
    if packed.envelope is None or packed.envelope.sha256.hex() != stored.sha256:
        packed.close()
        raise CorruptError(f"{stored.object} holds another file than its name says")
    return packed.envelope


@lru_cache(_MOST_REMEMBERED)
def _described(stored: Stored, version: Hashable) -> tuple[int, int, int]:
    """The size, the mode and the time of an object's original."""
    with closing(open_path(stored.object)) as source:
        envelope = _envelope(HPT.read(source, LoadOptions()), stored)
    return envelope.original.size, envelope.mode, envelope.mtime


def _is_current(file: Source) -> bool:
    try:
        return file.address == address_of(os.stat(file.name))
    except FileNotFoundError:
        return False


def _open_object(stored: Stored) -> Checkpoint:
    """Open an object with its bases, and again if one of them is stored anew meanwhile.

    The bases that it had until then may be gone by the time that they are looked for.
    """
    home = LocalFolder(os.path.dirname(stored.object))

    def attempt() -> Checkpoint:
        return open_packed(Location(open_path(stored.object), home), LoadOptions(), lambda _: None)

    for _ in range(_MOST_ATTEMPTS):
        version = version_of(stored.object)
        try:
            packed = attempt()
        except HptioError:
            if version_of(stored.object) == version:
                raise
        else:
            if all(map(_is_current, packed.lineage.files + packed.lineage.base_files)):
                return packed
            packed.close()
    return attempt()


class StoredFile(Source):
    """The original of an object. It closes by itself once nobody holds it."""

    def __init__(self, stored: Stored, name: str) -> None:
        self.name, self._stored = name, stored
        self._closers: list[weakref.finalize[[], StoredFile]] = []
        self._original = self._open()
        self.size, self.address = self._original.size, _address(stored)

    @staticmethod
    def status(stored: Stored, name: str) -> os.stat_result:
        """What `os.stat` would say of the original. It is no more readable than its object."""
        with _reporting_loss(stored, name):
            own = os.stat(stored.object)
            size, mode, mtime = _described(stored._replace(link=None), version_of(stored.object))
        mode = stat.S_IFREG | mode & (own.st_mode | 0o711)
        device, inode = _address(stored)
        fields = mode, inode, device, 1, own.st_uid, own.st_gid, size, *[mtime // 10**9] * 3
        return os.stat_result(fields, {f"st_{each}time_ns": mtime for each in "amc"})

    def _open(self) -> Assembled:
        with _reporting_loss(self._stored, self.name):
            original = _envelope(packed := _open_object(self._stored), self._stored).original
        self._files = packed.lineage.files + packed.lineage.base_files
        self._closers.append(closer := weakref.finalize(self, packed.close))
        closer.atexit = False  # A save in the background may still be reading it.
        return original

    def cuts(self, step: int) -> list[int]:
        return self._original.cuts(step)

    def fill(self, offset: int, out: memoryview, scratch: Scratch) -> None:
        try:
            self._original.fill(offset, out, scratch)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            # For want of descriptors the object was not kept open, and it has been stored anew.
            self._original = self._open()
            self._original.fill(offset, out, scratch)

    def _read_some(self, offset: int, out: memoryview) -> int:
        self.fill(offset, out := out[: max(0, self.size - offset)], Scratch())
        return len(out)

    def view(self, offset: int, size: int, scratch: Scratch) -> memoryview:
        self.fill(offset, out := scratch.take(size), scratch)
        return out

    def plan(self, offset: int, out: Place, fetch: Fetch) -> bool:
        for file in self._files if self.direct is not None else ():
            file.direct = self.direct
        try:
            return self._original.plan(offset, out, fetch)
        except OSError:  # `fill` opens it again, or says why not.
            return False

    def close(self) -> None:
        for close in self._closers:
            close()


def _address(stored: Stored) -> tuple[int, int]:
    """A device and an inode that no real file has, and that stay when the object is stored anew."""
    return -1, int(stored.sha256[:15], 16)
