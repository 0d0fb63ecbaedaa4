"""What the exact matcher finds: how a tensor is made from others, before it becomes a `Map`."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from hptio.relatives.arrangements import Arrangement

#: The numbers in a name that a placeholder can stand for.
NUMBER = re.compile(r"(?<![^._/])(0|[1-9][0-9]{0,8})(?![^._/])")
# One for each level of nested stacks.
_PLACEHOLDERS = "efg"


class AxisSlice(NamedTuple):
    """The indices `start` to `stop` of an axis that has `length` of them."""

    axis: int
    start: int
    stop: int
    length: int


class AxisIndex(NamedTuple):
    """One index of an axis that has `length` of them. The axis goes away."""

    axis: int
    at: int
    length: int


Step: TypeAlias = Arrangement | AxisSlice | AxisIndex


class SourceView(NamedTuple):
    """A source tensor by its name, and the steps that are applied to it."""

    name: str
    steps: tuple[Step, ...] = ()


class Alternatives(NamedTuple):
    """Every source that gives these values. With several, the values cannot tell which is meant."""

    options: tuple[SourceView, ...]
    #: Whether the values fit another order too, as zeros do.
    hides_order: bool = False


class Concatenation(NamedTuple):
    """Parts that are joined along an axis, and then rearranged by `steps`."""

    parts: tuple["Derivation", ...]
    axis: int
    steps: tuple[Arrangement, ...] = ()


class Stacking(NamedTuple):
    """A new first axis, whose index fills a placeholder in the source names of `each`."""

    each: "Derivation"
    placeholder: str
    length: int
    steps: tuple[Arrangement, ...] = ()

    def name_at(self, template: str, index: int) -> str:
        return template.replace(f"{{{self.placeholder}}}", str(index))


Derivation: TypeAlias = Alternatives | Concatenation | Stacking


def layer_pattern(name: str) -> str:
    """The name with `#` for each number, which is the same in every layer."""
    return NUMBER.sub("#", name)


def alternatives_in(derivation: Derivation) -> Iterator[Alternatives]:
    """The leaves of a derivation."""
    if isinstance(derivation, Alternatives):
        yield derivation
    elif isinstance(derivation, Stacking):
        yield from alternatives_in(derivation.each)
    else:
        for part in derivation.parts:
            yield from alternatives_in(part)


def map_alternatives(
    derivation: Derivation, change: Callable[[Alternatives], Alternatives]
) -> Derivation:
    """The derivation with each leaf changed, in the order of `alternatives_in`."""
    if isinstance(derivation, Alternatives):
        return change(derivation)
    if isinstance(derivation, Stacking):
        return derivation._replace(each=map_alternatives(derivation.each, change))
    return derivation._replace(parts=tuple(map_alternatives(p, change) for p in derivation.parts))


def sources_of(derivation: Derivation) -> Iterator[SourceView]:
    """Every source that a derivation may read, with the placeholders filled in."""
    if isinstance(derivation, Alternatives):
        yield from derivation.options
    elif isinstance(derivation, Concatenation):
        for part in derivation.parts:
            yield from sources_of(part)
    else:
        for name, steps in sources_of(derivation.each):
            for index in range(derivation.length):
                yield SourceView(derivation.name_at(name, index), steps)


def _stack_depth(derivation: Derivation) -> int:
    if isinstance(derivation, Stacking):
        return 1 + _stack_depth(derivation.each)
    return max(map(_stack_depth, derivation.parts)) if isinstance(derivation, Concatenation) else 0


def _templates(leaf: Alternatives, index: int, placeholder: str) -> list[SourceView]:
    """The options with a placeholder for one number that equals `index`, in every possible way."""
    return [
        SourceView(f"{name[: number.start()]}{{{placeholder}}}{name[number.end() :]}", steps)
        for name, steps in leaf.options
        for number in NUMBER.finditer(name)
        if int(number[0]) == index
    ]


def as_stacking(slices: Sequence[Derivation]) -> Stacking | None:
    """Join derivations that differ only by a number in their names, counting from 0. Else None."""
    depth = _stack_depth(slices[0])
    structures = {map_alternatives(each, lambda _: Alternatives(())) for each in slices}
    if depth >= len(_PLACEHOLDERS) or len(structures) > 1:
        return None
    placeholder, shared_leaves = _PLACEHOLDERS[depth], []
    for leaves in zip(*map(alternatives_in, slices), strict=True):
        first, *rest = (_templates(leaf, n, placeholder) for n, leaf in enumerate(leaves))
        in_all = set(first).intersection(*rest)
        if not in_all:
            return None
        # Equal slices are put in order by their numbers alone.
        in_doubt = any(leaf.hides_order or len(leaf.options) > 1 for leaf in leaves)
        shared_leaves.append(Alternatives(tuple(t for t in first if t in in_all), in_doubt))
    template = map_alternatives(slices[0], lambda _: shared_leaves.pop(0))
    return Stacking(template, placeholder, len(slices))
