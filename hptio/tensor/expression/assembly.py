"""From steps to a program of the core: steps are joined, and registers are shared."""

from collections import Counter

from hptio.runtime import _core
from hptio.tensor.expression.kernels import find_kernel
from hptio.tensor.expression.lowering import Routine, Slot, Step
from hptio.tensor.expression.values import REDUCTIONS
from hptio.tensor.promotion import computed_as


def _joined(first: Step, second: Step) -> Step | None:
    """One step for a widening and the arithmetic on it, or for `x * scalar` and an addition."""
    operation, scalars, inputs = second.kernel.operation, second.kernel.scalars, second.inputs
    if first.kernel.operation == "cast" and not first.kernel.scalars and inputs[0] is first.out:
        is_widening = (
            first.inputs[0].dtype is not first.out.dtype is computed_as(first.inputs[0].dtype)
        )
        # A reduction widens each element to the dtype of its result.
        is_implied = operation in REDUCTIONS and (
            is_widening or first.out.dtype is second.kernel.out
        )
        if not is_implied and not (is_widening and operation in ("multiply", "multiply_add")):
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
    return Step(kernel, second.out, inputs) if kernel and kernel.out is second.kernel.out else None


def _with_fewer_passes(steps: list[Step]) -> list[Step]:
    """Joins a step to its only user, where the core has one kernel for both."""
    uses = Counter(slot for step in steps for slot in step.inputs)
    kept: dict[Slot, Step] = {}
    for step in steps:
        kept[step.out], inputs = step, list(step.inputs)
        while inputs:
            slot = inputs.pop()
            if uses[slot] == 1 and slot in kept and (joined := _joined(kept[slot], kept[step.out])):
                del kept[slot]
                kept[step.out], inputs = joined, list(joined.inputs)
    return list(kept.values())


def _last_uses(steps: list[Step]) -> dict[Slot, int]:
    last = {slot: at for at, step in enumerate(steps) for slot in (step.out, *step.inputs)}
    for at, step in enumerate(steps):
        if (top := step.if_any) is not None:
            # What a loop finds when it starts, it needs again in its next pass.
            last |= {each.out: at for each in steps[:top] if top <= last[each.out] < at}
    return last


def assemble(routine: Routine) -> _core.Program:
    """Its buffers are the output, and then the routine's leaves."""
    steps = routine.steps if routine.jumps else _with_fewer_passes(routine.steps)
    buffers = 1 + len(routine.leaves)
    numbers = {slot: number for number, slot in enumerate([steps[-1].out, *routine.leaves])}
    last_use = _last_uses(steps)
    ending: dict[int, list[Slot]] = {}
    for slot, at in last_use.items():
        if slot not in numbers:
            ending.setdefault(at, []).append(slot)
    free: list[int] = []
    fresh = iter(range(buffers, buffers + len(steps)))
    fields = []
    for at, step in enumerate(steps):
        if step.out not in numbers:
            numbers[step.out] = free.pop() if free else next(fresh)
        inputs = [numbers[slot] for slot in step.inputs]
        if_any, if_none = (at + 1 if to is None else to for to in (step.if_any, step.if_none))
        fields.append(
            (step.kernel.number, step.out.single, numbers[step.out], inputs, if_any, if_none)
        )
        free += [numbers[slot] for slot in ending.get(at, ())]
    return _core.Program(fields, buffers)
