"""A `TensorProto` as a tensor, whose values stay in the file."""

from bisect import bisect_right
from functools import cached_property
from typing import Any

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.stored import check_shape
from hptio.formats.common.damage import damaged
from hptio.formats.common.dtypes import BY_NAME
from hptio.formats.common.external import ExternalFile
from hptio.formats.common.parts import Joined, Part, Span
from hptio.formats.common.raw import DenseTensor
from hptio.formats.onnx.wire import Field, Wire
from hptio.runtime.extras import require
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source
from hptio.tensor import DType

_RAW = 9
#: The other fields that hold values, and whether each is a run of varints.
_TYPED = {4: False, 10: False, 5: True, 7: True, 11: True}
_STRINGS = 6
_BLOCK_BYTES = 256 << 10


class UnreadableError(Exception):
    """Why a tensor is left out."""


def library() -> Any:
    return require("onnx", "onnx")


def parsed(cls: Any, data: bytes) -> Any:
    try:
        return cls.FromString(data)
    except require("google.protobuf.message", "onnx").DecodeError as error:
        raise ValueError(error) from error


class _Varints(Part):
    """Packed varints, as the integers of some width. float16 and its like are stored so too."""

    def __init__(self, stored: Source, width: int, count: int) -> None:
        self._source, self.name, self._width, self.size = stored, stored.name, width, width * count
        if not count <= stored.size <= 10 * count:
            raise ValueError("a tensor's shape and values disagree")

    @cached_property
    def _blocks(self) -> tuple[list[int], list[int]]:
        """Where each starts, as stored and as read."""
        stored, starts = [0], [0]
        while stored[-1] < self._source.size:
            block = np.frombuffer(self._source.read(stored[-1], _BLOCK_BYTES), np.uint8)
            if not len(ends := np.flatnonzero(block < 0x80)):
                break
            stored.append(stored[-1] + int(ends[-1]) + 1)
            starts.append(starts[-1] + len(ends) * self._width)
        if (stored[-1], starts[-1]) != (self._source.size, self.size):
            raise damaged(self.name, "a tensor's shape and values disagree")
        return stored, starts

    def _read_some(self, offset: int, out: memoryview) -> int:
        stored, starts = self._blocks
        number = bisect_right(starts, offset) - 1
        data = self._source.read(stored[number], stored[number + 1] - stored[number])
        block = np.frombuffer(data, np.uint8)
        firsts = np.append(0, np.flatnonzero(block < 0x80)[:-1] + 1)
        places = np.arange(len(block)) - np.repeat(firsts, np.diff(firsts, append=len(block)))
        digits = (block & 0x7F).astype(np.uint64) << (7 * places).astype(np.uint64)
        values = np.add.reduceat(digits, firsts).astype(f"u{self._width}").tobytes()
        part = values[offset - starts[number] :][: len(out)]
        out[: len(part)] = part
        return len(part)

    def extents(self, offset: int, size: int) -> tuple[Extent, ...]:
        return ()


class Tensors:
    def __init__(self, wire: Wire) -> None:
        self._wire, self._where = wire, wire.source.name
        self.external: dict[str, ExternalFile] = {}

    def header(self, message: Field) -> tuple[Any, list[Field]]:
        """The message without its values, and the fields that hold those."""
        header, values = [], []
        for field in self._wire.inside(message):
            if field.number == _RAW or field.number in _TYPED:
                values.append(field)
            elif field.number != _STRINGS:
                header.append(self._wire.read(field.tag, field.end))
        return parsed(library().TensorProto, b"".join(header)), values

    def tensor(self, key: str, header: Any, values: list[Field]) -> StoredTensor:
        onnx, shape = library(), tuple(header.dims)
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

    def _inline(self, header: Any, values: list[Field], dtype: DType, nbytes: int) -> Source:
        source, onnx = self._wire.source, library()
        raw = [field for field in values if field.number == _RAW][-1:]
        typed = onnx.helper.tensor_dtype_to_field(header.data_type)
        number = header.DESCRIPTOR.fields_by_name[typed].number
        parts = [
            Span(source, field.start, field.end - field.start, self._where)
            for field in raw or values
            if field.number in (_RAW, number)
        ]
        data = parts[0] if len(parts) == 1 else Joined(parts, self._where)
        if raw or not _TYPED[number]:
            return data
        return _Varints(data, dtype.word, nbytes // dtype.word)

    def _external(self, key: str, header: Any, dtype: DType) -> Source:
        nbytes = dtype.nbytes(shape := tuple(header.dims))
        entries = {entry.key: entry.value for entry in header.external_data}
        location = entries["location"]
        offset, size = int(entries.get("offset") or 0), int(entries.get("length") or nbytes)
        if offset < 0 or type(location) is not str:
            raise ValueError("external data has a negative offset, or no location")
        file = self.external.setdefault(location, ExternalFile(location))
        file.size = max(file.size, offset + size)
        file.layout[key] = offset, dtype, shape
        return Span(file, offset, size, self._where)
