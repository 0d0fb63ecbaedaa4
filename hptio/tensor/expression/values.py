"""The typed values of an expression, and the rules that make one from others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any, NoReturn

import numpy as np

from hptio.tensor.dtype import DType, Shape
from hptio.tensor.expression.kernels import find_kernel
from hptio.tensor.indexing import basic_index, shape_after
from hptio.tensor.operators import Operators
from hptio.tensor.promotion import Number, check_numeric, computed_as, rank, result_type
from hptio.tensor.tensor import Tensor

FLOAT_OUT = {
    "divide",
    "pow",
    "hypot",
    "log",
    "log_base",
    "exp",
    "log1p",
    "sqrt",
    "sin",
    "cos",
    "tanh",
    "erf",
}
COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
REDUCTIONS = {"sum", "min", "max"}

next_serial = count().__next__


@dataclass(frozen=True, eq=False, repr=False)
class Value(Operators):
    """One instruction and its result. Half-precision results are rounded only when they must be."""

    #: "input", "constant", "cast", "index", "take", a reduction, an elementwise kernel's name, or
    #: for control flow "cond", "fori_loop", "while_loop", "state" and "result".
    operation: str
    dtype: DType
    shape: Shape
    operands: tuple["Value", ...] = ()
    #: The tensor of an input or a constant, a basic index, the length of a take's table, the dtype
    #: that a kernel works in, the regions of control flow, or the place of a result.
    detail: Any = None
    #: Rises with each new value, which tells those of a branch or a loop from those before it.
    serial: int = field(default_factory=next_serial)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a traced tensor has no value yet; choose with hptio.ops.where or cond")

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("a traced tensor has no value yet; use hptio.ops instead of NumPy")


Operand = Value | Number


def constant(tensor: Tensor) -> Value:
    return Value("constant", tensor.dtype, tensor.shape, detail=tensor)


def _number(number: Number, dtype: DType) -> Value:
    with np.errstate(over="ignore"):
        return constant(Tensor(np.array(number, dtype.numpy)))


def number_as(number: Number, dtype: DType) -> Value:
    if computed_as(dtype) != dtype:
        return cast(_number(number, DType.float64), dtype)
    return _number(number, dtype)


def as_value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else _number(operand, result_type([], [operand]))


def _common_dtype(name: str, operands: tuple[Operand, ...]) -> DType:
    numbers = [each for each in operands if not isinstance(each, Value)]
    dtype = result_type([each.dtype for each in operands if isinstance(each, Value)], numbers)
    if name in FLOAT_OUT and rank(dtype) < 2:
        return DType.float32
    if name in COMPARISONS and rank(dtype) == 1 and dtype.bits < 64 and numbers:
        # A comparison has an answer even if the number is out of the tensor's range.
        limits = np.iinfo(dtype.numpy)
        return dtype if limits.min <= numbers[0].real <= limits.max else DType.int64
    return dtype


def _brought_to(operand: Operand, dtype: DType, rounds_numbers: bool) -> Value:
    if isinstance(operand, Value):
        return (
            cast(operand, dtype)
            if rank(operand.dtype) < 2 and computed_as(dtype) != dtype
            else operand
        )
    return number_as(operand, dtype if rounds_numbers else computed_as(dtype))


def elementwise(name: str, *operands: Operand) -> Value:
    conditions = (as_value(operands[0]),) if name == "where" else ()
    operands = operands[len(conditions) :]
    dtype = _common_dtype(name, operands)
    working = computed_as(dtype)
    kernel = find_kernel(name, (DType.bool,) * len(conditions) + (working,) * len(operands))
    if kernel is None:
        raise TypeError(f"{name} is not defined for {dtype}")
    values = (*conditions, *(_brought_to(each, dtype, name in COMPARISONS) for each in operands))
    if name == "pow" and not isinstance(operands[1], Value) and operands[1] == 2:
        name, values = "multiply", (values[0], values[0])
    shape = np.broadcast_shapes(*(value.shape for value in values))
    return Value(name, dtype if kernel.out == working else kernel.out, shape, values, working)


@cache
def largest(dtype: DType) -> float:
    """The greatest finite value of a floating dtype."""
    if dtype.storage.kind == "f":
        return float(np.finfo(dtype.storage).max)
    codes = np.arange(2**dtype.bits, dtype=dtype.storage)
    values = Tensor.from_storage(codes, dtype).astype(DType.float32).numpy()
    return float(values[np.isfinite(values)].max())


def cast(operand: Operand, dtype: DType, saturate: bool = False) -> Value:
    value = as_value(operand)
    check_numeric(value.dtype, dtype)
    if saturate:
        if dtype.kind != "float" or value.dtype.kind == "complex":
            raise TypeError(f"saturate casts real numbers to floats, not {value.dtype} to {dtype}")
        if value.dtype.kind != "float":
            # Through float64 an integer could round twice, so only those out of range go so.
            wide = cast(value, DType.float64)
            return cast(
                elementwise(
                    "where", abs(wide) > largest(dtype), cast(wide, dtype, True), cast(value, dtype)
                ),
                dtype,
            )
        value = elementwise(
            "clamp", cast(value, dtype) if dtype is DType.float64 else value, largest(dtype)
        )
    return Value("cast", dtype, value.shape, (value,))


def index(value: Value, basic: Any) -> Value:
    items = basic_index(basic)
    return Value("index", value.dtype, shape_after(value.shape, items), (value,), items)


def take(table: Operand, indices: Operand, axis: int | None = None) -> Value:
    table, indices = as_value(table), as_value(indices)
    if rank(indices.dtype) != 1:
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    check_numeric(table.dtype)
    beyond = table.size + 1
    if indices.dtype is DType.uint64:
        indices = elementwise("minimum", indices, max(beyond, *table.shape, 0))
    indices = cast(indices, DType.int64)
    if axis is not None and not -table.ndim <= axis < table.ndim:
        raise IndexError(f"axis {axis} is out of range for the shape {table.shape}")
    if axis is not None and table.ndim > 1:
        indices = _flat_indices(table.shape, indices, axis % table.ndim, beyond)
    if indices.size and not table.size:
        raise IndexError(f"every index is out of range for the shape {table.shape}")
    return Value("take", table.dtype, indices.shape, (indices, table), as_value(table.size))


def _flat_indices(shape: Shape, indices: Value, axis: int, beyond: int) -> Value:
    before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
    inner = np.arange(np.prod(after, dtype=int)).reshape(after)
    outer = np.arange(np.prod(before, dtype=int)).reshape(
        before + (1,) * (indices.ndim + len(after))
    )
    valid = (indices >= -length) & (indices < length)
    forwards = elementwise("where", indices < 0, indices + length, indices)
    starts = elementwise("where", valid, forwards * inner.size, beyond)
    result: Value = starts[(..., *(None,) * len(after))] + inner + outer * (length * inner.size)
    return result


def reduction(name: str, operand: Operand) -> Value:
    value = as_value(operand)
    dtype = result_type([value.dtype], [])
    working = computed_as(dtype)
    if name == "sum":
        widest = DType.uint64 if dtype is DType.uint64 else DType.int64
        working = (widest, widest, DType.float64, DType.complex128)[rank(dtype)]
        dtype = dtype if rank(dtype) >= 2 else widest
    elif dtype.kind == "complex":
        raise TypeError(f"{name} is not defined for {dtype}")
    elif not value.size:
        raise ValueError(f"an empty tensor has no {name}")
    return Value(name, dtype, (), (value,), working)


def in_order(
    results: Sequence[Value], ends: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """What the results need, each value after its operands, but none behind one that `ends`."""
    # Without recursion, since Python's loops may unroll very deep.
    ordered: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(results)]
    while stack:
        value, ready = stack.pop()
        if ready or ends(value):
            ordered[value] = None
        elif value not in ordered:
            stack += [(value, True), *((operand, False) for operand in reversed(value.operands))]
    return list(ordered)
