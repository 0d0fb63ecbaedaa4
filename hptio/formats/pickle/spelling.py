"""How a pickle spells names, pairs, bytes and NumPy's dtypes."""

from typing import Any

from hptio.formats.common.dtypes import BY_NAME, dtype_of
from hptio.formats.pickle.blobs import Blob
from hptio.formats.pickle.unpickle import Call, Global
from hptio.tensor import DType

_DICTS = ("builtins.dict", "collections.OrderedDict")


class UnknownError(Exception):
    """An object that cannot be rebuilt, and what it is."""


def name_of(value: Any) -> str:
    return value.name if isinstance(value, Global | Call) else type(value).__name__


def pairs_of(call: Call) -> list[tuple[Any, Any]]:
    return list(zip(call.items[::2], call.items[1::2], strict=True))


def fields_of(state: Any) -> dict[str, Any] | None:
    """None unless it is a dict with names for keys, or the pair of an object with slots."""
    is_pair = type(state) is tuple and len(state) == 2 and state[1] is not None
    pairs: list[Any] = []
    for part in state[state[0] is None :] if is_pair else [state]:
        if not isinstance(part, Call) or part.name not in _DICTS:
            return None
        if part.args and type(part.args[0]) is not list:
            return None
        # Python 2 gave an OrderedDict its items as a list.
        pairs += (part.args[0] if part.args else []) + pairs_of(part)
    return dict(pairs) if all(type(name) is str for name, _ in pairs) else None


def binary(value: Any) -> tuple[bytes | str | Blob, str]:
    """The literal that stands for some bytes, and the encoding of its text.

    Before protocol 3, bytes are spelled as a call; in Python 2 they were strings.
    """
    if isinstance(value, Call) and value.name in ("builtins.bytes", "builtins.bytearray"):
        if len(value.args) < 2:
            return binary(value.args[0] if value.args else b"")
        value = Call("_codecs.encode", value.args)
    if isinstance(value, Call) and value.name == "_codecs.encode":
        text, encoding = value.args
        if encoding in ("latin1", "latin-1") and isinstance(text, str | Blob):
            return text, "latin-1"
    if type(value) not in (bytes, str, Blob):
        raise UnknownError(name_of(value))
    return value, "utf-8"


def bytes_in(value: Any) -> bytes:
    """Of a literal that is in memory."""
    content, encoding = binary(value)
    if isinstance(content, Blob):
        raise ValueError("a short value is long")
    return content.encode(encoding) if isinstance(content, str) else content


def dtype_code(value: Any) -> str:
    """Such as `f4`, or the name of one of ml_dtypes' classes."""
    is_dtype = isinstance(value, Call) and value.name == "numpy.dtype" and value.args
    code = value.args[0] if is_dtype else None
    return code[:8] if type(code) is str else name_of(code)


def numpy_dtype(value: Any) -> tuple[DType, bool]:
    """The dtype, and whether it is stored big-endian."""
    if not isinstance(value, Call) or value.name != "numpy.dtype":
        raise ValueError("a NumPy value has no dtype")
    code = dtype_code(value)
    if (dtype := dtype_of(code) or BY_NAME.get(code.rpartition(".")[2])) is None:
        raise UnknownError(f"NumPy data of the dtype {code!r}")
    return dtype, value.state[1] == ">"
