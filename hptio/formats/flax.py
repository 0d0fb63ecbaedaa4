"""Reads Flax's msgpack files: a tree whose arrays are extension values.

The msgpack package would read the arrays into memory, so the tokens are parsed here.
"""

import re
import struct
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, Path, Tagged, tensors_of
from hptio.formats.common.numpy_dtypes import BY_NAME
from hptio.formats.common.raw import DenseTensor
from hptio.formats.common.reading import (
    NoArraysError,
    Omissions,
    ReadOptions,
    UnreadableError,
    check_size,
    errors_as_damage,
    file_checkpoint,
)
from hptio.formats.common.sources import ConcatSource, Cursor
from hptio.formats.common.survey import survey
from hptio.formats.common.tree_limits import check_tree
from hptio.runtime import limits
from hptio.storage.source import Source

# By a token's first byte: its kind, and its value or length, or the struct that reads that.
_TOKENS: dict[int, tuple[str, Any]] = {
    **{byte % 256: ("plain", byte) for byte in range(-32, 128)},
    **{0x80 + count: ("map", count) for count in range(16)},
    **{0x90 + count: ("list", count) for count in range(16)},
    **{0xA0 + count: ("text", count) for count in range(32)},
    **{0xC0: ("plain", None), 0xC2: ("plain", False), 0xC3: ("plain", True)},
    **{0xD4 + power: ("extension", 1 << power) for power in range(5)},
    **{
        first + number: (kind, struct.Struct(f">{code}"))
        for kind, first, codes in (
            ("bytes", 0xC4, "BHI"),
            ("extension", 0xC7, "BHI"),
            ("plain", 0xCA, "fdBHIQbhiq"),
            ("text", 0xD9, "BHI"),
            ("list", 0xDC, "HI"),
            ("map", 0xDE, "HI"),
        )
        for number, code in enumerate(codes)
    },
}


def _token(cursor: Cursor) -> tuple[str, Any]:
    """Read a token. Return its kind, and its value or the length of what follows it."""
    kind, value = _TOKENS[cursor.read(1)[0]]
    if isinstance(value, struct.Struct):
        (value,) = value.unpack(cursor.read(value.size))
        if kind in ("list", "map"):
            check_size(cursor.source, cursor.position + value)
            limits.INDEX_BYTES.check(cursor.position - cursor.skipped + value, cursor.source.name)
    return kind, value


# Flax's codes for its extension types.
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"
_MAP = rb"(?:[\x81-\x8f]|\xde..|\xdf\0...)"
_EXTENSION = rb"(?:\xc7.|\xc8..|\xc9....|[\xd7\xd8])\x01\x93"
# msgpack has no magic. Flax writes a map with names or numbers for keys, or an array, or a list.
_START = re.compile(
    rb"[\x91-\x9f]*(?:%b(?:[\xa1-\xbf][ -~\xc2-\xf4]|\xd9.[ -~]|[\0\1][\x80-\x9f\xc7-\xc9\xd8])|%b)"
    % (_MAP, _EXTENSION),
    re.DOTALL,
)


class _TokenReader:
    """Builds the tree from the tokens, and leaves the arrays' bytes in the file."""

    def __init__(self, source: Source) -> None:
        self.cursor = Cursor(source, when_long=lambda: survey("flax", source, source.name))
        self.omissions, self._where = Omissions(), source.name
        self._data: dict[StoredTensor, Source] = {}

    def _node(self, path: Path) -> Node:
        """Read a value. Raises `UnreadableError` only after moving past it."""
        limits.NESTING.check(len(path), self._where)
        kind, value = _token(self.cursor)
        match kind:
            case "map":
                return self._map(value, path)
            case "list":
                return [self.item((*path, at)) for at in range(value)]
            case "text":
                return self.cursor.read(value).decode()
            case "bytes":
                return self.cursor.read(value)
            case "extension":
                return self._extension(value)
        return value

    def item(self, path: Path) -> Node:
        """Read a value, or leave it out and give None if it is unreadable."""
        try:
            return self._node(path)
        except UnreadableError as error:
            self.omissions.add(path, str(error), weights=True)
            return None

    def _map(self, count: int, path: Path) -> Node:
        fields = {}
        for _ in range(count):
            key = self.item((*path, "<key>"))
            if type(key) not in (str, int, bytes) or key in fields:
                raise ValueError("a key is repeated, or is no name or number")
            fields[key] = self.item((*path, key))
        return self._joined(fields) if _CHUNKED in fields else fields

    def _joined(self, fields: dict[Any, Any]) -> Node:
        """Join the flat chunks into which Flax cuts an array of over 1 GiB."""
        shape, chunks = (
            tuple(fields[name][str(at)] for at in range(len(fields[name])))
            for name in ("shape", "chunks")
        )
        if None in chunks:
            raise UnreadableError("an array of an unknown dtype")
        (dtype,) = {chunk.dtype for chunk in chunks}
        return self._tensor(
            ConcatSource([self._data[each] for each in chunks], self._where), dtype, shape
        )

    def _tensor(self, data: Source, dtype: Any, shape: Any) -> StoredTensor:
        check_shape(shape, self._where)
        if dtype.nbytes(shape) != data.size:
            raise ValueError("an array's shape and bytes disagree")
        tensor = DenseTensor(data, 0, dtype, shape)
        self._data[tensor] = data
        limits.TENSORS.check(len(self._data), self._where)
        return tensor

    def _next(self, expected: str) -> Any:
        """Read a token inside an extension value, which must be of the `expected` kind."""
        kind, value = _token(self.cursor)
        if kind != expected:
            raise ValueError(f"expected a {expected} token in an array, found a {kind} token")
        return value

    def _extension(self, size: int) -> Node:
        cursor = self.cursor
        (code,) = struct.unpack("b", cursor.read(1))
        end = cursor.position + size
        if code not in (_ARRAY, _COMPLEX, _SCALAR):
            cursor.skip(size)
            raise UnreadableError(f"a value of the msgpack extension {code}")
        if self._next("list") != (2 if code == _COMPLEX else 3):
            raise ValueError("expected an array's shape, dtype and bytes, found another count")
        if code == _COMPLEX:
            return complex(self._next("plain"), self._next("plain"))
        rank = self._next("list")
        limits.RANK.check(rank, self._where)
        shape = tuple(self._next("plain") for _ in range(rank))
        name, nbytes = cursor.read(self._next("text")).decode(), self._next("bytes")
        if cursor.position + nbytes != end:
            raise ValueError("an array does not end where its extension value does")
        data = cursor.skip(nbytes)
        if name not in BY_NAME:
            raise UnreadableError(f"an array of {name:.40}")
        tensor = self._tensor(data, BY_NAME[name], shape)
        is_scalar = code == _SCALAR and not tensor.shape
        return Tagged("scalar", name, data.read(0, nbytes)) if is_scalar else tensor


def recognises(source: Source, head: bytes) -> bool:
    return bool(_START.match(head))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    reader = _TokenReader(source)
    with errors_as_damage(source.name, "its msgpack"):
        root = reader.item(())
        if stray := source.size - reader.cursor.position:
            raise ValueError(f"{stray:,} bytes follow its tree")
    check_tree(root, source.name)
    if not tensors_of(root):
        raise NoArraysError(f"{source.name} is msgpack, but holds no array that hptio reads")
    return reader.omissions.attach_to(file_checkpoint(source, root, "flax"))
