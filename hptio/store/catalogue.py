"""An index of a store's objects, in SQLite. It holds nothing that they do not say themselves."""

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
from hptio.store.objects import DAMAGE, Entry, Objects, Staged
from hptio.store.sketch import Sketch

# A catalogue of another version is built anew.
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
_MOST_FOR_A_KEY = _MOST_RELATIVES = 32
_PATIENCE_SECONDS = 60


class Catalogue:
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

    def dependents(self, id: str, most: int = -1) -> list[str]:
        return self._column("SELECT id FROM bases WHERE base = ? LIMIT ?", id, most)

    def sketch(self, id: str) -> Sketch:
        """An empty one for an object that could not be read."""
        data = self._one("SELECT sketch FROM objects WHERE id = ?", id)
        return Sketch() if data is None else Sketch.from_bytes(data)

    def relatives(self, sketch: Sketch) -> list[str]:
        """The objects that share the most keys with a sketch. A rare key counts for more."""
        query = "SELECT number FROM keys WHERE key = ? ORDER BY number DESC LIMIT ?"
        votes = defaultdict[int, float](float)
        for key in sorted(sketch.keys(is_probe=True)):
            for number in (numbers := self._column(query, key, _MOST_FOR_A_KEY)):
                votes[number] += 1 / len(numbers)
        best = nlargest(_MOST_RELATIVES, votes, key=votes.__getitem__)
        query = "SELECT id FROM objects WHERE number = ?"
        return [self._one(query, number) for number in best]

    def pending(self) -> list[str]:
        return self._column("SELECT id FROM objects WHERE is_pending")

    def set_pending(self, ids: list[str], is_pending: bool) -> None:
        with self._database:
            for id in ids:
                self._run("UPDATE objects SET is_pending = ? WHERE id = ?", [is_pending, id])

    def _file(self, id: str, source_bytes: int, sketch: Sketch) -> None:
        query = "INSERT OR IGNORE INTO objects VALUES (NULL, ?, ?, 0, 0, ?)"
        if (added := self._run(query, [id, source_bytes, sketch.to_bytes()])).rowcount:
            rows = ((key, added.lastrowid) for key in sketch.keys())  # noqa: SIM118
            self._database.executemany("INSERT INTO keys VALUES (?, ?)", rows)

    def _set_entry(self, id: str, entry: Entry) -> None:
        self._run("UPDATE objects SET stored_bytes = ? WHERE id = ?", [entry.stored_bytes, id])
        self._run("DELETE FROM bases WHERE id = ?", [id])
        for base in entry.bases:
            self._run("INSERT OR IGNORE INTO bases VALUES (?, ?)", [id, base])

    def _mtime(self) -> int:
        with suppress(FileNotFoundError):
            return os.stat(self.objects.folder).st_mtime_ns
        return 0

    def commit(self, id: str, staged: Staged, source_bytes: int, sketch: Sketch) -> None:
        """Put an object in its place. After a kill in between, the next `refresh` sees to it."""
        with self._database:
            self._run("UPDATE state SET mtime = NULL")
        staged.commit()
        with self._database:
            self._file(id, source_bytes, sketch)
            self._set_entry(id, staged.entry)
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
        is_current = self._one("SELECT mtime FROM state") == (mtime := self._mtime())
        if is_current and not always:
            return
        with self._database:
            for id in self.objects.ids():
                if not (sizes := self.sizes(id)):
                    with suppress(*DAMAGE, ImportError), self.objects.original(id) as original:
                        packing = original.packing
                        self._file(id, packing.source.size, Sketch.of(packing.checkpoint))
                with suppress(*DAMAGE):
                    stored_bytes, bases = entry = self.objects.entry(id)
                    if not sizes or (sizes[1], set(self.bases(id))) != (stored_bytes, set(bases)):
                        self._set_entry(id, entry)
            if not is_current:
                self._run("UPDATE state SET mtime = ?", [mtime])


def _connect(path: str) -> sqlite3.Connection | None:
    """None if there is no usable catalogue."""
    with suppress(FileNotFoundError):
        os.stat(path)
        uri = f"file:{quote(os.fsencode(path))}?mode=rw"
        database = sqlite3.connect(uri, _PATIENCE_SECONDS, uri=True)
        try:
            if database.execute("PRAGMA user_version").fetchone()[0] == _VERSION:
                return database
        except sqlite3.DatabaseError as error:
            if isinstance(error, sqlite3.OperationalError):
                database.close()
                raise
        database.close()
    return None


def _discard(path: str) -> None:
    for name in (f"{path}-journal", path):
        with suppress(FileNotFoundError):
            os.unlink(name)


@contextmanager
def opened_catalogue(objects: Objects, *, is_copy: bool = False) -> Iterator[Catalogue]:
    """Open the catalogue, up to date. That needs the store's lock, unless `is_copy`.

    A copy lies in memory, and leaves the store as it is.
    """
    path = os.path.join(objects.root, "catalogue.sqlite")
    try:
        database = _connect(path)
        if is_copy:
            kept, database = database, sqlite3.connect(":memory:")
            if kept:
                with closing(kept):
                    kept.backup(database)
        elif database is None:
            _discard(path)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            database = sqlite3.connect(path, _PATIENCE_SECONDS)
        with closing(database):
            catalogue = Catalogue(database, objects)
            catalogue.refresh()
            yield catalogue
    except sqlite3.OperationalError as error:
        code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
        raise OSError(code, str(error), path) from error
    except sqlite3.DatabaseError as error:
        _discard(path)
        raise CorruptError(
            f"{path} was damaged ({error}), which costs no model. Run the command again, and it "
            "is built anew from the objects"
        ) from error
