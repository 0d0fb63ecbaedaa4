"""NumPy's codes for dtypes, as .npy headers, pickles and HDF5 give them.

This is a module of its own because importing it imports NumPy.
"""

import re

from hptio.tensor import DType

#: By code without the byte order, such as `f4`.
DTYPES = {dtype.storage.str[1:]: dtype for dtype in DType if dtype.storage.name == dtype}
#: By the name that NumPy or ml_dtypes gives them.
BY_NAME = {dtype.value: dtype for dtype in DType if dtype.kind != "packed"}

_TEXT_OR_TIME = re.compile(r"[<>|=]?[USMm]\d")


def dtype_of(descr: str) -> DType | None:
    """Give the dtype for a code such as `<f4`, or None if hptio has no such dtype."""
    return DTYPES.get(descr[1:] if descr.startswith(("<", ">", "|", "=")) else descr)


def is_text_or_time(descr: str) -> bool:
    """Tell whether a code is that of strings, dates or durations, which are never weights."""
    return bool(_TEXT_OR_TIME.match(descr))
