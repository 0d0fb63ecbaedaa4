"""Chooses among source tensors with equal values, by what the certain matches show of the names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import NamedTuple, TypeAlias

from hptio.relatives.arrangements import Arrangement
from hptio.relatives.derivations import (
    Alternatives,
    AxisSlice,
    Derivation,
    SourceView,
    alternatives_in,
    layer_pattern,
    map_alternatives,
)

#: A target's name, and the number of one of its choices: a fused target has one for each part.
_ChoiceId: TypeAlias = tuple[str, int]
_Score: TypeAlias = tuple[float, ...]


class Selected(NamedTuple):
    """The derivations with one source for each choice, and how certain those are."""

    derivations: dict[str, Derivation]
    #: By target, the sources that only the names chose.
    by_name: dict[str, list[str]]
    #: By target, the sources that neither values nor names could choose among.
    undecided: dict[str, list[str]]


@lru_cache(maxsize=1 << 14)
def _scopes(name: str) -> tuple[str, ...]:
    """The modules that hold a name, from the innermost out to the root, which is ""."""
    return *[name[: found.end()] for found in re.finditer("[./]", name)][::-1], ""


def _shared_ending(a: str, b: str, separator: str) -> int:
    """Count the words that two names share at their ends."""
    return sum(takewhile(bool, map(eq, *(re.split(separator, name)[::-1] for name in (a, b)))))


class _Evidence:
    """What the matches so far say about names."""

    def __init__(self, ties: Mapping[str, object]) -> None:
        self._ties = ties
        # For each module of the targets, the modules that hold all of its sources.
        self._scopes: dict[str, set[str]] = {}
        self._kinds: dict[str, set[str]] = defaultdict(set)
        self._taken: set[SourceView] = set()
        # The sources' modules with a reordered tensor, and the targets' with a fused or split one.
        self._reordered: set[str] = set()
        self._fused: set[str] = set()
        self._joined: set[str] = set()

    def add(self, choice_id: _ChoiceId, source: SourceView) -> None:
        """Record that a choice has been settled on this source."""
        target, number = choice_id
        if number:
            self._joined.add(target)
        if number or any(isinstance(step, AxisSlice) for step in source.steps):
            self._fused.add(_scopes(target)[0])
        self._taken.add(source)
        self._kinds[layer_pattern(target)].add(layer_pattern(source.name))
        holders = set(_scopes(source.name))
        for scope in _scopes(target):
            self._scopes[scope] = self._scopes.get(scope, holders) & holders
        if any(isinstance(step, Arrangement) and step.divides_an_axis for step in source.steps):
            self._reordered.add(_scopes(source.name)[0])

    def best(self, target: str, choice: Alternatives) -> tuple[_Score, SourceView] | None:
        """Find the one option that the names favour, with its score. None if there is a draw."""
        near = next((self._scopes[s] for s in _scopes(target)[:-1] if s in self._scopes), {""})
        kinds = self._kinds.get(layer_pattern(target), set())

        def nearness(name: str) -> _Score:
            return (
                name == target,
                layer_pattern(name) in kinds,
                len(near.intersection(_scopes(name))),
            )

        nearest = max(nearness(option.name) for option in choice.options)
        options = [option for option in choice.options if nearness(option.name) == nearest]
        free = [option for option in options if option not in self._taken]
        # A weight may be used twice, but that one zero equals another is no sign of that.
        options = free if free or choice.hides_order else options
        are_tied = len({self._ties.get(option.name, option) for option in options}) == 1

        def likeness(name: str) -> _Score:
            spelling = SequenceMatcher(None, target, name).ratio() if are_tied else 0
            return *(_shared_ending(target, name, each) for each in ("[./]", "[._/]")), spelling

        scores = [(likeness(option.name), option) for option in options]
        top = max((score for score, _ in scores), default=())
        winners = [option for score, option in scores if score == top]
        if len(winners) != 1 or not self._has_known_order(target, choice, winners[0]):
            return None
        return (*nearest, *top), winners[0]

    def _has_known_order(self, target: str, choice: Alternatives, option: SourceView) -> bool:
        """Whether the order of an option's elements is certain.

        A bias of zeros must be reordered as its weight is, but its values cannot show that.
        """
        is_part = target in self._joined or any(
            isinstance(step, AxisSlice) for step in option.steps
        )
        is_fused = target.endswith("bias") and _scopes(target)[0] in self._fused and not is_part
        return not (choice.hides_order and (is_fused or _scopes(option.name)[0] in self._reordered))


def choose_sources(derivations: Mapping[str, Derivation], ties: Mapping[str, object]) -> Selected:
    """Reduce each choice to one option, or leave its target out.

    `ties` gives the same object for the names of sources that are tied.
    """
    evidence = _Evidence(ties)
    settled: dict[_ChoiceId, SourceView] = {}
    waiting: dict[_ChoiceId, Alternatives] = {}
    for target, derivation in derivations.items():
        for number, choice in enumerate(alternatives_in(derivation)):
            if len(choice.options) == 1 and not choice.hides_order:
                settled[target, number] = choice.options[0]
                evidence.add((target, number), choice.options[0])
            else:
                waiting[target, number] = choice
    by_name_only = list(waiting)

    while winners := _best_claims(waiting, evidence):
        for choice_id, option in winners.items():
            settled[choice_id] = option
            evidence.add(choice_id, option)
            del waiting[choice_id]

    result = Selected({}, {}, {})
    for (target, _), choice in waiting.items():
        names = [*result.undecided.get(target, ()), *(option.name for option in choice.options)]
        result.undecided[target] = list(dict.fromkeys(names))
    for choice_id in by_name_only:
        if choice_id[0] not in result.undecided:
            result.by_name.setdefault(choice_id[0], []).append(settled[choice_id].name)
    for target, derivation in derivations.items():
        if target not in result.undecided:
            result.derivations[target] = _with_chosen(target, derivation, settled)
    return result


def _best_claims(
    waiting: Mapping[_ChoiceId, Alternatives], evidence: _Evidence
) -> dict[_ChoiceId, SourceView]:
    """Give each source to the target with the best score for it, or to none after a draw."""
    claims: dict[SourceView, list[tuple[_Score, _ChoiceId]]] = defaultdict(list)
    for choice_id, choice in waiting.items():
        if best := evidence.best(choice_id[0], choice):
            claims[best[1]].append((best[0], choice_id))
    winners = {}
    for option, claimants in claims.items():
        claimants.sort(reverse=True)
        if len(claimants) == 1 or claimants[0][0] > claimants[1][0]:
            winners[claimants[0][1]] = option
    return winners


def _with_chosen(
    target: str, derivation: Derivation, settled: Mapping[_ChoiceId, SourceView]
) -> Derivation:
    options = (settled[target, number] for number, _ in enumerate(alternatives_in(derivation)))
    return map_alternatives(derivation, lambda _: Alternatives((next(options),)))
