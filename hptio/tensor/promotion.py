"""The dtype that operands are brought to: torch's choice where it has one, else NumPy's."""

from functools import cache, reduce
from typing import TypeAlias

import numpy as np

from hptio.tensor.dtype import DType

Number: TypeAlias = bool | int | float | complex

_RANKS = {"bool": 0, "uint": 1, "int": 1, "float": 2, "complex": 3}
_DEFAULTS = {bool: DType.bool, int: DType.int64, float: DType.float32, complex: DType.complex64}


def check_numeric(*dtypes: DType) -> None:
    for dtype in dtypes:
        if dtype.kind == "packed":
            raise TypeError(f"{dtype} is opaque data, with no casts and no arithmetic")


def rank(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    check_numeric(dtype)
    return _RANKS[dtype.kind]


def computed_as(dtype: DType) -> DType:
    """The dtype in which the arithmetic of this one is done."""
    return DType.float32 if dtype.kind == "float" and dtype.bits < 32 else dtype


@cache
def promote(a: DType, b: DType) -> DType:
    low, high = sorted(
        (DType.float32 if d.kind == "float" and d.bits == 8 else d for d in (a, b)), key=rank
    )
    if low == high:
        return high
    if {low.kind, high.kind} == {"int", "uint"} and DType.uint64 in (low, high):
        raise TypeError(f"no integer dtype holds both {a} and {b}; cast one of them")
    wide_unsigned = low.kind == "uint" and low.bits > 8
    if rank(low) < 2 <= rank(high) and not (wide_unsigned and high.kind == "complex"):
        return high
    return DType(np.promote_types(computed_as(low).numpy, computed_as(high).numpy))


def result_type(dtypes: list[DType], numbers: list[Number]) -> DType:
    """A Python number counts only if it is of a higher kind than every tensor."""
    result = reduce(promote, dtypes, dtypes[0]) if dtypes else DType.bool
    for default in (_DEFAULTS[type(number)] for number in numbers):
        if rank(default) > rank(result):
            result = DType.complex128 if result is DType.float64 else default
    return result
