"""Python's operators, for tensors and for the values that stand in for them in a fused function."""

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol, Self

from hptio.tensor.dtype import DType, Shape


class Evaluator(Protocol):
    """What carries the operators out. It needs `Tensor`, so the package installs it afterwards."""

    def is_operand(self, thing: Any) -> bool: ...
    def apply(self, name: str, *operands: Any, **options: Any) -> Any: ...
    def apply_in_place(self, name: str, target: Any, other: Any) -> None: ...
    def assign(self, target: Any, source: Any) -> None: ...
    def index(self, tensor: Any, key: Any) -> Any: ...


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Operators", *other: Any) -> Any:
        if not all(map(self._evaluator.is_operand, other)):
            return NotImplemented
        return self._evaluator.apply(name, *((*other, self) if reflected else (self, *other)))

    return method


def _reduction(name: str) -> Callable[..., Any]:
    def method(self: "Operators") -> Any:
        return self._evaluator.apply(name, self)

    return method


class Operators:
    __slots__ = ()
    # NumPy then leaves `array + tensor` to us.
    __array_priority__ = 100
    __hash__ = object.__hash__

    _evaluator: ClassVar[Evaluator]
    dtype: DType
    shape: Shape

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("bitwise_not")
    sum, min, max = _reduction("sum"), _reduction("min"), _reduction("max")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        """A view for a basic index; for a tensor of integers, those rows."""
        result: Self = self._evaluator.index(self, index)
        return result

    def astype(self, dtype: Any, *, saturate: bool = False) -> Self:
        """A copy, rounded once to nearest even. With `saturate`, a float never overflows."""
        result: Self = self._evaluator.apply("cast", self, dtype=DType(dtype), saturate=saturate)
        return result
