"""Tensors whose elements lie in C order in a source."""

from collections.abc import Iterable
from dataclasses import replace

from hptio.checkpoint import StoredTensor, TensorMeta
from hptio.checkpoint.ranges import MIB
from hptio.formats.common.sources import ConcatSource
from hptio.runtime.lazy import np
from hptio.runtime.memory import Scratch
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.storage.prefetch import Extent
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

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        return self._source.plan(self._offset + start, out, fetch)

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        return self._source.extents(self._offset + start, size)

    def mapped(self) -> memoryview | None:
        if self._offset % self.dtype.storage.itemsize:
            return None
        return self._source.mapped(self._offset, self.nbytes)

    def parts(self) -> list["RawTensor"]:
        """Give the tensor itself, or its large flat chunks if the file holds it in several."""
        joined, dtype = self._source, self.dtype
        if not isinstance(joined, ConcatSource) or self.nbytes != joined.size:
            return [self]
        return [
            RawTensor(part, 0, dtype, (8 * part.size // dtype.bits,), part.size)
            for part in joined.parts
            if part.size >= MIB and not part.size % dtype.storage.itemsize
        ]

    def offset_in(self, file: Source) -> int | None:
        """Give the offset at which a file holds this tensor's bytes as they are, if it does."""
        source, start = self._source.origin()
        return start + self._offset if source is file and self.meta.endian == "little" else None


class DenseTensor(RawTensor):
    """A `RawTensor` in either byte order, whose source may be decompressing it."""

    __slots__ = ("_algo", "_big_endian", "_stored_bytes")

    def __init__(
        self,
        source: Source,
        offset: int,
        dtype: DType,
        shape: Shape,
        *,
        big_endian: bool = False,
        algo: str = "none",
        stored_bytes: int = 0,
    ) -> None:
        super().__init__(source, offset, dtype, shape, dtype.nbytes(shape))
        self._big_endian, self._algo = big_endian, algo
        self._stored_bytes = self.nbytes if algo == "none" else stored_bytes

    @property
    def meta(self) -> TensorMeta:
        endian = "big" if self._big_endian else "little"
        return replace(
            super().meta, stored_bytes=self._stored_bytes, algo=self._algo, endian=endian
        )

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        super().read_into(start, out, scratch)
        if self._big_endian:
            np.frombuffer(out, f"u{self.dtype.word}").byteswap(inplace=True)

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        return not self._big_endian and super().plan(start, out, fetch)

    def mapped(self) -> memoryview | None:
        view = None if self._big_endian else super().mapped()
        # The source may itself start anywhere in its file.
        return view if view and np.frombuffer(view, self.dtype.storage).flags.aligned else None
