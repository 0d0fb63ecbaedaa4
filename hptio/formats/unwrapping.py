"""A checkpoint inside a compressed stream, which has no random access until it is decompressed."""

from collections.abc import Iterable
from contextlib import ExitStack

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.formats.common.options import ReadOptions
from hptio.formats.registry import HEAD_BYTES, detect
from hptio.runtime import limits
from hptio.storage.source import FileSource, Source

_WRAPPERS = ("gzip", "zstd")


def read_inside(
    source: Source, wrapper: str, parts: Iterable[bytes], options: ReadOptions
) -> Checkpoint:
    """`parts` are the decompressed bytes, which go to a temporary file."""
    import tempfile

    with ExitStack() as opened:
        opened.callback(source.close)
        spool = opened.enter_context(tempfile.TemporaryFile())
        free = limits.FREE_DECOMPRESSION * source.size
        for part in parts:
            limits.DECOMPRESSED_BYTES.check(spool.tell() + len(part) - free, source.name)
            spool.write(part)
        spool.flush()
        inner = FileSource(spool, source.name)
        format = detect(inner, inner.read(0, HEAD_BYTES))
        if format.name in _WRAPPERS:
            raise FormatError(f"{source.name} is compressed twice; decompress it once first")
        checkpoint = format.parse(inner, options)
        opened.callback(checkpoint.on_close)
        checkpoint.format, checkpoint.stored_bytes = f"{checkpoint.format}+{wrapper}", source.size
        checkpoint.on_close = opened.pop_all().close
    return checkpoint
