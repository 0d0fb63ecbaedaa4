"""Type annotations, parsed into one form, and the markers `Skip` and `Renamed` for fields."""

import sys
import types
import typing
from collections import abc
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, Union, get_args, get_origin

from hptio.errors import SchemaError
from hptio.tensor.frameworks import Framework, framework_of


@dataclass(frozen=True)
class Skip:
    """Marks a field as neither saved nor loaded. It takes its default, or `__post_init__` sets it.

    Example:
        >>> @dataclass
        ... class Net(hptio.Savable):
        ...     cache: Annotated[int, hptio.Skip()] = 0
        >>> Net(cache=5).save("net.hpt")
        >>> Net.load("net.hpt")
        Net(cache=0)
    """


@dataclass(frozen=True, init=False)
class Renamed:
    """Marks a field with its earlier names, under which old files hold it.

    Args:
        name: The latest of them.
        *older: Those before it.

    Raises:
        TypeError: If a name is not a string.

    Example:
        >>> hptio.save({"n_head": 12}, "old.hpt")
        >>> @dataclass
        ... class Net(hptio.Savable):
        ...     heads: Annotated[int, hptio.Renamed("n_head")]
        >>> Net.load("old.hpt")
        Net(heads=12)
    """

    names: tuple[str, ...]

    def __init__(self, name: str, /, *older: str) -> None:
        if not all(isinstance(each, str) for each in (name, *older)):
            raise TypeError(f"Renamed takes field names, not {(name, *older)!r}")
        object.__setattr__(self, "names", (name, *older))


M = TypeVar("M")

_QUALIFIERS = (typing.Final, typing.Required, typing.NotRequired)


def _recursive_alias(name: str) -> Any:
    """Find an alias that names itself, as Optax's ArrayTree does, in any imported module."""
    for module in list(sys.modules.values()):
        alias = vars(module).get(name) if type(module) is types.ModuleType else None
        if get_origin(alias) and repr(name) in repr(alias):
            return alias
    return None


@dataclass(frozen=True)
class Scope:
    """What the names and the type variables in an annotation stand for."""

    where: str = ""
    names: dict[str, Any] = field(default_factory=dict)
    variables: Mapping[Any, "Hint"] = field(default_factory=dict)

    def evaluate(self, text: str) -> Any:
        """Resolve an annotation that was written as a string."""
        # The text is an annotation in the program's own source, never anything from a file.
        try:
            return eval(text, self.names)
        except (NameError, AttributeError) as error:
            if alias := _recursive_alias(text):
                self.names[text] = alias
                return alias
            raise SchemaError(
                f"{self.where}: cannot resolve the annotation {text!r} ({error}); define or import "
                "that name at module level, outside `if TYPE_CHECKING`"
            ) from error


@dataclass(frozen=True, eq=False)
class Hint:
    """A parsed annotation: `list[int]` has the origin `list`, and the hint of `int` in `args`."""

    #: A class, or `Any`, `Union` or `Literal`.
    origin: Any
    raw_args: tuple[Any, ...] = ()
    scope: Scope = field(default_factory=Scope)
    #: The extra arguments of `Annotated`.
    markers: tuple[Any, ...] = ()
    #: The annotations of a TypedDict's keys.
    keys: Mapping[str, Any] = field(default_factory=dict)
    #: Whether this `Any` stands for a type variable that was given no argument.
    unbound: bool = False
    #: The jaxtyping annotation that gives a tensor's dtypes and axes.
    array: Any = None

    def with_markers(self, *markers: Any) -> "Hint":
        return replace(self, markers=(*self.markers, *markers))

    def entry(self, key: Any) -> "Hint":
        """The hint of a mapping's value under this key."""
        return parse(self.keys[key], self.scope) if self.keys and key in self.keys else self.arg(1)

    @cached_property
    def args(self) -> tuple["Hint", ...]:
        # Parsed only when needed, since an alias may contain itself.
        return tuple(parse(arg, self.scope) for arg in self.raw_args if arg is not ...)

    def arg(self, index: int) -> "Hint":
        return self.args[index] if index < len(self.args) else ANY

    def is_a(self, cls: type | types.UnionType) -> bool:
        """Whether it names a subclass of `cls`. `is_a(object)` asks if it names any class."""
        return (
            isinstance(self.origin, type)
            and self.origin is not Any
            and issubclass(self.origin, cls)
        )

    @cached_property
    def framework(self) -> Framework | None:
        """The framework whose tensor class it names, if any."""
        return framework_of(self.origin) if self.is_a(object) else None

    @cached_property
    def is_protocol(self) -> bool:
        return self.is_a(object) and typing.Protocol in self.origin.__bases__

    @cached_property
    def is_mapping(self) -> bool:
        return self.is_a(Mapping)

    @cached_property
    def is_collection(self) -> bool:
        """Whether it names a sequence or a set, other than a string."""
        if self.origin in (abc.Iterable, abc.Collection):
            return True
        return self.is_a(abc.Sequence | abc.Set) and not self.is_a(str | bytes)

    @cached_property
    def fixed_length(self) -> int | None:
        """The number of items of a tuple such as `tuple[int, str]`."""
        if self.origin is tuple and self.raw_args and ... not in self.raw_args:
            return len(self.args)
        return None

    def item(self, index: int) -> "Hint":
        """The hint of a collection's item at this index."""
        return self.arg(0 if self.fixed_length is None else index)

    @cached_property
    def members(self) -> tuple["Hint", ...]:
        """The members of a union other than None. Any other hint is its own only member."""
        alternatives = self.args if self.origin is Union else (self,)
        return tuple(member for member in alternatives if member.origin is not types.NoneType)

    @property
    def is_optional(self) -> bool:
        return self.origin is Union and len(self.members) < len(self.args)

    def narrowed(self, value: object) -> "Hint":
        """The member of a union that describes this value."""
        if self.origin is not Union:
            return self
        if len(self.members) == 1:
            return self.members[0]
        classes = type(value).__mro__
        fitting = [member for member in self.members if member.origin in classes] or [
            member
            for member in self.members
            if (member.is_collection or member.is_mapping) and isinstance(value, member.origin)
        ]
        return fitting[0] if fitting else ANY

    @cached_property
    def is_skipped(self) -> bool:
        return any(isinstance(marker, Skip) or marker is Skip for marker in self.markers)

    def marked(self, cls: type[M]) -> list[M]:
        """Its markers of this class."""
        return [marker for marker in self.markers if isinstance(marker, cls)]

    def __str__(self) -> str:
        if self.origin is Union:
            return " | ".join(map(str, self.args))
        if self.origin is Literal:
            return f"one of {', '.join(map(repr, self.raw_args))}"
        return "None" if self.origin is types.NoneType else str(self.origin.__name__)


ANY = Hint(Any)
UNBOUND = Hint(Any, unbound=True)


def is_subclass(cls: Any, library: str, name: str) -> bool:
    """Whether `cls` derives from a library's class. The library is not imported."""
    base = getattr(sys.modules.get(library), name, None)
    return base is not None and isinstance(cls, type) and issubclass(cls, base)


def _union(members: list[Hint], scope: Scope) -> Hint:
    """The hint for a union of these members, with nested unions flattened."""
    markers: tuple[Any, ...] = ()
    present = [member for member in members if member.origin is not types.NoneType]
    if len(present) == 1:
        # Annotated[X, m] | None means Annotated[X | None, m].
        markers = present[0].markers
        members = [replace(member, markers=()) for member in members]
    flat: list[Hint] = []
    for member in members:
        flat += member.args if member.origin is Union and not member.markers else [member]
    return Hint(Union, tuple(flat), scope, markers)


def parse(annotation: Any, scope: Scope) -> Hint:
    """Turn an annotation into a `Hint`. One that cannot be checked becomes `ANY`."""
    if isinstance(annotation, Hint):
        return annotation
    if isinstance(annotation, str | ForwardRef):
        return parse(scope.evaluate(getattr(annotation, "__forward_arg__", annotation)), scope)  # type: ignore[arg-type]
    if isinstance(annotation, TypeVar):
        return scope.variables.get(annotation) or parse(annotation.__bound__ or UNBOUND, scope)
    if isinstance(annotation, typing.NewType):
        return parse(annotation.__supertype__, scope)
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return parse(args[0], scope).with_markers(*args[1:])
    if any(origin is qualifier for qualifier in _QUALIFIERS):
        return parse(args[0] if args else Any, scope)
    if type(origin).__name__ == "TypeAliasType":
        variables = dict(
            zip(origin.__type_params__, (parse(arg, scope) for arg in args), strict=False)
        )
        names = scope.names | vars(sys.modules.get(origin.__module__, typing))
        return parse(origin.__value__, Scope(scope.where, names, variables))
    if origin is Union or origin is types.UnionType:
        return _union([parse(arg, scope) for arg in args], scope)
    if type(origin).__name__ == "tensortype":
        # torch.FloatTensor and its like are not subclasses of Tensor, and stand for any precision.
        return Hint(sys.modules["torch"].Tensor)
    if type(origin).__module__.startswith("jaxtyping."):
        # jaxtyping's PyTree says nothing of the structure.
        is_array = hasattr(origin, "array_type")
        return replace(parse(origin.array_type, scope), array=origin) if is_array else ANY
    if origin is None:
        return Hint(types.NoneType)
    if typing.is_typeddict(origin):
        names = scope.names | vars(sys.modules.get(origin.__module__, typing))
        return Hint(dict, scope=replace(scope, names=names), keys=origin.__annotations__)
    if origin is Literal or (isinstance(origin, type) and origin not in (Any, object)):
        return Hint(origin, args, scope)
    return ANY
