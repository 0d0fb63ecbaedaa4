"""Nodes, as Python's own values where it has them."""

import struct
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass

import msgpack

from tests.support.plain.container import Tensor
from tests.support.plain.wire import require_known

COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS = {"dict": dict, "counter": Counter, "ordereddict": OrderedDict, "defaultdict": dict}
INSTANCES = (
    "record",
    "namedtuple",
    "enum",
    "custom",
    "scalar",
    "dtype",
    "path",
    "standard",
    "deque",
)
KINDS = ("tensor", "int", "complex", *COLLECTIONS, *MAPPINGS, *INSTANCES)
FACTORIES = {"": None} | {
    factory.__name__: factory
    for factory in (bool, int, float, str, list, tuple, set, dict, OrderedDict, Counter)
}


@dataclass(frozen=True)
class Instance:
    kind: str
    tag: str
    value: object
    bases: tuple = ()


def read_node(node, tensors, met):
    def read(node):
        return read_node(node, tensors, met)

    if not isinstance(node, list):
        assert node is None or isinstance(node, bool | int | float | str | bytes)
        met.add(("node", type(node)))
        return node
    kind, *parts = node
    require_known("kind of node", kind, KINDS)
    met.add(("node", kind))
    if kind in INSTANCES:
        tag, value, bases = parts
        return Instance(kind, tag, read(value), tuple(bases))
    if kind in MAPPINGS:
        keys, values, extra = parts
        mapping = MAPPINGS[kind](dict(zip(map(read, keys), map(read, values), strict=True)))
        if kind == "defaultdict":
            return defaultdict(FACTORIES[extra], mapping)
        if extra is not None:
            assert kind == "ordereddict"
            mapping._metadata = read(extra)
        return mapping
    (content,) = parts
    if kind == "tensor":
        return tensors[content]
    if kind == "int":
        return int.from_bytes(content, "little", signed=True)
    if kind == "complex":
        return complex(*struct.unpack("<2d", content))
    if kind in ("set", "frozenset"):
        packed = [msgpack.packb(item, unicode_errors="surrogatepass") for item in content]
        assert packed == sorted(packed)
    return COLLECTIONS[kind](map(read, content))


def named_tensors(value, path=()):
    """Pairs of a dotted name and a tensor."""
    if isinstance(value, Tensor):
        yield ".".join(map(str, path)), value
    elif isinstance(value, Instance):
        yield from named_tensors(value.value, path)
    elif isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if type(key) in (str, int):
                yield from named_tensors(child, (*path, key))
