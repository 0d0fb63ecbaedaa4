"""Files that had to be fetched whole, in temporary files that have no name."""

import os
import shutil
import tempfile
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
    """Once descriptors are scarce, they share one file. For one thread of one process."""

    def __init__(self) -> None:
        self._shared: SelfClosingFile | None = None

    def keep(self, download: IO[bytes], name: str) -> Source:
        """The caller may close `download` afterwards."""
        download.flush()
        own = SelfClosingFile(os.dup(download.fileno()))
        if is_spare(own.fileno()):
            return FileSource(own, name)
        if self._shared is None:
            with tempfile.TemporaryFile() as new:
                self._shared = SelfClosingFile(os.dup(new.fileno()), "r+")
            self._reader = platform.reader_of(self._shared)
        start, size = self._shared.tell(), download.tell()
        download.seek(0)
        with open(self._shared.fileno(), "wb", closefd=False) as buffered:
            shutil.copyfileobj(download, buffered)
        return _Stretch(self._reader, start, size, name)
