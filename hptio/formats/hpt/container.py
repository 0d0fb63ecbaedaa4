"""The preamble and the trailer, which frame the data and the index."""

import struct

from hptio import _core
from hptio.errors import CorruptError, FormatError
from hptio.runtime import limits
from hptio.storage.source import Source

MAGIC = b"\x89HPT\r\n\x1a\n"
END_MAGIC = b"HPT-END\n"
VERSION = 1
ALIGNMENT = 64

_PREAMBLE = struct.Struct("<8sI")
_LOCATION = struct.Struct("<QQI")
_CRC = struct.Struct("<I")
PREAMBLE_BYTES = _PREAMBLE.size + _CRC.size
TRAILER_BYTES = _LOCATION.size + _CRC.size + len(END_MAGIC)


def _sealed(data: bytes) -> bytes:
    return data + _CRC.pack(_core.crc32c(data))


def preamble() -> bytes:
    return _sealed(_PREAMBLE.pack(MAGIC, VERSION))


def trailer(index_offset: int, index: bytes) -> bytes:
    return _sealed(_LOCATION.pack(index_offset, len(index), _core.crc32c(index))) + END_MAGIC


def trailer_of(source: Source) -> bytes:
    """It fixes the size of a file and its index, and through the index every chunk."""
    return source.read(max(0, source.size - TRAILER_BYTES), TRAILER_BYTES)


def damaged(source: Source, what: str) -> CorruptError:
    return CorruptError(f"{source.name} is damaged: {what}. Restore it from another copy")


def too_new(source: Source, what: str) -> FormatError:
    return FormatError(f"{source.name} uses {what}, which this release lacks; upgrade hptio")


def read_index(source: Source) -> tuple[int, bytes]:
    """The offset and the bytes of the index, after checking the frame and the index's checksum."""
    least = PREAMBLE_BYTES + TRAILER_BYTES
    if source.size < least:
        raise damaged(
            source, f"it is cut short, to {source.size} bytes where an empty one has over {least}"
        )
    head = source.read(0, PREAMBLE_BYTES)
    magic, version = _PREAMBLE.unpack_from(head)
    if magic != MAGIC or head != _sealed(head[: _PREAMBLE.size]):
        raise damaged(source, "its preamble fails its checksum")
    if version != VERSION:
        raise too_new(source, f"format version {version}")

    tail = source.read(source.size - TRAILER_BYTES, TRAILER_BYTES)
    if not tail.endswith(END_MAGIC):
        raise damaged(
            source, f"no trailer ends its {source.size:,} bytes, so it is probably cut short"
        )
    if tail != _sealed(tail[: _LOCATION.size]) + END_MAGIC:
        raise damaged(source, "its trailer fails its checksum")
    offset, size, crc = _LOCATION.unpack_from(tail)
    expected = offset + size + TRAILER_BYTES
    if expected != source.size or offset < PREAMBLE_BYTES:
        raise damaged(source, f"expected {expected:,} bytes, found {source.size:,}")
    limits.INDEX_BYTES.check(size, source.name)
    index = source.read(offset, size)
    if _core.crc32c(index) != crc:
        raise damaged(source, "its index fails its checksum")
    return offset, index
