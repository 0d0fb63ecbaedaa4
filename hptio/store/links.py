"""The links that stand for stored files, and the store's records of them.

`links/<sha256>.json` lists an object's links, each with the access and the time of the file that it
replaced. Beside it lies a hard link to each of them, its pin. A pin recognises its link under any
name, and its count of names tells a link that was moved from one that was deleted.
"""

import ctypes
import errno
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hptio.errors import CorruptError
from hptio.folders.registry import registry_lock
from hptio.folders.staging import Stamp
from hptio.storage.access import Access
from hptio.storage.folder import LocalFolder
from hptio.storage.publish import temporaries
from hptio.storage.publish.file import publish, sync_folder
from hptio.storage.publish.locks import folder_lock
from hptio.storage.stored import stored_at
from hptio.store.objects import ids_in

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class LeftError(Exception):
    """A file stays as it is. The message says why."""


class Record(NamedTuple):
    path: str
    #: What people know the file as: in a Hub cache, the snapshot's link to the blob.
    alias: str
    stamp: Stamp
    #: Of the file, so that its hard links are joined again.
    inode: int
    #: The name of its pin.
    pin: str


@dataclass(frozen=True)
class Link:
    """Where a link was made. If it has "moved", it still exists, under an unknown name."""

    path: str
    alias: str
    state: Literal["there", "moved", "gone"]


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
        sync_folder(work)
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
        sync_folder(folder)


class Links:
    """Only reading needs no lock on the store."""

    def __init__(self, root: str) -> None:
        self._root, self.folder = root, os.path.join(root, "links")

    def _file(self, id: str) -> str:
        return os.path.join(self.folder, f"{id}.json")

    def ids(self) -> list[str]:
        return ids_in(self.folder, ".json")

    def records(self, id: str) -> list[Record]:
        records = []
        try:
            with open(self._file(id), "rb") as file:
                for each in json.load(file):
                    attributes = {k: bytes.fromhex(v) for k, v in each["attributes"].items()}
                    access = Access(each["mode"], each["uid"], each["gid"], attributes)
                    stamp, pin = Stamp(access, each["mtime"]), os.path.basename(each["pin"])
                    records.append(Record(each["path"], each["alias"], stamp, each["inode"], pin))
        except FileNotFoundError:
            pass
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CorruptError(
                f"{self._file(id)} is damaged, which costs no weights. Delete it, and `hptio store "
                "add` the folders of its links again"
            ) from error
        return records

    def _write(self, id: str, records: list[Record]) -> None:
        rows = []
        for path, alias, ((mode, uid, gid, attributes), mtime), inode, pin in records:
            row = {"path": path, "alias": alias, "mode": mode, "uid": uid, "gid": gid}
            row |= {"attributes": {name: value.hex() for name, value in attributes.items()}}
            rows.append(row | {"mtime": mtime, "inode": inode, "pin": pin})
        with temporaries.work_folder(self._root) as work:
            with publish(new := os.path.join(work, "records"), durable=True) as sink:
                sink.write(memoryview(json.dumps(rows, indent=1).encode()))
            os.replace(new, self._file(id))
        sync_folder(self.folder)

    def _pin_status(self, record: Record) -> os.stat_result | None:
        with suppress(FileNotFoundError):
            return os.lstat(os.path.join(self.folder, record.pin))
        return None

    def _pin(self, record: Record) -> None:
        if self._pin_status(record) is None:
            with suppress(OSError):  # On another disk, a link can only be known by its path.
                os.link(record.path, os.path.join(self.folder, record.pin), follow_symlinks=False)

    def _state(self, id: str, record: Record) -> Literal["there", "moved", "gone"]:
        pin, is_there = self._pin_status(record), False
        if (target := target_of(record.path)) and target[1] == id:
            is_there = True
            if pin is None or os.path.samestat(pin, os.lstat(record.path)):
                return "there"
        return "moved" if pin and pin.st_nlink > 1 else "there" if is_there else "gone"

    def of(self, id: str) -> list[Link]:
        return [Link(each.path, each.alias, self._state(id, each)) for each in self.records(id)]

    def name(self, id: str) -> str:
        """What people know an object by: one of its links, or else the start of its id."""
        links = sorted(self.of(id), key=lambda link: link.state != "there")
        return links[0].alias if links else id[:12]

    def find(self, id: str, path: str) -> Record | None:
        """The record of a link. For a copy, that of the link which it was most likely made from."""
        status, name = os.lstat(path), os.path.basename(os.readlink(path))

        def likeness(record: Record) -> tuple[bool | int, ...]:
            pin, (access, mtime) = self._pin_status(record), record.stamp
            return (
                bool(pin and os.path.samestat(pin, status)),
                record.path == path,
                mtime == status.st_mtime_ns,
                os.path.basename(record.path) == name,
                -(access.mode & 0o077).bit_count(),  # When in doubt, the more private.
            )

        return max(reversed(self.records(id)), key=likeness, default=None)

    def _note(self, id: str, new: Record) -> None:
        """Add a record, in place of those for the same path or the same link."""
        kept, dropped = list[Record](), list[Record]()
        for each in self.records(id):
            if each.pin != new.pin:
                is_kept = each.path != new.path or self._state(id, each) == "moved"
                (kept if is_kept else dropped).append(each)
        self._write(id, [*kept, new])
        for each in dropped:
            temporaries.discard(os.path.join(self.folder, each.pin))

    def make(self, id: str, record: Record, is_unchanged: Callable[[str], bool]) -> None:
        """Replace a file by a link. The record comes first, so that no link is ever unknown."""
        self._note(id, record := record._replace(pin=_new_pin(id)))
        with replacing(record.path, is_unchanged) as new:
            os.symlink(os.path.join(self._root, "view", id, os.path.basename(record.path)), new)
            access, mtime = record.stamp
            with suppress(OSError):
                os.utime(new, ns=(mtime, mtime), follow_symlinks=False)
                os.chown(new, access.uid, access.gid, follow_symlinks=False)
        self._pin(record)

    def learn(self, id: str, found: Record) -> bool:
        """Record a link that was moved or copied. Returns whether it was unknown.

        `found` has the stamp to fall back on.
        """
        known, path = self.find(id, found.path), found.path
        record = known._replace(path=path, alias=found.alias) if known else found
        pin = known and self._pin_status(known)
        is_pinned = bool(pin and os.path.samestat(pin, os.lstat(path)))
        if known and known.path == path and (is_pinned or not pin):
            self._pin(known)
            return False
        if not (known and is_pinned and self._state(id, known) == "moved"):
            record = record._replace(pin=_new_pin(id))
        self._note(id, record)
        self._pin(record)
        return True

    def forget(self, id: str) -> None:
        for name in os.listdir(self.folder):
            if name.startswith(f"{id}-"):
                os.unlink(os.path.join(self.folder, name))
        with suppress(FileNotFoundError):
            os.unlink(self._file(id))


def _new_pin(id: str) -> str:
    return f"{id}-{os.urandom(6).hex()}"
