"""Exchanging tensors by DLPack.

NumPy makes and owns the capsules. Dtypes that it lacks pass through it as unsigned integers.
"""

from typing import Any

from hptio.runtime import _core
from hptio.runtime.lazy import np
from hptio.tensor.dtype import Array, DType

# DLPack's type codes.
_UNSIGNED = 1
_CODES = {
    DType.bfloat16: 4,
    DType.float8_e4m3fn: 10,
    DType.float8_e4m3fnuz: 11,
    DType.float8_e5m2: 12,
    DType.float8_e5m2fnuz: 13,
    DType.float8_e8m0fnu: 14,
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def export(storage: Array, dtype: DType, *, copy: bool, **options: Any) -> Any:
    """A DLPack capsule of the storage, labelled with its true dtype."""
    if dtype.kind == "packed":
        raise BufferError(f"{dtype} is a packed dtype, which DLPack cannot describe")
    if copy:
        # NumPy flags the capsule only if it makes the copy itself, and does not swap bytes for it.
        storage = storage.astype(dtype.storage, copy=False)
    capsule = storage.__dlpack__(copy=copy, **options)
    if dtype in _CODES:
        _core.set_dlpack_code(capsule, _CODES[dtype])
    return capsule


class _AsIntegers:
    """Wraps a producer, and relabels a dtype that NumPy lacks as unsigned integers."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.dtype: DType | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        self.dtype = _DTYPES.get(_core.dlpack_code(capsule))
        if self.dtype:
            _core.set_dlpack_code(capsule, _UNSIGNED)
        return capsule


def unwrap(producer: Any) -> tuple[Array, DType, tuple[int, ...]]:
    """The storage, dtype and shape of a DLPack producer."""
    relabelled: Any = _AsIntegers(producer)
    storage = np.from_dlpack(relabelled)
    return storage, relabelled.dtype or DType(storage.dtype), storage.shape
