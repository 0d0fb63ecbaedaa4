"""Saving by the maps on a dataclass's fields: sorts an instance's values by where they go."""

import os
import weakref
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.stored import UnreadableTensor
from hptio.mapping.classes import DEFAULT_MAP, child_name, field_step, map_for
from hptio.mapping.config import ConfigValue, RecordJson
from hptio.mapping.map import Map
from hptio.mapping.names import NameIndex, join
from hptio.mapping.steps import Step
from hptio.runtime import limits
from hptio.schema import modules, records
from hptio.schema.builders import changed_by_constructor
from hptio.schema.hints import ANY, Hint
from hptio.schema.values import MismatchError
from hptio.tensor import DType
from hptio.tensor.frameworks import framework_of


class SourceShapes(NamedTuple):
    """The shapes and config sizes of the checkpoint that a model was loaded from."""

    #: Dtypes and shapes, with no values.
    tensors: dict[str, StoredTensor]
    sizes: dict[str, int]

    @classmethod
    def of(cls, names: NameIndex, used: Iterable[str], sizes: dict[str, int]) -> "SourceShapes":
        blanks: dict[str, StoredTensor] = {}
        for name in used:
            if isinstance(tensor := names[name], StoredTensor):
                blank = blanks[name] = UnreadableTensor("only its shape was kept")
                blank.dtype, blank.shape, blank.nbytes = tensor.dtype, tensor.shape, tensor.nbytes
        return cls(blanks, sizes)


# `[:768]` and `[768:1536]` do not show whether their tensor went on. So a load remembers the
# source's shapes for each rearranged array, by its id, for as long as that array lives.
_SOURCE_SHAPES: dict[int, SourceShapes] = {}


def remember_shapes(value: Any, shapes: SourceShapes) -> None:
    weakref.finalize(value, _SOURCE_SHAPES.pop, id(value), None)
    _SOURCE_SHAPES[id(value)] = shapes


def recall_shapes(values: Iterable[Any]) -> SourceShapes:
    """Merge all that `remember_shapes` was told about these values."""
    merged = SourceShapes({}, {})
    distinct = {id(found): found for each in values if (found := _SOURCE_SHAPES.get(id(each)))}
    for shapes in distinct.values():
        merged.tensors.update(shapes.tensors)
        merged.sizes.update(shapes.sizes)
    return merged


class MappedInstance:
    """The tensors, plain values and config keys of an instance, as its maps name them.

    A *name* is one in the checkpoint, and a *field* is a dotted path in the instance.
    """

    def __init__(self, instance: Any, path: str, field: str = "") -> None:
        """Sort the instance's values. `path` is the prefix of names, and `field` of fields."""
        #: Each tensor with the step that gave it, by its field.
        self.tensors: dict[str, tuple[Step, Any]] = {}
        #: By name, the plain values that no default would bring back.
        self.values: dict[str, Any] = {}
        #: By name, the empty containers that no default would bring back.
        self.empty: dict[str, Any] = {}
        #: By name, the fields that have their defaults, and the containers of only plain values.
        self.defaults: dict[str, Any] = {}
        self.containers: dict[str, Any] = {}
        #: The names of the fields that are None or empty, unlike their defaults.
        self.cleared: set[str] = set()
        #: The fields that are constants, or come from the config.
        self.implied: set[str] = set()
        #: The values for the config, by key.
        self.settings: dict[str, ConfigValue] = {}
        self.problems: list[str] = []
        #: The problems that are about the config.
        self.config_problems: list[str] = []
        self._visit(instance, ANY, (path,), DEFAULT_MAP, field, ())

    def _visit(
        self,
        value: Any,
        hint: Hint,
        names: tuple[str, ...],
        rule: Map,
        field: str,
        stacks: tuple[str, ...],
    ) -> None:
        """Sort one value, which the checkpoint holds under one of `names`."""
        limits.NESTING.check(field.count(".") // 2, repr(field[:200]))
        if isinstance(value, StoredTensor) or framework_of(type(value)):
            self.tensors[field] = field_step(rule, names, stacks), value
            return
        if modules.is_module(type(value)):
            self.problems.append(f"{field or 'it'!r}: a module's weights need a Remap")
            return
        if (children := _children(value, hint.narrowed(value))) is None:
            self.values[names[0]] = value
            return
        if not children and isinstance(value, list | tuple | dict):
            self.empty[names[0]] = value
        if _is_plain(value):
            self.containers[names[0]] = value
        self.problems += [
            f"{join(field, name)!r}: its constructor would change it again on a load; let a Map "
            "do that work"
            for name in changed_by_constructor(value)
        ]
        if rule.vec_len not in (None, len(children)):
            self.problems.append(f"{field!r}: expected {rule.vec_len} items, found {len(children)}")

        is_item = not records.is_record(type(value))
        cleared = () if is_item else records.cleared_fields(value)
        stacks += (rule.stack,) if rule.stack else ()
        for label, child, child_hint, is_default in children:
            child_field = join(field, label)
            try:
                inner = map_for(child_hint, names[0])
                if "." in label and _children(child, ANY) is not None:
                    raise MismatchError("a load would split this key at its dot; rename it")
            except MismatchError as error:
                self.problems.append(f"{child_field!r}: {error}")
                continue
            if inner.config is not None:
                try:
                    setting = ConfigValue(_to_json(child), child_field, is_default)
                    self._add_setting(inner.config, setting)
                except MismatchError as error:
                    self.problems.append(f"{child_field!r}: {error}")
                    self.config_problems.append(self.problems[-1])
            relative = tuple(child_name(inner, name, label, is_item=is_item) for name in names)
            child_names = inner.tensor_name or relative
            if not inner.reads_tensors:
                self.implied.add(child_field)
            elif is_default:
                self.defaults |= dict.fromkeys(child_names, child)
            else:
                if label in cleared:
                    self.cleared.add(child_names[0])
                inner = inner.under(rule) if is_item else inner
                self._visit(child, child_hint, child_names, inner, child_field, stacks)

    def _add_setting(self, key: str, setting: ConfigValue) -> None:
        """Note a value for the config. Raises `MismatchError` if another field contradicts it."""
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


def _to_json(value: Any) -> Any:
    """Convert a field's value to what a config.json would hold."""
    if isinstance(value, Enum):
        return _to_json(value.value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if (children := _children(value, ANY)) is not None:
        if isinstance(value, Mapping):
            return {label: _to_json(child) for label, child, _, _ in children}
        if isinstance(value, list | tuple):
            return list(map(_to_json, value))
        return RecordJson({label: _to_json(child) for label, child, _, _ in children})
    if isinstance(value, set | frozenset):
        return sorted(map(_to_json, value), key=repr)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    try:
        return DType(value).value
    except (TypeError, ValueError):
        raise MismatchError(f"a config cannot hold a {type(value).__name__}") from None


def _is_default(value: Any, default: Any) -> bool:
    """Whether a value equals a default. Only simple values are compared, and never tensors."""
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
    """Whether it holds no tensor, no module, and no record, whose maps may rename its fields."""
    return not any(
        records.is_tensor(part) or records.is_record(type(part)) or modules.is_module(type(part))
        for part in records.walk(value)
    )


def fields_at_default(record: Any) -> set[str]:
    """The fields that have their defaults."""
    return {label for label, _, _, is_default in _children(record, ANY) or () if is_default}


def _children(value: Any, hint: Hint) -> list[tuple[str, Any, Hint, bool]] | None:
    """The (label, value, hint, has its default) of each part of a record or a container."""
    if records.is_record(type(value)):
        defaults, children = records.new_without_init(type(value), {}), []
        for field in records.fields_for(type(value), hint):
            if not field.skipped:
                child, default = (getattr(each, field.name, None) for each in (value, defaults))
                is_default = not field.required and _is_default(child, default)
                children.append((field.name, child, field.hint, is_default))
        return children
    if isinstance(value, Mapping):
        return [
            (str(key.value if isinstance(key, Enum) else key), item, hint.entry(key), False)
            for key, item in value.items()
        ]
    if isinstance(value, list | tuple):
        return [(str(index), item, hint.item(index), False) for index, item in enumerate(value)]
    return None
