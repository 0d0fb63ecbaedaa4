"""Telling a misspelt name from a new one."""

import re
from collections.abc import Iterable
from typing import Any

_LONGEST = 100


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


def is_near(first: str, second: str) -> bool:
    """Whether two fields' names differ only by case, underscores or a slip of the hand."""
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


def near_misses(absent: Iterable[str], unused: Iterable[Any]) -> dict[str, str]:
    """For dotted names that a file lacks, an unused name that is near in just one part."""
    children: dict[tuple[str, ...], dict[str, None]] = {}
    for name in unused:
        parts = tuple(name.split(".", _LONGEST)) if isinstance(name, str) else ()
        for depth, part in enumerate(parts):
            children.setdefault(parts[:depth], {})[part] = None
    found = {}
    for name in absent if children else ():
        parts = tuple(name.split("."))
        for depth, part in enumerate(parts):
            for other in children.get(parts[:depth], ()):
                if other != part and is_near(part, other):
                    near = (*parts[:depth], other, *parts[depth + 1 :])
                    if near[-1] in children.get(near[:-1], ()):
                        found[name] = ".".join(near)
    return found


def misspelt(stored: str) -> str:
    """What to say of a field that would take its default beside this unused name."""
    return (
        f"is not in the file, which has the unused {stored!r:.200}. Correct the name, mark the "
        "field with Renamed, or declare the other as a field with Skip()"
    )
