"""A tensor's values, a block at a time, for measuring."""

from collections.abc import Iterator

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import MIB
from hptio.runtime.scratch import Scratch
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array

# A read covers whole chunks of any dtype. A block is short enough for NumPy to stay in the cache.
_READ, _BLOCK = MIB, 1 << 15


def blocks(tensor: StoredTensor, *, raw: bool = False) -> Iterator[Array]:
    """Each is valid until the next. Floats that NumPy lacks come as float32, unless `raw`."""
    scratch, dtype = Scratch(), tensor.dtype
    step = _READ * dtype.storage.itemsize
    for start in range(0, tensor.nbytes, step):
        scratch.clear()
        data = tensor.view(start, min(step, tensor.nbytes - start), scratch)
        values = np.frombuffer(data, dtype.storage)
        if raw:
            yield values
            continue
        if dtype.kind == "float" and dtype.storage.kind != "f":
            values = Tensor.frombuffer(data, dtype, values.shape).astype(DType.float32).numpy()
        for first in range(0, values.size, _BLOCK):
            yield values[first : first + _BLOCK]
