"""Dotted names as a tree, in natural order and with repeated layers folded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
_DEEPEST = 32


@dataclass
class _Branch:
    tensors: list[dict[str, Any]] = field(default_factory=list)
    children: dict[str, "_Branch"] = field(default_factory=dict)

    def form(self) -> tuple[Any, ...]:
        """Equal for branches that can be shown as one."""
        own = tuple((t["dtype"], t["shape"], t["tied_to"] is None) for t in self.tensors)
        return own, frozenset((name, child.form()) for name, child in self.children.items())

    def absorb(self, other: "_Branch") -> None:
        self.tensors += other.tensors
        for name, child in other.children.items():
            self.children[name].absorb(child)

    def all_tensors(self) -> list[dict[str, Any]]:
        return self.tensors + [t for child in self.children.values() for t in child.all_tensors()]


class Line(NamedTuple):
    label: str
    #: All that it stands for.
    tensors: list[dict[str, Any]]
    is_leaf: bool


def natural(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]{1,18})", name))]


def _ranges(numbers: list[str]) -> str:
    runs = (
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: int(pair[1]) - pair[0])
    )
    text = ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else run[0] for run in runs)
    return f"{{{text}}}"


def _children(branch: _Branch, fold: bool) -> list[tuple[str, _Branch]]:
    groups: dict[Any, list[str]] = {}
    for name in sorted(branch.children, key=natural):
        key = branch.children[name].form() if fold and _NUMBER.fullmatch(name) else name
        groups.setdefault(key, []).append(name)
    for first, *others in groups.values():
        for name in others:
            branch.children[first].absorb(branch.children.pop(name))
    return [
        (_ranges(names) if len(names) > 1 else names[0], branch.children[names[0]])
        for names in groups.values()
    ]


def _lines(children: list[tuple[str, _Branch]], indent: str, fold: bool) -> Iterator[Line]:
    for label, branch in children:
        inner = _children(branch, fold)
        while len(inner) == 1 and not branch.tensors:
            label, branch = f"{label}.{inner[0][0]}", inner[0][1]
            inner = _children(branch, fold)
        # Several tensors can have one dotted name, and need not be alike.
        alike: dict[Any, list[dict[str, Any]]] = {}
        for tensor in branch.tensors:
            key = (tensor["dtype"], tensor["shape"]) if fold else id(tensor)
            alike.setdefault(key, []).append(tensor)
        yield from (Line(indent + label, tensors, True) for tensors in alike.values())
        if inner:
            yield Line(indent + label, [t for _, each in inner for t in each.all_tensors()], False)
            yield from _lines(inner, indent + "  ", fold)


def outline(tensors: list[dict[str, Any]], *, fold: bool) -> Iterator[Line]:
    root = _Branch()
    for tensor in tensors:
        branch = root
        for segment in tensor["name"].split(".", _DEEPEST):
            branch = branch.children.setdefault(segment, _Branch())
        branch.tensors.append(tensor)
    return _lines(_children(root, fold), "", fold)
