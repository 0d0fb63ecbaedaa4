"""Where two models differ: a map with a column for each layer and a row for each kind of weight."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import click

from hptio.cli.outline import natural
from hptio.runtime.text import printable

if TYPE_CHECKING:
    from hptio.commands.diff import Difference

_BARS, _SAME, _UNMEASURED = "▁▂▃▄▅▆▇█", "·", "!"
#: From blue to red, among a terminal's 256.
_COLOURS = dict(zip(_BARS + _UNMEASURED, (27, 33, 37, 71, 142, 214, 202, 196, 201), strict=True))
_NUMBER = re.compile(r"(?<![^.:/])(?:0|[1-9][0-9]{0,8})(?=[./])")
_NARROWEST, _WIDEST, _MOST_ROWS = 40, 120, 200

#: By kind of weight and by layer, the largest relative error. Infinite if there is none to give.
_Stack: TypeAlias = dict[str, dict[int, float]]


class _Scale(NamedTuple):
    """Logarithmic, since norms and matrices often change by different powers of ten."""

    low: float
    high: float

    def mark(self, error: float | None) -> str:
        if not error or error == math.inf:
            return {None: " ", 0.0: _SAME, math.inf: _UNMEASURED}[error]
        span = math.log(self.high) - math.log(self.low)
        height = (math.log(error) - math.log(self.low)) / span if span else 1
        return _BARS[round(height * (len(_BARS) - 1))]


def _errors(result: Difference) -> dict[str, float]:
    errors = dict.fromkeys(result.unchanged, 0.0)
    for name, change in result.tensors.items():
        errors[name] = (change.relative_error or math.inf) if change.beyond_tolerance else 0.0
    return errors | dict.fromkeys([*result.shapes, *result.only_in_a, *result.only_in_b], math.inf)


def _stacks(errors: dict[str, float]) -> dict[str, _Stack]:
    """By what comes before a name's first number. Further numbers, as of experts, share a row."""
    found: dict[str, _Stack] = defaultdict(lambda: defaultdict(dict))
    for name, error in errors.items():
        if number := _NUMBER.search(name):
            row = found[name[: number.start()]][_NUMBER.sub("*", name[number.end() + 1 :])]
            row[int(number[0])] = max(error, row.get(int(number[0]), 0.0))
    return {
        start: found[start]
        for start in sorted(found, key=natural)
        if len(_layers(found[start])) > 1 and any(any(r.values()) for r in found[start].values())
    }


def _layers(stack: _Stack) -> list[int]:
    return sorted({layer for row in stack.values() for layer in row})


def _label(text: str, width: int) -> str:
    text = printable(text[-width - 1 :])
    return text.ljust(width) if len(text) <= width else f"...{text[3 - width :]}"


def _axis(numbers: list[int], cell: int) -> str:
    text = ""
    for column in range(0, len(numbers), 5 if len(numbers) > 10 else 1):
        start, label = column * cell, str(numbers[column])
        if not text or (start > len(text) and start + len(label) <= len(numbers) * cell):
            text = text.ljust(start) + label
    return text


def _drawn(start: str, stack: _Stack, scale: _Scale, width: int) -> Iterator[str]:
    layers, title = _layers(stack), f"{start}*"
    labels = {kind: f"  {kind}" for kind in sorted(stack, key=natural)}
    longest = max(len(printable(text[-width:])) for text in (title, *labels.values()))
    left = min(longest, max(width // 2, width - 2 - len(layers)))
    step = -(-len(layers) // (width - left - 2))
    columns = [layers[first : first + step] for first in range(0, len(layers), step)]
    cell = min((width - left - 2) // len(columns), 2)
    yield f"{_label(title, left)}  {_axis([column[0] for column in columns], cell)}"
    for kind, label in labels.items():
        row = stack[kind]
        worst = (max((row[n] for n in column if n in row), default=None) for column in columns)
        yield f"{_label(label, left)}  {_coloured(''.join(cell * scale.mark(e) for e in worst))}"
    if step > 1:
        yield f"  (a column is the worst of {step} layers)"


def _coloured(marks: str) -> str:
    runs = (run[0] for run in re.finditer(r"(.)\1*", marks.rstrip()))
    return "".join(click.style(r, fg=_COLOURS[r[0]]) if r[0] in _COLOURS else r for r in runs)


def heat_map(result: Difference, width: int) -> list[str]:
    """Lines that hold colour codes, and nothing else that a terminal acts on. There may be none."""
    stacks, width = _stacks(_errors(result)), min(max(width, _NARROWEST), _WIDEST)
    errors = {e for stack in stacks.values() for row in stack.values() for e in row.values()}
    sizes = errors - {0.0, math.inf}
    if not sizes or sum(map(len, stacks.values())) > _MOST_ROWS:
        return []
    scale = _Scale(min(sizes), max(sizes))
    lines = [line for start, stack in stacks.items() for line in _drawn(start, stack, scale, width)]
    lowest = f"{scale.low:.2g} {_coloured(_BARS)}" if len(sizes) > 1 else _coloured(_BARS[-1])
    key = f"relative error: {lowest} {scale.high:.2g}   {_SAME} same"
    other = f"{_coloured(_UNMEASURED)} shape, missing or not finite"
    return [*lines, key, *[other] * (math.inf in errors), ""]
