"""Runs values over whole tensors: on all threads, or on the GPU that holds an operand."""

import math
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hptio import _core
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor.cuda_tensor import CudaTensor
from hptio.tensor.dtype import Array, DType, Shape
from hptio.tensor.expression import values
from hptio.tensor.expression.assembly import assemble
from hptio.tensor.expression.control import Branches, Loop, guarded, is_materialised
from hptio.tensor.expression.lowering import Leaf, Routine, lower
from hptio.tensor.expression.values import REDUCTIONS, Value
from hptio.tensor.indexing import keeping_rank
from hptio.tensor.interop import torch_interop
from hptio.tensor.strided import empty, gather, packed_copy, scatter
from hptio.tensor.tensor import Tensor

# A task fills whole huge pages. Operands that must be gathered go a cache-sized part at a time.
_TASK_ELEMENTS, _GATHERED_ELEMENTS = 2 << 20, 256 << 10
# It lies above this package, and is imported only once a tensor is on a GPU.
_GPU_BACK_END = "hptio.devices.computing.running:run"


def _is_plain(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def _part(array: Array, start: int, count: int, scratch: Scratch) -> Array | memoryview:
    if _is_plain(array):
        return array.reshape(-1)[start : start + count]
    part = scratch.take(count * array.itemsize)
    gather(array, start, part)
    return part


class Evaluation:
    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads
        self._known: dict[Value, Tensor] = {}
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
        if value.operation in REDUCTIONS:
            return self._reduced(value)
        return self._computed(lower(value), value.shape, value.dtype)

    def assign(self, target: Tensor, value: Value) -> None:
        if isinstance(target, CudaTensor):
            strides, writeable = target.data.stride(), True
        else:
            strides, writeable = target.storage.strides, target.storage.flags.writeable
        repeats = any(
            step == 0 and length > 1 for step, length in zip(strides, target.shape, strict=True)
        )
        if not writeable or (repeats and target.size):
            raise ValueError("the tensor is read-only, or several of its elements share memory")
        if np.broadcast_shapes(value.shape, target.shape) != target.shape:
            raise ValueError(
                f"a result of shape {value.shape} does not fit the shape {target.shape}"
            )
        value = values.cast(value, target.dtype)
        if isinstance(target, CudaTensor):
            target.bits.copy_(CudaTensor.moved(self.fresh(value), target.data.device).bits)
        else:
            self._run(lower(value), target.shape, target.storage)

    def _reduced(self, value: Value) -> Tensor:
        partials = self._computed(lower(value), value.operands[0].shape, value.detail)
        if len(partials) > 1:
            total = values.reduction(value.operation, values.constant(partials))
        else:
            total = values.constant(partials.reshape(()))
        return self.fresh(values.cast(total, value.dtype))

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
            step = Evaluation(self._threads)
            step._known = self._known | dict(zip(loop.state, state, strict=True))
            step._outcomes = dict(self._outcomes)
            active = values.constant(step.fresh(*guarded(active, [loop.test], [done])))
            if not active.size or not step.fresh(values.reduction("max", active)):
                return state
            state = list(map(step.fresh, guarded(active, loop.updates, loop.state)))
            if loop.stop is not None:
                active = values.constant(step.fresh(*guarded(active, [~loop.stop], [done])))
                if not active.size or not step.fresh(values.reduction("max", active)):
                    return state

    def _computed(self, routine: Routine, shape: Shape, dtype: DType) -> Tensor:
        """The routine's output over `shape`: its elements, or a partial result for each block."""
        blocks = max(-(-math.prod(shape) // _core.BLOCK_ELEMENTS), 1)
        out_shape = (blocks,) if routine.reduces else shape
        tensors = [self.tensor(leaf.value) for leaf in routine.leaves.values()]
        device = next((each.data.device for each in tensors if isinstance(each, CudaTensor)), None)
        if device is not None:
            there = CudaTensor(torch_interop.empty(dtype, out_shape, device))
            if pkgutil.resolve_name(_GPU_BACK_END)(routine, tensors, shape, there):
                return there
        out = (np.zeros if routine.reduces else empty)(out_shape, dtype.storage)
        self._run(routine, shape, out)
        result = Tensor.from_storage(out, dtype)
        return result if device is None else CudaTensor.moved(result, device)

    def _operand(self, leaf: Leaf, shape: Shape, out: Array) -> Array:
        array = self.tensor(leaf.value).storage
        for seen_as, index in leaf.views:
            array = np.broadcast_to(array, seen_as)[keeping_rank(index)]
        in_step = (
            not leaf.whole
            and array.shape == out.shape
            and array.strides == out.strides
            and array.dtype == out.dtype
        )
        # An operand that the output overlaps could be overwritten before it is read.
        endangered = np.may_share_memory(array, out) and not (
            in_step and _core.address(array) == _core.address(out)
        )
        if endangered or (leaf.whole and not _is_plain(array)):
            array = packed_copy(array)
        return array if leaf.whole else np.broadcast_to(array, shape)

    def _run(self, routine: Routine, shape: Shape, out: Array) -> None:
        size, program = math.prod(shape), assemble(routine)
        operands = [
            (self._operand(leaf, shape, out), leaf.whole) for leaf in routine.leaves.values()
        ]
        gathered = sum(not _is_plain(array) for array, _ in operands) + (not _is_plain(out))
        step = (
            max(_core.BLOCK_ELEMENTS, _GATHERED_ELEMENTS >> (gathered // 8).bit_length())
            if gathered
            else _TASK_ELEMENTS
        )

        def work(first: int, scratch: Scratch) -> None:
            for start in range(first, min(first + _TASK_ELEMENTS, size), step):
                scratch.clear()
                count = min(step, size - start)
                inputs = [
                    array if whole else _part(array, start, count, scratch)
                    for array, whole in operands
                ]
                if _is_plain(out):
                    place = start // _core.BLOCK_ELEMENTS if routine.reduces else start
                    program.run([out.reshape(-1)[place:], *inputs], count)
                else:
                    part = scratch.take(count * out.itemsize)
                    program.run([part, *inputs], count)
                    scatter(out, start, part)

        with Workers(self._threads) as workers:
            workers.run(work, range(0, size, _TASK_ELEMENTS))


class Streaming:
    """An elementwise function of equally long runs of elements, traced once and run on many."""

    def __init__(self, function: Callable[..., Value], dtypes: Sequence[DType]) -> None:
        # Any length above 1 gives the same routine.
        inputs = [Value("input", dtype, (2,), detail=place) for place, dtype in enumerate(dtypes)]
        result = function(*inputs)
        self.dtype = result.dtype
        routine = lower(result)
        self.program, self._leaves = assemble(routine), list(routine.leaves.values())

    def __call__(self, out: memoryview, inputs: Sequence[memoryview], count: int) -> None:
        buffers = [
            inputs[leaf.value.detail]
            if leaf.value.operation == "input"
            else leaf.value.detail.storage
            for leaf in self._leaves
        ]
        self.program.run([out, *buffers], count)
