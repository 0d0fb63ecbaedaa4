"""Tensors on an NVIDIA GPU, as operands and as results. torch holds their memory."""

import sys
from functools import cache
from typing import Any, Self

from hptio.runtime.lazy import np, require
from hptio.tensor.dtype import Array, DType, Shape
from hptio.tensor.interop import torch_interop
from hptio.tensor.tensor import Tensor

_DLPACK_CUDA = 2


@cache
def has_gpu() -> bool:
    """Whether there is an NVIDIA GPU, and the libraries that computing on it needs."""
    import ctypes

    try:
        ctypes.CDLL("libcuda.so.1")  # First, since it is much quicker than the imports.
        require("cuda.bindings.nvrtc", "cuda")
        torch = require("torch", "torch")
    except (OSError, ImportError):
        return False
    return bool(torch.version.cuda and torch.cuda.is_available())


def _is_torch(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_on_gpu(value: Any) -> bool:
    """Whether the value is a tensor, of any framework, on a GPU that we can compute on."""
    if _is_torch(value):
        return value.is_cuda and has_gpu()
    if isinstance(value, np.ndarray | type) or not hasattr(value, "__dlpack_device__"):
        return False
    try:
        return value.__dlpack_device__()[0] == _DLPACK_CUDA and has_gpu()
    except BufferError:  # A JAX array that is spread over several devices.
        return False


def as_operand(value: Any) -> Tensor:
    """Like `Tensor(value)`, except that what is on a GPU stays there."""
    if isinstance(value, Tensor):
        return value
    if not is_on_gpu(value):
        return Tensor(value)
    if _is_torch(value):
        torch_interop.check_dense(value)
        return CudaTensor(torch_interop.resolve_lazy(value))
    # This makes torch's current stream wait for the producer's.
    return CudaTensor(require("torch", "torch").from_dlpack(value), is_foreign=True)


class CudaTensor(Tensor):
    """A `Tensor` over a torch tensor on a GPU.

    Views and arithmetic stay on the device. What needs the host gets a read-only copy.
    """

    __slots__ = ("data", "is_foreign")

    def __init__(self, data: Any, is_foreign: bool = False) -> None:
        #: Whether another library owns the memory, and may reuse it regardless of torch's stream.
        self.data, self.is_foreign = data, is_foreign
        self.dtype, self.shape = torch_interop.dtype_and_shape(data)

    @classmethod
    def on_device(cls, tensor: Tensor, device: Any) -> "CudaTensor":
        """Copy a tensor to a device, unless it is there already."""
        if isinstance(tensor, CudaTensor) and tensor.data.device == device:
            return tensor
        return cls(tensor.torch().to(device))

    @property
    def as_integers(self) -> Any:
        """A view of the data as integers, which all of torch's kernels take."""
        dtype = self.dtype if self.dtype.bits > 64 else DType(f"int{max(self.dtype.bits, 8)}")
        return self.data.view(dtype.torch)

    @property
    def storage(self) -> Array:  # type: ignore[override]
        storage = Tensor(self.as_integers).storage.view(self.dtype.storage)
        storage.flags.writeable = False
        return storage

    @classmethod
    def from_storage(cls, storage: Array, dtype: DType, shape: Shape | None = None) -> Any:
        return Tensor.from_storage(storage, dtype, shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data,)

    def item(self) -> Any:
        return Tensor(self).item()

    def torch(self) -> Any:
        return self.data

    def __dlpack__(self, **options: Any) -> Any:
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, number = self.data.__dlpack_device__()
        return int(kind), number

    def _from_integers(self, integers: Any) -> Self:
        return type(self)(integers.view(self.dtype.torch), self.is_foreign)

    def copy(self) -> Self:
        return self.astype(self.dtype)

    def _view(self, items: tuple[Any, ...]) -> Self:
        if any(isinstance(item, slice) and (item.step or 1) < 0 for item in items):
            return super()._view(items)  # torch has no such view.
        return self._from_integers(self.as_integers[items])

    def transpose(self, *axes: Any) -> Self:
        order = axes[0] if len(axes) == 1 and np.ndim(axes[0]) else axes
        return self._from_integers(
            self.as_integers.permute(tuple(order or reversed(range(self.ndim))))
        )

    T = property(transpose)

    def reshape(self, *shape: Any) -> Self:
        return self._from_integers(self.as_integers.reshape(*shape))

    def broadcast_to(self, shape: Shape) -> Self:
        return self._from_integers(self.as_integers.broadcast_to(shape))
