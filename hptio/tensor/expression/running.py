"""Runs values over whole tensors: on all threads, or on the GPU that holds an operand."""

import math
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hptio.runtime import _core
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor.cuda_tensor import CudaTensor
from hptio.tensor.dtype import Array, DType, Shape
from hptio.tensor.expression import values
from hptio.tensor.expression.assembly import assemble
from hptio.tensor.expression.control import Branches, Loop, guarded, is_materialised
from hptio.tensor.expression.lowering import Leaf, lower
from hptio.tensor.expression.values import Value
from hptio.tensor.frameworks import identity
from hptio.tensor.indexing import keeping_rank
from hptio.tensor.interop import torch_interop
from hptio.tensor.strided import empty, gather, packed_copy, scatter
from hptio.tensor.tensor import Tensor

# A task fills whole huge pages. Operands that must be gathered go a cache-sized part at a time.
_TASK_ELEMENTS, _GATHERED_ELEMENTS = 2 << 20, 256 << 10
# Up to here, they are copied whole.
_COPIED_ELEMENTS = 4 << 10
# It lies above this package, and is imported only once a tensor is on a GPU.
_GPU_BACK_END = "hptio.gpu.computing.running:run"


def _is_plain(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def _broadcast(array: Array, shape: Shape) -> Array:
    """A view, or where that would be slower a plain copy."""
    if math.prod(shape) > _COPIED_ELEMENTS:
        return np.broadcast_to(array, shape)
    copy = np.empty(shape, array.dtype.newbyteorder("="))
    copy[...] = array
    return copy


def _is_endangered(array: Array, leaf: Leaf, out: Array) -> bool:
    """Whether the output could overwrite an operand before that is read."""
    if not (array is out or np.may_share_memory(array, out)):
        return False
    return leaf.whole or (array is not out and identity(array, "numpy") != identity(out, "numpy"))


def _part(array: Array, start: int, count: int, scratch: Scratch) -> Array | memoryview:
    if _is_plain(array):
        return array.reshape(-1)[start : start + count]
    part = scratch.take(count * array.itemsize)
    gather(array, start, part)
    return part


class Plan:
    """What it takes to compute a value, worked out once for any tensors of its inputs."""

    def __init__(self, value: Value) -> None:
        self.routine = routine = lower(value)
        self.program, self.leaves = assemble(routine), list(routine.leaves.values())
        self.reduces = routine.reduces
        #: Of the elements that the routine runs over.
        self.shape = value.operands[0].shape if self.reduces else value.shape
        #: What the routine writes: the value, or for a reduction a partial result for each block.
        self.output = value
        #: From the partial results to the value.
        self.rest: Plan | None = None
        if self.reduces:
            blocks = -(-math.prod(self.shape) // _core.BLOCK_ELEMENTS)
            self.output = Value("input", value.detail, (blocks,) if blocks > 1 else ())
            if blocks > 1:
                self.rest = Plan(replace(value, operands=(self.output,)))
            elif value.dtype is not value.detail:
                self.rest = Plan(values.cast(self.output, value.dtype))


class Evaluation:
    def __init__(
        self, threads: int | None = None, known: dict[Value, Tensor] | None = None
    ) -> None:
        self._threads, self._known = threads, known or {}
        self._outcomes: dict[Value, list[Tensor]] = {}

    def tensor(self, value: Value) -> Tensor:
        """The value in memory, which for an input or a constant is the caller's own."""
        if value in self._known:
            return self._known[value]
        if value.operation == "state":
            raise TypeError("the state of a loop is used outside it; use what the loop returns")
        if not value.operands:
            given: Tensor = value.detail
            return given
        if value.operation == "result" and value.operands[0].detail.stepwise:
            outcome: Tensor = self._stepwise(value.operands[0])[value.detail]
            return outcome
        self._known[value] = self.fresh(value)
        return self._known[value]

    def fresh(self, value: Value) -> Tensor:
        return self.run(Plan(value))

    def run(self, plan: Plan) -> Tensor:
        """The plan's value, in new memory."""
        result = self._computed(plan)
        while plan.rest:
            self._known[plan.output] = result
            result = self._computed(plan := plan.rest)
        return result

    def assign(self, target: Tensor, plan: Plan) -> None:
        """Store the plan's value, which has the target's dtype and broadcasts to its shape."""
        if isinstance(target, CudaTensor):
            strides, writeable = target.data.stride(), True
        else:
            strides, writeable = target.storage.strides, target.storage.flags.writeable
        repeats = 0 in strides and any(
            step == 0 and length > 1 for step, length in zip(strides, target.shape, strict=True)
        )
        if not writeable or (repeats and target.size):
            raise ValueError("the tensor is read-only, or several of its elements share memory")
        if isinstance(target, CudaTensor):
            target.bits.copy_(CudaTensor.moved(self.run(plan), target.data.device).bits)
        else:
            tensors = [self.tensor(leaf.value) for leaf in plan.leaves]
            self._fill(target.storage, plan, tensors, target.shape, is_fresh=False)

    def _stepwise(self, control: Value) -> list[Tensor]:
        if control not in self._outcomes:
            # What comes from outside is computed now, and not again in each pass.
            if isinstance(control.detail, Loop):
                for value in values.in_order(control.operands, is_materialised):
                    if is_materialised(value):
                        self.tensor(value)
            run: Any = self._looped if isinstance(control.detail, Loop) else self._chosen
            self._outcomes[control] = run(control.detail)
        return self._outcomes[control]

    def _chosen(self, branches: Branches) -> list[Tensor]:
        taken = branches.if_true if self.tensor(branches.predicate) else branches.if_false
        return list(map(self._spread, taken, branches.shapes))

    def _spread(self, value: Value, shape: Shape) -> Tensor:
        return self.fresh(value).broadcast_to(shape)

    def _looped(self, loop: Loop) -> list[Tensor]:
        state = list(map(self._spread, loop.initial, loop.shapes))
        active, done = values.as_value(True), values.as_value(False)
        while True:
            step = Evaluation(
                self._threads, self._known | dict(zip(loop.state, state, strict=True))
            )
            step._outcomes = dict(self._outcomes)
            active = values.constant(step.fresh(*guarded(active, [loop.test], [done])))
            if not active.size or not step.fresh(values.reduction("max", active)):
                return state
            state = list(map(step.fresh, guarded(active, loop.updates, loop.state)))
            if loop.stop is not None:
                active = values.constant(step.fresh(*guarded(active, [~loop.stop], [done])))
                if not active.size or not step.fresh(values.reduction("max", active)):
                    return state

    def _computed(self, plan: Plan) -> Tensor:
        like, tensors, device = plan.output, [], None
        for leaf in plan.leaves:
            tensors.append(tensor := self.tensor(leaf.value))
            if device is None and isinstance(tensor, CudaTensor):
                device = tensor.data.device
        if device is not None:
            there = CudaTensor(torch_interop.empty(like.dtype, like.shape, device))
            if pkgutil.resolve_name(_GPU_BACK_END)(plan.routine, tensors, plan.shape, there):
                return there
        # The sum of nothing is 0.
        out = (np.zeros if plan.reduces else empty)(like.shape, like.dtype.storage)
        self._fill(out, plan, tensors, plan.shape)
        result = Tensor.from_storage(out, like.dtype)
        return result if device is None else CudaTensor.moved(result, device)

    def _fill(
        self, out: Array, plan: Plan, tensors: list[Tensor], shape: Shape, is_fresh: bool = True
    ) -> None:
        """Run the program over `shape`, with a tensor for each of its leaves."""
        size = math.prod(shape)
        buffers: list[Any] = [out]
        gathered = 0 if is_fresh or _is_plain(out) else 1
        for place, leaf in enumerate(plan.leaves):
            array = tensors[place].storage
            for seen_as, index in leaf.views:
                array = np.broadcast_to(array, seen_as)[keeping_rank(index)]
            if not is_fresh and _is_endangered(array, leaf, out):
                array = packed_copy(array)
            if leaf.whole:
                array = array if _is_plain(array) else packed_copy(array)
            elif array.shape != shape or not _is_plain(array):
                array = _broadcast(array, shape)
                gathered += not _is_plain(array)
            buffers.append(array)
        if gathered or size > _TASK_ELEMENTS:
            self._in_parts(plan, buffers, size, gathered)
        else:
            plan.program.run(buffers, size)

    def _in_parts(self, plan: Plan, buffers: list[Array], size: int, gathered: int) -> None:
        program, (out, *arrays) = plan.program, buffers
        # A reduction fills no pages, and is so quick that the threads must end close together.
        task = step = _TASK_ELEMENTS // (4 if plan.reduces else 1)
        if gathered:
            step = max(_core.BLOCK_ELEMENTS, _GATHERED_ELEMENTS >> (gathered // 8).bit_length())

        def work(first: int, scratch: Scratch) -> None:
            for start in range(first, min(first + task, size), step):
                scratch.clear()
                count = min(step, size - start)
                inputs = [
                    array if leaf.whole else _part(array, start, count, scratch)
                    for array, leaf in zip(arrays, plan.leaves, strict=True)
                ]
                if _is_plain(out):
                    place = start // _core.BLOCK_ELEMENTS if plan.reduces else start
                    program.run([out.reshape(-1)[place:], *inputs], count)
                else:
                    part = scratch.take(count * out.itemsize)
                    program.run([part, *inputs], count)
                    scatter(out, start, part)

        with Workers(self._threads) as workers:
            workers.run(work, range(0, size, task))


class Streaming:
    """An elementwise function of equally long runs of elements, traced once and run on many."""

    def __init__(self, function: Callable[..., Value], dtypes: Sequence[DType]) -> None:
        # Any length above 1 gives the same routine.
        inputs = [Value("input", dtype, (2,), detail=place) for place, dtype in enumerate(dtypes)]
        plan = Plan(function(*inputs))
        self.dtype, self.program, self._leaves = plan.output.dtype, plan.program, plan.leaves

    def __call__(self, out: memoryview, inputs: Sequence[memoryview], count: int) -> None:
        buffers = [
            inputs[leaf.value.detail]
            if leaf.value.operation == "input"
            else leaf.value.detail.storage
            for leaf in self._leaves
        ]
        self.program.run([out, *buffers], count)
