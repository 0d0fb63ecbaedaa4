"""`StoredTensor`: a tensor of an open checkpoint, which is read only when it is asked for."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from hptio.checkpoint.ranges import ByteRange, TensorSource, prefetch, read_all
from hptio.checkpoint.selection import Selection, Window, windows
from hptio.errors import CorruptError
from hptio.runtime import limits
from hptio.runtime.lazy import np
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.prefetch import OPEN_SOURCES, Extent
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.frameworks import Framework, to_framework
from hptio.tensor.strided import basic_index, boxes, empty


@dataclass(frozen=True)
class TensorMeta:
    """What a checkpoint's header says about a tensor.

    Example:
        >>> hptio.save({"w": np.zeros(100_000, np.float32)}, "net.hpt")
        >>> with hptio.open("net.hpt") as checkpoint:
        ...     meta = checkpoint["w"].meta
        >>> meta.nbytes, meta.stored_bytes < 1000
        (400000, True)
    """

    shape: Shape
    dtype: DType
    nbytes: int
    stored_bytes: int
    algo: str = "none"
    level: int = 0
    endian: str = "little"


class StoredTensor(TensorSource):
    """A tensor that is read when asked: whole with `read()`, or in part by basic indexing.

    Raises:
        CorruptError: From a read that meets damage.

    Example:
        >>> hptio.save({"w": np.arange(6).reshape(2, 3)}, "net.hpt")
        >>> with hptio.open("net.hpt") as checkpoint:
        ...     checkpoint["w"].shape, checkpoint["w"][:, -1]
        ((2, 3), array([2, 5]))
    """

    __slots__ = ("framework",)

    #: The framework whose tensor it is read as. None if the format records none.
    framework: Framework | None
    #: If these are dequantised values, the bytes of their quantised blocks.
    blocks: "StoredTensor | None" = None
    #: If these are quantised blocks that can be predicted from values, the values that they give.
    expanded: "StoredTensor | None" = None

    @property
    def meta(self) -> TensorMeta:
        return TensorMeta(self.shape, self.dtype, self.nbytes, self.nbytes)

    @property
    def default_framework(self) -> Framework:
        return self.framework or ("hptio" if self.dtype.kind == "packed" else "numpy")

    def __repr__(self) -> str:
        return f"StoredTensor(shape={self.shape}, dtype={self.dtype})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._read_whole().numpy(), dtype)

    def read(self) -> Any:
        return to_framework(self._read_whole(), self.default_framework)

    def _read_whole(self) -> Tensor:
        with Workers() as workers:
            return Tensor.frombuffer(read_all([self], workers)[self], self.dtype, self.shape)

    def select(self, index: Any) -> Tensor:
        """Read the part that a basic index picks, as an `hptio.Tensor`."""
        everything = Selection.everything(self.shape)
        selection = everything.select(index)
        if self.dtype.kind == "packed":
            if selection != everything.select(...) and selection != everything.select(slice(None)):
                raise TypeError(f"{self.dtype} is packed and cannot be sliced; read it whole")
            return self._read_whole()
        return read_selection(self, selection)

    def __getitem__(self, index: Any) -> Any:
        result = to_framework(self.select(index), self.default_framework)
        is_scalar = (
            isinstance(result, np.ndarray) and not result.ndim and ... not in basic_index(index)
        )
        return result[()] if is_scalar else result


class UnreadableTensor(StoredTensor):
    """A placeholder for a tensor whose file cannot be opened. Reading it raises."""

    __slots__ = ("why",)

    def __init__(self, why: str) -> None:
        self.why = why
        self.dtype, self.shape, self.nbytes, self.framework = DType.uint8, (1,), 1, None

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        raise CorruptError(self.why)


class SelectedTensor(StoredTensor):
    """A slice or a transpose of another tensor."""

    __slots__ = ("base", "selection")

    def __init__(self, base: StoredTensor, selection: Selection) -> None:
        if base.dtype.kind == "packed":
            raise TypeError(f"{base.dtype} is packed and cannot be sliced or transposed")
        self.base, self.selection = base, selection
        self.dtype, self.shape, self.framework = base.dtype, selection.shape, base.framework
        self.nbytes = self.dtype.nbytes(self.shape)

    @property
    def granule(self) -> int:
        # Every range of a transpose draws on all of the base.
        steps = [abs(stride) for stride in self.selection.strides if stride]
        in_order = steps == sorted(steps, reverse=True)
        return self.base.granule if in_order else self.nbytes

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        for window in self._windows(start, dummy_buffer(size)):
            yield from self.base.extents(*window.covered())

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        for window in self._windows(start, out):
            window.read(self.base, scratch)

    def _windows(self, start: int, out: memoryview) -> Iterator[Window]:
        target = np.frombuffer(out, self.dtype.storage)
        first = start // target.itemsize
        for box in boxes(self.shape, first, first + target.size):
            part = self.selection.select(box)
            size = math.prod(part.shape)
            yield from windows(self.base, part, target[:size].reshape(part.shape))
            target = target[size:]


def dummy_buffer(size: int) -> memoryview:
    """A target for a read that is only planned. Unwritten pages take no memory."""
    return np.empty(size, np.uint8).data


def read_selection(tensor: StoredTensor, selection: Selection) -> Tensor:
    """Read some elements of a tensor into new memory."""
    out = empty(selection.shape, tensor.dtype.storage)
    parts = list(windows(tensor, selection, out))
    if len(parts) == 1 and not OPEN_SOURCES:
        parts[0].read(tensor, Scratch())
    else:
        ranges = (ByteRange(tensor, *part.covered()) for part in parts)
        with closing(prefetch(ranges)), Workers() as workers:
            workers.run(lambda window, scratch: window.read(tensor, scratch), parts)
    return Tensor.from_storage(out, tensor.dtype)


def check_shape(shape: Any, where: str) -> None:
    """Check a shape from a file. Raises `ValueError`, or `LimitError` if it is too large."""
    if type(shape) is not tuple:
        raise ValueError(f"expected a list for a shape, found {type(shape).__name__}")
    limits.RANK.check(len(shape), where)
    # Zeros are passed over: NumPy cannot make an empty array whose other axes overflow.
    elements = 1
    for length in shape:
        if type(length) is not int or length < 0:
            raise ValueError(f"expected a length of 0 or more in a shape, found {length!r:.40}")
        elements *= length or 1
        limits.TENSOR_BYTES.check(elements, where)
