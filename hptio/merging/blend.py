"""Merges models that have the same tensors: every method but lora."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.blocks import Group, by_group
from hptio.checkpoint.computed import is_counter
from hptio.checkpoint.tree import Node, Path, dotted, map_tensors
from hptio.errors import SchemaError, listing
from hptio.folders.config import ADAPTER_CONFIG, read_object
from hptio.merging.formulas import Sum, TaskArithmetic, computed, rounded, routine, widened
from hptio.merging.recipe import Recipe
from hptio.merging.sparsify import KEEP_ALL, Before, Drawn, largest
from hptio.runtime import _core
from hptio.runtime.workers import Workers
from hptio.tensor.expression.values import Value, reduction

# A factor of a low-rank product, as PEFT, diffusers, kohya, LyCORIS, MLX and GGUF name them.
_FACTOR = re.compile(
    r"(?:^|[._])(?:lora_(?:embedding_)?[ABab]|lora(?:_linear_layer)?[._](?:down|up)"
    r"|hada_w[12]_[ab]|lokr_w[12](?:_[ab])?)(?:\.|$)"
)
# The arc's weights lose their precision as the angle closes. This is mergekit's bound too.
_PARALLEL = 0.9995


def is_mergeable(tensor: StoredTensor) -> bool:
    return tensor.dtype.kind in ("float", "complex")


def mismatch(first: StoredTensor, other: StoredTensor) -> str | None:
    if other.shape != first.shape:
        return f"has the shape {other.shape}, not {first.shape}"
    if other.dtype.kind in ("float", "packed") and other.dtype.bits <= 8:
        return f"is quantised as {other.dtype}; convert with --dequantize first"
    if other.dtype.kind != first.dtype.kind and (is_mergeable(first) or is_mergeable(other)):
        return f"is {other.dtype}, not {first.dtype}"
    return None


def refuse(problems: list[str]) -> None:
    if problems:
        raise SchemaError(listing("cannot merge these checkpoints", problems))


def _text(key: Any) -> str:
    return dotted(key) if isinstance(key, tuple) else key


def _names_of_each(inputs: list[Checkpoint]) -> list[list[str]]:
    """Of each tensor of the first input, and of those that only others have."""
    names: dict[object, list[str]] = defaultdict(list)
    for key, tensor in inputs[0].items():
        names[tensor].append(_text(key))
    more = {_text(key) for other in inputs[1:] for key in other if key not in inputs[0]}
    return [*names.values(), *([name] for name in more)]


def _part_of_adapter(checkpoint: Checkpoint, keys: list[Any]) -> str | None:
    """PEFT's other methods, such as OFT and VeRA, are no more linear in their tensors than LoRA."""
    names = list(map(_text, keys))
    found = [name for name in names if _FACTOR.search(name)]
    if not found and any(name.startswith("base_model.") for name in names):
        found = names if read_object(checkpoint, ADAPTER_CONFIG) else []
    return next(iter(found), None)


def _problems(inputs: list[Checkpoint], recipe: Recipe, left_alone: set[str]) -> list[str]:
    first, problems = inputs[0], []
    keys = [key for key in first if _text(key) not in left_alone]
    for other in inputs:
        problems += [f"{other.name} lacks {key!r}" for key in keys if key not in other]
        for key, tensor in other.items():
            if _text(key) not in left_alone:
                problem = (
                    mismatch(first[key], tensor) if key in first else f"is not in {first.name}"
                )
                problems += [f"{other.name}: {key!r} {problem}"] if problem else []
    if recipe.method not in ("linear", "task"):
        problems += [
            f"{key!r} is complex, which the {recipe.method} method does not take; exclude it"
            for key in keys
            if first[key].dtype.kind == "complex"
        ]
    if (part := _part_of_adapter(first, keys)) and (len(inputs) > 1 or recipe.weights):
        problems.append(
            f"{part!r} is part of an adapter, and to blend the parts is not to blend what they "
            "stand for; fold the adapters into their base with the lora method and its weights"
        )
    return problems


def _sparsified(
    names: dict[Group, str], recipe: Recipe, weights: tuple[float, ...], workers: Workers | None
) -> dict[Group, StoredTensor]:
    merged, densities = {}, recipe.densities
    if recipe.method == "ties":
        cuts = [
            largest({(group[n], group[-1]): density for group in names}, workers) if workers else {}
            for n, density in enumerate(densities)
        ]
        for group in names:
            own = [each.get((group[n], group[-1]), KEEP_ALL) for n, each in enumerate(cuts)]
            thresholds = tuple(cut.threshold for cut in own)
            formula = TaskArithmetic(weights, thresholds, elects_sign=True, normalises=True)
            early = [Before(group[0].shape, cut.end) for cut in own]
            merged[group] = computed(formula, [*group, *early])
        return merged
    rescaled = tuple(weight / density for weight, density in zip(weights, densities, strict=True))
    formula = TaskArithmetic(rescaled, elects_sign=recipe.method == "dare_ties")
    for group, name in names.items():
        drawn = [
            Drawn(group[0].shape, density, f"{recipe.seed} {n} {name}")
            for n, density in enumerate(densities)
        ]
        merged[group] = computed(formula, [*group, *drawn])
    return merged


def _dot(a: Value, b: Value) -> Any:
    return reduction("sum", widened(a) * widened(b))


def _dots(pair: Group, data: list[memoryview]) -> list[float]:
    """a·a, b·b and a·b. The core sums in a fixed order, where BLAS would go by its threads."""
    count = len(data[0]) * 8 // pair[0].dtype.bits
    partials, found = np.empty(-(-count // _core.BLOCK_ELEMENTS)), []
    for i, j in ((0, 0), (1, 1), (0, 1)):
        routine(_dot, (pair[i].dtype, pair[j].dtype))(partials.data, [data[i], data[j]], count)
        found.append(sum(partials.tolist()))
    return found


def _lerp(t: float) -> Sum:
    return Sum((1 - t, t))


def _arc(t: float, aa: float, bb: float, ab: float) -> Sum:
    lengths = math.sqrt(aa) * math.sqrt(bb)
    if not math.isfinite(lengths):
        return _lerp(t)
    cosine = ab / lengths if lengths else 0.0
    if abs(cosine) > _PARALLEL:
        return _lerp(t)
    angle = math.acos(cosine)
    weights = (math.sin(share * angle) / math.sin(angle) for share in (1 - t, t))
    return Sum(tuple(weights), may_be_mean=False)


def _slerp(pairs: Collection[Group], t: float, workers: Workers) -> dict[Group, Sum]:
    """Reads the pairs once. Empty ones have no entry."""
    workers.expect(sum(a.nbytes for a, _ in pairs))
    return {
        pair: _arc(t, *map(sum, zip(*parts, strict=True)))
        for pair, parts in by_group(_dots, pairs, workers)
    }


def _merged(
    names: dict[Group, str], recipe: Recipe, workers: Workers | None
) -> dict[Group, StoredTensor]:
    weights = recipe.weights
    if recipe.method == "slerp":
        arcs = _slerp(names, recipe.t, workers) if workers else {}
        return {pair: computed(arcs.get(pair, _lerp(recipe.t)), pair) for pair in names}
    if recipe.method == "linear" or weights is None:
        return {group: computed(Sum(weights), group) for group in names}
    if recipe.method == "task":
        return {group: computed(TaskArithmetic(weights), group) for group in names}
    return _sparsified(names, recipe, weights, workers)


def blend(
    inputs: list[Checkpoint], recipe: Recipe, label: Callable[[str], str], workers: Workers | None
) -> Node:
    """The base comes last, if the method has one. A dry run has no workers, and reads nothing."""
    first, left_alone = inputs[0], recipe.left_alone(_names_of_each(inputs), label)
    refuse(_problems(inputs, recipe, left_alone))
    # Names stay tied only if they are tied in every input.
    groups = {
        key: tuple(each[key] for each in inputs)
        for key, tensor in first.items()
        if is_mergeable(tensor) and not (_text(key) in left_alone or is_counter(_text(key), tensor))
    }
    names = {group: _text(key) for key, group in groups.items()}
    merged = {
        group: rounded(tensor, recipe.dtype_of(group[0]), names[group], recipe.allow)
        for group, tensor in _merged(names, recipe, workers).items()
    }

    def result(path: Path, tensor: StoredTensor) -> StoredTensor:
        group = groups.get(dotted(path)) or groups.get(path)
        return merged[group] if group else tensor

    return map_tensors(first.root, result)
