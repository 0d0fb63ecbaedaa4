"""Writes derivations as `Map`s, and folds those of all layers into one with a placeholder."""

import glob
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import filter as matching_glob
from itertools import pairwise
from typing import Any, NamedTuple

from hptio.mapping.content.sizes import ConfigSizes
from hptio.mapping.map import Map
from hptio.mapping.names import NameIndex
from hptio.relatives.arrangements import Arrangement
from hptio.relatives.derivations import (
    NUMBER,
    Alternatives,
    AxisIndex,
    AxisSlice,
    Concatenation,
    Derivation,
    Step,
    alternatives_in,
    layer_pattern,
)

#: The order in which a `Map` applies these.
_STAGES = {"concat": 0, "split": 1, "select": 1, "stack": 2, "rearrange": 3}
_PLACEHOLDERS = "ijklmn"
_UNSTACKED = (
    "a stack is taken apart by a rule for each index; the rules from B to A serve any count, "
    "and an export runs them backwards"
)


def _add_step(rule: Map, **more: Any) -> Map:
    """Add a step to a map. If `Map` would apply it too early, the map goes inside a concat."""
    options = rule.options()
    stage, done = (max(_STAGES.get(key, -1) for key in each) for each in (more, options))
    return Map(**options, **more) if stage > done else Map(concat=[rule], **more)


class _MapWriter:
    """Writes the `Map` for each derivation."""

    def __init__(self, derivations: Iterable[Derivation], sizes: ConfigSizes) -> None:
        self._sizes = sizes
        # A split names all parts of a tensor, so it needs the cuts of every rule.
        self._edges: dict[object, set[int]] = defaultdict(set)
        for derivation in derivations:
            for name, steps in (choice.options[0] for choice in alternatives_in(derivation)):
                for done, step in enumerate(steps):
                    if isinstance(step, AxisSlice):
                        self._edges[name, steps[:done], step.axis] |= {step.start, step.stop}

    def rule(self, derivation: Derivation, target: str) -> Map:
        tensor_names = " ".join(
            [target, *(choice.options[0].name for choice in alternatives_in(derivation))]
        )
        steps: tuple[Step, ...]
        if isinstance(derivation, Alternatives):
            name, steps = derivation.options[0]
            rule = Map(name)
        elif isinstance(derivation, Concatenation):
            parts = [self.rule(part, target) for part in derivation.parts]
            rule, steps = Map(concat=parts, axis=derivation.axis), derivation.steps
        else:
            each, length, steps = derivation.each, derivation.length, derivation.steps
            # Where it can, the pattern comes after the stack, which keeps the rule flat.
            if isinstance(each, Alternatives) and not steps:
                name, inner = each.options[0]
                if inner and isinstance(last := inner[-1], Arrangement):
                    each = Alternatives((each.options[0]._replace(steps=inner[:-1]),))
                    steps = (last.batched(length),)
            rule = _add_step(self.rule(each, target), stack=derivation.placeholder)
        for done, step in enumerate(steps):
            if isinstance(step, Arrangement):
                pattern, sizes = self._sizes.pattern(step, tensor_names)
                rule = _add_step(rule, rearrange=pattern, sizes=sizes)
            elif isinstance(step, AxisIndex):
                if not any(isinstance(each, Arrangement) for each in steps[:done]):
                    self._sizes.doubts[_UNSTACKED] = None
                rule = _add_step(rule, select=(*[slice(None)] * step.axis, step.at))
            else:
                inside = self._edges[rule.names()[0], steps[:done], step.axis]
                edges = sorted({0, step.length, *inside} - {*range(step.start + 1, step.stop)})
                split = self._sizes.proportions([b - a for a, b in pairwise(edges)], tensor_names)
                rule = _add_step(rule, split=split, part=edges.index(step.start), axis=step.axis)
        return rule


def maps_for(derivations: Mapping[str, Derivation], sizes: ConfigSizes) -> dict[str, Map]:
    """A `Map` for each target. Each choice must have one option."""
    writer = _MapWriter(derivations.values(), sizes)
    return {target: writer.rule(each, target) for target, each in derivations.items()}


def _renamed(rule: Map, rename: Callable[[str], str]) -> Map:
    options = rule.options()
    if rule.concat:
        options["concat"] = [_renamed(part, rename) for part in rule.concat]
    else:
        options["name"] = rename(options["name"])
    return Map(**options)


class _NumberedRule(NamedTuple):
    """A rule, with the numbers in its target's name and those in its sources' names."""

    target: str
    rule: Map
    wanted: list[str]
    given: list[str]


class _LayerFolding:
    """Replaces the numbers in rules with placeholders. Sources in `literal` keep theirs."""

    def __init__(self, names: NameIndex, literal: Collection[str]) -> None:
        self._names, self._literal = names, literal

    def fold(self, rows: list[_NumberedRule]) -> list[tuple[str, Map]]:
        """Cover rules that differ only in their numbers with as few rules as possible."""
        if folded := self._as_one(rows):
            return [folded]
        ways = [[(row.target, row.rule) for row in rows]]
        for column in range(len(rows[0].wanted)):
            groups = defaultdict(list)
            for row in rows:
                groups[row.wanted[column]].append(row)
            if 1 < len(groups) < len(rows):
                ways.append([rule for group in groups.values() for rule in self.fold(group)])
        return min(ways, key=len)

    def _as_one(self, rows: list[_NumberedRule]) -> tuple[str, Map] | None:
        """Write one rule that stands for exactly these rows, if there is one."""
        wanted = list(zip(*(row.wanted for row in rows), strict=True))
        given = list(zip(*(row.given for row in rows), strict=True))
        varying = [column for column, numbers in enumerate(wanted) if len(set(numbers)) > 1]
        if wanted[:1] == given[:1] and wanted and self._is_only_layer(rows[0]):
            varying = sorted({0, *varying})
        if not 0 < len(varying) <= len(_PLACEHOLDERS):
            return None
        keys = dict(zip(varying, _PLACEHOLDERS, strict=False))
        by_numbers = {wanted[column]: key for column, key in keys.items()}
        if len(by_numbers) < len(keys) or any(len({*n}) > 1 and n not in by_numbers for n in given):
            return None

        def with_placeholders(name: str, keys: Iterator[str | None]) -> str:
            return NUMBER.sub(lambda n: f"{{{key}}}" if (key := next(keys)) else n[0], name)

        in_sources = map(by_numbers.get, given)
        rule = _renamed(rows[0].rule, lambda name: with_placeholders(name, in_sources))
        # The rule must stand for these rows, and for nothing else in the source.
        matched = {
            tuple(values[key] for key in keys.values())
            for name in rule.names()
            if all(f"{{{key}}}" in name for key in keys.values())
            for values in self._names.matches(name)
        }
        if matched != {tuple(row.wanted[column] for column in keys) for row in rows}:
            return None
        if any(name in self._literal for row in rows for name in row.rule.names()):
            return None
        return with_placeholders(rows[0].target, map(keys.get, range(len(wanted)))), rule

    def _is_only_layer(self, row: _NumberedRule) -> bool:
        """Whether the source's first number counts a list of one, as in a model made for a test."""
        prefix, found, _ = row.rule.names()[0].partition(".0.")
        return bool(found) and not NUMBER.search(prefix) and self._names.segments(prefix) == ["0"]


def fold_layers(
    maps: Mapping[str, Map], names: NameIndex, literal: Collection[str]
) -> dict[str, str | Map]:
    """Fold the rules of all layers into rules with placeholders, but not those in `literal`."""
    alike = defaultdict(list)
    for target, rule in maps.items():
        given = [number for name in rule.names() for number in NUMBER.findall(name)]
        row = _NumberedRule(target, rule, NUMBER.findall(target), given)
        alike[layer_pattern(target), repr(_renamed(rule, layer_pattern))].append(row)
    folder = _LayerFolding(names, literal)
    return {
        target: rule.names()[0] if list(rule.options()) == ["name"] else rule
        for rows in alike.values()
        for target, rule in folder.fold(rows)
    }


def globs_for(wanted: Sequence[str], names: Collection[str]) -> list[str]:
    """Globs that match just the wanted ones of these names, in every layer where they can."""
    alike = defaultdict(list)
    for name in wanted:
        alike[NUMBER.sub("*", glob.escape(name))].append(name)
    return [
        each
        for pattern, group in alike.items()
        for each in (
            [pattern]
            if len(group) > 1 and set(matching_glob(names, pattern)) <= set(wanted)
            else map(glob.escape, group)
        )
    ]
