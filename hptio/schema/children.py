"""The parts of a caller's object and of a stored tree, under keys that agree."""

import enum
import sys
from collections.abc import Mapping
from typing import Any

from hptio.checkpoint.tree import Node, plain_key
from hptio.runtime import limits
from hptio.schema import custom, modules, omega, records
from hptio.schema.choices import is_stored_record
from hptio.schema.hints import ANY
from hptio.tensor.frameworks import framework_of


def tensor_class(value: Any) -> type | None:
    """The class of a tensor, or of the one that a `jax.ShapeDtypeStruct` stands for."""
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.ShapeDtypeStruct):
        return jax.Array  # type: ignore[no-any-return]
    return type(value) if framework_of(type(value)) else None


def children_of(value: Any) -> dict[Any, Any] | None:
    """What is saved of a container, a record or a module, by key. None for anything else."""
    cls = type(value)
    if cls in custom.BY_CLASS or omega.is_config(cls):
        return None
    if records.is_record(cls):
        return {name: child for name, child, _ in records.saved_fields(value, ANY)}
    if modules.is_module(cls):
        return dict(modules.state_of(value))
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def check_nesting(value: Any, where: str, depth: int = 0) -> None:
    """Raises `LimitError` for one that contains itself, so that other walks need not count."""
    limits.NESTING.check(depth, where)
    for child in (children_of(value) or {}).values():
        check_nesting(child, where, depth + 1)


def stored_children(node: Node) -> dict[Any, Node] | None:
    node = node.value if is_stored_record(node) or omega.is_config_node(node) else node
    if isinstance(node, dict):
        return {plain_key(key): child for key, child in node.items()}
    return dict(enumerate(node)) if isinstance(node, list | tuple) else None


def stored_key(key: Any) -> Any:
    """A key of an instance as `stored_children` gives it."""
    return key.value if isinstance(key, enum.Enum) else key
