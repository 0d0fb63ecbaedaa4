"""The operations of the tensor core. Each takes tensors of any framework, or numbers.

They give a `Tensor`, or inside a function under `hptio.fuse`, a traced value.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from hptio.tensor import Tensor
from hptio.tensor.expression import eager

_F = TypeVar("_F", bound=Callable[..., Tensor])
_apply: Callable[..., Tensor] = eager.apply
_DOCSTRING = """{}

Operands are tensors of any framework, or numbers. A dtype that does not suit is a `TypeError`.

Example:
    >>> hptio.ops.{}({}).numpy().tolist()
    {}
"""


def _named(operation: _F, name: str, summary: str, example: str) -> _F:
    """`example` has the arguments and the result, with " -> " between them."""
    arguments, result = example.split(" -> ")
    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = _DOCSTRING.format(summary, name, arguments, result)
    return operation


def _unary(name: str, *doc: str) -> Callable[[Any], Tensor]:
    return _named(lambda x, /: _apply(name, x), name, *doc)


def _binary(name: str, *doc: str) -> Callable[[Any, Any], Tensor]:
    return _named(lambda a, b, /: _apply(name, a, b), name, *doc)


# The result has the operands' kind.
add = _binary("add", "a + b.", "[1, 2], 3 -> [4, 5]")
subtract = _binary("subtract", "a - b.", "[1, 2], 3 -> [-2, -1]")
multiply = _binary("multiply", "a * b.", "[1, 2], 3 -> [3, 6]")
remainder = _binary("remainder", "a % b, with the sign of b.", "[-1, 4], 3 -> [2, 1]")
minimum = _binary("minimum", "The lesser of a and b.", "[1, 5], 3 -> [1, 3]")
maximum = _binary("maximum", "The greater of a and b.", "[1, 5], 3 -> [3, 5]")
negative = _unary("negative", "-x.", "[1, -2] -> [-1, 2]")
abs = _unary("abs", "The magnitude of x.", "[1, -2] -> [1, 2]")
floor = _unary("floor", "x, rounded down.", "[-1.5] -> [-2.0]")
ceil = _unary("ceil", "x, rounded up.", "[-1.5] -> [-1.0]")

# Integers give floats.
divide = _binary("divide", "a / b.", "[1, 2], 4 -> [0.25, 0.5]")
pow = _binary("pow", "a to the power of b.", "[2, 3], 2 -> [4.0, 9.0]")
hypot = _binary("hypot", "The root of a * a + b * b.", "[3], 4 -> [5.0]")
exp = _unary("exp", "e to the power of x.", "[0] -> [1.0]")
log1p = _unary("log1p", "The natural logarithm of 1 + x.", "[0] -> [0.0]")
sqrt = _unary("sqrt", "The square root of x.", "[9] -> [3.0]")
sin = _unary("sin", "The sine of x, in radians.", "[0] -> [0.0]")
cos = _unary("cos", "The cosine of x, in radians.", "[0] -> [1.0]")
tanh = _unary("tanh", "The hyperbolic tangent of x.", "[0, 99] -> [0.0, 1.0]")
erf = _unary("erf", "The error function of x.", "[0, 99] -> [0.0, 1.0]")

# For integers, and but for the shifts, bools.
bitwise_and = _binary("bitwise_and", "a & b.", "[6], 3 -> [2]")
bitwise_or = _binary("bitwise_or", "The bits of either a or b.", "[6], 3 -> [7]")
bitwise_xor = _binary("bitwise_xor", "a ^ b.", "[6], 3 -> [5]")
bitwise_not = _unary("bitwise_not", "~x.", "[0] -> [-1]")
left_shift = _binary("left_shift", "a << b.", "[1], 3 -> [8]")
right_shift = _binary("right_shift", "a >> b.", "[8], 3 -> [1]")

# The result is bool.
equal = _binary("equal", "a == b.", "[1, 2], 2 -> [False, True]")
not_equal = _binary("not_equal", "a != b.", "[1, 2], 2 -> [True, False]")
less = _binary("less", "a < b.", "[1, 2], 2 -> [True, False]")
less_equal = _binary("less_equal", "a <= b.", "[2, 3], 2 -> [True, False]")
greater = _binary("greater", "a > b.", "[2, 3], 2 -> [False, True]")
greater_equal = _binary("greater_equal", "a >= b.", "[1, 2], 2 -> [False, True]")
isnan = _unary("isnan", "Whether x is NaN.", "[np.nan, 1] -> [True, False]")
isinf = _unary("isinf", "Whether x is infinite.", "[np.inf, 1] -> [True, False]")

# Of all elements.
sum = _unary("sum", "The sum of the elements of x.", "[1, 2] -> 3")
min = _unary("min", "The least element of x.", "[1, 2] -> 1")
max = _unary("max", "The greatest element of x.", "[1, 2] -> 2")


def log(x: Any, /, base: Any = None) -> Tensor:
    """The logarithm of `x` to a `base`, or the natural one.

    Raises:
        TypeError: For a dtype that does not suit.

    Example:
        >>> hptio.ops.log([8.0], 2).numpy()
        array([3.])
    """
    return _apply("log", x) if base is None else _apply("log_base", x, base)


def where(condition: Any, a: Any, b: Any, /) -> Tensor:
    """`a` where `condition` holds, and `b` elsewhere.

    Raises:
        TypeError: For a dtype that does not suit.

    Example:
        >>> hptio.ops.where([True, False], [1, 2], 0).numpy()
        array([1, 0])
    """
    return _apply("where", condition, a, b)


def take(x: Any, indices: Any, /, axis: int | None = None) -> Tensor:
    """The elements of `x` at `indices` along `axis`, or in C order, as `numpy.take`.

    Raises:
        IndexError: For an index out of range.

    Example:
        >>> hptio.ops.take([5, 6, 7], [2, 0]).numpy()
        array([7, 5])
    """
    return _apply("take", x, indices, axis=axis)
