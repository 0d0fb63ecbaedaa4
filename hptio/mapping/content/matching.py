"""Finds the rules between two checkpoints: searches, chooses, writes the rules, and checks them."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import cast_unchecked
from hptio.checkpoint.scan import same_bits
from hptio.folders.config import CONFIG, read_json_beside
from hptio.mapping.content.choosing import choose_sources
from hptio.mapping.content.rules import fold_layers, globs_for, maps_for
from hptio.mapping.content.sizes import ConfigSizes
from hptio.mapping.names import NameIndex, placeholders
from hptio.mapping.remap import Remap, plan_remap
from hptio.relatives.arrangements import Arrangement
from hptio.relatives.derivations import AxisIndex, AxisSlice, Derivation, Step, sources_of
from hptio.relatives.exact import ExactMatches
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape

_UNUSABLE_NAME = "its name cannot be written in a rule"
_SAMPLE_ELEMENTS, _FEWEST_ELEMENTS = 256, 16
_LEAST_CORRELATION = 0.95


@dataclass
class Match:
    """The rules that turn `a` into `b`, and all that they leave open. Keys are names in `b`."""

    #: The rules, which ignore the unused tensors.
    remap: Remap
    #: How many tensors of `b` the rules gave, bit for bit.
    proved: int
    #: The tensors without a rule, each with what is known of it.
    unexplained: dict[str, str]
    #: The tensors without a rule, each with the tensors that have its values.
    ambiguous: dict[str, list[str]]
    #: The tensors with a rule whose sources the names chose, since the values could not.
    chosen_by_name: dict[str, list[str]]
    #: The tensors of `a` that no rule uses, and those of which the rules use only a part.
    unused: list[str]
    partly_used: list[str]
    #: How many tensors the rules give only after a cast, by "from to".
    casts: dict[str, int]
    #: The same, where `a` is the rounded copy: `b` was cast for the proof.
    roundings: dict[str, int]
    #: Why the rules might not serve other sizes of the model.
    doubts: list[str]

    @property
    def is_complete(self) -> bool:
        return not (self.unexplained or self.ambiguous)


def _nameable(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """The tensors that a rule can name: their names are unique, and hold no placeholder."""
    return {n: t for n, t in checkpoint.items() if isinstance(n, str) and not placeholders(n)}


def _used_fractions(derivations: Collection[Derivation]) -> dict[str, Fraction]:
    """The fraction of each source tensor that the derivations use."""
    parts: dict[str, dict[tuple[Step, ...], Fraction]] = defaultdict(dict)
    for name, steps in (taken for each in derivations for taken in sources_of(each)):
        while steps and isinstance(steps[-1], Arrangement):
            steps = steps[:-1]
        parts[name][steps] = math.prod(map(_fraction, steps), start=Fraction(1))
    return {name: sum(each.values(), Fraction()) for name, each in parts.items()}


def _fraction(step: Step) -> Fraction:
    if isinstance(step, AxisSlice):
        return Fraction(step.stop - step.start, step.length)
    return Fraction(1, step.length if isinstance(step, AxisIndex) else 1)


def _verify(
    remap: Remap, a: Checkpoint, wanted: Mapping[str, StoredTensor], workers: Workers
) -> dict[str, DType]:
    """Apply the rules as a load would. Returns the dtype of each wanted tensor that they give."""
    plan, proved = plan_remap(remap, a.root, a), {}

    def check(name: str, scratch: Scratch) -> None:
        made, expected = plan.nodes[name], wanted[name]
        if isinstance(made, StoredTensor) and same_bits(
            cast_unchecked(made, expected.dtype), expected
        ):
            proved[name] = made.dtype

    workers.run(check, [name for name in plan.nodes if name in wanted])
    return {name: proved[name] for name in wanted if name in proved}


def _sample(tensor: StoredTensor) -> Array | None:
    """Some elements from the middle, if they are numbers that vary."""
    size = math.prod(tensor.shape)
    if tensor.dtype.kind != "float" or size < _FEWEST_ELEMENTS:
        return None
    count = min(size, _SAMPLE_ELEMENTS)
    data = cast_unchecked(tensor, DType.float64).view((size - count) // 2 * 8, count * 8, Scratch())
    values = np.frombuffer(data, np.float64).copy()
    return values if (abs(values) < 1e100).all() and values.std() > 0 else None


def _describe(name: str, source: Array, target: Array) -> str:
    """Describe a target as a linear function of the source `name`."""
    scale, offset = np.polyfit(source, target, 1)
    formula = repr(name) if abs(scale - 1) < 0.02 else f"{scale:.3g} * {name!r}"
    if abs(offset) > 0.1 * target.std():
        formula += f" {'+' if offset > 0 else '-'} {abs(offset):.3g}"
    if formula == repr(name):
        return f"close to {name!r}, as after training or quantising, but not equal"
    return f"looks like {formula}, which takes a Map with forward="


def _resemblances(
    targets: Mapping[str, StoredTensor], sources: Mapping[str, StoredTensor]
) -> dict[str, str]:
    """A remark for each target whose values correlate with those of a source of its shape."""
    shapes = {tensor.shape for tensor in targets.values()}
    samples: dict[Shape, dict[str, Array]] = defaultdict(dict)
    for name, tensor in sources.items():
        if tensor.shape in shapes and (values := _sample(tensor)) is not None:
            samples[tensor.shape][name] = values
    remarks = {}
    for shape, alike in samples.items():
        names, rows = list(alike), np.stack([(v - v.mean()) / v.std() for v in alike.values()])
        for target, tensor in targets.items():
            if tensor.shape == shape and (values := _sample(tensor)) is not None:
                correlations = abs(rows @ (values - values.mean())) / (values.std() * values.size)
                if correlations.max() > _LEAST_CORRELATION:
                    name = names[correlations.argmax()]
                    remarks[target] = _describe(name, alike[name], values)
    return remarks


def find_match(a: Checkpoint, b: Checkpoint, workers: Workers) -> Match:
    """Find the rules from `a` to `b`. Each has been applied to `a`, and compared with `b`."""
    sources, targets, names = _nameable(a), _nameable(b), NameIndex(a.root)
    found = ExactMatches(sources, targets, workers)
    in_order = {name: found.derivations[name] for name in targets if name in found.derivations}
    derivations, by_name, ambiguous = choose_sources(in_order, sources)
    config = read_json_beside(a, CONFIG) or {}

    # A derivation whose rule fails the check is dropped, and the rules are written again.
    while True:
        fractions, sizes = _used_fractions(derivations.values()), ConfigSizes(config)
        # What is tied to a used tensor is not lost. Ignored, it would be for an untied model.
        used = {sources[name] for name in fractions}
        unused = [name for name in names.tensor_names() if sources.get(name) not in used]
        partly_used = [name for name in sources if fractions.get(name, 1) < 1]
        rules = fold_layers(maps_for(derivations, sizes), names, set(partly_used))
        remap = Remap(rules, ignore=globs_for(unused + partly_used, names.leaves))
        wanted = {name: cast_unchecked(targets[name], found.dtypes[name]) for name in derivations}
        proved = _verify(remap, a, wanted, workers)
        if len(proved) == len(derivations):
            break
        for name in derivations.keys() - proved.keys():
            parts = [taken.name for taken in sources_of(derivations.pop(name))]
            is_mixed = len({sources[part].dtype for part in parts}) > 1
            why = "its parts differ in dtype, so cast them first" if is_mixed else "no Map gives it"
            found.remarks[name] = f"has values of {parts[0]!r}, but {why}"

    missing = {n: t for n, t in targets.items() if n not in proved and n not in ambiguous}
    remarks = _resemblances(missing, {n: t for n, t in sources.items() if n not in fractions})
    remarks |= found.remarks | {name: _UNUSABLE_NAME for name in b if name not in targets}
    unexplained = {
        str(name): f"{tensor.dtype} of shape {tensor.shape}"
        + (f"; {remarks[name]}" if name in remarks else "")
        for name, tensor in b.items()
        if name in missing or name not in targets
    }
    casts, roundings = Counter[str](), Counter[str]()
    for name, dtype in proved.items():
        if found.dtypes[name] is not (own := targets[name].dtype):
            roundings[f"{own} to {dtype}"] += 1
        elif dtype is not own:
            casts[f"{dtype} to {own}"] += 1
    by_name = {name: each for name, each in by_name.items() if name in proved}
    return Match(
        remap,
        len(proved),
        unexplained,
        ambiguous,
        by_name,
        unused,
        partly_used,
        dict(casts),
        dict(roundings),
        list(sizes.doubts),
    )
