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
    """Whether there is one, and all that computing on it takes."""
    import ctypes

    try:
        ctypes.CDLL("libcuda.so.1")  # First, since it is much quicker than the imports.
        require("cuda.bindings.nvrtc", "cuda")
        torch = require("torch", "torch")
    except (OSError, ImportError):
        return False
    return bool(torch.version.cuda and torch.cuda.is_available())


def _is_torch(thing: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(thing, torch.Tensor)


def is_on_gpu(thing: Any) -> bool:
    if _is_torch(thing):
        return thing.is_cuda and has_gpu()
    if isinstance(thing, np.ndarray | type) or not hasattr(thing, "__dlpack_device__"):
        return False
    try:
        return thing.__dlpack_device__()[0] == _DLPACK_CUDA and has_gpu()
    except BufferError:  # A JAX array that is spread over several devices.
        return False


def as_operand(thing: Any) -> Tensor:
    """As `Tensor(thing)`, except that what is on a GPU stays there."""
    if isinstance(thing, Tensor):
        return thing
    if not is_on_gpu(thing):
        return Tensor(thing)
    if _is_torch(thing):
        torch_interop.check_dense(thing)
        return CudaTensor(torch_interop.resolved(thing))
    # This makes torch's current stream wait for the producer's.
    return CudaTensor(require("torch", "torch").from_dlpack(thing), borrowed=True)


class CudaTensor(Tensor):
    """Views and arithmetic stay on the device. What needs the host gets a read-only copy."""

    __slots__ = ("borrowed", "data")

    def __init__(self, data: Any, borrowed: bool = False) -> None:
        #: Whether another library owns the memory, and may reuse it regardless of torch's stream.
        self.data, self.borrowed = data, borrowed
        self.dtype, self.shape = torch_interop.layout(data)

    @classmethod
    def moved(cls, tensor: Tensor, device: Any) -> "CudaTensor":
        """The tensor itself, if it is there already."""
        if isinstance(tensor, CudaTensor) and tensor.data.device == device:
            return tensor
        return cls(tensor.torch().to(device))

    @property
    def bits(self) -> Any:
        """The data in a dtype of its size that all of torch's kernels take."""
        dtype = self.dtype if self.dtype.bits > 64 else DType(f"int{max(self.dtype.bits, 8)}")
        return self.data.view(dtype.torch)

    @property
    def storage(self) -> Array:  # type: ignore[override]
        storage = Tensor(self.bits).storage.view(self.dtype.storage)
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

    def _with_bits(self, bits: Any) -> Self:
        return type(self)(bits.view(self.dtype.torch), self.borrowed)

    def copy(self) -> Self:
        return self.astype(self.dtype)

    def _view(self, items: tuple[Any, ...]) -> Self:
        if any(isinstance(item, slice) and (item.step or 1) < 0 for item in items):
            return super()._view(items)  # torch has no such view.
        return self._with_bits(self.bits[items])

    def transpose(self, *axes: Any) -> Self:
        order = axes[0] if len(axes) == 1 and np.ndim(axes[0]) else axes
        return self._with_bits(self.bits.permute(tuple(order or reversed(range(self.ndim)))))

    T = property(transpose)

    def reshape(self, *shape: Any) -> Self:
        return self._with_bits(self.bits.reshape(*shape))

    def broadcast_to(self, shape: Shape) -> Self:
        return self._with_bits(self.bits.broadcast_to(shape))
