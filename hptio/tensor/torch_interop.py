"""torch's memory as NumPy arrays of the storage dtype, and back."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

from hptio.runtime.extras import require
from hptio.tensor.dtype import Array, DType, Shape

_dtype_of = cache(DType)


class _Exported:
    """Describes a tensor's memory to NumPy. `Tensor.numpy()` would forbid resizing its storage."""

    def __init__(self, tensor: Any, storage: np.dtype[Any]) -> None:
        self._owner = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": storage.str,
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * storage.itemsize for stride in tensor.stride()),
        }


def _check_dense(tensor: Any) -> None:
    torch = require("torch", "torch")
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no values")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("a sparse or nested tensor is not supported; make it dense")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} is not supported; make it a plain tensor")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise TypeError("the tensor's storage has been freed")


def identity(tensor: Any) -> Hashable:
    _check_dense(tensor)
    where = tensor.device, tensor.data_ptr(), tensor.stride()
    return *where, tensor.dtype, tensor.shape, tensor.is_conj(), tensor.is_neg()


def unwrap(tensor: Any) -> tuple[Array, DType, Shape]:
    _check_dense(tensor)
    dtype, shape = _dtype_of(tensor.dtype), tuple(tensor.shape)
    if dtype.kind == "packed":
        # torch counts pairs of 4-bit values where files count the values.
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype.storage), dtype, shape
    tensor = tensor.detach()
    if tensor._is_zerotensor():
        tensor = tensor.clone()
    resolved = tensor.cpu().resolve_conj().resolve_neg()
    return np.asarray(_Exported(resolved, dtype.storage)), dtype, shape


def torch_shape(dtype: DType, shape: Shape) -> Shape:
    """Raises `TypeError` if torch cannot hold such a tensor."""
    if dtype.torch and dtype.kind != "packed":
        return shape
    if shape[-1] % 2:
        raise TypeError(f"torch needs an even last axis for {dtype}, not {shape}; use hptio.Tensor")
    return (*shape[:-1], shape[-1] // 2)


def wrap(storage: Array, dtype: DType, shape: Shape) -> Any:
    torch = require("torch", "torch")
    if not storage.size:
        return torch.empty(torch_shape(dtype, shape), dtype=dtype.torch)
    if dtype.kind == "packed":
        storage = storage.reshape(torch_shape(dtype, shape))
    tensor = torch.from_numpy(storage)
    return tensor if tensor.dtype is dtype.torch else tensor.view(dtype.torch)
