"""Writes patterns and splits with the config's keys, so that they serve every size of a model."""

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
    """Yield the positive integers of a config, by dotted key."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.")
        elif type(value) is int and value > 0:
            yield prefix + key, value


def _counts_heads(key: str) -> bool:
    return bool(_KV_HEADS.search(key) or (_HEADS.search(key) and not _WIDTHS.search(key)))


class _Size(NamedTuple):
    """A size for a rule, as a number or a key, and what the user should check about it."""

    #: How unlikely it is to hold for another size of the model.
    risk: int
    size: int | str
    doubt: str = ""


class ConfigSizes:
    """Chooses the keys of one config for the sizes that were found in tensors.

    `tensor_names` holds the names of the tensors concerned, which decide among equal keys.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._values = {
            key: value
            for key, value in _numbers(config)
            if _counts_heads(key) or _WIDTHS.search(key)
        }
        #: Where the pair could not show what holds for other sizes of the model.
        self.doubts = dict.fromkeys(self._doubts_of_small_sizes())

    def _doubts_of_small_sizes(self) -> Iterator[str]:
        """Yield a doubt for each size so small that a mere renaming may hide a reordering."""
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

    def _keys(self, value: int, tensor_names: str) -> list[str]:
        """The keys with this value, the likeliest first."""
        wants_kv = bool(_KEY_OR_VALUE.search(tensor_names))

        def rank(key: str) -> tuple[bool, ...]:
            # The keys of `vision_config` are for tensors with `vision` in their names.
            section = key.rpartition(".")[0].partition("_")[0]
            is_kv = bool(_KV_HEADS.search(key))
            return (
                not _counts_heads(key),
                not section or section not in tensor_names,
                is_kv != wants_kv,
            )

        return sorted((key for key, each in self._values.items() if each == value), key=rank)

    def _size(self, value: int, tensor_names: str, is_first: bool = False) -> _Size:
        """Choose the size for a factor. An axis is usually heads, a fixed 2 or 3, and a width."""
        keys = self._keys(value, tensor_names)
        is_heads = bool(keys) and _counts_heads(keys[0])
        if value in _WORDS and not (is_first and is_heads):
            if keys:
                return _Size(
                    1, value, f"the size {value} is fixed, but is also {' and '.join(keys)}"
                )
            if not any(map(_counts_heads, self._values)):
                return _Size(1, value, _doubt_fixed(value))
            return _Size(1, value)
        if not keys:
            return _Size(4, value, _doubt_fixed(value))
        alternatives = keys[1:] + ["a common fixed factor"] * (value in _WORDS)
        return _Size(
            (0 if is_first else 2) if is_heads else 3,
            keys[0],
            _doubt_ambiguous(value, keys[0], alternatives),
        )

    def _heads(self, value: int, tensor_names: str) -> _Size:
        """Choose the size for a factor that is known to count heads."""
        if keys := list(filter(_counts_heads, self._keys(value, tensor_names))):
            return _Size(0, keys[0], _doubt_ambiguous(value, keys[0], keys[1:]))
        return _Size(4, value, _doubt_fixed(value))

    def pattern(
        self, arrangement: Arrangement, tensor_names: str
    ) -> tuple[str, dict[str, int | str]]:
        """Write a map's `rearrange` and `sizes`. The least certain factor of an axis gets none."""
        factors, before, after = self._with_single_head(arrangement)
        sized: dict[int, int | str] = {}
        for axis in before:
            if len(axis) < 2:
                continue
            if _is_rope(axis, factors, after):
                two, left_out = sorted(axis[1:], key=lambda n: factors[n] != 2)
                sizes = {axis[0]: self._heads(factors[axis[0]], tensor_names), two: _Size(1, 2)}
                is_ambiguous = factors[left_out] == 2
            else:
                sizes = {n: self._size(factors[n], tensor_names, n == axis[0]) for n in axis}
                left_out = max(axis, key=lambda n: (sizes[n].risk, factors[n], n))
                del sizes[left_out]
                is_ambiguous = sum(factors[n] in _WORDS for n in axis) > 1
            sized |= {n: each.size for n, each in sizes.items()}
            self.doubts |= dict.fromkeys(each.doubt for each in sizes.values() if each.doubt)
            if is_ambiguous:
                doubt = "of two factors of 2 or 3 in an axis, either may be the fixed one"
                self.doubts[doubt] = None
        names = _factor_names([n for axis in before for n in axis], sized)
        left, right = (
            " ".join(_format_axis([names[n] for n in axis]) for axis in side)
            for side in (before, after)
        )
        return f"{left} -> {right}".strip(), {names[n]: size for n, size in sized.items()}

    def _with_single_head(self, arrangement: Arrangement) -> Arrangement:
        """Add a factor of 1 for the heads, if this is the RoPE reordering of a single head."""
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

    def proportions(self, lengths: Sequence[int], tensor_names: str) -> tuple[int | str, ...]:
        """Write a map's `split`, for parts of these lengths."""
        unit = math.gcd(*lengths)
        if len(lengths) == 3 and lengths[1] == lengths[2]:
            for kv in filter(_KV_HEADS.search, self._values):
                heads, rest = divmod(lengths[0] * self._values[kv], lengths[1])
                keys = [k for k in self._keys(heads, "") if k != kv and _counts_heads(k)]
                if not rest and (alike := [k for k in keys if _section(k) == _section(kv)]):
                    return alike[0], kv, kv
        if len(set(lengths)) > 1:
            sizes = [self._size(length, tensor_names) for length in lengths]
            if all(isinstance(each.size, str) for each in sizes):
                self.doubts |= dict.fromkeys(each.doubt for each in sizes if each.doubt)
                return tuple(each.size for each in sizes)
            ratio = ":".join(str(length // unit) for length in lengths)
            doubt = f"the split {ratio} follows from no keys of the config, so it is fixed"
            self.doubts[doubt] = None
        return tuple(length // unit for length in lengths)


def _is_rope(axis: Sequence[int], factors: Sequence[int], after: Axes) -> bool:
    """Whether, within each head, a factor of 2 changes places with the rest."""
    if len(axis) != 3:
        return False
    heads, first, second = axis
    return (heads, second, first) in after and 2 in (factors[first], factors[second])


def _doubt_fixed(value: int) -> str:
    return f"the size {value} is in no key of the config, so it is fixed"


def _doubt_ambiguous(value: int, key: str, alternatives: Sequence[str]) -> str:
    return (
        f"the size {value} is taken for {key}, but is also {' and '.join(alternatives)}"
        if alternatives
        else ""
    )


def _section(key: str) -> str:
    return key.rpartition(".")[0]


def _format_axis(axis: Sequence[str]) -> str:
    return f"({' '.join(axis)})" if len(axis) > 1 else axis[0] if axis else "1"


def _factor_names(factors: Sequence[int], sized: Mapping[int, int | str]) -> dict[int, str]:
    """Name the factors of a pattern: "h" for heads, "two" and "three", and otherwise letters."""
    letters = (f"{letter}{n or ''}" for n in count() for letter in "abcdmnpq")
    names: dict[int, str] = {}
    for factor in factors:
        size = sized.get(factor, 0)
        name = _WORDS.get(size) if isinstance(size, int) else "h" if _counts_heads(size) else None
        names[factor] = name if name and name not in names.values() else next(letters)
    return names
