"""What to merge and how: the method's settings, and which models of the sources go together."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import float_dtype, glob_matcher
from hptio.errors import Allow, SchemaError, format_list, refuse_unless
from hptio.folders.inventory import Component, Inventory, Role
from hptio.folders.names import ModelName
from hptio.merging import METHODS, Method
from hptio.output.patterns import Globs, as_list, matching_names
from hptio.tensor import DType

_METHODS_BY_SETTING = {
    "weights": ("linear", "task", "lora", "ties", "dare_linear", "dare_ties"),
    "t": ("slerp",),
    "density": ("ties", "dare_linear", "dare_ties"),
    "seed": ("dare_linear", "dare_ties"),
}


def _finite_numbers(what: str, numbers: Sequence[float], count: int) -> tuple[float, ...]:
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise ValueError(f"expected {count} finite {what}, found {list(numbers)}")
    return tuple(map(float, numbers))


@dataclass(frozen=True)
class Recipe:
    """A merge's method and its settings, checked before any source is opened."""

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
        """Check the arguments of `merge`, and fill in the defaults for those that are None.

        `count` is the number of sources or adapters.
        """
        given = {name: value for name, value in given.items() if value is not None}
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
        if not count:
            raise ValueError("there is nothing to merge")
        if unused := [name for name in given if method not in _METHODS_BY_SETTING[name]]:
            raise ValueError(f"the {method} method takes no {' or '.join(unused)}")
        if method == "slerp" and count != 2:
            raise ValueError(f"the slerp method takes two sources, not {count}")
        weights = given.get("weights", None if method == "linear" else [1] * count)
        density, t, seed = given.get("density", 0.5), given.get("t", 0.5), given.get("seed", 0)
        flat = np.ravel(density).tolist()
        densities = _finite_numbers("densities", flat * count if len(flat) == 1 else flat, count)
        if not all(0 < each <= 1 for each in densities):
            raise ValueError(f"density must be above 0 and at most 1, not {density}")
        if not 0 <= t <= 1:
            raise ValueError(f"t must be from 0 to 1, not {t}")
        if not isinstance(seed, Integral) or seed < 0:
            raise ValueError(f"seed must be a whole number from 0 up, not {seed!r}")
        return cls(
            method,
            None if weights is None else _finite_numbers("weights", weights, count),
            float(t),
            densities,
            int(seed),
            as_list(include),
            as_list(exclude),
            None if dtype is None else float_dtype(dtype),
            allow,
        )

    @property
    def needs_base(self) -> bool:
        """Whether the method computes with a base. Otherwise one serves only to read deltas."""
        return self.method not in ("linear", "slerp")

    def dtype_of(self, first: StoredTensor) -> DType:
        """Give the dtype of a result, from the first input's tensor."""
        return self.dtype if self.dtype and first.dtype.kind == "float" else first.dtype

    def excludes(self, name: str) -> bool:
        return glob_matcher(self.exclude)(name)

    def skipped_names(
        self, tied_names: Collection[list[str]], label: Callable[[str], str]
    ) -> set[str]:
        """Give the names that `include` and `exclude` leave out. Tied names go together.

        A glob matches a name as it is, or as `label` gives it within the whole tree.
        """
        by_spelling = {
            text: name for names in tied_names for name in names for text in (name, label(name))
        }

        def matched(option: str, globs: list[str]) -> set[str]:
            return {
                by_spelling[text]
                for glob in globs
                for text in matching_names(option, glob, by_spelling)
            }

        included, excluded = matched("include", self.include), matched("exclude", self.exclude)
        skipped: set[str] = set()
        for names in tied_names:
            if not excluded.isdisjoint(names) or (self.include and included.isdisjoint(names)):
                skipped.update(names)
        return skipped


#: For each model that is merged, its inputs by the index of their source, in order.
ModelGroups: TypeAlias = dict[Component, dict[int, Component]]


def _counterpart(tree: Inventory, model: Component) -> Component | None:
    """Find the same model in another tree. The plain model stands in for a missing variant."""
    plain = replace(model, name=ModelName(model.name.stem))
    return (
        tree.counterpart(model) or tree.counterpart(plain) or (tree.main if model.is_main else None)
    )


def refuse_unmerged(heading: str, paths: list[str], allow: Allow) -> None:
    """Refuse weights that the result would lack, or would have from only one source."""
    if paths:
        refuse_unless("unmatched", allow, format_list(heading, paths), "Name the files to merge")


def refuse_unused(groups: ModelGroups, trees: dict[int, Inventory], allow: Allow) -> None:
    """Refuse the models of these trees that are in no group."""
    for number, tree in trees.items():
        used = [group.get(number) for group in groups.values()]
        if tree.folder:
            unused = [repr(model.path) for model in tree.models if model not in used]
            heading = f"these in {tree.folder.name} have no counterpart, so the result lacks them"
            refuse_unmerged(heading, unused, allow)


def group_models(
    models: list[Component], trees: list[Inventory], needed: int, allow: Allow
) -> ModelGroups:
    """Group each of the first tree's `models` with its counterparts in the other trees.

    A model is merged only if the first `needed` trees all have it.
    """
    groups: ModelGroups = {}
    for model in models:
        found = [model, *(_counterpart(tree, model) for tree in trees[1:])]
        if all(found[:needed]):
            groups[model] = {number: each for number, each in enumerate(found) if each}
    unmerged = [repr(model.path) for model in models if model not in groups]
    if not groups:
        raise SchemaError(format_list("cannot merge: none of these is in every source", unmerged))
    if len(models) == len(trees[0].models):
        unmerged += [repr(each.path) for each in trees[0].components if each.role is Role.EXTRA]
        refuse_unused(groups, dict(list(enumerate(trees))[1:needed]), allow)
    refuse_unmerged("these cannot be merged, so they stay as in the first source", unmerged, allow)
    return groups
