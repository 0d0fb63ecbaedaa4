"""An index of a store's objects, in SQLite. It can always be rebuilt from them."""

import errno
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from heapq import nlargest
from typing import Any
from urllib.parse import quote

from hptio.errors import CorruptError
from hptio.store.objects import OBJECT_ERRORS, ObjectInfo, Objects, StagedObject
from hptio.store.sketch import Sketch

# A catalogue of another version is rebuilt.
_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE objects (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, source_bytes INT, stored_bytes INT,
    -- Whether a relative has arrived that may be a better base.
    is_pending INT, sketch BLOB
);
CREATE INDEX pending ON objects (number) WHERE is_pending;
CREATE TABLE bases (id TEXT, base TEXT, PRIMARY KEY (id, base)) WITHOUT ROWID;
CREATE INDEX dependents ON bases (base);
CREATE TABLE keys (key INT, number INT, PRIMARY KEY (key, number)) WITHOUT ROWID;
-- When the objects' folder last changed. NULL while it is being changed.
CREATE TABLE state (mtime INT);
INSERT INTO state VALUES (NULL);
PRAGMA user_version = {_VERSION};
COMMIT;
"""
# Both keep a look-up short, however large a family is.
_MAX_PER_KEY = _MAX_RELATIVES = 32
_TIMEOUT_SECONDS = 60


class Catalogue:
    """Each object's sizes, bases and sketch, and the search keys that lead to its relatives."""

    def __init__(self, database: sqlite3.Connection, objects: Objects) -> None:
        self._database, self.objects = database, objects
        self._run = database.execute
        if not self._one("PRAGMA user_version"):
            database.executescript(_SCHEMA)

    def _column(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in self._run(query, values)]

    def _one(self, query: str, *values: object) -> Any:
        return next(iter(self._column(query, *values)), None)

    def ids(self) -> list[str]:
        return self._column("SELECT id FROM objects ORDER BY number")

    def sizes(self, id: str) -> tuple[int, int] | None:
        """The bytes of an object's original, and its own."""
        query = "SELECT source_bytes, stored_bytes FROM objects WHERE id = ?"
        sizes: tuple[int, int] | None = self._run(query, [id]).fetchone()
        return sizes

    def bases(self, id: str) -> list[str]:
        return self._column("SELECT base FROM bases WHERE id = ?", id)

    def dependents(self, id: str, limit: int = -1) -> list[str]:
        """The objects that have this one as a base."""
        return self._column("SELECT id FROM bases WHERE base = ? LIMIT ?", id, limit)

    def sketch(self, id: str) -> Sketch:
        """An object's sketch, which is empty if the object could not be read."""
        data = self._one("SELECT sketch FROM objects WHERE id = ?", id)
        return Sketch() if data is None else Sketch.from_bytes(data)

    def relatives(self, sketch: Sketch) -> list[str]:
        """The objects that share the most keys with a sketch. A rare key counts for more."""
        query = "SELECT number FROM keys WHERE key = ? ORDER BY number DESC LIMIT ?"
        votes = defaultdict[int, float](float)
        for key in sorted(sketch.search_keys(is_query=True)):
            numbers = self._column(query, key, _MAX_PER_KEY)
            for number in numbers:
                votes[number] += 1 / len(numbers)
        best = nlargest(_MAX_RELATIVES, votes, key=votes.__getitem__)
        query = "SELECT id FROM objects WHERE number = ?"
        return [self._one(query, number) for number in best]

    def pending(self) -> list[str]:
        """The objects for which a better base may have arrived."""
        return self._column("SELECT id FROM objects WHERE is_pending")

    def set_pending(self, ids: list[str], is_pending: bool) -> None:
        with self._database:
            for id in ids:
                self._run("UPDATE objects SET is_pending = ? WHERE id = ?", [is_pending, id])

    def _insert(self, id: str, source_bytes: int, sketch: Sketch) -> None:
        query = "INSERT OR IGNORE INTO objects VALUES (NULL, ?, ?, 0, 0, ?)"
        added = self._run(query, [id, source_bytes, sketch.to_bytes()])
        if added.rowcount:
            rows = ((key, added.lastrowid) for key in sketch.search_keys())
            self._database.executemany("INSERT INTO keys VALUES (?, ?)", rows)

    def _set_info(self, id: str, info: ObjectInfo) -> None:
        self._run("UPDATE objects SET stored_bytes = ? WHERE id = ?", [info.stored_bytes, id])
        self._run("DELETE FROM bases WHERE id = ?", [id])
        for base in info.bases:
            self._run("INSERT OR IGNORE INTO bases VALUES (?, ?)", [id, base])

    def _mtime(self) -> int:
        with suppress(FileNotFoundError):
            return os.stat(self.objects.folder).st_mtime_ns
        return 0

    def commit(self, id: str, staged: StagedObject, source_bytes: int, sketch: Sketch) -> None:
        """Move a staged object into the store and index it. After a kill, `refresh` indexes it."""
        with self._database:
            self._run("UPDATE state SET mtime = NULL")
        staged.commit()
        with self._database:
            self._insert(id, source_bytes, sketch)
            self._set_info(id, staged.info)
            self._run("UPDATE state SET mtime = ?", [self._mtime()])

    def forget(self, id: str) -> None:
        with self._database:
            number = self._one("SELECT number FROM objects WHERE id = ?", id)
            self._run("DELETE FROM keys WHERE number = ?", [number])
            self._run("DELETE FROM objects WHERE id = ?", [id])
            self._run("DELETE FROM bases WHERE id = ?", [id])
            self._run("UPDATE state SET mtime = ?", [self._mtime()])

    def refresh(self, always: bool = False) -> None:
        """Read the objects' indexes, if their folder has changed in a way that is not recorded.

        What is known of a damaged or missing object stays, so that its bases count as needed.
        """
        recorded, mtime = self._one("SELECT mtime FROM state"), self._mtime()
        is_current = recorded == mtime
        if is_current and not always:
            return
        with self._database:
            for id in self.objects.ids():
                self._reindex(id)
            if not is_current:
                self._run("UPDATE state SET mtime = ?", [mtime])

    def _reindex(self, id: str) -> None:
        sizes = self.sizes(id)
        if not sizes:
            with suppress(*OBJECT_ERRORS, ImportError), self.objects.open_original(id) as original:
                packing = original.packing
                self._insert(id, packing.source.size, Sketch.of(packing.checkpoint))
        with suppress(*OBJECT_ERRORS):
            info = self.objects.info(id)
            if not sizes or sizes[1] != info.stored_bytes or {*self.bases(id)} != {*info.bases}:
                self._set_info(id, info)


def _connect(path: str) -> sqlite3.Connection | None:
    """Open the database, or give None if it is missing, damaged or of another version."""
    with suppress(FileNotFoundError):
        os.stat(path)
        uri = f"file:{quote(os.fsencode(path))}?mode=rw"
        database = sqlite3.connect(uri, _TIMEOUT_SECONDS, uri=True)
        try:
            if database.execute("PRAGMA user_version").fetchone()[0] == _VERSION:
                return database
        except sqlite3.DatabaseError as error:
            if isinstance(error, sqlite3.OperationalError):
                database.close()
                raise
        database.close()
    return None


def _delete_database(path: str) -> None:
    for name in (f"{path}-journal", path):
        with suppress(FileNotFoundError):
            os.unlink(name)


@contextmanager
def open_catalogue(objects: Objects, *, in_memory: bool = False) -> Iterator[Catalogue]:
    """Open the catalogue, up to date. That needs the store's lock, unless `in_memory`.

    With `in_memory` it is a copy, whose changes leave the store as it is.
    """
    path = os.path.join(objects.root, "catalogue.sqlite")
    try:
        database = _connect(path)
        if in_memory:
            on_disk, database = database, sqlite3.connect(":memory:")
            if on_disk:
                with closing(on_disk):
                    on_disk.backup(database)
        elif database is None:
            _delete_database(path)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            database = sqlite3.connect(path, _TIMEOUT_SECONDS)
        with closing(database):
            catalogue = Catalogue(database, objects)
            catalogue.refresh()
            yield catalogue
    except sqlite3.OperationalError as error:
        code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
        raise OSError(code, str(error), path) from error
    except sqlite3.DatabaseError as error:
        _delete_database(path)
        raise CorruptError(
            f"{path} was damaged ({error}), but no model is lost. Run the command again, which "
            "rebuilds it from the objects"
        ) from error
