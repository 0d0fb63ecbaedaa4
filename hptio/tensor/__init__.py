"""Tensors in memory, their dtypes, and their passage to and from the frameworks."""

from hptio.runtime.lazy import lazy_module
from hptio.tensor.dtype import DType
from hptio.tensor.operators import Operators
from hptio.tensor.tensor import Tensor

Operators._evaluator = lazy_module("hptio.tensor.expression.eager")

__all__ = ["DType", "Tensor"]
