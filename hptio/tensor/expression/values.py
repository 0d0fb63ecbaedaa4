"""The nodes of an expression graph, and the rules for their dtypes and shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hptio.runtime import _core
from hptio.tensor.dtype import (
    DType,
    Number,
    Shape,
    check_numeric,
    compute_dtype,
    kind_order,
    result_type,
)
from hptio.tensor.strided import basic_index, indexed_shape
from hptio.tensor.tensor import Operators, Tensor

#: The operations that give a float even for integers.
FLOAT_VALUED = {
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


class Kernel(NamedTuple):
    """An entry of the core's registry: one operation, for given dtypes and instruction set."""

    number: int
    operation: str
    inputs: tuple[str, ...]
    #: Bit i is set if input i is one value for all elements.
    scalars: int
    out: DType
    isa: str
    width: int
    alignment: int


@cache
def all_kernels() -> list[Kernel]:
    return [
        Kernel(number, operation, inputs, scalars, DType(out), isa, width, alignment)
        for number, (operation, inputs, scalars, out, isa, width, alignment) in enumerate(
            _core.kernels()
        )
    ]


@cache
def _best_kernels(isa: str) -> dict[tuple[object, ...], Kernel]:
    """For each signature, the kernel of the highest instruction set up to `isa`."""
    levels = _core.supported_isas()
    return {
        (k.operation, k.inputs, k.scalars, k.out if k.operation == "cast" else None): k
        for level in levels[: levels.index(isa) + 1]
        for k in all_kernels()
        if k.isa == level
    }


def find_kernel(
    operation: str, inputs: tuple[DType, ...], scalars: int = 0, cast_to: DType | None = None
) -> Kernel | None:
    """The best kernel for these input dtypes, or None if the core has none."""
    return _best_kernels(_core.active_isa()).get((operation, inputs, scalars, cast_to))


@dataclass(frozen=True, eq=False, repr=False)
class Value(Operators):
    """A node of an expression: an operation on other values, which is not yet computed.

    Half-precision results are rounded only when they must be.
    """

    #: "input", "constant", "cast", "index", "take", a reduction, an elementwise kernel's name, or
    #: for control flow "cond", "fori_loop", "while_loop", "state" and "result".
    operation: str
    dtype: DType
    shape: Shape
    operands: tuple["Value", ...] = ()
    #: By operation. input, constant: the tensor. index: the basic index. take: the table's length.
    #: A kernel: the dtype that it works in. Control flow: `Branches` or `Loop`. result: its number.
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
    """A Python number as a value of this dtype, rounded once."""
    if compute_dtype(dtype) != dtype:
        return cast(_number(number, DType.float64), dtype)
    return _number(number, dtype)


def as_value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else _number(operand, result_type([], [operand]))


def _common_dtype(name: str, operands: tuple[Operand, ...]) -> DType:
    """The dtype to which an operation promotes its operands."""
    numbers = [each for each in operands if not isinstance(each, Value)]
    dtype = result_type([each.dtype for each in operands if isinstance(each, Value)], numbers)
    if name in FLOAT_VALUED and kind_order(dtype) < 2:
        return DType.float32
    if name in COMPARISONS and kind_order(dtype) == 1 and dtype.bits < 64 and numbers:
        # A comparison has an answer even if the number is out of the tensor's range.
        limits = np.iinfo(dtype.numpy)
        return dtype if limits.min <= numbers[0].real <= limits.max else DType.int64
    return dtype


def _promoted(operand: Operand, dtype: DType, rounds_numbers: bool) -> Value:
    """An operand for an operation in `dtype`. The compiler adds the casts that round nothing."""
    if not isinstance(operand, Value):
        return number_as(operand, dtype if rounds_numbers else compute_dtype(dtype))
    if kind_order(operand.dtype) < 2 and compute_dtype(dtype) != dtype:
        return cast(operand, dtype)
    return operand


def elementwise(name: str, *operands: Operand) -> Value:
    """An elementwise operation, with its operands promoted and broadcast."""
    conditions = (as_value(operands[0]),) if name == "where" else ()
    operands = operands[len(conditions) :]
    dtype = _common_dtype(name, operands)
    work_dtype = compute_dtype(dtype)
    kernel = find_kernel(name, (DType.bool,) * len(conditions) + (work_dtype,) * len(operands))
    if kernel is None:
        raise TypeError(f"{name} is not defined for {dtype}")
    values = (*conditions, *(_promoted(each, dtype, name in COMPARISONS) for each in operands))
    if name == "pow" and not isinstance(operands[1], Value) and operands[1] == 2:
        name, values = "multiply", (values[0], values[0])
    shape = np.broadcast_shapes(*(value.shape for value in values))
    return Value(name, dtype if kernel.out == work_dtype else kernel.out, shape, values, work_dtype)


@cache
def largest_finite(dtype: DType) -> float:
    """The greatest finite value of a floating dtype."""
    if dtype.storage.kind == "f":
        return float(np.finfo(dtype.storage).max)
    codes = np.arange(2**dtype.bits, dtype=dtype.storage)
    values = Tensor.from_storage(codes, dtype).astype(DType.float32).numpy()
    return float(values[np.isfinite(values)].max())


def cast(operand: Operand, dtype: DType, saturate: bool = False) -> Value:
    """A conversion to `dtype`. With `saturate`, what would overflow becomes the largest float."""
    value = as_value(operand)
    check_numeric(value.dtype, dtype)
    if saturate:
        if dtype.kind != "float" or value.dtype.kind == "complex":
            raise TypeError(
                f"saturate needs a cast from real numbers to floats, found {value.dtype} to {dtype}"
            )
        limit = largest_finite(dtype)
        if value.dtype.kind == "float":
            value = elementwise(
                "clamp", cast(value, dtype) if dtype is DType.float64 else value, limit
            )
        else:
            # Through float64 an integer could round twice, so only those out of range go that way.
            wide = cast(value, DType.float64)
            value = elementwise(
                "where", abs(wide) > limit, cast(wide, dtype, True), cast(value, dtype)
            )
    return Value("cast", dtype, value.shape, (value,))


def index(value: Value, basic: Any) -> Value:
    """A view by NumPy's basic indexing."""
    items = basic_index(basic)
    return Value("index", value.dtype, indexed_shape(value.shape, items), (value,), items)


def take(table: Operand, indices: Operand, axis: int | None = None) -> Value:
    """A look-up of `indices` in `table`, as by `numpy.take`."""
    table, indices = as_value(table), as_value(indices)
    if kind_order(indices.dtype) != 1:
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    check_numeric(table.dtype)
    out_of_range = table.size + 1
    if indices.dtype is DType.uint64:
        indices = elementwise("minimum", indices, max(out_of_range, *table.shape, 0))
    indices = cast(indices, DType.int64)
    if axis is not None and not -table.ndim <= axis < table.ndim:
        raise IndexError(f"axis {axis} is out of range for the shape {table.shape}")
    if axis is not None and table.ndim > 1:
        indices = _flat_indices(table.shape, indices, axis % table.ndim, out_of_range)
    if indices.size and not table.size:
        raise IndexError(f"every index is out of range for the shape {table.shape}")
    return Value("take", table.dtype, indices.shape, (indices, table), as_value(table.size))


def _flat_indices(shape: Shape, indices: Value, axis: int, out_of_range: int) -> Value:
    """Turn indices along one axis into indices into the flattened table."""
    before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
    inner = np.arange(np.prod(after, dtype=int)).reshape(after)
    outer = np.arange(np.prod(before, dtype=int)).reshape(
        before + (1,) * (indices.ndim + len(after))
    )
    valid = (indices >= -length) & (indices < length)
    forwards = elementwise("where", indices < 0, indices + length, indices)
    starts = elementwise("where", valid, forwards * inner.size, out_of_range)
    result: Value = starts[(..., *(None,) * len(after))] + inner + outer * (length * inner.size)
    return result


def reduction(name: str, operand: Operand) -> Value:
    """The sum, min or max of all elements."""
    value = as_value(operand)
    dtype = result_type([value.dtype], [])
    work_dtype = compute_dtype(dtype)
    if name == "sum":
        widest = DType.uint64 if dtype is DType.uint64 else DType.int64
        work_dtype = (widest, widest, DType.float64, DType.complex128)[kind_order(dtype)]
        dtype = dtype if kind_order(dtype) >= 2 else widest
    elif dtype.kind == "complex":
        raise TypeError(f"{name} is not defined for {dtype}")
    elif not value.size:
        raise ValueError(f"an empty tensor has no {name}")
    return Value(name, dtype, (), (value,), work_dtype)


def topological_order(
    results: Sequence[Value], is_boundary: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """The values that the results need, each after its operands.

    The operands of a value that `is_boundary` are not visited.
    """
    # Without recursion, since Python's loops may unroll very deep.
    ordered: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(results)]
    while stack:
        value, ready = stack.pop()
        if ready or is_boundary(value):
            ordered[value] = None
        elif value not in ordered:
            stack += [(value, True), *((operand, False) for operand in reversed(value.operands))]
    return list(ordered)
