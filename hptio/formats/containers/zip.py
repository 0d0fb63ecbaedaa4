"""Zip archives, as torch and NumPy use them: read by byte ranges, and written without a seek.

Python's zipfile can neither read members at random offsets on many threads, nor check a CRC when
the ranges come in any order.
"""

import struct
import threading
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

from hptio.checkpoint.ranges import TASK_BYTES
from hptio.errors import FormatError
from hptio.formats.common.reading import (
    damage_error,
    errors_as_damage,
    read_exactly,
    truncation_error,
)
from hptio.formats.common.sources import Bookmarks, DerivedSource, InflatedSource, Span
from hptio.formats.common.writing import compress_stream
from hptio.runtime import limits
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import PrefetchPlan
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import Source

STORED, DEFLATED = 0, 8
ENCRYPTED, HAS_DESCRIPTOR, UTF8 = 0x1, 0x8, 0x800
#: In a size or an offset: the real number is in the zip64 field.
SEE_ZIP64 = 0xFFFFFFFF
ZIP64_FIELD = 1

LOCAL_MAGIC = b"PK\x03\x04"
#: magic, version, flags, method, time, date, CRC, stored size, size, name length, extra length
LOCAL = struct.Struct("<4sHHHHHIIIHH")

CENTRAL_MAGIC = b"PK\x01\x02"
#: magic, two versions, flags, method, time, date, CRC, stored size, size, the lengths of name,
#: extra and comment, offset
CENTRAL = struct.Struct("<4sHHHHHHIIIHHH8xI")

DESCRIPTOR_MAGIC = b"PK\x07\x08"

END64_MAGIC = b"PK\x06\x06"
#: magic, length of the rest, two versions, the count twice, the directory's size and offset
END64 = struct.Struct("<4sQHH8xQQQQ")

LOCATOR_MAGIC = b"PK\x06\x07"
#: magic, offset of END64, disks
LOCATOR = struct.Struct("<4s4xQI")

END_MAGIC = b"PK\x05\x06"
#: magic, the count twice, the directory's size and offset, comment length
END = struct.Struct("<4s4xHHIIH")

#: id, length
FIELD = struct.Struct("<HH")


_POLYNOMIAL = 0xEDB88320


def _crc_multiply(left: int, right: int) -> int:
    """Multiply two CRC remainders. The top bit stands for x to the power of 0."""
    product = 0
    for bit in range(31, -1, -1):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product


@cache
def _crc_factor(doublings: int) -> int:
    """Give the factor by which 2 ** doublings further bytes multiply a CRC remainder."""
    if not doublings:
        return 1 << 23
    half = _crc_factor(doublings - 1)
    return _crc_multiply(half, half)


def _crc_share(data: memoryview, following: int) -> int:
    """Give what a part adds to the CRC of a whole, by exclusive or, if `following` bytes follow."""
    crc = zlib.crc32(data)
    for bit in range(following.bit_length()):
        if following >> bit & 1:
            crc = _crc_multiply(crc, _crc_factor(bit))
    return crc


class CrcCheckedSource(DerivedSource):
    """A member whose CRC-32 is checked as its ranges are read, in any order.

    A mismatch raises from the read that takes the last unread byte, and from each read after it.
    """

    def __init__(self, source: Source, crc: int) -> None:
        self._source, self.name, self.size = source, source.name, source.size
        self._difference, self._unread = crc, source.size
        #: The starts and the ends, in turn, of the ranges that have been counted.
        self._edges: list[int] = []
        self._lock = threading.Lock()

    def _read_some(self, offset: int, out: memoryview) -> int:
        self._source.read_into(offset, out)
        self._count(offset, out)
        return len(out)

    def mapped(self, offset: int, size: int) -> memoryview | None:
        if view := self._source.mapped(offset, size):
            self._count(offset, view)
        return view

    def plan(self, offset: int, out: ReadTarget, fetch: Fetch) -> bool:
        if isinstance(out, range):  # Memory on a GPU. The CRC needs the bytes on the host.
            return False
        for at in range(0, len(out), TASK_BYTES):
            if not self._source.plan(offset + at, part := out[at : at + TASK_BYTES], fetch):
                return False
            fetch.then(partial(self._count, offset + at, part))
        return True

    def origin(self) -> tuple[Source, int]:
        return self._source.origin()

    def _count(self, offset: int, data: memoryview) -> None:
        with self._lock:
            for start, end in self._claim(offset, offset + len(data)):
                self._difference ^= _crc_share(data[start - offset : end - offset], self.size - end)
                self._unread -= end - start
            if self._difference and not self._unread:
                raise damage_error(self.name, "it does not match its CRC-32")

    def _claim(self, start: int, end: int) -> list[tuple[int, int]]:
        """Mark a range as counted, and return the parts of it that were not."""
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
        before, after = [] if low % 2 else [start], [] if high % 2 else [end]
        gaps = before + self._edges[low:high] + after
        self._edges[low:high] = before + after
        return [gap for gap in zip(gaps[::2], gaps[1::2], strict=True) if gap[0] < gap[1]]


ZIP_MAGICS = (LOCAL_MAGIC, END_MAGIC)
_LONGEST_COMMENT = 0xFFFF
_ALGOS = {STORED: "none", DEFLATED: "deflate"}


class ZipMember(NamedTuple):
    """A file in an archive."""

    name: str
    algo: str
    crc: int
    #: Where its data starts in the file.
    offset: int
    stored_bytes: int
    size: int


def _find_directory(source: Source) -> tuple[int, int, int]:
    """Find the central directory. Return its number of entries, its size and its offset."""
    start = max(0, source.size - END.size - _LONGEST_COMMENT)
    tail = source.read(start, source.size)
    at = tail.rfind(END_MAGIC, 0, max(0, len(tail) - END.size + 4))
    if at < 0:
        raise truncation_error(source, "a zip directory at its end")
    _, _, count, size, offset, _ = END.unpack_from(tail, at)
    end = start + at
    if end >= LOCATOR.size:
        locator = source.read(end - LOCATOR.size, LOCATOR.size)
        magic, end64, _ = LOCATOR.unpack(locator)
        if magic == LOCATOR_MAGIC:
            # Not where the locator says, which in a second archive is counted from its own start.
            end -= LOCATOR.size + END64.size
            if end < 0 or source.read(end, len(END64_MAGIC)) != END64_MAGIC:
                end = end64
            record = read_exactly(source, end, END64.size)
            *_, count, size, offset = END64.unpack(record)
    if offset + size != end:
        before = end - size - offset
        if before > 0 and source.read(before, len(LOCAL_MAGIC)) == LOCAL_MAGIC:
            raise FormatError(
                f"{source.name} is several zip archives in a row. If it is a .distcp file of "
                "torch.distributed.checkpoint, name its folder"
            )
        raise ValueError(f"expected it to end at byte {end:,}, found {offset + size:,}")
    return count, size, offset


def _from_zip64(numbers: tuple[int, int, int], extra: bytes) -> list[int]:
    """Give the size, stored size and offset, from the zip64 field where they are too large."""
    if SEE_ZIP64 not in numbers:
        return list(numbers)
    while True:
        field, length = FIELD.unpack_from(extra)
        data, extra = extra[4 : 4 + length], extra[4 + length :]
        if field == ZIP64_FIELD:
            large = list(struct.unpack_from(f"<{numbers.count(SEE_ZIP64)}Q", data))
            return [large.pop(0) if number == SEE_ZIP64 else number for number in numbers]


def _data_offset(source: Source, header: int, name: bytes) -> int:
    """Check a member's local header, and give the offset of the data after it."""
    local = read_exactly(source, header, LOCAL.size + len(name))
    magic, *_, name_length, extra_length = LOCAL.unpack_from(local)
    if (magic, name_length, local[LOCAL.size :]) != (LOCAL_MAGIC, len(name), name):
        raise ValueError(f"expected the header of {name!r:.80} at byte {header:,}")
    return header + len(local) + int(extra_length)


def _entries(source: Source, directory: bytes) -> Iterator[tuple[ZipMember, bytes]]:
    """Yield each member, with the offset of its local header, and its encoded name."""
    at = 0
    while at < len(directory):
        magic, _, _, flags, method, _, _, crc, stored, size, *lengths, header = CENTRAL.unpack_from(
            directory, at
        )
        if magic != CENTRAL_MAGIC:
            raise ValueError("an entry lacks its signature")
        extra_start = at + CENTRAL.size + lengths[0]
        encoded = directory[at + CENTRAL.size : extra_start]
        extra = directory[extra_start : extra_start + lengths[1]]
        at += CENTRAL.size + sum(lengths)
        size, stored, header = _from_zip64((size, stored, header), extra)
        name = encoded.decode("utf-8" if flags & UTF8 else "cp437")
        if flags & ENCRYPTED or method not in _ALGOS:
            raise FormatError(
                f"{source.name}: {name!r} is encrypted, or neither stored nor deflated; "
                "unpack the archive and zip it again"
            )
        if method == STORED and stored != size:
            raise ValueError(f"{name!r} is uncompressed, but takes {stored:,} bytes for {size:,}")
        yield ZipMember(name, _ALGOS[method], crc, header, stored, size), encoded


def _members(source: Source, directory: bytes, most: int) -> list[ZipMember]:
    """List up to `most` members, with the offsets of their data."""
    entries = list(islice(_entries(source, directory), most))
    headers = ((member.offset, LOCAL.size + len(name)) for member, name in entries)
    with closing(PrefetchPlan(extent for each in headers for extent in source.extents(*each))):
        return [
            member._replace(offset=_data_offset(source, member.offset, name))
            for member, name in entries
        ]


def first_member_name(source: Source) -> bytes:
    """Give the name of the first member, without reading the directory."""
    local = source.read(0, LOCAL.size)
    if len(local) < LOCAL.size:
        return b""
    *_, name_length, _ = LOCAL.unpack(local)
    return source.read(len(local), name_length)


def _read_directory(source: Source) -> tuple[int, bytes, int]:
    """Give the central directory's number of entries, its bytes and its offset."""
    count, size, offset = _find_directory(source)
    limits.INDEX_BYTES.check(size, source.name)
    limits.TENSORS.check(count, source.name)
    return count, source.read(offset, size), offset


def has_member(source: Source, ending: bytes) -> bool:
    """Tell whether any member's name has this ending, from the directory alone."""
    with errors_as_damage(source.name, "its zip directory"):
        _, directory, _ = _read_directory(source)
        return ending in directory and any(
            name.endswith(ending) for _, name in _entries(source, directory)
        )


class ZipArchive:
    """An archive that is open for reading. Its members are checked not to overlap."""

    def __init__(self, source: Source) -> None:
        self._source, self._bookmarks = source, Bookmarks()
        with errors_as_damage(source.name, "its zip directory"):
            count, directory, end = _read_directory(source)
            members = _members(source, directory, count + 1)
            self.members = {member.name: member for member in members}
            if len(self.members) != len(members) or len(members) != count:
                raise ValueError("a member is repeated or missing")
            for member in sorted(members, key=lambda member: -member.offset):
                if member.offset + member.stored_bytes > end:
                    raise ValueError(f"{member.name!r} overlaps what follows it")
                end = member.offset

    def open(self, member: ZipMember, verify: bool) -> Source:
        """Give a member's decompressed bytes as a source, which with `verify` checks the CRC."""
        name = f"{self._source.name}, member {member.name!r},"
        data: Source = Span(self._source, member.offset, member.stored_bytes, name)
        if member.algo != "none":
            data = InflatedSource(data, member.size, member.algo, self._bookmarks)
        return CrcCheckedSource(data, member.crc) if verify else data


#: Sizes and offsets from here on go into zip64 fields. Some readers take 32 bits as signed.
ZIP64_FROM = 2**31
LONGEST_NAME = 0xFFFF

_MANY_MEMBERS = 0xFFFF
_ALIGNMENT = 64
_PADDING_FIELD = int.from_bytes(b"FB", "little")  # The one that torch uses.
_VERSION, _ZIP64_VERSION = 20, 45
_FLAGS = HAS_DESCRIPTOR | UTF8
_TIME, _DATE = 0, 0x21  # The start of 1980, so that the same input gives the same bytes.


def _field(field: int, data: bytes) -> bytes:
    return FIELD.pack(field, len(data)) + data


class ZipWriter:
    """Writes an archive from front to back, with each member's data aligned to 64 bytes.

    A member's CRC follows its data, so no seek is needed.
    """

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
        is_zip64 = max(size, header) >= ZIP64_FROM
        version = _ZIP64_VERSION if is_zip64 else _VERSION
        method = STORED if level is None else DEFLATED
        common = version, _FLAGS, method, _TIME, _DATE

        extra = _field(ZIP64_FIELD, bytes(16)) if is_zip64 else b""
        taken = header + LOCAL.size + len(encoded) + len(extra) + FIELD.size
        extra += _field(_PADDING_FIELD, bytes(-taken % _ALIGNMENT))
        unknown = SEE_ZIP64 if is_zip64 else 0
        local = LOCAL.pack(LOCAL_MAGIC, *common, 0, unknown, unknown, len(encoded), len(extra))
        self._sink.write(local + encoded + extra)

        start, self._crc = self._position, 0
        algo = "none" if level is None else "deflate"
        for part in compress_stream(self._with_crc(parts), algo, level or 0):
            self._sink.write(part)
        stored = self._position - start
        descriptor = struct.pack("<IQQ" if is_zip64 else "<III", self._crc, stored, size)
        self._sink.write(DESCRIPTOR_MAGIC + descriptor)

        extra = b""
        if is_zip64:
            extra = _field(ZIP64_FIELD, struct.pack("<QQQ", size, stored, header))
            size = stored = header = SEE_ZIP64
        numbers = self._crc, stored, size, len(encoded), len(extra), 0, header
        entry = CENTRAL.pack(CENTRAL_MAGIC, version, *common, *numbers)
        self._entries.append(entry + encoded + extra)

    def _with_crc(self, parts: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        for part in parts:
            self._crc = zlib.crc32(part, self._crc)
            yield part

    def finish(self) -> None:
        """Write the central directory and the end records."""
        offset, directory, count = self._position, b"".join(self._entries), len(self._entries)
        size, end = len(directory), b""
        limits.INDEX_BYTES.check(size, "the zip directory")
        if count >= _MANY_MEMBERS or offset + size >= ZIP64_FROM:
            versions = _ZIP64_VERSION, _ZIP64_VERSION
            end = END64.pack(
                END64_MAGIC, END64.size - 12, *versions, count, count, size, offset
            ) + LOCATOR.pack(LOCATOR_MAGIC, offset + size, 1)
        count = min(count, _MANY_MEMBERS)
        size, offset = min(size, SEE_ZIP64), min(offset, SEE_ZIP64)
        end += END.pack(END_MAGIC, count, count, size, offset, 0)
        self._sink.write(directory + end)
