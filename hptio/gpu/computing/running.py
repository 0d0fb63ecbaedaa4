"""Runs a routine on the GPU that holds its operands, on torch's current stream there."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hptio.errors import warn
from hptio.gpu import cuda
from hptio.gpu.computing import self_check
from hptio.gpu.computing.layout import Column, memory_of
from hptio.gpu.computing.source import NAME, Bound, generate, is_supported, tables
from hptio.gpu.runtime import KernelError, Runtime
from hptio.runtime.lazy import require
from hptio.tensor import DType, Tensor
from hptio.tensor.cuda_tensor import CudaTensor
from hptio.tensor.dtype import Shape
from hptio.tensor.expression.compiler import Register, Routine
from hptio.tuning import LaunchShape, tuned_value

_MOST_BLOCKS = 2**31 - 1
#: By device and source: on how many elements a kernel has agreed with the host. None if it failed.
CHECKED: dict[tuple[Any, str], int | None] = {}


class LaunchContext(NamedTuple):
    runtime: Runtime
    stream: int
    model: str


def launch_context(device: Any) -> LaunchContext:
    torch = require("torch", "torch")
    stream = torch.cuda.current_stream(device).cuda_stream
    return LaunchContext(cuda.gpu(device.index), stream, torch.cuda.get_device_name(device))


def _bound(
    routine: Routine, tensors: Sequence[Tensor], shape: Shape, device: Any
) -> dict[Register, Bound]:
    operands: dict[Register, Bound] = {}
    looked_up = tables(routine)
    for (slot, leaf), tensor in zip(routine.inputs.items(), tensors, strict=True):
        if leaf.is_whole and slot not in looked_up and not isinstance(tensor, CudaTensor):
            operands[slot] = tensor
            continue
        there = CudaTensor.on_device(tensor, device)
        if not leaf.is_whole:
            operands[slot] = Column.of(there, leaf, shape)
        else:
            operands[slot] = there if there.data.is_contiguous() else there.copy()
    return operands


def _launch(routine: Routine, tensors: Sequence[Tensor], shape: Shape, out: CudaTensor) -> bool:
    device, count = out.data.device, math.prod(shape)
    operands = _bound(routine, tensors, shape, device)
    fault = CudaTensor(out.data.new_zeros(1, dtype=DType.int32.torch)) if tables(routine) else None
    kernel = generate(routine, operands, shape, out, fault)
    checked = CHECKED.get((device, kernel.source), 0)
    if checked is None:
        return False
    held = [each.tensor if isinstance(each, Column) else each for each in operands.values()]
    touched = [each for each in (out, fault, *held) if isinstance(each, CudaTensor)]
    try:
        runtime, stream, model = launch_context(device)
        threads = tuned_value(LaunchShape(model, count))
        runtime.launch(
            kernel.source,
            NAME,
            (min(-(-kernel.threads // threads), _MOST_BLOCKS), threads),
            [np.void(np.array(kernel.words, np.int64).tobytes())],
            stream,
            list(map(memory_of, touched)),
        )
        if fault is not None and fault.data.item():
            raise IndexError("an index is out of range")
        if checked < min(count, self_check.ENOUGH_ELEMENTS):
            if not self_check.agrees(routine, operands, shape, out):
                raise KernelError("its results differ from the host's")
            CHECKED[device, kernel.source] = count
    except KernelError as error:
        CHECKED[device, kernel.source] = None
        warn(f"a kernel for {device} is not used, and the host does its work instead: {error}")
        return False
    return True


def run(routine: Routine, tensors: Sequence[Tensor], shape: Shape, out: CudaTensor) -> bool:
    """Fills `out`, which is contiguous, from the leaves' tensors. False if the host must do it."""
    if not math.prod(shape) or not is_supported(routine):
        return False
    done = _launch(routine, tensors, shape, out)
    if done and any(isinstance(each, CudaTensor) and each.is_foreign for each in tensors):
        out.as_integers.reshape(-1)[
            0
        ].item()  # Waits, since the owner may reuse the memory on return.
    return done
