"""Instances of classes that are never imported: modules as state dicts, others as their fields."""

from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint.derived import MemoryTensor
from hptio.checkpoint.tree import Node, Path
from hptio.formats.pickle.builder import VALUE_BYTES, Builder
from hptio.formats.pickle.containers import set_metadata
from hptio.formats.pickle.spelling import UnknownError, name_of, pairs_of
from hptio.formats.pickle.unpickle import Call

_REGISTRIES = ("_parameters", "_buffers", "_modules")
#: Objects of torch's C++ classes, in which quantised modules keep their weights.
_NATIVE = ("torch.ScriptObject", "__torch__.torch.classes.")
_QUANTISED_MODULES = (".nn.quantized.", ".nn.intrinsic.quantized.")


class Module(NamedTuple):
    """The fields of a `torch.nn.Module`."""

    #: Parameters, and then persistent buffers.
    state: dict[str, Any]
    children: dict[str, Any]
    attributes: dict[str, Any]


def _members(value: Any) -> list[str]:
    if isinstance(value, Call):
        value = [*(value.args[0] if value.args else ()), *value.items]
    return [name for name in value or () if type(name) is str]


def _as_module(builder: Builder, call: Call) -> Module | None:
    # torch.fx hands a module's fields to a function, instead of setting them.
    fields = builder.fields(call.args[0] if call.state is None and call.args else call.state) or {}
    registries = [builder.fields(fields.pop(name, None)) for name in _REGISTRIES]
    parameters, buffers, children = registries
    if parameters is None or buffers is None or children is None:
        return None
    transient = _members(fields.get("_non_persistent_buffers_set"))
    builder.spend(len(transient))
    fields |= {name: buffers.pop(name) for name in transient if name in buffers}
    return Module(parameters | buffers, children, fields)


def state_dict(builder: Builder, cls: str, module: Module, path: Path) -> Node:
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
    builder.objects += 1
    try:
        state.update(builder.entries([pair for pair in held.items() if pair[1] is not None], path))
        children = builder.entries(module.children.items(), path)
    finally:
        builder.objects -= 1
    for name, child in children:
        if isinstance(child, OrderedDict):
            builder.spend(len(child) * (1 + len(name) // VALUE_BYTES))
            named = {f"{name}.{key}": value for key, value in child.items()}
        else:
            named = {} if child is None else {name: child}
        if not state.keys().isdisjoint(named):
            raise UnknownError("a module that gives two tensors one name")
        state.update(named)
    return state


def _mapping(builder: Builder, call: Call, fields: dict[str, Any], path: Path) -> Node:
    """An object's fields, after its items if it is a dict. Many hold each value as both."""
    pairs = pairs_of(call) if call.is_keyed else []
    for name in {key for key, _ in pairs if type(key) is str} & fields.keys():
        builder.leave_out((*path, name), "an attribute", fields.pop(name), "detail")
    if call.is_keyed and fields.keys() == {"_metadata"}:
        state = OrderedDict(builder.entries(pairs, path))
        set_metadata(builder, state, fields["_metadata"], path)
        return state
    return dict(builder.entries([*pairs, *fields.items()], path))


def _content(builder: Builder, call: Call, path: Path) -> Node:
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
            return _mapping(builder, call, fields or {}, path)
        return builder.node(call.state, path)
    # A named tuple has its fields for arguments, an enum member its value, a frozen dict a dict.
    if call.is_new:
        return builder.node(call.args, path) if call.args else {}
    if len(call.args) == 1 and call.name.rpartition(".")[2].lstrip("_")[:1].isupper():
        return builder.node(call.args[0], path)
    raise UnknownError(call.name)


def rebuild_object(builder: Builder, call: Call, path: Path) -> Node:
    if call.name.endswith(".ShardedTensor"):
        raise UnknownError("one rank's part of a ShardedTensor")
    if module := _as_module(builder, call):
        return state_dict(builder, call.name, module, path)
    builder.objects += 1
    try:
        if call.name == _NATIVE[0] and type(call.state) is tuple and len(call.state) == 2:
            return builder.node(call.state[0], path)  # The other half names its class.
        return _content(builder, call, path)
    finally:
        builder.objects -= 1
