"""Reads and writes safetensors: the length of a JSON header, that header, and the tensors' bytes.

The header is held to the rules of the reference library. The data goes through hptio's own I/O.
"""

import json
import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.ranges import ByteRange, new_tuple
from hptio.checkpoint.stored import UnreadableTensor, check_shape
from hptio.checkpoint.virtual_file import VirtualFile
from hptio.errors import CorruptError, FormatError, HptioError
from hptio.formats.common.raw import RawTensor
from hptio.formats.common.reading import Omissions, ReadOptions, check_size, errors_as_damage
from hptio.formats.common.survey import survey
from hptio.formats.common.writing import Content, check_dtypes, validate_metadata, write_tensors
from hptio.formats.outline import flatten_with_outline
from hptio.runtime import limits
from hptio.runtime.workers import Workers
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import BytesSource, Source
from hptio.tensor.dtype import DType, Shape

LENGTH = struct.Struct("<Q")
METADATA_KEY = "__metadata__"

DTYPES = {dtype.safetensors: dtype for dtype in DType if dtype.safetensors}
_FIELDS = ("dtype", "shape", "data_offsets")


class Entry(NamedTuple):
    """A tensor in the header. Its offsets count from the end of the header."""

    start: int
    end: int
    dtype: DType
    shape: Shape


class Header(NamedTuple):
    """The tensors and metadata that a safetensors header lists."""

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
    return new_tuple(Entry, (start, end, DTYPES[dtype], tuple(shape)))


def _check_strictly(text: str) -> None:
    """Refuse JSON that Python's parser accepts and the reference library does not."""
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
    metadata = validate_metadata(None if stored is None else dict(stored.items()))
    limits.TENSORS.check(len(fields), where)
    entries = {name: _entry(name, value, where) for name, value in fields.items()}
    # The strict check is slow. A header without escapes or extra strings does not need it.
    strings = 5 * len(entries) + 2 * len(metadata) + (stored is not None)
    if b"\\" in text or text.count(b'"') != 2 * strings:
        _check_strictly(text.decode())
    return entries, metadata


def parse_header(text: bytes, where: str, *, any_metadata: bool = False) -> Header:
    """Parse and check a header.

    With `any_metadata`, a metadata value that is no string becomes its JSON text, and is not
    refused.
    """
    with errors_as_damage(where, "its header"):
        entries, metadata = _decode(text, where, any_metadata)
        # Checked here, because as keys of `sizes`, 1.0 and True would equal 1.
        if not {type(length) for entry in entries.values() for length in entry.shape} <= {int}:
            raise ValueError("a shape holds something other than integers")
        sizes: dict[tuple[DType, Shape], int] = {}
        position = 0
        order = sorted(entries, key=entries.__getitem__)
        for name in order:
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
    """Give the entries of tensors that lie end to end in this order."""
    entries, end = {}, 0
    for name in order:
        tensor, start = tensors[name], end
        end += tensor.nbytes
        entries[name] = new_tuple(Entry, (start, end, tensor.dtype, tensor.shape))
    return entries


def render_header(entries: dict[str, Entry], metadata: dict[str, str] | None) -> bytes:
    """Encode a header, padded to a multiple of 8 bytes."""
    fields: dict[str, Any] = {}
    if metadata is not None:
        fields[METADATA_KEY] = dict(sorted(metadata.items()))
    for name, (start, end, dtype, shape) in entries.items():
        fields[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(fields, ensure_ascii=False, check_circular=False, separators=(",", ":"))
    try:
        encoded = text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 30) : error.end + 10]
        raise FormatError(f"safetensors holds only valid Unicode, which {near!r} is not") from None
    return encoded + b" " * (-len(encoded) % 8)


def recognises(source: Source, head: bytes) -> bool:
    # The top bytes of the length are zero, which sets it apart from text.
    return head[5:8] == bytes(3) and head[LENGTH.size :].lstrip().startswith(b"{")


def read(source: Source, options: ReadOptions) -> Checkpoint:
    (length,) = LENGTH.unpack(source.read(0, LENGTH.size))
    data_start = LENGTH.size + length
    check_size(source, data_start)
    limits.INDEX_BYTES.check(length, source.name)
    text = source.read(LENGTH.size, length)
    entries, metadata, data_bytes, order = parse_header(text, source.name, any_metadata=True)
    tensors: dict[str, StoredTensor] = {
        name: RawTensor(source, data_start + start, dtype, shape, end - start)
        for name, (start, end, dtype, shape) in entries.items()
    }
    try:
        check_size(source, data_start + data_bytes, bound="")
    except CorruptError as cut:
        if not options.rescue:
            raise
        for name, (start, end, _, _) in entries.items():
            if start < end and data_start + end > source.size:
                tensors[name] = UnreadableTensor(str(cut))
    if metadata.get("znn_compressed_vectors", "{}") != "{}":
        raise FormatError(
            f"{source.name} holds ZipNN's compressed bytes, not weights; decompress it with ZipNN"
        )
    checkpoint = Checkpoint(
        tensors,
        format="safetensors",
        name=source.name,
        metadata=metadata,
        stored_bytes=source.size,
        flat=True,
        safetensors_header=text,
        close=source.close,
    )
    checkpoint.names_by_offset = order
    return Omissions(stray_bytes=max(source.size - data_start - data_bytes, 0)).attach_to(
        checkpoint
    )


def _original_layout(
    content: Content, tensors: dict[str, StoredTensor]
) -> tuple[bytes, list[str]] | None:
    """Give the header that the content came with, and its order of data, if it still fits."""
    if content.safetensors_header is None:
        return None
    if content.names_by_offset is not None:
        return content.safetensors_header, content.names_by_offset
    try:
        original = parse_header(content.safetensors_header, "")
    except HptioError:
        return None
    described = {name: (entry.dtype, entry.shape) for name, entry in original.entries.items()}
    found = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    if described != found or original.metadata != content.metadata:
        return None
    return content.safetensors_header, original.names_by_offset


def _new_layout(content: Content, tensors: dict[str, StoredTensor]) -> tuple[bytes, list[str]]:
    """Give a new header for the tensors, and the order of their data."""
    # With the widest elements first, every tensor is aligned although the format has no padding.
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.bits)
    entries = lay_out(tensors, order)
    metadata = content.metadata
    if any(tensor.framework == "torch" for tensor in tensors.values()):
        metadata = {"format": "pt", **metadata}  # transformers looks for it.
    return render_header({name: entries[name] for name in tensors}, metadata or None), order


def _check_with_library(path: str) -> None:
    """Have the safetensors library open a new file, before that replaces anything."""
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy", backend="pread"):
            pass
    except safetensors.SafetensorError as error:
        raise FormatError(
            f"the safetensors library refuses the file, so it was not saved: {error}"
        ) from error


def _head_and_tensors(content: Content) -> tuple[bytes, list[StoredTensor]]:
    """Give the bytes that come before the tensors, and the tensors in the order of their data."""
    content = flatten_with_outline(content, "safetensors")
    tensors = content.root
    check_dtypes(tensors, set(DTYPES.values()), "safetensors")
    if METADATA_KEY in tensors:
        raise FormatError(
            f"safetensors reserves the name {METADATA_KEY!r}. Rename it, or save as .hpt"
        )
    text, order = _original_layout(content, tensors) or _new_layout(content, tensors)
    limits.INDEX_BYTES.check(len(text), "the safetensors header")
    return LENGTH.pack(len(text)) + text, [tensors[name] for name in order]


def virtual_file(content: Content, name: str) -> VirtualFile:
    """Give the file that `write` would make, as a source that reads the tensors on demand."""
    head, tensors = _head_and_tensors(replace(content, allow="drop"))
    first = RawTensor(BytesSource(head), 0, DType.uint8, (len(head),), len(head))
    return VirtualFile((ByteRange(each, 0, each.nbytes) for each in [first, *tensors]), name)


def write(content: Content, sink: Sink, workers: Workers) -> None:
    head, tensors = _head_and_tensors(content)
    sink.write(head)
    write_tensors(tensors, sink, workers)
    if sink.preview:
        _check_with_library(sink.preview)
