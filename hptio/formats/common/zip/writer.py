import struct
import zlib
from collections.abc import Iterable, Iterator

from hptio.formats.common.feed import compressed
from hptio.formats.common.zip import records
from hptio.runtime import limits
from hptio.storage.publish.file import Sink

#: Sizes and offsets from here on go into zip64 fields. Some readers take 32 bits as signed.
ZIP64_FROM = 2**31
LONGEST_NAME = 0xFFFF

_MANY_MEMBERS = 0xFFFF
_ALIGNMENT = 64
_PADDING_FIELD = int.from_bytes(b"FB", "little")  # The one that torch uses.
_VERSION, _ZIP64_VERSION = 20, 45
_FLAGS = records.HAS_DESCRIPTOR | records.UTF8
_TIME, _DATE = 0, 0x21  # The start of 1980, so that the same input gives the same bytes.


def _field(field: int, data: bytes) -> bytes:
    return records.FIELD.pack(field, len(data)) + data


class ZipWriter:
    """Each member's CRC follows its data, so nothing is written twice. Data is aligned to 64."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._start = sink, sink.position
        self._entries: list[bytes] = []
        self._crc = 0

    @property
    def _position(self) -> int:
        return self._sink.position - self._start

    def add(
        self, name: str, size: int, parts: Iterable[bytes | memoryview], level: int | None = None
    ) -> None:
        """Write a member of `size` bytes, deflated if there is a `level`."""
        encoded, header = name.encode(), self._position
        wide = max(size, header) >= ZIP64_FROM
        version = _ZIP64_VERSION if wide else _VERSION
        method = records.STORED if level is None else records.DEFLATED
        common = version, _FLAGS, method, _TIME, _DATE

        extra = _field(records.ZIP64_FIELD, bytes(16)) if wide else b""
        taken = header + records.LOCAL.size + len(encoded) + len(extra) + records.FIELD.size
        extra += _field(_PADDING_FIELD, bytes(-taken % _ALIGNMENT))
        unknown = records.SEE_ZIP64 if wide else 0
        local = records.LOCAL.pack(
            records.LOCAL_MAGIC, *common, 0, unknown, unknown, len(encoded), len(extra)
        )
        self._sink.write(local + encoded + extra)

        start, self._crc = self._position, 0
        algo = "none" if level is None else "deflate"
        for part in compressed(self._summed(parts), algo, level or 0):
            self._sink.write(part)
        stored = self._position - start
        descriptor = struct.pack("<IQQ" if wide else "<III", self._crc, stored, size)
        self._sink.write(records.DESCRIPTOR_MAGIC + descriptor)

        extra = b""
        if wide:
            extra = _field(records.ZIP64_FIELD, struct.pack("<QQQ", size, stored, header))
            size = stored = header = records.SEE_ZIP64
        numbers = self._crc, stored, size, len(encoded), len(extra), 0, header
        entry = records.CENTRAL.pack(records.CENTRAL_MAGIC, version, *common, *numbers)
        self._entries.append(entry + encoded + extra)

    def _summed(self, parts: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        for part in parts:
            self._crc = zlib.crc32(part, self._crc)
            yield part

    def finish(self) -> None:
        offset, directory, count = self._position, b"".join(self._entries), len(self._entries)
        size, end = len(directory), b""
        limits.INDEX_BYTES.check(size, "the zip directory")
        if count >= _MANY_MEMBERS or offset + size >= ZIP64_FROM:
            versions = _ZIP64_VERSION, _ZIP64_VERSION
            end = records.END64.pack(
                records.END64_MAGIC, records.END64.size - 12, *versions, count, count, size, offset
            ) + records.LOCATOR.pack(records.LOCATOR_MAGIC, offset + size, 1)
        count = min(count, _MANY_MEMBERS)
        size, offset = min(size, records.SEE_ZIP64), min(offset, records.SEE_ZIP64)
        end += records.END.pack(records.END_MAGIC, count, count, size, offset, 0)
        self._sink.write(directory + end)
