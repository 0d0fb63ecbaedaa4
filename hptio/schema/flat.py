"""Matches the dotted names of a flat file to nested classes, and notices misspelt names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hptio.checkpoint.tree import Node
from hptio.schema.hints import Hint
from hptio.schema.modules import is_module
from hptio.schema.records import Field, with_subclasses
from hptio.schema.values import MismatchError, as_index

#: How many numbers a list may skip. Each becomes a None, and one large number must not fill memory.
MOST_GAPS = 10_000
#: Typos are not looked for in names with more characters or more segments than this.
_LONGEST = 100


@dataclass
class FlatGroup:
    """The entries of a flat file under one prefix, by the rest of their names.

    A group is split at its dots only as far as the class asks for nesting.
    """

    tensors: dict[str, Node]

    def segments(self) -> dict[str, Node]:
        """Split off one level: each first segment with its tensor, or with the group under it."""
        groups: dict[str, dict[str, Node]] = {}
        children: dict[str, Node] = {}
        for name, tensor in self.tensors.items():
            head, dot, rest = name.partition(".")
            if dot:
                groups.setdefault(head, {})[rest] = tensor
            else:
                children[head] = tensor
        if both := children.keys() & groups.keys():
            raise MismatchError(
                f"{min(both)!r} is both a tensor and a prefix; use from_safetensors"
            )
        return children | {head: FlatGroup(group) for head, group in groups.items()}

    def fields_for(self, cls: type, fields: tuple[Field, ...]) -> dict[str, Node]:
        """The entries for a record's fields. A flat file has none for None or an empty list."""
        children = self.segments()
        known = {name for field in fields for name in (field.name, *field.old_names)}
        unknown = children.keys() - known
        if unknown and len(with_subclasses(cls)) > 1 and not is_module(cls):
            raise MismatchError(
                f"{min(unknown)!r} may belong to a subclass of {cls.__name__}, which only .hpt "
                "records"
            )
        for field in fields:
            if field.required and not children.keys() & {field.name, *field.old_names}:
                if near := find_typos([field.name], unknown):
                    raise MismatchError(f"{field.name!r} {typo_message(near[field.name])}")
                if field.hint.is_optional:
                    children[field.name] = None
                elif field.hint.is_collection or field.hint.is_mapping:
                    raise MismatchError(
                        f"{field.name!r} is not in the file; if it may be empty, give it a default"
                    )
        return children

    def shaped_for(self, hint: Hint) -> Node:
        """The entries as the dict or the list that the hint asks for."""
        if hint.is_mapping:
            values = hint.arg(1).members
            is_nested = hint.keys or any(v.is_a(object) and not v.framework for v in values)
            return self.segments() if is_nested else self.tensors
        if not hint.is_collection:
            return self.tensors
        children = self.segments()
        indices = [index for index in map(as_index, children) if index is not None]
        last = max(indices, default=-1)
        if len(indices) != len(children) or last > len(indices) + MOST_GAPS:
            raise MismatchError(f"expected items numbered from 0, found {list(children)[:5]}")
        length = max(last + 1, hint.fixed_length or 0)
        return [children.get(str(index)) for index in range(length)]


def find_typos(absent: Iterable[str], unused: Iterable[Any]) -> dict[str, str]:
    """For each absent name, find an unused one that differs from it by a typo in one segment."""
    children: dict[tuple[str, ...], dict[str, None]] = {}
    for name in unused:
        parts = tuple(name.split(".", _LONGEST)) if isinstance(name, str) else ()
        for depth, part in enumerate(parts):
            children.setdefault(parts[:depth], {})[part] = None
    if not children:
        return {}
    found = {}
    for name in absent:
        parts = tuple(name.split("."))
        for depth, part in enumerate(parts):
            for other in children.get(parts[:depth], ()):
                if other != part and _is_typo(part, other):
                    near = (*parts[:depth], other, *parts[depth + 1 :])
                    if near[-1] in children.get(near[:-1], ()):
                        found[name] = ".".join(near)
    return found


def typo_message(stored: str) -> str:
    """The problem of a field whose name is nearly that of the unused entry `stored`."""
    return (
        f"is not in the file, which has the unused {stored!r:.200}. Correct the name, mark the "
        "field with Renamed, or declare the other as a field with Skip()"
    )


def _is_typo(first: str, second: str) -> bool:
    """Whether two names differ only by case, underscores, or one or two characters."""
    is_long = max(len(first), len(second)) >= 8
    first, second = (name.lower().replace("_", "") for name in (first, second))
    if first == second:
        return True
    longest = max(len(first), len(second))
    most = 0 if longest < 3 else 2 if is_long else 1
    if abs(len(first) - len(second)) > most or longest > _LONGEST:
        return False
    # Other numbers name other layers, as in norm1 and norm2.
    if re.sub(r"\d+", "0", first) == re.sub(r"\d+", "0", second):
        return False
    return _distance(first, second) <= most


def _distance(first: str, second: str) -> int:
    """How many characters must be added, removed, replaced or swapped with their neighbour."""
    rows = [list(range(len(second) + 1))]
    for i, one in enumerate(first, 1):
        row = [i]
        for j, other in enumerate(second, 1):
            row.append(min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (one != other)))
            if i > 1 and j > 1 and (one, first[i - 2]) == (second[j - 2], other):
                row[-1] = min(row[-1], rows[-2][j - 2] + 1)
        rows.append(row)
    return rows[-1][-1]
