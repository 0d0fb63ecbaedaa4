"""A kernel's output against the host's, on a few blocks of the caller's own operands.

Made-up operands would not do: an index could be out of range, or a loop never end.
"""

import math
from collections.abc import Mapping

import numpy as np

from hptio.gpu.computing.layout import Column
from hptio.gpu.computing.source import Bound
from hptio.runtime import _core
from hptio.tensor import DType, Tensor
from hptio.tensor.cuda_tensor import CudaTensor
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.expression.compiler import Register, Routine, assemble
from hptio.tensor.expression.values import FLOAT_VALUED
from hptio.tensor.strided import contiguous_copy

#: A kernel is checked again when it meets more elements than before, up to this many.
ENOUGH_ELEMENTS = 3 * _core.BLOCK_ELEMENTS
_FROM_LIBRARY = FLOAT_VALUED - {"divide", "sqrt"}


def _is_exact(routine: Routine) -> bool:
    """CUDA's mathematical functions differ from the host's in the last places."""
    return not any(
        step.kernel.operation in _FROM_LIBRARY
        or (step.kernel.operation == "abs" and step.inputs[0].dtype.kind == "complex")
        for step in routine.instructions
    )


def _numbers(storage: Array, dtype: DType) -> Array:
    """With the parts of a complex number apart."""
    tensor = Tensor.from_storage(storage, dtype)
    if dtype.kind == "complex":
        return tensor.astype(DType.complex128).numpy().view(np.float64)
    return tensor.astype(DType.float64).numpy() if dtype.kind == "float" else storage


def alike(found: Array, expected: Array, dtype: DType, exact: bool) -> bool:
    """The sign and payload of a NaN are the processor's choice."""
    a, b = _numbers(found, dtype), _numbers(expected, dtype)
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


def agrees(
    routine: Routine, operands: Mapping[Register, Bound], shape: Shape, out: CudaTensor
) -> bool:
    count, length = math.prod(shape), _core.BLOCK_ELEMENTS
    last = (count - 1) // length
    blocks = np.unique([0, last // 2, last])
    places = (blocks[:, None] * length + np.arange(length)).reshape(-1)
    places = places[places < count]
    inputs = [
        each.fetch(shape, places) if isinstance(each, Column) else contiguous_copy(each.storage)
        for each in operands.values()
    ]
    found = Column(out, 0, (1,)).fetch((out.size,), blocks if routine.reduces else places)
    expected = np.empty_like(found)
    assemble(routine).run([expected, *inputs], len(places))
    return alike(found, expected, out.dtype, _is_exact(routine))
