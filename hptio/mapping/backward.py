"""Runs steps backwards: from a model's tensors to those of the checkpoint that they came from."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, islice, pairwise, product
from typing import NamedTuple

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import CastTensor
from hptio.checkpoint.scan import same_bits
from hptio.errors import Allow
from hptio.formats.common.rearranged import (
    FunctionTensor,
    RearrangedTensor,
    ViewTensor,
    read_on_this_thread,
)
from hptio.mapping.config import ConfigChanges, LazyConfig
from hptio.mapping.pattern import Pattern
from hptio.mapping.slices import Index, by_axis, first_gap, whole_shape
from hptio.mapping.steps import (
    Concat,
    Findings,
    Forward,
    Function,
    Lookup,
    Part,
    Rearrange,
    Select,
    Split,
    Stack,
    Step,
    apply_function,
    check_unpacked,
    concatenate,
    select_part,
)
from hptio.schema.values import MismatchError
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import copy_into, empty, indexed_shape, with_ellipsis

#: How many ways to cut a concatenated tensor are tried, after sizes have changed.
_MOST_CUTS = 100_000


class _Piece(NamedTuple):
    """A step's result, or the `part` of it that a model has. `label` is its name in the model."""

    label: str
    tensor: StoredTensor
    part: Part | None = None


class Backward:
    """Rebuilds a checkpoint's tensors from the results of steps: `add` each, and then `finish`.

    `original` runs the steps on the checkpoint that the model was loaded from. Without
    `has_values`, only the shapes and dtypes of its tensors are known.
    """

    def __init__(
        self,
        config: LazyConfig,
        original: Forward,
        *,
        has_values: bool = False,
        is_ignored: Callable[[str], bool] = lambda name: False,
        dtype: DType | None = None,
        allow: Allow = (),
    ) -> None:
        self._config, self._original, self._has_values = config, original, has_values
        self._is_ignored, self._dtype, self._allow = is_ignored, dtype, allow
        self._cache = original.cache
        #: How the config has changed since the original.
        self.config_changes = ConfigChanges({}, {}, {})
        #: The steps that are yet to be undone, by their depth.
        self._waiting: dict[int, dict[Step, list[_Piece]]] = defaultdict(dict)
        self.problems: list[str] = []
        #: The names that the problems are about.
        self.failed: set[str] = set()

    def add(self, step: Step, tensor: StoredTensor, label: str, part: Part | None = None) -> None:
        """Note that the model has this tensor as a step's result, or as a part of it."""
        self._waiting[step.depth].setdefault(step, []).append(_Piece(label, tensor, part))

    def original_of(self, step: Step) -> StoredTensor | None:
        """The step's result for the original checkpoint, if it has one."""
        with suppress(MismatchError):
            node = self._original.run(step, Findings())
            return node if isinstance(node, StoredTensor) else None
        return None

    def refuse(self, step: Step, problem: str | None) -> None:
        """Note that a step's sources will not be made, and why unless that has been said."""
        self.problems += [problem] if problem else []
        findings = Findings()
        with suppress(MismatchError):
            self._original.run(step, findings)
        self.failed.update(findings.used)

    def finish(self) -> dict[str, StoredTensor]:
        """Undo all steps, the outermost first, and return the checkpoint's tensors by name."""
        sources: dict[str, _Piece] = {}
        while self._waiting:
            steps = self._waiting.pop(max(self._waiting))
            for step in sorted(steps, key=lambda step: len(step.templates()) > 1):
                labels = ", ".join(dict.fromkeys(piece.label for piece in steps[step]))
                try:
                    piece = _Piece(labels, self._combine(step, steps[step]))
                    if isinstance(step, Lookup):
                        self._store(step, piece, sources)
                    else:
                        self._undo(step, piece.tensor, labels)
                except MismatchError as error:
                    is_known = self.failed.intersection(step.templates())
                    self.refuse(step, None if is_known else f"{step}, from {labels}: {error}")
        return {name: piece.tensor for name, piece in sources.items()}

    def _store(self, source: Lookup, piece: _Piece, sources: dict[str, _Piece]) -> None:
        """Add a tensor to the result, under the name that the original has, or else the first."""
        name = self._original.name_of(source) if self._has_values else None
        if name in sources and self.config_changes.is_new_head(piece.tensor.shape):
            name = source.names[0]
        others = [sources[each].tensor for each in source.names if each in sources]
        if name is None and any(_is_tied(piece.tensor, other) for other in others):
            return
        other = sources.setdefault(name or source.names[0], piece)
        if not same_bits(other.tensor, piece.tensor):
            raise MismatchError(f"{other.label} maps to the same tensor, but has different values")

    def _undo(self, step: Step, tensor: StoredTensor, label: str) -> None:
        """Undo one step, and add the results for its inputs."""
        check_unpacked(tensor)
        inner = step.inputs[0]
        if isinstance(step, Part):
            self.add(inner, tensor, label, step)
        elif isinstance(step, Stack):
            if not tensor.shape or not tensor.shape[0]:
                raise MismatchError(f"the shape {tensor.shape} has no items to unstack")
            for number in range(tensor.shape[0]):
                self.add(step.item(number), select_part(tensor, (number,), self._cache), label)
        elif isinstance(step, Concat):
            for each, index in zip(step.inputs, self._cut_points(step, tensor.shape), strict=True):
                self.add(each, select_part(tensor, index, self._cache), label)
        elif isinstance(step, Rearrange):
            self.add(inner, self._undo_rearrange(step, tensor), label)
        elif isinstance(step, Function):
            self.add(inner, self._undo_function(step, tensor, label), label)

    def _cut_points(self, step: Concat, shape: Shape) -> list[Index]:
        """The index of each input of a concat, in a result of this shape."""
        parts, whole = list(map(self.original_of, step.inputs)), self.original_of(step)
        if whole is None:
            raise MismatchError("the sizes of the parts are unknown; pass like=")
        lengths = [part.shape[step.axis] for part in parts if part]
        # Parts of one length are taken to have one size in the config.
        kinds = sorted(set(lengths))
        choices = islice(product(*map(self.config_changes.lengths, kinds)), _MOST_CUTS)
        ways = [[choice[kinds.index(n)] for n in lengths] for choice in choices]
        is_alike = len(shape) == len(whole.shape)
        ways = [way for way in ways if is_alike and sum(way) == shape[step.axis]]
        if not ways:
            raise MismatchError(f"the parts make the shape {whole.shape}, not {shape}")
        if len(ways) > 1:
            raise MismatchError(f"by the config, the parts may be {ways[0]} or {ways[1]} long")
        edges = accumulate(ways[0], initial=0)
        return [(*[slice(None)] * (step.axis % len(shape)), slice(*at)) for at in pairwise(edges)]

    def _undo_rearrange(self, step: Rearrange, tensor: StoredTensor) -> StoredTensor:
        pattern, hints = Pattern.parse(step.text), None
        if before := self.original_of(step.inputs[0]):
            pattern, hints, _, _ = step.solve(before.shape, self._original.config)
        sizes = {name: self._config.size(size) for name, size in step.sizes}
        try:
            pattern = pattern.reversed().for_rank(len(tensor.shape))
            lengths = pattern.lengths(tensor.shape, sizes, hints)
        except MismatchError as error:
            problem = f"{step.text!r} cannot be undone for the shape {tensor.shape}: {error}"
            raise MismatchError(problem) from None
        return ViewTensor(tensor, *pattern.layout(lengths), self._cache)

    def _undo_function(self, step: Function, tensor: StoredTensor, label: str) -> StoredTensor:
        if step.backward is None:
            raise MismatchError("its forward function cannot be undone; give the Map backward=")
        # Arithmetic rounds, so only the original itself has its exact bits.
        if self._has_values and (given := self.original_of(step)) and given.shape == tensor.shape:
            unchanged = same_bits(self.cast(given, tensor.dtype, label), tensor)
            if unchanged and (original := self.original_of(step.inputs[0])):
                return original
        return apply_function(step.backward, tensor, label, self._cache)

    def cast(self, tensor: StoredTensor, dtype: DType, name: str) -> StoredTensor:
        """Cast a floating tensor to another floating dtype. Any other is returned as it is."""
        if tensor.dtype == dtype or not tensor.dtype.kind == dtype.kind == "float":
            return tensor
        return CastTensor(tensor, dtype, name, self._allow)

    def _combine(self, step: Step, pieces: list[_Piece]) -> StoredTensor:
        """Put a step's result together from its pieces, which must agree and leave no gap."""
        first = pieces[0]
        if all(piece.tensor is first.tensor and piece.part is None for piece in pieces):
            return first.tensor
        before = self.original_of(step)
        if len({piece.tensor.dtype for piece in pieces}) > 1 and before:
            dtype = self._dtype or before.dtype
            pieces = [p._replace(tensor=self.cast(p.tensor, dtype, p.label)) for p in pieces]
        if len({piece.tensor.dtype for piece in pieces}) > 1:
            raise MismatchError("its parts differ in dtype")
        shape = self._combined_shape(pieces, before.shape if before else None)
        placed = [(p.part.index(shape, self._config) if p.part else (), p.tensor) for p in pieces]
        for piece, (index, tensor) in zip(pieces, placed, strict=True):
            if (expected := indexed_shape(shape, index)) != tensor.shape:
                raise MismatchError(f"{piece.label} has the shape {tensor.shape}, not {expected}")
        if (gap := first_gap(shape, [index for index, _ in placed])) is not None:
            is_ignored = self._has_values and all(map(self._is_ignored, step.templates()))
            if not (is_ignored and before and before.shape == shape):
                raise MismatchError(
                    f"the parts leave a gap at {gap} of {shape}; map the rest of the tensor too"
                )
            rest = self.cast(before, pieces[0].tensor.dtype, str(step))
            return self._combine_in_memory(placed, shape, rest)
        return self._combine_lazily(placed, shape) or self._combine_in_memory(placed, shape, None)

    def _combined_shape(self, pieces: list[_Piece], hint: Shape | None) -> Shape:
        for _, tensor, part in pieces:
            if isinstance(part, Split):
                return part.whole_shape(tensor.shape, self._config)
            if part is None:
                return tensor.shape
        parts = [(p.part.items, p.tensor.shape) for p in pieces if isinstance(p.part, Select)]
        return whole_shape(parts, hint)

    def _combine_lazily(
        self, placed: Sequence[tuple[Index, StoredTensor]], shape: Shape
    ) -> StoredTensor | None:
        """Concatenate the parts, if they only follow each other along one axis. Else None."""
        starts, axes = [], set()
        for index, tensor in placed:
            items = by_axis(index, len(shape))
            spans = [range(n)[item] for n, item in zip(shape, items, strict=True)]
            if None in index or not all(isinstance(s, range) and s.step == 1 for s in spans):
                return None
            axes |= {axis for axis, n in enumerate(tensor.shape) if n != shape[axis]}
            starts.append([span.start for span in spans if isinstance(span, range)])
        tensors = [placed[n][1] for n in sorted(range(len(placed)), key=starts.__getitem__)]
        if not axes and all(same_bits(tensors[0], other) for other in tensors):
            return tensors[0]
        if len(axes) != 1 or sum(t.shape[min(axes)] for t in tensors) != shape[min(axes)]:
            return None
        return concatenate(tensors, min(axes), self._cache)

    def _combine_in_memory(
        self, placed: Sequence[tuple[Index, StoredTensor]], shape: Shape, rest: StoredTensor | None
    ) -> StoredTensor:
        """Copy any parts over `rest`: once now to see that they agree, and again to write."""
        first = placed[0][1]
        check_unpacked(first)

        def make() -> Array:
            whole = read_on_this_thread(rest).storage if rest else empty(shape, first.dtype.storage)
            parts = [
                (whole[with_ellipsis(index)], read_on_this_thread(t).storage) for index, t in placed
            ]
            for place, values in parts:
                copy_into(place, values)
            if any(place.tobytes() != values.tobytes() for place, values in parts):
                raise MismatchError("they hold different values for the same elements")
            return whole

        make()
        return FunctionTensor(make, first.dtype, shape, first, self._cache)


def _is_tied(tensor: StoredTensor, other: StoredTensor) -> bool:
    """Whether two tensors are one. A transposed copy shares no memory, so its values decide."""
    is_view = isinstance(tensor, RearrangedTensor) or isinstance(other, RearrangedTensor)
    return tensor is other or (is_view and same_bits(tensor, other))
