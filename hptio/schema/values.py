"""Whether a leaf of a tree fits an annotation, and as which value."""

import enum
import numbers
import pathlib
import re
from typing import Any, Literal

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Node, Tagged, plain, tensors_of
from hptio.schema.hints import Hint
from hptio.tensor import DType

_INDEX = re.compile(r"0|[1-9][0-9]{0,17}")


class MismatchError(Exception):
    """A node does not fit. The message, if any, says more than the two types would."""


def as_index(segment: Any) -> int | None:
    """The number that a part of a name spells, if `str` would spell it so."""
    return int(segment) if isinstance(segment, str) and _INDEX.fullmatch(segment) else None


def as_integer(segment: Any) -> int | None:
    """Like `as_index`, but negative numbers too."""
    if isinstance(segment, str) and segment.startswith("-") and (index := as_index(segment[1:])):
        return -index
    return as_index(segment)


def describe(node: Node) -> str:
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
    """For annotations such as `NDArray[np.float32]`."""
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


def _member(node: Node, cls: type[enum.Enum]) -> enum.Enum:
    # By name where there is one: the values of auto() shift when a member is added.
    if isinstance(node, Tagged) and node.kind == "enum" and (name := node.value[0]) is not None:
        if name not in cls.__members__:
            raise MismatchError(f"{cls.__name__} has no member {name!r:.60}")
        return cls[name]
    return cls(plain(node))


def _literal(node: Node, choices: tuple[Any, ...]) -> Any:
    for choice in choices:
        try:
            value = _member(node, type(choice)) if isinstance(choice, enum.Enum) else plain(node)
        except (MismatchError, ValueError):
            continue
        if type(value) is type(choice) and value == choice:
            return choice
    raise MismatchError


def _number(value: Any, cls: type) -> Any:
    """The value in another numeric type, if nothing is lost and the type is no narrower in kind."""
    if isinstance(value, np.generic):
        value = value.item()
    tower = (bool, np.bool_), numbers.Integral, numbers.Real, numbers.Complex
    ranks = [[issubclass(each, kind) for kind in tower].index(True) for each in (type(value), cls)]
    with np.errstate(all="ignore"):
        result = cls(value)
    exact = result.item() if isinstance(result, np.generic) else result
    if ranks[0] > ranks[1] or not (exact == value or value != value):
        raise MismatchError
    return result


def half_from_bits(bits: int, hint: Hint) -> Any:
    """Hpt writes an f16 or bf16 field as the integer of its bits, and other floats with a point."""
    if (
        hint.is_a(np.generic)
        and hint.origin.__name__ in ("float16", "bfloat16")
        and 0 <= bits < 2**16
    ):
        return np.uint16(bits).view(hint.origin)
    if hint.is_a(numbers.Number):
        raise MismatchError(
            f"{bits} may be the bits of a half; declare it as np.float16, bfloat16 or int"
        )
    return bits


def _converted(value: Any, hint: Hint) -> Any:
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
    """The plain value that a node gives for a leaf annotation. Raises `MismatchError`."""
    # Flat formats hold a NumPy scalar as a tensor of rank 0.
    if isinstance(node, StoredTensor) and not node.shape and hint.is_a(np.generic):
        node = np.asarray(node)[()]
    if tensors_of(node):
        raise MismatchError
    try:
        if hint.origin is Literal:
            return _literal(node, hint.raw_args)
        if hint.is_a(enum.Enum):
            return _member(node, hint.origin)
        value = plain(node)
        return value if isinstance(value, hint.origin) else _converted(value, hint)
    except (TypeError, ValueError, OverflowError) as error:
        raise MismatchError from error
