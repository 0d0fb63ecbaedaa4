"""einops' notation for `rearrange`, as a selection instead of a copy."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from hptio.checkpoint.selection import Selection
from hptio.schema.values import MismatchError
from hptio.tensor.dtype import Shape

#: For each axis, the names of its factors.
Side: TypeAlias = tuple[tuple[str, ...], ...]

_REST = "..."
#: Stands for `(...)`, which is one axis.
_REST_JOINED = "(...)"


def _side(text: str) -> Side:
    axes: list[tuple[str, ...]] = []
    for group, word in re.findall(r"\(([^()]*)\)|([^\s()]+|[()])", text):
        names = tuple(name for name in (word or group).split() if name != "1")
        for name in names:
            if name != _REST and not name.isidentifier():
                raise ValueError(f"expected the name of an axis, 1 or ..., found {name!r}")
        axes.append(names if word else tuple(_REST_JOINED if n == _REST else n for n in names))
    return tuple(axes)


def _names(side: Side) -> list[str]:
    return [name.strip("()") for axis in side for name in axis]


def _spelled_out(side: Side, rest: list[str]) -> Side:
    axes: list[tuple[str, ...]] = []
    for axis in side:
        if axis == (_REST,):
            axes += [(name,) for name in rest]
        else:
            axes.append(
                tuple(n for name in axis for n in (rest if name == _REST_JOINED else [name]))
            )
    return tuple(axes)


class Pattern(NamedTuple):
    left: Side
    right: Side

    @classmethod
    @lru_cache(256)
    def parse(cls, text: str) -> "Pattern":
        """Raises `ValueError`."""
        try:
            if text.count("->") != 1:
                raise ValueError("expected one ->")
            left, right = map(_side, text.split("->"))
            before, after = _names(left), _names(right)
            if lone := set(before) ^ set(after):
                raise ValueError(f"{min(lone)!r} is on one side only")
            if not len(before) == len(after) == len(set(before)):
                raise ValueError("an axis is named twice on one side")
            if any(_REST_JOINED in axis for axis in left):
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
        """With a name for each axis that `...` stands for in a tensor of this rank."""
        if any(_REST_JOINED in axis for axis in self.left):
            raise MismatchError("the axes in (...) cannot be told apart again; pass like=")
        has_rest = (_REST,) in self.left
        named = len(self.left) - has_rest
        if rank < named or (rank > named and not has_rest):
            raise MismatchError(f"expected {'at least ' * has_rest}{named} axes")
        rest = [f"...{number}" for number in range(rank - named)]
        return Pattern(_spelled_out(self.left, rest), _spelled_out(self.right, rest))

    def lengths(
        self, shape: Shape, sizes: Mapping[str, int], hints: Mapping[str, int] | None = None
    ) -> dict[str, int]:
        """Of every factor. `hints` count only where `sizes` leave a choice."""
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
        """The factors in their new order, and the shape that they are then joined into."""
        before = [name for axis in self.left for name in axis]
        after = [name for axis in self.right for name in axis]
        strides = Selection.everything(tuple(lengths[name] for name in before)).strides
        selection = Selection(
            0, tuple(lengths[n] for n in after), tuple(strides[before.index(n)] for n in after)
        )
        return selection, tuple(math.prod(lengths[name] for name in axis) for axis in self.right)
