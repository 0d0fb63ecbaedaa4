"""Data that a file only names. Whoever knows the file's folder supplies it."""

from collections.abc import Iterable
from typing import TypeAlias

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.formats.common.parts import Part
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source
from hptio.tensor.dtype import DType, Shape

#: In the metadata of a packed file whose original is such data, and so no model by itself.
EXTERNAL_DATA = "external_data"
#: By name, the offset, dtype and shape of each tensor in a file.
Layout: TypeAlias = dict[str, tuple[int, DType, Shape]]


class ExternalFile(Part):
    def __init__(self, location: str) -> None:
        #: As the file gives it, so not to be trusted.
        self.name = self.location = location
        #: As many bytes as are needed of it.
        self.size = 0
        self.layout: Layout = {}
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


def external_files(checkpoint: Checkpoint) -> list[ExternalFile]:
    return checkpoint.external if isinstance(checkpoint, CheckpointWithExternalData) else []
