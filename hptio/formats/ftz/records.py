"""The container's fixed parts, and the names in a tensor's record."""

from typing import Any

from hptio.formats.common.raw import DenseTensor
from hptio.tensor import DType

MAGIC = b"FASTTENSOR"
#: The offset of the JSON follows the magic, in decimal digits.
OFFSET_DIGITS = 20
DATA_START = len(MAGIC) + OFFSET_DIGITS

DTYPES = {
    "bool": DType.bool,
    **{f"i{bits}": DType(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": DType(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": DType(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": DType.bfloat16,
    "c32": DType.complex64,
    "c64": DType.complex128,
}
ALGOS = {"NoCompression": "none", "Gzip": "gzip", "Deflate": "deflate", "Zlib": "zlib"}
SAVER_ALGO_KEY, STRUCT_ALGO_KEY = "compress_algo", "compression_algo"
#: Ours, and ignored by Hpt, which has no rank 0: the shape is () although the record says [1].
SCALAR_KEY = "hptio_scalar"
#: Ours too, in the first record or else at the top: the path and dtype of each half's field.
HALVES_KEY = "hptio_halves"
HALVES = ("float16", "bfloat16")

_FIELD_TYPES = {"shape": list, "size": int, "dtype": str, "endian": str, "indices": list}


class HptTensor(DenseTensor):
    """A tensor of an ftz file, with what Hpt's readers need to find again in a copy of it."""

    __slots__ = ("is_field", "type_name")

    #: Whether it is in the struct flavour.
    is_field: bool
    #: Rust tells `isize` from `i64`, and `DType` does not.
    type_name: str


def is_record(fields: dict[str, Any]) -> bool:
    """A struct's fields can have any of these names, so the types must agree as well."""
    return all(type(fields.get(key)) is cls for key, cls in _FIELD_TYPES.items()) and str in (
        type(fields.get(SAVER_ALGO_KEY)),
        type(fields.get(STRUCT_ALGO_KEY)),
    )
