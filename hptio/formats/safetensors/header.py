"""The JSON header, held to the rules of the reference library."""

import json
import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hptio.checkpoint.ranges import new_record
from hptio.checkpoint.stored import StoredTensor, check_shape
from hptio.errors import FormatError
from hptio.formats.common.content import checked_metadata
from hptio.formats.common.damage import parsing
from hptio.formats.common.survey import survey
from hptio.runtime import limits
from hptio.tensor.dtype import DType, Shape

LENGTH = struct.Struct("<Q")
METADATA_KEY = "__metadata__"

DTYPES = {dtype.safetensors: dtype for dtype in DType if dtype.safetensors}
_FIELDS = ("dtype", "shape", "data_offsets")


class Entry(NamedTuple):
    start: int
    end: int
    dtype: DType
    shape: Shape


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]
    data_bytes: int
    names_by_offset: list[str]


def _entry(name: str, fields: Any, where: str) -> Entry:
    dtype, shape, (start, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
    if type(dtype) is str and dtype not in DTYPES:
        raise FormatError(
            f"{where}: tensor {name!r} has the dtype {dtype!r:.40}, which this release lacks; "
            "upgrade hptio"
        )
    if type(start) is not int or type(end) is not int or type(shape) is not list:
        raise ValueError(f"tensor {name!r} has a malformed shape or offsets")
    return new_record(Entry, (start, end, DTYPES[dtype], tuple(shape)))


def _check_strictly(text: str) -> None:
    """For what Python's parser passes and the library's does not."""
    pairs = json.loads(text, object_pairs_hook=tuple)
    # Fails on NaN and the infinities, and on half of a surrogate pair.
    json.dumps(pairs, ensure_ascii=False, allow_nan=False).encode()
    keys = [key for key, _ in pairs if key == METADATA_KEY]
    entries = ([key for key, _ in value] for name, value in pairs if name != METADATA_KEY)
    if len(keys) > 1 or any(each.count(field) > 1 for each in entries for field in _FIELDS):
        raise ValueError("a key is repeated")


def _repeated_name(text: bytes) -> str | None:
    uses = Counter(name for name, _ in json.loads(text, object_pairs_hook=tuple))
    return next((name for name, count in uses.items() if count > 1), None)


def _decode(text: bytes, where: str, any_metadata: bool) -> tuple[dict[str, Entry], dict[str, str]]:
    survey("safetensors", text, where)
    fields = json.loads(text.decode())
    stored = fields.pop(METADATA_KEY, None)
    if any_metadata and stored is not None:
        stored = {k: v if type(v) is str else json.dumps(v) for k, v in stored.items()}
    metadata = checked_metadata(None if stored is None else dict(stored.items()))
    limits.TENSORS.check(len(fields), where)
    entries = {name: _entry(name, value, where) for name, value in fields.items()}
    # Most headers have no escape, and no string but those that were just taken from them.
    strings = 5 * len(entries) + 2 * len(metadata) + (stored is not None)
    if b"\\" in text or text.count(b'"') != 2 * strings:
        _check_strictly(text.decode())
    return entries, metadata


def parse(text: bytes, where: str, *, any_metadata: bool = False) -> Header:
    """With `any_metadata`, a value that the library would refuse becomes its JSON."""
    with parsing(where, "its header"):
        entries, metadata = _decode(text, where, any_metadata)
        # A dict of shapes takes 1.0 and True for 1.
        if not {type(length) for entry in entries.values() for length in entry.shape} <= {int}:
            raise ValueError("a shape holds something other than integers")
        sizes: dict[tuple[DType, Shape], int] = {}
        position = 0
        for name in (order := sorted(entries, key=entries.__getitem__)):
            start, end, dtype, shape = entries[name]
            if (size := sizes.get((dtype, shape))) is None:
                check_shape(shape, where)
                size = sizes[dtype, shape] = dtype.nbytes(shape)
            if start > position and (twice := _repeated_name(text)) is not None:
                raise FormatError(f"{where} gives the name {twice!r:.200} more than once")
            if start != position or end - start != size:
                raise ValueError(
                    f"tensor {name!r} should take bytes {position} to {position + size}, "
                    f"not {start} to {end}"
                )
            position = end
    return Header(entries, metadata, position, order)


def lay_out(tensors: Mapping[str, StoredTensor], order: Iterable[str]) -> dict[str, Entry]:
    """The entries of tensors that lie end to end in this order."""
    entries, end = {}, 0
    for name in order:
        tensor, start = tensors[name], end
        end += tensor.nbytes
        entries[name] = new_record(Entry, (start, end, tensor.dtype, tensor.shape))
    return entries


def render(entries: dict[str, Entry], metadata: dict[str, str] | None) -> bytes:
    fields: dict[str, Any] = (
        {} if metadata is None else {METADATA_KEY: dict(sorted(metadata.items()))}
    )
    for name, (start, end, dtype, shape) in entries.items():
        fields[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(fields, ensure_ascii=False, check_circular=False, separators=(",", ":"))
    try:
        encoded = text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 30) : error.end + 10]
        raise FormatError(f"safetensors holds only valid Unicode, which {near!r} is not") from None
    return encoded + b" " * (-len(encoded) % 8)
