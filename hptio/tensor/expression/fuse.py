"""`hptio.fuse`: tracing a function, running its graph, and printing that as text."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import update_wrapper
from itertools import count
from textwrap import indent
from typing import Any

from hptio.tensor.cuda_tensor import as_operand, is_on_gpu
from hptio.tensor.expression import values
from hptio.tensor.expression.control import Branches, Loop, is_control
from hptio.tensor.expression.eager import lift
from hptio.tensor.expression.evaluation import Evaluation
from hptio.tensor.expression.values import Value, topological_order
from hptio.tensor.frameworks import framework_of


def _index_text(item: Any) -> str:
    if not isinstance(item, slice):
        return "..." if item is ... else str(item)
    parts = (item.start, item.stop) if item.step is None else (item.start, item.stop, item.step)
    return ":".join("" if part is None else str(part) for part in parts)


class _Printer:
    """Numbers the values of a graph, and gives a line of text for each."""

    def __init__(self, inputs: dict[Value, str]) -> None:
        self._names, self._numbers = dict(inputs), count()

    def _new_name(self, value: Value) -> str:
        self._names[value] = f"%{next(self._numbers)}"
        return self._names[value]

    def _join_names(self, values: Sequence[Value]) -> str:
        return ", ".join(self._names[each] for each in values)

    def _declaration(self, value: Value, text: str) -> str:
        return f"{self._new_name(value)}: {value.dtype}{list(value.shape)} = {text}"

    def lines(self, ending: str, results: Sequence[Value]) -> Iterator[str]:
        """The lines that define the results, and then a last one such as `return %3`."""
        yield from self._definitions(results)
        yield f"{ending} {self._join_names(results)}"

    def _definitions(self, results: Sequence[Value]) -> Iterator[str]:
        for value in topological_order(results, self._names.__contains__):
            if value in self._names:
                continue
            operands = self._join_names(value.operands)
            if value.operation == "constant" and not value.shape:
                self._names[value] = str(value.detail.numpy()[()])
            elif is_control(value):
                yield from self._control_lines(value, value.detail)
            elif value.operation in ("index", "result"):
                items = value.detail if value.operation == "index" else [value.detail]
                yield self._declaration(value, f"{operands}[{', '.join(map(_index_text, items))}]")
            else:
                yield self._declaration(value, value.operation + (operands and f"({operands})"))

    def _control_lines(self, value: Value, control: Branches | Loop) -> Iterator[str]:
        given = [control.predicate] if isinstance(control, Branches) else control.initial
        yield from self._definitions(given)
        manner = " stepwise" if control.stepwise else ""
        yield f"{self._new_name(value)} = {value.operation}({self._join_names(given)}){manner}:"
        if isinstance(control, Branches):
            lines = []
            for label, results in (("true", control.if_true), ("false", control.if_false)):
                lines += [f"{label}:", *(f"  {line}" for line in self.lines("yield", results))]
        else:
            lines = [self._declaration(each, "state") for each in control.state]
            lines += [*self.lines("while", [control.test]), *self.lines("yield", control.updates)]
            if control.stop is not None:
                lines += self.lines("break if", [control.stop])
        yield from indent("\n".join(lines), "  ").splitlines()


@dataclass(frozen=True)
class Trace:
    """The instructions of one call, over named inputs, constants and numbered variables."""

    inputs: dict[Value, str]
    results: list[Value]

    def __str__(self) -> str:
        lines = [
            f"{name}: {value.dtype}{list(value.shape)} = input"
            for value, name in self.inputs.items()
        ]
        return "\n".join([*lines, *_Printer(self.inputs).lines("return", self.results)])


def _with_placeholders(argument: Any, name: str, inputs: dict[Value, str]) -> Any:
    """The argument with a traced input for each tensor. `inputs` gets their names."""
    if framework_of(type(argument)) or is_on_gpu(argument):
        tensor = as_operand(argument)
        value = Value("input", tensor.dtype, tensor.shape, detail=tensor)
        inputs[value] = name
        return value
    if type(argument) in (list, tuple):
        return type(argument)(
            _with_placeholders(item, f"{name}{number}", inputs)
            for number, item in enumerate(argument)
        )
    if type(argument) is dict:
        return {
            key: _with_placeholders(item, f"{name}.{key}", inputs) for key, item in argument.items()
        }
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

    def _trace_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, bool]:
        """The trace of a call, and whether the function returns a sequence."""
        bound = self._signature.bind(*args, **kwargs)
        inputs: dict[Value, str] = {}
        for name, argument in bound.arguments.items():
            bound.arguments[name] = _with_placeholders(argument, name, inputs)
        returned = self._function(*bound.args, **bound.kwargs)
        is_sequence = isinstance(returned, tuple | list)
        results = returned if is_sequence else [returned]
        return Trace(inputs, [values.as_value(lift(each)) for each in results]), is_sequence

    def trace(self, *args: Any, **kwargs: Any) -> Trace:
        """The instructions for these arguments, to print."""
        return self._trace_call(args, kwargs)[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _has_traced((args, kwargs)):
            return self._function(*args, **kwargs)
        trace, is_sequence = self._trace_call(args, kwargs)
        results = tuple(map(Evaluation(self._threads).compute, trace.results))
        return results if is_sequence else results[0]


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
