"""NumPy's codes for dtypes, as .npy headers, pickles and HDF5 give them."""

import re

from hptio.tensor import DType

#: Without the byte order.
DTYPES = {dtype.storage.str[1:]: dtype for dtype in DType if dtype.storage.name == dtype}
#: As NumPy and ml_dtypes call them.
BY_NAME = {dtype.value: dtype for dtype in DType if dtype.kind != "packed"}

_TEXT_OR_TIME = re.compile(r"[<>|=]?[USMm]\d")


def dtype_of(descr: str) -> DType | None:
    return DTYPES.get(descr[1:] if descr.startswith(("<", ">", "|", "=")) else descr)


def is_text_or_time(descr: str) -> bool:
    """Any other array that cannot be read may hold weights."""
    return bool(_TEXT_OR_TIME.match(descr))
