"""Tables in the index are maps of binary columns."""

from array import array
from collections.abc import Sequence
from typing import Any

from hptio.formats.hpt.nodes import expect
from hptio.runtime.lazy import np
from hptio.tensor.dtype import Array


def column(values: Sequence[int], code: str) -> bytes:
    """`code` is that of the array module. The core runs on little-endian machines only."""
    return array(code, values).tobytes()


def values_of(table: Any, **codes: str) -> "list[array[int]]":
    """Read these columns, which must be of one length."""
    found = [array(code, expect(table[name], bytes)) for name, code in codes.items()]
    if len(set(map(len, found))) > 1:
        raise ValueError("columns differ in length")
    return found


def columns(table: Any, **codes: str) -> list[Array]:
    """`values_of`, as int64 for arithmetic."""
    return [np.asarray(each).astype(np.int64) for each in values_of(table, **codes)]
