"""Predictions as entries of the index: packs them, checks them, and computes their tensors.

A prediction is an expression over other tensors: a cast, a view, a join, zeros, or a quantisation.
The writer computes from the same entry that it stores, so it predicts just what a reader will.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import check_shape
from hptio.compress.codecs import BLOCKS, SOURCE_DTYPES
from hptio.formats.hpt.nodes import expect, expect_known
from hptio.relatives.predictions import ConcatPrediction, Leaf, Prediction, View, Zeros, can_cast
from hptio.runtime import limits
from hptio.runtime.lazy import np
from hptio.runtime.memory import Scratch
from hptio.tensor import DType, Tensor

if TYPE_CHECKING:
    from hptio.formats.common.rearranged import RangeCache

#: The feature of a file with a prediction that is more than a tensor's name in the first base.
PREDICTIONS = "predictions"

Entry: TypeAlias = tuple[Any, ...]
#: Gives the tensor that a leaf names, from its base's number, its key, its dtype and its size.
Resolve: TypeAlias = Callable[[int | None, Any, DType, int], StoredTensor]


def entry_of(node: Prediction, number_of: Callable[[int], int]) -> Entry:
    """Turn a prediction into its entry. `number_of` gives a base's number in this index."""
    if isinstance(node, Leaf):
        base, dtype = None if node.base is None else number_of(node.base), node.tensor.dtype
        return "tensor", base, node.key, dtype.value, math.prod(node.tensor.shape)
    if isinstance(node, View):
        return "view", entry_of(node.of, number_of), *node.selection
    if isinstance(node, ConcatPrediction):
        return "concat", tuple(entry_of(part, number_of) for part in node.parts), node.rows
    if isinstance(node, Zeros):
        return "zeros", node.size
    return "quantised", entry_of(node.of, number_of), node.kind, node.dtype.value


def leaves_in(entry: Entry) -> Iterator[Entry]:
    """Yield the base, the key, the dtype and the size of each tensor that an entry reads."""
    if entry[0] == "tensor":
        yield entry[1:]
    elif entry[0] != "zeros":
        for part in entry[1] if entry[0] == "concat" else [entry[1]]:
            yield from leaves_in(part)


def _count(value: Any) -> int:
    if not 0 < expect(value, int) <= limits.TENSOR_BYTES.most:
        raise ValueError(f"expected a positive size in a prediction, found {value}")
    return int(value)


def _check_view(offset: Any, lengths: Any, strides: Any, size: int, where: str) -> None:
    check_shape(lengths, where)
    span = 1
    for stride, length in sorted(zip(expect(strides, tuple), map(_count, lengths), strict=True)):
        if not (span if length > 1 else 0) <= expect(stride, int) <= size:
            raise ValueError("a view takes an element twice")
        span += (length - 1) * stride
    if not 0 <= expect(offset, int) <= size - span:
        raise ValueError("a view reaches outside its source")


def _checked_size(entry: Any, dtype: DType, bases: int, where: str, depth: int = 0) -> int:
    """Check an entry, and give the number of values that it predicts."""
    limits.PREDICTION_DEPTH.check(depth, where)
    kind, *parts = expect(entry, tuple)
    if expect_known(kind, ("tensor", "view", "concat", "zeros"), "kind of prediction") == "tensor":
        base, key, source, size = parts
        expect(key, int if base is None else str)
        if base is not None and not 0 <= expect(base, int) < bases:
            raise ValueError("a prediction names a base that is not listed")
        if not can_cast(DType(expect_known(source, DType.__members__, "dtype")), dtype):
            raise ValueError(f"a prediction casts {source} to {dtype}")
        return _count(size)
    if dtype.kind == "packed":
        raise ValueError(f"a prediction rearranges {dtype}")
    if kind == "zeros":
        (size,) = parts
        return _count(size)
    if kind == "view":
        inner, offset, lengths, strides = parts
        size = _checked_size(inner, dtype, bases, where, depth + 1)
        _check_view(offset, lengths, strides, size, where)
        return math.prod(lengths)
    inner, rows = parts
    sizes = [_checked_size(each, dtype, bases, where, depth + 1) for each in expect(inner, tuple)]
    if any(size % _count(rows) for size in sizes):
        raise ValueError("a part of a prediction does not fill its rows")
    return _count(sum(sizes))


def check_entry(entry: Any, tensor: StoredTensor, bases: int, where: str) -> None:
    """Raise `ValueError` unless an entry is valid, and predicts as many values as `tensor` has."""
    dtype, size = tensor.dtype, math.prod(tensor.shape)
    if is_quantised(expect(entry, tuple)):
        _, entry, kind, source = entry
        block = BLOCKS[expect_known(kind, BLOCKS, "type of block")]
        if dtype is not DType.uint8 or size % block.nbytes:
            raise ValueError(f"a tensor is not a whole number of {kind} blocks")
        dtype = DType(expect_known(source, SOURCE_DTYPES, "dtype"))
        size = size // block.nbytes * block.values
    if _checked_size(entry, dtype, bases, where) != size:
        raise ValueError("a prediction has another size than its tensor")


def is_quantised(entry: Entry | str) -> bool:
    return entry[:1] == ("quantised",)


def _by_chunks(tensor: StoredTensor, cache: RangeCache) -> StoredTensor:
    """Wrap a tensor that will be read in ranges that cut through its chunks."""
    from hptio.formats.common.rearranged import ChunkCachingTensor

    return ChunkCachingTensor(tensor, cache) if tensor.has_chunks else tensor


def _predicted(entry: Entry, dtype: DType, resolve: Resolve, cache: RangeCache) -> StoredTensor:
    """Make the tensor that a checked entry stands for. Only the order of its values matters."""
    from hptio.checkpoint.computed import cast_unchecked
    from hptio.checkpoint.in_memory import MemoryTensor
    from hptio.formats.common.rearranged import ConcatTensor, ViewTensor

    kind, first, *rest = entry
    if kind == "tensor":
        key, source, size = rest
        found = resolve(first, key, DType(source), size)
        return cast_unchecked(
            _by_chunks(found, cache) if found.dtype.bits < dtype.bits else found, dtype
        )
    if kind == "zeros":
        zeros = np.broadcast_to(np.zeros((), dtype.storage), (first,))
        return MemoryTensor(Tensor.from_storage(zeros, dtype), None)
    if kind == "view":
        return ViewTensor(
            _predicted(first, dtype, resolve, cache), Selection(*rest), rest[1], cache
        )
    (rows,) = rest
    parts = []
    for part in (_predicted(each, dtype, resolve, cache) for each in first):
        size = math.prod(part.shape)
        parts.append(ViewTensor(part, Selection.everything((size,)), (rows, size // rows), cache))
    return ConcatTensor(parts, 1, (rows, sum(part.shape[1] for part in parts)), cache)


class BlockValues(NamedTuple):
    """The values that a tensor's GGUF blocks were quantised from, and the type of the blocks."""

    kind: str
    values: StoredTensor

    def span(self, start: int, size: int) -> tuple[int, int]:
        """Give the byte range of the values for the blocks that begin within a range of bytes."""
        block = BLOCKS[self.kind]
        first, stop = (-(-at // block.nbytes) for at in (start, start + size))
        width = block.values * self.values.dtype.bits // 8
        return first * width, (stop - first) * width

    def for_chunk(self, start: int, size: int, scratch: Scratch) -> tuple[int, memoryview, DType]:
        """Give the quantised codec's `lead`, `values` and `dtype` for a chunk."""
        block, dtype = BLOCKS[self.kind], self.values.dtype
        lead, (first, length) = min(-start % block.nbytes, size), self.span(start, size)
        # Those of a block that the chunk cuts are read too, so that no cached chunk waits for them.
        data = self.values.view(first, length, scratch) if length else memoryview(b"")
        return lead, data[: (size - lead) // block.nbytes * block.values * dtype.bits // 8], dtype


def evaluate_entry(
    entry: Entry, dtype: DType, resolve: Resolve, cache: RangeCache
) -> StoredTensor | BlockValues:
    """Make what a checked entry predicts for a tensor of this dtype. Nothing is read yet."""
    if not is_quantised(entry):
        return _predicted(entry, dtype, resolve, cache)
    _, inner, kind, source_dtype = entry
    values = _predicted(inner, DType(source_dtype), resolve, cache)
    return BlockValues(kind, _by_chunks(values, cache))
