"""Packs a tree into the index, and unpacks it.

A value that msgpack has no type for becomes an array that starts with the name of its kind.
"""

import struct
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast, get_args

import msgpack

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import (
    DEFAULT_FACTORIES,
    DTYPE_FORMS,
    PATH_CLASSES,
    SCALARS,
    STANDARD_CLASSES,
    Node,
    Size,
    Tagged,
    TagKind,
    check_standard_parts,
    deque_node,
    maxlen_of,
    tensors_of,
)
from hptio.formats.common.tree_limits import check_keys
from hptio.runtime import limits
from hptio.tensor import DType

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_DICTS: dict[str, type] = {
    "dict": dict,
    "ordereddict": OrderedDict,
    "counter": Counter,
    "defaultdict": defaultdict,
}
# The kinds whose array has just the kind and one value.
_PAIRS = {"tensor", "int", "complex", *_SEQUENCES}
_KIND_OF = {cls: kind for kind, cls in (_SEQUENCES | _DICTS).items()}
_FACTORY_NAMES = {factory: name for name, factory in DEFAULT_FACTORIES.items()}
_TAG_KINDS = get_args(TagKind)
_COMPLEX = struct.Struct("<dd")


class UnknownIdError(Exception):
    """The index names a codec, a dtype or a feature that this release does not know."""


def expect_known(name: Any, among: Any, what: str) -> Any:
    """Return `name` if it is `among` the known ones, or raise `UnknownIdError`."""
    if name not in among:
        raise UnknownIdError(f"the {what} {name!r:.60}")
    return name


def packer() -> Callable[[Any], bytes]:
    """Make a `dumps` that is quicker for many small values. Use it on one thread at a time."""
    # File names can hold lone surrogates, and so can the strings that are made from them.
    return cast(Callable[[Any], bytes], msgpack.Packer(unicode_errors="surrogatepass").pack)


def dumps(value: Any) -> bytes:
    return packer()(value)


def loads(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")


def pack_tree(node: Node, numbers: Mapping[StoredTensor, int]) -> Any:
    """Turn a tree into values that msgpack can hold, with each tensor as its number."""
    if isinstance(node, StoredTensor):
        return "tensor", numbers[node]
    cls = type(node)
    if cls is int and not -(2**63) <= node < 2**64:
        return "int", node.to_bytes(node.bit_length() // 8 + 1, "little", signed=True)
    if cls in SCALARS:
        return node
    if cls is complex:
        return "complex", _COMPLEX.pack(node.real, node.imag)
    if cls is Size:
        # The format stores a torch.Size as a named tuple.
        fields = {str(axis): length for axis, length in enumerate(node)}
        return "namedtuple", Size.TAG, pack_tree(fields, numbers), ()
    if cls is Tagged:
        return node.kind, node.tag, pack_tree(node.value, numbers), node.bases
    items = [item if type(item) is str else pack_tree(item, numbers) for item in node]
    if not isinstance(node, dict):
        # The order of a set changes with the hash seed.
        return _KIND_OF[cls], sorted(items, key=dumps) if cls in (set, frozenset) else items
    if isinstance(node, defaultdict):
        extra: Any = _FACTORY_NAMES[node.default_factory]
    else:
        extra = None if cls is dict else pack_tree(getattr(node, "_metadata", None), numbers)
    values = [
        ("tensor", numbers[each]) if isinstance(each, StoredTensor) else pack_tree(each, numbers)
        for each in node.values()
    ]
    return _KIND_OF[cls], items, values, extra


def pack_flat(names: Sequence[str]) -> Any:
    """Give what `pack_tree` would for a flat dict whose tensors are numbered in order."""
    return "dict", names, [("tensor", number) for number in range(len(names))], None


def expect(value: Any, cls: type) -> Any:
    """Return `value` if its type is exactly `cls`, or raise `ValueError`."""
    if type(value) is not cls:
        raise ValueError(f"expected {cls.__name__}, found {type(value).__name__}")
    return value


def _checked(node: Tagged) -> Node:
    """Check that a tagged node's value suits its kind, and return the node that it stands for."""
    value = node.value
    if node.kind in ("record", "namedtuple"):
        if not set(map(type, expect(value, dict))) <= {str}:
            raise ValueError("expected strings for the names of fields")
        if node.tag == Size.TAG and node.kind == "namedtuple":
            return Size(expect(length, int) for length in value.values())
    elif node.kind == "deque":
        return deque_node(expect(value, list), maxlen_of(node))
    elif node.kind == "standard":
        check_standard_parts(
            expect_known(node.tag, STANDARD_CLASSES, "class"),
            _without_tensors(expect(value, tuple)),
        )
    elif node.kind == "enum":
        name, _ = expect(value, tuple)
        expect(name or "", str)
        _without_tensors(value)
    elif node.kind == "scalar":
        dtype = DType(expect_known(node.tag, DType.__members__, "dtype"))
        if len(expect(value, bytes)) * 8 != dtype.bits:
            raise ValueError(f"a scalar of {dtype} cannot have {len(value)} bytes")
    elif node.kind == "dtype":
        expect_known(node.tag, DTYPE_FORMS, "kind of dtype")
        dtype = DType(expect_known(value, DType.__members__, "dtype"))
        in_torch = node.tag == "torch" and dtype is DType.float4_e2m1fn_x2
        if dtype.kind == "packed" and node.tag != "hptio" and not in_torch:
            raise ValueError(f"{node.tag} has no {dtype}")
    elif node.kind == "path":
        expect_known(node.tag, PATH_CLASSES, "kind of path")
        expect(value, str)
    return node


def _without_tensors(node: Node) -> Node:
    if type(node) not in SCALARS and tensors_of(node):
        raise ValueError("expected a plain value, found a tensor")
    return node


@dataclass
class Unpacker:
    """Undoes `pack_tree`. A malformed tree raises `ValueError`, `TypeError` or `LookupError`."""

    #: The file's tensors, by the numbers that the tree has for them.
    tensors: Sequence[StoredTensor]
    #: The file's name, for errors.
    where: str

    def node(self, item: Any, depth: int = 0) -> Node:
        if type(item) is not tuple:
            if type(item) not in SCALARS:
                raise ValueError(f"expected a tree node, found a {type(item).__name__}")
            return item
        kind = item[0]
        if len(item) != 2 and kind in _PAIRS:
            raise ValueError(f"expected 2 parts in a node of the kind {kind}, found {len(item)}")
        if kind == "tensor":
            if item[1] < 0:
                raise ValueError("a tensor's number is negative")
            return self.tensors[item[1]]
        # An instance is a tagged node around a dict of its fields: two levels here, but one in the
        # object that it came from.
        limits.NESTING.check(depth // 2, self.where)
        depth += 1
        if kind in _DICTS:
            return self._dict(depth, *item)
        if kind in ("list", "tuple"):
            return _SEQUENCES[kind]([self.node(child, depth) for child in expect(item[1], tuple)])
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self._keys(item[1], depth))
        if kind == "int":
            return int.from_bytes(expect(item[1], bytes), "little", signed=True)
        if kind == "complex":
            return complex(*_COMPLEX.unpack(item[1]))
        expect_known(kind, _TAG_KINDS, "kind of tree node")
        _, tag, value, bases = item
        for base in expect(bases, tuple):
            expect(base, str)
        return _checked(Tagged(kind, expect(tag, str), self.node(value, depth), bases))

    def _keys(self, items: Any, depth: int) -> Sequence[Node]:
        if set(map(type, expect(items, tuple))) <= {str}:
            return cast(Sequence[Node], items)
        keys = [_without_tensors(self.node(key, depth)) for key in items]
        check_keys(keys, self.where)
        return keys

    def _dict(self, depth: int, kind: str, keys: Any, values: Any, extra: Any) -> Node:
        keys = self._keys(keys, depth)
        items = dict(
            zip(keys, [self.node(value, depth) for value in expect(values, tuple)], strict=True)
        )
        if len(items) != len(keys):
            raise ValueError("a key is repeated")
        if kind == "defaultdict":
            return defaultdict(
                DEFAULT_FACTORIES[expect_known(extra, DEFAULT_FACTORIES, "default factory")], items
            )
        result = items if kind == "dict" else _DICTS[kind](items)
        if kind == "ordereddict" and extra is not None:
            result._metadata = _without_tensors(self.node(extra, depth))  # type: ignore[union-attr]
        return result
