"""Lists the members of a tar archive, each as a source."""

import posixpath
import tarfile
from typing import Any

from hptio.errors import CorruptError, FormatError
from hptio.formats.common.reading import check_size, damage_error, errors_as_damage
from hptio.formats.common.sources import SourceFile, Span
from hptio.runtime import limits
from hptio.storage.source import Source


class _Headers(SourceFile):
    """A file for tarfile to read headers from. It limits their size, which tarfile does not."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._bytes_read = 0

    def read(self, size: int = -1) -> bytes:
        self._bytes_read += size if size >= 0 else self._source.size
        limits.TAR_HEADER_BYTES.check(self._bytes_read, self._source.name)
        return super().read(size)


def is_tar(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ")


def tar_members(source: Source) -> dict[str, Source]:
    """Give the archive's regular files, by their paths without `./`."""
    members: dict[str, Source] = {}
    try:
        with errors_as_damage(source.name, "a tar header"):
            file: Any = _Headers(source)
            archive, end = tarfile.TarFile(fileobj=file), 0
            for member in archive:
                if member.size < 0 or member.offset < end:
                    raise ValueError("a member has a negative size, or overlaps the one before")
                name, end = posixpath.normpath(member.name), member.offset_data
                if member.issparse():
                    raise FormatError(f"{source.name}: {name!r} is a sparse file; unpack it first")
                if member.isfile():
                    check_size(source, member.offset_data + member.size)
                    where = f"{source.name}, member {name!r},"
                    members[name] = Span(source, member.offset_data, member.size, where)
    except tarfile.TarError as error:
        raise CorruptError(
            f"{source.name} is cut short or damaged: {error}. Download or copy it again"
        ) from error
    # tarfile takes a damaged header for the end of the archive.
    check_size(source, archive.offset + tarfile.BLOCKSIZE)
    if any(source.read(archive.offset, tarfile.BLOCKSIZE)):
        raise damage_error(source.name, f"the tar header at {archive.offset:,} fails its checksum")
    return members
