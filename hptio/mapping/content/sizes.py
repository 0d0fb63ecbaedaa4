"""Spells patterns and splits with the config's keys, so that they serve every size of a model."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from hptio.mapping.content.arrangements import Arrangement

_HEADS = re.compile(r"heads?$")
_KV_HEADS = re.compile(r"(key_value|kv)_heads?$|heads?_kv$|query_groups$")
_WIDTHS = re.compile(r"dim|size|embd|width|inner|channels|experts|groups|rank|(^|\.)d_")
_KEY_OR_VALUE = re.compile(r"(^|[._/ ])(w?[kv]|kv|key|value)($|[._/ ])")
_WORDS = {2: "two", 3: "three"}


def _numbers(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.")
        elif type(value) is int and value > 0:
            yield prefix + key, value


def _counts_heads(key: str) -> bool:
    return bool(_KV_HEADS.search(key) or (_HEADS.search(key) and not _WIDTHS.search(key)))


class _Size(NamedTuple):
    #: How unlikely it is to hold for another size of the model.
    risk: int
    size: int | str
    doubt: str = ""


class Sizes:
    """The sizes in one config. `about` is always the names of the tensors that a size is for."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._values = {
            key: value
            for key, value in _numbers(config)
            if _counts_heads(key) or _WIDTHS.search(key)
        }
        #: Where the pair could not show what holds for other sizes of the model.
        self.doubts: dict[str, None] = {}

    def _keys(self, value: int, about: str) -> list[str]:
        """Those with this value, the likeliest first."""
        wants_kv = bool(_KEY_OR_VALUE.search(about))

        def rank(key: str) -> tuple[bool, ...]:
            # The keys of `vision_config` are for tensors with `vision` in their names.
            section = key.rpartition(".")[0].partition("_")[0]
            is_kv = bool(_KV_HEADS.search(key))
            return not _counts_heads(key), not section or section not in about, is_kv != wants_kv

        return sorted((key for key, each in self._values.items() if each == value), key=rank)

    def _size(
        self, value: int, about: str, is_first: bool = False, is_taken: bool = False
    ) -> _Size:
        """An axis is usually heads first, then a fixed 2 or 3, and a width that can be left out.

        `is_taken` says that a later factor of the axis is the fixed one.
        """
        keys = self._keys(value, about)
        is_heads = bool(keys) and _counts_heads(keys[0])
        if value in _WORDS and not (is_first and is_heads) and not is_taken:
            return _Size(1, value)
        if not keys:
            return _Size(4, value, f"the size {value} is in no key of the config, so it is fixed")
        rivals = " and ".join(key for key in keys[1:] if _counts_heads(key) == is_heads)
        doubt = rivals and f"the size {value} is taken for {keys[0]}, but is also {rivals}"
        return _Size((0 if is_first else 2) if is_heads else 3, keys[0], doubt)

    def pattern(self, arrangement: Arrangement, about: str) -> tuple[str, dict[str, int | str]]:
        """`rearrange` and `sizes`. In each axis, the least certain factor is left out."""
        factors, before, after = arrangement
        sized: dict[int, int | str] = {}
        for axis in before:
            if len(axis) > 1:
                first, *later = axis
                sizes = {n: self._size(factors[n], about) for n in later}
                is_taken = len(later) > 1 and any(factors[n] in _WORDS for n in later)
                sizes[first] = self._size(factors[first], about, True, is_taken)
                left_out = max(axis, key=lambda n: (sizes[n].risk, factors[n], n))
                rest = [sizes[n] for n in axis if n != left_out]
                sized |= {n: sizes[n].size for n in axis if n != left_out}
                self.doubts |= dict.fromkeys(each.doubt for each in rest if each.doubt)
                if factors[left_out] in _WORDS and sizes[left_out] in rest:
                    doubt = f"of two factors {factors[left_out]} in an axis, the first is fixed"
                    self.doubts[doubt] = None
        sides = [[list(axis) for axis in side] for side in (before, after)]
        if key := self._single_head(arrangement, about):
            sized = {len(factors): key} | sized
            for side in sides:
                next(axis for axis in side if len(axis) > 1).insert(0, len(factors))
        names = _factor_names([n for axis in sides[0] for n in axis], sized)
        left, right = (" ".join(_spelled([names[n] for n in axis]) for axis in s) for s in sides)
        return f"{left} -> {right}".strip(), {names[n]: size for n, size in sized.items()}

    def _single_head(self, arrangement: Arrangement, about: str) -> str | None:
        """The count of heads, if this is the RoPE reordering of one, where it leaves no trace."""
        factors, *sides = arrangement
        before, after = ([axis for axis in side if len(axis) > 1] for side in sides)
        if len(before) == 1 and len(before[0]) == 2 and after == [before[0][::-1]]:
            keys = filter(_counts_heads, self._keys(1, about))
            return next(keys, None) if 2 in (factors[n] for n in before[0]) else None
        return None

    def proportions(self, lengths: Sequence[int], about: str) -> tuple[int | str, ...]:
        """`split`, for parts of these lengths."""
        unit = math.gcd(*lengths)
        if len(lengths) == 3 and lengths[1] == lengths[2]:
            for kv in filter(_KV_HEADS.search, self._values):
                heads, rest = divmod(lengths[0] * self._values[kv], lengths[1])
                keys = [k for k in self._keys(heads, "") if k != kv and _counts_heads(k)]
                if not rest and (alike := [k for k in keys if _section(k) == _section(kv)]):
                    return alike[0], kv, kv
        if len(set(lengths)) > 1:
            sizes = [self._size(length, about) for length in lengths]
            if all(isinstance(each.size, str) for each in sizes):
                self.doubts |= dict.fromkeys(each.doubt for each in sizes if each.doubt)
                return tuple(each.size for each in sizes)
            ratio = ":".join(str(length // unit) for length in lengths)
            self.doubts[f"the split {ratio} follows from no keys of the config, so it is fixed"] = (
                None
            )
        return tuple(length // unit for length in lengths)


def _section(key: str) -> str:
    return key.rpartition(".")[0]


def _spelled(axis: Sequence[str]) -> str:
    return f"({' '.join(axis)})" if len(axis) > 1 else axis[0] if axis else "1"


def _factor_names(factors: Sequence[int], sized: Mapping[int, int | str]) -> dict[int, str]:
    spare = (f"{letter}{n or ''}" for n in count() for letter in "abcdmnpq")
    names: dict[int, str] = {}
    for factor in factors:
        size = sized.get(factor, 0)
        name = _WORDS.get(size) if isinstance(size, int) else "h" if _counts_heads(size) else None
        names[factor] = name if name and name not in names.values() else next(spare)
    return names
