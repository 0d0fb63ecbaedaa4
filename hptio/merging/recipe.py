"""A merge's method and its settings, checked before any source is opened."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import floating, matching
from hptio.errors import Allow
from hptio.merging import METHODS, Method
from hptio.output.patterns import Globs, listed, matches
from hptio.tensor import DType

_TAKEN_BY = {
    "weights": ("linear", "task", "lora", "ties", "dare_linear", "dare_ties"),
    "t": ("slerp",),
    "density": ("ties", "dare_linear", "dare_ties"),
    "seed": ("dare_linear", "dare_ties"),
}


def _finite(what: str, numbers: Sequence[float], count: int) -> tuple[float, ...]:
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise ValueError(f"expected {count} finite {what}, found {list(numbers)}")
    return tuple(map(float, numbers))


@dataclass(frozen=True)
class Recipe:
    method: Method
    #: One for each source or adapter. None for the plain mean.
    weights: tuple[float, ...] | None
    t: float
    densities: tuple[float, ...]
    seed: int
    include: list[str]
    exclude: list[str]
    dtype: DType | None
    allow: Allow

    @classmethod
    def checked(
        cls,
        method: Method,
        count: int,
        include: Globs,
        exclude: Globs,
        dtype: Any,
        allow: Allow,
        **given: Any,
    ) -> "Recipe":
        """`count` is of the sources or adapters. `given` has None for a setting that is not."""
        given = {name: value for name, value in given.items() if value is not None}
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
        if not count:
            raise ValueError("there is nothing to merge")
        if unused := [name for name in given if method not in _TAKEN_BY[name]]:
            raise ValueError(f"the {method} method takes no {' or '.join(unused)}")
        if method == "slerp" and count != 2:
            raise ValueError(f"the slerp method takes two sources, not {count}")
        weights = given.get("weights", None if method == "linear" else [1] * count)
        density, t, seed = given.get("density", 0.5), given.get("t", 0.5), given.get("seed", 0)
        each = np.ravel(density).tolist()
        densities = _finite("densities", each * count if len(each) == 1 else each, count)
        if not all(0 < each <= 1 for each in densities):
            raise ValueError(f"density must be above 0 and at most 1, not {density}")
        if not 0 <= t <= 1:
            raise ValueError(f"t must be from 0 to 1, not {t}")
        if not isinstance(seed, Integral) or seed < 0:
            raise ValueError(f"seed must be a whole number from 0 up, not {seed!r}")
        return cls(
            method,
            None if weights is None else _finite("weights", weights, count),
            float(t),
            densities,
            int(seed),
            listed(include),
            listed(exclude),
            None if dtype is None else floating(dtype),
            allow,
        )

    @property
    def needs_base(self) -> bool:
        """Otherwise a base only stands in for those that deltas miss."""
        return self.method not in ("linear", "slerp")

    def dtype_of(self, first: StoredTensor) -> DType:
        return self.dtype if self.dtype and first.dtype.kind == "float" else first.dtype

    def excludes(self, name: str) -> bool:
        return matching(self.exclude)(name)

    def left_alone(self, ties: Collection[list[str]], label: Callable[[str], str]) -> set[str]:
        """The names not to merge. Each of `ties` lists the names of one tensor, which go together.

        A glob matches a name as it is, or as `label` gives it within the whole tree.
        """
        meant = {text: name for names in ties for name in names for text in (name, label(name))}

        def matched(option: str, globs: list[str]) -> set[str]:
            return {meant[text] for glob in globs for text in matches(option, glob, meant)}

        included, excluded = matched("include", self.include), matched("exclude", self.exclude)
        return {
            name
            for names in ties
            if not excluded.isdisjoint(names) or (self.include and included.isdisjoint(names))
            for name in names
        }
