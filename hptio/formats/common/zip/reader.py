import struct
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from hptio.errors import FormatError
from hptio.formats.common.damage import cut_short, parsing, read_exactly
from hptio.formats.common.parts import Bookmarks, Inflated, Span
from hptio.formats.common.zip import records
from hptio.formats.common.zip.crc import Checked
from hptio.runtime import limits
from hptio.storage.prefetch import Plan
from hptio.storage.source import Source

ZIP_MAGICS = (records.LOCAL_MAGIC, records.END_MAGIC)
_LONGEST_COMMENT = 0xFFFF
_ALGOS = {records.STORED: "none", records.DEFLATED: "deflate"}


class Member(NamedTuple):
    name: str
    algo: str
    crc: int
    #: Where its data starts in the file.
    offset: int
    stored_bytes: int
    size: int


def _directory(source: Source) -> tuple[int, int, int]:
    """The number of entries, their size and their offset."""
    start = max(0, source.size - records.END.size - _LONGEST_COMMENT)
    tail = source.read(start, source.size)
    at = tail.rfind(records.END_MAGIC, 0, max(0, len(tail) - records.END.size + 4))
    if at < 0:
        raise cut_short(source, "a zip directory at its end")
    _, _, count, size, offset, _ = records.END.unpack_from(tail, at)
    end = start + at
    if end >= records.LOCATOR.size:
        locator = source.read(end - records.LOCATOR.size, records.LOCATOR.size)
        magic, end64, _ = records.LOCATOR.unpack(locator)
        if magic == records.LOCATOR_MAGIC:
            # Not where the locator says, which in a second archive is counted from its own start.
            end -= records.LOCATOR.size + records.END64.size
            if end < 0 or source.read(end, len(records.END64_MAGIC)) != records.END64_MAGIC:
                end = end64
            record = read_exactly(source, end, records.END64.size)
            *_, count, size, offset = records.END64.unpack(record)
    if offset + size != end:
        before = end - size - offset
        if before > 0 and source.read(before, len(records.LOCAL_MAGIC)) == records.LOCAL_MAGIC:
            raise FormatError(
                f"{source.name} is several zip archives in a row. If it is a .distcp file of "
                "torch.distributed.checkpoint, name its folder"
            )
        raise ValueError("it does not lie where the end of the file says")
    return count, size, offset


def _widened(numbers: tuple[int, int, int], extra: bytes) -> list[int]:
    """Size, stored size and offset, each from the zip64 field if it is too large for its own."""
    if records.SEE_ZIP64 not in numbers:
        return list(numbers)
    while True:
        field, length = records.FIELD.unpack_from(extra)
        data, extra = extra[4 : 4 + length], extra[4 + length :]
        if field == records.ZIP64_FIELD:
            wide = list(struct.unpack_from(f"<{numbers.count(records.SEE_ZIP64)}Q", data))
            return [wide.pop(0) if number == records.SEE_ZIP64 else number for number in numbers]


def _data_offset(source: Source, header: int, name: bytes) -> int:
    local = read_exactly(source, header, records.LOCAL.size + len(name))
    magic, *_, name_length, extra_length = records.LOCAL.unpack_from(local)
    if (magic, name_length, local[records.LOCAL.size :]) != (records.LOCAL_MAGIC, len(name), name):
        raise ValueError(f"{name!r:.80} is not where it should be")
    return header + len(local) + int(extra_length)


def _entries(source: Source, directory: bytes) -> Iterator[tuple[Member, bytes]]:
    """Each member, with the offset of its local header for now, and its encoded name."""
    at = 0
    while at < len(directory):
        magic, _, _, flags, method, _, _, crc, stored, size, *lengths, header = (
            records.CENTRAL.unpack_from(directory, at)
        )
        if magic != records.CENTRAL_MAGIC:
            raise ValueError("an entry lacks its signature")
        extra_start = at + records.CENTRAL.size + lengths[0]
        encoded = directory[at + records.CENTRAL.size : extra_start]
        extra = directory[extra_start : extra_start + lengths[1]]
        at += records.CENTRAL.size + sum(lengths)
        size, stored, header = _widened((size, stored, header), extra)
        name = encoded.decode("utf-8" if flags & records.UTF8 else "cp437")
        if flags & records.ENCRYPTED or method not in _ALGOS:
            raise FormatError(
                f"{source.name}: {name!r} is encrypted, or neither stored nor deflated; "
                "unpack the archive and zip it again"
            )
        if method == records.STORED and stored != size:
            raise ValueError(f"{name!r} has two sizes")
        yield Member(name, _ALGOS[method], crc, header, stored, size), encoded


def _members(source: Source, directory: bytes, most: int) -> list[Member]:
    entries = list(islice(_entries(source, directory), most))
    headers = ((member.offset, records.LOCAL.size + len(name)) for member, name in entries)
    with closing(Plan(extent for each in headers for extent in source.extents(*each))):
        return [
            member._replace(offset=_data_offset(source, member.offset, name))
            for member, name in entries
        ]


def first_name(source: Source) -> bytes:
    """The name of the first member, without reading the directory."""
    local = source.read(0, records.LOCAL.size)
    if len(local) < records.LOCAL.size:
        return b""
    *_, name_length, _ = records.LOCAL.unpack(local)
    return source.read(len(local), name_length)


def _read_directory(source: Source) -> tuple[int, bytes, int]:
    count, size, offset = _directory(source)
    limits.INDEX_BYTES.check(size, source.name)
    limits.TENSORS.check(count, source.name)
    return count, source.read(offset, size), offset


def lists(source: Source, ending: bytes) -> bool:
    """Whether a member's name ends so, without reading the header of each."""
    with parsing(source.name, "its zip directory"):
        _, directory, _ = _read_directory(source)
        return ending in directory and any(
            name.endswith(ending) for _, name in _entries(source, directory)
        )


class Archive:
    def __init__(self, source: Source) -> None:
        self._source, self._bookmarks = source, Bookmarks()
        with parsing(source.name, "its zip directory"):
            count, directory, end = _read_directory(source)
            members = _members(source, directory, count + 1)
            self.members = {member.name: member for member in members}
            if len(self.members) != len(members) or len(members) != count:
                raise ValueError("a member is repeated or missing")
            for member in sorted(members, key=lambda member: -member.offset):
                if member.offset + member.stored_bytes > end:
                    raise ValueError(f"{member.name!r} runs into what follows it")
                end = member.offset

    def open(self, member: Member, verify: bool) -> Source:
        name = f"{self._source.name}, member {member.name!r},"
        data: Source = Span(self._source, member.offset, member.stored_bytes, name)
        if member.algo != "none":
            data = Inflated(data, member.size, member.algo, self._bookmarks)
        return Checked(data, member.crc) if verify else data
