"""Tensors in memory: their dtypes, their arithmetic, and conversion to and from the frameworks."""

from hptio.tensor.dtype import DType
from hptio.tensor.tensor import Tensor

__all__ = ["DType", "Tensor"]
