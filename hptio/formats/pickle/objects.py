"""Rebuilds Python's containers and standard values, and instances of unknown classes.

No class is imported. A `torch.nn.Module` becomes its state dict, and another object its fields.
"""

import os
import pathlib
from collections import Counter, OrderedDict, defaultdict
from datetime import date, datetime, time, timedelta, timezone
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.tree import (
    DEFAULT_FACTORIES,
    DEVICE,
    NAMESPACES,
    STANDARD_CLASSES,
    Node,
    Path,
    Tagged,
    check_standard_parts,
    deque_node,
    to_plain,
)
from hptio.formats.common.reading import UnreadableError
from hptio.formats.pickle.builder import VALUE_BYTES, Builder, Rebuilder
from hptio.formats.pickle.unpickle import Call, bytes_in, bytes_literal, name_of, pairs_of

_MAPPINGS: dict[str, type] = {
    "builtins.dict": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": defaultdict,
}
_FACTORIES = {f"{cls.__module__}.{name}": cls for name, cls in DEFAULT_FACTORIES.items() if cls} | {
    "builtins.long": int,
    "builtins.unicode": str,
}
_PATHS = {
    "PosixPath": "local",
    "PurePosixPath": "posix",
    "WindowsPath": "local" if os.name == "nt" else "windows",
    "PureWindowsPath": "windows",
}


def _set_metadata(builder: Builder, state: OrderedDict[Any, Any], value: Any, path: Path) -> None:
    """Set a state dict's `_metadata`, which has the versions of its modules."""
    path = (*path, "_metadata")
    try:
        state._metadata = builder.plain(value, path, "an attribute that holds tensors")  # type: ignore[attr-defined]
    except UnreadableError as error:
        builder.leave_out(path, str(error), value)


def _mapping(builder: Builder, call: Call, path: Path) -> Node:
    cls, pairs = _MAPPINGS[call.name], pairs_of(call)
    result = cls()
    if cls is defaultdict:
        result.default_factory = _FACTORIES.get(name_of(call.args[0])) if call.args else None
    elif call.args:
        (initial,) = call.args
        pairs = (pairs_of(initial) if isinstance(initial, Call) else list(initial)) + pairs
    for key, value in builder.entries(pairs, path):
        result[key] = value
    if (fields := builder.fields(call.state)) is None and call.state is not None:
        builder.leave_out(path, "only the attributes of the dict", call.state)
    for name, value in (fields or {}).items():
        if cls is OrderedDict and name == "_metadata":
            _set_metadata(builder, result, value, path)
        else:
            builder.leave_out((*path, name), "an attribute", value)
    return result


def _set(builder: Builder, call: Call, path: Path) -> Node:
    members = [*(call.args[0] if call.args else ()), *call.items]
    entries = builder.entries(((member, None) for member in members), path)
    return (set if call.name == "builtins.set" else frozenset)(key for key, _ in entries)


def _complex(builder: Builder, call: Call, path: Path) -> Node:
    real, imaginary = call.args
    return complex(real, imaginary)


def _binary(builder: Builder, call: Call, path: Path) -> Node:
    content, encoding = bytes_literal(call)
    content = builder.node(content, path)
    return content.encode(encoding) if isinstance(content, str) else content


def _buffer(builder: Builder, call: Call, path: Path) -> Node:
    if type(content := builder.node(call.state[0], path)) not in (bytes, str):
        raise ValueError(f"expected bytes in a BytesIO, found {type(content).__name__}")
    return bytes_in(content)


def _path(builder: Builder, call: Call, path: Path) -> Node:
    name = call.name.rpartition(".")[2]
    form = _PATHS[name]
    cls = pathlib.PureWindowsPath if "Windows" in name else pathlib.PurePosixPath
    value = cls(*builder.node(call.args, path))
    return Tagged("path", form, value.as_posix() if form == "local" else str(value))


_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Objects of torch's C++ classes, in which quantised modules keep their weights.
_NATIVE = ("torch.ScriptObject", "__torch__.torch.classes.")
_QUANTISED_MODULES = (".nn.quantized.", ".nn.intrinsic.quantized.")


class Module(NamedTuple):
    """The fields of a `torch.nn.Module`."""

    #: Parameters, and then persistent buffers.
    state: dict[str, Any]
    children: dict[str, Any]
    attributes: dict[str, Any]


def _names_in_set(value: Any) -> list[str]:
    if isinstance(value, Call):
        value = [*(value.args[0] if value.args else ()), *value.items]
    return [name for name in value or () if type(name) is str]


def _as_module(builder: Builder, call: Call) -> Module | None:
    """Give an object's fields as a `Module`, or None if it is not a `torch.nn.Module`."""
    # torch.fx hands a module's fields to a function, instead of setting them.
    fields = builder.fields(call.args[0] if call.state is None and call.args else call.state) or {}
    registries = [builder.fields(fields.pop(name, None)) for name in _REGISTRIES]
    parameters, buffers, children = registries
    if parameters is None or buffers is None or children is None:
        return None
    transient = _names_in_set(fields.get("_non_persistent_buffers_set"))
    builder.spend(len(transient))
    fields |= {name: buffers.pop(name) for name in transient if name in buffers}
    return Module(parameters | buffers, children, fields)


def state_dict(builder: Builder, cls: str, module: Module, path: Path) -> Node:
    """Build what the `state_dict()` of a module of the class `cls` would return."""
    held = dict(module.state)
    for name, value in module.attributes.items():
        if name_of(value).startswith(_NATIVE):
            held[name] = value
        elif isinstance(value, list | tuple | Call):
            builder.leave_out((*path, name), "not in the state_dict()", value, "attribute")
    state: OrderedDict[str, Node] = OrderedDict()
    if any(package in cls for package in _QUANTISED_MODULES):
        # Their `state_dict` makes tensors of these two numbers.
        for name, dtype in (("scale", "float32"), ("zero_point", "int64")):
            if type(number := module.attributes.get(name)) in (int, float):
                state[name] = MemoryTensor(np.array(number).astype(dtype), "torch")
    builder.object_depth += 1
    try:
        state.update(builder.entries([pair for pair in held.items() if pair[1] is not None], path))
        children = builder.entries(module.children.items(), path)
    finally:
        builder.object_depth -= 1
    for name, child in children:
        if isinstance(child, OrderedDict):
            builder.spend(len(child) * (1 + len(name) // VALUE_BYTES))
            named = {f"{name}.{key}": value for key, value in child.items()}
        else:
            named = {} if child is None else {name: child}
        if not state.keys().isdisjoint(named):
            raise UnreadableError("a module that gives two tensors one name")
        state.update(named)
    return state


def _fields_as_dict(builder: Builder, call: Call, fields: dict[str, Any], path: Path) -> Node:
    """Build a dict of an object's items, if it is a mapping, and its fields.

    Many mappings hold each value both ways, and then the item is kept.
    """
    pairs = pairs_of(call) if call.is_keyed else []
    for name in {key for key, _ in pairs if type(key) is str} & fields.keys():
        builder.leave_out((*path, name), "an attribute", fields.pop(name), "detail")
    if call.is_keyed and fields.keys() == {"_metadata"}:
        state = OrderedDict(builder.entries(pairs, path))
        _set_metadata(builder, state, fields["_metadata"], path)
        return state
    return dict(builder.entries([*pairs, *fields.items()], path))


def _object_content(builder: Builder, call: Call, path: Path) -> Node:
    """Build what an object holds: its items, or else its fields, its state or its arguments."""
    fields = builder.fields(call.state)
    if call.items and not call.is_keyed:
        builder.leave_out(
            path, f"the attributes of a {call.name}", (call.args, call.state), "detail"
        )
        return builder.node(call.items, path)
    if call.items or fields or (fields is None and call.state is not None):
        builder.leave_out(path, f"the arguments of a {call.name}", call.args, "detail")
        if call.items and fields is None:
            builder.leave_out(path, f"the state of a {call.name}", call.state, "detail")
        if call.items or fields:
            return _fields_as_dict(builder, call, fields or {}, path)
        return builder.node(call.state, path)
    # A named tuple has its fields for arguments, an enum member its value, a frozen dict a dict.
    if call.is_new:
        return builder.node(call.args, path) if call.args else {}
    if len(call.args) == 1 and call.name.rpartition(".")[2].lstrip("_")[:1].isupper():
        return builder.node(call.args[0], path)
    raise UnreadableError(call.name)


def rebuild_object(builder: Builder, call: Call, path: Path) -> Node:
    """Rebuild a call that has no rebuilder of its own."""
    if call.name.endswith(".ShardedTensor"):
        raise UnreadableError("one rank's part of a ShardedTensor")
    if module := _as_module(builder, call):
        return state_dict(builder, call.name, module, path)
    builder.object_depth += 1
    try:
        if call.name == _NATIVE[0] and type(call.state) is tuple and len(call.state) == 2:
            return builder.node(call.state[0], path)  # The other half names its class.
        return _object_content(builder, call, path)
    finally:
        builder.object_depth -= 1


# Each is given only plain values, and what it makes is taken apart and checked again.
_CLASSES: dict[str, Any] = {
    **{f"datetime.{cls.__name__}": cls for cls in (date, datetime, time, timedelta, timezone)},
    "builtins.range": range,
}


def _standard_value(builder: Builder, call: Call, path: Path) -> Node:
    """Rebuild a date, a time, a duration, a range or a torch device."""
    name = call.name.replace("xrange", "range")
    reported = len(builder.left_out)
    args = builder.plain(call.args, path, name)
    if len(builder.left_out) > reported:  # A time must not lose its zone.
        raise UnreadableError(f"a {name} with a {builder.left_out[reported].why}")
    try:
        if name == DEVICE:
            parts = (*args, None)[:2]
        else:
            parts = STANDARD_CLASSES[name].parts_of(_CLASSES[name](*to_plain(args)))
        check_standard_parts(name, parts)
    except (TypeError, ValueError, OverflowError):
        raise UnreadableError(name) from None
    return Tagged("standard", name, parts)


def _deque(builder: Builder, call: Call, path: Path) -> Node:
    first, maxlen = (*call.args, None, None)[:2]
    if type(first) not in (list, tuple, type(None)):
        raise UnreadableError(call.name)
    return deque_node(builder.node([*(first or ()), *call.items], path), maxlen)


def _namespace(builder: Builder, call: Call, path: Path) -> Node:
    is_empty = call.state is None or builder.fields(call.state) == {}
    return {} if is_empty else rebuild_object(builder, call, path)


REBUILDERS: dict[str, Rebuilder] = {
    **dict.fromkeys([*STANDARD_CLASSES, "builtins.xrange"], _standard_value),
    **dict.fromkeys(NAMESPACES, _namespace),
    **dict.fromkeys(_MAPPINGS, _mapping),
    **{f"{module}.{name}": _path for module in ("pathlib", "pathlib._local") for name in _PATHS},
    **dict.fromkeys(("_codecs.encode", "builtins.bytearray", "builtins.bytes"), _binary),
    "_io.BytesIO": _buffer,
    "builtins.complex": _complex,
    "builtins.frozenset": _set,
    "builtins.set": _set,
    "collections.deque": _deque,
}
