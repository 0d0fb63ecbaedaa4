"""torch's memory as NumPy arrays of the storage dtype, and back.

Most of torch's methods give the interpreter's lock away, and beside a busy thread it takes 5 ms to
get that back. So the way of an ordinary tensor calls none of those.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from operator import attrgetter
from typing import Any

from hptio.runtime.lazy import np, require
from hptio.tensor.dtype import Array, DType, Shape
from hptio.tensor.interop import dlpack

_dtype_of = cache(DType)
_typestr = cache(attrgetter("str"))


class _Exported:
    """Describes a tensor's memory to NumPy. `Tensor.numpy()` would forbid resizing its storage."""

    __slots__ = ("__array_interface__", "_owner")

    def __init__(self, tensor: Any, storage: np.dtype[Any]) -> None:
        self._owner, itemsize = _storage_of(tensor), storage.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": _typestr(storage),
            "shape": tensor.shape,
            "strides": tuple([stride * itemsize for stride in tensor.stride()]),
        }


def check_plain(tensor: Any) -> None:
    torch = require("torch", "torch")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("a sparse or nested tensor is not supported; make it dense")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} is not supported; make it a plain tensor")


def _storage_of(tensor: Any) -> Any:
    if not (storage := tensor.untyped_storage()).nbytes() and tensor.numel():
        raise TypeError("the tensor's storage has been freed")
    return storage


def check_dense(tensor: Any) -> None:
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no values")
    check_plain(tensor)
    _storage_of(tensor)


@cache
def _ordinary() -> Callable[[Any], bool]:
    torch, ordinary = require("torch", "torch"), []
    keys_of = torch._C._dispatch_keys
    for is_inference in (False, True):
        with torch.inference_mode(is_inference):
            ordinary.append(keys_of(torch.from_numpy(np.empty(1))).raw_repr())
    plain = torch.Tensor.__torch_dispatch__
    # Under a mode such as FakeTensorMode, the keys alone could be those of its stand-ins.
    return lambda t: type(t).__torch_dispatch__ is plain and keys_of(t).raw_repr() in ordinary


def _is_ordinary(tensor: Any) -> bool:
    """Whether it is plain, on the host, and its memory holds its values."""
    return _ordinary()(tensor)


def identity(tensor: Any) -> Hashable:
    rest = None
    if _is_ordinary(tensor):
        _storage_of(tensor)
    else:
        check_dense(tensor)
        rest = tensor.device, tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.stride(), tensor.dtype, tensor.shape, rest


def layout(tensor: Any) -> tuple[DType, Shape]:
    dtype, shape = _dtype_of(tensor.dtype), tuple(tensor.shape)
    if dtype.kind == "packed":
        # torch counts pairs of 4-bit values where files count the values.
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    return dtype, shape


def resolved(tensor: Any) -> Any:
    """The tensor without lazy flags, so that its memory holds its values."""
    tensor = tensor.detach()
    return tensor.clone() if tensor._is_zerotensor() else tensor.resolve_conj().resolve_neg()


def unwrap(tensor: Any) -> tuple[Array, DType, Shape]:
    if not (is_ordinary := _is_ordinary(tensor)):
        check_dense(tensor)
    dtype, shape = layout(tensor)
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype.storage), dtype, shape
    on_host = tensor if is_ordinary else resolved(tensor).cpu()
    return np.asarray(_Exported(on_host, dtype.storage)), dtype, shape


def torch_shape(dtype: DType, shape: Shape) -> Shape:
    """Raises `TypeError` if torch cannot hold such a tensor."""
    if dtype.torch and dtype.kind != "packed":
        return shape
    if shape[-1] % 2:
        raise TypeError(f"torch needs an even last axis for {dtype}, not {shape}; use hptio.Tensor")
    return (*shape[:-1], shape[-1] // 2)


def empty(dtype: DType, shape: Shape, device: Any) -> Any:
    torch = require("torch", "torch")
    return torch.empty(torch_shape(dtype, shape), dtype=dtype.torch, device=device)


def wrap(storage: Array, dtype: DType, shape: Shape) -> Any:
    torch = require("torch", "torch")
    if not storage.size:
        return empty(dtype, shape, "cpu")
    if dtype.kind == "packed":
        storage = storage.reshape(torch_shape(dtype, shape))
    if dtype is DType.bfloat16 and storage.flags.carray:
        return torch.from_dlpack(dlpack.export(storage, dtype, copy=False))
    tensor = torch.from_numpy(storage)
    return tensor if tensor.dtype is dtype.torch else tensor.view(dtype.torch)
