"""Reads the weights of an ONNX model: its graphs' initialisers, and its large constants.

The onnx package would load the whole model. So the protobuf fields are walked here, and the package
parses only the description of each tensor, whose values stay in the file.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.stored import check_shape
from hptio.errors import FormatError
from hptio.formats.common import survey
from hptio.formats.common.numpy_dtypes import BY_NAME
from hptio.formats.common.raw import DenseTensor
from hptio.formats.common.reading import (
    Omissions,
    ReadOptions,
    UnreadableError,
    check_size,
    damage_error,
    errors_as_damage,
    truncation_error,
)
from hptio.formats.common.sources import (
    CheckpointWithExternalData,
    ConcatSource,
    DerivedSource,
    ExternalFile,
    Span,
)
from hptio.runtime import limits
from hptio.runtime.lazy import require
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source
from hptio.tensor import DType

# protobuf's wire types.
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_READ_AHEAD = 16 << 10
# The most bytes that a tag and a varint take.
_LONGEST_PREFIX = 15


class _Field(NamedTuple):
    """A field of a protobuf message, and where it lies in the file."""

    number: int
    kind: int
    #: Where its tag starts, where its value does, and where it ends.
    tag: int
    start: int
    end: int


class _Protobuf:
    """Finds the fields of messages in a file, without reading their values."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._buffer, self._start = b"", 0
        self._fields = self._index_bytes = 0

    def _peek(self, offset: int, size: int) -> bytes:
        if not self._start <= offset <= self._start + len(self._buffer) - size:
            self._buffer = self.source.read(offset, max(size, _READ_AHEAD))
            self._start = offset
        return self._buffer[offset - self._start : offset - self._start + size]

    def read(self, start: int, end: int) -> bytes:
        self._index_bytes += end - start
        limits.INDEX_BYTES.check(self._index_bytes, self.source.name)
        return self._peek(start, end - start)

    def text(self, field: _Field) -> str:
        return self.read(field.start, field.end).decode()

    def _varint(self, offset: int, prefix: bytes, at: int) -> tuple[int, int]:
        """Decode the varint at `at` in `prefix`. Return it, and where it ends in `prefix`."""
        value = 0
        for count, byte in enumerate(prefix[at:]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, at + count + 1
        check_size(self.source, offset + len(prefix) + 1)
        raise ValueError("a varint is too long")

    def fields(self, start: int, end: int) -> Iterator[_Field]:
        """Yield the fields of the message that lies between two offsets."""
        while (tag := start) < end:
            if self._fields == survey.SHORT_BYTES // 8:
                survey.survey("onnx", self.source, self.source.name)
            self._fields += 1
            limits.PROTOBUF_FIELDS.check(self._fields, self.source.name)
            prefix = self._peek(tag, _LONGEST_PREFIX)
            key, at = self._varint(tag, prefix, 0)
            number, kind = divmod(key, 8)
            if kind == _SIZED:
                size, at = self._varint(tag, prefix, at)
            elif kind == _VARINT:
                size = self._varint(tag, prefix, at)[1] - at
            else:
                size = _FIXED_BYTES[kind]
            start = tag + at + size
            check_size(self.source, start)
            if start > end or not number:
                raise ValueError("a field reaches beyond its message, or has no number")
            yield _Field(number, kind, tag, tag + at, start)

    def inside(self, message: _Field) -> Iterator[_Field]:
        """Yield the fields of a nested message."""
        if message.kind != _SIZED:
            raise ValueError("expected a message, found a number")
        return self.fields(message.start, message.end)


_RAW = 9
# The other fields of a TensorProto that hold values, and whether each is a run of varints.
_TYPED = {4: False, 10: False, 5: True, 7: True, 11: True}
_STRINGS = 6
_BLOCK_BYTES = 256 << 10


def _onnx() -> Any:
    return require("onnx", "onnx")


def _parse_message(cls: Any, data: bytes) -> Any:
    try:
        return cls.FromString(data)
    except require("google.protobuf.message", "onnx").DecodeError as error:
        raise ValueError(error) from error


class _Varints(DerivedSource):
    """Packed varints, decoded to integers of a fixed width. ONNX stores float16 so too."""

    def __init__(self, stored: Source, width: int, count: int) -> None:
        self._source, self.name, self._width, self.size = stored, stored.name, width, width * count
        if not count <= stored.size <= 10 * count:
            raise ValueError("a tensor's shape and values disagree")

    @cached_property
    def _blocks(self) -> tuple[list[int], list[int]]:
        """The offset of each block, in the varints and in the decoded bytes."""
        stored, starts = [0], [0]
        while stored[-1] < self._source.size:
            block = np.frombuffer(self._source.read(stored[-1], _BLOCK_BYTES), np.uint8)
            if not len(ends := np.flatnonzero(block < 0x80)):
                break
            stored.append(stored[-1] + int(ends[-1]) + 1)
            starts.append(starts[-1] + len(ends) * self._width)
        if (stored[-1], starts[-1]) != (self._source.size, self.size):
            raise damage_error(self.name, "a tensor's shape and values disagree")
        return stored, starts

    def _read_some(self, offset: int, out: memoryview) -> int:
        stored, starts = self._blocks
        number = bisect_right(starts, offset) - 1
        data = self._source.read(stored[number], stored[number + 1] - stored[number])
        block = np.frombuffer(data, np.uint8)
        firsts = np.append(0, np.flatnonzero(block < 0x80)[:-1] + 1)
        shifts = np.arange(len(block)) - np.repeat(firsts, np.diff(firsts, append=len(block)))
        digits = (block & 0x7F).astype(np.uint64) << (7 * shifts).astype(np.uint64)
        values = np.add.reduceat(digits, firsts).astype(f"u{self._width}").tobytes()
        part = values[offset - starts[number] :][: len(out)]
        out[: len(part)] = part
        return len(part)

    def extents(self, offset: int, size: int) -> tuple[Extent, ...]:
        return ()


class _TensorReader:
    """Turns `TensorProto` messages into tensors, and notes the external files that they name."""

    def __init__(self, protobuf: _Protobuf) -> None:
        self._protobuf, self._where = protobuf, protobuf.source.name
        self.external: dict[str, ExternalFile] = {}

    def header(self, message: _Field) -> tuple[Any, list[_Field]]:
        """Parse a message without its values. Return it, and the fields that hold the values."""
        header, values = [], []
        for field in self._protobuf.inside(message):
            if field.number == _RAW or field.number in _TYPED:
                values.append(field)
            elif field.number != _STRINGS:
                header.append(self._protobuf.read(field.tag, field.end))
        return _parse_message(_onnx().TensorProto, b"".join(header)), values

    def tensor(self, key: str, header: Any, values: list[_Field]) -> StoredTensor:
        onnx, shape = _onnx(), tuple(header.dims)
        check_shape(shape, self._where)
        if header.data_type not in onnx.helper.get_all_tensor_dtypes():
            raise UnreadableError(f"a tensor of the type {header.data_type}; upgrade onnx")
        name = onnx.helper.tensor_dtype_to_np_dtype(header.data_type).name
        if name not in BY_NAME or header.HasField("segment"):
            raise UnreadableError(f"a tensor of {name}" if name not in BY_NAME else "a segment")
        dtype = BY_NAME[name]
        if header.data_location == header.EXTERNAL:
            data = self._external(key, header, dtype)
        else:
            data = self._inline(header, values, dtype, dtype.nbytes(shape))
        if data.size != dtype.nbytes(shape):
            raise ValueError(f"the shape and the bytes of {header.name!r:.200} disagree")
        return DenseTensor(data, 0, dtype, shape)

    def _inline(self, header: Any, values: list[_Field], dtype: DType, nbytes: int) -> Source:
        source, onnx = self._protobuf.source, _onnx()
        raw = [field for field in values if field.number == _RAW][-1:]
        typed = onnx.helper.tensor_dtype_to_field(header.data_type)
        number = header.DESCRIPTOR.fields_by_name[typed].number
        parts = [
            Span(source, field.start, field.end - field.start, self._where)
            for field in raw or values
            if field.number in (_RAW, number)
        ]
        data = parts[0] if len(parts) == 1 else ConcatSource(parts, self._where)
        if raw or not _TYPED[number]:
            return data
        return _Varints(data, dtype.word, nbytes // dtype.word)

    def _external(self, key: str, header: Any, dtype: DType) -> Source:
        shape = tuple(header.dims)
        nbytes = dtype.nbytes(shape)
        entries = {entry.key: entry.value for entry in header.external_data}
        location = entries["location"]
        offset, size = int(entries.get("offset") or 0), int(entries.get("length") or nbytes)
        if offset < 0 or type(location) is not str:
            raise ValueError("external data has a negative offset, or no location")
        file = self.external.setdefault(location, ExternalFile(location))
        file.size = max(file.size, offset + size)
        file.layout[key] = offset, dtype, shape
        return Span(file, offset, size, self._where)


# protobuf has no magic. A model starts with its IR version, and its producer or a later field.
_START = re.compile(rb"\x08[\1-\x1f](\x12(\0|[\1-\x7f][ -~])|[\x1a\x22\x28\x32\x3a\x42])")

# The numbers of fields, from onnx.proto.
_GRAPH, _OPSET, _METADATA, _TRAINING, _FUNCTION = 7, 8, 14, 20, 25
_NODE, _INITIALISER, _SPARSE_INITIALISER, _FUNCTION_NODE = 1, 5, 15, 7
_OUTPUT, _ATTRIBUTE, _DOMAIN = 2, 5, 7
_FLOATS = 7
_TENSORS, _GRAPHS, _SPARSE_TENSORS = (5, 10), (6, 11), (22, 23)
_VALUES, _INDICES, _DIMS = 1, 2, 3


class _Weights:
    """Walks a model's graphs, and collects their weights by name."""

    def __init__(self, protobuf: _Protobuf) -> None:
        self._protobuf, self._where = protobuf, protobuf.source.name
        self.tensors, self.omissions = _TensorReader(protobuf), Omissions()
        self.found: dict[str, StoredTensor] = {}

    def _key(self, name: str) -> str:
        """Make a name unique, since sibling graphs may use the same names."""
        return f"{name}#{len(self.found)}" if name in self.found else name

    def _add(self, name: str, tensor: StoredTensor) -> None:
        name = self._key(name)
        if self.found.setdefault(name, tensor) is not tensor:
            raise ValueError(f"the name {name!r:.200} is used twice")
        limits.TENSORS.check(len(self.found), self._where)

    def _dense(self, message: _Field, name: str | None = None, *, constant: bool = False) -> None:
        header, values = self.tensors.header(message)
        if name is None:
            name = header.name
        if type(name) is not str:
            raise ValueError(f"expected a tensor's name, found {type(name).__name__}")
        # Every exporter makes constants of shapes, axes and factors, and some of the weights too.
        non_weight_types = header.INT32, header.INT64, header.BOOL, header.STRING
        if constant and (header.data_type in non_weight_types or math.prod(header.dims[:64]) <= 1):
            return
        try:
            self._add(name, self.tensors.tensor(self._key(name), header, values))
        except UnreadableError as why:
            self.omissions.add(
                (name,), str(why), weights=header.data_type != header.STRING, data=True
            )

    def _sparse(self, message: _Field, name: str | None = None) -> None:
        """Add a sparse tensor as three dense ones: its indices, its values and its size."""
        fields = list(self._protobuf.inside(message))
        parts = {field.number: field for field in fields}
        name = name or str(self.tensors.header(parts[_VALUES])[0].name)
        self._dense(parts[_INDICES], f"{name}.indices")
        self._dense(parts[_VALUES], f"{name}.values")
        dims = b"".join(self._protobuf.read(f.tag, f.end) for f in fields if f.number == _DIMS)
        size = _parse_message(_onnx().SparseTensorProto, dims).dims
        self._add(f"{name}.size", MemoryTensor(np.array(size, np.int64), None))

    def graph(self, message: _Field, depth: int = 0) -> None:
        limits.NESTING.check(depth, self._where)
        for field in self._protobuf.inside(message):
            if field.number == _INITIALISER:
                self._dense(field)
            elif field.number == _SPARSE_INITIALISER:
                self._sparse(field)
            elif field.number == _NODE:
                self.node(field, depth)

    def node(self, message: _Field, depth: int = 0) -> None:
        """Collect the tensors and the subgraphs in a node's attributes."""
        protobuf, fields = self._protobuf, list(self._protobuf.inside(message))
        if not (attributes := [field for field in fields if field.number == _ATTRIBUTE]):
            return
        name = next((protobuf.text(field) for field in fields if field.number == _OUTPUT), "")
        is_classical = any(f.number == _DOMAIN and protobuf.text(f) == "ai.onnx.ml" for f in fields)
        for attribute in attributes:
            has_floats = False
            for field in protobuf.inside(attribute):
                has_floats |= field.number == _FLOATS
                if field.number in _TENSORS:
                    self._dense(field, name, constant=True)
                elif field.number in _SPARSE_TENSORS:
                    self._sparse(field, name)
                elif field.number in _GRAPHS:
                    self.graph(field, depth + 1)
            if has_floats and is_classical and (name,) not in self.omissions.weights:
                self.omissions.add((name,), "the parameters of an ai.onnx.ml node", weights=True)


def recognises(source: Source, head: bytes) -> bool:
    return bool(_START.match(head))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    protobuf, metadata = _Protobuf(source), {}
    weights = _Weights(protobuf)
    with errors_as_damage(source.name, "its protobuf"):
        fields = list(protobuf.fields(0, source.size))
        numbers = {field.number for field in fields}
        # Opsets follow the graph. Models before IR version 3 have none.
        if _GRAPH not in numbers or (_OPSET not in numbers and source.read(1, 1) >= b"\3"):
            raise truncation_error(source, "an ONNX graph and its opsets")
        for field in fields:
            if field.number == _GRAPH:
                weights.graph(field)
            elif field.number == _METADATA:
                entry = {part.number: protobuf.text(part) for part in protobuf.inside(field)}
                metadata[entry.get(1, "")] = entry.get(2, "")
            elif field.number in (_TRAINING, _FUNCTION):
                for part in protobuf.inside(field):
                    if field.number == _TRAINING and part.number in (1, 2):
                        weights.graph(part)
                    elif field.number == _FUNCTION and part.number == _FUNCTION_NODE:
                        weights.node(part)
    if not (weights.found or weights.omissions.weights):
        raise FormatError(f"{source.name} is an ONNX graph without weights")
    checkpoint = CheckpointWithExternalData(
        weights.found,
        format="onnx",
        name=source.name,
        metadata=metadata,
        stored_bytes=source.size,
        flat=True,
        close=source.close,
    )
    weights.omissions.attach_to(checkpoint)
    checkpoint.external = list(weights.tensors.external.values())
    return checkpoint
