import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from hptio.tensor.cuda_tensor import as_operand, is_on_gpu
from hptio.tensor.expression import values
from hptio.tensor.expression.eager import lift
from hptio.tensor.expression.running import Evaluation
from hptio.tensor.expression.trace import Trace
from hptio.tensor.expression.values import Value
from hptio.tensor.frameworks import framework_of


def _stand_in(argument: Any, name: str, inputs: dict[Value, str]) -> Any:
    if framework_of(type(argument)) or is_on_gpu(argument):
        tensor = as_operand(argument)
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
        TypeError: From a call, if the function hands a tensor to Python's `if` or to NumPy.

    Example:
        >>> blend = hptio.fuse(lambda a, b: 0.75 * a + 0.25 * b)
        >>> blend(np.zeros(2), np.ones(2)).numpy()
        array([0.25, 0.25])
    """
    return Fused(function, threads)
