"""The operations of the tensor core. Each takes tensors of any framework, or numbers.

They give a `Tensor`, which is on the GPU if an operand is. Inside a function under `hptio.fuse`,
they give a traced value.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import kind_order, result_type
from hptio.tensor.expression import control, eager, values
from hptio.tensor.expression.evaluation import Evaluation
from hptio.tensor.expression.values import Operand, Value

_F = TypeVar("_F", bound=Callable[..., Tensor])
_apply: Callable[..., Tensor] = eager.apply
_DOCSTRING = """{}

Operands are tensors of any framework, or numbers. A dtype that does not suit is a `TypeError`.

Example:
    >>> hptio.ops.{}({}).numpy().tolist()
    {}
"""


def _documented(operation: _F, name: str, summary: str, example: str) -> _F:
    """Give an operation its name and docstring. `example` is "arguments -> result"."""
    arguments, result = example.split(" -> ")
    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = _DOCSTRING.format(summary, name, arguments, result)
    return operation


def _unary(name: str, *doc: str) -> Callable[[Any], Tensor]:
    return _documented(lambda x, /: _apply(name, x), name, *doc)


def _binary(name: str, *doc: str) -> Callable[[Any, Any], Tensor]:
    return _documented(lambda a, b, /: _apply(name, a, b), name, *doc)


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

# For integers. All but the shifts take bools too.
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

# Reductions over all elements.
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


def cast(x: Any, dtype: Any, /, *, saturate: bool = False) -> Tensor:
    """`x` in another dtype, as by `Tensor.astype`, and on the GPU if that is where `x` is.

    Raises:
        TypeError: For a packed dtype, or `saturate` with one that is not a float.

    Example:
        >>> hptio.ops.cast([1e6], "float16", saturate=True).item()
        65504.0
    """
    return _apply("cast", x, dtype=DType(dtype), saturate=saturate)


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


def cond(
    predicate: Any,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    /,
    *operands: Any,
) -> Any:
    """`if_true(*operands)` for the elements where `predicate` holds, and `if_false` for the rest.

    Both functions are traced, and may return tuples, lists and dicts of tensors and numbers.

    Raises:
        TypeError: If the results of the two differ in nesting or in dtype.

    Example:
        >>> x = np.array([4.0, -3.0])
        >>> hptio.ops.cond(x > 0, hptio.ops.sqrt, lambda x: -x, x).numpy()
        array([2., 3.])
    """
    start, nesting = values.next_serial(), None
    arguments = _unflatten(iter(_flatten(operands, operands)), operands)

    def trace() -> tuple[list[Operand], list[Operand]]:
        nonlocal nesting
        nesting, other = if_true(*arguments), if_false(*arguments)
        return _flatten(nesting, nesting), _flatten(other, nesting, "both branches must nest alike")

    results = control.conditional(eager.lift(predicate), trace)
    return _finish(results, nesting, start)


def fori_loop(lower: Any, upper: Any, body: Callable[[Any, Any], Any], state: Any, /) -> Any:
    """The state after `state = body(i, state)` for each `i` from `lower` up to before `upper`.

    The bounds are integers or tensors of them. The state is as for `while_loop`.

    Raises:
        TypeError: If a bound is not an integer, or `body` changes the state's nesting or dtype.

    Example:
        >>> hptio.ops.fori_loop(1, np.array([4, 6]), lambda i, product: product * i, 1).numpy()
        array([  6, 120])
    """
    start, bounds = values.next_serial(), [eager.lift(lower), eager.lift(upper)]
    dtype = result_type(
        [DType.int32, *(each.dtype for each in bounds if isinstance(each, Value))],
        [each for each in bounds if not isinstance(each, Value)],
    )
    if kind_order(dtype) != 1:
        raise TypeError(f"the bounds of a fori_loop must be integers, not {dtype}")
    first, end = (
        values.cast(each, dtype) if isinstance(each, Value) else values.number_as(each, dtype)
        for each in bounds
    )

    def count_and_step(counted: Any) -> Any:
        i, inner = counted
        returned = body(i, inner)
        if isinstance(returned, _Break):
            return _Break(returned.condition, (i + 1, returned.state))
        return i + 1, returned

    _, result = _loop(
        "fori_loop", lambda counted: counted[0] < end, count_and_step, (first, state), start
    )
    return result


def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], state: Any, /) -> Any:
    """The state after `state = body(state)` as long as `test(state)`, for each element by itself.

    The state is a tensor or a number, or tuples, lists and dicts of them.

    Raises:
        TypeError: If `body` changes the state's nesting or dtype.

    Example:
        >>> hptio.ops.while_loop(lambda x: x > 1, lambda x: x / 2, np.array([3.0, 10.0])).numpy()
        array([0.75 , 0.625])
    """
    return _loop("while_loop", test, body, state, values.next_serial())


def break_if(condition: Any, state: Any, /) -> Any:
    """For a loop's body to return: the next state, which is the last where `condition` holds.

    Raises:
        TypeError: From the loop, if this is anything but the whole of what its body returns.

    Example:
        >>> double = lambda i, x: hptio.ops.break_if(x > 4, 2 * x)
        >>> hptio.ops.fori_loop(0, 3, double, np.array([1, 5])).numpy()
        array([ 8, 10])
    """
    return _Break(condition, state)


@dataclass(frozen=True, eq=False)
class _Break:
    """What `break_if` returns."""

    condition: Any
    state: Any


def _loop(
    name: str, test: Callable[[Any], Any], body: Callable[[Any], Any], initial: Any, start: int
) -> Any:
    """A loop over a nested state. `start` is the serial number at the user's call."""

    def trace(state: list[Value]) -> control.Iteration:
        continues = eager.lift(test(_unflatten(iter(state), initial)))
        returned, stop = body(_unflatten(iter(state), initial)), None
        if isinstance(returned, _Break):
            returned, stop = returned.state, eager.lift(returned.condition)
        updates = _flatten(returned, initial, f"the state of a {name} must keep its nesting")
        return control.Iteration(continues, updates, stop)

    return _finish(control.loop(name, _flatten(initial, initial), trace), initial, start)


def _finish(results: list[Value], like: Any, start: int) -> Any:
    """Nest the results, and compute them unless they depend on a value traced before `start`."""
    needed = values.topological_order(results, lambda value: value.serial < start)
    if any(value.serial < start for value in needed):
        return _unflatten(iter(results), like)
    return _unflatten(map(Evaluation().compute, results), like)


def _flatten(tree: Any, like: Any, expectation: str = "") -> list[Operand]:
    """The tensors and numbers in `tree`, which must be nested as `like` is."""
    if isinstance(like, dict) and isinstance(tree, dict) and tree.keys() == like.keys():
        pairs = [(tree[key], like[key]) for key in like]
    elif isinstance(like, tuple | list) and type(tree) is type(like) and len(tree) == len(like):
        pairs = list(zip(tree, like, strict=True))
    elif any(isinstance(each, dict | tuple | list) for each in (tree, like)):
        raise TypeError(f"{expectation}, found {like!r} and {tree!r}")
    elif isinstance(tree, _Break):
        raise TypeError("expected a tensor or a number, found break_if; return it from a loop")
    elif eager.is_operand(tree):
        return [eager.lift(tree)]
    else:
        raise TypeError(f"expected a tensor or a number, found {type(tree).__name__}")
    return [leaf for pair in pairs for leaf in _flatten(*pair, expectation)]


def _unflatten(leaves: Iterator[Any], like: Any) -> Any:
    """The inverse of `_flatten`."""
    if isinstance(like, dict):
        return {key: _unflatten(leaves, item) for key, item in like.items()}
    if isinstance(like, tuple | list):
        make = getattr(like, "_make", type(like))  # A named tuple has `_make`.
        return make([_unflatten(leaves, item) for item in like])
    return next(leaves)
