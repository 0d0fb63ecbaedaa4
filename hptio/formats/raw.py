from hptio.checkpoint import StoredTensor
from hptio.runtime.scratch import Scratch
from hptio.storage.source import Source
from hptio.tensor.dtype import DType, Shape


class RawTensor(StoredTensor):
    """A tensor that lies in a file as it does in memory."""

    __slots__ = ("_offset", "_source")

    def __init__(
        self, source: Source, offset: int, dtype: DType, shape: Shape, nbytes: int
    ) -> None:
        self._source, self._offset = source, offset
        self.dtype, self.shape, self.nbytes, self.framework = dtype, shape, nbytes, None

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self._source.read_into(self._offset + start, out)

    def mapped(self) -> memoryview | None:
        aligned = self._offset % self.dtype.storage.itemsize == 0
        return self._source.mapped(self._offset, self.nbytes) if aligned else None
