"""What hptio needs to stand in for the safetensors library: its error, helpers and frameworks.

TensorFlow, MLX and Paddle are served only here, through NumPy arrays.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType, TracebackType
from typing import Any

import numpy as np
from safetensors import SafetensorError

from hptio.errors import HptioError
from hptio.tensor import DType
from hptio.tensor.dtype import Array


class as_safetensor_error:
    """A context in which hptio's errors, and `others`, are raised as `SafetensorError`."""

    def __init__(self, *others: type[Exception]) -> None:
        self._caught: tuple[type[Exception], ...] = (HptioError, *others)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None and isinstance(error, self._caught):
            raise SafetensorError(str(error)) from error


def private_names_of(library: ModuleType) -> Callable[[str], Any]:
    """Make a module's `__getattr__` for the library's private helpers, which programs import."""

    def private_name(name: str) -> Any:
        if name.startswith("__") or not name.startswith("_"):
            raise AttributeError(f"module 'hptio.{library.__name__}' has no attribute {name!r}")
        return getattr(library, name)

    return private_name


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
    """Convert an array for Paddle, which takes uint16 for bfloat16 and lacks NumPy's float8."""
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


#: The converters from NumPy, by the library's names for the frameworks.
FROM_NUMPY: dict[str, Callable[[Array], Any]] = {
    "tf": to_tensorflow,
    "tensorflow": to_tensorflow,
    "mlx": to_mlx,
    "paddle": to_paddle,
}
