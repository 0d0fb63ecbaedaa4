"""Computing expressions on the GPU that holds their operands, on torch's current stream.

A routine becomes one kernel. At first use, a few blocks of its output are checked against the
host. The check uses the caller's own operands: with made-up ones, an index could be out of range,
or a loop never end.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hptio.errors import warn
from hptio.gpu import cuda
from hptio.gpu.codegen import (
    KERNEL_NAME,
    BoundOperand,
    StridedOperand,
    generate,
    is_supported,
    memory_of,
    table_registers,
)
from hptio.gpu.cuda import Gpu, KernelError
from hptio.runtime import _core
from hptio.runtime.lazy import require
from hptio.tensor import DType, Tensor
from hptio.tensor.cuda_tensor import CudaTensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.expression.compiler import Register, Routine, assemble
from hptio.tensor.expression.values import FLOAT_VALUED
from hptio.tensor.strided import contiguous_copy
from hptio.tuning import LaunchShape, tuned_value

#: A kernel is checked again when it meets more elements than before, up to this many.
_CHECKED_ELEMENTS = 3 * _core.BLOCK_ELEMENTS
_FROM_LIBRARY = FLOAT_VALUED - {"divide", "sqrt"}
_MAX_BLOCKS = 2**31 - 1
#: By device and source: on how many elements a kernel has agreed with the host. None if it failed.
CHECKED: dict[tuple[Any, str], int | None] = {}


def _is_exact(routine: Routine) -> bool:
    """Whether a GPU gives the host's bits. Its mathematical library differs slightly."""
    return not any(
        step.kernel.operation in _FROM_LIBRARY
        or (step.kernel.operation == "abs" and step.inputs[0].dtype.kind == "complex")
        for step in routine.instructions
    )


def _comparable(storage: Array, dtype: DType) -> Array:
    """The elements as integers or float64, with the parts of a complex number apart."""
    tensor = Tensor.from_storage(storage, dtype)
    if dtype.kind == "complex":
        return tensor.astype(DType.complex128).numpy().view(np.float64)
    return tensor.astype(DType.float64).numpy() if dtype.kind == "float" else storage


def are_close(found: Array, expected: Array, dtype: DType, exact: bool) -> bool:
    """Whether a GPU's results match the host's. Any two NaNs match."""
    a, b = _comparable(found, dtype), _comparable(expected, dtype)
    same = a == b
    if a.dtype.kind == "f":
        same = (same & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b))
        if not exact:
            # By the typical size too, since a difference of two values magnifies their errors.
            sizes = np.abs(b[np.isfinite(b)])
            scale = np.abs(b) + (np.median(sizes) if sizes.size else 0)
            tolerance = {8: 2**-2, 16: 2**-7}.get(dtype.bits, 2**-16)
            with np.errstate(invalid="ignore", over="ignore"):
                same |= np.isfinite(b) & (np.abs(a - b) <= tolerance * scale)
    # A last place may tip a comparison or a rounding, and so change a few results altogether.
    return bool(same.all() if exact else same.mean() >= 0.99)


def agrees_with_host(
    routine: Routine, operands: Mapping[Register, BoundOperand], shape: Shape, out: CudaTensor
) -> bool:
    """Whether the first, middle and last blocks of `out` are what the host computes."""
    count, length = math.prod(shape), _core.BLOCK_ELEMENTS
    last = (count - 1) // length
    blocks = np.unique([0, last // 2, last])
    positions = (blocks[:, None] * length + np.arange(length)).reshape(-1)
    positions = positions[positions < count]
    inputs = [
        each.fetch(shape, positions)
        if isinstance(each, StridedOperand)
        else contiguous_copy(each.storage)
        for each in operands.values()
    ]
    found = StridedOperand(out, 0, (1,)).fetch(
        (out.size,), blocks if routine.reduces else positions
    )
    expected = np.empty_like(found)
    assemble(routine).run([expected, *inputs], len(positions))
    return are_close(found, expected, out.dtype, _is_exact(routine))


class LaunchContext(NamedTuple):
    """Where a kernel is launched: the GPU, the stream, and the name of the GPU's model."""

    runtime: Gpu
    stream: int
    model: str


def launch_context(device: Any) -> LaunchContext:
    torch = require("torch", "torch")
    stream = torch.cuda.current_stream(device).cuda_stream
    return LaunchContext(cuda.gpu(device.index), stream, torch.cuda.get_device_name(device))


def _bind_operands(
    routine: Routine, tensors: Sequence[Tensor], shape: Shape, device: Any
) -> dict[Register, BoundOperand]:
    """Make each input's tensor an operand on the device. Single values may stay here."""
    operands: dict[Register, BoundOperand] = {}
    tables = table_registers(routine)
    for (register, source), tensor in zip(routine.inputs.items(), tensors, strict=True):
        if source.is_whole and register not in tables and not isinstance(tensor, CudaTensor):
            operands[register] = tensor
            continue
        on_device = CudaTensor.on_device(tensor, device)
        if not source.is_whole:
            operands[register] = StridedOperand.of(on_device, source, shape)
        else:
            operands[register] = on_device if on_device.data.is_contiguous() else on_device.copy()
    return operands


def _launch(routine: Routine, tensors: Sequence[Tensor], shape: Shape, out: CudaTensor) -> bool:
    """Launch the routine's kernel, and check it if need be. Returns False if it is unusable."""
    device, count = out.data.device, math.prod(shape)
    operands = _bind_operands(routine, tensors, shape, device)
    fault = (
        CudaTensor(out.data.new_zeros(1, dtype=DType.int32.torch))
        if table_registers(routine)
        else None
    )
    kernel = generate(routine, operands, shape, out, fault)
    checked = CHECKED.get((device, kernel.source), 0)
    if checked is None:
        return False
    held = [each.tensor if isinstance(each, StridedOperand) else each for each in operands.values()]
    touched = [each for each in (out, fault, *held) if isinstance(each, CudaTensor)]
    try:
        runtime, stream, model = launch_context(device)
        threads = tuned_value(LaunchShape(model, count))
        runtime.launch(
            kernel.source,
            KERNEL_NAME,
            (min(-(-kernel.threads // threads), _MAX_BLOCKS), threads),
            [np.void(np.array(kernel.words, np.int64).tobytes())],
            stream,
            list(map(memory_of, touched)),
        )
        if fault is not None and fault.data.item():
            raise IndexError("an index is out of range")
        if checked < min(count, _CHECKED_ELEMENTS):
            if not agrees_with_host(routine, operands, shape, out):
                raise KernelError("its results differ from the host's")
            CHECKED[device, kernel.source] = count
    except KernelError as error:
        CHECKED[device, kernel.source] = None
        warn(f"a kernel for {device} is not used, and the host does its work instead: {error}")
        return False
    return True


def run(routine: Routine, tensors: Sequence[Tensor], shape: Shape, out: CudaTensor) -> bool:
    """Fill the contiguous `out` from the inputs' tensors. Returns False if the host must do it."""
    if not math.prod(shape) or not is_supported(routine):
        return False
    done = _launch(routine, tensors, shape, out)
    if done and any(isinstance(each, CudaTensor) and each.is_foreign for each in tensors):
        # Wait for the kernel, since the owner may reuse that memory as soon as we return.
        out.as_integers.reshape(-1)[0].item()
    return done
