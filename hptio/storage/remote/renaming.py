"""Writing to any other of fsspec's file systems, by a temporary name and a move."""

import errno
import os
import posixpath
import re
import zlib
from contextlib import closing, suppress
from typing import Any

from hptio.errors import warn
from hptio.runtime.lazy import require
from hptio.storage.prefetch import BLOCK_BYTES
from hptio.storage.remote.backend import Backend, Upload, version_in
from hptio.storage.urls import remote_errors


class RenamingBackend(Backend):
    """Checks each move and removal, since some file systems, like WebHDFS, refuse them silently."""

    def upload(self, path: str) -> Upload:
        if re.search("::(az|abfss?)://", self._url):
            raise OSError(errno.ENOTSUP, "Azure has no safe move; write to it without the chain")
        return _RenamedUpload(self, path)

    def version(self, path: str) -> dict[str, Any] | None:
        """The fields that change when a file is replaced. None if it is absent."""
        with suppress(FileNotFoundError), remote_errors(self.name(path)):
            return version_in(self._info(path))
        return None

    def move(self, source: str, target: str) -> None:
        """Move a file, and raise unless that has taken effect."""
        fs = self.fs
        with remote_errors(self.name(target)), self.connection_lock:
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


class _RenamedUpload(Upload):
    """An upload to a temporary name, since an fsspec file appears as soon as it is closed."""

    def __init__(self, backend: RenamingBackend, path: str) -> None:
        self._backend, self._path = backend, path
        self._temporary = posixpath.join(
            posixpath.dirname(path), f".hptio-{os.urandom(8).hex()}.tmp"
        )
        self._aside = f"{path}.{os.urandom(4).hex()}.old"
        self._file: Any = None
        self._crc = 0
        #: The version of the file that is being replaced, while it is at risk.
        self._old: dict[str, Any] | None = None

    def write(self, data: memoryview) -> None:
        with self._backend.connection_lock:
            if self._file is None:
                self._file = self._backend.fs.open(self._temporary, "wb")
            self._file.write(bytes(data))
        self._crc = zlib.crc32(data, self._crc)

    def flush(self) -> None:
        self.write(memoryview(b""))
        with self._backend.connection_lock:
            self._file.close()

    def commit(self, replace: bool) -> None:
        if self._file is None or not self._file.closed:
            self.flush()
        backend = self._backend
        if backend.kind(self._path) == "directory":  # A move would put the file inside.
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not replace:
            self._move_if_absent()
            return
        self._old = backend.version(self._path)
        if self._old is None:
            self._move_in()
        elif not self._try_move_over():
            backend.move(self._path, self._aside)
            self._move_in()
            self._old = None
            try:
                backend.remove(self._aside)
            except OSError as error:
                warn(f"the new file is in place, but the old one is left behind: {error}")
        self._old = None

    def _move_in(self) -> None:
        self._backend.move(self._temporary, self._path)

    def _move_if_absent(self) -> None:
        self._backend.check_absent(self._path)
        try:
            self._move_in()
        except OSError:
            if self._backend.has(self._temporary):
                self._backend.check_absent(self._path)
            raise

    def _try_move_over(self) -> bool:
        """Move the new file over the old one. Returns False if the file system will not.

        SMB and some FTP servers refuse such a move, and HDFS does nothing.
        """
        backend = self._backend
        try:
            self._move_in()
        except OSError:
            if backend.version(self._path) != self._old or not backend.has(self._temporary):
                raise
            return False
        # A copy may skip a file that exists. But a clock may also be too coarse to show a change.
        if backend.version(self._path) == self._old and self._crc_in_place() != self._crc:
            raise OSError(errno.EIO, "the file system kept the old file; remove it first")
        return True

    def _crc_in_place(self) -> int:
        crc = 0
        with closing(self._backend.open(self._path)) as source:
            for start in range(0, source.size, BLOCK_BYTES):
                crc = zlib.crc32(source.read(start, BLOCK_BYTES), crc)
        return crc

    def abort(self) -> None:
        if self._file is None:
            return
        with suppress(Exception), self._backend.connection_lock:
            self._file.close()
        if self._old is not None:
            self._restore()
        self._backend.remove(self._temporary)

    def _restore(self) -> None:
        """Put the old file back, or raise: the new one may then be all that is left."""
        backend = self._backend
        with suppress(OSError):
            if backend.has(self._aside) and not backend.has(self._path):
                backend.move(self._aside, self._path)
            is_intact = backend.version(self._path) == self._old
            if not backend.has(self._aside) and (is_intact or not backend.has(self._temporary)):
                return
        raise OSError(
            errno.EIO,
            f"look for the old file at {backend.name(self._aside)}, "
            f"and for the new one at {backend.name(self._temporary)}",
        )
