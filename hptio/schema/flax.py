"""What Flax's states hold besides their values, all of which comes from the template."""

import dataclasses
import sys
from typing import Any


def is_variable(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, getattr(nnx, "Variable", ()))


def unboxed(value: Any) -> Any:
    """The value of an `nnx.Variable`, and anything else as it is."""
    if not is_variable(value):
        return value
    (content,) = sys.modules["jax"].tree.leaves(value, is_leaf=lambda each: each is not value)
    return content


def boxed_like(variable: Any, content: Any) -> Any:
    """A new variable of the same class and metadata."""
    tree = sys.modules["jax"].tree
    return tree.map(lambda _: content, variable, is_leaf=lambda each: each is not variable)


def put(variable: Any, content: Any) -> None:
    variable.update_from_state(boxed_like(variable, content))


def is_static(field: "dataclasses.Field[Any]") -> bool:
    """Whether JAX passes over it, as Flax or JAX itself marks that."""
    return field.metadata.get("pytree_node") is False or field.metadata.get("static") is True


def is_code(value: Any) -> bool:
    """A function, or a tuple of them such as an Optax optimizer."""
    if isinstance(value, tuple):
        return bool(value) and all(map(is_code, value))
    # A dtype is a class, and a layer may be a dataclass: both can be called, and saved.
    return callable(value) and not (isinstance(value, type) or dataclasses.is_dataclass(value))
