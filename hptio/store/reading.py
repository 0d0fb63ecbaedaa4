"""Reads the original that a link into a store stands for. `storage` imports this on demand."""

import errno
import os
import re
import stat
import weakref
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.virtual_file import Envelope
from hptio.errors import CorruptError, FormatError, HptioError
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.folders.packed import envelope_of
from hptio.formats.registry import HPT
from hptio.runtime.memory import Scratch
from hptio.storage.access import Access, Stamp, version_of
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.folder import LocalFolder, Location
from hptio.storage.listing import real_name
from hptio.storage.source import Source, address_of, open_path
from hptio.storage.stored import LostObjectError, StoreAddress, stored_at

_MAX_ATTEMPTS, _MAX_CACHED_STATUSES = 10, 4096


@contextmanager
def _as_lost_object_error(stored: StoreAddress, name: str) -> Iterator[None]:
    """Turn the errors of a missing or damaged object into one that names its link."""
    try:
        if stored_at(stored.object) or not stat.S_ISREG(os.stat(stored.object).st_mode):
            raise FormatError(f"{stored.object} is no plain file")
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise LostObjectError(
            f"{name} is a link into the store {stored.root}, but its object {stored.sha256}.hpt is "
            "gone. If the store has moved, `hptio store add --store NEW` repairs the link"
        ) from None
    except (CorruptError, FormatError) as error:
        raise LostObjectError(
            f"{name} is a link into a store, but its object cannot be read: {error}"
        ) from error


def _status(stored: StoreAddress, size: int, stamp: Stamp) -> os.stat_result:
    """Make up the `os.stat` result of an original."""
    (mode, uid, gid, _), mtime = stamp
    # No real file has this device, and the inode stays when the object is rewritten.
    device, inode = -1, int(stored.sha256[:15], 16)
    fields = stat.S_IFREG | mode, inode, device, 1, uid, gid, size, *[mtime // 10**9] * 3
    return os.stat_result(fields, {f"st_{each}time_ns": mtime for each in "amc"})


def _status_from_object(envelope: Envelope, stored: StoreAddress) -> os.stat_result:
    """The status without a link's record. It is owner-only: the mode may be a public copy's."""
    own = os.stat(stored.object)
    access = Access(envelope.mode & 0o700, own.st_uid, own.st_gid, {})
    return _status(stored, envelope.original.size, Stamp(access, envelope.mtime))


@lru_cache(_MAX_CACHED_STATUSES)
def _cached_status(stored: StoreAddress, version: Hashable) -> os.stat_result:
    with closing(open_path(stored.object)) as source:
        return _status_from_object(
            envelope_of(HPT.read(source, LoadOptions()), stored.sha256), stored
        )


def _is_still_at_its_path(file: Source) -> bool:
    try:
        return file.address == address_of(os.stat(file.name))
    except FileNotFoundError:
        return False


def _open_object(stored: StoreAddress) -> Checkpoint:
    """Open an object with its bases, and again if one of them is rewritten meanwhile.

    The bases that it had until then may be gone by the time that they are looked for.
    """
    folder = LocalFolder(os.path.dirname(stored.object))

    def attempt() -> Checkpoint:
        return open_packed(
            Location(open_path(stored.object), folder), LoadOptions(), lambda _: None
        )

    for _ in range(_MAX_ATTEMPTS):
        version = version_of(stored.object)
        try:
            packed = attempt()
        except HptioError:
            if version_of(stored.object) == version:
                raise
        else:
            if all(
                map(
                    _is_still_at_its_path,
                    packed.dependencies.files + packed.dependencies.base_files,
                )
            ):
                return packed
            packed.close()
    return attempt()


def _is_mounted(view: str) -> bool:
    """Whether the view is mounted. The mount is asked only as a last resort: it may hang."""
    with suppress(OSError), open("/proc/self/mounts", "rb") as mounts:
        escaped = re.sub(rb"[ \t\n\\]", lambda each: b"\\%03o" % each[0][0], os.fsencode(view))
        return b" %s " % escaped in mounts.read()
    return os.path.ismount(view)


def _stray_file(stored: StoreAddress) -> str | None:
    """The real file, if any, that a program has written through the link, with no mount."""
    assert stored.link
    view = os.path.join(stored.root, "view")
    path = os.path.join(view, stored.sha256, os.path.basename(os.readlink(stored.link)))
    return path if not _is_mounted(view) and os.path.isfile(path) else None


class StoredFile(Source):
    """The original of an object. It closes by itself once nobody holds it."""

    has_checksums = True

    def __init__(self, stored: StoreAddress, name: str) -> None:
        self.name, self._stored = name, stored
        if stored.link and (stray := _stray_file(stored)):
            raise LostObjectError(
                f"a program wrote {stray} through the link {name}, with no mount. "
                "Move that file over the link, or delete it to get the stored one again"
            )
        self._closers: list[weakref.finalize[[], StoredFile]] = []
        self._open()
        self.size, self.address = self.status.st_size, address_of(self.status)

    @staticmethod
    def status_of(stored: StoreAddress, name: str) -> os.stat_result:
        """What `os.stat` would say of the original."""
        with _as_lost_object_error(stored, name):
            own = os.stat(stored.object)
            status = _cached_status(stored._replace(link=None), (own.st_ino, own.st_ctime_ns))
        stamp = StoredFile.stamp_of(stored)
        return _status(stored, status.st_size, stamp) if stamp else status

    @staticmethod
    def stamp_of(stored: StoreAddress) -> Stamp | None:
        """The access and the time of the very file that a link replaced, if they are on record."""
        if stored.link:
            from hptio.store.links import Links  # Imported late, since a load does not need it.

            with suppress(OSError, CorruptError):
                record = Links(stored.root).find(stored.sha256, real_name(stored.link))
                return record.stamp if record else None
        return None

    def _open(self) -> None:
        with _as_lost_object_error(self._stored, self.name):
            packed = _open_object(self._stored)
            closer = weakref.finalize(self, packed.close)
            self._closers.append(closer)
            closer.atexit = False  # A save in the background may still be reading it.
            envelope = envelope_of(packed, self._stored.sha256)
            self.status = _status_from_object(envelope, self._stored)
        self._original = envelope.original
        self._files = packed.dependencies.files + packed.dependencies.base_files

    def cuts(self, step: int) -> list[int]:
        return self._original.cuts(step)

    def fill(self, offset: int, out: memoryview, scratch: Scratch) -> None:
        try:
            self._original.fill(offset, out, scratch)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            # For want of descriptors the object was not kept open, and it has been rewritten.
            self._open()
            self._original.fill(offset, out, scratch)

    def _read_some(self, offset: int, out: memoryview) -> int:
        out = out[: max(0, self.size - offset)]
        self.fill(offset, out, Scratch())
        return len(out)

    def view(self, offset: int, size: int, scratch: Scratch) -> memoryview:
        out = scratch.take(size)
        self.fill(offset, out, scratch)
        return out

    def plan(self, offset: int, out: ReadTarget, fetch: Fetch) -> bool:
        if self.direct is not None:
            for file in self._files:
                file.direct = self.direct
        try:
            return self._original.plan(offset, out, fetch)
        except OSError:  # `fill` opens it again, or says why not.
            return False

    def close(self) -> None:
        for close in self._closers:
            close()
