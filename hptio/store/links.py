"""The links that stand for stored files, and the store's records of them.

`links/<sha256>/` has a JSON file for each of an object's links, with the access and the time of the
file that it replaced. Beside that lies a hard link to the link itself, its pin. A pin recognises
its link under any name, and its count of names tells a moved link from a deleted one. A copy of the
store has pins that count nothing, so an empty file is named after the inode of each true one.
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

from hptio.checkpoint.envelope import Envelope
from hptio.errors import warn
from hptio.folders.registry import registry_lock
from hptio.folders.staging import Stamp
from hptio.storage import platform
from hptio.storage.access import Access
from hptio.storage.folder import LocalFolder
from hptio.storage.publish import temporaries
from hptio.storage.publish.file import publish
from hptio.storage.publish.folder import make_folders
from hptio.storage.publish.locks import folder_lock
from hptio.storage.stored import stored_at
from hptio.store.objects import SHOWN_DIGITS, ids_in

State: TypeAlias = Literal["there", "moved", "gone"]

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class LeftError(Exception):
    """A file stays as it is. The message says why."""


class Record(NamedTuple):
    path: str
    #: What people know the file as: in a Hub cache, the snapshot's link to the blob.
    alias: str
    stamp: Stamp
    #: Equal for the hard links of one file, which are joined again. Empty for a copied link.
    group: str = ""
    #: Where its pin lies, once it is recorded.
    pin: str = ""


@dataclass(frozen=True)
class Link:
    """Where a link was made. If it has "moved", it still exists, under an unknown name."""

    path: str
    alias: str
    state: State


def target_of(path: str) -> tuple[str, str] | None:
    """The store and the object that a link names. None for any other entry."""
    stored = stored_at(path)
    return (stored.root, stored.sha256) if stored and stored.link == path else None


def _exchange(first: str, second: str) -> bool:
    """Swap two entries in one step. False where the system or the file system cannot."""
    if (renameat2 := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)) is None:
        return False
    names = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    if (failed := renameat2(*names, _RENAME_EXCHANGE)) and ctypes.get_errno() == errno.ENOENT:
        raise LeftError("it was removed meanwhile")
    return not failed


@contextmanager
def replacing(path: str, is_unchanged: Callable[[str], bool]) -> Iterator[str]:
    """Give a path at which to make the entry that replaces `path` at the exit.

    Other programs know no lock of ours. So the old entry is looked at once more when it is out of
    their reach, and is put back if one of them has just written or replaced it.
    """
    folder = os.path.dirname(path)
    with temporaries.work_folder(folder) as work:
        yield (new := os.path.join(work, "entry"))
        platform.sync_folder(work)
        with folder_lock(folder), registry_lock(LocalFolder(folder)):
            if not is_unchanged(path):
                raise LeftError("it changed meanwhile")
            if not _exchange(new, path):
                os.replace(new, path)
            else:
                is_done = False
                try:
                    is_done = is_unchanged(new)
                finally:
                    if not is_done:
                        os.replace(new, path)
                if not is_done:
                    raise LeftError("it changed meanwhile")
        platform.sync_folder(folder)


def private_record(path: str, envelope: Envelope) -> Record:
    """For a link that has no record. The envelope's mode may be that of a more public copy."""
    status = os.lstat(path)
    access = Access(envelope.mode & 0o700, status.st_uid, status.st_gid, {})
    return Record(path, path, Stamp(access, envelope.mtime))


def _read(pin: str) -> Record | None:
    try:
        with open(f"{pin}.json", "rb") as file:
            row = json.load(file)
        attributes = {name: bytes.fromhex(value) for name, value in row["attributes"].items()}
        stamp = Stamp(Access(row["mode"], row["uid"], row["gid"], attributes), row["mtime"])
        return Record(row["path"], row["alias"], stamp, row["group"], pin)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError):
        warn(
            f"{pin}.json is damaged. Delete it, and `hptio store add` the folder of its link again"
        )
        return Record(pin, f"{pin}.json", Stamp(Access(0o600, os.geteuid(), os.getegid(), {}), 0))


def _status(path: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.lstat(path)
    return None


def _is_pinned(record: Record, path: str) -> bool:
    pin, link = _status(record.pin), _status(path)
    return bool(pin and link and os.path.samestat(pin, link))


def _is_own(record: Record, path: str) -> bool:
    """Whether the record is that of this very link, and not of one that it is a copy of."""
    return _is_pinned(record, path) if _status(record.pin) else record.path == path


def _proof(pin: str, status: os.stat_result) -> str:
    return os.path.join(os.path.dirname(pin), f"inode-{status.st_ino}")


def _state(id: str, record: Record) -> State:
    """A link counts as moved unless its pin, or the restored file, proves that it is gone."""
    if (target := target_of(record.path)) and target[1] == id:
        return "there"
    if (pin := _status(record.pin)) and os.path.exists(_proof(record.pin, pin)):
        return "moved" if pin.st_nlink > 1 else "gone"
    file = _status(record.path)
    is_restored = file and stat.S_ISREG(file.st_mode) and file.st_mtime_ns == record.stamp.mtime
    return "gone" if is_restored else "moved"


def _pin(record: Record) -> None:
    with suppress(OSError):  # On another disk, a link can only be known by its path.
        os.link(record.path, record.pin, follow_symlinks=False)
    if _is_pinned(record, record.path):
        with suppress(OSError):
            os.close(os.open(_proof(record.pin, os.lstat(record.pin)), os.O_CREAT, 0o600))


class Links:
    """Only reading needs no lock on the store."""

    def __init__(self, root: str) -> None:
        self._root, self._folder = root, os.path.join(root, "links")

    def _pins_for(self, id: str, path: str) -> Iterator[str]:
        """The names that the records of a path take, the first one first."""
        digest = hashlib.blake2b(os.fsencode(path), digest_size=8).hexdigest()
        return (os.path.join(self._folder, id, f"{digest}-{n}") for n in itertools.count())

    def ids(self) -> list[str]:
        return ids_in(self._folder, "")

    def _records(self, id: str) -> list[Record]:
        names = []
        with suppress(FileNotFoundError):
            names = os.listdir(home := os.path.join(self._folder, id))
        pins = (os.path.join(home, n.removesuffix(".json")) for n in names if n.endswith(".json"))
        return sorted(filter(None, map(_read, pins)), key=lambda record: record.path)

    def of(self, id: str) -> list[Link]:
        """Those that are there come first."""
        links = (Link(each.path, each.alias, _state(id, each)) for each in self._records(id))
        return sorted(links, key=lambda link: link.state != "there")

    def name(self, id: str) -> str:
        """What people know an object by: one of its links, or else the start of its id."""
        return next((link.alias for link in self.of(id)), id[:SHOWN_DIGITS])

    def find(self, id: str, path: str) -> Record | None:
        """The record of a link. For a copy, that of the link which it was most likely made from."""
        if (usual := _read(next(self._pins_for(id, path)))) and _is_pinned(usual, path):
            return usual
        mtime, name = os.lstat(path).st_mtime_ns, os.path.basename(os.readlink(path))

        def likeness(record: Record) -> tuple[bool | int, ...]:
            return (
                _is_pinned(record, path),
                record.stamp.mtime == mtime,
                record.path == path,
                os.path.basename(record.path) == name,
            )

        records = self._records(id)
        if not (found := max(records, key=likeness, default=None)) or _is_own(found, path):
            return found
        # A copy may be of any of them, so it is as private as the most private.
        access = min(
            (each.stamp.access for each in records), key=lambda a: (a.mode & 0o077).bit_count()
        )
        return found._replace(group="", stamp=Stamp(access, found.stamp.mtime))

    def _note(self, id: str, record: Record) -> Record:
        """Write a record, in place of one for the same path unless its link lives elsewhere."""
        for pin in self._pins_for(id, record.path):
            is_alone = not (found := _status(pin)) or found.st_nlink < 2
            if is_alone or _is_pinned(record._replace(pin=pin), record.path):
                break
        path, alias, ((mode, uid, gid, attributes), mtime), group, _ = record
        row = {"path": path, "alias": alias, "mode": mode, "uid": uid, "gid": gid, "mtime": mtime}
        row |= {"attributes": {k: value.hex() for k, value in attributes.items()}, "group": group}
        make_folders(os.path.dirname(pin), durable=True)
        temporaries.discard(pin)
        with publish(f"{pin}.json", durable=True) as sink:
            sink.write(memoryview(json.dumps(row, indent=1).encode()))
        return record._replace(pin=pin)

    def make(self, id: str, record: Record, is_unchanged: Callable[[str], bool]) -> None:
        """Replace a file by a link. The record comes first, so that no link is ever unknown."""
        record = self._note(id, record)
        with replacing(record.path, is_unchanged) as new:
            os.symlink(os.path.join(self._root, "view", id, os.path.basename(record.path)), new)
            access, mtime = record.stamp
            with suppress(OSError):
                os.utime(new, ns=(mtime, mtime), follow_symlinks=False)
                os.chown(new, access.uid, access.gid, follow_symlinks=False)
        _pin(record)

    def learn(self, id: str, path: str, alias: str, known: Record) -> bool:
        """Record a link that was moved or copied from `known`. Returns whether it was unknown."""
        if known.pin and known.path == path and _is_own(known, path):
            _pin(known)
            return False
        record = self._note(id, known._replace(path=path, alias=alias))
        if _is_pinned(known, path) and not _is_pinned(known, known.path):
            os.rename(known.pin, record.pin)
            os.unlink(f"{known.pin}.json")
        _pin(record)
        return True

    def forget(self, id: str) -> None:
        temporaries.discard(os.path.join(self._folder, id))
