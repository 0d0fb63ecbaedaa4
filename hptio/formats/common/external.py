"""Data that a file only names. Whoever knows the file's folder supplies it."""

from collections.abc import Iterable

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.formats.common.parts import Part
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source


class ExternalFile(Part):
    def __init__(self, location: str) -> None:
        #: As the file gives it, so not to be trusted.
        self.name = self.location = location
        #: As many bytes as are needed of it.
        self.size = 0
        self.found: Source | None = None

    def _read_some(self, offset: int, out: memoryview) -> int:
        if self.found is None:
            raise FormatError(f"the values lie in {self.location!r}, which has not been opened")
        self.found.read_into(offset, out)
        return len(out)

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        return self.found.extents(offset, size) if self.found else ()

    def mapped(self, offset: int, size: int) -> memoryview | None:
        return self.found.mapped(offset, size) if self.found else None


class CheckpointWithExternalData(Checkpoint):
    external: list[ExternalFile]
