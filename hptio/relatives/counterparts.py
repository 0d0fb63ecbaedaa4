"""Finds each tensor's counterpart in the bases, whatever its name, dtype and layout there.

The steps go from cheap to costly, and each looks only at what the earlier ones left.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.dependencies import BaseLink
from hptio.checkpoint.in_memory import DeviceTensor, MemoryTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node, Path, dotted, index_by_name, paths_by_tensor
from hptio.relatives.approximate import ApproximateMatcher
from hptio.relatives.predictions import (
    Leaf,
    Prediction,
    ScoredPrediction,
    Zeros,
    can_cast,
    concat_of,
    first_leaf,
    leaves_of,
    value_count,
    values_of,
    view_of,
)
from hptio.relatives.samples import (
    MAX_DISTANCE,
    READ_ERRORS,
    SAMPLE_LENGTH,
    SamplePoint,
    Sampler,
    can_sample,
    inner_starts,
    similar_rows,
)
from hptio.runtime import _core
from hptio.runtime.workers import Workers
from hptio.tensor.dtype import Shape

#: For a piece of a larger tensor: the shape of the whole, and where the piece lies in it.
Placement: TypeAlias = tuple[Shape, Selection]

# A smaller tensor is matched by name alone, since a sample would cost more than it can save.
_MIN_SAMPLED_BYTES = 2048
# A tensor of the same name that is this close ends the search.
_CONVINCING_DISTANCE = 0.05
# One pair of unrelated tensors in a few million has the same first and last values.
_PAIRS_PER_COINCIDENCE = 1_000_000
# One of several bases must predict this share of the file, or of itself if it is smaller.
_MIN_SHARE = 0.01


def _has_name(path: Path) -> bool:
    """Whether all keys are strings or integers. The text of other keys can change between runs."""
    return all(type(key) in (str, int) for key in path)


def names_at(paths: Iterable[Path]) -> list[str]:
    """The dotted names of the paths that have one."""
    return [dotted(path) for path in paths if _has_name(path)]


def counterparts_in(base: Node) -> dict[str, StoredTensor]:
    """The tensors of a base by their dotted names. A name that two paths share is left out."""
    pairs = [
        (path, tensor)
        for tensor, paths in paths_by_tensor(base).items()
        for path in filter(_has_name, paths)
    ]
    return {name: tensor for name, tensor in index_by_name(pairs).items() if isinstance(name, str)}


def address_in_memory(tensor: StoredTensor) -> int | None:
    """The address of a tensor in host or device memory. None for one in a file."""
    if isinstance(tensor, MemoryTensor):
        return _core.address(tensor.memory)
    return tensor.memory.data_ptr() if isinstance(tensor, DeviceTensor) else None


def _can_predict(source: StoredTensor, target: StoredTensor) -> bool:
    """Whether the types fit. Quantised blocks predict only blocks of their own type."""
    if source.expanded:
        return bool(target.expanded and target.expanded.meta.algo == source.expanded.meta.algo)
    return can_cast(source.dtype, values_of(target).dtype)


def _inner_point(node: Prediction) -> SamplePoint:
    return node, inner_starts(value_count(node))[0]


class _CounterpartSearch:
    """The steps of `find_counterparts`. Each adds to `found`."""

    def __init__(
        self,
        names: Mapping[Leaf, list[str]],
        placements: Mapping[StoredTensor, Placement],
        bases: Sequence[BaseLink],
        workers: Workers,
    ) -> None:
        self._names, self._placements, self._bases = names, placements, bases
        self._sampler = Sampler(bases, workers)
        self.found: dict[Leaf, ScoredPrediction] = {}
        sources: dict[StoredTensor, Leaf] = {}
        for number, base in enumerate(bases):
            for name, tensor in (base.tensors or {}).items():
                if can_sample(stored := tensor.blocks or tensor):
                    sources.setdefault(tensor, Leaf(number, name, stored))
        #: Each tensor of the bases that can be sampled, once.
        self._sources = list(sources.values())

    def _plain_prediction(self, source: Leaf, target: Leaf) -> Prediction | None:
        """The source, or the target's piece of it, if the type and the number of values fit."""
        if not _can_predict(source.tensor, target.tensor):
            return None
        if placement := self._placements.get(target.tensor):
            shape, piece = placement
            return view_of(source, piece) if value_count(source) == math.prod(shape) else None
        return source if value_count(source) == value_count(target) else None

    def _same_name(self, target: Leaf) -> list[Leaf]:
        """The bases' tensors under any of the target's names. A tied tensor has several."""
        return [
            Leaf(number, name, tensor.blocks or tensor)
            for number, base in enumerate(self._bases)
            for name in self._names[target]
            if (tensor := (base.tensors or {}).get(name))
        ]

    def _keep_if_closer(self, target: Leaf, distance: float, prediction: Prediction) -> None:
        # Quantised blocks predict only equal ones.
        is_useless = distance and first_leaf(prediction).tensor.expanded
        best = self.found[target].distance if target in self.found else MAX_DISTANCE
        if distance < best and not is_useless:
            self.found[target] = ScoredPrediction(distance, prediction)

    def _keep_if_types_fit(self, target: Leaf, scored: ScoredPrediction) -> None:
        if all(_can_predict(leaf.tensor, target.tensor) for leaf in leaves_of(scored.prediction)):
            self.found[target] = scored

    def match_by_name(self) -> None:
        """Try the tensors of the same name."""
        pairs = []
        for target in self._names:
            for source in self._same_name(target):
                if (prediction := self._plain_prediction(source, target)) is None:
                    continue
                if target.tensor.nbytes >= _MIN_SAMPLED_BYTES and can_sample(target.tensor):
                    pairs.append((target, prediction))
                else:
                    self._keep_if_closer(target, 0, prediction)
        self._sampler.read([_inner_point(node) for pair in pairs for node in pair])  # In one go.
        for target, prediction in pairs:
            distance = self._sampler.distance(_inner_point(target), _inner_point(prediction))
            self._keep_if_closer(target, distance, prediction)

    def _of_fitting_size(self, targets: list[Leaf]) -> list[Prediction]:
        """The sources, or pieces of them, that have as many values as one of the targets."""
        by_size = defaultdict(list)
        for source in self._sources:
            by_size[value_count(source)].append(source)
        wanted = dict.fromkeys(self._placements.get(t.tensor) or value_count(t) for t in targets)
        candidates: list[Prediction] = []
        for size_or_placement in wanted:
            if isinstance(size_or_placement, int):
                candidates += by_size[size_or_placement]
            else:
                shape, piece = size_or_placement
                candidates += [view_of(source, piece) for source in by_size[math.prod(shape)]]
        return candidates

    def match_by_size(self) -> None:
        """Try the tensors of any name that have as many values, in the same order."""
        # With several bases, another may have the very same values under another name.
        enough = _CONVINCING_DISTANCE if len(self._bases) == 1 else 0
        done = {target for target, scored in self.found.items() if scored.distance <= enough}
        targets = [each for each in self._names if each not in done and can_sample(each.tensor)]
        candidates = self._of_fitting_size(targets)
        sizes = set(map(value_count, candidates))
        targets = [each for each in targets if value_count(each) in sizes]
        ours = self._sampler.read(list(map(_inner_point, targets)))
        theirs = self._sampler.read(list(map(_inner_point, candidates)))
        for row, similar in similar_rows(ours, theirs):
            target = targets[row]
            for candidate in (candidates[number] for number in similar):
                if self._plain_prediction(first_leaf(candidate), target) == candidate:
                    distance = self._sampler.inner_distance((target, 0), candidate)
                    self._keep_if_closer(target, distance, candidate)

    def _unmatched(self) -> tuple[list[Leaf], list[Leaf]]:
        """The targets without a good counterpart, and the sources that they may yet have."""
        found = {t: each for t, each in self.found.items() if each.distance < math.inf}
        targets = [each for each in self._names if each not in found]
        targets = [t for t in targets if can_sample(t.tensor) and t.tensor not in self._placements]
        used = {leaf.tensor for each in found.values() for leaf in leaves_of(each.prediction)}
        # A head may be the embedding again, transposed. An optimizer's moments come in pairs.
        shapes = Counter(values_of(each.tensor).shape for each in targets)
        transposed = {
            shape[::-1] for shape, count in shapes.items() if count == 1 and len(set(shape)) == 2
        }
        sources = [s for s in self._sources if s.tensor not in used or s.tensor.shape in transposed]
        return targets, [each for each in sources if not each.tensor.expanded]

    def match_by_layout(self) -> None:
        """Try transposed, fused and split tensors: by samples, and on a hint by fingerprints."""
        targets, sources = self._unmatched()
        if not (targets and sources):
            return
        tensors = (each for base in self._bases for each in (base.tensors or {}).values())
        vector_lengths = {each.shape[0] for each in tensors if len(each.shape) == 1}
        matcher = ApproximateMatcher(self._sampler, vector_lengths)
        for target, scored in matcher.match(targets, sources).items():
            self._keep_if_types_fit(target, scored)
        targets, sources = self._unmatched()
        targets = [each for each in targets if not each.tensor.expanded]
        if not (targets and sources):
            return
        if matcher.met_unknown_order or self._have_equal_ends(targets, sources):
            self._match_exactly(targets, sources)

    def _ends(self, leaves: list[Leaf], sizes: set[int]) -> set[tuple[int, int, int]]:
        """The size and the first and last values of each leaf that has one of these sizes."""
        sized = [(leaf, size) for leaf in leaves if (size := value_count(leaf)) in sizes]
        firsts = self._sampler.read([(leaf, 0) for leaf, _ in sized])[:, 0]
        lasts = self._sampler.read([(leaf, size - SAMPLE_LENGTH) for leaf, size in sized])[:, -1]
        # Rounded as to bfloat16, so that most casts pass.
        rounded = (((values.view("u4") + 0x8000) >> 16).tolist() for values in (firsts, lasts))
        return {(size, a, b) for (_, size), a, b in zip(sized, *rounded, strict=True) if a != b}

    def _have_equal_ends(self, targets: list[Leaf], sources: list[Leaf]) -> bool:
        """Whether some pairs begin and end with the same values, as after any permutation."""
        sizes = set(map(value_count, targets)) & set(map(value_count, sources))
        ours, theirs = self._ends(targets, sizes), self._ends(sources, sizes)
        return len(ours & theirs) > len(ours) * len(theirs) // _PAIRS_PER_COINCIDENCE

    def _match_exactly(self, targets: list[Leaf], sources: list[Leaf]) -> None:
        """Use the matcher of `hptio match`, which knows every layout but reads whole tensors."""
        from hptio.relatives.exact import ExactMatches, as_prediction

        # It would take braces in a name for a placeholder.
        named_sources = {f"b{s.base}.{s.key}": s for s in sources if "{" not in str(s.key)}
        named_targets = {str(each.key): each for each in targets}
        derivations = {}
        with Workers(self._sampler.workers.threads) as workers, suppress(*READ_ERRORS):
            derivations = ExactMatches(
                {name: leaf.tensor for name, leaf in named_sources.items()},
                {name: leaf.tensor for name, leaf in named_targets.items()},
                workers,
            ).derivations
        for name, derivation in derivations.items():
            prediction, _ = as_prediction(derivation, named_sources.__getitem__)
            self._keep_if_types_fit(named_targets[name], ScoredPrediction(0, prediction))

    def _resized(self, source: Leaf, target: Leaf) -> Prediction | None:
        """The source with rows cut off or zeros added, if only their numbers of rows differ."""
        ours, theirs, size = target.tensor, source.tensor, value_count(target)
        shared = min(size, value_count(source))
        has_same_rows = len(ours.shape) > 1 and ours.shape[1:] == theirs.shape[1:]
        is_quantised = ours.dtype.kind == "packed" or theirs.expanded
        if not (has_same_rows and shared) or is_quantised or ours in self._placements:
            return None
        start = view_of(source, Selection(0, (shared,), (1,)))
        return concat_of([start, Zeros(size - shared)] if shared < size else [start])

    def fall_back_on_names(self) -> None:
        """Use a tensor of the same name although its sample differs: other parts may be equal."""
        for target in self._names.keys() - self.found.keys():
            for source in self._same_name(target):
                guess = self._plain_prediction(source, target) or self._resized(source, target)
                if guess and target not in self.found:
                    self._keep_if_types_fit(target, ScoredPrediction(math.inf, guess))


def _without_minor_bases(
    found: dict[Leaf, ScoredPrediction], bases: Sequence[BaseLink], total_bytes: int
) -> dict[Leaf, ScoredPrediction]:
    """Drop the predictions from bases that give too little to be worth depending on."""
    needs = {t: {leaf.base for leaf in leaves_of(each.prediction)} for t, each in found.items()}
    kept = set()
    for number, base in enumerate(bases):
        predicted = sum(target.tensor.nbytes for target in found if number in needs[target])
        base_bytes = sum(each.nbytes for each in (base.tensors or {}).values())
        if predicted >= _MIN_SHARE * min(base_bytes, total_bytes):
            kept.add(number)
    return {target: scored for target, scored in found.items() if needs[target] <= kept}


def find_counterparts(
    names: Mapping[Leaf, list[str]],
    placements: Mapping[StoredTensor, Placement],
    bases: Sequence[BaseLink],
    workers: Workers,
) -> dict[StoredTensor, ScoredPrediction]:
    """Predict tensors from the bases. `names` has those to be written, with their dotted names."""
    search = _CounterpartSearch(names, placements, bases, workers)
    search.match_by_name()
    search.match_by_size()
    search.match_by_layout()
    search.fall_back_on_names()
    found = search.found
    if len(bases) > 1:
        found = _without_minor_bases(found, bases, sum(each.tensor.nbytes for each in names))
    return {target.tensor: scored for target, scored in found.items()}
