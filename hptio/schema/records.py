"""Classes with named fields: dataclasses, named tuples, attrs classes and pydantic models."""

import dataclasses
import enum
import inspect
import sys
import types
from collections.abc import Container, Hashable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, get_args, get_origin

from hptio.errors import SchemaError
from hptio.schema import flax, modules
from hptio.schema.hints import ANY, UNBOUND, Hint, Scope, parse
from hptio.schema.markers import Renamed


class Field(NamedTuple):
    name: str
    hint: Hint
    #: Whether an instance cannot be made without a value for it.
    required: bool
    #: Whether JAX takes it for a part of the structure, and no value.
    static: bool = False
    #: What the constructor calls it, if it takes it.
    argument: str | None = None
    default: Any = dataclasses.MISSING

    def is_left_out_of(self, record: Any) -> bool:
        """Code goes unsaved only where no default could take its place unnoticed."""
        return self.hint.is_skipped or (
            self.static and self.required and flax.is_code(getattr(record, self.name))
        )

    @property
    def skipped(self) -> bool:
        return self.hint.is_skipped

    @property
    def old_names(self) -> list[str]:
        return [name for marker in self.hint.marked(Renamed) for name in marker.names]


class Record:
    """The base of the mixins. It lets a local class name the other types of its function."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        function, _, _ = cls.__qualname__.rpartition(".<locals>.")
        frame: types.FrameType | None = sys._getframe() if function else None
        while frame and frame.f_code.co_qualname != function:
            frame = frame.f_back
        if frame:
            # Types only: the function's other variables may be large.
            names = {name: value for name, value in frame.f_locals.items() if _is_type(value)}
            for each in (cls, *names.values()):
                if isinstance(each, type) and each.__qualname__.startswith(f"{function}.<locals>."):
                    each.__hptio_locals__ = names  # type: ignore[attr-defined]


def _is_type(value: object) -> bool:
    return (
        isinstance(value, type | types.ModuleType | types.GenericAlias | types.UnionType)
        or type(value).__module__ == "typing"
    )


def is_model(cls: Any) -> bool:
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and isinstance(cls, type) and issubclass(cls, pydantic.BaseModel)


def is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def _is_attrs(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__attrs_attrs__")


def is_record(cls: Any) -> bool:
    return dataclasses.is_dataclass(cls) or is_named_tuple(cls) or is_model(cls) or _is_attrs(cls)


@lru_cache(maxsize=1024)
def has_hooks(cls: Any) -> bool:
    """Whether making an instance runs code of the class's own, which may change the values."""
    if is_named_tuple(cls):
        return False
    if is_model(cls) or hasattr(cls, "__post_init__") or hasattr(cls, "__attrs_post_init__"):
        return True
    code = getattr(cls.__init__, "__code__", None)
    if _is_attrs(cls):
        is_generated = code and code.co_filename.startswith("<attrs")
        return not is_generated or any(each.converter for each in cls.__attrs_attrs__)
    is_generated = code and code.co_qualname.startswith("__create_fn__")
    has_setter = cls.__setattr__ is not object.__setattr__ and not cls.__dataclass_params__.frozen
    converts = any("converter" in each.metadata for each in dataclasses.fields(cls))
    return not is_generated or has_setter or converts


@lru_cache(maxsize=1024)
def base_names(cls: type) -> tuple[str, ...]:
    return tuple(
        base.__name__
        for base in cls.__mro__[1:]
        if is_record(base) and base.__name__ != "BaseModel"
    )


def family(cls: type) -> list[type]:
    """The class and its imported subclasses, as far as they are records."""

    def descend(parent: type) -> Iterator[type]:
        yield parent
        children: list[type] = type.__subclasses__(parent)
        for child in children:
            yield from descend(child)

    # slots=True makes a class anew with the same fields, and a notebook's cell may be run twice.
    # The earlier class lingers in either case.
    def stands_for(each: type) -> Hashable:
        if "<locals>" not in each.__qualname__ or _is_attrs(each):
            return each.__module__, each.__qualname__, base_names(each)
        return id(vars(each).get("__dataclass_fields__", each))

    return list({stands_for(each): each for each in descend(cls) if is_record(each)}.values())


def _scope(cls: type, owner: type, variables: Mapping[Any, Hint]) -> Scope:
    """For the annotations that `owner`, a base of `cls` or itself, declares."""
    fields = getattr(cls, "__dataclass_fields__", ())
    nested = {
        name: value for name, value in vars(owner).items() if name not in fields and _is_type(value)
    }
    parameters = {variable.__name__: variable for variable in getattr(owner, "__type_params__", ())}
    module = vars(sys.modules[owner.__module__]) if owner.__module__ in sys.modules else {}
    names = (
        module
        | vars(owner).get("__hptio_locals__", {})
        | nested
        | parameters
        | {owner.__name__: owner}
    )
    return Scope(owner.__qualname__, names, variables)


def _scopes(cls: type, args: tuple[Hint, ...]) -> dict[type, Scope]:
    """A scope for each base class, with the arguments that reach it through generic bases."""
    arguments = {cls: args}
    scopes = {}
    for owner in cls.__mro__[:-1]:
        variables = dict(
            zip(getattr(owner, "__parameters__", ()), arguments.get(owner, ()), strict=False)
        )
        scopes[owner] = scope = _scope(cls, owner, variables)
        for base in vars(owner).get("__orig_bases__", ()):
            arguments.setdefault(
                get_origin(base), tuple(parse(arg, scope) for arg in get_args(base))
            )
    return scopes


def _check_decorated(cls: type) -> None:
    for owner in cls.__mro__:
        if vars(owner).keys() & {"__dataclass_fields__", "__attrs_attrs__"}:
            return
        if any("ClassVar" not in str(each) for each in inspect.get_annotations(owner).values()):
            raise SchemaError(
                f"{owner.__qualname__} declares fields but lacks the @dataclass decorator"
            )


@lru_cache(maxsize=1024)
def fields_of(cls: Any, args: tuple[Hint, ...] = ()) -> tuple[Field, ...]:
    if is_model(cls):
        scope = _scope(cls, cls, {})
        return tuple(
            Field(
                name,
                parse(info.annotation, scope).with_markers(*info.metadata),
                info.is_required(),
            )
            for name, info in cls.model_fields.items()
        )
    declared = {
        name: (annotation, dataclasses.replace(scope, where=f"{scope.where}.{name}"))
        for owner, scope in reversed(_scopes(cls, args).items())
        for name, annotation in inspect.get_annotations(owner).items()
    }
    return tuple(
        field._replace(hint=parse(*declared.get(field.name, (Any, Scope()))))
        for field in _untyped_fields(cls)
    )


def _untyped_fields(cls: Any) -> list[Field]:
    if is_named_tuple(cls):
        return [Field(name, ANY, name not in cls._field_defaults) for name in cls._fields]
    _check_decorated(cls)
    if _is_attrs(cls):
        return [
            Field(
                each.name,
                ANY,
                each.init and each.default is sys.modules["attr"].NOTHING,
                argument=each.alias if each.init else None,
                default=each.default,
            )
            for each in cls.__attrs_attrs__
        ]
    return [
        Field(
            each.name,
            ANY,
            each.init and each.default is each.default_factory is dataclasses.MISSING,
            flax.is_static(each),
            each.name if each.init else None,
            each.default,
        )
        for each in dataclasses.fields(cls)
    ]


def fields_for(cls: type, hint: Hint) -> tuple[Field, ...]:
    """The fields of a class that stands where `hint` was declared."""
    if hint.origin is cls or not hint.raw_args or hint.origin not in cls.__mro__:
        return fields_of(cls, hint.args if hint.origin is cls else ())
    # A generic subclass gets the arguments that it passes straight on to the base.
    own = tuple(Hint(Any) for _ in getattr(cls, "__parameters__", ()))
    passed = dict(zip(_scopes(cls, own)[hint.origin].variables.values(), hint.args, strict=False))
    return fields_of(cls, tuple(passed.get(each, UNBOUND) for each in own))


def stray_weights(record: Any) -> list[str]:
    """Name the attributes that hold a module's weights or a parameter, but are not fields."""
    cls: Any = type(record)
    if modules.is_module(cls) or not has_hooks(cls):
        return []
    attributes = getattr(record, "__dict__", {})
    fields = {field.name: getattr(record, field.name, None) for field in fields_of(cls)}
    saved = set(map(id, fields.values()))
    return [
        name
        for name, value in attributes.items()
        if name not in fields and id(value) not in saved and _has_weights(value)
    ]


def _has_weights(value: Any) -> bool:
    parts = value.values() if type(value) is dict else value
    return any(
        modules.is_subclass(type(each), "torch.nn", "Parameter")
        or (modules.is_module(type(each)) and bool(modules.state_of(each)))
        for each in (parts if type(value) in (list, tuple, dict) else [value])
    )


def argument_hint(cls: type, name: str) -> Hint | None:
    """The type of a constructor's argument, by its annotation or else its default.

    None if neither the class nor a base takes that argument.
    """
    hint = None
    for owner in cls.__mro__[:-1]:
        init = vars(owner).get("__init__")
        if not (argument := init and inspect.signature(init).parameters.get(name)):
            continue
        if argument.annotation is not argument.empty:
            return parse(argument.annotation, _scope(cls, owner, {}))
        if is_record(default := type(argument.default)) or issubclass(default, enum.Enum):
            return Hint(default)
        hint = ANY
    return hint


def emptied(record: Any) -> list[str]:
    """Name the fields that are None or empty, unlike their defaults."""
    cls: Any = type(record)
    values = {f.name: getattr(record, f.name, 0) for f in fields_of(cls) if not f.required}
    empty = [
        name
        for name, value in values.items()
        if value is None or (isinstance(value, list | tuple | dict) and not value)
    ]
    if not empty:
        return []
    defaults = assemble(cls, {name: None for name in values if name not in empty})
    return [
        f"{cls.__name__}.{name}"
        for name in empty
        if name not in skipped_names(cls)
        and not (type(usual := getattr(defaults, name, None)) is type(values[name]) and not usual)
    ]


def skipped_names(cls: Any) -> set[str]:
    return {field.name for field in fields_of(cls) if field.skipped} if is_record(cls) else set()


def parameter_hint() -> Hint:
    return Hint(sys.modules["torch"].nn.Parameter)


def saved_fields(record: Any, hint: Hint) -> list[tuple[str, Any, Hint]]:
    """The name, the value and the hint of all that is saved of an instance."""
    fields = [
        (field.name, getattr(record, field.name), field.hint)
        for field in fields_for(type(record), hint)
        if not field.is_left_out_of(record) and (field.required or hasattr(record, field.name))
    ]
    if is_model(type(record)):
        fields += [(name, extra, ANY) for name, extra in (record.model_extra or {}).items()]
    elif modules.is_module(type(record)):
        names = {field.name for field in fields_for(type(record), hint)}
        state = modules.state_of(record).items()
        entry = parameter_hint() if modules.is_torch(type(record)) else ANY
        fields += [(key, each, entry) for key, each in state if key.partition(".")[0] not in names]
    return fields


def claim(
    fields: tuple[Field, ...], stored: dict[Any, Any]
) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The stored value of each field, and the values that no field claims."""
    claimed: dict[str, Any] = {}
    rest = dict(stored)
    # Old names go first, since another field may have taken one over; that one is then in need too.
    while renamed := [
        (field.name, old)
        for field in fields
        if field.name not in rest and field.name not in claimed
        for old in field.old_names
        if old in rest
    ]:
        claimed[renamed[0][0]] = rest.pop(renamed[0][1])
    return claimed | {
        field.name: rest.pop(field.name) for field in fields if field.name in rest
    }, rest


def assemble(cls: Any, values: dict[str, Any]) -> Any:
    """An instance with these values and its defaults, without running the class's own code."""
    if is_named_tuple(cls):
        return tuple.__new__(
            cls, (values.get(name, cls._field_defaults.get(name)) for name in cls._fields)
        )
    if is_model(cls):
        return cls.model_construct(**values)
    instance = object.__new__(cls)
    if modules.is_torch(cls):
        sys.modules["torch"].nn.Module.__init__(instance)
    for name, value in values.items():
        object.__setattr__(instance, name, value)
    for name, value in _defaults(instance, values):
        object.__setattr__(instance, name, value)
    return instance


def _defaults(instance: Any, given: Container[str]) -> Iterator[tuple[str, Any]]:
    if _is_attrs(cls := type(instance)):
        attr = sys.modules["attr"]
        for each in cls.__attrs_attrs__:
            if each.name in given or (default := each.default) is attr.NOTHING:
                continue
            if not isinstance(default, attr.Factory):
                yield each.name, default
            elif not default.takes_self:
                yield each.name, default.factory()
        return
    for each in dataclasses.fields(cls):
        if each.name not in given and each.default is not dataclasses.MISSING:
            yield each.name, each.default
        elif each.name not in given and each.default_factory is not dataclasses.MISSING:
            yield each.name, each.default_factory()
