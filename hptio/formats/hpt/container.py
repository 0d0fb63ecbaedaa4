"""The preamble and the trailer, which frame the data and the index."""

import struct

from hptio.formats.common.damage import damaged, too_new
from hptio.runtime import _core, limits
from hptio.storage.source import Source

MAGIC = b"\x89HPT\r\n\x1a\n"
END_MAGIC = b"HPT-END\n"
VERSION = 1
ALIGNMENT = 64
#: The size of the chunks that hptio writes.
CHUNK_BYTES = 1 << 20

_PREAMBLE = struct.Struct("<8sI")
_LOCATION = struct.Struct("<QQI")
_CRC = struct.Struct("<I")
PREAMBLE_BYTES = _PREAMBLE.size + _CRC.size
TRAILER_BYTES = _LOCATION.size + _CRC.size + len(END_MAGIC)


def sealed(data: bytes) -> bytes:
    return data + _CRC.pack(_core.crc32c(data))


def preamble() -> bytes:
    return sealed(_PREAMBLE.pack(MAGIC, VERSION))


def trailer(index_offset: int, index: bytes) -> bytes:
    return sealed(_LOCATION.pack(index_offset, len(index), _core.crc32c(index))) + END_MAGIC


def trailer_of(source: Source) -> bytes:
    """It fixes the size of a file and its index, and through the index every chunk."""
    return source.read(max(0, source.size - TRAILER_BYTES), TRAILER_BYTES)


def read_index(source: Source) -> tuple[int, bytes]:
    """The offset and the bytes of the index, after checking the frame and the index's checksum."""
    least = PREAMBLE_BYTES + TRAILER_BYTES
    if source.size < least:
        raise damaged(
            source.name,
            f"it is cut short, to {source.size} bytes where an empty one has over {least}",
        )
    head = source.read(0, PREAMBLE_BYTES)
    magic, version = _PREAMBLE.unpack_from(head)
    if magic != MAGIC or head != sealed(head[: _PREAMBLE.size]):
        raise damaged(source.name, "its preamble fails its checksum")
    if version != VERSION:
        raise too_new(source, f"format version {version}")

    tail = trailer_of(source)
    if not tail.endswith(END_MAGIC):
        raise damaged(
            source.name, f"no trailer ends its {source.size:,} bytes, so it is probably cut short"
        )
    if tail != sealed(tail[: _LOCATION.size]) + END_MAGIC:
        raise damaged(source.name, "its trailer fails its checksum")
    offset, size, crc = _LOCATION.unpack_from(tail)
    expected = offset + size + TRAILER_BYTES
    if expected != source.size or offset < PREAMBLE_BYTES:
        raise damaged(source.name, f"expected {expected:,} bytes, found {source.size:,}")
    limits.INDEX_BYTES.check(size, source.name)
    index = source.read(offset, size)
    if _core.crc32c(index) != crc:
        raise damaged(source.name, "its index fails its checksum")
    return offset, index
