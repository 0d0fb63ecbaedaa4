"""NumPy arrays to and from the frameworks that only the drop-in serves."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from hptio.tensor import DType
from hptio.tensor.dtype import Array


def to_tensorflow(array: Array) -> Any:
    return import_module("tensorflow").convert_to_tensor(array)


def to_mlx(array: Array) -> Any:
    mlx = import_module("mlx.core")
    if DType(array.dtype) is DType.bfloat16:
        return mlx.array(array.view(np.uint16)).view(mlx.bfloat16)
    return mlx.array(array)


def from_mlx(tensor: Any) -> Array:
    mlx = import_module("mlx.core")
    if tensor.dtype == mlx.bfloat16:
        return np.asarray(tensor.view(mlx.uint16)).view(DType.bfloat16.numpy)
    return np.asarray(tensor)


def to_paddle(array: Array, device: Any = None) -> Any:
    """Paddle takes uint16 for bfloat16, and knows no 8-bit float of NumPy's."""
    paddle, dtype = import_module("paddle"), DType(array.dtype)
    if dtype is DType.uint16:
        raise TypeError("Paddle has no uint16, and would take these values for bfloat16")
    place = f"gpu:{device}" if type(device) is int else (device or "cpu").replace("cuda", "gpu")
    tensor = paddle.to_tensor(array.view(dtype.storage), place=place)
    is_float8 = dtype.kind == "float" and dtype.bits == 8
    return tensor.view(getattr(paddle, dtype.value)) if is_float8 else tensor


def from_paddle(tensor: Any) -> Array:
    array: Array = tensor.numpy()
    return array.view(DType(str(tensor.dtype).removeprefix("paddle.")).numpy)


#: By the library's words for them.
OTHERS: dict[str, Callable[[Array], Any]] = {
    "tf": to_tensorflow,
    "tensorflow": to_tensorflow,
    "mlx": to_mlx,
    "paddle": to_paddle,
}
