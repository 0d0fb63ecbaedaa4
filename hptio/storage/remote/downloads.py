"""Files that had to be fetched whole, in temporary files that have no name."""

import os
import shutil
import tempfile
import threading
from typing import IO

from hptio.storage import platform
from hptio.storage.descriptors import SelfClosingFile, is_spare
from hptio.storage.source import FileSource, Source


class _Stretch(Source):
    def __init__(self, file: IO[bytes], start: int, size: int, name: str) -> None:
        self._file: IO[bytes] | None = file
        self._start, self.size, self.name = start, size, name

    def _read_some(self, offset: int, out: memoryview) -> int:
        if (file := self._file) is None:
            raise ValueError(f"{self.name} is closed")
        return platform.read_at(
            file.fileno(), out[: max(0, self.size - offset)], self._start + offset
        )

    def close(self) -> None:
        self._file = None


class Downloads:
    """Once descriptors are scarce, they share one file. For any number of threads."""

    def __init__(self) -> None:
        #: By process, since a forked child would append at its parent's offset.
        self._shared: dict[int, tuple[IO[bytes], IO[bytes], threading.Lock]] = {}

    def keep(self, download: IO[bytes], name: str) -> Source:
        """The caller may close `download` afterwards."""
        download.flush()
        own = SelfClosingFile(os.dup(download.fileno()))
        if is_spare(own.fileno()):
            return FileSource(own, name)
        if (pid := os.getpid()) not in self._shared:
            with tempfile.TemporaryFile() as new:
                file = SelfClosingFile(os.dup(new.fileno()), "r+")
            self._shared.setdefault(pid, (file, platform.reader_of(file), threading.Lock()))
        shared, reader, lock = self._shared[pid]
        size = download.seek(0, os.SEEK_END)
        download.seek(0)
        with lock, open(shared.fileno(), "wb", closefd=False) as buffered:
            start = buffered.tell()
            shutil.copyfileobj(download, buffered)
        return _Stretch(reader, start, size, name)
