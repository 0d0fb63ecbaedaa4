"""An expression as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from textwrap import indent
from typing import Any

from hptio.tensor.expression.control import Branches, Loop, is_control
from hptio.tensor.expression.values import Value, in_order


def _index_text(item: Any) -> str:
    if not isinstance(item, slice):
        return "..." if item is ... else str(item)
    parts = (item.start, item.stop) if item.step is None else (item.start, item.stop, item.step)
    return ":".join("" if part is None else str(part) for part in parts)


class _Printer:
    def __init__(self, inputs: dict[Value, str]) -> None:
        self._names, self._numbers = dict(inputs), count()

    def _name(self, value: Value) -> str:
        self._names[value] = f"%{next(self._numbers)}"
        return self._names[value]

    def _listed(self, values: Sequence[Value]) -> str:
        return ", ".join(self._names[each] for each in values)

    def _declared(self, value: Value, text: str) -> str:
        return f"{self._name(value)}: {value.dtype}{list(value.shape)} = {text}"

    def lines(self, ending: str, results: Sequence[Value]) -> Iterator[str]:
        yield from self._needed(results)
        yield f"{ending} {self._listed(results)}"

    def _needed(self, results: Sequence[Value]) -> Iterator[str]:
        for value in in_order(results, self._names.__contains__):
            if value in self._names:
                continue
            operands = self._listed(value.operands)
            if value.operation == "constant" and not value.shape:
                self._names[value] = str(value.detail.numpy()[()])
            elif is_control(value):
                yield from self._control(value, value.detail)
            elif value.operation in ("index", "result"):
                items = value.detail if value.operation == "index" else [value.detail]
                yield self._declared(value, f"{operands}[{', '.join(map(_index_text, items))}]")
            else:
                yield self._declared(value, value.operation + (operands and f"({operands})"))

    def _control(self, value: Value, control: Branches | Loop) -> Iterator[str]:
        given = [control.predicate] if isinstance(control, Branches) else control.initial
        yield from self._needed(given)
        manner = " stepwise" if control.stepwise else ""
        yield f"{self._name(value)} = {value.operation}({self._listed(given)}){manner}:"
        if isinstance(control, Branches):
            lines = []
            for label, results in (("true", control.if_true), ("false", control.if_false)):
                lines += [f"{label}:", *(f"  {line}" for line in self.lines("yield", results))]
        else:
            lines = [self._declared(each, "state") for each in control.state]
            lines += [*self.lines("while", [control.test]), *self.lines("yield", control.updates)]
            if control.stop is not None:
                lines += self.lines("break if", [control.stop])
        yield from indent("\n".join(lines), "  ").splitlines()


@dataclass(frozen=True)
class Trace:
    """The instructions of one call, over named inputs, constants and numbered variables."""

    inputs: dict[Value, str]
    results: list[Value]

    def __str__(self) -> str:
        lines = [
            f"{name}: {value.dtype}{list(value.shape)} = input"
            for value, name in self.inputs.items()
        ]
        return "\n".join([*lines, *_Printer(self.inputs).lines("return", self.results)])
