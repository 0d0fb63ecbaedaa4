"""Telling which framework a tensor belongs to, and converting tensors to each.

No framework is imported to recognise a tensor.
"""

import sys
from collections.abc import Hashable
from typing import Any, Literal, TypeAlias, get_args

from hptio.runtime import _core
from hptio.runtime.lazy import np, require
from hptio.tensor.cuda_tensor import CudaTensor
from hptio.tensor.dtype import DType, Shape
from hptio.tensor.interop import torch_interop
from hptio.tensor.tensor import Tensor

Framework: TypeAlias = Literal["numpy", "torch", "jax", "hptio"]
FRAMEWORKS: tuple[Framework, ...] = get_args(Framework)
#: Where the chunks of a tensor that is bound for a GPU are decoded.
Decode: TypeAlias = Literal["auto", "host", "device"]


def check_framework(framework: str | None) -> None:
    if framework is not None and framework not in FRAMEWORKS:
        raise ValueError(f"framework must be one of {', '.join(FRAMEWORKS)}, not {framework!r}")


def check_decode(decode: Any) -> None:
    if decode not in get_args(Decode):
        raise ValueError(f'decode must be "auto", "host" or "device", not {decode!r}')


def framework_of(cls: type) -> Framework | None:
    """The framework whose tensor class this is, or None for any other class."""
    if issubclass(cls, np.ndarray):
        return "numpy"
    if issubclass(cls, Tensor):
        return "hptio"
    if (torch := sys.modules.get("torch")) and issubclass(cls, torch.Tensor):
        return "torch"
    if (jax := sys.modules.get("jax")) and issubclass(cls, jax.Array):
        return "jax"
    return None


def framework_of_device(device: Any) -> Framework:
    """The framework of a device. A name is torch's, unless only JAX knows it."""
    if isinstance(device, str):
        return "jax" if device.partition(":")[0] in ("gpu", "tpu") else "torch"
    jax = sys.modules.get("jax")
    return "jax" if jax and isinstance(device, jax.Device | jax.sharding.Sharding) else "torch"


def memory_key(value: Any, framework: Framework) -> Hashable:
    """A key that two non-empty tensors share if they are the same view of one memory."""
    if framework == "torch":
        return torch_interop.memory_key(value)
    if framework == "numpy":
        return _core.address(value), value.strides, value.shape, value.dtype
    if isinstance(value, CudaTensor):
        return framework, torch_interop.memory_key(value.data)
    if framework == "hptio":
        return memory_key(value.storage, "numpy"), value.dtype, value.shape
    return id(value)


def check_representable(framework: Framework, dtype: DType, shape: Shape) -> None:
    """Raises `TypeError` if the framework cannot hold such a tensor exactly."""
    if framework == "torch":
        torch_interop.torch_shape(dtype, shape)
    elif framework != "hptio" and dtype.kind == "packed":
        raise TypeError(f"{framework} has no {dtype}; use hptio.Tensor")
    elif (
        framework == "jax"
        and require("jax", "jax").dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy
    ):
        raise TypeError(f"JAX would narrow {dtype} to 32 bits; set jax_enable_x64")


def to_framework(tensor: Tensor, framework: Framework, device: Any = None) -> Any:
    """The tensor as that framework's, on `device` if one is given."""
    if framework == "numpy":
        return tensor.numpy()
    if framework == "torch":
        return tensor.torch() if device is None else tensor.torch().to(device)
    if framework == "jax":
        check_representable(framework, tensor.dtype, tensor.shape)
        jax = require("jax", "jax")
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            device = jax.devices(platform)[int(number or 0)]
        return jax.device_put(tensor.numpy(), device)
    return tensor


def from_bytes(
    data: memoryview, dtype: DType, shape: Shape, framework: Framework, device: Any
) -> Any:
    """A framework's tensor from bytes in C order, which it shares if it can."""
    if framework == "numpy":
        return np.ndarray(shape, dtype.numpy, data)
    if framework == "torch" and device is None and dtype.kind != "packed":
        return torch_interop.wrap(np.ndarray(shape, dtype.storage, data), dtype, shape)
    return to_framework(Tensor.frombuffer(data, dtype, shape), framework, device)
