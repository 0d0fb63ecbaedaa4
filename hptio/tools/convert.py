import errno
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

from hptio.checkpoint.tree import tensors_of
from hptio.compress import Compress
from hptio.formats import writing
from hptio.formats.content import Content, checked_metadata
from hptio.formats.opening import open_checkpoint
from hptio.formats.registry import Format, choose
from hptio.runtime.workers import Workers
from hptio.storage.folder import Src
from hptio.storage.sink import Dest


@dataclass(frozen=True)
class Written:
    """What a command wrote. `nbytes` counts the raw tensors, and tied ones once."""

    tensors: int
    nbytes: int
    source_bytes: int
    stored_bytes: int
    seconds: float


def check_vacant(dest: Dest, format: Format) -> None:
    file = writing.file_for(dest, format)
    if isinstance(file, str) and (
        os.path.isfile(file) or (os.path.islink(file) and not os.path.exists(file))
    ):
        raise FileExistsError(errno.EEXIST, "it exists, and only --force replaces it", file)


def convert(
    src: Src,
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
) -> Written:
    """Write a checkpoint in another format or with other settings, a few chunks at a time.

    `metadata` is added to that of the source. An existing `dest` is replaced only with `force`.
    """
    started = time.perf_counter()
    chosen = choose(dest, format)
    settings = chosen.outermost(compress, level, endian).settings
    if not force:
        check_vacant(dest, chosen)
    with (
        open_checkpoint(src) as source,
        Workers(threads, "Converting" if progress else None) as workers,
    ):
        content = Content(
            source._root,
            source.metadata | checked_metadata(metadata),
            settings,
            safetensors_header=source._safetensors_header,
        )
        stored_bytes = writing.write(content, dest, chosen, workers, durable=durable)
    tensors = tensors_of(source._root)
    nbytes = sum(tensor.nbytes for tensor in tensors)
    return Written(
        len(tensors), nbytes, source._stored_bytes, stored_bytes, time.perf_counter() - started
    )
