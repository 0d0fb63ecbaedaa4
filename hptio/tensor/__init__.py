"""Tensors in memory, their dtypes, and their passage to and from the frameworks."""

from hptio.tensor.dtype import DType
from hptio.tensor.expression import eager
from hptio.tensor.operators import Operators
from hptio.tensor.tensor import Tensor

Operators._evaluator = eager

__all__ = ["DType", "Tensor"]
