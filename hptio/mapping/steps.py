"""A `Map` as a tree of steps, and those run forwards. Nothing here reads a tensor."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node
from hptio.errors import SchemaError
from hptio.formats.common.arranged import Cache, Joined, Made, Viewed, in_memory
from hptio.mapping.config import Config
from hptio.mapping.map import Map
from hptio.mapping.names import Names, filled, placeholders
from hptio.mapping.pattern import Pattern
from hptio.mapping.regions import Index, first_gap, overhang, spelled
from hptio.runtime import limits
from hptio.schema.values import MismatchError, as_integer, describe
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array, Shape

_TRANSPOSE = "... rows columns -> ... columns rows"


@dataclass(frozen=True)
class Step:
    """Equal steps give one tensor, which is how ties hold."""

    inputs: tuple["Step", ...]

    def bound(self, values: Mapping[str, str]) -> Self:
        """With these placeholders filled in."""
        return replace(self, inputs=tuple(each.bound(values) for each in self.inputs))

    def templates(self) -> list[str]:
        """The names that it may read."""
        return [name for each in self.inputs for name in each.templates()]

    @property
    def depth(self) -> int:
        return 1 + max([each.depth for each in self.inputs], default=0)

    @property
    def size(self) -> int:
        """The number of steps, with all those beneath it."""
        return 1 + sum(each.size for each in self.inputs)

    def apply(self, tensors: Sequence[StoredTensor], config: Config, cache: Cache) -> StoredTensor:
        """Raises `MismatchError`."""
        raise NotImplementedError

    def __str__(self) -> str:
        return " and ".join(map(str, self.inputs))


@dataclass(frozen=True)
class Source(Step):
    #: The first that is present wins.
    names: tuple[str, ...]

    def bound(self, values: Mapping[str, str]) -> Self:
        return replace(self, names=tuple(filled(name, values) for name in self.names))

    def templates(self) -> list[str]:
        return list(self.names)

    def __str__(self) -> str:
        return " or ".join(map(repr, self.names))


def _axis_in(shape: Shape, axis: int) -> int:
    if not -len(shape) <= axis < len(shape):
        raise MismatchError(f"the shape {shape} has no axis {axis}")
    return axis % len(shape)


def _require_alike(tensors: Sequence[StoredTensor], axis: int | None, verb: str) -> None:
    def kind(tensor: StoredTensor) -> tuple[DType, list[int]]:
        return tensor.dtype, [-1 if at == axis else n for at, n in enumerate(tensor.shape)]

    for number, tensor in enumerate(tensors):
        if kind(tensor) != kind(tensors[0]):
            first = tensors[0]
            raise MismatchError(
                f"cannot {verb} number {number}, which is {tensor.dtype} of shape {tensor.shape}, "
                f"with number 0, which is {first.dtype} of shape {first.shape}"
            )


def joined(tensors: Sequence[StoredTensor], axis: int, cache: Cache) -> StoredTensor:
    shape = list(tensors[0].shape)
    axis = _axis_in(tensors[0].shape, axis)
    _require_alike(tensors, axis, f"join along axis {axis}")
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    return Joined(tensors, axis, tuple(shape), cache)


def selected(tensor: StoredTensor, index: Index, cache: Cache) -> StoredTensor:
    selection = Selection.everything(tensor.shape).select(index)
    return Viewed(tensor, selection, selection.shape, cache)


@dataclass(frozen=True)
class Concat(Step):
    axis: int

    def apply(self, tensors: Sequence[StoredTensor], config: Config, cache: Cache) -> StoredTensor:
        return joined(tensors, self.axis, cache)


@dataclass(frozen=True)
class Stack(Step):
    """Its one input has the placeholder, and stands for all the items."""

    placeholder: str

    def item(self, number: int) -> Step:
        return self.inputs[0].bound({self.placeholder: str(number)})

    def apply(self, tensors: Sequence[StoredTensor], config: Config, cache: Cache) -> StoredTensor:
        _require_alike(tensors, None, "stack")
        return Joined(tensors, 0, (len(tensors), *tensors[0].shape), cache)


@dataclass(frozen=True)
class Part(Step):
    """Takes only some of its input."""

    def index(self, shape: Shape, config: Config) -> Index:
        raise NotImplementedError

    def apply(self, tensors: Sequence[StoredTensor], config: Config, cache: Cache) -> StoredTensor:
        return selected(tensors[0], self.index(tensors[0].shape, config), cache)


@dataclass(frozen=True)
class Split(Part):
    proportions: tuple[int | str, ...]
    part: int
    axis: int

    def index(self, shape: Shape, config: Config) -> Index:
        sizes, axis = list(map(config.size, self.proportions)), _axis_in(shape, self.axis)
        unit = Fraction(shape[axis], sum(sizes))
        if any((size * unit).denominator > 1 for size in sizes):
            ratio = ":".join(map(str, sizes))
            raise MismatchError(f"axis {axis} of the shape {shape} cannot be split {ratio}")
        start = int(sum(sizes[: self.part]) * unit)
        return (*[slice(None)] * axis, slice(start, start + int(sizes[self.part] * unit)))

    def whole_shape(self, shape: Shape, config: Config) -> Shape:
        """Of the tensor that a part of this shape is from."""
        sizes, axis = list(map(config.size, self.proportions)), _axis_in(shape, self.axis)
        length, rest = divmod(shape[axis] * sum(sizes), sizes[self.part])
        if rest:
            raise MismatchError(f"the shape {shape} cannot be part {self.part} of {sizes}")
        return (*shape[:axis], length, *shape[axis + 1 :])


@dataclass(frozen=True)
class Select(Part):
    #: A slice cannot be hashed before Python 3.12, so the text stands for it.
    text: str
    items: Index = field(compare=False)

    def index(self, shape: Shape, config: Config) -> Index:
        try:
            result = Selection.everything(shape).select(self.items).shape
            if math.prod(shape) and 0 in result:
                raise IndexError("it selects nothing")
            if (bound := overhang(self.items, shape)) is not None:
                raise IndexError(f"{bound} lies past the end")
        except IndexError as error:
            raise MismatchError(f"{self.text} does not fit the shape {shape}: {error}") from None
        return self.items


@dataclass(frozen=True)
class Rearrange(Step):
    text: str
    sizes: tuple[tuple[str, int | str], ...] = ()

    def solve(self, shape: Shape, config: Config) -> "_Solution":
        return _solved(self.text, shape, tuple((n, config.size(size)) for n, size in self.sizes))

    def apply(self, tensors: Sequence[StoredTensor], config: Config, cache: Cache) -> StoredTensor:
        solution = self.solve(tensors[0].shape, config)
        return Viewed(tensors[0], solution.selection, solution.shape, cache)


class _Solution(NamedTuple):
    """A pattern for an input of one shape."""

    pattern: Pattern
    #: Of each factor.
    lengths: dict[str, int]
    selection: Selection
    shape: Shape


@lru_cache(256)  # Every layer asks the same.
def _solved(text: str, shape: Shape, sizes: tuple[tuple[str, int], ...]) -> _Solution:
    try:
        pattern = Pattern.parse(text).for_rank(len(shape))
        lengths = pattern.lengths(shape, dict(sizes))
    except MismatchError as error:
        raise MismatchError(f"{text!r} does not fit the shape {shape}: {error}") from None
    return _Solution(pattern, lengths, *pattern.layout(lengths))


@dataclass(frozen=True)
class Function(Step):
    forward: Callable[[Any], Any]
    backward: Callable[[Any], Any] | None

    def apply(self, tensors: Sequence[StoredTensor], config: Config, cache: Cache) -> StoredTensor:
        return computed(self.forward, tensors[0], str(self), cache)


def _widened(dtype: DType) -> DType:
    """Arithmetic in a narrow float would lose most of a small weight that 1 is added to."""
    return DType.float32 if dtype.kind == "float" and dtype.bits < 32 else dtype


def computed(
    function: Callable[[Any], Any], tensor: StoredTensor, name: str, cache: Cache
) -> StoredTensor:
    """A function of a whole tensor. A trial on ones gives the shape and dtype of its result."""
    dtype = _widened(tensor.dtype)
    with np.errstate(all="ignore"):
        trial = Tensor(np.asarray(function(np.ones(tensor.shape, dtype.numpy))))
    expected = trial.dtype, trial.shape

    def make() -> Array:
        result = Tensor(np.asarray(function(in_memory(tensor).astype(dtype).numpy())))
        if (result.dtype, result.shape) != expected:
            raise SchemaError(
                f"the function for {name} gave the shape {result.shape} and {result.dtype}, but "
                f"{expected[1]} and {expected[0]} for ones; neither may depend on the values"
            )
        return result.storage

    return Made(make, *expected, tensor, cache)


def step_for(rule: Map, absolute: Callable[[str], tuple[str, ...]] = lambda name: (name,)) -> Step:
    """`absolute` gives the whole names that the name in a map may stand for."""
    step: Step
    if rule.concat:
        step = Concat(tuple(step_for(each, absolute) for each in rule.concat), rule.axis)
    else:
        step = Source((), rule.tensor_name or absolute(rule.name or ""))
    if rule.split and rule.part is not None:
        step = Split((step,), rule.split, rule.part, rule.axis)
    if rule.select is not None:
        step = Select((step,), spelled(rule.select), rule.select)
    if rule.stack:
        step = Stack((step,), rule.stack)
    if rule.transpose:
        step = Rearrange((step,), _TRANSPOSE)
    if rule.rearrange:
        step = Rearrange((step,), rule.rearrange, tuple(sorted((rule.sizes or {}).items())))
    if rule.forward:
        step = Function((step,), rule.forward, rule.backward)
    return step


class Use(NamedTuple):
    """That a step's tensor was taken: whole, or at an index."""

    step: Step
    tensor: StoredTensor
    where: Index | None


@dataclass
class Findings:
    used: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    #: Looked for and not found, but allowed to be absent.
    excused: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    #: The number of steps that stacks were expanded to.
    stacked: int = 0

    def add(self, other: "Findings") -> None:
        for name, items in vars(other).items():
            vars(self)[name] += items

    @property
    def in_vain(self) -> bool:
        """Whether tensors were looked for, and none of them exists."""
        return not self.used and bool(self.missing or self.excused)

    def unused(self, names: Iterable[str], is_ignored: Callable[[str], bool]) -> list[str]:
        """A line for each of these tensors that was not taken, and for each taken only in part."""
        used = set(self.used)
        lines = [f"{name!r} is unused" for name in names if not (name in used or is_ignored(name))]
        by_tensor: dict[StoredTensor, list[Use]] = defaultdict(list)
        for use in self.uses:
            by_tensor[use.tensor].append(use)
        for tensor, uses in by_tensor.items():
            indices = [use.where for use in uses if use.where is not None]
            if len(indices) < len(uses) or all(map(is_ignored, uses[0].step.templates())):
                continue
            if (gap := first_gap(tensor.shape, indices)) is not None:
                lines.append(
                    f"{uses[0].step} is partly unused: nothing takes the element at {gap} "
                    f"of its shape {tensor.shape}"
                )
        return lines


class Forward:
    """Makes lazy tensors from those of one checkpoint."""

    def __init__(self, names: Names, config: Config, cache: Cache | None = None) -> None:
        self.names, self.config, self.cache = names, config, cache or Cache()
        self.made: dict[tuple[Step, tuple[StoredTensor, ...]], StoredTensor] = {}
        #: Which names a stack passes over. The plan of a `Remap` sets it.
        self.is_ignored: Callable[[str], bool] = lambda name: False

    def name_of(self, source: Source) -> str | None:
        return next((name for name in source.names if name in self.names.leaves), None)

    def _items(self, stack: Stack, findings: Findings) -> list[Step]:
        """Those that some name has the number of, and any that are missing at the first gap."""
        present, wanted = set[int](), set[int]()
        for template in set(stack.templates()):
            for number, name in self._numbered(template, stack.placeholder):
                present.add(number)
                if not self.is_ignored(name):
                    wanted.add(number)
        # To ignore every item only lets the stack take a part of each.
        numbers = wanted or present
        last = max(numbers, default=0)
        if gaps := [number for number in present - numbers if number < last]:
            findings.problems.append(
                f"{stack.item(min(gaps))} is ignored, which leaves a gap in its stack; "
                "ignore only the last items, or list the wanted ones in a concat"
            )
        numbers.update(range(min(last, len(numbers)) + 1))
        # Nested stacks multiply, so the count comes before the items are made.
        findings.stacked += len(numbers) * stack.inputs[0].size
        free = limits.FREE_STEPS * len(self.names.leaves)
        if findings.stacked - free > limits.STACKED_STEPS.most:
            raise limits.STACKED_STEPS.exceeded(f"the stack over {{{stack.placeholder}}}")
        return list(map(stack.item, sorted(numbers)))

    def _numbered(self, template: str, placeholder: str) -> Iterator[tuple[int, str]]:
        """Each name that fits, after the number that it has for the placeholder."""
        if placeholder in placeholders(template):
            for values in self.names.matches(template):
                if (number := as_integer(values[placeholder])) is not None and number >= 0:
                    yield number, filled(template, values)

    def run(self, step: Step, findings: Findings, part: Part | None = None) -> Node:
        """None if a name is missing, as `findings` then says. Raises `MismatchError`."""
        node = (
            self._source(step, findings)
            if isinstance(step, Source)
            else self._made_by(step, findings)
        )
        if isinstance(node, StoredTensor):
            try:
                where = part.index(node.shape, self.config) if part else None
            except MismatchError as error:
                findings.uses.append(Use(step, node, None))
                raise MismatchError(f"{step}: {error}") from None
            findings.uses.append(Use(step, node, where))
        return node

    def _source(self, source: Source, findings: Findings) -> Node:
        if (name := self.name_of(source)) is None:
            findings.missing.append(source.names[0])
            return None
        findings.used.append(name)
        return self.names[name]

    def _made_by(self, step: Step, findings: Findings) -> StoredTensor | None:
        inputs = self._items(step, findings) if isinstance(step, Stack) else step.inputs
        tensors, errors = [], []
        for each in inputs:
            try:
                tensors.append(self.run(each, findings, step if isinstance(step, Part) else None))
            except MismatchError as error:
                errors.append(error)  # The other inputs still count as used.
        if errors:
            raise errors[0]
        if any(tensor is None for tensor in tensors):
            return None
        # Tied sources give tied results.
        key = replace(step, inputs=()), tuple(tensors)
        try:
            for tensor in tensors:
                require_elements(tensor)
            if key not in self.made:
                self.made[key] = step.apply(tensors, self.config, self.cache)
        except MismatchError as error:
            raise MismatchError(f"{step}: {error}") from None
        return self.made[key]


def require_elements(node: Node) -> None:
    if not isinstance(node, StoredTensor):
        raise MismatchError(f"expected a tensor, found {describe(node)}")
    if node.dtype.kind == "packed":
        raise MismatchError(f"{node.dtype} is packed, and can only be renamed; dequantise it first")
