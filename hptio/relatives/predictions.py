"""Expressions that predict a tensor from others, like a `Map` with all its sizes filled in.

Each node stands for a flat sequence of elements. Leaves are cast to the predicted tensor's dtype.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.tensor import DType

#: The dtypes between which a prediction casts. The specification fixes each cast to the bit.
CASTABLE = frozenset(map(DType, ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]))
#: The longest chain of predictions from tensors of the same file.
MAX_SAME_FILE_DEPTH = 2


class Leaf(NamedTuple):
    """A tensor of base number `base` by its name, or if that is None, of this file by number."""

    base: int | None
    key: str | int
    tensor: StoredTensor


class View(NamedTuple):
    """A strided view of another node, which covers slices and permutations of axes."""

    of: "Prediction"
    selection: Selection


class ConcatPrediction(NamedTuple):
    """Parts side by side, each cut into the same number of rows. With one row, end to end."""

    parts: tuple["Prediction", ...]
    rows: int = 1


class Zeros(NamedTuple):
    """Zeros for elements that nothing predicts, such as the rows added to a vocabulary."""

    size: int


class Quantised(NamedTuple):
    """GGUF blocks of the type `kind`, predicted by quantising another node's values."""

    of: "Prediction"
    kind: str
    dtype: DType


Prediction: TypeAlias = Leaf | View | ConcatPrediction | Zeros | Quantised


class ScoredPrediction(NamedTuple):
    """A prediction and its error, as `Sampler.distance` measures that."""

    distance: float
    prediction: Prediction


def can_cast(source: DType, target: DType) -> bool:
    return source is target or (source in CASTABLE and target in CASTABLE)


def values_of(tensor: StoredTensor) -> StoredTensor:
    """The tensor itself, or for quantised blocks their dequantised values."""
    return tensor.expanded or tensor


def value_count(node: Prediction) -> int:
    if isinstance(node, Leaf):
        return math.prod(values_of(node.tensor).shape)
    if isinstance(node, View):
        return math.prod(node.selection.shape)
    if isinstance(node, ConcatPrediction):
        return sum(map(value_count, node.parts))
    return node.size if isinstance(node, Zeros) else value_count(node.of)


def leaves_of(node: Prediction) -> Iterator[Leaf]:
    if isinstance(node, Leaf):
        yield node
    elif isinstance(node, ConcatPrediction):
        for part in node.parts:
            yield from leaves_of(part)
    elif not isinstance(node, Zeros):
        yield from leaves_of(node.of)


def first_leaf(node: Prediction) -> Leaf:
    return next(leaves_of(node))


def view_of(node: Prediction, selection: Selection) -> Prediction:
    """A `View`, or the node itself if the selection takes all of it in order."""
    is_in_order = selection == Selection.everything(selection.shape)
    is_whole = is_in_order and math.prod(selection.shape) == value_count(node)
    return node if is_whole else View(node, selection)


def concat_of(parts: list[Prediction], rows: int = 1) -> Prediction:
    """A `ConcatPrediction`, or the only part."""
    return parts[0] if len(parts) == 1 else ConcatPrediction(tuple(parts), rows)
