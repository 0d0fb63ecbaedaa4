"""The preamble and the trailer, which frame a file's data and its index."""

import struct

from hptio.formats.common.reading import damage_error, too_new_error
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


def with_crc(data: bytes) -> bytes:
    """Append a CRC32C to the data."""
    return data + _CRC.pack(_core.crc32c(data))


def preamble() -> bytes:
    return with_crc(_PREAMBLE.pack(MAGIC, VERSION))


def trailer(index_offset: int, index: bytes) -> bytes:
    """Make the trailer for an index that lies at this offset."""
    return with_crc(_LOCATION.pack(index_offset, len(index), _core.crc32c(index))) + END_MAGIC


def read_trailer(source: Source) -> bytes:
    """Read the trailer. It identifies the file, as it has the checksum of all its checksums."""
    return source.read(max(0, source.size - TRAILER_BYTES), TRAILER_BYTES)


def read_index(source: Source) -> tuple[int, bytes]:
    """Check the preamble, the trailer and the index, and give the index's offset and bytes."""
    least = PREAMBLE_BYTES + TRAILER_BYTES
    if source.size < least:
        why = f"it is cut short, to {source.size} bytes where an empty one has over {least}"
        raise damage_error(source.name, why)
    head = source.read(0, PREAMBLE_BYTES)
    magic, version = _PREAMBLE.unpack_from(head)
    if magic != MAGIC or head != with_crc(head[: _PREAMBLE.size]):
        raise damage_error(source.name, "its preamble fails its checksum")
    if version != VERSION:
        raise too_new_error(source, f"format version {version}")

    tail = read_trailer(source)
    if not tail.endswith(END_MAGIC):
        raise damage_error(
            source.name, f"no trailer ends its {source.size:,} bytes, so it is probably cut short"
        )
    if tail != with_crc(tail[: _LOCATION.size]) + END_MAGIC:
        raise damage_error(source.name, "its trailer fails its checksum")
    offset, size, crc = _LOCATION.unpack_from(tail)
    expected = offset + size + TRAILER_BYTES
    if expected != source.size or offset < PREAMBLE_BYTES:
        raise damage_error(source.name, f"expected {expected:,} bytes, found {source.size:,}")
    limits.INDEX_BYTES.check(size, source.name)
    index = source.read(offset, size)
    if _core.crc32c(index) != crc:
        raise damage_error(source.name, "its index fails its checksum")
    return offset, index
