"""Equinox modules. A file holds only the names of their functions, which a template supplies."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

from hptio.checkpoint.standard import class_name
from hptio.checkpoint.tree import Node, Tagged
from hptio.schema import flax, modules
from hptio.tensor.frameworks import framework_of

CODE = "hptio.code"


def is_module(cls: Any) -> bool:
    return modules.is_subclass(cls, "equinox", "Module")


def put(module: Any, name: str, value: Any) -> None:
    """Set a field. One that is left to the class's default is no leaf to JAX, and stays so."""
    old = getattr(module, name, None)
    is_same = old is value or (type(old) is type(value) in (int, float, str) and old == value)
    if name in vars(module) or not is_same:
        object.__setattr__(module, name, value)


def replaced(module: Any, values: dict[str, Any]) -> Any:
    """A module like this one, with these values."""
    vars(new := object.__new__(type(module))).update(vars(module))
    for name, value in values.items():
        put(new, name, value)
    return new


def is_code(value: Any) -> bool:
    """Whether it is a function that shows no weights, or a mark of `StateIndex` or `Shared`."""
    if type(value) is object or class_name(type(value)) == "equinox.nn._shared.SharedNode":
        return True
    if isinstance(value, tuple) or modules.is_module(type(value)) or not flax.is_code(value):
        return False
    bound = (value.args, value.keywords) if isinstance(value, functools.partial) else ()
    jax = sys.modules.get("jax")
    parts = jax.tree.leaves([value, bound, getattr(value, "__dict__", ())]) if jax else ()
    return not any(framework_of(type(part)) for part in parts)


def code_node(value: Any) -> Tagged:
    while isinstance(value, functools.partial):
        value = value.func
    return Tagged("custom", CODE, str(getattr(value, "__name__", type(value).__name__)))


def is_code_node(node: Node) -> bool:
    return isinstance(node, Tagged) and node.tag == CODE and node.kind == "custom"


def code_in(node: Node) -> Iterator[Tagged]:
    """The functions in a tree."""
    if is_code_node(node):
        yield node
    elif isinstance(node, Tagged):
        yield from code_in(node.value)
    elif isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from code_in(child)


def stands_for(node: Node, value: Any) -> bool:
    """Whether the node was saved from a function of this one's name."""
    return is_code_node(node) and is_code(value) and node.value == code_node(value).value
