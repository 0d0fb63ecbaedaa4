"""Making an instance of a record, without letting its constructor change saved values again."""

import copy
import enum
import inspect
import pathlib
import sys
from collections.abc import Iterator, Mapping, Sized
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.errors import SchemaError
from hptio.runtime import _core
from hptio.schema import custom, equinox, modules, records
from hptio.schema.children import children_of
from hptio.tensor.frameworks import framework_of
from hptio.tensor.interop import jax_interop
from hptio.tensor.strided import bytes_of
from hptio.tensor.tensor import unwrap

#: Whether values have been through the constructor. Only a file that names the class says so.
Origin: TypeAlias = Literal["saved", "raw", "unknown"]

_REMEDY = "Move that work to a class method, or skip it for values that have been through it"


def _digest(value: Any, *, by_value: bool) -> Any:
    """Sum up a value, so that a change shows. Tensors off the host are read only `by_value`."""
    if framework := framework_of(type(value)):
        is_on_host = framework == "numpy" or getattr(value, "is_cpu", framework == "hptio")
        if getattr(value, "is_meta", False) or not (is_on_host or by_value):
            return id(value), getattr(value, "_version", 0)
        if framework == "jax":
            value = jax_interop.untag(value)[0]
        storage, dtype, shape = unwrap(value.cpu() if framework == "torch" else value)
        return dtype, shape, _core.crc32c(bytes_of(np.ascontiguousarray(storage)))
    if registered := custom.BY_CLASS.get(type(value)):
        return _digest(registered.encode(value), by_value=True)
    if (children := children_of(value)) is not None:
        return {key: _digest(child, by_value=by_value) for key, child in children.items()}
    # Other formats than .hpt hold these as plain values, which a constructor may convert back.
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, pathlib.PurePath):
        return str(value)
    if isinstance(value, float | np.floating) and value != value:
        return "nan"
    return copy.copy(value) if isinstance(value, Sized) and not isinstance(value, str) else value


def _is_same(first: Any, second: Any) -> bool:
    return first is second or bool(_digest(first, by_value=True) == _digest(second, by_value=True))


def _holds_tensors(value: Any) -> bool:
    children = (children_of(value) or {}).values()
    return bool(framework_of(type(value))) or any(map(_holds_tensors, children))


@lru_cache(maxsize=1024)
def _arguments(cls: Any, given: tuple[str, ...]) -> Mapping[str, str] | None:
    """The constructor's name for each value that it takes. None if it needs more than those."""
    if records.is_model(cls):
        return {name: name for name in given}
    names = {f.name: f.argument for f in records.fields_of(cls) if f.argument and f.name in given}
    try:
        inspect.signature(cls).bind(**dict.fromkeys(names.values()))
    except TypeError:
        return None
    return names


def _call(cls: Any, values: Mapping[str, Any], arguments: Mapping[str, str]) -> Any:
    given = {argument: values[name] for name, argument in arguments.items()}
    if not records.is_model(cls):
        return cls(**given)
    root = given["root"] if cls.__pydantic_root_model__ else given
    return cls.model_validate(root, by_alias=False, by_name=True)


def _run(
    cls: Any, values: Mapping[str, Any], arguments: Mapping[str, str]
) -> tuple[Any, list[str]]:
    """Call the constructor, and find the values that it replaced. A change in place is refused."""
    watched = [each.name for each in records.fields_of(cls) if not each.skipped]
    before = {name: _digest(values[name], by_value=False) for name in watched if name in arguments}
    instance = _call(cls, values, arguments)
    if spoilt := [name for name in before if _digest(values[name], by_value=False) != before[name]]:
        raise SchemaError(
            f"the constructor of {cls.__name__} changes {_names(spoilt)} in place, so a loaded "
            f"value would be changed twice. {_REMEDY}"
        )
    # None asks the constructor for a value, as in a file from before the class computed one.
    return instance, [
        name
        for name in before
        if values[name] is not None and not _is_same(getattr(instance, name), values[name])
    ]


def _names(names: list[str]) -> str:
    return ", ".join(map(repr, names))


def _derived(instance: Any, values: Mapping[str, Any]) -> Iterator[str]:
    """The attributes that the constructor has set, and that no saved value replaces."""
    cls: Any = type(instance)
    fields = {each.name: each for each in records.fields_of(cls)}
    own = vars(sys.modules["torch"].nn.Module()) if modules.is_torch(cls) else {}
    state = modules.state_of(instance) if modules.is_module(cls) else {}
    private = getattr(instance, "__pydantic_private__", None) or {}
    for name in dict.fromkeys([*fields, *getattr(instance, "__dict__", ()), *private]):
        if name in values or name in own or name in state or name.startswith("_pytree__"):
            continue
        value = getattr(instance, name, None)
        if value is None or callable(value) or (name in fields and value is fields[name].default):
            continue
        if not (isinstance(value, list | dict | set) and not value):
            yield name


def _as_saved(
    cls: Any, values: dict[str, Any], arguments: Mapping[str, str], origin: Origin
) -> Any:
    instance, changed = _run(cls, values, arguments)
    if changed and origin == "unknown":
        raise SchemaError(
            f"the constructor of {cls.__name__} changes {_names(changed)}, and the file does not "
            "say whether that has been done. Save as .hpt, or read raw weights with "
            "from_safetensors"
        )
    drawn = [
        name
        for name, value in values.items()
        if name not in arguments
        and _holds_tensors(made := getattr(instance, name, None))
        and not _is_same(made, value)
    ]
    if changed + drawn and (derived := list(_derived(instance, values))):
        raise SchemaError(
            f"the constructor of {cls.__name__} sets {_names(changed + drawn)} anew, so "
            f"{_names(derived)} might not agree with the saved values. Make those saved fields or "
            "properties"
        )
    for name in changed:
        _put(instance, name, values[name])
    return instance


def _put(instance: Any, name: str, value: Any) -> None:
    # A module keeps its parameters and layers in tables of its own.
    (setattr if modules.is_module(type(instance)) else object.__setattr__)(instance, name, value)


def construct(cls: Any, stored: dict[str, Any], origin: Origin, holders: modules.Holders) -> Any:
    """Make an instance by the class's own constructor, where that takes the fields.

    Raises:
        SchemaError: If the instance might differ from the one that was saved.
    """
    states = {name: each for name, each in stored.items() if isinstance(each, modules.State)}
    values = dict(stored)
    for name in states:
        del values[name]
    own_state = {}
    if is_module := modules.is_module(cls):
        names = {each.name for each in records.fields_of(cls)}
        own_state = {name: values.pop(name) for name in list(values) if name not in names}
    # An Equinox module is its fields, and JAX too rebuilds it without its constructor.
    is_bare = records.is_named_tuple(cls) or (origin == "saved" and equinox.is_module(cls))
    if is_bare or (arguments := _arguments(cls, tuple(values))) is None:
        if is_module or states:
            raise SchemaError(
                f"the constructor of {cls.__name__} needs more than its saved fields. Make one, "
                "and fill it with load_into"
            )
        return records.assemble(cls, values)
    if origin == "raw" or not records.has_hooks(cls):
        instance = _call(cls, values, arguments)
    else:
        instance = _as_saved(cls, values, arguments, origin)
    for each in records.fields_of(cls):
        is_restored = each.name not in arguments or (each.hint.is_skipped and origin == "saved")
        if each.name in values and is_restored:
            _put(instance, each.name, values[each.name])
    for name, state in states.items():
        made = getattr(instance, name, None)
        if not (modules.is_module(type(made)) or modules.has_state_dict(type(made))):
            raise SchemaError(
                f"{cls.__name__} makes no module for its field {name!r}. Make an instance with "
                "one, and fill that with load_into"
            )
        modules.give_state(made, state.values, holders)
    if is_module:
        of_fields = modules.state_of(instance).items()
        whole = {k: v for k, v in of_fields if k.partition(".")[0] in names} | own_state
        modules.give_state(instance, whole, holders)
    return instance


def _unread(value: Any) -> Iterator[StoredTensor]:
    if isinstance(value, StoredTensor):
        yield value
    for child in (children_of(value) or {}).values():
        yield from _unread(child)


def changed_by_constructor(record: Any) -> list[str]:
    """Find the fields that would come back otherwise, were they stored as raw values."""
    cls: Any = type(record)
    if not (records.is_record(cls) and records.has_hooks(cls)):
        return []
    values = {f.name: getattr(record, f.name) for f in records.fields_of(cls) if not f.skipped}
    if (arguments := _arguments(cls, tuple(values))) is None:
        return []
    try:
        again = _call(cls, copy.deepcopy(values, {id(t): t for t in _unread(values)}), arguments)
    except Exception:  # Whatever it is, a load would meet it too.
        return list(arguments)
    return [name for name in arguments if not _is_same(getattr(again, name), values[name])]
