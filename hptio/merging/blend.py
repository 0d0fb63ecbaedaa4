"""Merges models that have the same tensors, by any method but lora.

A `TensorGroup` is the tensors of one name in all inputs, with the base's last.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import is_counter
from hptio.checkpoint.scan import TensorGroup, scan_groups
from hptio.checkpoint.tree import Node, Path, dotted, map_tensors
from hptio.errors import SchemaError, format_list
from hptio.folders.config import ADAPTER_CONFIG, read_json_beside
from hptio.merging.formulas import (
    TaskArithmetic,
    WeightedSum,
    apply_formula,
    compile_formula,
    round_to,
    widen,
)
from hptio.merging.recipe import Recipe
from hptio.merging.sparsify import KEEP_ALL, PrefixMask, RandomMask, Threshold, top_k_thresholds
from hptio.runtime import _core
from hptio.runtime.workers import Workers
from hptio.tensor.expression.values import Value, reduction

# A factor of a low-rank product, as PEFT, diffusers, kohya, LyCORIS, MLX and GGUF name them.
_LORA_FACTOR = re.compile(
    r"(?:^|[._])(?:lora_(?:embedding_)?[ABab]|lora(?:_linear_layer)?[._](?:down|up)"
    r"|hada_w[12]_[ab]|lokr_w[12](?:_[ab])?)(?:\.|$)"
)
# The arc's weights lose their precision as the angle closes. This is mergekit's bound too.
_MAX_COSINE = 0.9995


def _is_mergeable(tensor: StoredTensor) -> bool:
    return tensor.dtype.kind in ("float", "complex")


def incompatibility(first: StoredTensor, other: StoredTensor) -> str | None:
    """Say why `other` cannot be merged with `first`, or give None if it can."""
    if other.shape != first.shape:
        return f"has the shape {other.shape}, not {first.shape}"
    if other.dtype.kind in ("float", "packed") and other.dtype.bits <= 8:
        return f"is quantised as {other.dtype}; convert with --dequantize first"
    if other.dtype.kind != first.dtype.kind and (_is_mergeable(first) or _is_mergeable(other)):
        return f"is {other.dtype}, not {first.dtype}"
    return None


def refuse_problems(problems: list[str]) -> None:
    if problems:
        raise SchemaError(format_list("cannot merge these checkpoints", problems))


def _name_of(key: Any) -> str:
    return dotted(key) if isinstance(key, tuple) else key


def _tied_names(inputs: list[Checkpoint]) -> list[list[str]]:
    """List the names of each tensor of the first input, and the names that only others have."""
    names: dict[object, list[str]] = defaultdict(list)
    for key, tensor in inputs[0].items():
        names[tensor].append(_name_of(key))
    more = {_name_of(key) for other in inputs[1:] for key in other if key not in inputs[0]}
    return [*names.values(), *([name] for name in more)]


def _adapter_tensor(checkpoint: Checkpoint, keys: list[Any]) -> str | None:
    """Find a tensor that shows the checkpoint to be an adapter: LoRA, OFT, VeRA or the like."""
    names = list(map(_name_of, keys))
    found = [name for name in names if _LORA_FACTOR.search(name)]
    if not found and any(name.startswith("base_model.") for name in names):
        found = names if read_json_beside(checkpoint, ADAPTER_CONFIG) else []
    return next(iter(found), None)


def _problems(inputs: list[Checkpoint], recipe: Recipe, skipped: set[str]) -> list[str]:
    """List all reasons why the inputs cannot be merged."""
    first, problems = inputs[0], []
    keys = [key for key in first if _name_of(key) not in skipped]
    for other in inputs:
        problems += [f"{other.name} lacks {key!r}" for key in keys if key not in other]
        for key, tensor in other.items():
            if _name_of(key) in skipped:
                continue
            if key not in first:
                problems.append(f"{other.name}: {key!r} is not in {first.name}")
            elif problem := incompatibility(first[key], tensor):
                problems.append(f"{other.name}: {key!r} {problem}")
    if recipe.method not in ("linear", "task"):
        problems += [
            f"{key!r} is complex, which the {recipe.method} method does not take; exclude it"
            for key in keys
            if first[key].dtype.kind == "complex"
        ]
    part = _adapter_tensor(first, keys)
    if part and (len(inputs) > 1 or recipe.weights):
        problems.append(
            f"{part!r} is part of an adapter, and a blend of its factors is no blend of their "
            "products; fold the adapters into their base with the lora method and its weights"
        )
    return problems


def _ties(
    groups: Collection[TensorGroup],
    recipe: Recipe,
    weights: tuple[float, ...],
    workers: Workers | None,
) -> dict[TensorGroup, StoredTensor]:
    """Merge by TIES. With workers, this reads each source to find its thresholds."""
    found: list[dict[TensorGroup, Threshold]] = []
    for source, density in enumerate(recipe.densities):
        pairs: dict[TensorGroup, float] = {(group[source], group[-1]): density for group in groups}
        found.append(top_k_thresholds(pairs, workers) if workers else {})
    merged = {}
    for group in groups:
        own = [each.get((group[source], group[-1]), KEEP_ALL) for source, each in enumerate(found)]
        thresholds = tuple(each.threshold for each in own)
        formula = TaskArithmetic(weights, thresholds, elects_sign=True, normalises=True)
        masks = [PrefixMask(group[0].shape, each.end) for each in own]
        merged[group] = apply_formula(formula, [*group, *masks])
    return merged


def _dare(
    names: dict[TensorGroup, str], recipe: Recipe, weights: tuple[float, ...]
) -> dict[TensorGroup, StoredTensor]:
    """Merge by DARE. Each mask follows from the seed, the source's index and the tensor's name."""
    merged, densities = {}, recipe.densities
    rescaled = tuple(weight / density for weight, density in zip(weights, densities, strict=True))
    formula = TaskArithmetic(rescaled, elects_sign=recipe.method == "dare_ties")
    for group, name in names.items():
        masks = [
            RandomMask(group[0].shape, density, f"{recipe.seed} {source} {name}")
            for source, density in enumerate(densities)
        ]
        merged[group] = apply_formula(formula, [*group, *masks])
    return merged


def _dot(a: Value, b: Value) -> Any:
    return reduction("sum", widen(a) * widen(b))


def _dot_products(pair: TensorGroup, data: list[memoryview]) -> list[float]:
    """Give a·a, b·b and a·b for one block. Unlike BLAS, the core sums in a fixed order."""
    count = len(data[0]) * 8 // pair[0].dtype.bits
    partials, found = np.empty(-(-count // _core.BLOCK_ELEMENTS)), []
    for i, j in ((0, 0), (1, 1), (0, 1)):
        dot = compile_formula(_dot, (pair[i].dtype, pair[j].dtype))
        dot(partials.data, [data[i], data[j]], count)
        found.append(sum(partials.tolist()))
    return found


def _lerp(t: float) -> WeightedSum:
    return WeightedSum((1 - t, t))


def _slerp_weights(t: float, aa: float, bb: float, ab: float) -> WeightedSum:
    """Give slerp's weighted sum from the dot products, or lerp's for parallel tensors."""
    lengths = math.sqrt(aa) * math.sqrt(bb)
    if not math.isfinite(lengths):
        return _lerp(t)
    cosine = ab / lengths if lengths else 0.0
    if abs(cosine) > _MAX_COSINE:
        return _lerp(t)
    angle = math.acos(cosine)
    weights = (math.sin(fraction * angle) / math.sin(angle) for fraction in (1 - t, t))
    return WeightedSum(tuple(weights), may_be_mean=False)


def _slerp(
    pairs: Collection[TensorGroup], t: float, workers: Workers
) -> dict[TensorGroup, WeightedSum]:
    """Read the pairs once, and give each one's formula. Empty tensors have no entry."""
    workers.expect(sum(a.nbytes for a, _ in pairs))
    return {
        pair: _slerp_weights(t, *map(sum, zip(*parts, strict=True)))
        for pair, parts in scan_groups(_dot_products, pairs, workers)
    }


def _merge_groups(
    names: dict[TensorGroup, str], recipe: Recipe, workers: Workers | None
) -> dict[TensorGroup, StoredTensor]:
    """Apply the method to each group. `names` has the name of each."""
    weights = recipe.weights
    if recipe.method == "slerp":
        arcs = _slerp(names, recipe.t, workers) if workers else {}
        return {pair: apply_formula(arcs.get(pair, _lerp(recipe.t)), pair) for pair in names}
    if recipe.method == "linear" or weights is None:
        return {group: apply_formula(WeightedSum(weights), group) for group in names}
    if recipe.method == "task":
        return {group: apply_formula(TaskArithmetic(weights), group) for group in names}
    if recipe.method == "ties":
        return _ties(names, recipe, weights, workers)
    return _dare(names, recipe, weights)


def blend(
    inputs: list[Checkpoint], recipe: Recipe, label: Callable[[str], str], workers: Workers | None
) -> Node:
    """Give the merged tree, with lazy tensors. The base is the last input, if there is one.

    Slerp and TIES first read the inputs, with `workers`. A dry run has none, and reads nothing.
    """
    first, skipped = inputs[0], recipe.skipped_names(_tied_names(inputs), label)
    refuse_problems(_problems(inputs, recipe, skipped))
    # Names stay tied only if they are tied in every input.
    groups = {}
    for key, tensor in first.items():
        name = _name_of(key)
        if _is_mergeable(tensor) and name not in skipped and not is_counter(name, tensor):
            groups[key] = tuple(each[key] for each in inputs)
    names = {group: _name_of(key) for key, group in groups.items()}
    merged = {
        group: round_to(tensor, recipe.dtype_of(group[0]), names[group], recipe.allow)
        for group, tensor in _merge_groups(names, recipe, workers).items()
    }

    def result(path: Path, tensor: StoredTensor) -> StoredTensor:
        group = groups.get(dotted(path)) or groups.get(path)
        return merged[group] if group else tensor

    return map_tensors(first.root, result)
