"""Which member of a union, or which subclass, a node belongs to."""

import enum
from typing import Any, Literal

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Node, Size, Tagged, plain
from hptio.schema import custom, omega, records
from hptio.schema.hints import Hint
from hptio.schema.values import MismatchError
from hptio.tensor.interop import jax_interop

FROZEN = "hptio.frozen"


def is_stored_record(node: Node) -> bool:
    return isinstance(node, Tagged) and node.kind in ("record", "namedtuple")


def is_tagged_array(node: Node) -> bool:
    """Whether it is a JAX key, a weakly typed array or a frozen parameter."""
    return (
        isinstance(node, Tagged)
        and node.kind == "custom"
        and (node.tag == FROZEN or jax_interop.is_tag(node.tag))
        and isinstance(node.value, StoredTensor)
    )


def _families(members: tuple[Hint, ...]) -> list[tuple[type, Hint]]:
    # A tuple or a mapping takes a record's values; its subclasses are no candidates.
    classes = (
        member
        for member in members
        if records.is_record(member.origin)
        or (member.is_a(object) and not (member.is_collection or member.is_mapping))
    )
    return [(cls, member) for member in classes for cls in records.family(member.origin)]


def has_record_class(hint: Hint) -> bool:
    return bool(_families(hint.members))


def choose_class(tag: str, bases: tuple[str, ...], hint: Hint) -> tuple[type, Hint]:
    """The class for a stored record, and the member of the hint that allows it."""
    candidates = dict(reversed(_families(hint.members)))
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


def is_own_type(node: Node, member: Hint) -> bool:
    """Whether the node was saved from just this type, rather than being convertible to it."""
    if is_tagged_array(node):
        node = node.value
    if isinstance(node, StoredTensor):
        return member.framework == node.default_framework
    if isinstance(node, Size):
        return member.is_a(tuple) and member.origin in (tuple, type(plain(node)))
    if not isinstance(node, Tagged):
        return member.origin is type(node) or (
            member.origin is Literal and any(_same(node, c) for c in member.raw_args)
        )
    if node.standard_class:
        return member.origin is node.standard_class
    if node.kind == "enum":
        return member.is_a(enum.Enum) and member.origin.__name__ == node.tag
    if omega.is_config_node(node):
        return omega.is_config(member.origin) and member.is_mapping == isinstance(node.value, dict)
    if node.kind == "custom":
        return node.tag in custom.BY_TAG and custom.BY_TAG[node.tag].cls is member.origin
    return (
        not node.has_children
        and member.origin in type(plain(node)).__mro__[: 1 if node.kind == "scalar" else None]
    )


def _same(value: Any, choice: Any) -> bool:
    return type(value) is type(choice) and bool(value == choice)
