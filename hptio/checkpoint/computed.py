"""Casts and other tensors that are computed from others, range by range, as they are read."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import numpy as np

from hptio.checkpoint.ranges import MIB, TASK_BYTES, ByteRange, batch_ranges
from hptio.checkpoint.stored import StoredTensor
from hptio.checkpoint.tree import Node, dotted, leaves, map_tensors
from hptio.errors import Allow, refuse_unless
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.fetch import Fetch, ReadTarget
from hptio.tensor import DType, Tensor
from hptio.tensor.expression.evaluation import ElementwiseFunction
from hptio.tensor.expression.values import Value, elementwise, largest_finite

_COUNTER_NAME = re.compile(r"(^|[._/])(step|count|epoch|iter|iteration|update)s?$")


class ComputedTensor(StoredTensor):
    """An elementwise function of tensors of one shape."""

    __slots__ = ("_function", "inputs")

    def __init__(self, function: ElementwiseFunction, inputs: Sequence[StoredTensor]) -> None:
        self._function, self.inputs = function, inputs
        self.dtype, self.shape = function.dtype, inputs[0].shape
        self.framework = inputs[0].framework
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


def _has_overflowed(old: Value, new: Value) -> Any:
    """Whether a number became infinite, or a number or an infinity became NaN."""
    is_nan = elementwise("isnan", new) & ~elementwise("isnan", old)
    return is_nan | (elementwise("isinf", new) & ~elementwise("isinf", old))


def _are_finite(values: Tensor) -> bool:
    """Whether all values are finite. Two reductions are faster than a test of each."""
    return math.isfinite(values.max()) and math.isfinite(values.min())


@cache
def cast_function(source: DType, target: DType) -> ElementwiseFunction:
    """The compiled cast between two dtypes."""
    return ElementwiseFunction(lambda value: value.astype(target), [source])


class _UncheckedCast(ComputedTensor):
    """A cast that does not look for overflows, so that the core can do it as it reads."""

    __slots__ = ()

    def plan(self, start: int, out: ReadTarget, fetch: Fetch) -> bool:
        (source,), step = self.inputs, max(MIB, self.granule)
        source_item, item = source.dtype.bits // 8, self.dtype.bits // 8
        if source_item > item or step > TASK_BYTES:
            return False
        for at in range(0, len(out), step):
            part, calls = out[at : at + step], len(fetch.afterwards)
            # The source is read into the end of the part, and widened in place.
            end = part[len(part) - len(part) // item * source_item :]
            is_planned = source.plan((start + at) // item * source_item, end, fetch)
            # A callback of the source's would see its bytes after the cast.
            if not is_planned or len(fetch.afterwards) > calls:
                return False
            fetch.compute(part, self._function.program, source_item, item)
        return True


def cast_unchecked(tensor: StoredTensor, dtype: DType) -> StoredTensor:
    """The tensor in another dtype, with no error for an overflow."""
    if tensor.dtype is dtype:
        return tensor
    return _UncheckedCast(cast_function(tensor.dtype, dtype), [tensor])


@cache
def _cast_and_overflow_test(
    source: DType, target: DType
) -> tuple[ElementwiseFunction, ElementwiseFunction | None]:
    """The cast, and where it can overflow, a test of its input and output for that."""
    can_overflow = (
        largest_finite(target) <= largest_finite(source) or target is DType.float8_e8m0fnu
    )
    test = ElementwiseFunction(_has_overflowed, [source, target]) if can_overflow else None
    return cast_function(source, target), test


class CastTensor(ComputedTensor):
    """A floating tensor in another dtype. A read that meets an overflow raises, unless allowed."""

    __slots__ = ("_allow", "_name", "_overflow_test")

    def __init__(self, source: StoredTensor, dtype: DType, name: str, allow: Allow = ()) -> None:
        cast, self._overflow_test = _cast_and_overflow_test(source.dtype, dtype)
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
        test = self._overflow_test
        if test and not _are_finite(Tensor.frombuffer(out, self.dtype, (count,))):
            flags = scratch.take(count)
            test(flags, [*inputs, out], count)
            if np.frombuffer(flags, bool).any():
                self.note_overflow()

    def note_overflow(self) -> None:
        """Raise for an overflow, or warn once if overflows are allowed."""
        if self._overflow_test:
            problem = (
                f"{self._name!r} has values that {self.dtype} cannot hold, except as inf or NaN"
            )
            remedy = "Give it a wider dtype (in convert, --keep leaves a tensor as it is)"
            refuse_unless("overflow", self._allow, problem, remedy)
            self._overflow_test = None  # One warning is enough.


def check_readable(tensors: Sequence[StoredTensor], workers: Workers) -> None:
    """Read every value and keep none, to raise whatever error a read would."""

    def read(batch: list[ByteRange[StoredTensor]], scratch: Scratch) -> None:
        for tensor, start, size in batch:
            with scratch.borrowed():
                tensor.view(start, size, scratch)
            workers.advance(size)

    workers.expect(sum(tensor.nbytes for tensor in tensors))
    workers.run(read, list(batch_ranges(tensors, TASK_BYTES, exact=False)))


def float_dtype(dtype: Any) -> DType:
    """The value of a `dtype=` option. Raises `ValueError` unless it is a floating dtype."""
    if (found := DType(dtype)).kind != "float":
        raise ValueError(
            f"expected a floating dtype, found {found}; only floating tensors are cast"
        )
    return found


def glob_matcher(globs: str | Iterable[str]) -> Callable[[str], bool]:
    """A test of whether a name matches any of these globs."""
    patterns = [globs] if isinstance(globs, str) else list(globs)
    return lambda name: any(fnmatchcase(name, pattern) for pattern in patterns)


def is_counter(name: str, tensor: StoredTensor) -> bool:
    """Whether a tensor looks like a step counter.

    torch's optimizers count their steps in float32, which a narrower float would round.
    """
    return tensor.shape in ((), (1,)) and bool(_COUNTER_NAME.search(name))


def cast_floats(
    root: Node,
    dtype: Any,
    allow: Allow,
    keep: str | Iterable[str] = (),
    keep_tensors: Iterable[StoredTensor] = (),
) -> Node:
    """The tree with its floating tensors cast to `dtype`.

    Counters, the names that match a glob in `keep`, and `keep_tensors` stay as they are.
    """
    if dtype is None:
        return root
    target, is_kept = float_dtype(dtype), glob_matcher(keep)
    named = [(dotted(path), leaf) for path, leaf in leaves(root) if isinstance(leaf, StoredTensor)]
    kept = {tensor for name, tensor in named if is_kept(name) or is_counter(name, tensor)}
    kept.update(keep_tensors)
    casts = {
        tensor: CastTensor(tensor, target, name, allow)
        for name, tensor in reversed(named)
        if tensor.dtype.kind == "float" and tensor.dtype != target and tensor not in kept
    }
    return map_tensors(root, lambda _, tensor: casts.get(tensor, tensor))
