"""The header of an .npy file: a Python literal that gives dtype, order and shape."""

import ast
import re
from typing import NamedTuple

from hptio.checkpoint.stored import check_shape
from hptio.errors import FormatError
from hptio.formats.common.damage import parsing, read_exactly
from hptio.runtime import limits
from hptio.storage.source import Source
from hptio.tensor.dtype import DType, Shape

MAGIC = b"\x93NUMPY"
OBJECTS = "|O"

_ALIGNMENT = 64
_LENGTH_BYTES = {b"\1\0": 2, b"\2\0": 4, b"\3\0": 4}


class Header(NamedTuple):
    #: NumPy's description of the dtype, such as `<f4`.
    descr: str
    fortran_order: bool
    shape: Shape
    data_offset: int


def parse(source: Source) -> Header:
    with parsing(source.name, "its header"):
        start = read_exactly(source, 0, len(MAGIC) + 2)
        if not start.startswith(MAGIC):
            raise ValueError("it lacks the magic")
        if (width := _LENGTH_BYTES.get(start[-2:])) is None:
            raise FormatError(f"{source.name} has .npy version {start[-2]}; upgrade hptio")
        length = int.from_bytes(read_exactly(source, len(start), width), "little")
        limits.NPY_HEADER_BYTES.check(length, source.name)
        text = read_exactly(source, len(start) + width, length).decode("latin-1")
        if not text.endswith("\n"):
            raise ValueError("it does not end its line")
        try:
            # Python 2 put an L after long integers. Python warns of an unknown escape, quoting it;
            # only the names of fields, which are refused, can hold one.
            fields = ast.literal_eval(re.sub(r"(?<=\d)L\b|\\.", "", text))
        except (SyntaxError, MemoryError) as error:
            raise ValueError("it is no Python literal") from error
        check_shape(fields["shape"], source.name)
        if type(fields["fortran_order"]) is not bool:
            raise ValueError("fortran_order is no bool")
        data_offset = len(start) + width + length
        return Header(str(fields["descr"]), fields["fortran_order"], fields["shape"], data_offset)


def render(dtype: DType, shape: Shape) -> bytes:
    text = repr({"descr": dtype.storage.str, "fortran_order": False, "shape": shape}).encode()
    text += b" " * (-(len(MAGIC) + 5 + len(text)) % _ALIGNMENT) + b"\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text
