"""From values to the core's steps: conversions are made explicit, and registers are shared."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from hptio import _core
from hptio.tensor.dtype import DType, Shape
from hptio.tensor.expression.kernels import Kernel, find_kernel
from hptio.tensor.expression.values import REDUCTIONS, Value, in_order
from hptio.tensor.promotion import computed_as

#: Indexing commutes with elementwise work, so it is handed down to the leaves and costs nothing.
#: These are the index values still to be applied, innermost first, by identity.
Pending: TypeAlias = tuple[int, ...]

_COMMUTATIVE = {"add", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor", "equal", "not_equal"}


class Leaf(NamedTuple):
    """A tensor that the program reads."""

    value: Value
    #: For each index: the shape to broadcast to first, and the index itself.
    views: list[tuple[Shape, Any]]
    #: Read as it is, not element by element: a single value, or a table.
    whole: bool


class Routine(NamedTuple):
    program: _core.Program
    leaves: list[Leaf]


@dataclass(eq=False)
class _Slot:
    """A buffer or a register, with the dtype that it really holds."""

    dtype: DType
    single: bool


class _Step(NamedTuple):
    kernel: Kernel
    out: _Slot
    inputs: tuple[_Slot, ...]


def _is_leaf(value: Value) -> bool:
    # A reduction is computed by a routine of its own first, as is the table of a take.
    return not value.operands or value.operation in REDUCTIONS


def _joined(first: _Step, second: _Step) -> _Step | None:
    """One step for a widening and the arithmetic on it, or for `x * scalar` and an addition."""
    operation, scalars, inputs = second.kernel.operation, second.kernel.scalars, second.inputs
    if first.kernel.operation == "cast" and not first.kernel.scalars and inputs[0] is first.out:
        is_widening = (
            first.inputs[0].dtype is not first.out.dtype is computed_as(first.inputs[0].dtype)
        )
        if not is_widening or operation not in ("multiply", "multiply_add"):
            return None
        inputs = (*first.inputs, *inputs[1:])
    elif (first.kernel.operation, first.kernel.scalars, operation, scalars) == (
        "multiply",
        0b10,
        "add",
        0,
    ):
        operation, scalars = "multiply_add", 0b010
        inputs = (*first.inputs, inputs[inputs[0] is first.out])
    else:
        return None
    kernel = find_kernel(operation, tuple(slot.dtype for slot in inputs), scalars)
    return _Step(kernel, second.out, inputs) if kernel else None


def _with_fewer_passes(steps: list[_Step]) -> list[_Step]:
    """Joins a step to its only user, where the core has one kernel for both."""
    uses = Counter(slot for step in steps for slot in step.inputs)
    kept: dict[_Slot, _Step] = {}
    for step in steps:
        kept[step.out] = step
        for slot in reversed(step.inputs):
            if uses[slot] == 1 and slot in kept and (joined := _joined(kept[slot], step)):
                del kept[slot]
                kept[step.out] = joined
                break
    return list(kept.values())


class _Lowering:
    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._leaves: dict[_Slot, Leaf] = {}
        self._indices: dict[int, Value] = {}
        self._converted: dict[tuple[_Slot, DType], _Slot] = {}

    def compute(self, result: Value) -> _Slot:
        values = in_order([result])
        wanted: dict[Value, dict[Pending, None]] = defaultdict(dict, {result: {(): None}})
        for value in reversed(values):
            for pending in wanted[value]:
                for operand, inner in self._needs(value, pending):
                    wanted[operand][inner] = None
        slots: dict[tuple[int, Pending], _Slot] = {}
        for value in values:
            for pending in wanted[value]:
                inputs = [
                    slots[id(operand), inner] for operand, inner in self._needs(value, pending)
                ]
                slots[id(value), pending] = self._value(value, pending, inputs)
        return slots[id(result), ()]

    def _needs(self, value: Value, pending: Pending) -> list[tuple[Value, Pending]]:
        if _is_leaf(value):
            return []
        if value.operation == "index":
            self._indices[id(value)] = value
            pending = (id(value), *pending)
        operands = value.operands[:1] if value.operation == "take" else value.operands
        return [(operand, pending) for operand in operands]

    def _leaf(self, leaf: Leaf) -> _Slot:
        slot = _Slot(leaf.value.dtype, leaf.whole)
        self._leaves[slot] = leaf
        return slot

    def _value(self, value: Value, pending: Pending, inputs: list[_Slot]) -> _Slot:
        if _is_leaf(value):
            views = [
                (self._indices[each].operands[0].shape, self._indices[each].detail)
                for each in pending
            ]
            single = value.size == 1
            return self._leaf(Leaf(value, [] if single else views, single))
        if value.operation == "index":
            return inputs[0]
        if value.operation == "cast":
            return self.converted(inputs[0], value.dtype)
        if value.operation == "take":
            table, length = value.operands[1], value.detail
            whole = [self._leaf(Leaf(each, [], True)) for each in (table, length)]
            return self.emit("take", [inputs[0], *whole], scalars=0b110)
        dtypes = [value.detail] * len(inputs)
        if value.operation == "where":
            dtypes[0] = DType.bool
        return self._elementwise(value.operation, list(map(self.converted, inputs, dtypes)))

    def _elementwise(self, name: str, inputs: list[_Slot]) -> _Slot:
        if name in _COMMUTATIVE and inputs[0].single:
            inputs.reverse()
        if all(slot.single for slot in inputs):
            return self.emit(name, inputs)
        if len(inputs) == 2 and inputs[1].single:
            return self.emit(name, inputs, scalars=0b10)
        return self.emit(name, list(map(self.spread, inputs)))

    def emit(
        self, name: str, inputs: list[_Slot], *, scalars: int = 0, cast_to: DType | None = None
    ) -> _Slot:
        kernel = find_kernel(name, tuple(slot.dtype for slot in inputs), scalars, cast_to)
        assert kernel is not None
        out = _Slot(kernel.out, scalars != 0b1 and all(slot.single for slot in inputs))
        self._steps.append(_Step(kernel, out, tuple(inputs)))
        return out

    def spread(self, slot: _Slot) -> _Slot:
        return self.emit("cast", [slot], scalars=0b1, cast_to=slot.dtype) if slot.single else slot

    def converted(self, slot: _Slot, dtype: DType) -> _Slot:
        """Narrow floats go through float32, in such a way that nothing is rounded twice."""
        if slot.dtype == dtype:
            return slot
        if (slot, dtype) not in self._converted:
            source = slot
            if computed_as(slot.dtype) != slot.dtype and dtype is not DType.float32:
                source = self.converted(slot, DType.float32)
            elif computed_as(dtype) != dtype:
                source = (
                    self.converted(slot, DType.float64) if slot.dtype.kind == "complex" else slot
                )
                inexact = find_kernel("round_to_odd", (source.dtype,))
                source = (
                    self.emit("round_to_odd", [source])
                    if inexact
                    else self.converted(source, DType.float32)
                )
            self._converted[slot, dtype] = self.emit("cast", [source], cast_to=dtype)
        return self._converted[slot, dtype]

    def finish(self, result: _Slot) -> Routine:
        """The result goes straight to the output, so it must come from the last step."""
        if result.single or not self._steps or self._steps[-1].out is not result:
            # A copy that keeps every bit: any dtype of that size will do.
            carrier = DType(f"uint{result.dtype.bits}") if result.dtype.bits <= 64 else result.dtype
            kernel = find_kernel("cast", (carrier,), int(result.single), carrier)
            assert kernel is not None
            self._steps.append(_Step(kernel, _Slot(carrier, False), (result,)))
        self._steps = _with_fewer_passes(self._steps)
        buffers = 1 + len(self._leaves)
        numbers = {slot: number for number, slot in enumerate([self._steps[-1].out, *self._leaves])}
        last_use = {slot: at for at, step in enumerate(self._steps) for slot in step.inputs}
        free: list[int] = []
        fresh = iter(range(buffers, buffers + len(self._steps)))
        steps = []
        for at, (kernel, out, inputs) in enumerate(self._steps):
            if out not in numbers:
                numbers[out] = free.pop() if free else next(fresh)
            steps.append(
                (kernel.number, out.single, numbers[out], [numbers[slot] for slot in inputs])
            )
            free += {
                numbers[slot]
                for slot in inputs
                if last_use[slot] == at and numbers[slot] >= buffers
            }
        return Routine(_core.Program(steps, buffers), list(self._leaves.values()))


def lower(value: Value) -> Routine:
    """A routine that gives the value's elements; for a reduction, one partial result a block."""
    lowering = _Lowering()
    if value.operation in REDUCTIONS:
        operand = lowering.converted(lowering.compute(value.operands[0]), value.detail)
        return lowering.finish(lowering.emit(value.operation, [lowering.spread(operand)]))
    return lowering.finish(lowering.converted(lowering.compute(value), value.dtype))
