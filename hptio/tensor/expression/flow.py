"""Control flow as a program writes it: over nested operands, inside a fused function or not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hptio.tensor.dtype import DType
from hptio.tensor.expression import control, values
from hptio.tensor.expression.eager import is_operand, lift
from hptio.tensor.expression.running import Evaluation
from hptio.tensor.expression.values import Operand, Value
from hptio.tensor.promotion import rank, result_type


@dataclass(frozen=True, eq=False)
class Break:
    condition: Any
    state: Any


def _flatten(tree: Any, like: Any, complaint: str = "") -> list[Operand]:
    """The tensors and numbers in `tree`, which must be nested as `like` is."""
    if isinstance(like, dict) and isinstance(tree, dict) and tree.keys() == like.keys():
        pairs = [(tree[key], like[key]) for key in like]
    elif isinstance(like, tuple | list) and type(tree) is type(like) and len(tree) == len(like):
        pairs = list(zip(tree, like, strict=True))
    elif any(isinstance(each, dict | tuple | list) for each in (tree, like)):
        raise TypeError(f"{complaint}, found {like!r} and {tree!r}")
    elif is_operand(tree):
        return [lift(tree)]
    else:
        raise TypeError(f"expected a tensor or a number, found {type(tree).__name__}")
    return [leaf for pair in pairs for leaf in _flatten(*pair, complaint)]


def _nest(leaves: Iterator[Any], like: Any) -> Any:
    if isinstance(like, dict):
        return {key: _nest(leaves, item) for key, item in like.items()}
    if isinstance(like, tuple | list):
        return getattr(like, "_make", type(like))([_nest(leaves, item) for item in like])
    return next(leaves)


def _delivered(results: list[Value], like: Any, called: int) -> Any:
    """Computed at once, unless they depend on a value that was traced before the call."""
    needed = values.in_order(results, lambda value: value.serial < called)
    if any(value.serial < called for value in needed):
        return _nest(iter(results), like)
    return _nest(map(Evaluation().fresh, results), like)


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    called, first = values.next_serial(), None
    arguments = _nest(iter(_flatten(operands, operands)), operands)

    def trace() -> tuple[list[Operand], list[Operand]]:
        nonlocal first
        first, second = if_true(*arguments), if_false(*arguments)
        return _flatten(first, first), _flatten(second, first, "both branches must nest alike")

    results = control.conditional(lift(predicate), trace)
    return _delivered(results, first, called)


def _loop(
    name: str, test: Callable[[Any], Any], body: Callable[[Any], Any], initial: Any, called: int
) -> Any:
    def trace(state: list[Value]) -> control.Pass:
        going, returned = lift(test(_nest(iter(state), initial))), body(_nest(iter(state), initial))
        stop = None
        if isinstance(returned, Break):
            stop, returned = lift(returned.condition), returned.state
        updates = _flatten(returned, initial, f"the state of a {name} must keep its nesting")
        return control.Pass(going, updates, stop)

    return _delivered(control.loop(name, _flatten(initial, initial), trace), initial, called)


def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], initial: Any) -> Any:
    return _loop("while_loop", test, body, initial, values.next_serial())


def fori_loop(lower: Any, upper: Any, body: Callable[[Any, Any], Any], initial: Any) -> Any:
    called, bounds = values.next_serial(), [lift(lower), lift(upper)]
    dtype = result_type(
        [DType.int32, *(each.dtype for each in bounds if isinstance(each, Value))],
        [each for each in bounds if not isinstance(each, Value)],
    )
    if rank(dtype) != 1:
        raise TypeError(f"the bounds of a fori_loop must be integers, not {dtype}")
    first, end = (
        values.cast(each, dtype) if isinstance(each, Value) else values.number_as(each, dtype)
        for each in bounds
    )

    def counted(state: Any) -> Any:
        returned = body(*state)
        if isinstance(returned, Break):
            return Break(returned.condition, (state[0] + 1, returned.state))
        return state[0] + 1, returned

    return _loop("fori_loop", lambda state: state[0] < end, counted, (first, initial), called)[1]
