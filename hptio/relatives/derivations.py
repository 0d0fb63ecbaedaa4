"""How one tensor comes from others, in plain numbers, before it is written as a `Map`."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from hptio.relatives.arrangements import Arrangement

#: The numbers in a name that a placeholder can stand for.
NUMBER = re.compile(r"(?<![^._/])(0|[1-9][0-9]{0,8})(?![^._/])")
_STACK_NAMES = "efg"


class Cut(NamedTuple):
    """The indices `start` to `stop` of an axis that has `length` of them."""

    axis: int
    start: int
    stop: int
    length: int


class Pick(NamedTuple):
    """One index of an axis that has `length` of them. The axis goes away."""

    axis: int
    at: int
    length: int


Step: TypeAlias = Arrangement | Cut | Pick


class Taken(NamedTuple):
    """One source tensor after some steps."""

    name: str
    steps: tuple[Step, ...] = ()


class Choice(NamedTuple):
    """Every source that gives these values. With several, the values cannot tell which is meant."""

    options: tuple[Taken, ...]
    #: Whether the values fit another order too, as zeros do.
    hides_order: bool = False


class Joined(NamedTuple):
    parts: tuple["Derivation", ...]
    axis: int
    steps: tuple[Arrangement, ...] = ()


class Stacked(NamedTuple):
    """A new first axis over a placeholder in the names of `each`."""

    each: "Derivation"
    placeholder: str
    length: int
    steps: tuple[Arrangement, ...] = ()

    def name_at(self, template: str, index: int) -> str:
        return template.replace(f"{{{self.placeholder}}}", str(index))


Derivation: TypeAlias = Choice | Joined | Stacked


def kind_of(name: str) -> str:
    """What the names of the same tensor in every layer have in common."""
    return NUMBER.sub("#", name)


def choices_in(derivation: Derivation) -> Iterator[Choice]:
    if isinstance(derivation, Choice):
        yield derivation
    else:
        for part in derivation.parts if isinstance(derivation, Joined) else [derivation.each]:
            yield from choices_in(part)


def with_choices(derivation: Derivation, change: Callable[[Choice], Choice]) -> Derivation:
    """The derivation with each choice changed, in the order of `choices_in`."""
    if isinstance(derivation, Choice):
        return change(derivation)
    if isinstance(derivation, Stacked):
        return derivation._replace(each=with_choices(derivation.each, change))
    return derivation._replace(parts=tuple(with_choices(p, change) for p in derivation.parts))


def sources_of(derivation: Derivation) -> Iterator[Taken]:
    """Every source that it may read, by its full name."""
    if isinstance(derivation, Choice):
        yield from derivation.options
    elif isinstance(derivation, Joined):
        for part in derivation.parts:
            yield from sources_of(part)
    else:
        for name, steps in sources_of(derivation.each):
            for index in range(derivation.length):
                yield Taken(derivation.name_at(name, index), steps)


def _depth(derivation: Derivation) -> int:
    if isinstance(derivation, Stacked):
        return 1 + _depth(derivation.each)
    return max(map(_depth, derivation.parts)) if isinstance(derivation, Joined) else 0


def _templates(choice: Choice, index: int, placeholder: str) -> list[Taken]:
    """The options with one number that equals `index` replaced, in every way."""
    return [
        Taken(f"{name[: found.start()]}{{{placeholder}}}{name[found.end() :]}", steps)
        for name, steps in choice.options
        for found in NUMBER.finditer(name)
        if int(found[0]) == index
    ]


def stacked(slices: Sequence[Derivation]) -> Stacked | None:
    """One stack for derivations that differ only by a number in their names, counting from 0."""
    if (depth := _depth(slices[0])) >= len(_STACK_NAMES):
        return None
    placeholder = _STACK_NAMES[depth]
    outlines = {with_choices(each, lambda _: Choice(())) for each in slices}
    if len(outlines) > 1:
        return None
    shared = []
    for alike in zip(*map(choices_in, slices), strict=True):
        first, *rest = (_templates(each, n, placeholder) for n, each in enumerate(alike))
        everywhere = set(first).intersection(*rest)
        if not everywhere:
            return None
        options = tuple(option for option in first if option in everywhere)
        # Equal slices are put in order by their numbers alone.
        in_doubt = any(each.hides_order or len(each.options) > 1 for each in alike)
        shared.append(Choice(options, in_doubt))
    waiting = iter(shared)
    return Stacked(with_choices(slices[0], lambda _: next(waiting)), placeholder, len(slices))
