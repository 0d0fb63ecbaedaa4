"""Records, which are classes with named fields, and the parts of any object that is saved.

A record is a dataclass, a named tuple, an attrs class or a pydantic model.
"""

import dataclasses
import enum
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, get_args, get_origin

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Node, Path, Tagged, dotted, plain_key
from hptio.errors import SchemaError
from hptio.runtime import limits
from hptio.schema import custom, modules
from hptio.schema.hints import ANY, UNBOUND, Hint, Renamed, Scope, is_subclass, parse
from hptio.tensor.frameworks import framework_of


class Field(NamedTuple):
    """A field of a record, whichever library declared it."""

    name: str
    hint: Hint
    #: Whether an instance cannot be made without a value for it.
    required: bool
    #: Whether JAX treats it as part of the structure, and not as a leaf.
    static: bool = False
    #: What the constructor calls it, if it takes it.
    argument: str | None = None
    default: Any = dataclasses.MISSING
    default_factory: Callable[[], Any] | None = None

    def is_left_out_of(self, record: Any) -> bool:
        """Whether a save omits the field: it is skipped, or it is a static function.

        A function with a default is not omitted, since a load would silently use the default.
        """
        return self.hint.is_skipped or (
            self.static and self.required and modules.is_function(getattr(record, self.name))
        )

    @property
    def skipped(self) -> bool:
        return self.hint.is_skipped

    @property
    def old_names(self) -> list[str]:
        return [name for marker in self.hint.marked(Renamed) for name in marker.names]


class MixinBase:
    """The base of `Save`, `Load` and `FromSafeTensors`.

    For a subclass that is defined in a function, it records that function's other types, so that
    annotations which are strings can be resolved later.
    """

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


def is_pydantic(cls: Any) -> bool:
    # This is asked of every value, and few programs have imported pydantic.
    return "pydantic.main" in sys.modules and is_subclass(cls, "pydantic.main", "BaseModel")


def is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def _is_attrs(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__attrs_attrs__")


def is_record(cls: Any) -> bool:
    return (
        dataclasses.is_dataclass(cls) or is_named_tuple(cls) or is_pydantic(cls) or _is_attrs(cls)
    )


@lru_cache(maxsize=1024)
def has_custom_init(cls: Any) -> bool:
    """Whether making an instance runs code of the class's own, which may change the values."""
    if is_named_tuple(cls):
        return False
    if is_pydantic(cls) or hasattr(cls, "__post_init__") or hasattr(cls, "__attrs_post_init__"):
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
    """The names of the class's bases that are records, nearest first."""
    return tuple(
        base.__name__
        for base in cls.__mro__[1:]
        if is_record(base) and base.__name__ != "BaseModel"
    )


def with_subclasses(cls: type) -> list[type]:
    """The class and its imported subclasses, as far as they are records."""

    def descend(parent: type) -> Iterator[type]:
        yield parent
        children: list[type] = type.__subclasses__(parent)
        for child in children:
            yield from descend(child)

    # slots=True makes a class anew with the same fields, and a notebook's cell may be run twice.
    # The earlier class lingers in either case.
    def identity(each: type) -> Hashable:
        if "<locals>" not in each.__qualname__ or _is_attrs(each):
            return each.__module__, each.__qualname__, base_names(each)
        return id(vars(each).get("__dataclass_fields__", each))

    return list({identity(each): each for each in descend(cls) if is_record(each)}.values())


def _scope(cls: type, owner: type, variables: Mapping[Any, Hint]) -> Scope:
    """The scope of the annotations that `owner` declares. That is `cls` or one of its bases."""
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
    """Refuse a subclass that declares fields but is not a dataclass: they would be lost."""
    for owner in cls.__mro__:
        if vars(owner).keys() & {"__dataclass_fields__", "__attrs_attrs__"}:
            return
        if any("ClassVar" not in str(each) for each in inspect.get_annotations(owner).values()):
            raise SchemaError(
                f"{owner.__qualname__} declares fields but lacks the @dataclass decorator"
            )


@lru_cache(maxsize=1024)
def fields_of(cls: Any, args: tuple[Hint, ...] = ()) -> tuple[Field, ...]:
    """The fields of a record class. `args` are the type arguments of a generic one."""
    if is_pydantic(cls):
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
    """The fields of a named tuple, an attrs class or a dataclass, without their hints."""
    if is_named_tuple(cls):
        return [Field(name, ANY, name not in cls._field_defaults) for name in cls._fields]
    _check_decorated(cls)
    if _is_attrs(cls):
        return list(map(_attrs_field, cls.__attrs_attrs__))
    return list(map(_dataclass_field, dataclasses.fields(cls)))


def _attrs_field(field: Any) -> Field:
    attr, default = sys.modules["attr"], field.default
    is_factory = isinstance(default, attr.Factory)
    return Field(
        field.name,
        ANY,
        required=field.init and default is attr.NOTHING,
        argument=field.alias if field.init else None,
        default=dataclasses.MISSING if is_factory or default is attr.NOTHING else default,
        default_factory=default.factory if is_factory and not default.takes_self else None,
    )


def _dataclass_field(field: "dataclasses.Field[Any]") -> Field:
    factory = None if field.default_factory is dataclasses.MISSING else field.default_factory
    return Field(
        field.name,
        ANY,
        required=field.init and field.default is dataclasses.MISSING and factory is None,
        static=modules.is_static_field(field),
        argument=field.name if field.init else None,
        default=field.default,
        default_factory=factory,
    )


def fields_for(cls: type, hint: Hint) -> tuple[Field, ...]:
    """The fields of `cls`, with the type arguments of a hint that names it or one of its bases."""
    if hint.origin is cls or not hint.raw_args or hint.origin not in cls.__mro__:
        return fields_of(cls, hint.args if hint.origin is cls else ())
    # A generic subclass gets the arguments that it passes straight on to the base.
    own = tuple(Hint(Any) for _ in getattr(cls, "__parameters__", ()))
    passed = dict(zip(_scopes(cls, own)[hint.origin].variables.values(), hint.args, strict=False))
    return fields_of(cls, tuple(passed.get(each, UNBOUND) for each in own))


def stray_weights(record: Any) -> list[str]:
    """Name the attributes that hold a module's weights or a parameter, but are not fields."""
    cls: Any = type(record)
    if modules.is_module(cls) or not has_custom_init(cls):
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
        is_subclass(type(each), "torch.nn", "Parameter")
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


def cleared_fields(record: Any) -> list[str]:
    """Name the fields that are None or empty, while their defaults are not.

    A file of only tensors has no entry for them, so a load would bring back the defaults.
    """
    cls: Any = type(record)
    values = {f.name: getattr(record, f.name, 0) for f in fields_of(cls) if not f.required}
    empty = [
        name
        for name, value in values.items()
        if value is None or (isinstance(value, list | tuple | dict) and not value)
    ]
    if not empty:
        return []
    # Only the defaults in question are made, since others may be costly.
    defaults = new_without_init(cls, {name: None for name in values if name not in empty})

    def is_default(name: str) -> bool:
        default = getattr(defaults, name, None)
        return type(default) is type(values[name]) and not default

    return [name for name in empty if name not in skipped_names(cls) and not is_default(name)]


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
    if is_pydantic(type(record)):
        fields += [(name, extra, ANY) for name, extra in (record.model_extra or {}).items()]
    elif modules.is_module(type(record)):
        names = {field.name for field in fields_for(type(record), hint)}
        state = modules.state_of(record).items()
        entry = parameter_hint() if modules.is_torch_module(type(record)) else ANY
        fields += [(key, each, entry) for key, each in state if key.partition(".")[0] not in names]
    return fields


def match_fields(
    fields: tuple[Field, ...], stored: dict[Any, Any]
) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Divide stored entries into those of the fields, by their present names, and the rest."""
    matched: dict[str, Any] = {}
    rest = dict(stored)
    # Old names go first. Another field may now have such a name, and then needs its own old one.
    while renamed := [
        (field.name, old)
        for field in fields
        if field.name not in rest and field.name not in matched
        for old in field.old_names
        if old in rest
    ]:
        name, old = renamed[0]
        matched[name] = rest.pop(old)
    for field in fields:
        if field.name in rest:
            matched[field.name] = rest.pop(field.name)
    return matched, rest


def new_without_init(cls: Any, values: dict[str, Any]) -> Any:
    """Make an instance from these values and the defaults, without running its constructor."""
    if is_named_tuple(cls):
        return tuple.__new__(
            cls, (values.get(name, cls._field_defaults.get(name)) for name in cls._fields)
        )
    if is_pydantic(cls):
        return cls.model_construct(**values)
    instance = object.__new__(cls)
    if modules.is_torch_module(cls):
        sys.modules["torch"].nn.Module.__init__(instance)
    for name, value in values.items():
        object.__setattr__(instance, name, value)
    for field in fields_of(cls):
        if field.name not in values and field.default is not dataclasses.MISSING:
            object.__setattr__(instance, field.name, field.default)
        elif field.name not in values and field.default_factory:
            object.__setattr__(instance, field.name, field.default_factory())
    return instance


def tensor_class(value: Any) -> type | None:
    """The class of a tensor, or of the one that a `jax.ShapeDtypeStruct` stands for."""
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.ShapeDtypeStruct):
        return jax.Array  # type: ignore[no-any-return]
    return type(value) if framework_of(type(value)) else None


def is_tensor(value: Any) -> bool:
    """Whether it is a tensor of any kind: in memory, stored, or only a shape and a dtype."""
    return isinstance(value, StoredTensor) or tensor_class(value) is not None


def children_of(value: Any) -> dict[Any, Any] | None:
    """The saved parts of a container, a record or a module, by key. None for anything else."""
    cls = type(value)
    if cls in custom.BY_CLASS or custom.is_omegaconf(cls):
        return None
    if is_record(cls):
        return {name: child for name, child, _ in saved_fields(value, ANY)}
    if modules.is_module(cls):
        return dict(modules.state_of(value))
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def walk(value: Any, where: str = "the object", depth: int = 0) -> Iterator[Any]:
    """Yield an object and all its parts. Raises `LimitError` if it contains itself."""
    limits.NESTING.check(depth, where)
    yield value
    for child in (children_of(value) or {}).values():
        yield from walk(child, where, depth + 1)


def named_leaves(value: Any, path: Path = ()) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and plain values of a model, under the dotted names that a save gives."""
    limits.NESTING.check(len(path), "the model")
    if not modules.is_random_state(value):
        value = modules.unbox(value)
    if is_tensor(value) or (children := children_of(value)) is None:
        yield dotted(path), value
        return
    for key, child in children.items():
        yield from named_leaves(child, (*path, stored_key(key)))


def is_stored_record(node: Node) -> bool:
    return isinstance(node, Tagged) and node.kind in ("record", "namedtuple")


def stored_children(node: Node) -> dict[Any, Node] | None:
    """The parts of a stored container or record, by key. None for any other node."""
    node = node.value if is_stored_record(node) or custom.is_omegaconf_node(node) else node
    if isinstance(node, dict):
        return {plain_key(key): child for key, child in node.items()}
    return dict(enumerate(node)) if isinstance(node, list | tuple) else None


def stored_key(key: Any) -> Any:
    """Convert a key of `children_of` to the one that `stored_children` has for it."""
    return key.value if isinstance(key, enum.Enum) else key
