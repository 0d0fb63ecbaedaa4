"""Reads a file of any other format inside gzip."""

import io
import zlib
from collections.abc import Iterator

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.ranges import MIB
from hptio.formats.common.reading import ReadOptions, damage_error, truncation_error
from hptio.formats.common.sources import SourceFile
from hptio.formats.registry import read_decompressed
from hptio.storage.source import Source


def _decompressed(source: Source) -> Iterator[bytes]:
    import gzip

    try:
        with gzip.GzipFile(fileobj=io.BufferedReader(SourceFile(source), 4 * MIB)) as file:
            while part := file.read(MIB):
                yield part
    except EOFError as error:
        raise truncation_error(source, "the end of its gzip stream") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise damage_error(source.name, f"it does not decompress ({error})") from error


def recognises(source: Source, head: bytes) -> bool:
    # The length of a safetensors header can start with the same bytes.
    return head.startswith(b"\x1f\x8b\x08") and not head[8:].lstrip().startswith(b"{")


def read(source: Source, options: ReadOptions) -> Checkpoint:
    checkpoint = read_decompressed(source, "gzip", _decompressed(source), options)
    checkpoint.has_checksums = True
    return checkpoint
