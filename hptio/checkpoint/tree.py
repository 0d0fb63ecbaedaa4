"""The tree of a checkpoint: plain values, containers, `Tagged` values and `StoredTensor`s.

A tensor that stands at several places is one object. No walk here is a closure that calls itself:
that is a reference cycle, which would keep gigabytes alive until the collector next runs.
"""

import pathlib
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias, TypeVar

from hptio.checkpoint.standard import STANDARD
from hptio.checkpoint.stored import StoredTensor
from hptio.errors import SchemaError
from hptio.runtime.lazy import np
from hptio.tensor import DType

Node: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]
T = TypeVar("T")
TagKind: TypeAlias = Literal[
    "record", "namedtuple", "custom", "enum", "scalar", "dtype", "path", "standard", "deque"
]

#: The plain values that msgpack has too.
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
# A file chooses among these by name, and can name nothing else.
DEFAULT_FACTORIES: dict[str, Any] = {
    "": None,
    **{
        cls.__name__: cls
        for cls in (bool, int, float, str, list, tuple, set, dict, OrderedDict, Counter)
    },
}
PATH_CLASSES: dict[str, type[pathlib.PurePath]] = {
    "local": pathlib.Path,
    "posix": pathlib.PurePosixPath,
    "windows": pathlib.PureWindowsPath,
}
DTYPE_FORMS: dict[str, Callable[[DType], Any]] = {
    "hptio": lambda dtype: dtype,
    "numpy": lambda dtype: dtype.numpy,
    "numpy type": lambda dtype: dtype.numpy.type,
    "torch": lambda dtype: dtype.torch,
}
#: The tags of the records that are instances of these. No other class's name has a dot.
NAMESPACES: dict[str, type] = {
    "argparse.Namespace": Namespace,
    "types.SimpleNamespace": SimpleNamespace,
}


class Size(tuple[int, ...]):
    """A `torch.Size`, which for all but `plain` and the writers is just a tuple."""

    __slots__ = ()
    TAG = "torch.Size"


@dataclass(eq=False, slots=True)  # A frozen one would take three times as long to make.
class Tagged:
    """An instance of a class, as plain data and the name of what it was.

    | kind | tag | value |
    |---|---|---|
    | record, namedtuple | class name | fields by name |
    | custom | registered tag | what its `encode` gave |
    | enum | class name | (member name or None, member value) |
    | scalar | dtype name | little-endian bytes |
    | dtype | key of `DTYPE_FORMS` | dtype name |
    | path | key of `PATH_CLASSES` | text |
    | standard | key of `STANDARD` | its parts |
    | deque | `maxlen` in decimal, or empty | list of the items |
    """

    kind: TagKind
    tag: str
    value: Node
    #: The names of a record's base classes, nearest first.
    bases: tuple[str, ...] = ()

    @property
    def has_children(self) -> bool:
        return self.kind in ("record", "namedtuple", "custom", "deque")

    @property
    def standard_class(self) -> type | None:
        """For a container that comes back as its own class without being told which."""
        if self.kind == "record":
            return NAMESPACES.get(self.tag)
        return deque if self.kind == "deque" else None


def deque_node(items: list[Node], maxlen: int | None) -> Tagged:
    """Raises `ValueError` if the two do not fit."""
    if maxlen is not None and not (type(maxlen) is int and len(items) <= maxlen <= sys.maxsize):
        raise ValueError("a deque has a wrong maxlen")
    return Tagged("deque", "" if maxlen is None else str(maxlen), items)


def maxlen_of(node: Tagged) -> int | None:
    return int(node.tag) if node.tag else None


def like(model: dict[Any, Any], items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A dict of the model's class, with its default factory or its torch `_metadata`."""
    if type(model) is dict:
        return dict(items)
    result = defaultdict(model.default_factory) if isinstance(model, defaultdict) else type(model)()
    # Counter's own update would count the items.
    (OrderedDict if isinstance(result, OrderedDict) else dict).update(result, items)
    if hasattr(model, "_metadata"):
        result._metadata = plain(model._metadata)  # type: ignore[attr-defined]
    return result


def plain_key(node: Node, custom: Callable[[str, Any], Any] | None = None) -> Any:
    """Like `plain`, but hashable: a record is the tuple of its values."""
    if isinstance(node, Tagged):
        if node.kind == "custom" and custom:
            value = plain(node, custom=custom)
            return value if isinstance(value, Hashable) else plain_key(node)
        if node.kind == "enum":
            return plain_key(node.value[1], custom)
        return plain_key(node.value, custom) if node.has_children else plain(node)
    if isinstance(node, dict | list | tuple | set | frozenset):
        items = (
            plain_key(item, custom) for item in (node.values() if isinstance(node, dict) else node)
        )
        return frozenset(items) if isinstance(node, set | frozenset) else tuple(items)
    return node


def _same(value: Any) -> Any:
    return value


def _untagged(tag: str, value: Any) -> Any:
    return value


def plain(
    node: Node,
    tensor: Callable[[StoredTensor], Any] = _same,
    custom: Callable[[str, Any], Any] = _untagged,
) -> Any:
    """The tree as ordinary Python values: records as dicts, and enum members as their values."""
    if isinstance(node, StoredTensor):
        return tensor(node)
    if type(node) in SCALARS:
        return node
    if isinstance(node, Tagged):
        if not node.has_children:
            return _plain_leaf(node, custom)
        value = plain(node.value, tensor, custom)
        if node.kind == "custom":
            return custom(node.tag, value)
        if node.kind == "deque":
            return deque(value, maxlen_of(node))
        if cls := node.standard_class:
            vars(namespace := cls()).update(value)
            return namespace
        return tuple(value.values()) if node.kind == "namedtuple" else value
    if isinstance(node, Size):
        # It equals its tuple, so it is not worth importing torch for.
        return getattr(sys.modules.get("torch"), "Size", tuple)(node)
    if isinstance(node, list | tuple):
        return type(node)([plain(item, tensor, custom) for item in node])
    if isinstance(node, dict):
        keys = [key if type(key) is str else plain_key(key, custom) for key in node]
        values = [
            tensor(each) if isinstance(each, StoredTensor) else plain(each, tensor, custom)
            for each in node.values()
        ]
        result: Any = like(node, zip(keys, values, strict=True))
    elif isinstance(node, set | frozenset):
        result = type(node)(plain_key(item, custom) for item in node)
    else:
        return node
    if len(result) != len(node):
        raise SchemaError("two keys are equal without their classes; load with a class")
    return result


def _plain_leaf(node: Tagged, custom: Callable[[str, Any], Any]) -> Any:
    if node.kind == "scalar":
        return np.frombuffer(node.value, DType(node.tag).numpy)[0]
    if node.kind == "dtype":
        return DTYPE_FORMS[node.tag](DType(node.value))
    if node.kind == "path":
        return PATH_CLASSES[node.tag](node.value)
    if node.kind == "standard":
        return STANDARD[node.tag].make(*node.value)
    return plain(node.value[1], custom=custom)


def map_tensors(
    node: Node, change: Callable[[Path, StoredTensor], StoredTensor | None], path: Path = ()
) -> Node:
    """The same tree with other tensors. One that becomes None leaves its dict."""
    if isinstance(node, StoredTensor):
        return change(path, node)
    if isinstance(node, Tagged):
        return (
            replace(node, value=map_tensors(node.value, change, path))
            if node.has_children
            else node
        )
    if isinstance(node, dict):
        items = (
            (key, old, map_tensors(old, change, (*path, plain_key(key))))
            for key, old in node.items()
        )
        return like(node, ((key, new) for key, old, new in items if new is not None or old is None))
    if isinstance(node, list | tuple):
        return type(node)(
            map_tensors(item, change, (*path, index)) for index, item in enumerate(node)
        )
    return node


def leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Tensors and plain values with their paths, depth first."""
    while isinstance(node, Tagged) and node.has_children:
        node = node.value
    if not isinstance(node, dict | list | tuple):
        yield path, node
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        inner = (*path, key if type(key) in (str, int) else plain_key(key))
        if isinstance(child, StoredTensor):
            yield inner, child
        else:
            yield from leaves(child, inner)


def _collect(nodes: Iterable[Node], found: dict[StoredTensor, None]) -> None:
    for node in nodes:
        if isinstance(node, StoredTensor):
            found[node] = None
        elif isinstance(node, dict):
            _collect(node.values(), found)
        elif isinstance(node, list | tuple):
            _collect(node, found)
        elif isinstance(node, Tagged):
            _collect([node.value], found)


def tensors_of(tree: Node) -> list[StoredTensor]:
    """The distinct tensors, in order of first appearance."""
    found: dict[StoredTensor, None] = {}
    _collect([tree], found)
    return list(found)


def is_flat(root: Node) -> bool:
    """Whether the tree is only names and tensors."""
    return (
        isinstance(root, dict)
        and set(map(type, root)) <= {str}
        and all(issubclass(cls, StoredTensor) for cls in set(map(type, root.values())))
    )


def names_by_tensor(found: Iterable[tuple[Path, Node]]) -> dict[StoredTensor, list[str]]:
    """The dotted names of each tensor among some `leaves`: several if it is tied."""
    names: dict[StoredTensor, list[str]] = {}
    for path, leaf in found:
        if isinstance(leaf, StoredTensor):
            names.setdefault(leaf, []).append(dotted(path))
    return names


def _collect_paths(node: Node, path: Path, paths: dict[StoredTensor, list[Path]]) -> None:
    while isinstance(node, Tagged) and node.has_children:
        node = node.value
    if isinstance(node, StoredTensor):
        paths.setdefault(node, []).append(path)
    elif isinstance(node, (dict, list, tuple)):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if type(child) not in SCALARS:
                step = key if type(key) in SCALARS else plain_key(key)
                if isinstance(child, StoredTensor) and child not in paths:
                    paths[child] = [(*path, step)]
                else:
                    _collect_paths(child, (*path, step), paths)


def paths_by_tensor(root: Node) -> dict[StoredTensor, list[Path]]:
    """The distinct tensors in order, each with its paths: several if it is tied."""
    paths: dict[StoredTensor, list[Path]] = {}
    _collect_paths(root, (), paths)
    return paths


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def by_name(items: Collection[tuple[Path, T]]) -> dict[str | Path, T]:
    """Index values by dotted name. Paths whose names collide have none, and stay the keys."""
    named: dict[str | Path, T] = {dotted(path): value for path, value in items}
    if len(named) == len(items):
        return named
    uses = Counter(dotted(path) for path, _ in items)
    return {name if uses[name := dotted(path)] == 1 else path: value for path, value in items}
