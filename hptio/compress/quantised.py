"""The codec for GGUF blocks, given the weights that they were made of.

A chunk is any range of bytes in a run of blocks, of at most 1 MiB. `lead` bytes come before its
first whole block. `values` has the weights of just the whole blocks, in one of `SOURCE_DTYPES`.
"""

from typing import NamedTuple

from hptio.compress.codecs import DecodeError
from hptio.runtime import _core
from hptio.runtime.scratch import Scratch
from hptio.tensor import DType


class Block(NamedTuple):
    values: int
    nbytes: int


#: By GGUF's name for the type.
BLOCKS = {name: Block(values, nbytes) for name, values, nbytes in _core.block_types()}
#: In the order in which the core numbers them.
SOURCE_DTYPES = DType.bfloat16, DType.float16, DType.float32


def encode(
    kind: str, raw: memoryview, lead: int, values: memoryview, dtype: DType, scratch: Scratch
) -> memoryview:
    """Store what the values do not predict. Any bytes and values will do, but may not shrink."""
    room = scratch.peek(_core.quantised_bound(len(raw)))
    size = _core.encode_quantised(kind, raw, lead, values, SOURCE_DTYPES.index(dtype), room)
    return scratch.take(size)


def decode(
    kind: str, stored: memoryview, lead: int, values: memoryview, dtype: DType, out: memoryview
) -> None:
    """Fill `out` with the chunk. Wrong values may go unnoticed, so the caller checks a CRC."""
    try:
        _core.decode_quantised(kind, stored, lead, values, SOURCE_DTYPES.index(dtype), out)
    except (RuntimeError, ValueError) as error:
        raise DecodeError(str(error)) from error
