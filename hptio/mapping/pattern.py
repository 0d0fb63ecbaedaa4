"""Parses einops' notation for `rearrange`, and turns it into a strided view of a tensor."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from hptio.checkpoint.selection import Selection
from hptio.schema.values import MismatchError
from hptio.tensor.dtype import Shape

#: One side of a pattern: for each axis, the names of its factors. "a (b c)" is ((a,), (b, c)).
Side: TypeAlias = tuple[tuple[str, ...], ...]

_ELLIPSIS = "..."
#: Stands for `(...)`, which is one axis.
_ELLIPSIS_GROUP = "(...)"


def _parse_side(text: str) -> Side:
    axes: list[tuple[str, ...]] = []
    for group, word in re.findall(r"\(([^()]*)\)|([^\s()]+|[()])", text):
        names = tuple(name for name in (word or group).split() if name != "1")
        for name in names:
            if name != _ELLIPSIS and not name.isidentifier():
                raise ValueError(f"expected the name of an axis, 1 or ..., found {name!r}")
        axes.append(
            names if word else tuple(_ELLIPSIS_GROUP if n == _ELLIPSIS else n for n in names)
        )
    return tuple(axes)


def _names(side: Side) -> list[str]:
    return [name.strip("()") for axis in side for name in axis]


def _expand_ellipsis(side: Side, names: list[str]) -> Side:
    """Replace `...` with these names of axes."""
    axes: list[tuple[str, ...]] = []
    for axis in side:
        if axis == (_ELLIPSIS,):
            axes += [(name,) for name in names]
        elif _ELLIPSIS_GROUP in axis:
            at = axis.index(_ELLIPSIS_GROUP)
            axes.append((*axis[:at], *names, *axis[at + 1 :]))
        else:
            axes.append(axis)
    return tuple(axes)


class Pattern(NamedTuple):
    """A parsed pattern, such as "(heads d) in -> in heads d"."""

    left: Side
    right: Side

    @classmethod
    @lru_cache(256)
    def parse(cls, text: str) -> "Pattern":
        """Parse a pattern. Raises `ValueError` if it is malformed."""
        try:
            if text.count("->") != 1:
                raise ValueError("expected one ->")
            left, right = map(_parse_side, text.split("->"))
            before, after = _names(left), _names(right)
            if unpaired := set(before) ^ set(after):
                raise ValueError(f"{min(unpaired)!r} is on one side only")
            if not len(before) == len(after) == len(set(before)):
                raise ValueError("an axis is named twice on one side")
            if any(_ELLIPSIS_GROUP in axis for axis in left):
                raise ValueError("on the left, ... cannot be in parentheses")
        except ValueError as error:
            raise ValueError(f"rearrange={text!r}: {error}") from None
        return cls(left, right)

    @property
    def names(self) -> list[str]:
        return _names(self.left)

    def reversed(self) -> "Pattern":
        return Pattern(self.right, self.left)

    def for_rank(self, rank: int) -> "Pattern":
        """The pattern for a tensor of this rank, with a name for each axis that `...` covers."""
        if any(_ELLIPSIS_GROUP in axis for axis in self.left):
            raise MismatchError("the lengths of the axes that (...) joined are unknown; pass like=")
        has_ellipsis = (_ELLIPSIS,) in self.left
        named = len(self.left) - has_ellipsis
        if rank < named or (rank > named and not has_ellipsis):
            raise MismatchError(f"expected {'at least ' * has_ellipsis}{named} axes")
        rest = [f"...{number}" for number in range(rank - named)]
        return Pattern(_expand_ellipsis(self.left, rest), _expand_ellipsis(self.right, rest))

    def lengths(
        self, shape: Shape, sizes: Mapping[str, int], hints: Mapping[str, int] | None = None
    ) -> dict[str, int]:
        """Work out the length of every factor. `hints` count only where `sizes` leave a choice."""
        lengths = dict(sizes)
        for axis, length in zip(self.left, shape, strict=True):
            unknown = [name for name in axis if name not in lengths]
            if len(unknown) > 1 and hints:
                lengths |= {name: hints[name] for name in unknown}
            elif len(unknown) > 1:
                raise MismatchError(f"sizes must give all but one of {', '.join(unknown)}")
            elif unknown:
                known = math.prod(lengths[name] for name in axis if name in lengths)
                lengths[unknown[0]] = length // max(1, known)
            if math.prod(lengths[name] for name in axis) != length:
                given = ", ".join(f"{n}={lengths[n]}" for n in axis if [n] != unknown)
                raise MismatchError(
                    f"{length} is not ({' '.join(axis)}) with {given or 'no factors'}"
                )
        return lengths

    def layout(self, lengths: Mapping[str, int]) -> tuple[Selection, Shape]:
        """The view that puts the factors in their new order, and the shape that joins them."""
        before = [name for axis in self.left for name in axis]
        after = [name for axis in self.right for name in axis]
        strides = Selection.everything(tuple(lengths[name] for name in before)).strides
        selection = Selection(
            0, tuple(lengths[n] for n in after), tuple(strides[before.index(n)] for n in after)
        )
        return selection, tuple(math.prod(lengths[name] for name in axis) for axis in self.right)
