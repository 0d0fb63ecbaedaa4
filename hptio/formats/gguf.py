"""Reads GGUF. The gguf package supplies the types and the dequantisation.

Its own reader is not used: it takes only paths, believes any count that a file declares, and makes
two arrays for each token of a vocabulary.
"""

import json
import math
import struct
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor, TensorMeta
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.stored import check_shape
from hptio.compress.codecs import BLOCKS
from hptio.errors import FormatError
from hptio.formats.common.raw import DenseTensor
from hptio.formats.common.reading import ReadOptions, check_size, errors_as_damage, file_checkpoint
from hptio.formats.common.sources import Cursor, Span
from hptio.formats.common.survey import survey
from hptio.runtime import limits
from hptio.runtime.lazy import np, require
from hptio.runtime.memory import Scratch
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source
from hptio.tensor.dtype import DType, Shape

_VERSIONS = (2, 3)
_PLAIN = {
    "BF16": DType.bfloat16,
    **{f"F{bits}": DType(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": DType(f"int{bits}") for bits in (8, 16, 32, 64)},
}


def _library() -> Any:
    return require("gguf", "gguf")


class _Blocks(DenseTensor):
    """The bytes of a quantised tensor's blocks."""

    __slots__ = ("expanded",)


class _QuantisedTensor(StoredTensor):
    """A quantised tensor that reads as float32. With a `refusal`, reading raises that instead."""

    __slots__ = ("_blocks", "_kind", "_refusal", "blocks")

    def __init__(self, blocks: Source, kind: Any, shape: Shape, refusal: str | None) -> None:
        self._blocks, self._kind, self._refusal = blocks, kind, refusal
        self.dtype, self.shape, self.framework = DType.float32, shape, None
        self.nbytes, self.blocks = self.dtype.nbytes(shape), None

    @property
    def meta(self) -> TensorMeta:
        return replace(super().meta, stored_bytes=self._blocks.size, algo=self._kind.name)

    @property
    def underlying(self) -> StoredTensor:
        return self.blocks or self

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        first, end = (at * self._blocks.size // self.nbytes for at in (start, start + size))
        return self._blocks.extents(first, end - first)

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        what = f"{self._blocks.name} is quantised as {self._kind.name}"
        if self._refusal:
            raise FormatError(f"{what}; {self._refusal}")
        elements, block_bytes = _library().GGML_QUANT_SIZES[self._kind]
        for at in range(0, len(out), MIB):
            target = np.frombuffer(out[at : at + MIB], np.float32)
            first, skipped = divmod((start + at) // target.itemsize, elements)
            count = -(-(skipped + target.size) // elements)
            blocks = self._blocks.read(first * block_bytes, count * block_bytes)
            try:
                with np.errstate(all="ignore"):
                    values = _library().dequantize(np.frombuffer(blocks, np.uint8), self._kind)
            except NotImplementedError as error:
                raise FormatError(f"{what}, which the gguf package cannot dequantise") from error
            target[:] = values[skipped : skipped + target.size]


def _quantised(
    data: Source, kind: Any, shape: Shape, refusal: str | None, is_native: bool
) -> StoredTensor:
    """Make a quantised tensor, linked to the bytes of its blocks."""
    tensor = _QuantisedTensor(data, kind, shape, refusal)
    tensor.blocks = blocks = _Blocks(data, 0, DType.uint8, (data.size,))
    is_known = is_native and kind.name in BLOCKS
    blocks.expanded = _QuantisedTensor(data, kind, shape, None) if is_known else None
    return tensor


class _Header:
    """Reads the fields at the start of a file, one after the other."""

    def __init__(self, source: Source) -> None:
        self.cursor = Cursor(source, when_long=lambda: survey("gguf", source, source.name))
        self._where = source.name
        encoded = self.cursor.read(8)[4:]
        self.big_endian = encoded.startswith(bytes(2))
        self._order = ">" if self.big_endian else "<"
        if (version := struct.unpack(f"{self._order}I", encoded)[0]) not in _VERSIONS:
            raise FormatError(f"{source.name} has GGUF version {version}; hptio reads 2 and 3")

    def number(self, code: str) -> int:
        code = self._order + code
        return int(struct.unpack(code, self.cursor.read(struct.calcsize(code)))[0])

    def string(self) -> str:
        return self.cursor.read(self.number("Q")).decode("utf-8", "surrogateescape")

    def _strings(self, count: int) -> list[str]:
        """Read many strings, as of a vocabulary. Those in the buffer are cut out in one loop."""
        found: list[str] = []
        length_at = struct.Struct(f"{self._order}Q").unpack_from
        while len(found) < count:
            found.append(self.string())
            data, at = self.cursor.ahead(), 0
            for _ in range(count - len(found)):
                if at + 8 > len(data) or (end := at + 8 + length_at(data, at)[0]) > len(data):
                    break
                found.append(data[at + 8 : end].decode("utf-8", "surrogateescape"))
                at = end
            self.cursor.position += at
        return found

    def count(self) -> int:
        """Read a count of items, and refuse it if even one byte each would not fit."""
        count = self.number("Q")
        check_size(self.cursor.source, self.cursor.position + count)
        limits.INDEX_BYTES.check(self.cursor.position + count, self._where)
        return count

    def value(self) -> Any:
        """Read a metadata value, with the number of its type before it."""
        return self._values(self.number("I"), 1, 0)[0]

    def _values(self, number: int, count: int, depth: int) -> list[Any]:
        limits.NESTING.check(depth, self._where)
        kind = _library().GGUFValueType(number)
        if kind.name == "STRING":
            return self._strings(count) if count > 1 else [self.string() for _ in range(count)]
        if kind.name == "ARRAY":
            return [self._values(self.number("I"), self.count(), depth + 1) for _ in range(count)]
        dtype = np.dtype(kind.name.lower()).newbyteorder(self._order)
        return list(np.frombuffer(self.cursor.read(count * dtype.itemsize), dtype).tolist())

    def tensor(self) -> tuple[str, Shape, Any, int]:
        """Read a tensor's name, shape, type and offset."""
        name, rank = self.string(), self.number("I")
        limits.RANK.check(rank, self._where)
        shape = tuple(self.number("Q") for _ in range(rank))[::-1]
        check_shape(shape, self._where)
        number = self.number("I")
        try:
            kind = _library().GGMLQuantizationType(number)
        except ValueError:
            raise FormatError(
                f"{self._where}: tensor {name!r} has the type {number}; upgrade the gguf package"
            ) from None
        return name, shape, kind, self.number("Q")


def _stored_bytes(shape: Shape, kind: Any) -> int:
    elements, block_bytes = _library().GGML_QUANT_SIZES[kind]
    if math.prod(shape[-1:]) % elements:
        raise ValueError(f"the rows of shape {shape} do not divide into blocks of {kind.name}")
    return int(math.prod(shape) // elements * block_bytes)


def _contents(source: Source, dequantize: bool) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """Give the tensors and the metadata fields, by name."""
    header = _Header(source)
    tensor_count, field_count = header.count(), header.count()
    limits.TENSORS.check(tensor_count, source.name)
    fields = {header.string(): header.value() for _ in range(field_count)}
    entries = [header.tensor() for _ in range(tensor_count)]
    alignment = fields.get("general.alignment", _library().GGUF_DEFAULT_ALIGNMENT)
    if (
        type(alignment) is not int
        or alignment < 1
        or (alignment % 8 and alignment.bit_count() != 1)
    ):
        raise ValueError("its alignment is neither a multiple of 8 nor a power of two")
    refusal = None
    if header.big_endian:
        refusal = "big-endian blocks cannot be dequantised"
    elif not dequantize:
        refusal = "`hptio convert --dequantize` gives it as float32"

    start = header.cursor.position + -header.cursor.position % alignment
    tensors: dict[str, StoredTensor] = {}
    sizes = []
    for name, shape, kind, offset in entries:
        size = _stored_bytes(shape, kind)
        sizes.append((offset, size))
        data = Span(source, start + offset, size, f"{source.name}: tensor {name!r}")
        tensors[name] = (
            DenseTensor(data, 0, _PLAIN[kind.name], shape, big_endian=header.big_endian)
            if kind.name in _PLAIN
            else _quantised(data, kind, shape, refusal, not header.big_endian)
        )
    if len(fields) != field_count or len(tensors) != tensor_count:
        raise ValueError("a name is repeated")
    end = 0
    for offset, size in sorted(sizes):
        if offset < end or offset % alignment:
            raise ValueError(f"the tensor at {offset:,} is unaligned, or overlaps another")
        end = offset + size
    check_size(source, start + end if end else 0)
    return tensors, fields


def recognises(source: Source, head: bytes) -> bool:
    return head.startswith(b"GGUF")


def read(source: Source, options: ReadOptions) -> Checkpoint:
    with errors_as_damage(source.name, "its header"):
        tensors, fields = _contents(source, options.dequantize)
    metadata = {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in fields.items()
    }
    return file_checkpoint(source, tensors, "gguf", metadata=metadata)
