"""Finds each tensor's counterpart in the bases, whatever its name, dtype and layout there.

The steps go from the cheap to the dear, and each looks only at what the earlier ones left.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import DeviceTensor, MemoryTensor
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node, Path, by_name, dotted, paths_by_tensor
from hptio.relatives.predictions import (
    Leaf,
    Match,
    Prediction,
    Zeros,
    can_cast,
    concatenated,
    leaves_of,
    value_count,
    values_of,
    viewed,
)
from hptio.relatives.samples import (
    LENGTH,
    NEAR,
    UNREADABLE,
    Sampler,
    Spot,
    can_sample,
    inner_starts,
    look_alikes,
)
from hptio.relatives.tiling import Tiling
from hptio.runtime import _core
from hptio.runtime.workers import Workers
from hptio.tensor.dtype import Shape

#: For a piece of a larger tensor: the shape of the whole, and where the piece lies in it.
Placement: TypeAlias = tuple[Shape, Selection]

# Below this size a tensor's namesake is taken on trust, as a look would cost more than it can save.
_LEAST_CHECKED_BYTES = 2048
# A namesake that is this near ends the search.
_CONVINCING = 0.05
# One pair of unrelated tensors in a few million has the same first and last values.
_PAIRS_FOR_A_COINCIDENCE = 1_000_000
# Of the file or the base, whichever is smaller. One of several bases has to predict so much.
_LEAST_SHARE = 0.01


def _has_name(path: Path) -> bool:
    """Only strings and integers make a name: the text of other keys can change between runs."""
    return all(type(step) in (str, int) for step in path)


def names_at(paths: Iterable[Path]) -> list[str]:
    return [dotted(path) for path in paths if _has_name(path)]


def counterparts_in(base: Node) -> dict[str, StoredTensor]:
    """The tensors of a base by their dotted names. A name that two places share names neither."""
    found = [(at, t) for t, paths in paths_by_tensor(base).items() for at in paths if _has_name(at)]
    return {name: tensor for name, tensor in by_name(found).items() if isinstance(name, str)}


def address_in_memory(tensor: StoredTensor) -> int | None:
    if isinstance(tensor, MemoryTensor):
        return _core.address(tensor.memory)
    return tensor.memory.data_ptr() if isinstance(tensor, DeviceTensor) else None


def _can_predict(source: StoredTensor, target: StoredTensor) -> bool:
    """Values predict values and blocks. Blocks predict only blocks of their own type."""
    if source.expanded:
        return bool(target.expanded and target.expanded.meta.algo == source.expanded.meta.algo)
    return can_cast(source.dtype, values_of(target).dtype)


def _inside(node: Prediction) -> Spot:
    return node, inner_starts(value_count(node))[0]


class _Search:
    def __init__(
        self,
        names: Mapping[Leaf, list[str]],
        placements: Mapping[StoredTensor, Placement],
        bases: Sequence[BaseLink],
        workers: Workers,
    ) -> None:
        self._names, self._placements, self._bases = names, placements, bases
        self._sampler = Sampler(bases, workers)
        self.found: dict[Leaf, Match] = {}

    def _fitted(self, source: Leaf, target: Leaf) -> Prediction | None:
        """The source or the target's place in it, if that has as many values as the target."""
        if not _can_predict(source.tensor, target.tensor):
            return None
        if place := self._placements.get(target.tensor):
            is_whole = value_count(source) == math.prod(place[0])
            return viewed(source, place[1]) if is_whole else None
        return source if value_count(source) == value_count(target) else None

    def _namesakes(self, target: Leaf) -> list[Leaf]:
        """A base may hold tied tensors under one of their names."""
        return [
            Leaf(number, name, tensor.blocks or tensor)
            for number, base in enumerate(self._bases)
            for name in self._names[target]
            if (tensor := (base.tensors or {}).get(name))
        ]

    def _offer(self, target: Leaf, distance: float, prediction: Prediction) -> None:
        is_useless = distance and next(leaves_of(prediction)).tensor.expanded  # Other blocks.
        best = self.found[target].distance if target in self.found else NEAR
        if distance < best and not is_useless:
            self.found[target] = Match(distance, prediction)

    def by_name(self) -> None:
        pairs = []
        for target in self._names:
            for source in self._namesakes(target):
                if (fitted := self._fitted(source, target)) is None:
                    continue
                if target.tensor.nbytes >= _LEAST_CHECKED_BYTES and can_sample(target.tensor):
                    pairs.append((target, fitted))
                else:
                    self._offer(target, 0, fitted)
        self._sampler.rows([_inside(node) for pair in pairs for node in pair])
        for target, node in pairs:
            self._offer(target, self._sampler.distance(_inside(target), _inside(node)), node)

    def by_size(self, sources: list[Leaf]) -> None:
        """Those with as many values, in the same order."""
        # With several bases, another may have the very same values under another name.
        enough = _CONVINCING if len(self._bases) == 1 else 0
        targets = [
            each
            for each in self._names
            if each not in self.found or self.found[each].distance > enough
            if can_sample(each.tensor)
        ]
        places = {self._placements.get(each.tensor) or value_count(each): None for each in targets}
        sized = defaultdict(list)
        for source in sources:
            sized[value_count(source)].append(source)
        anchors = [
            each if isinstance(place, int) else viewed(each, place[1])
            for place in places
            for each in sized[place if isinstance(place, int) else math.prod(place[0])]
        ]
        sizes = set(map(value_count, anchors))
        targets = [each for each in targets if value_count(each) in sizes]
        ours, theirs = (self._sampler.rows(list(map(_inside, side))) for side in (targets, anchors))
        for number, alike in look_alikes(ours, theirs):
            target = targets[number]
            for anchor in (anchors[each] for each in alike):
                if self._fitted(next(leaves_of(anchor)), target) == anchor:
                    self._offer(target, self._sampler.distance_inside((target, 0), anchor), anchor)

    def _left_over(self, sources: list[Leaf]) -> tuple[list[Leaf], list[Leaf]]:
        """The targets without a counterpart, and the sources that they may yet have."""
        found = {t: each for t, each in self.found.items() if each.distance < math.inf}
        targets = [each for each in self._names if each not in found]
        targets = [t for t in targets if can_sample(t.tensor) and t.tensor not in self._placements]
        used = {leaf.tensor for each in found.values() for leaf in leaves_of(each.prediction)}
        # A head may be the embedding again, transposed. An optimizer's moments come in pairs.
        shapes = Counter(values_of(each.tensor).shape for each in targets)
        turned = {
            shape[::-1] for shape, count in shapes.items() if count == 1 and len(set(shape)) == 2
        }
        spare = [each for each in sources if each.tensor not in used or each.tensor.shape in turned]
        return targets, [each for each in spare if not each.tensor.expanded]

    def _take(self, target: Leaf, match: Match) -> None:
        if all(_can_predict(leaf.tensor, target.tensor) for leaf in leaves_of(match.prediction)):
            self.found[target] = match

    def by_layout(self, sources: list[Leaf]) -> None:
        targets, spare = self._left_over(sources)
        if not (targets and spare):
            return
        tensors = (each for base in self._bases for each in (base.tensors or {}).values())
        tiling = Tiling(self._sampler, {each.shape[0] for each in tensors if len(each.shape) == 1})
        for target, match in tiling.matches(targets, spare).items():
            self._take(target, match)
        targets, spare = self._left_over(sources)
        targets = [each for each in targets if not each.tensor.expanded]
        if targets and spare and (tiling.met_unknown_order or self._share_ends(targets, spare)):
            self._by_fingerprint(targets, spare)

    def _share_ends(self, targets: list[Leaf], sources: list[Leaf]) -> bool:
        """Whether some begin and end with the same values, as they do in any order of axes."""
        sizes = set(map(value_count, targets)) & set(map(value_count, sources))
        ends = []
        for side in targets, sources:
            sized = [(each, size) for each in side if (size := value_count(each)) in sizes]
            firsts = self._sampler.rows([(each, 0) for each, _ in sized])[:, 0]
            lasts = self._sampler.rows([(each, size - LENGTH) for each, size in sized])[:, -1]
            # Rounded as to bfloat16, so that most casts pass.
            tops = (((each.view("u4") + 0x8000) >> 16).tolist() for each in (firsts, lasts))
            ends.append({(n, a, b) for (_, n), a, b in zip(sized, *tops, strict=True) if a != b})
        return len(ends[0] & ends[1]) > len(ends[0]) * len(ends[1]) // _PAIRS_FOR_A_COINCIDENCE

    def _by_fingerprint(self, targets: list[Leaf], sources: list[Leaf]) -> None:
        """The matcher of `hptio match` knows every layout, but reads all and needs equal values."""
        from hptio.relatives.exact import ExactMatches, as_prediction

        # With no braces, which it takes for placeholders.
        named = {f"b{s.base}.{s.key}": s for s in sources if "{" not in str(s.key)}
        wanted = {str(each.key): each for each in targets}
        given, asked = (
            {name: each.tensor for name, each in side.items()} for side in (named, wanted)
        )
        derivations = {}
        with Workers(self._sampler.workers.threads) as workers, suppress(*UNREADABLE):
            derivations = ExactMatches(given, asked, workers).derivations
        for name, derivation in derivations.items():
            self._take(wanted[name], Match(0, as_prediction(derivation, named.__getitem__)[0]))

    def on_trust(self) -> None:
        """A namesake that looks different may be the same elsewhere, or in its first rows."""
        for target in self._names.keys() - self.found.keys():
            ours, size = target.tensor, value_count(target)
            for source in self._namesakes(target):
                theirs, shared = source.tensor, min(size, value_count(source))
                guess = self._fitted(source, target)
                is_resized = len(ours.shape) > 1 and ours.shape[1:] == theirs.shape[1:]
                if guess is None and is_resized and shared and ours not in self._placements:
                    if ours.dtype.kind == "packed" or theirs.expanded:
                        continue
                    start = viewed(source, Selection(0, (shared,), (1,)))
                    guess = concatenated([start, *[Zeros(size - shared)] * (shared < size)])
                if guess is not None and target not in self.found:
                    self._take(target, Match(math.inf, guess))


def _sources(bases: Sequence[BaseLink]) -> list[Leaf]:
    """Each tensor that can be sampled, once."""
    found: dict[StoredTensor, Leaf] = {}
    for number, base in enumerate(bases):
        for name, tensor in (base.tensors or {}).items():
            if can_sample(stored := tensor.blocks or tensor):
                found.setdefault(tensor, Leaf(number, name, stored))
    return list(found.values())


def _worth_needing(found: Mapping[Leaf, Match], bases: Sequence[BaseLink], total: int) -> set[int]:
    shares = Counter[int | None]()
    for target, match in found.items():
        for base in {leaf.base for leaf in leaves_of(match.prediction)}:
            shares[base] += target.tensor.nbytes
    sizes = [sum(each.nbytes for each in (base.tensors or {}).values()) for base in bases]
    return {n for n, size in enumerate(sizes) if shares[n] >= _LEAST_SHARE * min(size, total)}


def find_counterparts(
    names: Mapping[Leaf, list[str]],
    placements: Mapping[StoredTensor, Placement],
    bases: Sequence[BaseLink],
    workers: Workers,
) -> dict[StoredTensor, Match]:
    """`names` has the tensors that are to be written, each with its dotted names."""
    search, sources = _Search(names, placements, bases, workers), _sources(bases)
    search.by_name()
    search.by_size(sources)
    search.by_layout(sources)
    search.on_trust()
    found = search.found
    if len(bases) > 1:
        kept = _worth_needing(found, bases, sum(each.tensor.nbytes for each in names))
        found = {
            target: match
            for target, match in found.items()
            if all(leaf.base in kept for leaf in leaves_of(match.prediction))
        }
    return {target.tensor: match for target, match in found.items()}
