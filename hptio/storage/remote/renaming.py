"""Writing to a file system by a temporary name and a move, which is checked."""

import errno
import os
import posixpath
import re
import zlib
from contextlib import closing, suppress
from typing import Any

from hptio.errors import warn
from hptio.runtime.extras import require
from hptio.storage.prefetch import BLOCK_BYTES
from hptio.storage.remote.store import Store, Upload, version_in
from hptio.storage.urls import failures_at


class RenamingStore(Store):
    """WebHDFS, for one, reports a move or a removal that it refused in an answer nobody reads."""

    def upload(self, path: str) -> Upload:
        if re.search("::(az|abfss?)://", self._url):
            raise OSError(errno.ENOTSUP, "Azure has no safe move; write to it without the chain")
        return _Renamed(self, path)

    def version(self, path: str) -> dict[str, Any] | None:
        with suppress(FileNotFoundError), failures_at(self.name(path)):
            return version_in(self._info(path))
        return None

    def move(self, source: str, target: str) -> None:
        """Unlike the file system's own, it takes effect or raises."""
        fs = self.fs
        with failures_at(self.name(target)), self.turn:
            if type(fs).mv is require("fsspec", "s3").AbstractFileSystem.mv:
                # The same steps, but `mv` would take brackets in a path for a glob.
                fs.cp_file(source, target)
                if self._info(target)["size"] != self._info(source)["size"]:
                    raise OSError(errno.EIO, "the file system did not finish its copy")
                fs.rm_file(source)
            elif "gcs" in fs.protocol:
                fs.mv([source], [target])  # Only the paths in lists are no globs.
            else:
                fs.mv(source, target)
        if self.has(source) or not self.has(target):
            raise OSError(errno.EIO, "the file system did not move it there", self.name(target))

    def remove(self, path: str) -> None:
        super().remove(path)
        if self.has(path):
            raise OSError(errno.EIO, "the file system did not remove it", self.name(path))


class _Renamed(Upload):
    """Written under another name, since an fsspec file commits when it is closed or collected."""

    def __init__(self, store: RenamingStore, path: str) -> None:
        self._store, self._path = store, path
        self._temporary = posixpath.join(
            posixpath.dirname(path), f".hptio-{os.urandom(8).hex()}.tmp"
        )
        self._aside = f"{path}.{os.urandom(4).hex()}.old"
        self._file: Any = None
        self._crc = 0
        #: The version of the file that is being replaced, while it is at risk.
        self._old: dict[str, Any] | None = None

    def write(self, data: memoryview) -> None:
        with self._store.turn:
            if self._file is None:
                self._file = self._store.fs.open(self._temporary, "wb")
            self._file.write(bytes(data))
        self._crc = zlib.crc32(data, self._crc)

    def park(self) -> None:
        self.write(memoryview(b""))
        with self._store.turn:
            self._file.close()

    def commit(self, replace: bool) -> None:
        if self._file is None or not self._file.closed:
            self.park()
        store = self._store
        if store.kind(self._path) == "directory":  # A move would put the file inside.
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not replace:
            self._move_if_absent()
            return
        self._old = store.version(self._path)
        if self._old is None:
            self._move_in()
        elif not self._moves_over():
            store.move(self._path, self._aside)
            self._move_in()
            self._old = None
            try:
                store.remove(self._aside)
            except OSError as error:
                warn(f"the new file is in place, but the old one is left behind: {error}")
        self._old = None

    def _move_in(self) -> None:
        self._store.move(self._temporary, self._path)

    def _move_if_absent(self) -> None:
        self._store.check_absent(self._path)
        try:
            self._move_in()
        except OSError:
            if self._store.has(self._temporary):
                self._store.check_absent(self._path)
            raise

    def _moves_over(self) -> bool:
        """Over a file, SMB's move and some FTP servers' refuse, and HDFS's does nothing."""
        store = self._store
        try:
            self._move_in()
        except OSError:
            if store.version(self._path) != self._old or not store.has(self._temporary):
                raise
            return False
        # A copy may skip a file that exists. But a clock may also be too coarse to show a change.
        if store.version(self._path) == self._old and self._crc_in_place() != self._crc:
            raise OSError(errno.EIO, "the file system kept the old file; remove it first")
        return True

    def _crc_in_place(self) -> int:
        crc = 0
        with closing(self._store.open(self._path)) as source:
            for start in range(0, source.size, BLOCK_BYTES):
                crc = zlib.crc32(source.read(start, BLOCK_BYTES), crc)
        return crc

    def abort(self) -> None:
        if self._file is None:
            return
        with suppress(Exception), self._store.turn:
            self._file.close()
        if self._old is not None:
            self._restore()
        self._store.remove(self._temporary)

    def _restore(self) -> None:
        """Raises unless the old file is in its place, since the new one may be all that is left."""
        store = self._store
        with suppress(OSError):
            if store.has(self._aside) and not store.has(self._path):
                store.move(self._aside, self._path)
            is_intact = store.version(self._path) == self._old
            if not store.has(self._aside) and (is_intact or not store.has(self._temporary)):
                return
        raise OSError(
            errno.EIO,
            f"look for the old file at {store.name(self._aside)}, "
            f"and for the new one at {store.name(self._temporary)}",
        )
