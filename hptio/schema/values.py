"""Compares one stored node with one annotation: converts a plain value, or picks a class."""

import enum
import numbers
import pathlib
import re
from typing import Any, Literal

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Node, Size, Tagged, tensors_of, to_plain
from hptio.schema import custom, records
from hptio.schema.custom import is_tagged_array
from hptio.schema.hints import Hint
from hptio.tensor import DType

_INDEX = re.compile(r"0|[1-9][0-9]{0,17}")


class MismatchError(Exception):
    """A stored node does not fit. Without a message, the caller says "expected X, found Y"."""


def as_index(segment: Any) -> int | None:
    """The number in a segment of a dotted name, such as "12". None for "012" or "-1"."""
    return int(segment) if isinstance(segment, str) and _INDEX.fullmatch(segment) else None


def as_integer(segment: Any) -> int | None:
    """Like `as_index`, but negative numbers too."""
    if isinstance(segment, str) and segment.startswith("-") and (index := as_index(segment[1:])):
        return -index
    return as_index(segment)


def describe(node: Node) -> str:
    """A few words on a node, to follow "found" in a message."""
    if isinstance(node, StoredTensor):
        return f"a {node.dtype} tensor of shape {node.shape}"
    if isinstance(node, Tagged):
        return f"the {node.kind} {node.tag!r:.80}"
    if isinstance(node, dict | list | tuple | set | frozenset):
        return f"a {type(node).__name__} of {len(node)}"
    if isinstance(node, int) and node.bit_length() > 128:
        return "a very large int"
    return "None" if node is None else f"the {type(node).__name__} {node!r:.60}"


def check_dtype(dtype: DType, hint: Hint) -> None:
    """Raise `MismatchError` unless a dtype fits an annotation such as `NDArray[np.float32]`."""
    if not hint.raw_args or hint.framework != "numpy" or dtype.kind == "packed":
        return
    wanted = hint.arg(1).arg(0)

    def allows(scalar: Hint) -> bool:
        if not scalar.is_a(np.generic):
            return True
        # NumPy does not count bfloat16 and float8 among its floats.
        abstract = scalar.origin in (np.floating, np.inexact, np.number)
        return (abstract and dtype.kind == "float") or bool(
            np.issubdtype(dtype.numpy, scalar.origin)
        )

    if not any(map(allows, wanted.members)):
        advice = "; pass dtype= to cast it" if dtype.kind == "float" else ""
        raise MismatchError(f"expected {wanted} elements, found {dtype}{advice}")


def _enum_member(node: Node, cls: type[enum.Enum]) -> enum.Enum:
    # By name where there is one: the values of auto() shift when a member is added.
    if isinstance(node, Tagged) and node.kind == "enum" and (name := node.value[0]) is not None:
        if name not in cls.__members__:
            raise MismatchError(f"{cls.__name__} has no member {name!r:.60}")
        return cls[name]
    return cls(to_plain(node))


def _literal(node: Node, choices: tuple[Any, ...]) -> Any:
    """The choice of a `Literal` that the node equals."""
    for choice in choices:
        try:
            value = (
                _enum_member(node, type(choice))
                if isinstance(choice, enum.Enum)
                else to_plain(node)
            )
        except (MismatchError, ValueError):
            continue
        if type(value) is type(choice) and value == choice:
            return choice
    raise MismatchError


def _kind_rank(cls: type) -> int:
    """Order the kinds of number: booleans, integers, reals, complex numbers."""
    kinds = (bool, np.bool_), numbers.Integral, numbers.Real, numbers.Complex
    return [issubclass(cls, kind) for kind in kinds].index(True)


def _number(value: Any, cls: type) -> Any:
    """Convert a number without loss. Even 2.0 does not become an int, nor 1 a bool."""
    if isinstance(value, np.generic):
        value = value.item()
    if _kind_rank(type(value)) > _kind_rank(cls):
        raise MismatchError
    with np.errstate(all="ignore"):
        result = cls(value)
    exact = result.item() if isinstance(result, np.generic) else result
    is_nan = value != value
    if not (exact == value or is_nan):
        raise MismatchError
    return result


def half_from_bits(bits: int, hint: Hint) -> Any:
    """Interpret an integer of an .ftz file, which holds a float16 or bfloat16 field as its bits."""
    if (
        hint.is_a(np.generic)
        and hint.origin.__name__ in ("float16", "bfloat16")
        and 0 <= bits < 2**16
    ):
        return np.uint16(bits).view(hint.origin)
    if hint.is_a(numbers.Number):
        raise MismatchError(
            f"{bits} may be an integer or the bits of a half-precision float; declare the field "
            "as np.float16, bfloat16 or int"
        )
    return bits


def _convert(value: Any, hint: Hint) -> Any:
    cls = hint.origin
    if hint.is_a(numbers.Number | np.bool_):
        return _number(value, cls)
    if hint.is_a(pathlib.PurePath) and isinstance(value, str | pathlib.PurePath):
        return cls(value)
    if cls is np.dtype:
        return DType(value).numpy
    if (cls.__module__, cls.__name__) == ("torch", "dtype"):
        return DType(value).torch
    if hint.is_a(str | bytes) and issubclass(cls, type(value)):
        return cls(value)
    raise MismatchError


def fit_value(node: Node, hint: Hint) -> Any:
    """Convert a node to the plain value that an annotation asks for. Raises `MismatchError`."""
    # Flat formats hold a NumPy scalar as a tensor of rank 0.
    if isinstance(node, StoredTensor) and not node.shape and hint.is_a(np.generic):
        node = np.asarray(node)[()]
    if tensors_of(node):
        raise MismatchError
    try:
        if hint.origin is Literal:
            return _literal(node, hint.raw_args)
        if hint.is_a(enum.Enum):
            return _enum_member(node, hint.origin)
        value = to_plain(node)
        return value if isinstance(value, hint.origin) else _convert(value, hint)
    except (TypeError, ValueError, OverflowError) as error:
        raise MismatchError from error


def _record_classes(hint: Hint) -> list[tuple[type, Hint]]:
    """Each record class that a hint allows, with the member of the hint that allows it."""
    found = []
    for member in hint.members:
        # A tuple or a mapping takes a record's values, but its subclasses are not candidates.
        is_container = member.is_collection or member.is_mapping
        if records.is_record(member.origin) or (member.is_a(object) and not is_container):
            found += [(cls, member) for cls in records.with_subclasses(member.origin)]
    return found


def has_record_class(hint: Hint) -> bool:
    return bool(_record_classes(hint))


def choose_class(tag: str, bases: tuple[str, ...], hint: Hint) -> tuple[type, Hint]:
    """The class for a stored record, and the member of the hint that allows it."""
    candidates = dict(reversed(_record_classes(hint)))
    named = [cls for cls in candidates if cls.__name__ == tag]
    if len(named) > 1:
        named = [cls for cls in named if records.base_names(cls) == bases] or named
    if len(named) == 1:
        return named[0], candidates[named[0]]
    if named:
        places = ", ".join(sorted(f"{cls.__module__}.{cls.__qualname__}" for cls in named))
        raise MismatchError(f"the stored class {tag!r:.80} could be any of {places}; rename one")
    # With nothing to choose among the name does not matter, so a class can be renamed. But a
    # subclass must not come back as its base just because nobody imported it.
    if len(candidates) == 1:
        ((cls, member),) = candidates.items()
        if cls is member.origin and cls.__name__ not in bases:
            return cls, member
    names = ", ".join(sorted(cls.__name__ for cls in candidates))
    raise MismatchError(
        f"expected one of {names}, found the class {tag!r:.80}; import it before loading"
    )


def is_exact_type(node: Node, member: Hint) -> bool:
    """Whether the node was saved from just this type, rather than being convertible to it."""
    if is_tagged_array(node):
        node = node.value
    if isinstance(node, StoredTensor):
        return member.framework == node.default_framework
    if isinstance(node, Size):
        return member.is_a(tuple) and member.origin in (tuple, type(to_plain(node)))
    if not isinstance(node, Tagged):
        return member.origin is type(node) or (
            member.origin is Literal and any(_equals(node, c) for c in member.raw_args)
        )
    if node.container_class:
        return member.origin is node.container_class
    if node.kind == "enum":
        return member.is_a(enum.Enum) and member.origin.__name__ == node.tag
    if custom.is_omegaconf_node(node):
        return custom.is_omegaconf(member.origin) and member.is_mapping == isinstance(
            node.value, dict
        )
    if node.kind == "custom":
        return node.tag in custom.BY_TAG and custom.BY_TAG[node.tag].cls is member.origin
    if node.kind == "scalar":
        return member.origin is type(to_plain(node))
    return not node.has_children and member.origin in type(to_plain(node)).__mro__


def _equals(value: Any, choice: Any) -> bool:
    return type(value) is type(choice) and bool(value == choice)
