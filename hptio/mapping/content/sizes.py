"""Spells patterns and splits with the config's keys, so that they serve every size of a model."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from hptio.relatives.arrangements import Arrangement, Axes

_HEADS = re.compile(r"heads?$")
_KV_HEADS = re.compile(r"(key_value|kv)_heads?$|heads?_kv$|query_groups$")
_WIDTHS = re.compile(r"dim|size|embd|width|inner|channels|experts|groups|rank|(^|\.)d_")
_HEAD_SIZE = re.compile(r"head_(dim|size)$|(^|\.)d_(kv|head)$")
_MODEL_WIDTH = re.compile(r"(^|\.)(hidden_size|n_embd|d_model|dim|embed_dim)$")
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
        self.doubts = dict.fromkeys(self._too_small())

    def _too_small(self) -> Iterator[str]:
        """A factor of 1 leaves no trace, so even a plain renaming may hide a reordering."""
        values = self._values
        for key, value in values.items():
            if _counts_heads(key) and value == 1:
                yield f"{key} is 1, which hides any order that goes head by head"
            elif _HEAD_SIZE.search(key) and value <= 2:
                yield f"{key} is {value}, which hides the RoPE order"
            elif _counts_heads(key):
                for width in filter(_MODEL_WIDTH.search, values):
                    if _section(width) == _section(key) and values[width] in (value, 2 * value):
                        yield f"{width} over {key} is at most 2, which hides the RoPE order"

    def _keys(self, value: int, about: str) -> list[str]:
        """Those with this value, the likeliest first."""
        wants_kv = bool(_KEY_OR_VALUE.search(about))

        def rank(key: str) -> tuple[bool, ...]:
            # The keys of `vision_config` are for tensors with `vision` in their names.
            section = key.rpartition(".")[0].partition("_")[0]
            is_kv = bool(_KV_HEADS.search(key))
            return not _counts_heads(key), not section or section not in about, is_kv != wants_kv

        return sorted((key for key, each in self._values.items() if each == value), key=rank)

    def _size(self, value: int, about: str, is_first: bool = False) -> _Size:
        """An axis is usually heads first, then a fixed 2 or 3, and a width that can be left out."""
        keys = self._keys(value, about)
        is_heads = bool(keys) and _counts_heads(keys[0])
        if value in _WORDS and not (is_first and is_heads):
            if keys:
                return _Size(1, value, f"the size {value} is fixed, but is also {_and(keys)}")
            if not any(map(_counts_heads, self._values)):
                return _Size(1, value, _in_no_key(value))
            return _Size(1, value)
        if not keys:
            return _Size(4, value, _in_no_key(value))
        rivals = keys[1:] + ["a common fixed factor"] * (value in _WORDS)
        return _Size(
            (0 if is_first else 2) if is_heads else 3, keys[0], _taken(value, keys[0], rivals)
        )

    def _heads(self, value: int, about: str) -> _Size:
        """For a factor that is known to count heads."""
        if keys := list(filter(_counts_heads, self._keys(value, about))):
            return _Size(0, keys[0], _taken(value, keys[0], keys[1:]))
        return _Size(4, value, _in_no_key(value))

    def pattern(self, arrangement: Arrangement, about: str) -> tuple[str, dict[str, int | str]]:
        """`rearrange` and `sizes`. In each axis, the least certain factor is left out."""
        factors, before, after = self._with_single_head(arrangement)
        sized: dict[int, int | str] = {}
        for axis in before:
            if len(axis) < 2:
                continue
            if _is_rope(axis, factors, after):
                two, left_out = sorted(axis[1:], key=lambda n: factors[n] != 2)
                sizes = {axis[0]: self._heads(factors[axis[0]], about), two: _Size(1, 2)}
                is_open = factors[left_out] == 2
            else:
                sizes = {n: self._size(factors[n], about, n == axis[0]) for n in axis}
                left_out = max(axis, key=lambda n: (sizes[n].risk, factors[n], n))
                del sizes[left_out]
                is_open = sum(factors[n] in _WORDS for n in axis) > 1
            sized |= {n: each.size for n, each in sizes.items()}
            self.doubts |= dict.fromkeys(each.doubt for each in sizes.values() if each.doubt)
            if is_open:
                self.doubts["of two factors of 2 or 3 in an axis, either may be the fixed one"] = (
                    None
                )
        names = _factor_names([n for axis in before for n in axis], sized)
        left, right = (
            " ".join(_spelled([names[n] for n in axis]) for axis in side)
            for side in (before, after)
        )
        return f"{left} -> {right}".strip(), {names[n]: size for n, size in sized.items()}

    def _with_single_head(self, arrangement: Arrangement) -> Arrangement:
        """With a factor of 1 for the heads, if this is the RoPE reordering of a single one."""
        factors, *sides = arrangement
        head = len(factors)
        before, after = (tuple((head, *a) if len(a) > 1 else a for a in side) for side in sides)
        divided = [axis for axis in before if len(axis) > 1]
        if (
            any(map(_counts_heads, self._keys(1, "")))
            and len(divided) == sum(len(axis) > 1 for axis in after) == 1
            and _is_rope(divided[0], factors, after)
        ):
            return Arrangement((*factors, 1), before, after)
        return arrangement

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


def _is_rope(axis: Sequence[int], factors: Sequence[int], after: Axes) -> bool:
    """Whether, within each head, a factor of 2 changes places with the rest."""
    if len(axis) != 3:
        return False
    heads, first, second = axis
    return (heads, second, first) in after and 2 in (factors[first], factors[second])


def _and(keys: Sequence[str]) -> str:
    return " and ".join(keys)


def _in_no_key(value: int) -> str:
    return f"the size {value} is in no key of the config, so it is fixed"


def _taken(value: int, key: str, rivals: Sequence[str]) -> str:
    return f"the size {value} is taken for {key}, but is also {_and(rivals)}" if rivals else ""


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
