"""The table of dtypes, and the rules that promote operands to a common one."""

from __future__ import annotations

import math
from enum import StrEnum
from functools import cache, cached_property, reduce
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from hptio.runtime.lazy import np, require

if TYPE_CHECKING:
    Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
else:
    Array = Any
Shape: TypeAlias = tuple[int, ...]
Number: TypeAlias = bool | int | float | complex
#: A "packed" dtype has elements of less than a byte.
Kind: TypeAlias = Literal["bool", "int", "uint", "float", "complex", "packed"]


class DType(StrEnum):
    """An element type. `DType(x)` takes a name, or a dtype of NumPy, torch or JAX.

    Raises:
        ValueError: If hptio has no such type.

    Example:
        >>> hptio.DType(np.float16).bits, hptio.DType("bfloat16").numpy
        (16, dtype(bfloat16))
    """

    kind: Kind
    bits: int
    safetensors: str | None
    _stored: str

    def __new__(
        cls, name: Any, kind: Kind = "packed", bits: int = 0, stored: str = "", code: str = ""
    ) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        vars(member).update(kind=kind, bits=bits, _stored=stored, safetensors=code or None)
        return member

    # The name, the kind, the bits, NumPy's code for the storage, and the name in safetensors.
    bool = "bool", "bool", 8, "?", "BOOL"
    int8 = "int8", "int", 8, "i1", "I8"
    int16 = "int16", "int", 16, "i2", "I16"
    int32 = "int32", "int", 32, "i4", "I32"
    int64 = "int64", "int", 64, "i8", "I64"
    uint8 = "uint8", "uint", 8, "u1", "U8"
    uint16 = "uint16", "uint", 16, "u2", "U16"
    uint32 = "uint32", "uint", 32, "u4", "U32"
    uint64 = "uint64", "uint", 64, "u8", "U64"
    float16 = "float16", "float", 16, "f2", "F16"
    bfloat16 = "bfloat16", "float", 16, "u2", "BF16"
    float32 = "float32", "float", 32, "f4", "F32"
    float64 = "float64", "float", 64, "f8", "F64"
    complex64 = "complex64", "complex", 64, "c8", "C64"
    complex128 = "complex128", "complex", 128, "c16"
    float8_e4m3fn = "float8_e4m3fn", "float", 8, "u1", "F8_E4M3"
    float8_e4m3fnuz = "float8_e4m3fnuz", "float", 8, "u1", "F8_E4M3FNUZ"
    float8_e5m2 = "float8_e5m2", "float", 8, "u1", "F8_E5M2"
    float8_e5m2fnuz = "float8_e5m2fnuz", "float", 8, "u1", "F8_E5M2FNUZ"
    float8_e8m0fnu = "float8_e8m0fnu", "float", 8, "u1", "F8_E8M0"
    # ml_dtypes has unpacked types of the same names without the suffix.
    float4_e2m1fn_x2 = "float4_e2m1fn_x2", "packed", 4, "u1", "F4"
    float6_e2m3fn_x4 = "float6_e2m3fn_x4", "packed", 6, "u1", "F6_E2M3"
    float6_e3m2fn_x4 = "float6_e3m2fn_x4", "packed", 6, "u1", "F6_E3M2"

    @classmethod
    def _missing_(cls, value: Any) -> DType | None:
        if isinstance(value, str):
            name = value
        elif type(value).__module__ == "torch":
            name = str(value).removeprefix("torch.")
        elif isinstance(value, np.dtype | type):
            name = np.dtype(value).name
        else:
            return None
        if name not in cls.__members__:
            raise ValueError(f"hptio has no dtype {name!r}; it has {', '.join(cls)}")
        return cls[name]

    @cached_property
    def storage(self) -> np.dtype[Any]:
        """The NumPy dtype that holds the bits: the type itself, or an unsigned integer."""
        return np.dtype(self._stored)

    @cached_property
    def word(self) -> int:
        """The size in bytes of the unit that a change of byte order reverses."""
        return max(1, self.bits // 8) // (2 if self.kind == "complex" else 1)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.kind == "packed":
            raise TypeError(f"NumPy has no {self}; use hptio.Tensor")
        if self.storage.name == self:
            return self.storage
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self))
        return dtype

    @cached_property
    def torch(self) -> Any:
        dtype = getattr(require("torch", "torch"), self, None)
        if dtype is None:
            raise TypeError(f"torch has no {self}; use hptio.Tensor")
        return dtype

    def nbytes(self, shape: Shape) -> int:
        """The size of a tensor. Raises `ValueError` if it does not fill whole bytes."""
        nbytes, extra_bits = divmod(math.prod(shape) * self.bits, 8)
        if extra_bits:
            raise ValueError(f"{self} of shape {shape} does not fill whole bytes")
        return nbytes


_KIND_ORDER = {"bool": 0, "uint": 1, "int": 1, "float": 2, "complex": 3}
_NUMBER_DTYPES = {
    bool: DType.bool,
    int: DType.int64,
    float: DType.float32,
    complex: DType.complex64,
}


def check_numeric(*dtypes: DType) -> None:
    """Raise `TypeError` for a packed dtype."""
    for dtype in dtypes:
        if dtype.kind == "packed":
            raise TypeError(f"{dtype} is a packed dtype, which has no casts and no arithmetic")


def kind_order(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    check_numeric(dtype)
    return _KIND_ORDER[dtype.kind]


def compute_dtype(dtype: DType) -> DType:
    """The dtype in which this one's arithmetic is done: float32 for narrower floats."""
    return DType.float32 if dtype.kind == "float" and dtype.bits < 32 else dtype


@cache
def promote(a: DType, b: DType) -> DType:
    """The common dtype of two operands: torch's choice where it has one, and else NumPy's."""
    widened = [
        DType.float32 if each.kind == "float" and each.bits == 8 else each for each in (a, b)
    ]
    low, high = sorted(widened, key=kind_order)
    if low == high:
        return high
    if {low.kind, high.kind} == {"int", "uint"} and DType.uint64 in (low, high):
        raise TypeError(f"no integer dtype holds both {a} and {b}; cast one of them")
    wide_unsigned = low.kind == "uint" and low.bits > 8
    if kind_order(low) < 2 <= kind_order(high) and not (wide_unsigned and high.kind == "complex"):
        return high
    return DType(np.promote_types(compute_dtype(low).numpy, compute_dtype(high).numpy))


def result_type(dtypes: list[DType], numbers: list[Number]) -> DType:
    """The common dtype of tensors and Python numbers.

    A number counts only if it is of a higher kind than every tensor.
    """
    result = reduce(promote, dtypes, dtypes[0]) if dtypes else DType.bool
    for number in numbers:
        default = _NUMBER_DTYPES[type(number)]
        if kind_order(default) > kind_order(result):
            result = DType.complex128 if result is DType.float64 else default
    return result
