"""Finds the tensors that hold just the values of others, in any dtype and layout."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import in_dtype
from hptio.checkpoint.selection import Selection
from hptio.relatives.arrangements import Arrangement
from hptio.relatives.derivations import Choice, Cut, Derivation, Stacked, Step, sources_of
from hptio.relatives.predictions import Leaf, Prediction, concatenated, viewed
from hptio.relatives.search import Search
from hptio.runtime.workers import Workers
from hptio.tensor import DType
from hptio.tensor.dtype import Shape

_INTEGERS = {"bool", "int", "uint"}


def _may_convert(source: DType, target: DType) -> bool:
    kinds = {source.kind, target.kind}
    return source is target or kinds == {"float"} or (kinds <= _INTEGERS and target.kind != "bool")


def _in_dtype(tensors: Mapping[str, StoredTensor], dtype: DType) -> dict[str, StoredTensor]:
    casts = {tensor: in_dtype(tensor, dtype) for tensor in tensors.values()}
    return {name: casts[tensor] for name, tensor in tensors.items()}


class ExactMatches:
    """The derivations of all dtypes. Each target is compared in its own, or else in a source's."""

    def __init__(
        self,
        sources: Mapping[str, StoredTensor],
        targets: Mapping[str, StoredTensor],
        workers: Workers,
    ) -> None:
        self.derivations: dict[str, Derivation] = {}
        #: The dtype in which each was found.
        self.dtypes: dict[str, DType] = {}
        self.remarks: dict[str, str] = {}
        # Copies come first in every dtype, since the search for a compound is slow to fail.
        searches = []
        for dtype, given, wanted in self._rounds(sources, targets):
            if given and wanted:
                search = Search(_in_dtype(given, dtype), sources, workers)
                searches.append((dtype, search, wanted := _in_dtype(wanted, dtype)))
                self._add(search.copies(wanted), dtype)
        used = {taken.name for each in self.derivations.values() for taken in sources_of(each)}
        for dtype, search, wanted in searches:
            waiting = {name: each for name, each in wanted.items() if name not in self.derivations}
            self._add(search.compounds(waiting, used), dtype)
            self.remarks = search.remarks | self.remarks

    def _add(self, found: Mapping[str, Derivation], dtype: DType) -> None:
        self.derivations |= found
        self.dtypes |= dict.fromkeys(found, dtype)

    def _rounds(
        self, sources: Mapping[str, StoredTensor], targets: Mapping[str, StoredTensor]
    ) -> Iterator[tuple[DType, dict[str, StoredTensor], dict[str, StoredTensor]]]:
        for dtype in dict.fromkeys(tensor.dtype for tensor in targets.values()):
            given = {n: t for n, t in sources.items() if _may_convert(t.dtype, dtype)}
            yield dtype, given, {n: t for n, t in targets.items() if t.dtype is dtype}
        for dtype in dict.fromkeys(t.dtype for t in sources.values() if t.dtype.kind == "float"):
            wanted = {
                name: tensor
                for name, tensor in targets.items()
                if name not in self.derivations and tensor.dtype.kind == "float"
                if tensor.dtype is not dtype and tensor.dtype.bits >= dtype.bits
            }
            yield dtype, {n: t for n, t in sources.items() if t.dtype is dtype}, wanted


def _stepped(node: Prediction, shape: Shape, steps: Iterable[Step]) -> tuple[Prediction, Shape]:
    for step in steps:
        if isinstance(step, Arrangement):
            strides, lengths = Selection.everything(step.factors).strides, step.factors
            moved = ([each[n] for n in step.order] for each in (lengths, strides))
            selection = Selection(0, *map(tuple, moved))
            shape = tuple(math.prod(lengths[n] for n in axis) for axis in step.after)
        else:
            index = slice(step.start, step.stop) if isinstance(step, Cut) else step.at
            selection = Selection.everything(shape).select((*[slice(None)] * step.axis, index, ...))
            shape = selection.shape
        node = viewed(node, selection)
    return node, shape


def as_prediction(derivation: Derivation, leaf: Callable[[str], Leaf]) -> tuple[Prediction, Shape]:
    """The same in the terms of a file, and its shape. `leaf` gives the source of a name."""
    if isinstance(derivation, Choice):
        name, steps = derivation.options[0]
        return _stepped(leaf(name), leaf(name).tensor.shape, steps)
    if isinstance(derivation, Stacked):
        stack, axis = derivation, 0

        def leaf_at(index: int, name: str) -> Leaf:
            return leaf(stack.name_at(name, index))

        parts = [as_prediction(stack.each, partial(leaf_at, n)) for n in range(stack.length)]
        shape = (stack.length, *parts[0][1])
    else:
        axis, parts = derivation.axis, [as_prediction(each, leaf) for each in derivation.parts]
        first = parts[0][1]
        shape = (*first[:axis], sum(each[axis] for _, each in parts), *first[axis + 1 :])
    whole = concatenated([node for node, _ in parts], math.prod(shape[:axis]))
    return _stepped(whole, shape, derivation.steps)
