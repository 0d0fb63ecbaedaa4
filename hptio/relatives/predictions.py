"""How a tensor is predicted from others: a `Map` with all its sizes filled in.

A node stands for a flat run of elements. Its leaves are cast to the dtype that is wanted.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.tensor import DType

#: The dtypes between which a prediction casts. The specification fixes each cast to the bit.
CASTABLE = frozenset(map(DType, ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]))
#: How many tensors of its own file may lie beneath a tensor, one under the other.
DEEPEST_WITHIN = 2


class Leaf(NamedTuple):
    """A tensor of a base by its name, or with no base, one of the same file by its number."""

    base: int | None
    key: str | int
    tensor: StoredTensor


class View(NamedTuple):
    """Some elements in some order, which is what `split` and `rearrange` come to."""

    of: "Prediction"
    selection: Selection


class Concat(NamedTuple):
    """Parts side by side, each cut into the same number of rows. With one row, end to end."""

    parts: tuple["Prediction", ...]
    rows: int = 1


class Zeros(NamedTuple):
    """What no relative has, such as the rows that were added to a vocabulary."""

    size: int


class Quantised(NamedTuple):
    """GGUF blocks of the type `kind`, from the values that they were made of."""

    of: "Prediction"
    kind: str
    dtype: DType


Prediction: TypeAlias = Leaf | View | Concat | Zeros | Quantised


class Match(NamedTuple):
    #: As `samples.distance` has it.
    distance: float
    prediction: Prediction


def can_cast(source: DType, target: DType) -> bool:
    return source is target or (source in CASTABLE and target in CASTABLE)


def values_of(tensor: StoredTensor) -> StoredTensor:
    """What a tensor is compared by: itself, or for quantised blocks what they stand for."""
    return tensor.expanded or tensor


def value_count(node: Prediction) -> int:
    """Its number of values."""
    if isinstance(node, Leaf):
        return math.prod(values_of(node.tensor).shape)
    if isinstance(node, View):
        return math.prod(node.selection.shape)
    if isinstance(node, Concat):
        return sum(map(value_count, node.parts))
    return node.size if isinstance(node, Zeros) else value_count(node.of)


def leaves_of(node: Prediction) -> Iterator[Leaf]:
    if isinstance(node, Leaf):
        yield node
    elif not isinstance(node, Zeros):
        for part in node.parts if isinstance(node, Concat) else [node.of]:
            yield from leaves_of(part)


def viewed(node: Prediction, selection: Selection) -> Prediction:
    """With no `View` where that would change nothing."""
    is_in_order = selection == Selection.everything(selection.shape)
    is_whole = is_in_order and math.prod(selection.shape) == value_count(node)
    return node if is_whole else View(node, selection)


def concatenated(parts: list[Prediction], rows: int = 1) -> Prediction:
    return parts[0] if len(parts) == 1 else Concat(tuple(parts), rows)
