"""Reads and writes .ftz, the FASTTENSOR format of the Rust library Hpt.

A file has chunks of data, and then one JSON document, in which each tensor is an object called its
record. Hpt has two flavours: its saver writes a flat dict of tensors, and a struct writes any tree.
A dict of tensors is written in the saver flavour, unless it was read from a struct.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, Path, Tagged, dotted, is_flat, plain_key, to_plain
from hptio.errors import CorruptError, FormatError, refuse_unless, warn
from hptio.formats.common.raw import DenseTensor
from hptio.formats.common.reading import (
    ReadOptions,
    check_size,
    errors_as_damage,
    file_checkpoint,
    read_exactly,
)
from hptio.formats.common.sources import Bookmarks, ConcatSource, InflatedSource, Span
from hptio.formats.common.survey import survey
from hptio.formats.common.tree_limits import check_tree
from hptio.formats.common.writing import (
    Content,
    TensorStream,
    check_dtypes,
    compress_stream,
    refuse_metadata,
)
from hptio.runtime import limits
from hptio.runtime.workers import Workers
from hptio.storage.publish import temporaries
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import Source
from hptio.tensor import DType

MAGIC = b"FASTTENSOR"
#: The offset of the JSON follows the magic, in decimal digits.
OFFSET_DIGITS = 20
DATA_START = len(MAGIC) + OFFSET_DIGITS

DTYPES = {
    "bool": DType.bool,
    **{f"i{bits}": DType(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": DType(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": DType(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": DType.bfloat16,
    "c32": DType.complex64,
    "c64": DType.complex128,
}
ALGOS = {"NoCompression": "none", "Gzip": "gzip", "Deflate": "deflate", "Zlib": "zlib"}
SAVER_ALGO_KEY, STRUCT_ALGO_KEY = "compress_algo", "compression_algo"
#: hptio's own key, for a shape of (). Hpt has no rank 0, so the record says [1].
SCALAR_KEY = "hptio_scalar"
#: hptio's own key, in the first record or else at the top. Hpt stores a 16-bit float scalar as an
#: integer, so this lists the path and dtype of each.
HALVES_KEY = "hptio_halves"
HALVES = ("float16", "bfloat16")

_FIELD_TYPES = {"shape": list, "size": int, "dtype": str, "endian": str, "indices": list}


class _FtzTensor(DenseTensor):
    """A tensor of an ftz file, with the details that Hpt needs to read a copy of it."""

    __slots__ = ("is_field", "type_name")

    #: Whether it is in the struct flavour.
    is_field: bool
    #: Rust tells `isize` from `i64`, and `DType` does not.
    type_name: str


def _is_record(fields: dict[str, Any]) -> bool:
    """Tell whether a JSON object describes a tensor. A struct's fields can have the same names."""
    has_algo = str in (type(fields.get(SAVER_ALGO_KEY)), type(fields.get(STRUCT_ALGO_KEY)))
    return has_algo and all(type(fields.get(key)) is cls for key, cls in _FIELD_TYPES.items())


_IS_BIG = {"Little": False, "Native": False, "Big": True}


def _json_offset(source: Source) -> int:
    """Give the offset of the JSON document."""
    # For a value without tensors, Hpt writes the JSON alone.
    if source.read(0, len(MAGIC)) != MAGIC:
        return 0
    digits = read_exactly(source, len(MAGIC), OFFSET_DIGITS).strip()
    if not digits.isdigit():
        raise CorruptError(
            f"{source.name} was never finished: expected the offset of its index, found "
            f"{digits!r}. Save it again"
        )
    check_size(source, int(digits) + 1)
    return int(digits)


def _is_zlib(start: bytes) -> bool:
    return len(start) == 2 and start[0] & 0xF == 8 and int.from_bytes(start, "big") % 31 == 0


class _RecordReader:
    """The JSON parser's `object_hook`, which turns records into tensors."""

    def __init__(self, source: Source) -> None:
        self._source, self._bookmarks = source, Bookmarks()
        self._chunks: list[tuple[int, int]] = []
        self.checksums = True
        self.halves: list[Any] = []

    def __call__(self, fields: dict[str, Any]) -> Node:
        self.halves += fields.pop(HALVES_KEY, [])
        return self._tensor(fields) if _is_record(fields) else fields

    def _dtype(self, name: str, size: int, nbytes: int) -> DType:
        name = name.lower()
        if name in ("isize", "usize"):
            name = name[0] + ("32" if size and nbytes == 4 * size else "64")
        if name not in DTYPES:
            raise FormatError(f"{self._source.name} has the dtype {name!r:.40}, which hptio lacks")
        return DTYPES[name]

    def _algo(self, record: dict[str, Any]) -> str:
        if SAVER_ALGO_KEY not in record:
            return ALGOS[record[STRUCT_ALGO_KEY]]
        algo = ALGOS[record[SAVER_ALGO_KEY]]
        # The earliest saver wrote raw deflate data under the label Zlib.
        if algo == "zlib" and record["indices"]:
            return algo if _is_zlib(self._source.read(record["indices"][0][1], 2)) else "deflate"
        return algo

    def _tensor(self, record: dict[str, Any]) -> StoredTensor:
        source, shape, indices = self._source, tuple(record["shape"]), record["indices"]
        check_shape(shape, source.name)
        if any(type(number) is not int or number < 0 for entry in indices for number in entry):
            raise ValueError("a chunk's entry holds something other than natural numbers")
        size, algo = math.prod(shape), self._algo(record)
        parts: list[Source] = []
        for _, offset, stored, raw in indices:
            check_size(source, offset + stored)
            self._chunks.append((offset, stored))
            chunk = Span(source, offset, stored, f"{source.name}, in the chunk at {offset:,},")
            if algo == "none" and stored != raw:
                raise ValueError(f"an uncompressed chunk takes {stored:,} bytes for {raw:,}")
            parts.append(
                chunk if algo == "none" else InflatedSource(chunk, raw, algo, self._bookmarks)
            )
        data = ConcatSource(parts, source.name)
        dtype = self._dtype(record["dtype"], size, data.size)
        if record["size"] != size or data.size != dtype.nbytes(shape):
            raise ValueError("a tensor's shape, size and chunks disagree")
        in_order = zip(shape, record["strides"], Selection.everything(shape).strides, strict=True)
        if size and any(length > 1 and found != stride for length, found, stride in in_order):
            raise ValueError("a tensor's strides are not those of C order")
        self.checksums &= algo in ("gzip", "zlib")
        tensor = _FtzTensor(
            data,
            0,
            dtype,
            () if shape == (1,) and record.get(SCALAR_KEY) is True else shape,
            big_endian=_IS_BIG[record["endian"]],
            algo=algo,
            stored_bytes=sum(stored for _, _, stored, _ in indices),
        )
        tensor.is_field = STRUCT_ALGO_KEY in record
        tensor.type_name = record["dtype"].lower()
        return tensor

    def check_no_gaps(self, start: int, end: int) -> None:
        """Check that the chunks fill the data, which they do not if a record is damaged."""
        for offset, stored in [*sorted(self._chunks), (end, 0)]:
            if offset != start:
                raise ValueError(f"expected a chunk at {start:,}, found one at {offset:,}")
            start += stored


def _restore_half(root: Node, path: list[Any], dtype: str) -> None:
    """Turn the integer at `path` back into the 16-bit float whose bits it has."""
    parent = reduce(getitem, path[:-1], root)
    if dtype not in HALVES or type(bits := parent[path[-1]]) is not int:
        raise ValueError("a field that is listed as a 16-bit float holds something else")
    parent[path[-1]] = Tagged("scalar", dtype, bits.to_bytes(2, "little"))


def recognises(source: Source, head: bytes) -> bool:
    # A value without tensors is bare JSON, which only the name tells from a config.json.
    bare = source.name.lower().endswith(".ftz") and head.startswith((b"{", b"["))
    return bare or head.startswith(b"FASTTENSOR")


def read(source: Source, options: ReadOptions) -> Checkpoint:
    offset, tensors = _json_offset(source), _RecordReader(source)
    limits.INDEX_BYTES.check(source.size - offset, source.name)
    with errors_as_damage(
        source.name, f"its index, from byte {offset:,} to its end at {source.size:,},"
    ):
        text = source.read(offset, source.size)
        survey("ftz", text, source.name)
        # Hpt's saver does not escape control characters in names.
        root = json.loads(text.decode(), object_hook=tensors, strict=False)
        tensors.check_no_gaps(DATA_START if offset else 0, offset)
        for path, dtype in tensors.halves:
            _restore_half(root, path, dtype)
    check_tree(root, source.name)
    return file_checkpoint(source, root, "ftz", checksums=tensors.checksums and offset > DATA_START)


_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALGO_NAMES = {algo: name for name, algo in ALGOS.items()}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class _Entry:
    """A tensor at one of its paths. Its record is complete once the chunks are written."""

    tensor: StoredTensor
    algo: str
    level: int
    record: dict[str, Any]


@dataclass
class _Document:
    """Turns a tree into JSON values, and notes what JSON or Hpt cannot hold."""

    content: Content
    saver: bool
    entries: list[_Entry] = field(default_factory=list)
    nulled: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    halves: list[tuple[Path, str]] = field(default_factory=list)

    def value(self, node: Node, path: Path) -> Any:
        if isinstance(node, StoredTensor):
            return self._record(node, path)
        if isinstance(node, Tagged):
            return self.value(self._untagged(node, path), path)
        if isinstance(node, dict):
            return self._object(node, path)
        if isinstance(node, list | tuple):
            return [self.value(item, (*path, index)) for index, item in enumerate(node)]
        if (
            node is None
            or (isinstance(node, int) and -(2**63) <= node < 2**64)
            or (isinstance(node, float) and math.isfinite(node))
            or (isinstance(node, str) and not _SURROGATE.search(node))
        ):
            return node
        self.nulled.append(repr(dotted(path)))
        return None

    def _untagged(self, node: Tagged, path: Path) -> Node:
        if node.kind == "scalar" and node.tag in HALVES:
            self.halves.append((path, node.tag))
            return int.from_bytes(node.value, "little")
        if node.kind == "scalar":
            return to_plain(node).item()
        if node.kind in ("dtype", "path", "standard"):
            self.changed.append(f"{dotted(path)!r} as a string")
        if node.kind == "standard":
            return str(to_plain(node))
        return node.value[1] if node.kind == "enum" else node.value

    def _object(self, node: dict[Any, Node], path: Path) -> dict[str, Any]:
        fields = {}
        for key, child in node.items():
            name = str(plain_key(key))
            where = repr(dotted((*path, name)))
            if name in fields or _SURROGATE.search(name):
                raise FormatError(f"ftz cannot hold {where}: it is repeated, or no valid Unicode")
            if type(key) is not str:
                self.changed.append(f"the key of {where} as a string")
            fields[name] = self.value(child, (*path, name))
        if _is_record(fields):
            raise FormatError(f"ftz cannot hold {dotted(path)!r}: it would be taken for a tensor")
        return fields

    def _record(self, tensor: StoredTensor, path: Path) -> dict[str, Any]:
        algo, level, _ = self.content.settings.get(tensor, self.content.default)
        algo = algo if algo in _ALGO_NAMES else "none"
        shape = tensor.shape or (1,)
        type_name = _DTYPE_NAMES[tensor.dtype]
        if isinstance(tensor, _FtzTensor):
            type_name = tensor.type_name
        record: dict[str, Any] = {
            "begin": 0,
            **({"name": path[0]} if self.saver else {}),
            "shape": shape,
            "strides": Selection.everything(shape).strides,
            "size": math.prod(shape),
            "dtype": type_name,
            SAVER_ALGO_KEY if self.saver else STRUCT_ALGO_KEY: _ALGO_NAMES[algo],
            "endian": "Little",
            "indices": [],
            **({"sizeof": tensor.dtype.storage.itemsize} if self.saver else {"phantom": None}),
            **({} if tensor.shape else {SCALAR_KEY: True}),
        }
        if (not tensor.nbytes) if self.saver else tensor.dtype.kind == "bool":
            self.unreadable.append(repr(dotted(path)))
        self.entries.append(_Entry(tensor, algo, level, record))
        return record

    def mark_halves(self, root: Any) -> None:
        """List the 16-bit float scalars under a key of an object, where Hpt ignores it."""
        if not self.halves:
            return
        holder = self.entries[0].record if self.entries else root
        if not isinstance(holder, dict):
            raise FormatError("ftz cannot tell these halves from integers; put them in a dict")
        holder[HALVES_KEY] = self.halves

    def report(self) -> None:
        """Refuse or warn of all that was lost or changed."""
        if names := ", ".join(self.nulled):
            problem = f"ftz holds only what JSON does, and has only null for {names}"
            refuse_unless("drop", self.content.allow, problem, "Write .hpt", FormatError)
        if self.changed:
            warn(
                f"ftz holds only what JSON does (.hpt holds all); stored {', '.join(self.changed)}"
            )
        if self.unreadable:
            what = "empty tensors in a flat file" if self.saver else "bool tensors in a struct"
            warn(f"Hpt cannot load {what}, though hptio can: {', '.join(self.unreadable)}")


def _is_struct(root: dict[str, StoredTensor]) -> bool:
    """Tell whether these were the fields of a struct, and still have valid field names."""
    stored = (tensor.underlying for tensor in root.values())
    are_fields = all(isinstance(each, _FtzTensor) and each.is_field for each in stored)
    return bool(root) and are_fields and all(map(str.isidentifier, root))


def _chunks(tensor: StoredTensor) -> Iterator[tuple[int, int]]:
    """Yield the first row and the size in bytes of each chunk. Only the last may be shorter."""
    if not tensor.nbytes:
        yield 0, 0
        return
    row = tensor.dtype.nbytes(tensor.shape[-1:])
    step = max(MIB // row, 1) * row
    for start in range(0, tensor.nbytes, step):
        yield start // row, min(step, tensor.nbytes - start)


def _write_chunks(entries: list[_Entry], sink: Sink, workers: Workers) -> None:
    feed = TensorStream([entry.tensor for entry in entries], workers)
    shift = DATA_START - sink.position
    for entry in entries:
        entry.record["begin"] = sink.position + shift
        for first_row, size in _chunks(entry.tensor):
            start = sink.position
            for part in compress_stream(feed.take(size), entry.algo, entry.level):
                sink.write(part)
            entry.record["indices"].append((first_row, start + shift, sink.position - start, size))


def _preamble(data_bytes: int) -> bytes:
    return MAGIC + f"{DATA_START + data_bytes:>{OFFSET_DIGITS}}".encode()


def write(content: Content, sink: Sink, workers: Workers) -> None:
    check_dtypes(content.root, _DTYPE_NAMES, "ftz")
    refuse_metadata(content, "ftz")
    document = _Document(content, saver=is_flat(content.root) and not _is_struct(content.root))
    root, entries = document.value(content.root, ()), document.entries
    document.mark_halves(root)
    document.report()
    if all(entry.algo == "none" for entry in entries):
        sink.write(_preamble(sum(entry.tensor.nbytes for entry in entries)))
        _write_chunks(entries, sink, workers)
    else:
        # The file starts with the length of its data, so compressed chunks wait in a spool.
        with temporaries.spool(sink.folder) as spool:
            _write_chunks(entries, Sink(spool), workers)
            sink.write(_preamble(spool.tell()))
            spool.seek(0)
            while data := spool.read(MIB):
                sink.write(data)
    index = json.dumps(root, ensure_ascii=False, separators=(",", ":")).encode()
    limits.INDEX_BYTES.check(len(index), "the ftz index")
    sink.write(index)
