"""`diff`'s heat map, with a column for each layer and a row for each kind of weight."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import click

from hptio.cli.display import natural_sort_key
from hptio.runtime.terminal import printable

if TYPE_CHECKING:
    from hptio.commands.diff import Difference

_BARS, _SAME, _UNMEASURED = "▁▂▃▄▅▆▇█", "·", "!"
#: From blue to red, among a terminal's 256.
_COLOURS = dict(zip(_BARS + _UNMEASURED, (27, 33, 37, 71, 142, 214, 202, 196, 201), strict=True))
_NUMBER = re.compile(r"(?<![^.:/])(?:0|[1-9][0-9]{0,8})(?=[./])")
_MIN_WIDTH, _MAX_WIDTH, _MAX_ROWS = 40, 120, 200

#: By kind of weight and by layer, the largest relative error. Infinite if there is none to give.
_Grid: TypeAlias = dict[str, dict[int, float]]


class _Scale(NamedTuple):
    """Maps errors to bars. It is logarithmic, since errors often lie powers of ten apart."""

    low: float
    high: float

    def mark(self, error: float | None) -> str:
        if not error or error == math.inf:
            return {None: " ", 0.0: _SAME, math.inf: _UNMEASURED}[error]
        span = math.log(self.high) - math.log(self.low)
        height = (math.log(error) - math.log(self.low)) / span if span else 1
        return _BARS[round(height * (len(_BARS) - 1))]


def _relative_errors(result: Difference) -> dict[str, float]:
    errors = dict.fromkeys(result.unchanged, 0.0)
    for name, change in result.tensors.items():
        errors[name] = (change.relative_error or math.inf) if change.beyond_tolerance else 0.0
    return errors | dict.fromkeys([*result.shapes, *result.only_in_a, *result.only_in_b], math.inf)


def _grids(errors: dict[str, float]) -> dict[str, _Grid]:
    """A grid for each prefix before a name's first number, if it has layers that differ.

    Names that differ only in further numbers, such as those of experts, share a row.
    """
    found: dict[str, _Grid] = defaultdict(lambda: defaultdict(dict))
    for name, error in errors.items():
        if number := _NUMBER.search(name):
            prefix, layer, kind = name[: number.start()], int(number[0]), name[number.end() + 1 :]
            row = found[prefix][_NUMBER.sub("*", kind)]
            row[layer] = max(error, row.get(layer, 0.0))
    return {
        prefix: found[prefix]
        for prefix in sorted(found, key=natural_sort_key)
        if len(_layers(found[prefix])) > 1 and any(any(r.values()) for r in found[prefix].values())
    }


def _layers(grid: _Grid) -> list[int]:
    return sorted({layer for row in grid.values() for layer in row})


def _label(text: str, width: int) -> str:
    text = printable(text[-width - 1 :])
    return text.ljust(width) if len(text) <= width else f"...{text[3 - width :]}"


def _axis(numbers: list[int], cell: int) -> str:
    """The line of layer numbers above columns that are `cell` wide."""
    text = ""
    for column in range(0, len(numbers), 5 if len(numbers) > 10 else 1):
        start, label = column * cell, str(numbers[column])
        if not text or (start > len(text) and start + len(label) <= len(numbers) * cell):
            text = text.ljust(start) + label
    return text


def _draw(prefix: str, grid: _Grid, scale: _Scale, width: int) -> Iterator[str]:
    layers, title = _layers(grid), f"{prefix}*"
    labels = {kind: f"  {kind}" for kind in sorted(grid, key=natural_sort_key)}
    longest = max(len(printable(text[-width:])) for text in (title, *labels.values()))
    left = min(longest, max(width // 2, width - 2 - len(layers)))
    step = -(-len(layers) // (width - left - 2))
    columns = [layers[first : first + step] for first in range(0, len(layers), step)]
    cell = min((width - left - 2) // len(columns), 2)
    yield f"{_label(title, left)}  {_axis([column[0] for column in columns], cell)}"
    for kind, label in labels.items():
        row = grid[kind]
        worst = (max((row[n] for n in column if n in row), default=None) for column in columns)
        yield f"{_label(label, left)}  {_coloured(''.join(cell * scale.mark(e) for e in worst))}"
    if step > 1:
        yield f"  (a column is the worst of {step} layers)"


def _coloured(marks: str) -> str:
    runs = (run[0] for run in re.finditer(r"(.)\1*", marks.rstrip()))
    return "".join(click.style(r, fg=_COLOURS[r[0]]) if r[0] in _COLOURS else r for r in runs)


def heat_map(result: Difference, width: int) -> list[str]:
    """The lines of the map, if there is one. They have colours, but no other control codes."""
    grids, width = _grids(_relative_errors(result)), min(max(width, _MIN_WIDTH), _MAX_WIDTH)
    errors = {e for grid in grids.values() for row in grid.values() for e in row.values()}
    sizes = errors - {0.0, math.inf}
    if not sizes or sum(map(len, grids.values())) > _MAX_ROWS:
        return []
    scale = _Scale(min(sizes), max(sizes))
    lines = [line for prefix, grid in grids.items() for line in _draw(prefix, grid, scale, width)]
    lowest = f"{scale.low:.2g} {_coloured(_BARS)}" if len(sizes) > 1 else _coloured(_BARS[-1])
    lines.append(f"relative error: {lowest} {scale.high:.2g}   {_SAME} same")
    if math.inf in errors:
        lines.append(f"{_coloured(_UNMEASURED)} shape, missing or not finite")
    return [*lines, ""]
