"""The inverse of `classes`: an instance as steps with their tensors, and keys of a config."""

import os
import weakref
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import LostTensor
from hptio.mapping.arms import DEFAULT, arm_for, name_within, step_at
from hptio.mapping.config import Fields, Setting
from hptio.mapping.map import Map
from hptio.mapping.names import Names, join
from hptio.mapping.steps import Step
from hptio.runtime import limits
from hptio.schema import modules, records
from hptio.schema.construction import changed_by_constructor
from hptio.schema.hints import ANY, Hint
from hptio.schema.values import MismatchError
from hptio.tensor import DType
from hptio.tensor.frameworks import framework_of


class Origin(NamedTuple):
    """What a class alone does not tell of the checkpoint that an array was loaded from."""

    #: Dtypes and shapes, with no values.
    tensors: dict[str, StoredTensor]
    sizes: dict[str, int]

    @classmethod
    def of(cls, names: Names, used: Iterable[str], sizes: dict[str, int]) -> "Origin":
        outlines: dict[str, StoredTensor] = {}
        for name in used:
            if isinstance(tensor := names[name], StoredTensor):
                outline = outlines[name] = LostTensor("only its shape was kept")
                outline.dtype, outline.shape = tensor.dtype, tensor.shape
                outline.nbytes = tensor.nbytes
        return cls(outlines, sizes)


# `[:768]` and `[768:1536]` look complete whether or not the tensor went on, so the origin of each
# rearranged array is remembered for as long as that array lives.
_ORIGINS: dict[int, Origin] = {}


def remember(value: Any, origin: Origin) -> None:
    weakref.finalize(value, _ORIGINS.pop, id(value), None)
    _ORIGINS[id(value)] = origin


def origin_of(values: Iterable[Any]) -> Origin:
    merged = Origin({}, {})
    origins = {id(found): found for each in values if (found := _ORIGINS.get(id(each)))}
    for origin in origins.values():
        merged.tensors.update(origin.tensors)
        merged.sizes.update(origin.sizes)
    return merged


class Instance:
    """What an instance of a class with maps holds."""

    def __init__(self, instance: Any, path: str, field: str = "") -> None:
        """`path` is the prefix of its names, and `field` that of its fields."""
        #: Each tensor with the step that gave it, by its field.
        self.tensors: dict[str, tuple[Step, Any]] = {}
        #: By name, the plain values that no default would bring back.
        self.values: dict[str, Any] = {}
        #: Likewise, the empty containers.
        self.empty: dict[str, Any] = {}
        #: By name, the fields that have their defaults, and the containers of only plain values.
        self.defaults: dict[str, Any] = {}
        self.containers: dict[str, Any] = {}
        #: The names of the fields that are None or empty, unlike their defaults.
        self.emptied: set[str] = set()
        #: The fields that are constants, or come from the config.
        self.implied: set[str] = set()
        #: By key.
        self.settings: dict[str, Setting] = {}
        self.problems: list[str] = []
        #: Those of the problems that are about the config.
        self.config_problems: list[str] = []
        self._visit(instance, ANY, (path,), DEFAULT, field, ())

    def _visit(
        self,
        value: Any,
        hint: Hint,
        names: tuple[str, ...],
        arm: Map,
        field: str,
        stacks: tuple[str, ...],
    ) -> None:
        limits.NESTING.check(field.count(".") // 2, repr(field[:200]))
        if isinstance(value, StoredTensor) or framework_of(type(value)):
            self.tensors[field] = step_at(arm, names, stacks), value
            return
        if modules.is_module(type(value)):
            self.problems.append(f"{field or 'it'!r}: a module's weights need a Remap")
            return
        if (slots := _slots(value, hint.narrowed(value))) is None:
            self.values[names[0]] = value
            return
        if not slots and isinstance(value, list | tuple | dict):
            self.empty[names[0]] = value
        if _is_plain(value):
            self.containers[names[0]] = value
        self.problems += [
            f"{join(field, name)!r}: its constructor would change it again on a load; let a Map "
            "do that work"
            for name in changed_by_constructor(value)
        ]
        if arm.vec_len not in (None, len(slots)):
            self.problems.append(f"{field!r}: expected {arm.vec_len} items, found {len(slots)}")
        is_item = not records.is_record(type(value))
        cleared = () if is_item else emptied(value)
        stacks += (arm.stack,) if arm.stack else ()
        for label, child, child_hint, is_default in slots:
            try:
                inner = arm_for(child_hint, names[0])
                if "." in label and _slots(child, ANY) is not None:
                    raise MismatchError("a key with a dot could not be found again")
            except MismatchError as error:
                self.problems.append(f"{join(field, label)!r}: {error}")
                continue
            if inner.config is not None:
                try:
                    self._set(inner.config, Setting(_json(child), join(field, label), is_default))
                except MismatchError as error:
                    self.problems.append(f"{join(field, label)!r}: {error}")
                    self.config_problems.append(self.problems[-1])
            within = tuple(name_within(inner, name, label, is_item=is_item) for name in names)
            if not inner.reads_tensors:
                self.implied.add(join(field, label))
            elif is_default:
                self.defaults |= dict.fromkeys(inner.tensor_name or within, child)
            else:
                if label in cleared:
                    self.emptied.add((inner.tensor_name or within)[0])
                inner = inner.under(arm) if is_item else inner
                self._visit(
                    child,
                    child_hint,
                    inner.tensor_name or within,
                    inner,
                    join(field, label),
                    stacks,
                )

    def _set(self, key: str, setting: Setting) -> None:
        first = self.settings.setdefault(key, setting)
        # Without the key, each may have taken a default of its own.
        if repr(first.value) != repr(setting.value) and first.value != setting.value:
            if not (first.is_default and setting.is_default):
                raise MismatchError(
                    f"it is {setting.value!r:.80}, but {first.field!r} is {first.value!r:.80}, "
                    f"and the config has one {key!r}"
                )
        elif not setting.is_default:
            self.settings[key] = setting


def _json(value: Any) -> Any:
    """As a config would spell it."""
    if isinstance(value, Enum):
        return _json(value.value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if (slots := _slots(value, ANY)) is not None:
        if isinstance(value, Mapping):
            return {label: _json(child) for label, child, _, _ in slots}
        if isinstance(value, list | tuple):
            return list(map(_json, value))
        return Fields({label: _json(child) for label, child, _, _ in slots})
    if isinstance(value, set | frozenset):
        return sorted(map(_json, value), key=repr)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    try:
        return DType(value).value
    except (TypeError, ValueError):
        raise MismatchError(f"a config cannot hold a {type(value).__name__}") from None


def _is_default(value: Any, default: Any) -> bool:
    """Such a field needs no entry. Containers may hold tensors, which do not compare."""
    if isinstance(value, list | tuple):
        return (
            type(value) is type(default)
            and len(value) == len(default)
            and all(map(_is_default, value, default))
        )
    return (
        isinstance(value, int | float | str | bytes | Enum | None)
        and type(value) is type(default)
        and value == default
    )


def _is_plain(value: Any) -> bool:
    """Whether it holds no tensor, and no record, whose maps may rename its fields."""
    if records.is_record(type(value)) or modules.is_module(type(value)):
        return False
    if (slots := _slots(value, ANY)) is not None:
        return all(_is_plain(child) for _, child, _, _ in slots)
    return not (isinstance(value, StoredTensor) or framework_of(type(value)))


def defaulted(record: Any) -> set[str]:
    """The fields that have their defaults."""
    return {label for label, _, _, is_default in _slots(record, ANY) or () if is_default}


def emptied(record: Any) -> list[str]:
    """The fields that are None or empty, unlike their defaults."""
    return [name.rpartition(".")[2] for name in records.emptied(record)]


def _slots(value: Any, hint: Hint) -> list[tuple[str, Any, Hint, bool]] | None:
    """The label, the value and the hint of each part, and whether it has its default."""
    if records.is_record(type(value)):
        defaults, slots = records.assemble(type(value), {}), []
        for field in records.fields_for(type(value), hint):
            if not field.skipped:
                child, default = (getattr(each, field.name, None) for each in (value, defaults))
                is_default = not field.required and _is_default(child, default)
                slots.append((field.name, child, field.hint, is_default))
        return slots
    if isinstance(value, Mapping):
        return [
            (str(key.value if isinstance(key, Enum) else key), item, hint.entry(key), False)
            for key, item in value.items()
        ]
    if isinstance(value, list | tuple):
        return [(str(index), item, hint.item(index), False) for index, item in enumerate(value)]
    return None
