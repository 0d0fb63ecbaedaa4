"""An operation on real tensors is an expression of one instruction, run at once."""

from typing import Any

import numpy as np

from hptio.tensor.cuda_tensor import as_operand, is_on_gpu
from hptio.tensor.dtype import DType
from hptio.tensor.expression import values
from hptio.tensor.expression.running import Evaluation
from hptio.tensor.expression.values import REDUCTIONS, Operand, Value
from hptio.tensor.frameworks import framework_of
from hptio.tensor.indexing import basic_index
from hptio.tensor.promotion import rank
from hptio.tensor.tensor import Tensor


def is_operand(thing: Any) -> bool:
    return isinstance(thing, Value | int | float | complex | np.generic | list | tuple) or bool(
        framework_of(type(thing)) or is_on_gpu(thing)
    )


def lift(thing: Any) -> Operand:
    if isinstance(thing, Value):
        return thing
    if isinstance(thing, np.generic):
        thing = thing.item()
    for cls in (bool, int, float, complex):
        if isinstance(thing, cls):
            return cls(thing)  # type: ignore[arg-type]
    return values.constant(as_operand(thing))


def _build(name: str, *operands: Any, **options: Any) -> Value:
    lifted: list[Any] = list(map(lift, operands))
    if name == "cast":
        return values.cast(*lifted, **options)
    if name == "take":
        return values.take(*lifted, **options)
    return (
        values.reduction(name, *lifted) if name in REDUCTIONS else values.elementwise(name, *lifted)
    )


def apply(name: str, *operands: Any, **options: Any) -> Any:
    value = _build(name, *operands, **options)
    return value if any(isinstance(each, Value) for each in operands) else Evaluation().fresh(value)


def apply_in_place(name: str, target: Tensor, other: Any) -> None:
    value = _build(name, target, other)
    if rank(value.dtype) > rank(target.dtype):
        raise TypeError(f"a {value.dtype} result cannot be stored in a {target.dtype} tensor")
    Evaluation().assign(target, value)


def assign(target: Tensor, source: Any) -> None:
    operand = lift(source)
    if not isinstance(operand, Value):
        exact = DType.float64 if target.dtype.kind == "float" else target.dtype
        operand = values.constant(Tensor(np.array(operand, exact.numpy)))
    Evaluation().assign(target, operand)


def index(tensor: Tensor | Value, key: Any) -> Any:
    if isinstance(key, Value | Tensor | list) or getattr(key, "ndim", 0) > 0:
        return apply("take", tensor, key, axis=0)
    if isinstance(tensor, Value):
        return values.index(tensor, key)
    return tensor._view(basic_index(key))
