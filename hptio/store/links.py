"""The links that stand for stored files, and the store's records of them.

For each link to an object, `links/<sha256>/` has three entries:

- A JSON record, with the access and the time of the file that the link replaced.
- A pin, which is a hard link to the link itself. It recognises its link under any name, and its
  link count tells a moved link from a deleted one.
- An empty marker that is named after the pin's inode. In a copy of the store the pins have other
  inodes, which shows that their link counts mean nothing.
"""

import ctypes
import errno
import hashlib
import itertools
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from hptio.checkpoint.virtual_file import Envelope
from hptio.errors import warn
from hptio.folders.delta_notes import notes_lock
from hptio.packing.originals import SkipFileError
from hptio.storage import platform
from hptio.storage.access import Access, Stamp
from hptio.storage.folder import LocalFolder
from hptio.storage.publish import temporaries
from hptio.storage.publish.file import publish
from hptio.storage.publish.folder import make_folders
from hptio.storage.publish.locks import folder_lock
from hptio.storage.stored import stored_at
from hptio.store.objects import SHORT_ID_LENGTH, ids_in

LinkState: TypeAlias = Literal["there", "moved", "gone"]

#: Why a file is skipped.
CHANGED = "it changed meanwhile"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class LinkRecord(NamedTuple):
    """What `restore` needs to know of the file that a link replaced."""

    path: str
    #: What people know the file as: in a Hub cache, the snapshot's link to the blob.
    alias: str
    stamp: Stamp
    #: Equal for the hard links of one file, which are joined again. Empty for a copied link.
    group: str = ""
    #: Where its pin lies, once it is recorded.
    pin: str = ""


@dataclass(frozen=True)
class LinkStatus:
    """Where a link was made. If it has "moved", it still exists, under an unknown name."""

    path: str
    alias: str
    state: LinkState


def target_of(path: str) -> tuple[str, str] | None:
    """The store's root and the object's id that a link names. None for any other entry."""
    stored = stored_at(path)
    return (stored.root, stored.sha256) if stored and stored.link == path else None


def _exchange(first: str, second: str) -> bool:
    """Swap two entries in one step. False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    failed = renameat2(*paths, _RENAME_EXCHANGE)
    if failed and ctypes.get_errno() == errno.ENOENT:
        raise SkipFileError("it was removed meanwhile")
    return not failed


@contextmanager
def replace_if_unchanged(path: str, is_unchanged: Callable[[str], bool]) -> Iterator[str]:
    """Give a temporary path, whose entry replaces `path` at the exit.

    Other programs ignore our locks. So the old entry is checked once more when it is out of their
    reach, and is put back if one of them has just written or replaced it.
    """
    folder = os.path.dirname(path)
    with temporaries.work_folder(folder) as work:
        temporary = os.path.join(work, "entry")
        yield temporary
        platform.sync_folder(work)
        with folder_lock(folder), notes_lock(LocalFolder(folder)):
            if not is_unchanged(path):
                raise SkipFileError(CHANGED)
            if _exchange(temporary, path):
                try:
                    if not is_unchanged(temporary):
                        raise SkipFileError(CHANGED)
                except BaseException:
                    os.replace(temporary, path)
                    raise
            else:
                os.replace(temporary, path)
        platform.sync_folder(folder)


def owner_only_record(path: str, envelope: Envelope) -> LinkRecord:
    """A record for a link that has none. The envelope's mode may be that of a more public copy."""
    status = os.lstat(path)
    access = Access(envelope.mode & 0o700, status.st_uid, status.st_gid, {})
    return LinkRecord(path, path, Stamp(access, envelope.mtime))


def _read_record(pin: str) -> LinkRecord | None:
    try:
        with open(f"{pin}.json", "rb") as file:
            row = json.load(file)
        attributes = {name: bytes.fromhex(value) for name, value in row["attributes"].items()}
        stamp = Stamp(Access(row["mode"], row["uid"], row["gid"], attributes), row["mtime"])
        return LinkRecord(row["path"], row["alias"], stamp, row["group"], pin)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError):
        warn(
            f"{pin}.json is damaged. Delete it, and `hptio store add` the folder of its link again"
        )
        return LinkRecord(
            pin, f"{pin}.json", Stamp(Access(0o600, os.geteuid(), os.getegid(), {}), 0)
        )


def _lstat(path: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.lstat(path)
    return None


def _is_pinned(record: LinkRecord, path: str) -> bool:
    """Whether the record's pin is a hard link to the link at `path`."""
    pin, link = _lstat(record.pin), _lstat(path)
    return bool(pin and link and os.path.samestat(pin, link))


def _is_own(record: LinkRecord, path: str) -> bool:
    """Whether the record is that of this very link, and not of one that it is a copy of."""
    return _is_pinned(record, path) if _lstat(record.pin) else record.path == path


def _inode_marker(pin: str, status: os.stat_result) -> str:
    return os.path.join(os.path.dirname(pin), f"inode-{status.st_ino}")


def _state(id: str, record: LinkRecord) -> LinkState:
    """What has become of a link. It counts as moved, unless something proves that it is gone."""
    target = target_of(record.path)
    if target and target[1] == id:
        return "there"
    pin = _lstat(record.pin)
    if pin and os.path.exists(_inode_marker(record.pin, pin)):
        return "moved" if pin.st_nlink > 1 else "gone"
    file = _lstat(record.path)
    is_restored = file and stat.S_ISREG(file.st_mode) and file.st_mtime_ns == record.stamp.mtime
    return "gone" if is_restored else "moved"


def _pin(record: LinkRecord) -> None:
    """Create the pin of a link, and its marker."""
    with suppress(OSError):  # On another disk, a link can only be known by its path.
        os.link(record.path, record.pin, follow_symlinks=False)
    if _is_pinned(record, record.path):
        with suppress(OSError):
            os.close(os.open(_inode_marker(record.pin, os.lstat(record.pin)), os.O_CREAT, 0o600))


class Links:
    """The records in `<root>/links`. Changing them needs the store's lock."""

    def __init__(self, root: str) -> None:
        self._root, self._folder = root, os.path.join(root, "links")

    def _pin_paths(self, id: str, path: str) -> Iterator[str]:
        """The paths that the pin of a link may have, in the order in which they are tried."""
        digest = hashlib.blake2b(os.fsencode(path), digest_size=8).hexdigest()
        return (os.path.join(self._folder, id, f"{digest}-{n}") for n in itertools.count())

    def ids(self) -> list[str]:
        return ids_in(self._folder, "")

    def _records(self, id: str) -> list[LinkRecord]:
        folder, names = os.path.join(self._folder, id), []
        with suppress(FileNotFoundError):
            names = os.listdir(folder)
        pins = (os.path.join(folder, n.removesuffix(".json")) for n in names if n.endswith(".json"))
        return sorted(filter(None, map(_read_record, pins)), key=lambda record: record.path)

    def of(self, id: str) -> list[LinkStatus]:
        """The links to an object. Those that are still in their place come first."""
        links = (LinkStatus(each.path, each.alias, _state(id, each)) for each in self._records(id))
        return sorted(links, key=lambda link: link.state != "there")

    def name(self, id: str) -> str:
        """What people know an object by: one of its links, or else the start of its id."""
        return next((link.alias for link in self.of(id)), id[:SHORT_ID_LENGTH])

    def find(self, id: str, path: str) -> LinkRecord | None:
        """The record of a link. For a copy, that of the link which it was most likely made from."""
        usual = _read_record(next(self._pin_paths(id, path)))
        if usual and _is_pinned(usual, path):
            return usual
        mtime, name = os.lstat(path).st_mtime_ns, os.path.basename(os.readlink(path))

        def likeness(record: LinkRecord) -> tuple[bool | int, ...]:
            return (
                _is_pinned(record, path),
                record.stamp.mtime == mtime,
                record.path == path,
                os.path.basename(record.path) == name,
            )

        records = self._records(id)
        best = max(records, key=likeness, default=None)
        if not best or _is_own(best, path):
            return best
        # A copy may be of any of them, so it is as private as the most private.
        accesses = [record.stamp.access for record in records]
        access = min(accesses, key=lambda each: (each.mode & 0o077).bit_count())
        return best._replace(group="", stamp=Stamp(access, best.stamp.mtime))

    def _write_record(self, id: str, record: LinkRecord) -> LinkRecord:
        """Write a record, over an earlier one for the same path unless that link has moved."""
        for pin in self._pin_paths(id, record.path):
            status = _lstat(pin)
            is_unused = not status or status.st_nlink < 2
            if is_unused or _is_pinned(record._replace(pin=pin), record.path):
                break
        (mode, uid, gid, attributes), mtime = record.stamp
        row = {
            "path": record.path,
            "alias": record.alias,
            "mode": mode,
            "uid": uid,
            "gid": gid,
            "mtime": mtime,
            "attributes": {name: value.hex() for name, value in attributes.items()},
            "group": record.group,
        }
        make_folders(os.path.dirname(pin), durable=True)
        temporaries.discard(pin)
        with publish(f"{pin}.json", durable=True) as sink:
            sink.write(memoryview(json.dumps(row, indent=1).encode()))
        return record._replace(pin=pin)

    def create(self, id: str, record: LinkRecord, is_unchanged: Callable[[str], bool]) -> None:
        """Replace a file by a link. The record comes first, so that no link is ever unknown."""
        record = self._write_record(id, record)
        with replace_if_unchanged(record.path, is_unchanged) as new:
            os.symlink(os.path.join(self._root, "view", id, os.path.basename(record.path)), new)
            access, mtime = record.stamp
            with suppress(OSError):
                os.utime(new, ns=(mtime, mtime), follow_symlinks=False)
                os.chown(new, access.uid, access.gid, follow_symlinks=False)
        _pin(record)

    def register(self, id: str, path: str, alias: str, known: LinkRecord) -> bool:
        """Record a link that was moved or copied from `known`. Returns whether it was unknown."""
        if known.pin and known.path == path and _is_own(known, path):
            _pin(known)
            return False
        record = self._write_record(id, known._replace(path=path, alias=alias))
        if _is_pinned(known, path) and not _is_pinned(known, known.path):
            os.rename(known.pin, record.pin)
            os.unlink(f"{known.pin}.json")
        _pin(record)
        return True

    def forget(self, id: str) -> None:
        temporaries.discard(os.path.join(self._folder, id))
