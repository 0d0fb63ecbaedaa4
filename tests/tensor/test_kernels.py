"""Each vector kernel against the portable one. Declaring a kernel is what enrols it here."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hptio import DType
from hptio.runtime import _core
from hptio.tensor.expression.values import REDUCTIONS, all_kernels
from hptio.tensor.strided import empty
from tests.support import bits, noise

REFERENCES = {kernel[1:5]: kernel for kernel in all_kernels() if kernel.isa == "scalar"}
VECTORISED = [kernel for kernel in all_kernels() if kernel.isa != "scalar"]


def operand(dtype, size, rng):
    """Any bits, mixed with small whole numbers so that operands are often equal."""
    dtype = DType(dtype)
    small = rng.integers(0, 9, size).astype(np.float32).astype(dtype.numpy)
    return np.where(rng.random(size) < 0.5, noise((size,), dtype, rng.integers(999)), small).view(
        dtype.storage
    )


def run(kernel, inputs, size, offset, in_place):
    out = empty((size + 80,), kernel.out.storage)
    out[:] = 1
    in_place &= kernel.operation not in REDUCTIONS
    if in_place and kernel.inputs[0] == kernel.out and not kernel.scalars & 1:
        out[offset : offset + size] = inputs[0][:size]
        inputs = [out[offset:], *inputs[1:]]
    program = _core.Program(
        [(kernel.number, False, 0, range(1, len(inputs) + 1), 1, 1)], len(inputs) + 1
    )
    program.run([out[offset:], *inputs], size)
    if kernel.operation != "cast" and kernel.out.kind == "float":
        out[np.isnan(out)] = np.nan  # Which operand's payload survives is the processor's choice.
    return bits(out)


@pytest.mark.parametrize("operation", sorted({kernel.operation for kernel in VECTORISED}))
@settings(max_examples=25)
@given(
    size=st.integers(0, 100) | st.integers(1000, 2100),
    offset=st.integers(0, 33),
    in_place=st.booleans(),
    seed=st.integers(0, 99),
)
def test_kernels_match_the_portable_reference(operation, size, offset, in_place, seed):
    rng = np.random.default_rng(seed)
    for kernel in (kernel for kernel in VECTORISED if kernel.operation == operation):
        inputs = [operand(dtype, size + 2, rng)[1:] for dtype in kernel.inputs]
        assert run(kernel, inputs, size, offset, in_place) == run(
            REFERENCES[kernel[1:5]], inputs, size, offset, False
        ), kernel
