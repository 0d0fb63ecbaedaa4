import math
import sys
from functools import cache
from typing import Any, Self

import numpy as np

from hptio.tensor import torch_interop
from hptio.tensor.dtype import Array, DType, Shape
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


class Tensor:
    """An array of any `DType`. It shares memory with the NumPy array or CPU torch tensor given."""

    __slots__ = ("__weakref__", "dtype", "shape", "storage")

    dtype: DType
    shape: Shape
    #: The elements as `dtype.storage`; for a packed dtype, their bytes.
    storage: Array

    def __init__(self, data: Any) -> None:
        if isinstance(data, np.ndarray):
            parts = _unwrap_numpy(data)
        elif isinstance(data, Tensor):
            parts = data.storage, data.dtype, data.shape
        elif (torch := sys.modules.get("torch")) and isinstance(data, torch.Tensor):
            parts = torch_interop.unwrap(data)
        else:
            parts = _unwrap_numpy(np.asarray(data))
        self.storage, self.dtype, self.shape = parts

    @classmethod
    def frombuffer(cls, buffer: Any, dtype: Any, shape: Shape) -> Self:
        """View bytes that are in C order and native byte order."""
        dtype, shape, view = DType(dtype), tuple(shape), memoryview(buffer)
        if view.nbytes != dtype.nbytes(shape):
            raise ValueError(
                f"{dtype} {shape} takes {dtype.nbytes(shape)} bytes, not {view.nbytes}"
            )
        stored_shape = view.nbytes if dtype.kind == "packed" else shape
        return cls._of(np.frombuffer(view, dtype.storage).reshape(stored_shape), dtype, shape)

    @classmethod
    def _of(cls, storage: Array, dtype: DType, shape: Shape | None = None) -> Self:
        tensor = cls.__new__(cls)
        tensor.storage, tensor.dtype = storage, dtype
        tensor.shape = storage.shape if shape is None else shape
        return tensor

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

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
        return self._of(packed_copy(self.storage), self.dtype, self.shape)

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

    def torch(self) -> Any:
        """A torch tensor over the same memory, or over a copy where torch has no such view."""
        storage = self.storage
        viewable = (
            storage.flags.writeable
            and storage.flags.aligned
            and storage.dtype.isnative
            and all(step >= 0 and step % storage.itemsize == 0 for step in storage.strides)
        )
        return torch_interop.wrap(
            storage if viewable else packed_copy(storage), self.dtype, self.shape
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)
