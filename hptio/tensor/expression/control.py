"""Conditionals and loops in an expression graph, in which each element goes its own way.

The user's functions are traced into regions of the graph. The value of a conditional or a loop has
as operands all that its regions read from outside, and "result" values pick out its results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hptio.tensor.dtype import DType, Shape, check_numeric, kind_order, result_type
from hptio.tensor.expression.values import (
    REDUCTIONS,
    Operand,
    Value,
    as_value,
    cast,
    next_serial,
    number_as,
    topological_order,
)


@dataclass(frozen=True, eq=False)
class Branches:
    """The regions of a conditional: its predicate, and the results of each branch."""

    predicate: Value
    if_true: Sequence[Value]
    if_false: Sequence[Value]
    #: Whether it is run over whole tensors, one pass after another, and not inside a kernel.
    stepwise: bool = False
    state: Sequence[Value] = ()

    @property
    def roots(self) -> list[Value]:
        return [self.predicate, *self.if_true, *self.if_false]

    @property
    def shapes(self) -> list[Shape]:
        return [
            np.broadcast_shapes(self.predicate.shape, a.shape, b.shape)
            for a, b in zip(self.if_true, self.if_false, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Loop:
    """The regions of a loop.

    While `test` holds, `state` becomes `updates`. If `stop` holds, that is the last iteration.
    """

    initial: Sequence[Value]
    state: Sequence[Value]
    test: Value
    updates: Sequence[Value]
    stop: Value | None
    stepwise: bool = False

    @property
    def flags(self) -> list[Value]:
        return [self.test] if self.stop is None else [self.test, self.stop]

    @property
    def roots(self) -> list[Value]:
        return [*self.initial, *self.flags, *self.updates]

    @property
    def shapes(self) -> list[Shape]:
        return [each.shape for each in self.state]


class Iteration(NamedTuple):
    """What the user's functions give for one state of a loop."""

    test: Operand
    updates: list[Operand]
    stop: Operand | None


def is_control(value: Value) -> bool:
    return isinstance(value.detail, Branches | Loop)


def is_materialised(value: Value) -> bool:
    """Whether the value is in memory before a kernel that uses it starts."""
    if value.operation == "result":
        return bool(value.operands[0].detail.stepwise)
    return not value.operands or value.operation in REDUCTIONS


def _as_bool(operand: Operand) -> Value:
    value = as_value(operand)
    return value if value.dtype is DType.bool else cast(value, DType.bool)


def _dtype_of(operand: Operand) -> DType:
    return operand.dtype if isinstance(operand, Value) else result_type([], [operand])


def _with_dtype(operand: Operand, dtype: DType, expectation: str) -> Value:
    """The operand as a value of `dtype`. A number adapts, but a tensor must have it."""
    found = _dtype_of(operand)
    check_numeric(dtype)
    if isinstance(operand, Value):
        if found is dtype:
            return operand
    elif kind_order(found) <= kind_order(dtype):
        return number_as(operand, dtype)
    raise TypeError(f"{expectation}, found {dtype} and {found}; cast one with .astype()")


def _region_values(control: Branches | Loop, outside: Sequence[Value]) -> list[Value]:
    """The values that are computed inside a conditional or a loop."""
    known = set(outside)
    return [
        each for each in topological_order(control.roots, known.__contains__) if each not in known
    ]


def _captured_values(control: Branches | Loop, start: int) -> tuple[Value, ...]:
    """The regions' operands: constants, and values from before serial `start`."""
    own = set(control.state)
    return tuple(
        each
        for each in topological_order(control.roots, lambda value: value.serial < start)
        if (each.serial < start or not each.operands) and each not in own
    )


def _mixes_elements(inside: list[Value], changing: set[Value]) -> bool:
    """Whether an element depends on other elements of the values that are `changing`."""
    for value in inside:
        if changing.isdisjoint(value.operands):
            continue
        changing.add(value)
        first = value.operands[0]
        if value.operation == "index":
            # Axes added to one number, as for `rows[i]`, are mere broadcasting.
            mixes = not (value.size == first.size == 1 and value.ndim >= first.ndim)
        elif value.operation == "take":
            mixes = value.operands[1] in changing
        elif is_control(value):
            inner = value.detail
            mixes = inner.stepwise or _mixes_elements(
                _region_values(inner, value.operands), {*changing, *inner.state}
            )
        else:
            mixes = value.operation in REDUCTIONS
        if mixes:
            return True
    return False


def _results(name: str, control: Branches | Loop, operands: tuple[Value, ...]) -> list[Value]:
    """Make the value of a conditional or a loop, and return a value for each result."""
    whole = Value(name, DType.bool, (), operands, control)
    like = control.if_true if isinstance(control, Branches) else control.state
    return [
        Value("result", value.dtype, shape, (whole,), number)
        for number, (value, shape) in enumerate(zip(like, control.shapes, strict=True))
    ]


def guarded(predicate: Value, if_true: Sequence[Value], if_false: Sequence[Value]) -> list[Value]:
    """A conditional over values that are already traced, and are computed only if chosen."""
    return _results("cond", Branches(predicate, if_true, if_false), (predicate,))


def conditional(
    predicate: Operand, trace: Callable[[], tuple[list[Operand], list[Operand]]]
) -> list[Value]:
    """The results of a conditional. `trace` gives those of each branch."""
    flag, start = _as_bool(predicate), next_serial()
    if_true, if_false = [], []
    for a, b in zip(*trace(), strict=True):
        tensors = [each for each in (a, b) if isinstance(each, Value)]
        dtype = max(map(_dtype_of, tensors or (a, b)), key=kind_order)
        if_true.append(_with_dtype(a, dtype, "both branches must give one dtype"))
        if_false.append(_with_dtype(b, dtype, "both branches must give one dtype"))
    branches = Branches(flag, if_true, if_false)
    operands = _captured_values(branches, start)
    # With one decision for all elements, the other branch's passes over memory can be left out.
    stepwise = flag.size == 1 and any(map(is_materialised, _region_values(branches, operands)))
    return _results("cond", replace(branches, stepwise=stepwise), operands)


def _widen_state(given: Operand, state: Value, update: Operand, flags: list[Value]) -> Value:
    """A state with a dtype and shape that can hold the update; the same if it can."""
    dtype, shapes = state.dtype, [each.shape for each in (state, *flags)]
    if isinstance(update, Value):
        shapes.append(update.shape)
        if not isinstance(given, Value) and kind_order(update.dtype) >= kind_order(dtype):
            dtype = update.dtype
    shape = np.broadcast_shapes(*shapes)
    return state if (dtype, shape) == (state.dtype, state.shape) else Value("state", dtype, shape)


def loop(name: str, given: list[Operand], trace: Callable[[list[Value]], Iteration]) -> list[Value]:
    """The results of a loop that starts from the state `given`.

    `trace` is called again as long as the state has to grow, or a number has to change its dtype.
    """
    state = [Value("state", each.dtype, each.shape) for each in map(as_value, given)]
    for _ in range(2 * len(state) + 2):
        start = next_serial()
        test, updates, stop = trace(state)
        flags = [_as_bool(each) for each in (test, stop) if each is not None]
        widened = [_widen_state(*each, flags) for each in zip(given, state, updates, strict=True)]
        if all(new is old for new, old in zip(widened, state, strict=True)):
            break
        state = widened
    else:
        raise TypeError(f"the state of a {name} must keep its shape, but it keeps growing")

    def like_state(operands: list[Operand]) -> list[Value]:
        expectation = f"the state of a {name} must keep its dtype"
        return [
            _with_dtype(operand, each.dtype, expectation)
            for operand, each in zip(operands, state, strict=True)
        ]

    built = Loop(
        like_state(given), state, flags[0], like_state(updates), None if stop is None else flags[1]
    )
    operands = _captured_values(built, start)
    stepwise = _mixes_elements(_region_values(built, operands), set(state))
    return _results(name, replace(built, stepwise=stepwise), operands)
