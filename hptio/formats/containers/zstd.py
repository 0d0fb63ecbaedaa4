"""Reads a file of any other format inside zstd."""

import re
from collections.abc import Iterator

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.ranges import MIB
from hptio.errors import FormatError
from hptio.formats.common.reading import ReadOptions, damage_error, truncation_error
from hptio.formats.registry import read_decompressed
from hptio.storage.source import Source

# A frame, or a skippable frame, with which pzstd starts.
_START = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
# The library's readers take a stream that is cut short for a whole one, and its decompressor has
# no bound on what it gives at once. This much input gives 32 MiB at most.
_INPUT_BYTES = 1024


def _inputs(source: Source) -> Iterator[bytes]:
    for start in range(0, source.size, 4 * MIB):
        data = source.read(start, 4 * MIB)
        yield from (data[at : at + _INPUT_BYTES] for at in range(0, len(data), _INPUT_BYTES))


def _decompressed(source: Source) -> Iterator[bytes]:
    import zstandard

    context, frame = zstandard.ZstdDecompressor(), None
    try:
        for data in _inputs(source):
            while data:
                frame = frame or context.decompressobj()
                if part := frame.decompress(data):
                    yield part
                if not frame.eof:
                    break
                data, frame = frame.unused_data, None
    except zstandard.ZstdError as error:
        if "too much memory" in str(error) or "ictionary" in str(error):
            raise FormatError(
                f"{source.name} needs a zstd dictionary, or a window over 128 MiB; decompress it "
                "with zstd first"
            ) from error
        raise damage_error(source.name, f"it does not decompress ({error})") from error
    if frame:
        raise truncation_error(source, "the end of its zstd frame")


def recognises(source: Source, head: bytes) -> bool:
    return bool(_START.match(head))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    return read_decompressed(source, "zstd", _decompressed(source), options)
