from contextlib import closing
from dataclasses import dataclass
from typing import Any

from hptio.checkpoint.ranges import ByteRange, Ranges, prefetch
from hptio.checkpoint.reading import read_all
from hptio.checkpoint.selection import Selection, windows
from hptio.runtime import limits
from hptio.runtime.lazy import np
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.prefetch import OPEN_SOURCES
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.frameworks import Framework, to_framework
from hptio.tensor.strided import basic_index, empty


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


class StoredTensor(Ranges):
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

    #: The kind that it is read as. None where the format records none.
    framework: Framework | None
    #: For quantised values, the bytes of their blocks. For those bytes, if they can be predicted
    #: from values, what they expand to.
    blocks: "StoredTensor | None" = None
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


def read_selection(tensor: StoredTensor, selection: Selection) -> Tensor:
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
    """Raises `ValueError` unless it is a tuple of lengths, and `LimitError` if it is absurd."""
    if type(shape) is not tuple:
        raise ValueError("a shape is not a list")
    limits.RANK.check(len(shape), where)
    # Zeros are passed over: NumPy cannot make an empty array whose other axes overflow.
    elements = 1
    for length in shape:
        if type(length) is not int or length < 0:
            raise ValueError(f"a shape has the length {length!r:.40}")
        elements *= length or 1
        limits.TENSOR_BYTES.check(elements, where)
