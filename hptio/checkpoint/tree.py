"""The tree of a checkpoint: plain values, containers, `Tagged` values and `StoredTensor`s.

A tensor that stands at several places is one object. No walk here is a closure that calls itself:
that is a reference cycle, which would keep gigabytes alive until the collector next runs.
"""

import importlib.util
import pathlib
import re
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from hptio.checkpoint.stored import StoredTensor
from hptio.errors import SchemaError
from hptio.runtime.lazy import np, require
from hptio.tensor import DType

Node: TypeAlias = Any
#: The keys and indices that lead from the root of a tree to a node.
Path: TypeAlias = tuple[Any, ...]
T = TypeVar("T")
TagKind: TypeAlias = Literal[
    "record", "namedtuple", "custom", "enum", "scalar", "dtype", "path", "standard", "deque"
]

KEYS_COLLIDE = "two keys are equal once their classes are dropped; load with a class to keep them"
#: The plain values that msgpack has too.
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
#: The factories that a `defaultdict` may have. A file names one, and can name nothing else.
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
#: For a dtype that is saved as a value: how to make it again in each framework's form.
DTYPE_FORMS: dict[str, Callable[[DType], Any]] = {
    "hptio": lambda dtype: dtype,
    "numpy": lambda dtype: dtype.numpy,
    "numpy type": lambda dtype: dtype.numpy.type,
    "torch": lambda dtype: dtype.torch,
}
#: The records that come back as their own class, by tag. No other record's tag has a dot.
NAMESPACES: dict[str, type] = {
    "argparse.Namespace": Namespace,
    "types.SimpleNamespace": SimpleNamespace,
}


class Size(tuple[int, ...]):
    """A `torch.Size`. Only `to_plain` and the writers tell it from a tuple."""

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
    | standard | key of `STANDARD_CLASSES` | its parts |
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
    def container_class(self) -> type | None:
        """The class of a namespace or a deque, which loads without an annotation."""
        if self.kind == "record":
            return NAMESPACES.get(self.tag)
        return deque if self.kind == "deque" else None


def deque_node(items: list[Node], maxlen: int | None) -> Tagged:
    """The node of a deque. Raises `ValueError` if `maxlen` does not fit the items."""
    if maxlen is not None and not (type(maxlen) is int and len(items) <= maxlen <= sys.maxsize):
        raise ValueError(f"a deque of {len(items)} items has an invalid maxlen")
    return Tagged("deque", "" if maxlen is None else str(maxlen), items)


def maxlen_of(node: Tagged) -> int | None:
    """The `maxlen` of a deque's node."""
    return int(node.tag) if node.tag else None


def dict_like(model: dict[Any, Any], items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """A dict of the model's class, with its default factory or its torch `_metadata`."""
    if type(model) is dict:
        return dict(items)
    result = defaultdict(model.default_factory) if isinstance(model, defaultdict) else type(model)()
    # Counter's own update would count the items.
    (OrderedDict if isinstance(result, OrderedDict) else dict).update(result, items)
    if hasattr(model, "_metadata"):
        result._metadata = to_plain(model._metadata)  # type: ignore[attr-defined]
    return result


def plain_key(node: Node, custom: Callable[[str, Any], Any] | None = None) -> Any:
    """Like `to_plain`, but the result is hashable: a record is the tuple of its values."""
    if isinstance(node, Tagged):
        if node.kind == "custom" and custom:
            value = to_plain(node, custom=custom)
            return value if isinstance(value, Hashable) else plain_key(node)
        if node.kind == "enum":
            return plain_key(node.value[1], custom)
        return plain_key(node.value, custom) if node.has_children else to_plain(node)
    if isinstance(node, dict | list | tuple | set | frozenset):
        children = node.values() if isinstance(node, dict) else node
        items = (plain_key(child, custom) for child in children)
        return frozenset(items) if isinstance(node, set | frozenset) else tuple(items)
    return node


def _identity(value: Any) -> Any:
    return value


def _untagged(tag: str, value: Any) -> Any:
    return value


def to_plain(
    node: Node,
    tensor: Callable[[StoredTensor], Any] = _identity,
    custom: Callable[[str, Any], Any] = _untagged,
) -> Any:
    """The tree as ordinary Python values: records become dicts, and enum members their values.

    `tensor` converts each tensor, and `custom` each value of a registered class, given its tag.
    """
    if isinstance(node, StoredTensor):
        return tensor(node)
    if type(node) in SCALARS:
        return node
    if isinstance(node, Tagged):
        if not node.has_children:
            return _plain_leaf(node, custom)
        value = to_plain(node.value, tensor, custom)
        if node.kind == "custom":
            return custom(node.tag, value)
        if node.kind == "deque":
            return deque(value, maxlen_of(node))
        if cls := node.container_class:
            namespace = cls()
            vars(namespace).update(value)
            return namespace
        return tuple(value.values()) if node.kind == "namedtuple" else value
    if isinstance(node, Size):
        # It equals its tuple, so it is not worth importing torch for.
        return getattr(sys.modules.get("torch"), "Size", tuple)(node)
    if isinstance(node, list | tuple):
        return type(node)([to_plain(item, tensor, custom) for item in node])
    if isinstance(node, dict):
        keys = [key if type(key) is str else plain_key(key, custom) for key in node]
        values = [
            tensor(each) if isinstance(each, StoredTensor) else to_plain(each, tensor, custom)
            for each in node.values()
        ]
        result: Any = dict_like(node, zip(keys, values, strict=True))
    elif isinstance(node, set | frozenset):
        result = type(node)(plain_key(item, custom) for item in node)
    else:
        return node
    if len(result) != len(node):
        raise SchemaError(KEYS_COLLIDE)
    return result


def _plain_leaf(node: Tagged, custom: Callable[[str, Any], Any]) -> Any:
    if node.kind == "scalar":
        return np.frombuffer(node.value, DType(node.tag).numpy)[0]
    if node.kind == "dtype":
        return DTYPE_FORMS[node.tag](DType(node.value))
    if node.kind == "path":
        return PATH_CLASSES[node.tag](node.value)
    if node.kind == "standard":
        return STANDARD_CLASSES[node.tag].make(*node.value)
    return to_plain(node.value[1], custom=custom)


def map_tensors(
    node: Node, change: Callable[[Path, StoredTensor], StoredTensor | None], path: Path = ()
) -> Node:
    """The tree with each tensor replaced by `change(path, tensor)`. None removes it from a dict."""
    if isinstance(node, StoredTensor):
        return change(path, node)
    if isinstance(node, Tagged) and node.has_children:
        return replace(node, value=map_tensors(node.value, change, path))
    if isinstance(node, dict):
        items = []
        for key, old in node.items():
            new = map_tensors(old, change, (*path, plain_key(key)))
            if new is not None or old is None:
                items.append((key, new))
        return dict_like(node, items)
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


def _collect_tensors(nodes: Iterable[Node], found: dict[StoredTensor, None]) -> None:
    for node in nodes:
        if isinstance(node, StoredTensor):
            found[node] = None
        elif isinstance(node, dict):
            _collect_tensors(node.values(), found)
        elif isinstance(node, list | tuple):
            _collect_tensors(node, found)
        elif isinstance(node, Tagged):
            _collect_tensors([node.value], found)


def tensors_of(tree: Node) -> list[StoredTensor]:
    """The distinct tensors, in order of first appearance."""
    found: dict[StoredTensor, None] = {}
    _collect_tensors([tree], found)
    return list(found)


def is_flat(root: Node) -> bool:
    """Whether the tree is a single dict from strings to tensors."""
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
    """A path as a name such as `layers.0.weight`."""
    return ".".join(map(str, path))


def index_by_name(items: Collection[tuple[Path, T]]) -> dict[str | Path, T]:
    """Index values by dotted name. Where two paths have one name, the paths stay the keys."""
    named: dict[str | Path, T] = {dotted(path): value for path, value in items}
    if len(named) == len(items):
        return named
    uses = Counter(dotted(path) for path, _ in items)
    return {dotted(path) if uses[dotted(path)] == 1 else path: value for path, value in items}


#: The numbers and names that a value of a standard class is stored as.
Parts: TypeAlias = tuple[Any, ...]

DEVICE = "torch.device"
_MICROSECOND = timedelta(microseconds=1)


class StandardClass(NamedTuple):
    """How to take apart and remake a value of one of Python's or torch's own classes."""

    parts_of: Callable[[Any], Parts]
    make: Callable[..., Any]


def _zone_parts(zone: tzinfo) -> Parts:
    # The rules of a named zone lie in files, which a checkpoint must not choose.
    if type(zone) is not timezone:
        raise TypeError(
            f"expected a time zone with a fixed offset, found {zone}; use .astimezone(datetime.UTC)"
        )
    offset, *name = zone.__getinitargs__()  # type: ignore[attr-defined]
    return offset // _MICROSECOND, *name


def _zone(offset: int, *name: str) -> timezone:
    return timezone(timedelta(microseconds=offset), *name)


def _time_parts(value: time | datetime) -> Parts:
    zone = value.tzinfo and _zone_parts(value.tzinfo)
    return value.hour, value.minute, value.second, value.microsecond, value.fold, zone


def _time(hour: int, minute: int, second: int, micro: int, fold: int, zone: Parts | None) -> time:
    return time(hour, minute, second, micro, _zone(*zone) if zone else None, fold=fold)


def _date_parts(value: date) -> Parts:
    return value.year, value.month, value.day


def _device(kind: str, index: int | None) -> Any:
    """A `torch.device`, or its name if torch is not installed."""
    name = kind if index is None else f"{kind}:{index}"
    if not importlib.util.find_spec("torch"):
        return name
    try:
        return require("torch", "torch").device(name)
    except RuntimeError:
        raise SchemaError(f"this torch has no device {name!r}") from None


#: The classes whose values are a few numbers and names, by their names in a pickle.
STANDARD_CLASSES = {
    "builtins.range": StandardClass(lambda value: (value.start, value.stop, value.step), range),
    "datetime.date": StandardClass(_date_parts, date),
    "datetime.time": StandardClass(_time_parts, _time),
    "datetime.datetime": StandardClass(
        lambda value: _date_parts(value) + _time_parts(value),
        lambda *parts: datetime.combine(date(*parts[:3]), _time(*parts[3:])),
    ),
    "datetime.timedelta": StandardClass(
        lambda value: (value.days, value.seconds, value.microseconds), timedelta
    ),
    "datetime.timezone": StandardClass(_zone_parts, _zone),
    DEVICE: StandardClass(lambda value: (value.type, value.index), _device),
}


def class_name(cls: type) -> str:
    """A class's name with its module, as a pickle has it."""
    return f"{cls.__module__}.{cls.__qualname__}"


def check_standard_parts(name: str, parts: Parts) -> None:
    """Raise `ValueError` or `TypeError` unless the parts make such a value.

    It never imports torch.
    """
    if name == DEVICE:
        kind, index = parts
        is_numbered = type(index) is int and 0 <= index < 128
        is_valid = re.fullmatch(r"\w{1,64}", kind) and (index is None or is_numbered)
    else:
        parts_of, make = STANDARD_CLASSES[name]
        try:
            is_valid = parts_of(make(*parts)) == parts
        except OverflowError:
            is_valid = False
    if not is_valid:
        raise ValueError(f"the stored fields do not make a valid {name}")
