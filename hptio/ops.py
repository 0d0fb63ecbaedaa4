"""The operations of the tensor core. Each takes tensors of any framework, or numbers.

They give a `Tensor`, or inside a function under `hptio.fuse`, a traced value.
"""

from collections.abc import Callable
from typing import Any

from hptio.tensor import Tensor
from hptio.tensor.expression import eager

_apply: Callable[..., Tensor] = eager.apply


def _unary(name: str) -> Callable[[Any], Tensor]:
    def operation(x: Any, /) -> Tensor:
        return _apply(name, x)

    operation.__name__ = operation.__qualname__ = name
    return operation


def _binary(name: str) -> Callable[[Any, Any], Tensor]:
    def operation(a: Any, b: Any, /) -> Tensor:
        return _apply(name, a, b)

    operation.__name__ = operation.__qualname__ = name
    return operation


# The result has the operands' kind.
add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
remainder = _binary("remainder")
minimum = _binary("minimum")
maximum = _binary("maximum")
negative = _unary("negative")
abs = _unary("abs")
floor = _unary("floor")
ceil = _unary("ceil")

# Integers give floats.
divide = _binary("divide")
pow = _binary("pow")
hypot = _binary("hypot")
exp = _unary("exp")
log1p = _unary("log1p")
sqrt = _unary("sqrt")
sin = _unary("sin")
cos = _unary("cos")
tanh = _unary("tanh")
erf = _unary("erf")

# For integers, and but for the shifts, bools.
bitwise_and = _binary("bitwise_and")
bitwise_or = _binary("bitwise_or")
bitwise_xor = _binary("bitwise_xor")
bitwise_not = _unary("bitwise_not")
left_shift = _binary("left_shift")
right_shift = _binary("right_shift")

# The result is bool.
equal = _binary("equal")
not_equal = _binary("not_equal")
less = _binary("less")
less_equal = _binary("less_equal")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
isnan = _unary("isnan")
isinf = _unary("isinf")

# Of all elements.
sum = _unary("sum")
min = _unary("min")
max = _unary("max")


def log(x: Any, /, base: Any = None) -> Tensor:
    """The logarithm to a base, or the natural one."""
    return _apply("log", x) if base is None else _apply("log_base", x, base)


def where(condition: Any, a: Any, b: Any, /) -> Tensor:
    return _apply("where", condition, a, b)


def take(x: Any, indices: Any, /, axis: int | None = None) -> Tensor:
    """As `numpy.take`. An index out of range is an `IndexError`."""
    return _apply("take", x, indices, axis=axis)
