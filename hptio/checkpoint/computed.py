"""Tensors that are computed from others, range by range, as they are read."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import numpy as np

from hptio.checkpoint.ranges import MIB, TASK_BYTES, ByteRange, batches
from hptio.checkpoint.stored import StoredTensor
from hptio.checkpoint.tree import Node, dotted, leaves, map_tensors
from hptio.errors import Allow, refuse_unless
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.tensor import DType, Tensor
from hptio.tensor.expression.evaluation import ElementwiseFunction
from hptio.tensor.expression.values import Value, elementwise, largest_finite

_COUNTER = re.compile(r"(^|[._/])(step|count|epoch|iter|iteration|update)s?$")


class ComputedTensor(StoredTensor):
    """An elementwise function of tensors of one shape."""

    __slots__ = ("_function", "inputs")

    def __init__(self, function: ElementwiseFunction, inputs: Sequence[StoredTensor]) -> None:
        self._function, self.inputs = function, inputs
        self.dtype, self.shape, self.framework = (
            function.dtype,
            inputs[0].shape,
            inputs[0].framework,
        )
        self.nbytes = self.dtype.nbytes(self.shape)

    @property
    def granule(self) -> int:
        return max(each.granule * self.dtype.bits // each.dtype.bits for each in self.inputs)

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        item = self.dtype.bits // 8
        first, stop = start // item, (start + len(out)) // item
        # Each step covers whole chunks of every input, so that none is decoded twice.
        step = max(MIB, self.granule) // item if self.granule <= 8 * MIB else stop
        while first < stop:
            count = min(step - first % step, stop - first)
            with scratch.borrowed():
                sizes = [each.dtype.bits // 8 for each in self.inputs]
                inputs = [
                    each.view(first * size, count * size, scratch)
                    for each, size in zip(self.inputs, sizes, strict=True)
                ]
                self._compute(out[: count * item], inputs, count, scratch)
            first, out = first + count, out[count * item :]

    def _compute(
        self, out: memoryview, inputs: list[memoryview], count: int, scratch: Scratch
    ) -> None:
        self._function(out, inputs, count)


def _is_lost(old: Value, new: Value) -> Any:
    """Whether a number became infinite, or a number or an infinity became NaN."""
    is_nan = elementwise("isnan", new) & ~elementwise("isnan", old)
    return is_nan | (elementwise("isinf", new) & ~elementwise("isinf", old))


def _are_finite(values: Tensor) -> bool:
    """Two reductions take a fraction of the time of a test of each value."""
    return math.isfinite(values.max()) and math.isfinite(values.min())


@cache
def cast_routine(source: DType, target: DType) -> ElementwiseFunction:
    return ElementwiseFunction(lambda value: value.astype(target), [source])


class _Cast(ComputedTensor):
    __slots__ = ()

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        (source,), step = self.inputs, max(MIB, self.granule)
        theirs, ours = source.dtype.bits // 8, self.dtype.bits // 8
        if theirs > ours or step > TASK_BYTES:
            return False
        for at in range(0, len(out), step):
            part, later = out[at : at + step], len(fetch.afterwards)
            end = part[len(part) - len(part) // ours * theirs :]
            is_planned = source.plan((start + at) // ours * theirs, end, fetch)
            if not is_planned or len(fetch.afterwards) > later:  # A call would see them cast.
                return False
            fetch.compute(part, self._function.program, theirs, ours)
        return True


def in_dtype(tensor: StoredTensor, dtype: DType) -> StoredTensor:
    """The tensor as a cast would give it, overflows and all."""
    if tensor.dtype is dtype:
        return tensor
    return _Cast(cast_routine(tensor.dtype, dtype), [tensor])


@cache
def _routines(
    source: DType, target: DType
) -> tuple[ElementwiseFunction, ElementwiseFunction | None]:
    """The cast, and where it can overflow, a test of its input and output for that."""
    can_overflow = (
        largest_finite(target) <= largest_finite(source) or target is DType.float8_e8m0fnu
    )
    test = ElementwiseFunction(_is_lost, [source, target]) if can_overflow else None
    return cast_routine(source, target), test


class CastTensor(ComputedTensor):
    """A floating tensor in another dtype. A read that meets an overflow raises, unless allowed."""

    __slots__ = ("_allow", "_name", "_overflows")

    def __init__(self, source: StoredTensor, dtype: DType, name: str, allow: Allow = ()) -> None:
        cast, self._overflows = _routines(source.dtype, dtype)
        super().__init__(cast, [source])
        self._name, self._allow = name, allow

    @property
    def narrows_range(self) -> bool:
        """Whether exponents are lost, as they are to float16 but not from float32 to bfloat16."""
        is_unsigned = self.dtype is DType.float8_e8m0fnu
        return is_unsigned or largest_finite(self.dtype) < largest_finite(self.inputs[0].dtype) / 2

    def _compute(
        self, out: memoryview, inputs: list[memoryview], count: int, scratch: Scratch
    ) -> None:
        super()._compute(out, inputs, count, scratch)
        if (test := self._overflows) and not _are_finite(
            Tensor.frombuffer(out, self.dtype, (count,))
        ):
            flags = scratch.take(count)
            test(flags, [*inputs, out], count)
            if np.frombuffer(flags, bool).any():
                self.note_overflow()

    def note_overflow(self) -> None:
        if self._overflows:
            problem = (
                f"{self._name!r} has values that {self.dtype} cannot hold, except as inf or NaN"
            )
            remedy = "Give it a wider dtype (in convert, --keep spares a tensor)"
            refuse_unless("overflow", self._allow, problem, remedy)
            self._overflows = None  # One warning is enough.


def read_through(tensors: Sequence[StoredTensor], workers: Workers) -> None:
    """Read every value and keep none, for the sake of the errors."""

    def read(batch: list[ByteRange[StoredTensor]], scratch: Scratch) -> None:
        for tensor, start, size in batch:
            with scratch.borrowed():
                tensor.view(start, size, scratch)
            workers.advance(size)

    workers.expect(sum(tensor.nbytes for tensor in tensors))
    workers.run(read, list(batches(tensors, TASK_BYTES, exact=False)))


def floating(dtype: Any) -> DType:
    if (found := DType(dtype)).kind != "float":
        raise ValueError(f"dtype casts floating tensors to another floating dtype, not to {found}")
    return found


def matching(globs: str | Iterable[str]) -> Callable[[str], bool]:
    patterns = [globs] if isinstance(globs, str) else list(globs)
    return lambda name: any(fnmatchcase(name, pattern) for pattern in patterns)


def is_counter(name: str, tensor: StoredTensor) -> bool:
    """torch's optimizers count their steps in float32, which a narrower float would round."""
    return tensor.shape in ((), (1,)) and bool(_COUNTER.search(name))


def cast_floats(
    root: Node,
    dtype: Any,
    allow: Allow,
    keep: str | Iterable[str] = (),
    spared: Iterable[StoredTensor] = (),
) -> Node:
    """The tree with its floating tensors cast, but for counters and those that a glob matches."""
    if dtype is None:
        return root
    target, is_kept = floating(dtype), matching(keep)
    named = [(dotted(path), leaf) for path, leaf in leaves(root) if isinstance(leaf, StoredTensor)]
    kept = {tensor for name, tensor in named if is_kept(name) or is_counter(name, tensor)}
    kept.update(spared)
    casts = {
        tensor: CastTensor(tensor, target, name, allow)
        for name, tensor in reversed(named)
        if tensor.dtype.kind == "float" and tensor.dtype != target and tensor not in kept
    }
    return map_tensors(root, lambda _, tensor: casts.get(tensor, tensor))
