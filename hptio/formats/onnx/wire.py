"""The fields of a protobuf message, by where they lie. The library would read them all at once."""

from collections.abc import Iterator
from typing import NamedTuple

from hptio.formats.common import survey
from hptio.formats.common.damage import check_size
from hptio.runtime import limits
from hptio.storage.source import Source

VARINT, SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_READ_AHEAD = 16 << 10
# A tag and a number.
_LONGEST_PREFIX = 15


class Field(NamedTuple):
    number: int
    kind: int
    #: Where its tag starts, where its value does, and where it ends.
    tag: int
    start: int
    end: int


class Wire:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._buffer, self._start = b"", 0
        self._fields = self._index_bytes = 0

    def _peek(self, offset: int, size: int) -> bytes:
        if not self._start <= offset <= self._start + len(self._buffer) - size:
            self._buffer = self.source.read(offset, max(size, _READ_AHEAD))
            self._start = offset
        return self._buffer[offset - self._start : offset - self._start + size]

    def read(self, start: int, end: int) -> bytes:
        self._index_bytes += end - start
        limits.INDEX_BYTES.check(self._index_bytes, self.source.name)
        return self._peek(start, end - start)

    def text(self, field: Field) -> str:
        return self.read(field.start, field.end).decode()

    def _varint(self, offset: int, prefix: bytes, at: int) -> tuple[int, int]:
        """The number that starts at `at` in the prefix, and where it ends there."""
        value = 0
        for count, byte in enumerate(prefix[at:]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, at + count + 1
        check_size(self.source, offset + len(prefix) + 1)
        raise ValueError("a number has no end")

    def fields(self, start: int, end: int) -> Iterator[Field]:
        while (tag := start) < end:
            if self._fields == survey.SHORT_BYTES // 8:
                survey.survey("onnx", self.source, self.source.name)
            self._fields += 1
            limits.PROTOBUF_FIELDS.check(self._fields, self.source.name)
            prefix = self._peek(tag, _LONGEST_PREFIX)
            key, at = self._varint(tag, prefix, 0)
            number, kind = divmod(key, 8)
            if kind == SIZED:
                size, at = self._varint(tag, prefix, at)
            elif kind == VARINT:
                size = self._varint(tag, prefix, at)[1] - at
            else:
                size = _FIXED_BYTES[kind]
            check_size(self.source, start := tag + at + size)
            if start > end or not number:
                raise ValueError("a field reaches beyond its message, or has no number")
            yield Field(number, kind, tag, tag + at, start)

    def inside(self, message: Field) -> Iterator[Field]:
        if message.kind != SIZED:
            raise ValueError("a number stands where a message should")
        return self.fields(message.start, message.end)
