"""Computing values over whole tensors: on all threads, or on the GPU that holds an operand."""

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
from hptio.tensor.expression.compiler import Input, assemble, lower
from hptio.tensor.expression.control import Branches, Loop, guarded, is_materialised
from hptio.tensor.expression.values import Value
from hptio.tensor.frameworks import memory_key
from hptio.tensor.interop import torch_interop
from hptio.tensor.strided import contiguous_copy, empty, gather, scatter, with_ellipsis
from hptio.tensor.tensor import Tensor

# A task fills whole huge pages. Operands that must be gathered go a cache-sized part at a time.
_TASK_ELEMENTS, _GATHERED_ELEMENTS = 2 << 20, 256 << 10
# Operands of up to so many elements are copied whole.
_COPIED_ELEMENTS = 4 << 10
# The GPU back end lies above this package, and is imported only once a tensor is on a GPU.
_GPU_BACK_END = "hptio.gpu.computing:run"


def _is_contiguous(array: Array) -> bool:
    """Whether the core can use the array's memory as it is."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def _broadcast(array: Array, shape: Shape) -> Array:
    """The array broadcast to a shape: a view, or a contiguous copy if that is small."""
    if math.prod(shape) > _COPIED_ELEMENTS:
        return np.broadcast_to(array, shape)
    copy = np.empty(shape, array.dtype.newbyteorder("="))
    copy[...] = array
    return copy


def _may_overwrite(array: Array, source: Input, out: Array) -> bool:
    """Whether the output could overwrite an operand before that is read."""
    if not (array is out or np.may_share_memory(array, out)):
        return False
    return source.is_whole or (
        array is not out and memory_key(array, "numpy") != memory_key(out, "numpy")
    )


def _flat_part(array: Array, start: int, count: int, scratch: Scratch) -> Array | memoryview:
    """Some elements in C order: a view if possible, and else a copy in scratch memory."""
    if _is_contiguous(array):
        return array.reshape(-1)[start : start + count]
    part = scratch.take(count * array.itemsize)
    gather(array, start, part)
    return part


class Plan:
    """A compiled value, which can be run on any tensors of its inputs' dtypes and shapes."""

    def __init__(self, value: Value) -> None:
        self.routine = routine = lower(value)
        self.program, self.inputs = assemble(routine), list(routine.inputs.values())
        self.reduces = routine.reduces
        #: The shape of the elements that the routine runs over.
        self.shape = value.operands[0].shape if self.reduces else value.shape
        #: What the routine writes: the value, or for a reduction a partial result for each block.
        self.output = value
        #: The plan that makes the value of those partial results.
        self.final: Plan | None = None
        if self.reduces:
            blocks = -(-math.prod(self.shape) // _core.BLOCK_ELEMENTS)
            self.output = Value("input", value.detail, (blocks,) if blocks > 1 else ())
            if blocks > 1:
                self.final = Plan(replace(value, operands=(self.output,)))
            elif value.dtype is not value.detail:
                self.final = Plan(values.cast(self.output, value.dtype))


class Evaluation:
    """Computes values, and keeps the tensors of those that others depend on."""

    def __init__(
        self, threads: int | None = None, known: dict[Value, Tensor] | None = None
    ) -> None:
        self._threads, self._known = threads, known or {}
        self._control_results: dict[Value, list[Tensor]] = {}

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
            outcome: Tensor = self._run_stepwise(value.operands[0])[value.detail]
            return outcome
        self._known[value] = self.compute(value)
        return self._known[value]

    def compute(self, value: Value) -> Tensor:
        """The value, in new memory."""
        return self.run(Plan(value))

    def run(self, plan: Plan) -> Tensor:
        """The plan's value, in new memory."""
        result = self._run_plan(plan)
        while plan.final:
            self._known[plan.output] = result
            plan = plan.final
            result = self._run_plan(plan)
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
            raise ValueError(
                "the tensor is read-only, or several of its elements share memory; copy it first"
            )
        if isinstance(target, CudaTensor):
            result = CudaTensor.on_device(self.run(plan), target.data.device)
            target.as_integers.copy_(result.as_integers)
        else:
            tensors = [self.tensor(source.value) for source in plan.inputs]
            self._run_on_host(target.storage, plan, tensors, target.shape, is_new=False)

    def _run_stepwise(self, control: Value) -> list[Tensor]:
        """The results of a conditional or loop that runs over whole tensors."""
        if control not in self._control_results:
            # What comes from outside is computed now, and not again in each pass.
            if isinstance(control.detail, Loop):
                for value in values.topological_order(control.operands, is_materialised):
                    if is_materialised(value):
                        self.tensor(value)
            run: Any = self._run_loop if isinstance(control.detail, Loop) else self._run_branch
            self._control_results[control] = run(control.detail)
        return self._control_results[control]

    def _run_branch(self, branches: Branches) -> list[Tensor]:
        taken = branches.if_true if self.tensor(branches.predicate) else branches.if_false
        return list(map(self._compute_broadcast, taken, branches.shapes))

    def _compute_broadcast(self, value: Value, shape: Shape) -> Tensor:
        return self.compute(value).broadcast_to(shape)

    def _run_loop(self, loop: Loop) -> list[Tensor]:
        state = list(map(self._compute_broadcast, loop.initial, loop.shapes))
        active, done = values.as_value(True), values.as_value(False)
        while True:
            step = Evaluation(
                self._threads, self._known | dict(zip(loop.state, state, strict=True))
            )
            step._control_results = dict(self._control_results)
            active = values.constant(step.compute(*guarded(active, [loop.test], [done])))
            if not active.size or not step.compute(values.reduction("max", active)):
                return state
            state = list(map(step.compute, guarded(active, loop.updates, loop.state)))
            if loop.stop is not None:
                active = values.constant(step.compute(*guarded(active, [~loop.stop], [done])))
                if not active.size or not step.compute(values.reduction("max", active)):
                    return state

    def _run_plan(self, plan: Plan) -> Tensor:
        """Run one routine into new memory, on a GPU if an input lies there."""
        output, tensors, device = plan.output, [], None
        for source in plan.inputs:
            tensor = self.tensor(source.value)
            tensors.append(tensor)
            if device is None and isinstance(tensor, CudaTensor):
                device = tensor.data.device
        if device is not None:
            on_gpu = CudaTensor(torch_interop.empty(output.dtype, output.shape, device))
            if pkgutil.resolve_name(_GPU_BACK_END)(plan.routine, tensors, plan.shape, on_gpu):
                return on_gpu
        # The sum of nothing is 0.
        out = (np.zeros if plan.reduces else empty)(output.shape, output.dtype.storage)
        self._run_on_host(out, plan, tensors, plan.shape)
        result = Tensor.from_storage(out, output.dtype)
        return result if device is None else CudaTensor.on_device(result, device)

    def _run_on_host(
        self, out: Array, plan: Plan, tensors: list[Tensor], shape: Shape, is_new: bool = True
    ) -> None:
        """Run the program over `shape`, with a tensor for each of its inputs."""
        size = math.prod(shape)
        buffers: list[Any] = [out]
        # How many of the buffers have to be copied part by part.
        gathered = 0 if is_new or _is_contiguous(out) else 1
        for number, source in enumerate(plan.inputs):
            array = tensors[number].storage
            for seen_as, index in source.views:
                array = np.broadcast_to(array, seen_as)[with_ellipsis(index)]
            if not is_new and _may_overwrite(array, source, out):
                array = contiguous_copy(array)
            if source.is_whole:
                array = array if _is_contiguous(array) else contiguous_copy(array)
            elif array.shape != shape or not _is_contiguous(array):
                array = _broadcast(array, shape)
                gathered += not _is_contiguous(array)
            buffers.append(array)
        if gathered or size > _TASK_ELEMENTS:
            self._run_in_tasks(plan, buffers, size, gathered)
        else:
            plan.program.run(buffers, size)

    def _run_in_tasks(self, plan: Plan, buffers: list[Array], size: int, gathered: int) -> None:
        """Run the program on all threads, gathering strided operands in parts."""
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
                    array if source.is_whole else _flat_part(array, start, count, scratch)
                    for array, source in zip(arrays, plan.inputs, strict=True)
                ]
                if _is_contiguous(out):
                    offset = start // _core.BLOCK_ELEMENTS if plan.reduces else start
                    program.run([out.reshape(-1)[offset:], *inputs], count)
                else:
                    part = scratch.take(count * out.itemsize)
                    program.run([part, *inputs], count)
                    scatter(out, start, part)

        with Workers(self._threads) as workers:
            workers.run(work, range(0, size, task))


class ElementwiseFunction:
    """A function of buffers with equally many elements, compiled once and called on many."""

    def __init__(self, function: Callable[..., Value], dtypes: Sequence[DType]) -> None:
        # Any length above 1 gives the same routine.
        inputs = [Value("input", dtype, (2,), detail=number) for number, dtype in enumerate(dtypes)]
        plan = Plan(function(*inputs))
        self.dtype, self.program = plan.output.dtype, plan.program
        self._values = [source.value for source in plan.inputs]

    def __call__(self, out: memoryview, inputs: Sequence[memoryview], count: int) -> None:
        buffers = [
            inputs[value.detail] if value.operation == "input" else value.detail.storage
            for value in self._values
        ]
        self.program.run([out, *buffers], count)
