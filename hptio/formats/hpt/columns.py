"""Tables in the index are maps of binary columns."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from hptio.formats.hpt.nodes import expect
from hptio.tensor.dtype import Array


def column(values: Sequence[int], code: str) -> bytes:
    """`code` is that of the struct module."""
    return struct.pack(f"<{len(values)}{code}", *values)


def columns(table: Any, **codes: str) -> list[Array]:
    found = [
        np.frombuffer(expect(table[name], bytes), f"<{code}").astype(np.int64)
        for name, code in codes.items()
    ]
    if len(set(map(len, found))) > 1:
        raise ValueError("columns differ in length")
    return found
