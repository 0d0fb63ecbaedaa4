"""Rebuilds the arrays of NumPy and JAX."""

import math
from typing import Any

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node, Path, Tagged
from hptio.formats.common.numpy_dtypes import is_text_or_time
from hptio.formats.common.reading import UnreadableError
from hptio.formats.pickle.builder import VALUE_BYTES, Builder, Rebuilder
from hptio.formats.pickle.storages import check_pickled_shape
from hptio.formats.pickle.unpickle import (
    Blob,
    Call,
    bytes_in,
    bytes_literal,
    dtype_code,
    name_of,
    numpy_dtype,
)
from hptio.tensor.dtype import Shape

_RECONSTRUCT = "numpy._core.multiarray._reconstruct"
_FROM_BUFFER = "numpy._core.numeric._frombuffer"
_MASKED = "numpy.ma.core._mareconstruct"


def is_array(call: Call) -> bool:
    return call.name in (_RECONSTRUCT, _FROM_BUFFER)


def is_weights(call: Call) -> bool:
    """Tell whether a call makes an array of anything but objects, text or dates."""
    if call.name == _RECONSTRUCT and type(call.state) is tuple and len(call.state) >= 4:
        code = dtype_code(call.state[-3])
    elif call.name == _FROM_BUFFER and len(call.args) >= 2:
        code = dtype_code(call.args[1])
    else:
        return call.name in (_RECONSTRUCT, _MASKED)
    return not (code.startswith("O") or is_text_or_time(code))


def _scalar(builder: Builder, call: Call, path: Path) -> Node:
    dtype, big_endian = numpy_dtype(call.args[0])
    words = np.frombuffer(bytes_in(call.args[1]), f"u{dtype.word}")
    if words.nbytes != dtype.nbytes(()):
        raise ValueError(f"expected {dtype.nbytes(())} bytes in a scalar, found {words.nbytes}")
    return Tagged("scalar", dtype.value, (words.byteswap() if big_endian else words).tobytes())


def _dtype(builder: Builder, call: Call, path: Path) -> Node:
    dtype, big_endian = numpy_dtype(call)
    if big_endian:
        raise UnreadableError("a big-endian dtype")
    return Tagged("dtype", "numpy", dtype.value)


def _objects(builder: Builder, items: list[Any], shape: Shape, path: Path) -> Node:
    """Rebuild an array of objects as nested lists, as `tolist` would."""
    if type(items) is not list or len(items) != math.prod(shape):
        raise ValueError("an array of objects has another length than its shape")
    builder.spend(len(items))
    for length in reversed(shape if items else ()):
        items = [items[at : at + length] for at in range(0, len(items), length)]
    return builder.node(items[0], path) if items else []


def _numbers(builder: Builder, data: Any, dtype: Any, shape: Shape, axes: Shape) -> StoredTensor:
    """Rebuild an array of numbers. `data` is in C order, and `axes` says how to transpose it."""
    dtype, big_endian = numpy_dtype(dtype)
    content, _ = bytes_literal(data)
    if sorted(axes) != list(range(len(shape))):
        raise ValueError("an array's order of axes does not name each axis once")
    if isinstance(content, Blob):
        strides = Selection.everything(shape).strides
        transposed = Selection(0, tuple(shape[n] for n in axes), tuple(strides[n] for n in axes))
        return builder.storages.array(content.data, dtype, transposed, big_endian)
    words = np.frombuffer(bytes_in(data), f"u{dtype.word}")
    builder.spend(words.nbytes // VALUE_BYTES)
    array = (words.byteswap() if big_endian else words).view(dtype.numpy)
    return MemoryTensor(array.reshape(shape).transpose(axes), "numpy")


def _array(builder: Builder, call: Call, path: Path) -> Node:
    if call.name == _FROM_BUFFER:
        data, dtype, shape, order, *rest = call.args[:5]
    elif type(call.state) is tuple and len(call.state) in (4, 5):
        shape, dtype, fortran_order, data = call.state[-4:]
        order, rest = "F" if fortran_order else "C", []
    else:
        raise UnreadableError(name_of(call.args[0]))
    check_pickled_shape(shape, builder.where)
    if dtype_code(dtype).startswith("O"):
        return _objects(builder, data, shape, path)
    axes = builder.integers(rest[0], path) if order == "K" else tuple(range(len(shape)))
    if order == "F":
        shape, axes = shape[::-1], axes[::-1]
    return _numbers(builder, data, dtype, shape, axes)


def _jax_array(builder: Builder, call: Call, path: Path) -> Node:
    function, args, state, _ = call.args
    if name_of(function) not in (_RECONSTRUCT, _FROM_BUFFER):
        raise UnreadableError(name_of(function))
    return _array(builder, Call(name_of(function), args, state), path)


def _masked(builder: Builder, call: Call, path: Path) -> Node:
    """Rebuild a masked array as a dict of its data and its mask."""
    _, shape, dtype, fortran_order, data, mask, _ = call.state
    flags = Call("numpy.dtype", ("b1",), (3, "|"))
    parts = {"data": (dtype, data), "mask": (flags, mask)}
    return {
        name: _array(builder, Call(_RECONSTRUCT, (), (shape, kind, fortran_order, part)), path)
        for name, (kind, part) in parts.items()
    }


REBUILDERS: dict[str, Rebuilder] = {
    "jax._src.array._reconstruct_array": _jax_array,
    "jax._src.device_array.reconstruct_device_array": _jax_array,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy.dtype": _dtype,
    _FROM_BUFFER: _array,
    _MASKED: _masked,
    _RECONSTRUCT: _array,
}
