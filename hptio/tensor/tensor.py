import sys
from collections.abc import Callable
from functools import cache
from typing import Any, Self

from hptio.runtime.lazy import np
from hptio.tensor.dtype import Array, DType, Shape
from hptio.tensor.indexing import basic_index, keeping_rank
from hptio.tensor.interop import dlpack, torch_interop
from hptio.tensor.operators import Operators
from hptio.tensor.strided import bytes_of, packed_copy

_dtype_of = cache(DType)


def _unwrap_numpy(array: Array) -> tuple[Array, DType, Shape]:
    if type(array) is not np.ndarray:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("a masked array is not supported; pass its data and its mask")
        array = np.asarray(array)
    dtype = _dtype_of(array.dtype)
    if array.dtype is not dtype.storage:
        array = array.view(dtype.storage.newbyteorder(array.dtype.byteorder))
    return array, dtype, array.shape


def unwrap(data: Any) -> tuple[Array, DType, Shape]:
    """The storage, dtype and shape of a tensor of any library."""
    if isinstance(data, np.ndarray):
        return _unwrap_numpy(data)
    if isinstance(data, Tensor):
        return data.storage, data.dtype, data.shape
    if (torch := sys.modules.get("torch")) and isinstance(data, torch.Tensor):
        return torch_interop.unwrap(data)
    if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
        return dlpack.unwrap(data)
    return _unwrap_numpy(np.asarray(data))


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: "Tensor", other: Any) -> "Tensor":
        self._evaluator.apply_in_place(name, self, other)
        return self

    return method


class Tensor(Operators):
    """An array of any `DType`.

    Args:
        data: An array, a tensor or nested lists. The memory of NumPy and of torch's CPU is shared.

    Raises:
        TypeError: For a masked, sparse or meta tensor.
        ValueError: For a dtype that hptio lacks.

    Example:
        >>> (hptio.Tensor([1.0, 2.5]).astype("bfloat16") * 2).sum().item()
        7.0
    """

    __slots__ = ("__weakref__", "dtype", "shape", "storage")

    #: The elements as `dtype.storage`; for a packed dtype, their bytes.
    storage: Array

    def __init__(self, data: Any) -> None:
        self.storage, self.dtype, self.shape = unwrap(data)

    @classmethod
    def frombuffer(cls, buffer: Any, dtype: Any, shape: Shape) -> Self:
        """View bytes that are in C order and native byte order."""
        dtype, shape, view = DType(dtype), tuple(shape), memoryview(buffer)
        if view.nbytes != dtype.nbytes(shape):
            raise ValueError(
                f"{dtype} {shape} takes {dtype.nbytes(shape)} bytes, not {view.nbytes}"
            )
        stored_shape = view.nbytes if dtype.kind == "packed" else shape
        return cls.from_storage(
            np.frombuffer(view, dtype.storage).reshape(stored_shape), dtype, shape
        )

    @classmethod
    def from_storage(cls, storage: Array, dtype: DType, shape: Shape | None = None) -> Self:
        tensor = cls.__new__(cls)
        tensor.storage, tensor.dtype = storage, dtype
        tensor.shape = storage.shape if shape is None else shape
        return tensor

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    def __repr__(self) -> str:
        if self.dtype.kind == "packed":
            return f"Tensor(<{self.nbytes} bytes>, shape={self.shape}, dtype={self.dtype})"
        values = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype})"

    def copy(self) -> Self:
        """The same values in memory of their own, in C order and native byte order."""
        return self.from_storage(packed_copy(self.storage), self.dtype, self.shape)

    def tobytes(self) -> bytes:
        """The elements in C order and native byte order."""
        return bytes(bytes_of(packed_copy(self.storage)))

    def numpy(self) -> Array:
        """A NumPy array over the same memory."""
        dtype = self.dtype.numpy
        if dtype is self.dtype.storage:
            return self.storage
        # ml_dtypes computes in native byte order only.
        return (self if self.storage.dtype.isnative else self.copy()).storage.view(dtype)

    def _is_shareable(self) -> bool:
        """Whether other libraries have such a view."""
        storage = self.storage
        return (
            storage.flags.writeable
            and storage.flags.aligned
            and storage.dtype.isnative
            and all(step >= 0 and step % storage.itemsize == 0 for step in storage.strides)
        )

    def torch(self) -> Any:
        """A torch tensor over the same memory, or over a copy where torch has no such view."""
        storage = self.storage if self._is_shareable() else packed_copy(self.storage)
        return torch_interop.wrap(storage, self.dtype, self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is None:
            copy = not self._is_shareable()
        return dlpack.export(self.storage, self.dtype, copy=copy, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.storage.__dlpack_device__()

    def item(self) -> Any:
        """The only element, as a Python number."""
        return (self.astype(DType.float64) if self.dtype.kind == "float" else self).numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    @property
    def _elements(self) -> Array:
        if self.dtype.kind == "packed":
            raise TypeError(f"{self.dtype} is opaque data, with no views")
        return self.storage

    def _view(self, items: tuple[Any, ...]) -> Self:
        return self.from_storage(self._elements[keeping_rank(items)], self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._evaluator.assign(self._view(basic_index(index)), value)

    def transpose(self, *axes: Any) -> Self:
        """A view with the axes in this order, as in NumPy; reversed if none are given."""
        return self.from_storage(self._elements.transpose(*axes), self.dtype)

    T = property(transpose)

    def reshape(self, *shape: Any) -> Self:
        """A view if the strides allow one, and else a copy."""
        try:
            return self.from_storage(self._elements.reshape(*shape, copy=False), self.dtype)
        except ValueError:
            return self.from_storage(packed_copy(self._elements).reshape(*shape), self.dtype)

    def broadcast_to(self, shape: Shape) -> Self:
        """A read-only view."""
        return self.from_storage(np.broadcast_to(self._elements, shape), self.dtype)

    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __imod__, __ipow__ = _in_place("remainder"), _in_place("pow")
    __iand__, __ior__, __ixor__ = (
        _in_place("bitwise_and"),
        _in_place("bitwise_or"),
        _in_place("bitwise_xor"),
    )
    __ilshift__, __irshift__ = _in_place("left_shift"), _in_place("right_shift")
