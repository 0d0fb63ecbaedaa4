"""A msgpack tree whose arrays are extension values. The msgpack package would hold them whole."""

import re
import struct
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, Path, Tagged, is_flat, tensors_of
from hptio.formats.common.bounds import check_tree
from hptio.formats.common.damage import parsing
from hptio.formats.common.dtypes import BY_NAME
from hptio.formats.common.omissions import NoArraysError, Omissions
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.parts import Cursor, Joined
from hptio.formats.common.raw import DenseTensor
from hptio.formats.common.survey import survey
from hptio.formats.flax.tokens import token
from hptio.runtime import limits
from hptio.storage.source import Source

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


class _UnknownError(Exception):
    pass


class _Tree:
    def __init__(self, source: Source) -> None:
        self.cursor = Cursor(source, when_long=lambda: survey("flax", source, source.name))
        self.omissions, self._where = Omissions(), source.name
        self._data: dict[StoredTensor, Source] = {}

    def _node(self, path: Path) -> Node:
        """Raises `_UnknownError`, but only once it is past the value."""
        limits.NESTING.check(len(path), self._where)
        kind, value = token(self.cursor)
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
        try:
            return self._node(path)
        except _UnknownError as unknown:
            self.omissions.add(path, str(unknown), weights=True)
            return None

    def _map(self, count: int, path: Path) -> Node:
        fields = {}
        for _ in range(count):
            if type(key := self.item((*path, "<key>"))) not in (str, int, bytes) or key in fields:
                raise ValueError("a key is repeated, or is no name or number")
            fields[key] = self.item((*path, key))
        return self._joined(fields) if _CHUNKED in fields else fields

    def _joined(self, fields: dict[Any, Any]) -> Node:
        """Flax cuts an array of over 1 GiB into flat chunks."""
        shape, chunks = (
            tuple(fields[name][str(at)] for at in range(len(fields[name])))
            for name in ("shape", "chunks")
        )
        if None in chunks:
            raise _UnknownError("an array of an unknown dtype")
        (dtype,) = {chunk.dtype for chunk in chunks}
        return self._tensor(
            Joined([self._data[each] for each in chunks], self._where), dtype, shape
        )

    def _tensor(self, data: Source, dtype: Any, shape: Any) -> StoredTensor:
        check_shape(shape, self._where)
        if dtype.nbytes(shape) != data.size:
            raise ValueError("an array's shape and bytes disagree")
        self._data[tensor := DenseTensor(data, 0, dtype, shape)] = data
        limits.TENSORS.check(len(self._data), self._where)
        return tensor

    def _next(self, expected: str) -> Any:
        kind, value = token(self.cursor)
        if kind != expected:
            raise ValueError("an array is no shape, dtype and bytes")
        return value

    def _extension(self, size: int) -> Node:
        cursor = self.cursor
        (code,) = struct.unpack("b", cursor.read(1))
        end = cursor.position + size
        if code not in (_ARRAY, _COMPLEX, _SCALAR):
            cursor.skip(size)
            raise _UnknownError(f"a value of the msgpack extension {code}")
        if self._next("list") != (2 if code == _COMPLEX else 3):
            raise ValueError("an array is no shape, dtype and bytes")
        if code == _COMPLEX:
            return complex(self._next("plain"), self._next("plain"))
        limits.RANK.check(rank := self._next("list"), self._where)
        shape = tuple(self._next("plain") for _ in range(rank))
        name, nbytes = cursor.read(self._next("text")).decode(), self._next("bytes")
        if cursor.position + nbytes != end:
            raise ValueError("an array does not fill its place")
        data = cursor.skip(nbytes)
        if name not in BY_NAME:
            raise _UnknownError(f"an array of {name:.40}")
        tensor = self._tensor(data, BY_NAME[name], shape)
        is_scalar = code == _SCALAR and not tensor.shape
        return Tagged("scalar", name, data.read(0, nbytes)) if is_scalar else tensor


def recognises(source: Source, head: bytes) -> bool:
    return bool(_START.match(head))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    tree = _Tree(source)
    with parsing(source.name, "its msgpack"):
        root = tree.item(())
        if stray := source.size - tree.cursor.position:
            raise ValueError(f"{stray:,} bytes follow its tree")
    check_tree(root, source.name)
    if not tensors_of(root):
        raise NoArraysError(f"{source.name} is msgpack, but holds no array that hptio reads")
    checkpoint = Checkpoint(
        root,
        format="flax",
        name=source.name,
        stored_bytes=source.size,
        flat=is_flat(root),
        close=source.close,
    )
    return tree.omissions.noted_in(checkpoint)
