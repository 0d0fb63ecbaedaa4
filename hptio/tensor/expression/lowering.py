"""From values to a list of steps, for either back end: conversions and jumps are made explicit.

Steps work on a block of elements. In a branch or a loop, a mask says which of them are active.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from hptio.tensor.dtype import DType, Shape
from hptio.tensor.expression.control import Branches, Loop, is_materialised
from hptio.tensor.expression.kernels import Kernel, find_kernel
from hptio.tensor.expression.values import REDUCTIONS, Value, as_value
from hptio.tensor.indexing import broadcasts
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


@dataclass(eq=False)
class Slot:
    """A buffer or a register, with the dtype that it really holds."""

    dtype: DType
    single: bool


@dataclass
class Step:
    kernel: Kernel
    out: Slot
    inputs: tuple[Slot, ...]
    #: The step to go back to if any element of the result is true.
    if_any: int | None = None
    #: The step to skip to if none is.
    if_none: int | None = None


class Routine(NamedTuple):
    #: The last one writes the output.
    steps: list[Step]
    leaves: dict[Slot, Leaf]
    jumps: bool

    @property
    def reduces(self) -> bool:
        return self.steps[-1].kernel.operation in REDUCTIONS


class _Lowering:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._leaves: dict[Slot, Leaf] = {}
        self._indices: dict[int, Value] = {}
        # By a value's identity and its pending indices; for control flow also the result's place.
        self._slots: dict[tuple[Any, ...], Slot] = {}
        self._converted: dict[tuple[Slot, DType], Slot] = {}
        self._state: dict[Value, Slot] = {}
        self._active: Slot | None = None
        self._jumps = False

    def compute(self, result: Value, indices: Pending = ()) -> Slot:
        stack = [(result, indices)]
        while stack:
            value, pending = stack.pop()
            if (id(value), pending) in self._slots:
                continue
            needs = self._needs(value, pending)
            if missing := [each for each in needs if (id(each[0]), each[1]) not in self._slots]:
                stack += [(value, pending), *reversed(missing)]
            else:
                inputs = [self._slots[id(operand), inner] for operand, inner in needs]
                self._slots[id(value), pending] = self._value(value, pending, inputs)
        return self._slots[id(result), indices]

    def _needs(self, value: Value, pending: Pending) -> list[tuple[Value, Pending]]:
        if is_materialised(value):
            return []
        if value.operation == "result":
            # What the regions use from outside is computed once, before them.
            return [
                (each, pending)
                for each in value.operands[0].operands
                if not is_materialised(each) and broadcasts(each.shape, value.shape)
            ]
        if value.operation == "index":
            self._indices[id(value)] = value
            pending = (id(value), *pending)
        operands = value.operands[:1] if value.operation == "take" else value.operands
        return [(operand, pending) for operand in operands]

    def _leaf(self, leaf: Leaf) -> Slot:
        slot = Slot(leaf.value.dtype, leaf.whole)
        self._leaves[slot] = leaf
        return slot

    def _number(self, number: int) -> Slot:
        return self._leaf(Leaf(as_value(number), [], True))

    def _value(self, value: Value, pending: Pending, inputs: list[Slot]) -> Slot:
        if value in self._state:
            return self._state[value]
        if is_materialised(value):
            views = [
                (self._indices[each].operands[0].shape, self._indices[each].detail)
                for each in pending
            ]
            single = value.size == 1
            return self._leaf(Leaf(value, [] if single else views, single))
        if value.operation == "result":
            return self._result(value, pending)
        if value.operation == "index":
            return inputs[0]
        if value.operation == "cast":
            return self.converted(inputs[0], value.dtype)
        if value.operation == "take":
            table, length = value.operands[1], value.detail
            whole = [self._leaf(Leaf(each, [], True)) for each in (table, length)]
            indices = inputs[0]
            if self._active:
                # The index of an element that is not in this branch or loop may be anything.
                indices = self._elementwise("where", [self._active, indices, self._number(0)])
            return self.emit("take", [indices, *whole], scalars=0b110)
        dtypes = [value.detail] * len(inputs)
        if value.operation == "where":
            dtypes[0] = DType.bool
        return self._elementwise(value.operation, list(map(self.converted, inputs, dtypes)))

    def _elementwise(self, name: str, inputs: list[Slot]) -> Slot:
        if name in _COMMUTATIVE and inputs[0].single:
            inputs.reverse()
        if all(slot.single for slot in inputs):
            return self.emit(name, inputs)
        if len(inputs) == 2 and inputs[1].single:
            return self.emit(name, inputs, scalars=0b10)
        return self.emit(name, list(map(self.spread, inputs)))

    def emit(
        self, name: str, inputs: list[Slot], *, scalars: int = 0, cast_to: DType | None = None
    ) -> Slot:
        kernel = find_kernel(name, tuple(slot.dtype for slot in inputs), scalars, cast_to)
        assert kernel is not None
        out = Slot(kernel.out, scalars != 0b1 and all(slot.single for slot in inputs))
        self._steps.append(Step(kernel, out, tuple(inputs)))
        return out

    def spread(self, slot: Slot) -> Slot:
        return self._copy(slot) if slot.single else slot

    def _copy(self, slot: Slot) -> Slot:
        return self.emit("cast", [slot], scalars=int(slot.single), cast_to=slot.dtype)

    def converted(self, slot: Slot, dtype: DType) -> Slot:
        """Narrow floats go through float32, in such a way that nothing is rounded twice."""
        if slot.dtype == dtype:
            return slot
        if (slot, dtype) not in self._converted:
            source = slot
            if computed_as(slot.dtype) != slot.dtype:
                is_direct = find_kernel("cast", (slot.dtype,), 0, dtype)
                source = slot if is_direct else self.converted(slot, DType.float32)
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

    def _result(self, value: Value, pending: Pending) -> Slot:
        control = value.operands[0].detail
        if (id(control), pending, value.detail) not in self._slots:
            # A result can depend only on those that broadcast to its shape. They come with it.
            places = [
                at for at, shape in enumerate(control.shapes) if broadcasts(shape, value.shape)
            ]
            build: Any = self._branches if isinstance(control, Branches) else self._loop
            for place, slot in zip(places, build(control, places, pending), strict=True):
                self._slots.setdefault((id(control), pending, place), slot)
        return self._slots[id(control), pending, value.detail]

    @contextmanager
    def _region(self, active: Slot) -> Iterator[None]:
        """What is computed in here may be skipped, and so is forgotten afterwards."""
        tables: list[dict[Any, Slot]] = [self._slots, self._converted, self._state]
        outer, lengths = self._active, list(map(len, tables))
        self._active, self._jumps = active, True
        yield
        self._active = outer
        for table, length in zip(tables, lengths, strict=True):
            while len(table) > length:
                table.popitem()

    def _rounded(self, value: Value, pending: Pending) -> Slot:
        """Rounded to its dtype as it would be in memory, but in one that can be computed with."""
        slot = self.converted(self.compute(value, pending), value.dtype)
        return self.converted(slot, computed_as(value.dtype))

    def _overwrite(self, slot: Slot, name: str, inputs: list[Slot]) -> Step:
        self._elementwise(name, inputs)
        self._steps[-1].out = slot
        return self._steps[-1]

    def _new_mask(self) -> Slot:
        return self._copy(self._active or self._number(True))

    def _branches(self, branches: Branches, places: list[int], pending: Pending) -> list[Slot]:
        predicate = self.compute(branches.predicate, pending)
        opposite = self._elementwise("bitwise_not", [predicate])
        results: dict[int, Slot] = {}
        for flag, values in ((predicate, branches.if_true), (opposite, branches.if_false)):
            active = self._new_mask()
            entry = self._overwrite(active, "bitwise_and", [active, flag])
            with self._region(active):
                for place in places:
                    slot = self._rounded(values[place], pending)
                    if place in results:
                        self._overwrite(results[place], "where", [active, slot, results[place]])
                    else:
                        results[place] = self._copy(slot)
            entry.if_none = len(self._steps)
        return list(results.values())

    def _loop(self, loop: Loop, places: list[int], pending: Pending) -> list[Slot]:
        state = [self._copy(self._rounded(loop.initial[place], pending)) for place in places]
        active = self._new_mask()
        top = len(self._steps)
        with self._region(active):
            self._state.update(zip((loop.state[place] for place in places), state, strict=True))
            test = self.compute(loop.test, pending)
            entry = self._overwrite(active, "bitwise_and", [active, test])
            updates = [self._rounded(loop.updates[place], pending) for place in places]
            # One part of the state may be the update of another, and is about to change.
            updates = [self._copy(slot) if slot in state else slot for slot in updates]
            going = active
            if loop.stop is not None:
                going = self._elementwise("bitwise_not", [self.compute(loop.stop, pending)])
            for slot, update in zip(state, updates, strict=True):
                self._overwrite(slot, "where", [active, update, slot])
            self._overwrite(active, "bitwise_and", [active, going]).if_any = top
        entry.if_none = len(self._steps)
        return state

    def finish(self, result: Slot) -> Routine:
        """The result goes straight to the output, so it must come from the last step alone."""
        writers = [step for step in self._steps if step.out is result]
        if result.single or len(writers) != 1 or writers[0] is not self._steps[-1]:
            # A copy that keeps every bit: any dtype of that size will do.
            carrier = DType(f"uint{result.dtype.bits}") if result.dtype.bits <= 64 else result.dtype
            kernel = find_kernel("cast", (carrier,), int(result.single), carrier)
            assert kernel is not None
            self._steps.append(Step(kernel, Slot(carrier, False), (result,)))
        return Routine(self._steps, self._leaves, self._jumps)


def lower(value: Value) -> Routine:
    """A routine that gives the value's elements; for a reduction, one partial result a block."""
    lowering = _Lowering()
    if value.operation in REDUCTIONS:
        operand = lowering.converted(lowering.compute(value.operands[0]), value.detail)
        return lowering.finish(lowering.emit(value.operation, [lowering.spread(operand)]))
    return lowering.finish(lowering.converted(lowering.compute(value), value.dtype))
