"""Compiling an expression graph, in two stages.

`lower` makes a `Routine`: a list of instructions, with explicit conversions and jumps, for the CPU
or a GPU. `assemble` makes of that a program for the core.

An instruction works on a block of elements. In a branch or a loop, a mask says which are active.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from hptio.runtime import _core
from hptio.tensor.dtype import DType, Shape, compute_dtype
from hptio.tensor.expression.control import Branches, Loop, is_materialised
from hptio.tensor.expression.values import REDUCTIONS, Kernel, Value, as_value, find_kernel
from hptio.tensor.strided import broadcasts

#: The `id`s of the "index" values that are still to be applied, innermost first. Indexing commutes
#: with elementwise work, so it is handed down to the inputs and costs nothing.
PendingIndices: TypeAlias = tuple[int, ...]

_COMMUTATIVE = {"add", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor", "equal", "not_equal"}


class Input(NamedTuple):
    """A tensor that the program reads."""

    value: Value
    #: For each index: the shape to broadcast to first, and the index itself.
    views: list[tuple[Shape, Any]]
    #: Read as it is, not element by element: a single value, or a table.
    is_whole: bool


@dataclass(eq=False)
class Register:
    """Where an intermediate result lies: a block of elements, or one for all of them."""

    dtype: DType
    is_scalar: bool


@dataclass
class Instruction:
    """One call of a kernel, and perhaps a jump that depends on its result."""

    kernel: Kernel
    out: Register
    inputs: tuple[Register, ...]
    #: The instruction to go back to if any element of the result is true.
    if_any: int | None = None
    #: The instruction to skip to if none is.
    if_none: int | None = None


class Routine(NamedTuple):
    """The instructions of an expression, and the tensors that they read."""

    #: The last one writes the output.
    instructions: list[Instruction]
    inputs: dict[Register, Input]
    jumps: bool

    @property
    def reduces(self) -> bool:
        return self.instructions[-1].kernel.operation in REDUCTIONS


class _Lowering:
    """Builds a `Routine`."""

    def __init__(self) -> None:
        self._instructions: list[Instruction] = []
        self._inputs: dict[Register, Input] = {}
        self._indices: dict[int, Value] = {}
        # By a value's identity and its pending indices; for control flow also the result's number.
        self._registers: dict[tuple[Any, ...], Register] = {}
        self._conversions: dict[tuple[Register, DType], Register] = {}
        self._state: dict[Value, Register] = {}
        self._active: Register | None = None
        self._jumps = False

    def compute(self, result: Value, indices: PendingIndices = ()) -> Register:
        """Emit all that a value needs, without recursion, and return its register."""
        stack = [(result, indices)]
        while stack:
            value, pending = stack.pop()
            if (id(value), pending) in self._registers:
                continue
            needed = self._dependencies(value, pending)
            missing = [each for each in needed if (id(each[0]), each[1]) not in self._registers]
            if missing:
                stack += [(value, pending), *reversed(missing)]
            else:
                inputs = [self._registers[id(operand), inner] for operand, inner in needed]
                self._registers[id(value), pending] = self._lower_value(value, pending, inputs)
        return self._registers[id(result), indices]

    def _dependencies(
        self, value: Value, pending: PendingIndices
    ) -> list[tuple[Value, PendingIndices]]:
        """The values that must be in registers before this one is lowered."""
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

    def _add_input(self, source: Input) -> Register:
        register = Register(source.value.dtype, source.is_whole)
        self._inputs[register] = source
        return register

    def _number(self, number: int) -> Register:
        return self._add_input(Input(as_value(number), [], True))

    def _lower_value(
        self, value: Value, pending: PendingIndices, inputs: list[Register]
    ) -> Register:
        """Emit one value's instructions. `inputs` hold its dependencies."""
        if value in self._state:
            return self._state[value]
        if is_materialised(value):
            views = [
                (self._indices[each].operands[0].shape, self._indices[each].detail)
                for each in pending
            ]
            is_scalar = value.size == 1
            return self._add_input(Input(value, [] if is_scalar else views, is_scalar))
        if value.operation == "result":
            return self._lower_result(value, pending)
        if value.operation == "index":
            return inputs[0]
        if value.operation == "cast":
            return self.convert(inputs[0], value.dtype)
        if value.operation == "take":
            table, length = value.operands[1], value.detail
            table_inputs = [self._add_input(Input(each, [], True)) for each in (table, length)]
            indices = inputs[0]
            if self._active:
                # The index of an element that is not in this branch or loop may be anything.
                indices = self._elementwise("where", [self._active, indices, self._number(0)])
            return self.emit("take", [indices, *table_inputs], scalars=0b110)
        dtypes = [value.detail] * len(inputs)
        if value.operation == "where":
            dtypes[0] = DType.bool
        return self._elementwise(value.operation, list(map(self.convert, inputs, dtypes)))

    def _elementwise(self, name: str, inputs: list[Register]) -> Register:
        if name in _COMMUTATIVE and inputs[0].is_scalar:
            inputs.reverse()
        if all(register.is_scalar for register in inputs):
            return self.emit(name, inputs)
        if len(inputs) == 2 and inputs[1].is_scalar:
            return self.emit(name, inputs, scalars=0b10)
        return self.emit(name, list(map(self.broadcast, inputs)))

    def emit(
        self, name: str, inputs: list[Register], *, scalars: int = 0, cast_to: DType | None = None
    ) -> Register:
        """Append an instruction, and return its new output register."""
        kernel = find_kernel(name, tuple(register.dtype for register in inputs), scalars, cast_to)
        assert kernel is not None
        # A lone input that is marked as scalar is being broadcast to a whole block.
        out = Register(kernel.out, scalars != 0b1 and all(each.is_scalar for each in inputs))
        self._instructions.append(Instruction(kernel, out, tuple(inputs)))
        return out

    def broadcast(self, register: Register) -> Register:
        """A register with a whole block of elements, even if this holds only one."""
        return self._copy(register) if register.is_scalar else register

    def _copy(self, register: Register) -> Register:
        return self.emit(
            "cast", [register], scalars=int(register.is_scalar), cast_to=register.dtype
        )

    def convert(self, register: Register, dtype: DType) -> Register:
        """The register's elements in another dtype. Each conversion is emitted only once."""
        if register.dtype == dtype:
            return register
        if (register, dtype) not in self._conversions:
            source = self._prepare_cast(register, dtype)
            self._conversions[register, dtype] = self.emit("cast", [source], cast_to=dtype)
        return self._conversions[register, dtype]

    def _prepare_cast(self, register: Register, dtype: DType) -> Register:
        """Go through float32 from or to a narrow float, in such a way that nothing rounds twice."""
        if compute_dtype(register.dtype) != register.dtype:
            is_direct = find_kernel("cast", (register.dtype,), 0, dtype)
            return register if is_direct else self.convert(register, DType.float32)
        if compute_dtype(dtype) == dtype:
            return register
        if register.dtype.kind == "complex":
            register = self.convert(register, DType.float64)
        if find_kernel("round_to_odd", (register.dtype,)):
            return self.emit("round_to_odd", [register])
        return self.convert(register, DType.float32)

    def _lower_result(self, value: Value, pending: PendingIndices) -> Register:
        """Emit the conditional or loop that this value is a result of."""
        control = value.operands[0].detail
        if (id(control), pending, value.detail) not in self._registers:
            # A result can depend only on those that broadcast to its shape. They come with it.
            wanted = [
                at for at, shape in enumerate(control.shapes) if broadcasts(shape, value.shape)
            ]
            build: Any = self._lower_branches if isinstance(control, Branches) else self._lower_loop
            for number, register in zip(wanted, build(control, wanted, pending), strict=True):
                self._registers.setdefault((id(control), pending, number), register)
        return self._registers[id(control), pending, value.detail]

    @contextmanager
    def _region(self, active: Register) -> Iterator[None]:
        """Emit under a mask. The code may be skipped, so its results are not reused."""
        tables: list[dict[Any, Register]] = [self._registers, self._conversions, self._state]
        outer, lengths = self._active, list(map(len, tables))
        self._active, self._jumps = active, True
        yield
        self._active = outer
        for table, length in zip(tables, lengths, strict=True):
            while len(table) > length:
                table.popitem()

    def _rounded(self, value: Value, pending: PendingIndices) -> Register:
        """The value rounded to its dtype, as in memory, and then widened again."""
        register = self.convert(self.compute(value, pending), value.dtype)
        return self.convert(register, compute_dtype(value.dtype))

    def _overwrite(self, register: Register, name: str, inputs: list[Register]) -> Instruction:
        """Emit an instruction whose output is an existing register."""
        self._elementwise(name, inputs)
        self._instructions[-1].out = register
        return self._instructions[-1]

    def _new_mask(self) -> Register:
        return self._copy(self._active or self._number(True))

    def _lower_branches(
        self, branches: Branches, wanted: list[int], pending: PendingIndices
    ) -> list[Register]:
        predicate = self.compute(branches.predicate, pending)
        opposite = self._elementwise("bitwise_not", [predicate])
        results: dict[int, Register] = {}
        for flag, values in ((predicate, branches.if_true), (opposite, branches.if_false)):
            active = self._new_mask()
            skip = self._overwrite(active, "bitwise_and", [active, flag])
            with self._region(active):
                for number in wanted:
                    register = self._rounded(values[number], pending)
                    if number in results:
                        self._overwrite(
                            results[number], "where", [active, register, results[number]]
                        )
                    else:
                        results[number] = self._copy(register)
            skip.if_none = len(self._instructions)
        return list(results.values())

    def _lower_loop(self, loop: Loop, wanted: list[int], pending: PendingIndices) -> list[Register]:
        state = [self._copy(self._rounded(loop.initial[number], pending)) for number in wanted]
        active = self._new_mask()
        top = len(self._instructions)
        with self._region(active):
            self._state.update(zip((loop.state[number] for number in wanted), state, strict=True))
            test = self.compute(loop.test, pending)
            skip = self._overwrite(active, "bitwise_and", [active, test])
            updates = [self._rounded(loop.updates[number], pending) for number in wanted]
            # One part of the state may be the update of another, and is about to change.
            updates = [self._copy(each) if each in state else each for each in updates]
            continues = active
            if loop.stop is not None:
                continues = self._elementwise("bitwise_not", [self.compute(loop.stop, pending)])
            for register, update in zip(state, updates, strict=True):
                self._overwrite(register, "where", [active, update, register])
            self._overwrite(active, "bitwise_and", [active, continues]).if_any = top
        skip.if_none = len(self._instructions)
        return state

    def finish(self, result: Register) -> Routine:
        """End the routine, with a copy unless only the last instruction writes `result`."""
        writers = [instruction for instruction in self._instructions if instruction.out is result]
        if result.is_scalar or len(writers) != 1 or writers[0] is not self._instructions[-1]:
            # A copy that keeps every bit: any dtype of that size will do.
            bits = result.dtype.bits
            same_size = DType(f"uint{bits}") if bits <= 64 else result.dtype
            kernel = find_kernel("cast", (same_size,), int(result.is_scalar), same_size)
            assert kernel is not None
            self._instructions.append(Instruction(kernel, Register(same_size, False), (result,)))
        return Routine(self._instructions, self._inputs, self._jumps)


def lower(value: Value) -> Routine:
    """A routine that gives the value's elements; for a reduction, one partial result a block."""
    lowering = _Lowering()
    if value.operation in REDUCTIONS:
        operand = lowering.convert(lowering.compute(value.operands[0]), value.detail)
        return lowering.finish(lowering.emit(value.operation, [lowering.broadcast(operand)]))
    return lowering.finish(lowering.convert(lowering.compute(value), value.dtype))


def _fuse_pair(first: Instruction, second: Instruction) -> Instruction | None:
    """One instruction for a widening cast and its user, or for `x * scalar` and an addition."""
    operation, scalars, inputs = second.kernel.operation, second.kernel.scalars, second.inputs
    is_scaling = first.kernel.operation == "multiply" and first.kernel.scalars == 0b10
    if first.kernel.operation == "cast" and not first.kernel.scalars and inputs[0] is first.out:
        narrow, wide = first.inputs[0].dtype, first.out.dtype
        is_widening = narrow is not wide and wide is compute_dtype(narrow)
        # A reduction widens each element to the dtype of its result.
        is_implied = operation in REDUCTIONS and (is_widening or wide is second.kernel.out)
        if not is_implied and not (is_widening and operation in ("multiply", "multiply_add")):
            return None
        inputs = (*first.inputs, *inputs[1:])
    elif is_scaling and operation == "add" and not scalars:
        operation, scalars = "multiply_add", 0b010
        addend = inputs[1] if inputs[0] is first.out else inputs[0]
        inputs = (*first.inputs, addend)
    else:
        return None
    kernel = find_kernel(operation, tuple(each.dtype for each in inputs), scalars)
    if kernel is None or kernel.out is not second.kernel.out:
        return None
    return Instruction(kernel, second.out, inputs)


def _fuse_instructions(instructions: list[Instruction]) -> list[Instruction]:
    """Fuse each instruction with its only user, if the core has a kernel for both."""
    uses = Counter(register for instruction in instructions for register in instruction.inputs)
    kept: dict[Register, Instruction] = {}
    for instruction in instructions:
        kept[instruction.out], inputs = instruction, list(instruction.inputs)
        while inputs:
            register = inputs.pop()
            if uses[register] != 1 or register not in kept:
                continue
            if fused := _fuse_pair(kept[register], kept[instruction.out]):
                del kept[register]
                kept[instruction.out], inputs = fused, list(fused.inputs)
    return list(kept.values())


def _last_uses(code: list[Instruction]) -> dict[Register, int]:
    """For each register, the number of the last instruction that needs it."""
    last = {register: at for at, each in enumerate(code) for register in (each.out, *each.inputs)}
    for at, instruction in enumerate(code):
        if (top := instruction.if_any) is not None:
            # What a loop finds when it starts, it needs again in its next pass.
            last |= {each.out: at for each in code[:top] if top <= last[each.out] < at}
    return last


def assemble(routine: Routine) -> _core.Program:
    """The core's program for a routine, in which registers are reused.

    Its buffers are the output, and then the routine's inputs.
    """
    code = routine.instructions if routine.jumps else _fuse_instructions(routine.instructions)
    buffers = [code[-1].out, *routine.inputs]
    numbers = {register: number for number, register in enumerate(buffers)}
    freed_after: dict[int, list[Register]] = {}
    for register, at in _last_uses(code).items():
        if register not in numbers:
            freed_after.setdefault(at, []).append(register)
    free: list[int] = []
    unused = count(len(buffers))
    rows = []
    for at, each in enumerate(code):
        if each.out not in numbers:
            numbers[each.out] = free.pop() if free else next(unused)
        out, inputs = numbers[each.out], [numbers[register] for register in each.inputs]
        if_any, if_none = (at + 1 if to is None else to for to in (each.if_any, each.if_none))
        rows.append((each.kernel.number, each.out.is_scalar, out, inputs, if_any, if_none))
        free += [numbers[register] for register in freed_after.get(at, ())]
    return _core.Program(rows, len(buffers))
