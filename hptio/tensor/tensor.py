"""`Tensor`, and the Python operators that it shares with the traced values of `fuse`."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Self

from hptio.runtime.lazy import lazy_module, np
from hptio.tensor.dtype import Array, DType, Shape
from hptio.tensor.interop import dlpack, torch_interop
from hptio.tensor.strided import basic_index, bytes_of, contiguous_copy, with_ellipsis

# It carries out the operators. It imports this module, and NumPy, so it is loaded at first use.
_eager = lazy_module("hptio.tensor.expression.eager")
_dtype_of = cache(DType)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Operators", *other: Any) -> Any:
        if not all(map(_eager.is_operand, other)):
            return NotImplemented
        operands = (*other, self) if reflected else (self, *other)
        return _eager.apply(name, *operands)

    return method


def _reduction(name: str) -> Callable[..., Any]:
    def method(self: "Operators") -> Any:
        return _eager.apply(name, self)

    return method


class Operators:
    """Python's operators, for anything that has a `dtype` and a `shape`."""

    __slots__ = ()
    # NumPy then leaves `array + tensor` to us.
    __array_priority__ = 100
    __hash__ = object.__hash__

    dtype: DType
    shape: Shape

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("bitwise_not")
    sum, min, max = _reduction("sum"), _reduction("min"), _reduction("max")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        """A view for a basic index; for a tensor of integers, those rows."""
        result: Self = _eager.index(self, index)
        return result

    def astype(self, dtype: Any, *, saturate: bool = False) -> Self:
        """A copy, rounded once to nearest even. With `saturate`, a float never overflows."""
        result: Self = _eager.apply("cast", self, dtype=DType(dtype), saturate=saturate)
        return result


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
        _eager.apply_in_place(name, self, other)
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
                f"expected {dtype.nbytes(shape)} bytes for {dtype} {shape}, found {view.nbytes}"
            )
        stored_shape = view.nbytes if dtype.kind == "packed" else shape
        storage = np.frombuffer(view, dtype.storage).reshape(stored_shape)
        return cls.from_storage(storage, dtype, shape)

    @classmethod
    def from_storage(cls, storage: Array, dtype: DType, shape: Shape | None = None) -> Self:
        """Wrap an array of `dtype.storage`. Only a packed dtype needs a `shape`."""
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
        return self.from_storage(contiguous_copy(self.storage), self.dtype, self.shape)

    def tobytes(self) -> bytes:
        """The elements in C order and native byte order."""
        return bytes(bytes_of(contiguous_copy(self.storage)))

    def numpy(self) -> Array:
        """A NumPy array over the same memory."""
        dtype = self.dtype.numpy
        if dtype is self.dtype.storage:
            return self.storage
        # ml_dtypes computes in native byte order only.
        return (self if self.storage.dtype.isnative else self.copy()).storage.view(dtype)

    def _is_shareable(self) -> bool:
        """Whether torch and DLPack can describe this memory, and so need no copy."""
        storage = self.storage
        return (
            storage.flags.writeable
            and storage.flags.aligned
            and storage.dtype.isnative
            and all(step >= 0 and step % storage.itemsize == 0 for step in storage.strides)
        )

    def torch(self) -> Any:
        """A torch tensor over the same memory, or over a copy where torch has no such view."""
        storage = self.storage if self._is_shareable() else contiguous_copy(self.storage)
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
            raise TypeError(f"{self.dtype} is a packed dtype, which has no views")
        return self.storage

    def _view(self, items: tuple[Any, ...]) -> Self:
        return self.from_storage(self._elements[with_ellipsis(items)], self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        _eager.assign(self._view(basic_index(index)), value)

    def transpose(self, *axes: Any) -> Self:
        """A view with the axes in this order, as in NumPy; reversed if none are given."""
        return self.from_storage(self._elements.transpose(*axes), self.dtype)

    T = property(transpose)

    def reshape(self, *shape: Any) -> Self:
        """A view if the strides allow one, and else a copy."""
        try:
            return self.from_storage(self._elements.reshape(*shape, copy=False), self.dtype)
        except ValueError:
            return self.from_storage(contiguous_copy(self._elements).reshape(*shape), self.dtype)

    def broadcast_to(self, shape: Shape) -> Self:
        """A read-only view."""
        return self.from_storage(np.broadcast_to(self._elements, shape), self.dtype)

    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __imod__, __ipow__ = _in_place("remainder"), _in_place("pow")
    __iand__, __ior__ = _in_place("bitwise_and"), _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")
    __ilshift__, __irshift__ = _in_place("left_shift"), _in_place("right_shift")
