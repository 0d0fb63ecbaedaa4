"""Tables in the index are maps of binary columns."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from hptio.formats.hpt.nodes import expect
from hptio.tensor.dtype import Array


def column(values: Sequence[int], code: str) -> bytes:
    """`code` is that of the array module. The core runs on little-endian machines only."""
    return array(code, values).tobytes()


def columns(table: Any, **codes: str) -> list[Array]:
    found = [
        np.frombuffer(expect(table[name], bytes), f"<{code}").astype(np.int64)
        for name, code in codes.items()
    ]
    if len(set(map(len, found))) > 1:
        raise ValueError("columns differ in length")
    return found
