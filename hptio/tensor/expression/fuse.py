import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any

from hptio.tensor.expression import values
from hptio.tensor.expression.eager import lift
from hptio.tensor.expression.running import Evaluation
from hptio.tensor.expression.values import Value
from hptio.tensor.frameworks import framework_of
from hptio.tensor.tensor import Tensor


def _index_text(item: Any) -> str:
    if not isinstance(item, slice):
        return "..." if item is ... else str(item)
    parts = (item.start, item.stop) if item.step is None else (item.start, item.stop, item.step)
    return ":".join("" if part is None else str(part) for part in parts)


@dataclass(frozen=True)
class Trace:
    """The instructions of one call, over named inputs, constants and numbered variables."""

    inputs: dict[Value, str]
    results: list[Value]

    def __str__(self) -> str:
        names = dict(self.inputs)
        lines = [
            f"{name}: {value.dtype}{list(value.shape)} = input" for value, name in names.items()
        ]
        for value in values.in_order(self.results):
            if value in names:
                continue
            if value.operation == "constant" and not value.shape:
                names[value] = str(value.detail.numpy()[()])
                continue
            operands = [names[operand] for operand in value.operands]
            if value.operation == "index":
                text = f"{operands[0]}[{', '.join(map(_index_text, value.detail))}]"
            else:
                text = f"{value.operation}({', '.join(operands)})" if operands else "constant"
            names[value] = f"%{len(lines) - len(self.inputs)}"
            lines.append(f"{names[value]}: {value.dtype}{list(value.shape)} = {text}")
        return "\n".join([*lines, f"return {', '.join(names[result] for result in self.results)}"])


def _stand_in(argument: Any, name: str, inputs: dict[Value, str]) -> Any:
    if framework_of(type(argument)):
        tensor = Tensor(argument)
        value = Value("input", tensor.dtype, tensor.shape, detail=tensor)
        inputs[value] = name
        return value
    if type(argument) in (list, tuple):
        return type(argument)(
            _stand_in(item, f"{name}{place}", inputs) for place, item in enumerate(argument)
        )
    if type(argument) is dict:
        return {key: _stand_in(item, f"{name}.{key}", inputs) for key, item in argument.items()}
    return argument


def _has_traced(argument: Any) -> bool:
    if type(argument) in (list, tuple, dict):
        return any(map(_has_traced, argument.values() if isinstance(argument, dict) else argument))
    return isinstance(argument, Value)


class Fused:
    """A function that is traced at each call, and then run in one pass over its tensors."""

    def __init__(self, function: Callable[..., Any], threads: int | None) -> None:
        self._function, self._threads = function, threads
        self._signature = inspect.signature(function)
        update_wrapper(self, function, updated=())

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, bool]:
        bound = self._signature.bind(*args, **kwargs)
        inputs: dict[Value, str] = {}
        for name, argument in bound.arguments.items():
            bound.arguments[name] = _stand_in(argument, name, inputs)
        returned = self._function(*bound.args, **bound.kwargs)
        several = isinstance(returned, tuple | list)
        return Trace(
            inputs, [values.as_value(lift(each)) for each in (returned if several else [returned])]
        ), several

    def trace(self, *args: Any, **kwargs: Any) -> Trace:
        """The instructions for these arguments, to print."""
        return self._traced(args, kwargs)[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _has_traced((args, kwargs)):
            return self._function(*args, **kwargs)
        trace, several = self._traced(args, kwargs)
        results = tuple(map(Evaluation(self._threads).fresh, trace.results))
        return results if several else results[0]


def fuse(function: Callable[..., Any], *, threads: int | None = None) -> Fused:
    """Run a function of tensors and numbers block by block, with no full-size temporary.

    Half-precision values are computed in float32, and rounded once at the end.

    Args:
        function: It may use operators and `hptio.ops`.
        threads: How many to use. By default one for each core.

    Raises:
        TypeError: From a call, if the function branches on a tensor or hands it to NumPy.

    Example:
        >>> blend = hptio.fuse(lambda a, b: 0.75 * a + 0.25 * b)
        >>> blend(np.zeros(2), np.ones(2)).numpy()
        array([0.25, 0.25])
    """
    return Fused(function, threads)
