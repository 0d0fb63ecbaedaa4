"""Basic indices as parts of a tensor: how they are spelled, and what they leave out."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from hptio.schema.values import MismatchError
from hptio.tensor.dtype import Shape
from hptio.tensor.indexing import keeping_rank

Index: TypeAlias = tuple[Any, ...]


def spelled(index: Index) -> str:
    """As it would be written in Python, such as `[:, 2:4]`."""

    def text(item: Any) -> str:
        if not isinstance(item, slice):
            return "..." if item is ... else str(item)
        bounds = ("" if n is None else str(n) for n in (item.start, item.stop, item.step))
        return ":".join(bounds).removesuffix(":")

    return f"[{', '.join(map(text, index))}]"


def parsed(text: str) -> Index:
    """The inverse of `spelled`. Raises `ValueError`."""

    def item(word: str) -> Any:
        if word.count(":") in (1, 2):
            return slice(*(int(n) if n.strip() else None for n in word.split(":")))
        return {"...": ..., "None": None}[word] if word in ("...", "None") else int(word)

    words = text.strip().removeprefix("[").removesuffix("]").split(",")
    return tuple(item(word.strip()) for word in words if word.strip())


def _expanded(index: Index, spare: int) -> list[Any]:
    items: list[Any] = list(keeping_rank(index))
    items[items.index(...) : items.index(...) + 1] = [slice(None)] * spare
    return items


def by_axis(index: Index, rank: int) -> list[int | slice]:
    """What selects from each axis of a tensor of this rank."""
    given = tuple(item for item in index if item is not None)
    return _expanded(given, rank - sum(item is not ... for item in given))


def overhang(index: Index, shape: Shape) -> int | None:
    """A bound of a slice that NumPy would clip, and so hide that the tensor is too small."""
    for item, length in zip(by_axis(index, len(shape)), shape, strict=True):
        if isinstance(item, slice):
            lowest = -length - ((item.step or 1) < 0)
            for bound in (item.start, item.stop):
                if bound is not None and not lowest <= bound <= length:
                    return int(bound)
    return None


def first_gap(shape: Shape, indices: Sequence[Index]) -> tuple[int, ...] | None:
    """An element that none of the indices takes."""
    items = [by_axis(index, len(shape)) for index in indices]
    # The positions on an axis that the same indices take are alike, so one stands for them all.
    grid, positions = [], []
    for axis, length in enumerate(shape):
        taken = np.zeros((len(indices), length), bool)
        for row, each in zip(taken, items, strict=True):
            row[each[axis]] = True
        edges = np.flatnonzero(np.diff(taken, prepend=~taken[:, :1]).any(0))
        firsts = edges[np.sort(np.unique(taken[:, edges], axis=1, return_index=True)[1])]
        grid.append(taken[:, firsts])
        positions.append(firsts)
    covered = np.zeros([len(each) for each in positions], bool)
    for number in range(len(indices)):
        covered[np.ix_(*(taken[number] for taken in grid))] = True
    if covered.all():
        return None
    cell = np.unravel_index(covered.argmin(), covered.shape)
    return tuple(int(each[at]) for each, at in zip(positions, cell, strict=True))


def _counts_by_axis(index: Index, shape: Shape) -> list[tuple[int | slice, int]]:
    """For each axis of the whole: what selects from it, and how many elements that gave."""
    spare = len(shape) - sum(item is None or isinstance(item, slice) for item in index)
    if spare < 0:
        raise MismatchError(f"a part of shape {shape} has too few axes for its selection")
    lengths = iter(shape)
    pairs = [(i, 1 if isinstance(i, int) else next(lengths)) for i in _expanded(index, spare)]
    return [(item, length) for item, length in pairs if item is not None]


def _axis_length(uses: Sequence[tuple[int | slice, int]], hinted: list[int]) -> int:
    def fits(length: int) -> bool:
        return all(
            -length <= item < length if isinstance(item, int) else len(range(length)[item]) == count
            for item, count in uses
        )

    side_by_side = sum({repr(item): count for item, count in uses}.values())
    ends = []
    for item, count in uses:
        start, stop, step = (
            (item, 0, 1)
            if isinstance(item, int)
            else (item.start or 0, item.stop or 0, item.step or 1)
        )
        ends += [
            abs(start) + (count - 1) * abs(step) + 1 + skipped for skipped in (0, max(0, -stop))
        ] + [abs(start)]
    for length in (*hinted, side_by_side, *sorted(ends)):
        if fits(length):
            return length
    raise MismatchError("the shapes of its parts do not fit their selections")


def whole_shape(parts: Sequence[tuple[Index, Shape]], hint: Shape | None) -> Shape:
    """Of a tensor that gives parts of these shapes: the hint's lengths, where they fit."""
    axes = [_counts_by_axis(index, shape) for index, shape in parts]
    if len({len(each) for each in axes}) > 1:
        raise MismatchError("its parts differ in rank")
    hints = [hint] if hint is not None and len(hint) == len(axes[0]) else []
    is_open = all(item == slice(None, None, getattr(item, "step", None)) for item, _ in axes[0])
    if len(parts) == 1 and not (hints or is_open):
        raise MismatchError("one selection alone leaves a gap; map the rest of the tensor too")
    return tuple(
        _axis_length(uses, [each[axis] for each in hints])
        for axis, uses in enumerate(zip(*axes, strict=True))
    )
