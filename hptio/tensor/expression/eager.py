"""An operation on real tensors is an expression of one instruction, run at once.

Its plan is kept for the next call with the same dtypes, shapes and numbers.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from hptio.runtime import _core
from hptio.tensor.cuda_tensor import as_operand, is_on_gpu
from hptio.tensor.dtype import DType
from hptio.tensor.expression import values
from hptio.tensor.expression.running import Evaluation, Plan
from hptio.tensor.expression.values import REDUCTIONS, Operand, Value
from hptio.tensor.frameworks import framework_of
from hptio.tensor.indexing import basic_index
from hptio.tensor.promotion import Number, rank
from hptio.tensor.tensor import Tensor

_OPERANDS = (Tensor, Value, int, float, complex, np.generic, list, tuple)
_NUMBERS = (bool, int, float, complex)


def is_operand(thing: Any) -> bool:
    return isinstance(thing, _OPERANDS) or bool(framework_of(type(thing)) or is_on_gpu(thing))


def _converted(thing: Any) -> Tensor | Number:
    if isinstance(thing, np.generic):
        thing = thing.item()
    if isinstance(thing, _NUMBERS):
        for cls in _NUMBERS:
            if isinstance(thing, cls):
                return cls(thing)  # type: ignore[arg-type]
    return as_operand(thing)


def lift(thing: Any) -> Operand:
    operand = thing if isinstance(thing, Value) else _converted(thing)
    return values.constant(operand) if isinstance(operand, Tensor) else operand


def _build(name: str, *operands: Any, **options: Any) -> Value:
    lifted: list[Any] = list(map(lift, operands))
    if name == "cast":
        return values.cast(*lifted, **options)
    if name == "take":
        return values.take(*lifted, **options)
    return (
        values.reduction(name, *lifted) if name in REDUCTIONS else values.elementwise(name, *lifted)
    )


def _fitted(target: Value, value: Value) -> Value:
    if np.broadcast_shapes(value.shape, target.shape) != target.shape:
        raise ValueError(f"a result of shape {value.shape} does not fit the shape {target.shape}")
    return values.cast(value, target.dtype)


def _build_in_place(name: str, target: Value, other: Operand) -> Value:
    value = _build(name, target, other)
    if rank(value.dtype) > rank(target.dtype):
        raise TypeError(f"a {value.dtype} result cannot be stored in a {target.dtype} tensor")
    return _fitted(target, value)


def _build_assignment(_: str, target: Value, source: Operand) -> Value:
    if not isinstance(source, Value):
        exact = DType.float64 if target.dtype.kind == "float" else target.dtype
        source = values.constant(Tensor(np.array(source, exact.numpy)))
    return _fitted(target, source)


@lru_cache(maxsize=1024)
def _plan(
    build: Callable[..., Value], name: str, isa: str, *signature: Any, **options: Any
) -> tuple[list[Value], Plan]:
    """Plan an operation over stand-ins for its tensors. Each `isa` has its own kernels."""
    operands = [Value("input", a, b) if isinstance(a, DType) else a for a, b in signature]
    inputs = [each for each in operands if isinstance(each, Value)]
    return inputs, Plan(build(name, *operands, **options))


def _bind(
    build: Callable[..., Value], name: str, operands: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Evaluation, Plan]:
    """Find the plan for operands like these, and give its stand-ins their tensors."""
    tensors = []
    signature: list[tuple[Any, Any]] = []
    for thing in operands:
        operand = thing if isinstance(thing, Tensor) else _converted(thing)
        if isinstance(operand, Tensor):
            tensors.append(operand)
            signature.append((operand.dtype, operand.shape))
        else:
            # Equal numbers may still differ: 1, True and 1.0, or 0.0 and -0.0.
            signature.append(
                (operand, type(operand) if isinstance(operand, int) else repr(operand))
            )
    # The plan of a take along an axis holds offsets, which may be too many to keep.
    is_kept = options.get("axis") is None or not tensors or tensors[0].ndim < 2
    find = _plan if is_kept else _plan.__wrapped__
    inputs, plan = find(build, name, _core.active_isa(), *signature, **options)
    return Evaluation(None, dict(zip(inputs, tensors))), plan  # noqa: B905 (A keyword is slow.)


def apply(name: str, *operands: Any, **options: Any) -> Any:
    if Value in map(type, operands):
        return _build(name, *operands, **options)
    evaluation, plan = _bind(_build, name, operands, options)
    return evaluation.run(plan)


def _store(build: Callable[..., Value], name: str, target: Tensor, other: Any) -> None:
    if isinstance(other, Value):
        evaluation, plan = Evaluation(), Plan(build(name, values.constant(target), other))
    else:
        evaluation, plan = _bind(build, name, (target, other), {})
    evaluation.assign(target, plan)


apply_in_place = partial(_store, _build_in_place)
assign = partial(_store, _build_assignment, "")


def index(tensor: Tensor | Value, key: Any) -> Any:
    if isinstance(key, Value | Tensor | list) or getattr(key, "ndim", 0) > 0:
        return apply("take", tensor, key, axis=0)
    if isinstance(tensor, Value):
        return values.index(tensor, key)
    return tensor._view(basic_index(key))
