"""The writing half of `convert` and `merge`."""

import errno
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Node, tensors_of
from hptio.compress import Compress
from hptio.formats import writing
from hptio.formats.content import Content, checked_metadata
from hptio.formats.registry import choose
from hptio.runtime.workers import Workers
from hptio.storage.sink import Dest, is_stream


@dataclass(frozen=True)
class Written:
    """What a command wrote. `nbytes` counts the raw tensors, and tied ones once."""

    tensors: int
    nbytes: int
    source_bytes: int
    stored_bytes: int
    seconds: float


class OutputOptions(TypedDict, total=False):
    format: str | None
    compress: Compress | str | None
    level: int | None
    endian: str | None
    metadata: Mapping[str, str] | None
    force: bool
    durable: bool
    threads: int | None
    progress: bool


class Output:
    """Made before any source is opened, so that a wrong option fails at once."""

    def __init__(
        self,
        dest: Dest,
        *,
        format: str | None = None,
        compress: Compress | str | None = None,
        level: int | None = None,
        endian: str | None = None,
        metadata: Mapping[str, str] | None = None,
        force: bool = False,
        durable: bool = True,
        threads: int | None = None,
        progress: bool = False,
    ) -> None:
        self._started = time.perf_counter()
        self._dest, self._durable, self._threads, self._progress = dest, durable, threads, progress
        self._format = choose(dest, format)
        self._settings = self._format.outermost(compress, level, endian).settings
        self._metadata = checked_metadata(metadata)
        file = writing.file_for(dest, self._format)
        if not force and isinstance(file, str) and os.path.lexists(file) and not is_stream(file):
            raise FileExistsError(errno.EEXIST, "it exists, and only --force replaces it", file)

    def write(self, root: Node, source: Checkpoint, activity: str) -> Written:
        """Write a tree that was made from `source`, whose metadata it keeps."""
        content = Content(
            root,
            source.metadata | self._metadata,
            self._settings,
            safetensors_header=source._safetensors_header,
        )
        with Workers(self._threads, activity if self._progress else None) as workers:
            stored_bytes = writing.write(
                content, self._dest, self._format, workers, durable=self._durable
            )
        tensors = tensors_of(root)
        nbytes = sum(tensor.nbytes for tensor in tensors)
        return Written(
            len(tensors),
            nbytes,
            source._stored_bytes,
            stored_bytes,
            time.perf_counter() - self._started,
        )
