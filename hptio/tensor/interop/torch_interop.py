"""Viewing torch tensors as NumPy arrays of the storage dtype, and back.

Most of torch's methods release the GIL, and beside a busy thread it takes 5 ms to get that back.
So for an ordinary tensor, these functions call none of those.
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


class _ArrayInterface:
    """Describes a tensor's memory to NumPy. `Tensor.numpy()` would forbid resizing its storage."""

    __slots__ = ("__array_interface__", "_owner")

    def __init__(self, tensor: Any, storage: np.dtype[Any]) -> None:
        self._owner, itemsize = _live_storage(tensor), storage.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": _typestr(storage),
            "shape": tensor.shape,
            "strides": tuple([stride * itemsize for stride in tensor.stride()]),
        }


def check_plain(tensor: Any) -> None:
    """Raise `TypeError` for a sparse or nested tensor, or a subclass like `DTensor`."""
    torch = require("torch", "torch")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("a sparse or nested tensor is not supported; make it dense")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} is not supported; make it a plain tensor")


def _live_storage(tensor: Any) -> Any:
    storage = tensor.untyped_storage()
    if not storage.nbytes() and tensor.numel():
        raise TypeError("the tensor's storage has been freed")
    return storage


def check_dense(tensor: Any) -> None:
    """Like `check_plain`, and also refuse a tensor that has no values in memory."""
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no values")
    check_plain(tensor)
    _live_storage(tensor)


@cache
def _make_ordinary_test() -> Callable[[Any], bool]:
    torch, ordinary = require("torch", "torch"), []
    keys_of = torch._C._dispatch_keys
    for is_inference in (False, True):
        with torch.inference_mode(is_inference):
            ordinary.append(keys_of(torch.from_numpy(np.empty(1))).raw_repr())
    plain = torch.Tensor.__torch_dispatch__
    # Under a mode such as FakeTensorMode, the keys alone could be those of its stand-ins.
    return lambda t: type(t).__torch_dispatch__ is plain and keys_of(t).raw_repr() in ordinary


def _is_ordinary(tensor: Any) -> bool:
    """Whether the tensor is plain, is on the host, and has no lazy flags."""
    return _make_ordinary_test()(tensor)


def memory_key(tensor: Any) -> Hashable:
    """A key that two tensors share if they are the same view of one memory."""
    rest = None
    if _is_ordinary(tensor):
        _live_storage(tensor)
    else:
        check_dense(tensor)
        rest = tensor.device, tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.stride(), tensor.dtype, tensor.shape, rest


def dtype_and_shape(tensor: Any) -> tuple[DType, Shape]:
    dtype, shape = _dtype_of(tensor.dtype), tuple(tensor.shape)
    if dtype.kind == "packed":
        # torch counts pairs of 4-bit values where files count the values.
        shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    return dtype, shape


def resolve_lazy(tensor: Any) -> Any:
    """The tensor without lazy flags such as conjugation, so its memory holds its values."""
    tensor = tensor.detach()
    return tensor.clone() if tensor._is_zerotensor() else tensor.resolve_conj().resolve_neg()


def unwrap(tensor: Any) -> tuple[Array, DType, Shape]:
    """The storage, dtype and shape of a tensor. One on a device is copied to the host."""
    is_ordinary = _is_ordinary(tensor)
    if not is_ordinary:
        check_dense(tensor)
    dtype, shape = dtype_and_shape(tensor)
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype.storage), dtype, shape
    on_host = tensor if is_ordinary else resolve_lazy(tensor).cpu()
    return np.asarray(_ArrayInterface(on_host, dtype.storage)), dtype, shape


def torch_shape(dtype: DType, shape: Shape) -> Shape:
    """The shape that torch gives such a tensor. Raises `TypeError` if it cannot hold it."""
    if dtype.torch and dtype.kind != "packed":
        return shape
    if shape[-1] % 2:
        raise TypeError(f"torch needs an even last axis for {dtype}, not {shape}; use hptio.Tensor")
    return (*shape[:-1], shape[-1] // 2)


def empty(dtype: DType, shape: Shape, device: Any) -> Any:
    torch = require("torch", "torch")
    return torch.empty(torch_shape(dtype, shape), dtype=dtype.torch, device=device)


def wrap(storage: Array, dtype: DType, shape: Shape) -> Any:
    """The inverse of `unwrap`: a torch tensor over the storage's memory."""
    torch = require("torch", "torch")
    if not storage.size:
        return empty(dtype, shape, "cpu")
    if dtype.kind == "packed":
        storage = storage.reshape(torch_shape(dtype, shape))
    if dtype is DType.bfloat16 and storage.flags.carray:
        return torch.from_dlpack(dlpack.export(storage, dtype, copy=False))
    tensor = torch.from_numpy(storage)
    return tensor if tensor.dtype is dtype.torch else tensor.view(dtype.torch)
