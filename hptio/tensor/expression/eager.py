"""Single operations: run at once on tensors, or added to the graph on traced values.

The plan of an operation is cached for the next call with the same dtypes, shapes and numbers.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from hptio.runtime import _core
from hptio.tensor.cuda_tensor import as_operand, is_on_gpu
from hptio.tensor.dtype import DType, Number, kind_order
from hptio.tensor.expression import values
from hptio.tensor.expression.evaluation import Evaluation, Plan
from hptio.tensor.expression.values import REDUCTIONS, Operand, Value
from hptio.tensor.frameworks import framework_of
from hptio.tensor.strided import basic_index
from hptio.tensor.tensor import Tensor

_OPERANDS = (Tensor, Value, int, float, complex, np.generic, list, tuple)
_NUMBERS = (bool, int, float, complex)


def is_operand(operand: Any) -> bool:
    return isinstance(operand, _OPERANDS) or bool(framework_of(type(operand)) or is_on_gpu(operand))


def _tensor_or_number(operand: Any) -> Tensor | Number:
    if isinstance(operand, np.generic):
        operand = operand.item()
    if isinstance(operand, _NUMBERS):
        for cls in _NUMBERS:
            if isinstance(operand, cls):
                return cls(operand)  # type: ignore[arg-type]
    return as_operand(operand)


def lift(given: Any) -> Operand:
    """A caller's tensor, number or traced value, as an operand of the graph."""
    operand = given if isinstance(given, Value) else _tensor_or_number(given)
    return values.constant(operand) if isinstance(operand, Tensor) else operand


def _build(name: str, *operands: Any, **options: Any) -> Value:
    """The graph of one operation."""
    lifted: list[Any] = list(map(lift, operands))
    if name == "cast":
        return values.cast(*lifted, **options)
    if name == "take":
        return values.take(*lifted, **options)
    if name in REDUCTIONS:
        return values.reduction(name, *lifted)
    return values.elementwise(name, *lifted)


def _cast_to_target(target: Value, value: Value) -> Value:
    if np.broadcast_shapes(value.shape, target.shape) != target.shape:
        raise ValueError(f"a result of shape {value.shape} does not fit the shape {target.shape}")
    return values.cast(value, target.dtype)


def _build_in_place(name: str, target: Value, other: Operand) -> Value:
    value = _build(name, target, other)
    if kind_order(value.dtype) > kind_order(target.dtype):
        raise TypeError(f"a {value.dtype} result cannot be stored in a {target.dtype} tensor")
    return _cast_to_target(target, value)


def _build_assignment(_: str, target: Value, source: Operand) -> Value:
    if not isinstance(source, Value):
        exact = DType.float64 if target.dtype.kind == "float" else target.dtype
        source = values.constant(Tensor(np.array(source, exact.numpy)))
    return _cast_to_target(target, source)


@lru_cache(maxsize=1024)
def _plan(
    build: Callable[..., Value], name: str, isa: str, *signature: Any, **options: Any
) -> tuple[list[Value], Plan]:
    """Plan an operation over placeholders for its tensors. `isa` is only a key of the cache."""
    operands = [Value("input", a, b) if isinstance(a, DType) else a for a, b in signature]
    inputs = [each for each in operands if isinstance(each, Value)]
    return inputs, Plan(build(name, *operands, **options))


def _bind(
    build: Callable[..., Value], name: str, operands: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Evaluation, Plan]:
    """Find the plan for operands like these, and bind its placeholders to their tensors."""
    tensors = []
    signature: list[tuple[Any, Any]] = []
    for given in operands:
        operand = given if isinstance(given, Tensor) else _tensor_or_number(given)
        if isinstance(operand, Tensor):
            tensors.append(operand)
            signature.append((operand.dtype, operand.shape))
        else:
            # Equal numbers may still differ: 1, True and 1.0, or 0.0 and -0.0.
            variant = type(operand) if isinstance(operand, int) else repr(operand)
            signature.append((operand, variant))
    # The plan of a take along an axis holds offsets, which may be too many to keep.
    is_cached = options.get("axis") is None or not tensors or tensors[0].ndim < 2
    find = _plan if is_cached else _plan.__wrapped__
    inputs, plan = find(build, name, _core.active_isa(), *signature, **options)
    return Evaluation(None, dict(zip(inputs, tensors))), plan  # noqa: B905 (A keyword is slow.)


def apply(name: str, *operands: Any, **options: Any) -> Any:
    """Carry out an operation, or trace it if an operand is a traced value."""
    if Value in map(type, operands):
        return _build(name, *operands, **options)
    evaluation, plan = _bind(_build, name, operands, options)
    return evaluation.run(plan)


def _store(build: Callable[..., Value], name: str, target: Tensor, other: Any) -> None:
    """Carry out an operation whose result overwrites `target`."""
    if isinstance(other, Value):
        evaluation, plan = Evaluation(), Plan(build(name, values.constant(target), other))
    else:
        evaluation, plan = _bind(build, name, (target, other), {})
    evaluation.assign(target, plan)


apply_in_place = partial(_store, _build_in_place)
assign = partial(_store, _build_assignment, "")


def index(tensor: Tensor | Value, key: Any) -> Any:
    """`tensor[key]`: a view for a basic index, and a `take` for an array of integers."""
    if isinstance(key, Value | Tensor | list) or getattr(key, "ndim", 0) > 0:
        return apply("take", tensor, key, axis=0)
    if isinstance(tensor, Value):
        return values.index(tensor, key)
    return tensor._view(basic_index(key))
