"""The JSON header, held to the rules of the reference library."""

import json
import struct
from typing import Any, NamedTuple

from hptio.checkpoint.stored import check_shape
from hptio.errors import CorruptError, FormatError, HptioError
from hptio.formats.content import checked_metadata
from hptio.tensor.dtype import DType, Shape

LENGTH = struct.Struct("<Q")
METADATA_KEY = "__metadata__"

DTYPES = {dtype.safetensors: dtype for dtype in DType if dtype.safetensors}


class Entry(NamedTuple):
    start: int
    end: int
    dtype: DType
    shape: Shape


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]
    data_bytes: int

    def names_by_offset(self) -> list[str]:
        return sorted(self.entries, key=self.entries.__getitem__)


def _entry(name: str, fields: Any, where: str) -> Entry:
    if fields["dtype"] not in DTYPES:
        raise FormatError(
            f"{where}: tensor {name!r} has the dtype {fields['dtype']!r:.40}, which this release "
            "lacks; upgrade hptio"
        )
    start, end = fields["data_offsets"]
    if type(start) is not int or type(end) is not int or type(fields["shape"]) is not list:
        raise ValueError(f"tensor {name!r} has a malformed shape or offsets")
    return Entry(start, end, DTYPES[fields["dtype"]], tuple(fields["shape"]))


def parse(text: bytes, where: str) -> Header:
    try:
        fields = json.loads(text.decode())
        metadata = checked_metadata(fields.pop(METADATA_KEY, None))
        entries = {name: _entry(name, value, where) for name, value in fields.items()}
        sizes = dict.fromkeys([entry[2:] for entry in entries.values()], 0)
        for dtype, shape in sizes:
            check_shape(shape, where)
            sizes[dtype, shape] = dtype.nbytes(shape)
        # A set of shapes takes 1.0 and True for 1.
        if not {type(length) for entry in entries.values() for length in entry.shape} <= {int}:
            raise ValueError("a shape holds something other than integers")
        position = 0
        for name in sorted(entries, key=entries.__getitem__):
            start, end, dtype, shape = entries[name]
            if start != position or end - start != sizes[dtype, shape]:
                raise ValueError(
                    f"tensor {name!r} should take bytes {position} to "
                    f"{position + sizes[dtype, shape]}, not {start} to {end}"
                )
            position = end
    except HptioError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CorruptError(
            f"{where} is damaged: its header is malformed "
            f"({type(error).__name__}: {error!s:.300}). Restore it from another copy"
        ) from error
    return Header(entries, metadata, position)


def render(entries: dict[str, Entry], metadata: dict[str, str]) -> bytes:
    fields: dict[str, Any] = {METADATA_KEY: dict(sorted(metadata.items()))} if metadata else {}
    for name, (start, end, dtype, shape) in entries.items():
        fields[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
    try:
        encoded = text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 30) : error.end + 10]
        raise FormatError(f"safetensors holds only valid Unicode, which {near!r} is not") from None
    return encoded + b" " * (-len(encoded) % 8)
