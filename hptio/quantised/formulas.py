"""The arithmetic that schemes share, run by the tensor core in float32."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import ComputedTensor
from hptio.checkpoint.ranges import MIB
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array
from hptio.tensor.expression.running import Streaming
from hptio.tensor.expression.values import Value, constant, take

#: What the 16 codes of a 4-bit float stand for.
E2M1 = np.outer([1, -1], [0.0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).reshape(-1)


class _Expanded(ComputedTensor):
    __slots__ = ()

    @property
    def granule(self) -> int:
        """Transposed inputs are served from bands, so they need not be read whole."""
        whole = super().granule
        return whole if whole <= 8 * MIB else 8 * MIB


@lru_cache(64)
def _routine(
    formula: Callable[..., Value], dtypes: tuple[DType, ...], table: bytes, *numbers: float
) -> Streaming:
    def traced(*inputs: Value) -> Value:
        values = [each.astype(DType.float32) for each in inputs]
        if table:
            values[0] = take(constant(Tensor(np.frombuffer(table, np.float32).copy())), inputs[0])
        return formula(*values, *numbers)

    return Streaming(traced, dtypes)


def computed(
    formula: Callable[..., Value],
    tensors: Sequence[StoredTensor],
    *numbers: float,
    table: Array | None = None,
) -> StoredTensor:
    """`formula(*tensors, *numbers)`, where the first tensor's codes may index a `table`."""
    dtypes, entries = tuple(each.dtype for each in tensors), b"" if table is None else bytes(table)
    return _Expanded(_routine(formula, dtypes, entries, *numbers), tensors)


def scaled(codes: Value, scales: Value) -> Value:
    result: Value = codes * scales
    return result


def affine(codes: Value, scales: Value, zeros: Value | float) -> Value:
    result: Value = (codes - zeros) * scales
    return result
