import json
import math
from functools import reduce
from operator import getitem
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, Tagged, is_flat
from hptio.errors import CorruptError, FormatError
from hptio.formats.common.bounds import check_tree
from hptio.formats.common.damage import check_size, parsing, read_exactly
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.parts import Bookmarks, Inflated, Joined, Span
from hptio.formats.common.survey import survey
from hptio.formats.ftz import records
from hptio.runtime import limits
from hptio.storage.source import Source
from hptio.tensor import DType

_IS_BIG = {"Little": False, "Native": False, "Big": True}


def _json_offset(source: Source) -> int:
    # For a value without tensors, Hpt writes the JSON alone.
    if source.read(0, len(records.MAGIC)) != records.MAGIC:
        return 0
    digits = read_exactly(source, len(records.MAGIC), records.OFFSET_DIGITS).strip()
    if not digits.isdigit():
        raise CorruptError(
            f"{source.name} was never finished: expected the offset of its index, found "
            f"{digits!r}. Save it again"
        )
    check_size(source, int(digits) + 1)
    return int(digits)


def _is_zlib(start: bytes) -> bool:
    return len(start) == 2 and start[0] & 0xF == 8 and int.from_bytes(start, "big") % 31 == 0


class _Records:
    """Turns the records among a document's objects into tensors."""

    def __init__(self, source: Source) -> None:
        self._source, self._bookmarks = source, Bookmarks()
        self._chunks: list[tuple[int, int]] = []
        self.checksums = True
        self.halves: list[Any] = []

    def __call__(self, fields: dict[str, Any]) -> Node:
        self.halves += fields.pop(records.HALVES_KEY, [])
        return self._tensor(fields) if records.is_record(fields) else fields

    def _dtype(self, name: str, size: int, nbytes: int) -> DType:
        name = name.lower()
        if name in ("isize", "usize"):
            name = name[0] + ("32" if size and nbytes == 4 * size else "64")
        if name not in records.DTYPES:
            raise FormatError(f"{self._source.name} has the dtype {name!r:.40}, which hptio lacks")
        return records.DTYPES[name]

    def _algo(self, record: dict[str, Any]) -> str:
        if records.SAVER_ALGO_KEY not in record:
            return records.ALGOS[record[records.STRUCT_ALGO_KEY]]
        algo = records.ALGOS[record[records.SAVER_ALGO_KEY]]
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
                raise ValueError("an uncompressed chunk has two lengths")
            parts.append(chunk if algo == "none" else Inflated(chunk, raw, algo, self._bookmarks))
        data = Joined(parts, source.name)
        dtype = self._dtype(record["dtype"], size, data.size)
        if record["size"] != size or data.size != dtype.nbytes(shape):
            raise ValueError("a tensor's shape, size and chunks disagree")
        in_order = zip(shape, record["strides"], Selection.everything(shape).strides, strict=True)
        if size and any(length > 1 and found != stride for length, found, stride in in_order):
            raise ValueError("a tensor's strides are not those of C order")
        self.checksums &= algo in ("gzip", "zlib")
        tensor = records.HptTensor(
            data,
            0,
            dtype,
            () if shape == (1,) and record.get(records.SCALAR_KEY) is True else shape,
            big_endian=_IS_BIG[record["endian"]],
            algo=algo,
            stored_bytes=sum(stored for _, _, stored, _ in indices),
        )
        tensor.is_field = records.STRUCT_ALGO_KEY in record
        tensor.type_name = record["dtype"].lower()
        return tensor

    def check_fill(self, start: int, end: int) -> None:
        """A damaged record can pass for a struct, but then its chunks belong to nothing."""
        for offset, stored in [*sorted(self._chunks), (end, 0)]:
            if offset != start:
                raise ValueError(f"expected a chunk at {start:,}, found one at {offset:,}")
            start += stored


def _restore_half(root: Node, path: list[Any], dtype: str) -> None:
    parent = reduce(getitem, path[:-1], root)
    if dtype not in records.HALVES or type(bits := parent[path[-1]]) is not int:
        raise ValueError("a field that is listed as a half is none")
    parent[path[-1]] = Tagged("scalar", dtype, bits.to_bytes(2, "little"))


def recognises(source: Source, head: bytes) -> bool:
    # A value without tensors is bare JSON, which only the name tells from a config.json.
    bare = source.name.lower().endswith(".ftz") and head.startswith((b"{", b"["))
    return bare or head.startswith(b"FASTTENSOR")


def read(source: Source, options: ReadOptions) -> Checkpoint:
    offset, tensors = _json_offset(source), _Records(source)
    limits.INDEX_BYTES.check(source.size - offset, source.name)
    with parsing(source.name, f"its index, from byte {offset:,} to its end at {source.size:,},"):
        survey("ftz", text := source.read(offset, source.size), source.name)
        # Hpt's saver does not escape control characters in names.
        root = json.loads(text.decode(), object_hook=tensors, strict=False)
        tensors.check_fill(records.DATA_START if offset else 0, offset)
        for path, dtype in tensors.halves:
            _restore_half(root, path, dtype)
    check_tree(root, source.name)
    return Checkpoint(
        root,
        format="ftz",
        name=source.name,
        stored_bytes=source.size,
        flat=is_flat(root),
        checksums=tensors.checksums and offset > records.DATA_START,
        close=source.close,
    )
