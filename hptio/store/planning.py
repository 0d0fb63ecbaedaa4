"""Chooses the bases of a store's objects, by the sizes that their sketches estimate."""

from collections.abc import Iterable, Sequence, Set
from functools import cache
from typing import TypeAlias

import numpy as np

from hptio.runtime import limits
from hptio.store.catalogue import Catalogue
from hptio.store.sketch import Sketch
from hptio.tensor.dtype import Array

#: The bases that some objects would have, by id. All others keep those in the catalogue.
BasePlan: TypeAlias = dict[str, Sequence[str]]

#: The most deltas in a chain. The last is for copies, so that each fine-tune has room for its own.
MAX_DEPTH = 3
# The next four are shares of a tensor's estimated size without a base.
# Among equal bases, these penalties choose the shorter chain, and a source before its export.
_DEPTH_PENALTY, _EXPORT_PENALTY = 0.01, 0.04
_MIN_GAIN = 0.005
_MAX_SIZE_OF_COPY = 0.25
# A second base for a tensor must be better by more than the noise of a sample.
_CLEARLY_SMALLER = 0.7
# In a plan, a base that is yet to be chosen. It only makes chains longer.
_UNKNOWN_BASE = ""


class Planner:
    """Plans for the catalogue as it is now. Make a new one after a change."""

    def __init__(self, catalogue: Catalogue, new: dict[str, Sketch] | None = None) -> None:
        """`new` has the sketches of objects that are not in the catalogue yet."""
        self._catalogue, self._current_bases = catalogue, cache(catalogue.bases)
        self._sketch = cache(lambda id: (new or {}).get(id) or catalogue.sketch(id))
        self._sizes_over = cache(lambda id, base: self._sketch(id).sizes_over(self._sketch(base)))

    def depth(self, id: str, plan: BasePlan | None = None) -> int:
        """The number of deltas in an object's longest chain."""
        return max(map(len, self._chains(id, plan or {}))) - 1

    def best_bases(self, id: str, without: Set[str] = frozenset()) -> list[str]:
        """The best bases for an object that neither are in `without` nor need one that is."""
        candidates = [each for each in self._relatives(id) if without.isdisjoint(self._needs(each))]
        return self._choose_bases(id, candidates, {})

    def better_bases(self, id: str) -> list[str] | None:
        """Bases that would make an object smaller, if there are any.

        They leave room for the pending objects without a base to get one. Those are rebased last,
        and could not be if the chains above them were at their limit.
        """
        roots = (each for each in self._catalogue.pending() if not self._current_bases(each))
        plan: BasePlan = {each: [_UNKNOWN_BASE] for each in roots if each != id}
        bases = self._choose_bases(id, self._relatives(id), plan)
        return bases if bases and self._is_gain(id, bases, plan) else None

    def plan_new_object(self, id: str) -> BasePlan:
        """The bases for a new object, and for the relatives that should be rebased onto it.

        It may lie over its best bases, or itself become the base of anything that those need.
        """
        relatives = self._relatives(id)
        bases = self._choose_bases(id, relatives, {})
        best = self._plan_with_dependents(id, bases, relatives)
        for base in bases:
            is_copy = self._sizes_over(id, base).sum() < self._min_gain(id)
            if is_copy and not self._sketch(base).is_export:
                return best  # As a base, a copy offers nothing that its source does not.

        def total_cost(plan: BasePlan) -> float:
            return sum(self._cost(each, plan) for each in (id, *relatives))

        for replaced in dict.fromkeys(each for base in bases for each in self._needs(base)):
            # The root of a family that is larger than `relatives` shows stays where it is.
            if set(self._catalogue.dependents(replaced, len(relatives))) <= set(relatives):
                others = (each for each in relatives if replaced not in self._needs(each))
                plan = self._plan_with_dependents(id, self._choose_bases(id, others, {}), relatives)
                if replaced in plan and total_cost(plan) < total_cost(best) - self._min_gain(id):
                    best = plan
        return best

    def _plan_with_dependents(
        self, id: str, bases: Sequence[str], relatives: Sequence[str]
    ) -> BasePlan:
        """Put a new object over `bases`, and over it those relatives that gain by that."""
        plan: BasePlan = {id: bases}
        for each in sorted(relatives, key=self.depth, reverse=True):
            # Checking the limits takes longer, so first ask whether it could gain at all.
            old = self._current_bases(each)
            if self._is_gain(each, [id, *old], plan) or self._is_gain(each, [*old, id], plan):
                new = self._choose_bases(each, [id, *old], plan)
                if id in new and self._is_gain(each, new, plan):
                    plan[each] = new
        return plan

    def _choose_bases(self, id: str, candidates: Iterable[str], plan: BasePlan) -> list[str]:
        """Choose greedily: the best base, then the one that adds the most to it, and so on."""
        costs, chosen = self._sketch(id).sizes_alone, list[str]()
        left = [each for each in dict.fromkeys(candidates) if id not in self._needs(each, plan)]
        while True:
            new_costs = {each: self._costs_with(each, id, costs, plan) for each in left}
            gains = {each: float((costs - new_costs[each]).sum()) for each in left}
            left = [each for each in left if gains[each] > self._min_gain(id)]
            if not left:
                return chosen
            best = max(left, key=gains.__getitem__)
            left.remove(best)
            if self._is_within_limits(id, plan | {id: [*chosen, best]}):
                chosen, costs = [*chosen, best], new_costs[best]

    def _relatives(self, id: str) -> list[str]:
        """The objects that resemble this one, and all that it and they need."""
        similar = [id, *self._catalogue.relatives(self._sketch(id))]
        family = dict.fromkeys(each for relative in similar for each in self._needs(relative))
        return [each for each in family if each != id]

    def _bases(self, id: str, plan: BasePlan) -> Sequence[str]:
        return plan[id] if id in plan else self._current_bases(id)

    def _chains(
        self, id: str, plan: BasePlan, above: tuple[str, ...] = ()
    ) -> list[tuple[str, ...]]:
        """Every path from an object down to one that it needs. A circle ends where it closes."""
        chain = (*above, id)
        bases = () if id in above else self._bases(id, plan)
        return [chain, *(each for base in bases for each in self._chains(base, plan, chain))]

    def _needs(self, id: str, plan: BasePlan | None = None) -> list[str]:
        """An object, its bases, their bases, and so on."""
        return list(dict.fromkeys(chain[-1] for chain in self._chains(id, plan or {})))

    def _is_within_limits(self, id: str, plan: BasePlan) -> bool:
        """Whether the chains of an object and of its dependents would be few, short and open."""
        chains = self._chains(id, plan)
        if len(chains) > limits.BASES.most:
            return False
        if any(len(chain) > MAX_DEPTH + 1 or id in chain[1:] for chain in chains):
            return False
        dependents = {each for each in self._catalogue.dependents(id) if each not in plan}
        dependents.update(each for each, bases in plan.items() if id in bases)
        return all(self._is_within_limits(each, plan) for each in dependents)

    def _costs_with(self, base: str, id: str, costs: Array, plan: BasePlan) -> Array:
        """The cost of each of an object's tensors, once `base` joins the bases that gave `costs`.

        A cost is an estimated size with the penalties.
        """
        alone, over = self._sketch(id).sizes_alone, self._sizes_over(id, base)
        depth, gains = self.depth(base, plan), over < alone
        if depth == MAX_DEPTH - 1 and over[gains].sum() > _MAX_SIZE_OF_COPY * alone[gains].sum():
            return costs
        penalty = _DEPTH_PENALTY * depth + _EXPORT_PENALTY * self._sketch(base).is_export
        new_costs = over + alone * penalty
        to_beat = np.where(costs < alone, _CLEARLY_SMALLER * costs, alone)
        return np.where(new_costs < to_beat, new_costs, costs)

    def _cost(self, id: str, plan: BasePlan) -> float:
        costs = self._sketch(id).sizes_alone
        for base in self._bases(id, plan):
            costs = self._costs_with(base, id, costs, plan)
        return float(costs.sum())

    def _min_gain(self, id: str) -> float:
        return _MIN_GAIN * float(self._sketch(id).sizes_alone.sum())

    def _is_gain(self, id: str, bases: Sequence[str], plan: BasePlan) -> bool:
        return self._cost(id, plan | {id: bases}) < self._cost(id, plan) - self._min_gain(id)
