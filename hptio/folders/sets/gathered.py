"""Tensors that are runs of the elements of others."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import ByteRange
from hptio.runtime.scratch import Scratch
from hptio.storage.prefetch import Extent
from hptio.tensor.dtype import DType, Shape


class Gathered(StoredTensor):
    """Ranges of other tensors, end to end. Whatever they hold beyond its shape is padding."""

    __slots__ = ("_ranges", "_starts")

    def __init__(
        self, ranges: Iterable[ByteRange[StoredTensor]], dtype: DType, shape: Shape
    ) -> None:
        self._ranges = list(ranges)
        self._starts = [0, *accumulate(each.size for each in self._ranges)]
        self.dtype, self.shape, self.framework = dtype, shape, "torch"
        self.nbytes = dtype.nbytes(shape)
        if self._starts[-1] < self.nbytes or {each.tensor.dtype for each in self._ranges} - {dtype}:
            raise ValueError("the parts of a tensor are too short, or differ in dtype")

    @classmethod
    def flat(cls, tensors: Sequence[StoredTensor]) -> "Gathered":
        ranges = [ByteRange(tensor, 0, tensor.nbytes) for tensor in tensors]
        dtype = tensors[0].dtype
        return cls(ranges, dtype, (sum(each.size for each in ranges) * 8 // dtype.bits,))

    def elements(self, first: int, count: int) -> Iterator[ByteRange[StoredTensor]]:
        start, size = self.dtype.nbytes((first,)), self.dtype.nbytes((count,))
        if type(first) is not int or not 0 <= start <= start + size <= self.nbytes:
            raise ValueError("a tensor needs more elements than its parts have")
        return self._within(start, size)

    def _within(self, start: int, size: int) -> Iterator[ByteRange[StoredTensor]]:
        end = start + size
        while start < end:
            number = bisect_right(self._starts, start) - 1
            tensor, offset, _ = self._ranges[number]
            size = min(end, self._starts[number + 1]) - start
            yield ByteRange(tensor, offset + start - self._starts[number], size)
            start += size

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        for tensor, offset, size in self._within(start, len(out)):
            tensor.read_into(offset, out[:size], scratch)
            out = out[size:]

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        for tensor, offset, length in self._within(start, size):
            yield from tensor.extents(offset, length)
