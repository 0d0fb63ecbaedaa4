"""Turns a `Map` into a tree of steps, and runs those to make lazy tensors. No data is read."""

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
from hptio.formats.common.rearranged import (
    ConcatTensor,
    FunctionTensor,
    RangeCache,
    ViewTensor,
    read_on_this_thread,
)
from hptio.mapping.config import LazyConfig
from hptio.mapping.map import Map
from hptio.mapping.names import NameIndex, fill_placeholders, placeholders
from hptio.mapping.pattern import Pattern
from hptio.mapping.slices import Index, bound_past_end, first_gap, format_index
from hptio.runtime import limits
from hptio.schema.values import MismatchError, as_integer, describe
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array, Shape

_TRANSPOSE = "... rows columns -> ... columns rows"


@dataclass(frozen=True)
class Step:
    """One operation on the tensors that its inputs give.

    Steps compare by value, and equal steps give the same tensor, which keeps tied tensors tied.
    """

    inputs: tuple["Step", ...]

    def with_placeholders(self, values: Mapping[str, str]) -> Self:
        """The same step, with these placeholders filled in."""
        return replace(self, inputs=tuple(each.with_placeholders(values) for each in self.inputs))

    def templates(self) -> list[str]:
        """The names that it may read, which may still have placeholders."""
        return [name for each in self.inputs for name in each.templates()]

    @property
    def depth(self) -> int:
        return 1 + max([each.depth for each in self.inputs], default=0)

    @property
    def size(self) -> int:
        """The number of steps in its tree."""
        return 1 + sum(each.size for each in self.inputs)

    def apply(
        self, tensors: Sequence[StoredTensor], config: LazyConfig, cache: RangeCache
    ) -> StoredTensor:
        """Make the lazy result from the inputs' tensors. Raises `MismatchError`."""
        raise NotImplementedError

    def __str__(self) -> str:
        return " and ".join(map(str, self.inputs))


@dataclass(frozen=True)
class Lookup(Step):
    """Takes a tensor of the checkpoint by its name."""

    #: The first that is present wins.
    names: tuple[str, ...]

    def with_placeholders(self, values: Mapping[str, str]) -> Self:
        return replace(self, names=tuple(fill_placeholders(name, values) for name in self.names))

    def templates(self) -> list[str]:
        return list(self.names)

    def __str__(self) -> str:
        return " or ".join(map(repr, self.names))


def _axis_in(shape: Shape, axis: int) -> int:
    if not -len(shape) <= axis < len(shape):
        raise MismatchError(f"the shape {shape} has no axis {axis}")
    return axis % len(shape)


def _check_alike(tensors: Sequence[StoredTensor], axis: int | None, verb: str) -> None:
    """Raise `MismatchError` unless the tensors agree in dtype, and in shape except along `axis`."""

    def kind(tensor: StoredTensor) -> tuple[DType, list[int]]:
        return tensor.dtype, [-1 if at == axis else n for at, n in enumerate(tensor.shape)]

    for number, tensor in enumerate(tensors):
        if kind(tensor) != kind(tensors[0]):
            first = tensors[0]
            raise MismatchError(
                f"cannot {verb} number {number}, which is {tensor.dtype} of shape {tensor.shape}, "
                f"with number 0, which is {first.dtype} of shape {first.shape}"
            )


def concatenate(tensors: Sequence[StoredTensor], axis: int, cache: RangeCache) -> StoredTensor:
    """Join tensors lazily along an axis."""
    shape = list(tensors[0].shape)
    axis = _axis_in(tensors[0].shape, axis)
    _check_alike(tensors, axis, f"join along axis {axis}")
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    return ConcatTensor(tensors, axis, tuple(shape), cache)


def select_part(tensor: StoredTensor, index: Index, cache: RangeCache) -> StoredTensor:
    """Index a tensor lazily."""
    selection = Selection.everything(tensor.shape).select(index)
    return ViewTensor(tensor, selection, selection.shape, cache)


@dataclass(frozen=True)
class Concat(Step):
    """Joins its inputs along an axis."""

    axis: int

    def apply(
        self, tensors: Sequence[StoredTensor], config: LazyConfig, cache: RangeCache
    ) -> StoredTensor:
        return concatenate(tensors, self.axis, cache)


@dataclass(frozen=True)
class Stack(Step):
    """Stacks the tensors that its one input gives for 0, 1, 2... as the placeholder."""

    placeholder: str

    def item(self, number: int) -> Step:
        return self.inputs[0].with_placeholders({self.placeholder: str(number)})

    def apply(
        self, tensors: Sequence[StoredTensor], config: LazyConfig, cache: RangeCache
    ) -> StoredTensor:
        _check_alike(tensors, None, "stack")
        return ConcatTensor(tensors, 0, (len(tensors), *tensors[0].shape), cache)


@dataclass(frozen=True)
class Part(Step):
    """The base of the steps that take only a part of their input."""

    def index(self, shape: Shape, config: LazyConfig) -> Index:
        """Where the part lies in a tensor of this shape. Raises `MismatchError`."""
        raise NotImplementedError

    def apply(
        self, tensors: Sequence[StoredTensor], config: LazyConfig, cache: RangeCache
    ) -> StoredTensor:
        return select_part(tensors[0], self.index(tensors[0].shape, config), cache)


@dataclass(frozen=True)
class Split(Part):
    """Cuts its input along an axis in some proportions, and takes one part."""

    proportions: tuple[int | str, ...]
    part: int
    axis: int

    def index(self, shape: Shape, config: LazyConfig) -> Index:
        sizes, axis = list(map(config.size, self.proportions)), _axis_in(shape, self.axis)
        unit = Fraction(shape[axis], sum(sizes))
        if any((size * unit).denominator > 1 for size in sizes):
            ratio = ":".join(map(str, sizes))
            raise MismatchError(f"axis {axis} of the shape {shape} cannot be split {ratio}")
        start = int(sum(sizes[: self.part]) * unit)
        return (*[slice(None)] * axis, slice(start, start + int(sizes[self.part] * unit)))

    def whole_shape(self, shape: Shape, config: LazyConfig) -> Shape:
        """The shape of the tensor that a part of this shape was cut from."""
        sizes, axis = list(map(config.size, self.proportions)), _axis_in(shape, self.axis)
        length, rest = divmod(shape[axis] * sum(sizes), sizes[self.part])
        if rest:
            raise MismatchError(f"the shape {shape} cannot be part {self.part} of {sizes}")
        return (*shape[:axis], length, *shape[axis + 1 :])


@dataclass(frozen=True)
class Select(Part):
    """Applies a basic index to its input."""

    #: A slice cannot be hashed before Python 3.12, so the text stands for it.
    text: str
    items: Index = field(compare=False)

    def index(self, shape: Shape, config: LazyConfig) -> Index:
        try:
            result = Selection.everything(shape).select(self.items).shape
            if math.prod(shape) and 0 in result:
                raise IndexError("it selects nothing")
            if (bound := bound_past_end(self.items, shape)) is not None:
                raise IndexError(f"{bound} lies past the end")
        except IndexError as error:
            raise MismatchError(f"{self.text} does not fit the shape {shape}: {error}") from None
        return self.items


@dataclass(frozen=True)
class Rearrange(Step):
    """Applies an einops pattern to its input."""

    text: str
    sizes: tuple[tuple[str, int | str], ...] = ()

    def solve(self, shape: Shape, config: LazyConfig) -> "_Solution":
        return _solve(self.text, shape, tuple((n, config.size(size)) for n, size in self.sizes))

    def apply(
        self, tensors: Sequence[StoredTensor], config: LazyConfig, cache: RangeCache
    ) -> StoredTensor:
        solution = self.solve(tensors[0].shape, config)
        return ViewTensor(tensors[0], solution.selection, solution.shape, cache)


class _Solution(NamedTuple):
    """A pattern, worked out for an input of one shape."""

    pattern: Pattern
    #: The length of each factor.
    lengths: dict[str, int]
    selection: Selection
    shape: Shape


@lru_cache(256)  # Every layer asks the same.
def _solve(text: str, shape: Shape, sizes: tuple[tuple[str, int], ...]) -> _Solution:
    try:
        pattern = Pattern.parse(text).for_rank(len(shape))
        lengths = pattern.lengths(shape, dict(sizes))
    except MismatchError as error:
        raise MismatchError(f"{text!r} does not fit the shape {shape}: {error}") from None
    return _Solution(pattern, lengths, *pattern.layout(lengths))


@dataclass(frozen=True)
class Function(Step):
    """Applies a user's function to its input."""

    forward: Callable[[Any], Any]
    backward: Callable[[Any], Any] | None

    def apply(
        self, tensors: Sequence[StoredTensor], config: LazyConfig, cache: RangeCache
    ) -> StoredTensor:
        return apply_function(self.forward, tensors[0], str(self), cache)


def apply_function(
    function: Callable[[Any], Any], tensor: StoredTensor, name: str, cache: RangeCache
) -> StoredTensor:
    """Apply a function to a whole tensor lazily. A trial on ones gives the shape and the dtype."""
    # Arithmetic in a narrow float would lose most of a small weight that 1 is added to.
    is_narrow = tensor.dtype.kind == "float" and tensor.dtype.bits < 32
    dtype = DType.float32 if is_narrow else tensor.dtype
    with np.errstate(all="ignore"):
        trial = Tensor(np.asarray(function(np.ones(tensor.shape, dtype.numpy))))
    expected = trial.dtype, trial.shape

    def make() -> Array:
        result = Tensor(np.asarray(function(read_on_this_thread(tensor).astype(dtype).numpy())))
        if (result.dtype, result.shape) != expected:
            raise SchemaError(
                f"the function for {name} gave the shape {result.shape} and {result.dtype}, but "
                f"{expected[1]} and {expected[0]} for ones; neither may depend on the values"
            )
        return result.storage

    return FunctionTensor(make, *expected, tensor, cache)


def step_for(rule: Map, absolute: Callable[[str], tuple[str, ...]] = lambda name: (name,)) -> Step:
    """Turn a map into steps. `absolute` gives the full names for a relative name in it."""
    step: Step
    if rule.concat:
        step = Concat(tuple(step_for(each, absolute) for each in rule.concat), rule.axis)
    else:
        step = Lookup((), rule.tensor_name or absolute(rule.name or ""))
    if rule.split and rule.part is not None:
        step = Split((step,), rule.split, rule.part, rule.axis)
    if rule.select is not None:
        step = Select((step,), format_index(rule.select), rule.select)
    if rule.stack:
        step = Stack((step,), rule.stack)
    if rule.transpose:
        step = Rearrange((step,), _TRANSPOSE)
    if rule.rearrange:
        step = Rearrange((step,), rule.rearrange, tuple(sorted((rule.sizes or {}).items())))
    if rule.forward:
        step = Function((step,), rule.forward, rule.backward)
    return step


class TensorUse(NamedTuple):
    """A note that a step's tensor was taken: at the index `where`, or whole."""

    step: Step
    tensor: StoredTensor
    where: Index | None


@dataclass
class Findings:
    """The names that running some steps has used and missed, and the problems that it met."""

    used: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    #: Looked for and not found, but allowed to be absent.
    missing_optional: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    uses: list[TensorUse] = field(default_factory=list)
    #: The number of steps that stacks were expanded to.
    stacked: int = 0

    def add(self, other: "Findings") -> None:
        for name, items in vars(other).items():
            vars(self)[name] += items

    @property
    def found_nothing(self) -> bool:
        """Whether tensors were looked for, and none of them exists."""
        return not self.used and bool(self.missing or self.missing_optional)

    def unused(self, names: Iterable[str], is_ignored: Callable[[str], bool]) -> list[str]:
        """A problem for each of these tensors that was not taken, and for each taken in part."""
        used = set(self.used)
        lines = [f"{name!r} is unused" for name in names if not (name in used or is_ignored(name))]
        by_tensor: dict[StoredTensor, list[TensorUse]] = defaultdict(list)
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
    """Runs steps on one checkpoint, which gives lazy tensors."""

    def __init__(
        self, names: NameIndex, config: LazyConfig, cache: RangeCache | None = None
    ) -> None:
        self.names, self.config, self.cache = names, config, cache or RangeCache()
        self.made: dict[tuple[Step, tuple[StoredTensor, ...]], StoredTensor] = {}
        #: Which names a stack leaves out. `RemapPlan` sets it.
        self.is_ignored: Callable[[str], bool] = lambda name: False

    def name_of(self, source: Lookup) -> str | None:
        """The first of a lookup's names that the checkpoint has."""
        return next((name for name in source.names if name in self.names.leaves), None)

    def _items(self, stack: Stack, findings: Findings) -> list[Step]:
        """The step for each item of a stack. A gap gets one too, so that it is reported missing."""
        present, wanted = set[int](), set[int]()
        for template in set(stack.templates()):
            for number, name in self._numbered(template, stack.placeholder):
                present.add(number)
                if not self.is_ignored(name):
                    wanted.add(number)
        # If every item is ignored, that only allows the stack to take a part of each.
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
        """Yield the placeholder's number and the name, for each name that fits the template."""
        if placeholder in placeholders(template):
            for values in self.names.matches(template):
                if (number := as_integer(values[placeholder])) is not None and number >= 0:
                    yield number, fill_placeholders(template, values)

    def run(self, step: Step, findings: Findings, part: Part | None = None) -> Node:
        """Return a step's result, or None if a name is missing. Raises `MismatchError`.

        `part` is the step that takes a part of this one's result, if there is one.
        """
        if isinstance(step, Lookup):
            node = self._look_up(step, findings)
        else:
            node = self._apply(step, findings)
        if isinstance(node, StoredTensor):
            try:
                where = part.index(node.shape, self.config) if part else None
            except MismatchError as error:
                findings.uses.append(TensorUse(step, node, None))
                raise MismatchError(f"{step}: {error}") from None
            findings.uses.append(TensorUse(step, node, where))
        return node

    def _look_up(self, source: Lookup, findings: Findings) -> Node:
        if (name := self.name_of(source)) is None:
            findings.missing.append(source.names[0])
            return None
        findings.used.append(name)
        return self.names[name]

    def _apply(self, step: Step, findings: Findings) -> StoredTensor | None:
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
                check_unpacked(tensor)
            if key not in self.made:
                self.made[key] = step.apply(tensors, self.config, self.cache)
        except MismatchError as error:
            raise MismatchError(f"{step}: {error}") from None
        return self.made[key]


def check_unpacked(node: Node) -> None:
    """Raise `MismatchError` unless the node is a tensor whose single elements can be moved."""
    if not isinstance(node, StoredTensor):
        raise MismatchError(f"expected a tensor, found {describe(node)}")
    if node.dtype.kind == "packed":
        raise MismatchError(f"{node.dtype} is packed, and can only be renamed; dequantise it first")
