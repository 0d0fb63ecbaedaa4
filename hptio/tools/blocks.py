"""A tensor's values, a block at a time, for measuring."""

from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import MIB, foresee
from hptio.runtime.scratch import Scratch
from hptio.storage.prefetch import Plan
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array

# A read covers whole chunks of any dtype. A block is short enough for NumPy to stay in the cache.
_READ, _BLOCK = MIB, 1 << 15


def _step(tensor: StoredTensor) -> int:
    return _READ * tensor.dtype.storage.itemsize


def foresee_short(tensors: Iterable[StoredTensor]) -> closing[Plan]:
    """Those that take one read are fetched together. `blocks` sees to the others."""
    return closing(foresee((t, 0, t.nbytes) for t in tensors if 0 < t.nbytes <= _step(t)))


def _reads(tensor: StoredTensor) -> Iterator[memoryview]:
    scratch, step = Scratch(), _step(tensor)
    with closing(foresee([(tensor, 0, tensor.nbytes)] if tensor.nbytes > step else [])):
        for start in range(0, tensor.nbytes, step):
            scratch.clear()
            yield tensor.view(start, min(step, tensor.nbytes - start), scratch)


def blocks(tensor: StoredTensor, *, raw: bool = False) -> Iterator[Array]:
    """Each is valid until the next. Floats that NumPy lacks come as float32, unless `raw`."""
    dtype = tensor.dtype
    for data in _reads(tensor):
        values = np.frombuffer(data, dtype.storage)
        if raw:
            yield values
            continue
        if dtype.kind == "float" and dtype.storage.kind != "f":
            values = Tensor.frombuffer(data, dtype, values.shape).astype(DType.float32).numpy()
        for first in range(0, values.size, _BLOCK):
            yield values[first : first + _BLOCK]
