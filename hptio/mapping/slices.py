"""Basic indices such as `[:, 2:4]`: their text, the gaps they leave, and the shape they cut."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from hptio.schema.values import MismatchError
from hptio.tensor.dtype import Shape
from hptio.tensor.strided import with_ellipsis

Index: TypeAlias = tuple[Any, ...]


def format_index(index: Index) -> str:
    """Write an index as in Python, such as `[:, 2:4]`."""

    def text(item: Any) -> str:
        if not isinstance(item, slice):
            return "..." if item is ... else str(item)
        bounds = ("" if n is None else str(n) for n in (item.start, item.stop, item.step))
        return ":".join(bounds).removesuffix(":")

    return f"[{', '.join(map(text, index))}]"


def parse_index(text: str) -> Index:
    """Read what `format_index` wrote. Raises `ValueError`."""

    def item(word: str) -> Any:
        if word.count(":") in (1, 2):
            return slice(*(int(n) if n.strip() else None for n in word.split(":")))
        return {"...": ..., "None": None}[word] if word in ("...", "None") else int(word)

    words = text.strip().removeprefix("[").removesuffix("]").split(",")
    return tuple(item(word.strip()) for word in words if word.strip())


def _expand_ellipsis(index: Index, unnamed: int) -> list[Any]:
    """Replace an index's `...`, written or implied, with so many full slices."""
    items: list[Any] = list(with_ellipsis(index))
    items[items.index(...) : items.index(...) + 1] = [slice(None)] * unnamed
    return items


def by_axis(index: Index, rank: int) -> list[int | slice]:
    """The integer or the slice that an index applies to each axis of a tensor of this rank."""
    given = tuple(item for item in index if item is not None)
    return _expand_ellipsis(given, rank - sum(item is not ... for item in given))


def bound_past_end(index: Index, shape: Shape) -> int | None:
    """Find a slice's bound beyond its axis. NumPy would clip it, and hide a too small tensor."""
    for item, length in zip(by_axis(index, len(shape)), shape, strict=True):
        if isinstance(item, slice):
            lowest = -length - ((item.step or 1) < 0)
            for bound in (item.start, item.stop):
                if bound is not None and not lowest <= bound <= length:
                    return int(bound)
    return None


def first_gap(shape: Shape, indices: Sequence[Index]) -> tuple[int, ...] | None:
    """Find an element that none of the indices takes. None if they cover the whole shape."""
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
    """For each axis of the whole tensor: its index, and its length in a part of this shape."""
    unnamed = len(shape) - sum(item is None or isinstance(item, slice) for item in index)
    if unnamed < 0:
        raise MismatchError(f"a part of shape {shape} has too few axes for its selection")
    lengths = iter(shape)
    pairs = [
        (i, 1 if isinstance(i, int) else next(lengths)) for i in _expand_ellipsis(index, unnamed)
    ]
    return [(item, length) for item, length in pairs if item is not None]


def _axis_length(uses: Sequence[tuple[int | slice, int]], hinted: list[int]) -> int:
    """Find a length of an axis at which each (index, count) takes that many elements."""

    def fits(length: int) -> bool:
        return all(
            -length <= item < length if isinstance(item, int) else len(range(length)[item]) == count
            for item, count in uses
        )

    # The candidates are the hint, the parts side by side, and the end of each part.
    side_by_side = sum({repr(item): count for item, count in uses}.values())
    ends = []
    for item, count in uses:
        if isinstance(item, int):
            start, stop, step = item, 0, 1
        else:
            start, stop, step = item.start or 0, item.stop or 0, item.step or 1
        end = abs(start) + (count - 1) * abs(step) + 1
        ends += [end, end + max(0, -stop), abs(start)]
    for length in (*hinted, side_by_side, *sorted(ends)):
        if fits(length):
            return length
    raise MismatchError("the shapes of its parts do not fit their selections")


def whole_shape(parts: Sequence[tuple[Index, Shape]], hint: Shape | None) -> Shape:
    """Work out a tensor's shape from the (index, shape) of its parts, preferring the hint's."""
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
