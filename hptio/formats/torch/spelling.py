"""How a pickle spells names, pairs, bytes and NumPy's dtypes."""

from typing import Any

import numpy as np

from hptio.formats.npy.header import dtype_of
from hptio.formats.torch.unpickle import Call, Global
from hptio.tensor import DType


class UnknownError(Exception):
    """An object that cannot be rebuilt, and what it is."""


def name_of(value: Any) -> str:
    return value.name if isinstance(value, Global | Call) else type(value).__name__


def pairs_of(call: Call) -> list[tuple[Any, Any]]:
    return list(zip(call.items[::2], call.items[1::2], strict=True))


def bytes_in(value: Any) -> bytes:
    """Before protocol 3, bytes are spelled as a call; in Python 2 they were strings."""
    if isinstance(value, Call) and value.name in ("builtins.bytes", "builtins.bytearray"):
        if len(value.args) < 2:
            return bytes_in(value.args[0]) if value.args else b""
        value = Call("_codecs.encode", value.args)
    if isinstance(value, Call) and value.name == "_codecs.encode":
        text, encoding = value.args
        if encoding in ("latin1", "latin-1"):
            return str.encode(text, "latin-1")
    if type(value) not in (bytes, str):
        raise UnknownError(name_of(value))
    return value.encode() if isinstance(value, str) else bytes(value)


def numpy_dtype(value: Any) -> tuple[DType, np.dtype[Any]]:
    """The dtype, and how its elements are stored."""
    if not isinstance(value, Call) or value.name != "numpy.dtype":
        raise ValueError("a NumPy value has no dtype")
    code = value.args[0]
    if type(code) is not str or (dtype := dtype_of(code[:8])) is None:
        raise UnknownError("NumPy data that is no numbers")
    return dtype, dtype.storage.newbyteorder(">" if value.state[1] == ">" else "<")
