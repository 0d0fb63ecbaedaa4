"""Converts an object to a tree. Its values decide what is stored, and annotations add markers."""

import enum
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from itertools import repeat
from operator import itemgetter
from typing import Any, Union

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.in_memory import wrap_tensor
from hptio.checkpoint.tree import (
    DEFAULT_FACTORIES,
    NAMESPACES,
    STANDARD_CLASSES,
    Node,
    Size,
    Tagged,
    TagKind,
    class_name,
    deque_node,
    dict_like,
    dotted,
    tensors_of,
)
from hptio.compress.settings import Compress, InheritedSettings, Settings
from hptio.errors import HptioError, LimitError, SchemaError
from hptio.gpu.ring import StagingRings
from hptio.runtime import limits
from hptio.runtime.memory import gc_paused
from hptio.schema import custom, modules, records
from hptio.schema.custom import FROZEN
from hptio.schema.hints import ANY, Hint, is_subclass
from hptio.tensor import DType
from hptio.tensor.frameworks import Framework, framework_of, memory_key
from hptio.tensor.interop import jax_interop

_PLAIN = {type(None), bool, int, float, complex, str, bytes}
_CONTAINERS = {dict, OrderedDict, list, tuple}
# Each gives the base type's value of a subclass's instance, whatever that overrides.
_AS_PLAIN: dict[type, Any] = {
    int: int.__int__,
    float: float.__float__,
    complex: complex.__complex__,
    str: str.__str__,
    bytes: bytes.__bytes__,
}


class _RefusedError(Exception):
    """A value cannot be saved. The path is filled in on the way out."""

    def __init__(self, reason: object, kind: type[HptioError] = SchemaError) -> None:
        self.reason, self.kind = reason, kind
        self.path: tuple[Any, ...] = ()


class Encoder:
    """Converts one object. No tensor is copied, and tied tensors become one `StoredTensor`."""

    def __init__(self) -> None:
        #: How each tensor is to be compressed.
        self.settings: dict[StoredTensor, Settings] = {}
        self._seen: dict[Hashable, Node] = {}
        # While these live, no other tensor can take their address.
        self._kept: list[Any] = []
        self._rings = StagingRings()
        #: Whether names and values alone would not bring the object back.
        self.needs_classes = False
        #: These two tell whether a format without metadata would lose something.
        self.has_frozen = False
        self.records: list[Any] = []
        self._is_in_equinox = False

    def encode(self, value: Any, compress: InheritedSettings) -> Node:
        """Return the tree. Raises `SchemaError` with the path of a value that cannot be saved."""
        try:
            with gc_paused():
                return self._node(value, ANY, compress, 0)
        except _RefusedError as refusal:
            where = repr(dotted(refusal.path)) if refusal.path else "the object"
            raise refusal.kind(f"cannot save {where}: {refusal.reason}") from refusal.__cause__

    def _node(self, value: Any, hint: Hint, compress: InheritedSettings, depth: int) -> Node:
        cls = type(value)
        if cls in _PLAIN:
            return value
        if hint.markers or hint.origin is Union:
            member = hint.narrowed(value)
            markers = hint.marked(Compress)
            if member is not hint:
                markers += member.marked(Compress)
            for marker in markers:
                compress = compress.overridden_by(marker)
            hint = member
        if registered := custom.BY_CLASS.get(cls):
            content = self._node(registered.encode(value), ANY, compress, _deeper(depth))
            return Tagged("custom", registered.tag, content)
        if framework := framework_of(cls):
            node = self.tensor(value, framework, compress)
            if framework == "torch" and hint is not ANY and _is_frozen(value, hint):
                self.has_frozen = self.needs_classes = True
                return Tagged("custom", FROZEN, node)
            return node
        if isinstance(value, StoredTensor):
            self.settings.setdefault(value, compress.settings)
            return value
        if isinstance(value, enum.Enum) and cls is not DType:
            name = value.name if value.name in cls.__members__ else None
            return Tagged("enum", cls.__name__, (name, self._key(value.value, _deeper(depth))))
        if records.is_record(cls):
            return self._record(value, hint, compress, depth)
        if isinstance(value, Checkpoint):
            self.settings = dict.fromkeys(tensors_of(value.root), compress.settings) | self.settings
            return value.root
        if cls not in _CONTAINERS:
            if modules.is_module(cls):
                return self._module_state(value, hint, compress, depth)
            if custom.is_omegaconf(cls):
                return self._omegaconf(value, compress, depth)
            self.needs_classes |= is_subclass(cls, "flax.nnx", "State")
        if isinstance(value, Mapping):
            return self._mapping(value, hint, compress, depth)
        if isinstance(value, list | tuple) or cls is deque:
            children = ((i, item, hint.item(i)) for i, item in enumerate(value))
            items = self._children(children, compress, depth)
            if isinstance(value, tuple):
                return Size(items) if class_name(cls) == Size.TAG else tuple(items)
            return deque_node(items, value.maxlen) if cls is deque else items
        if cls in NAMESPACES.values() and all(type(name) is str for name in vars(value)):
            fields = self._mapping(vars(value), ANY, compress, depth)
            return Tagged("record", class_name(cls), fields)
        if modules.is_nnx_variable(value):
            return self._node(modules.unbox(value), ANY, compress, _deeper(depth))
        if isinstance(value, set | frozenset):
            members = [self._key(item, _deeper(depth)) for item in value]
            return set(members) if isinstance(value, set) else frozenset(members)
        if modules.has_state_dict(cls) and hasattr(cls, "state_dict"):
            return self._module_state(value, hint, compress, depth)
        if self._is_in_equinox and modules.is_code(value):
            return modules.code_node(value)
        try:
            return _leaf(value)
        except (TypeError, ValueError) as error:
            raise _RefusedError(error) from error

    def _module_state(
        self, module: Any, hint: Hint, compress: InheritedSettings, depth: int
    ) -> Node:
        # Only a class that declares the module can make it again, and needs to know what is frozen.
        is_declared = modules.is_torch_module(hint.origin)
        entries = Hint(dict, (ANY, records.parameter_hint())) if is_declared else ANY
        self.needs_classes |= hint is not ANY
        return self._node(modules.state_of(module), entries, compress, _deeper(depth))

    def _omegaconf(self, config: Any, compress: InheritedSettings, depth: int) -> Node:
        try:
            values = custom.omegaconf_values(config)
        except ValueError as error:
            raise _RefusedError(error) from error
        return Tagged("custom", custom.OMEGACONF, self._node(values, ANY, compress, _deeper(depth)))

    def _children(
        self, children: Iterable[tuple[Any, Any, Hint]], compress: InheritedSettings, depth: int
    ) -> list[Node]:
        """Convert each (key, value, hint). The key is only for the path in an error."""
        nodes = []
        depth = _deeper(depth)
        for key, value, hint in children:
            try:
                nodes.append(self._node(value, hint, compress, depth))
            except _RefusedError as refusal:
                refusal.path = (key, *refusal.path)
                raise
        return nodes

    def tensor(self, value: Any, framework: Framework, compress: InheritedSettings) -> Node:
        """The node for a tensor in memory. It is the same node for each name of a tied one."""
        try:
            key = memory_key(value, framework)
            if (known := self._seen.get(key)) is not None:
                return known
            elements, tag = jax_interop.untag(value) if framework == "jax" else (value, None)
            tensor = wrap_tensor(elements, framework, self._rings)
        except (TypeError, ValueError) as error:
            raise _RefusedError(error) from error
        node = Tagged("custom", tag, tensor) if tag else tensor
        if tensor.nbytes:
            self._seen[key] = node
            self._kept.append(value)
        self.settings[tensor] = compress.settings
        return node

    def _key(self, value: Any, depth: int) -> Node:
        """Convert a value that may hold no tensor, such as a key of a dict."""
        node = self._node(value, ANY, InheritedSettings(), depth)
        if type(node) not in _PLAIN and tensors_of(node):
            raise _RefusedError("a tensor cannot be a key, a member of a set or an enum's value")
        return node

    def _mapping(
        self, value: Mapping[Any, Any], hint: Hint, compress: InheritedSettings, depth: int
    ) -> Node:
        keys = [key if type(key) is str else self._key(key, _deeper(depth)) for key in value]
        hints = repeat(ANY) if hint is ANY else map(hint.entry, value)
        children = self._children(zip(value, value.values(), hints, strict=False), compress, depth)
        items = zip(keys, children, strict=True)
        if isinstance(value, defaultdict):
            if value.default_factory not in DEFAULT_FACTORIES.values():
                raise _RefusedError("its default factory is not a built-in type; make it a dict")
            return defaultdict(value.default_factory, items)
        if isinstance(value, OrderedDict):
            ordered = OrderedDict(items)
            if hasattr(value, "_metadata"):
                ordered._metadata = self._key(value._metadata, _deeper(depth))  # type: ignore[attr-defined]
            return ordered
        return dict_like(Counter(), items) if isinstance(value, Counter) else dict(items)

    def _record(self, value: Any, hint: Hint, compress: InheritedSettings, depth: int) -> Node:
        cls: type = type(value)
        fields = records.saved_fields(value, hint)
        if stray := records.stray_weights(value):
            raise _RefusedError(
                f"{cls.__name__} holds weights in {stray[0]!r}, which is not a field; declare it "
                "with field(init=False), and mark it with Skip() if it is not to be saved"
            )
        self.needs_classes |= records.has_custom_init(cls)
        self.records.append(value)
        was_in_equinox = self._is_in_equinox
        self._is_in_equinox |= modules.is_equinox_module(cls)
        children = self._children(fields, compress, depth)
        self._is_in_equinox = was_in_equinox
        nodes = dict(zip(map(itemgetter(0), fields), children, strict=True))
        kind: TagKind = "namedtuple" if isinstance(value, tuple) else "record"
        return Tagged(kind, cls.__name__, nodes, records.base_names(cls))


def as_tree(value: Any) -> Node:
    """Convert an object to a tree that is not going to be compressed."""
    return Encoder().encode(value, InheritedSettings())


def _deeper(depth: int) -> int:
    if depth >= limits.NESTING.most:
        raise _RefusedError(f"it contains itself, or is nested more than {depth} deep", LimitError)
    return depth + 1


def _leaf(value: Any) -> Node:
    """The node for a value that has no parts. Raises `TypeError` if it cannot be saved."""
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        return Tagged("scalar", DType(value.dtype).value, np.asarray(value).tobytes())
    if isinstance(value, pathlib.PurePath):
        if isinstance(value, pathlib.Path):
            return Tagged("path", "local", value.as_posix())
        flavour = "windows" if isinstance(value, pathlib.PureWindowsPath) else "posix"
        return Tagged("path", flavour, str(value))
    if (name := class_name(type(value))) in STANDARD_CLASSES:
        return Tagged("standard", name, STANDARD_CLASSES[name].parts_of(value))
    if node := _dtype_node(value):
        return node
    for cls, as_plain in _AS_PLAIN.items():
        if isinstance(value, cls):
            return as_plain(value)
    advice = (
        "add @dataclass to its class"
        if isinstance(value, records.MixinBase)
        else "mark its field with Skip(), or use hptio.register"
    )
    raise TypeError(f"a {type(value).__name__} is not plain data; {advice}")


def _dtype_node(value: Any) -> Tagged | None:
    """The node for a dtype of NumPy, JAX, torch or hptio. None for any other value."""
    if isinstance(value, DType):
        form = "hptio"
    elif isinstance(value, np.dtype) and value.isnative:
        form = "numpy"
    elif isinstance(value, type) and (
        issubclass(value, np.generic) or isinstance(getattr(value, "dtype", None), np.dtype)
    ):
        form = "numpy type"
    elif (type(value).__module__, type(value).__name__) == ("torch", "dtype"):
        form = "torch"
    else:
        return None
    return Tagged("dtype", form, DType(value).value)


def _is_frozen(value: Any, hint: Hint) -> bool:
    """Whether a load by this hint would give the parameter a gradient that it does not have."""
    return (
        is_subclass(hint.origin, "torch.nn", "Parameter")
        and isinstance(value, hint.origin)
        and not value.requires_grad
        and (value.is_floating_point() or value.is_complex())
    )
