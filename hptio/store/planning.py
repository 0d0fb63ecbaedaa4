"""Which objects to store a file over, by the estimates of sketches.

A plan is the bases of some objects, as they would be. All others keep those in the catalogue.
"""

from collections.abc import Iterable, Sequence, Set
from functools import cache
from typing import TypeAlias

import numpy as np

from hptio.runtime import limits
from hptio.store.catalogue import Catalogue
from hptio.store.sketch import Sketch
from hptio.tensor.dtype import Array

Plan: TypeAlias = dict[str, Sequence[str]]

#: The most deltas in a chain. The last is for copies, so that each fine-tune has room for its own.
MOST_DEPTH = 3
# These are shares of a tensor's estimated size with no base. Among equals, the first two choose
# the shorter chain, and the source before its export.
_LEVEL_COST, _EXPORT_COST, _LEAST_GAIN, _MOST_FOR_A_COPY = 0.01, 0.04, 0.005, 0.25
# A second base for a tensor must be better by more than the noise of a sample.
_CLEARLY_LESS = 0.7
# In a plan, a base that is yet to be chosen. It only makes chains longer.
_UNKNOWN_BASE = ""


class Planner:
    """Answers for the catalogue as it is now. Make a new one after a change."""

    def __init__(self, catalogue: Catalogue, new: dict[str, Sketch] | None = None) -> None:
        self._catalogue, self._bases = catalogue, cache(catalogue.bases)
        self._sketch = cache(lambda id: (new or {}).get(id) or catalogue.sketch(id))
        self._over = cache(lambda id, base: self._sketch(id).over(self._sketch(base)))

    def _chains(self, id: str, plan: Plan, above: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
        """Every path from an object down to one that it needs. A circle ends where it closes."""
        chain = (*above, id)
        bases = () if id in above else plan[id] if id in plan else self._bases(id)
        return [chain, *(each for base in bases for each in self._chains(base, plan, chain))]

    def depth(self, id: str, plan: Plan | None = None) -> int:
        return max(map(len, self._chains(id, plan or {}))) - 1

    def needed(self, id: str, plan: Plan | None = None) -> list[str]:
        """An object, and all that it needs."""
        return list(dict.fromkeys(chain[-1] for chain in self._chains(id, plan or {})))

    def _fits(self, id: str, plan: Plan) -> bool:
        """Whether the object, and all that lies over it, would stay within the limits."""
        chains = self._chains(id, plan)
        if len(chains) > limits.BASES.most or any(
            len(chain) > MOST_DEPTH + 1 or id in chain[1:] for chain in chains
        ):
            return False
        dependents = {each for each in self._catalogue.dependents(id) if each not in plan}
        dependents.update(each for each, bases in plan.items() if id in bases)
        return all(self._fits(each, plan) for each in dependents)

    def _with_base(self, id: str, costs: Array, base: str, plan: Plan) -> Array:
        """The cost of each tensor, once `base` has joined the bases that gave `costs`."""
        whole, over, depth = self._sketch(id).whole, self._over(id, base), self.depth(base, plan)
        is_last = depth == MOST_DEPTH - 1
        if is_last and over[over < whole].sum() > _MOST_FOR_A_COPY * whole[over < whole].sum():
            return costs
        over = over + whole * (_LEVEL_COST * depth + _EXPORT_COST * self._sketch(base).is_export)
        return np.where(over < np.where(costs < whole, _CLEARLY_LESS * costs, whole), over, costs)

    def _cost(self, id: str, plan: Plan) -> float:
        costs = self._sketch(id).whole
        for base in plan[id] if id in plan else self._bases(id):
            costs = self._with_base(id, costs, base, plan)
        return float(costs.sum())

    def _least_gain(self, id: str) -> float:
        return _LEAST_GAIN * float(self._sketch(id).whole.sum())

    def _choose(self, id: str, among: Iterable[str], plan: Plan) -> list[str]:
        """The best base, then the one that adds the most to it, and so on."""
        costs, chosen = self._sketch(id).whole, list[str]()
        left = [each for each in dict.fromkeys(among) if id not in self.needed(each, plan)]
        while left:
            offers = {each: self._with_base(id, costs, each, plan) for each in left}
            gains = {each: float((costs - offer).sum()) for each, offer in offers.items()}
            left = [each for each in left if gains[each] > self._least_gain(id)]
            if left:
                left.remove(best := max(left, key=gains.__getitem__))
                if self._fits(id, plan | {id: [*chosen, best]}):
                    chosen, costs = [*chosen, best], offers[best]
        return chosen

    def _relatives(self, id: str) -> list[str]:
        near = [id, *self._catalogue.relatives(self._sketch(id))]
        family = dict.fromkeys(each for relative in near for each in self.needed(relative))
        return [each for each in family if each != id]

    def best_bases(self, id: str, without: Set[str] = frozenset()) -> list[str]:
        """None of them is in `without`, or needs one that is."""
        among = (each for each in self._relatives(id) if without.isdisjoint(self.needed(each)))
        return self._choose(id, among, {})

    def _is_gain(self, id: str, bases: Sequence[str], plan: Plan) -> bool:
        return self._cost(id, plan | {id: bases}) < self._cost(id, plan) - self._least_gain(id)

    def better_bases(self, id: str) -> list[str] | None:
        """Bases that would make an object smaller, and leave the head of its family room to move.

        The head moves last, and would stay whole if the chains above it were at their limit.
        """
        heads = (each for each in self._catalogue.pending() if not self._bases(each))
        plan: Plan = {each: [_UNKNOWN_BASE] for each in heads if each != id}
        bases = self._choose(id, self._relatives(id), plan)
        return bases if bases and self._is_gain(id, bases, plan) else None

    def _taking_over(self, id: str, bases: Sequence[str], relatives: Sequence[str]) -> Plan:
        """A new object over `bases`, and over it those relatives that gain by that."""
        plan: Plan = {id: bases}
        for each in sorted(relatives, key=self.depth, reverse=True):
            # Asking whether it fits takes longer, so first whether it could gain at all.
            old = self._bases(each)
            if self._is_gain(each, [id, *old], plan) or self._is_gain(each, [*old, id], plan):
                new = self._choose(each, [id, *old], plan)
                if id in new and self._is_gain(each, new, plan):
                    plan[each] = new
        return plan

    def place(self, id: str) -> Plan:
        """The bases for a new object, and the relatives that should then move over it.

        It may lie over its best bases, or take the place of anything that those need.
        """
        relatives = self._relatives(id)
        bases = self._choose(id, relatives, {})
        best = self._taking_over(id, bases, relatives)
        if any(
            self._over(id, base).sum() < self._least_gain(id) and not self._sketch(base).is_export
            for base in bases
        ):
            return best  # One more copy, which can do nothing that its source cannot.

        def cost(plan: Plan) -> float:
            return sum(self._cost(each, plan) for each in (id, *relatives))

        for taken in dict.fromkeys(each for base in bases for each in self.needed(base)):
            # The head of a family that is too large to be in view stays where it is.
            if set(self._catalogue.dependents(taken, len(relatives))) <= set(relatives):
                others = (each for each in relatives if taken not in self.needed(each))
                plan = self._taking_over(id, self._choose(id, others, {}), relatives)
                if taken in plan and cost(plan) < cost(best) - self._least_gain(id):
                    best = plan
        return best
