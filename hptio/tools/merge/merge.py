import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from operator import add, and_
from os import PathLike
from typing import Any, Unpack

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import CastTensor, ComputedTensor, cast_floats, floating
from hptio.checkpoint.tree import Node, dotted, map_tensors
from hptio.errors import SchemaError, listing, warn
from hptio.files.components import Component, find_components
from hptio.files.options import LoadOptions
from hptio.storage.folder import Src
from hptio.storage.publish.file import Dest
from hptio.tensor import DType
from hptio.tensor.expression.running import Streaming
from hptio.tensor.expression.values import Value, elementwise
from hptio.tensor.promotion import computed_as
from hptio.tools.inputs import OpenInput
from hptio.tools.merge import METHODS, Method
from hptio.tools.merge.counterparts import adapters_for, counterparts
from hptio.tools.merge.lora import Adapter
from hptio.tools.output import Output, OutputKeywords, OutputOptions, Written, like_source


def _linear(weights: tuple[float, ...] | None, *values: Value) -> Any:
    if weights is None:
        return reduce(add, values) / len(values)
    return reduce(add, (weight * value for weight, value in zip(weights, values, strict=True)))


def _task(weights: tuple[float, ...], *values: Value) -> Any:
    *tuned, base = values
    return reduce(
        add, (weight * (value - base) for weight, value in zip(weights, tuned, strict=True)), base
    )


@lru_cache
def _routine(
    formula: Callable[..., Any], weights: tuple[float, ...] | None, dtypes: tuple[DType, ...]
) -> Streaming:
    def merged(*values: Value) -> Value:
        first = values[0]
        result = formula(weights, *(value.astype(computed_as(value.dtype)) for value in values))
        # An attention mask of -inf is the same in every input, and must not turn into NaN.
        same_infinity = reduce(
            and_, (first == value for value in values[1:]), elementwise("isinf", first)
        )
        return elementwise("where", same_infinity, first, result)

    return Streaming(merged, dtypes)


def _combined(
    formula: Callable[..., Any],
    weights: tuple[float, ...] | None,
    tensors: Sequence[StoredTensor],
    dtype: DType,
    name: str,
) -> StoredTensor:
    wide = ComputedTensor(
        _routine(formula, weights, tuple(tensor.dtype for tensor in tensors)), tensors
    )
    return wide if wide.dtype == dtype else CastTensor(wide, dtype, name)


def _is_mergeable(tensor: StoredTensor) -> bool:
    return tensor.dtype.kind in ("float", "complex")


def _mismatch(first: StoredTensor, other: StoredTensor) -> str | None:
    if other.shape != first.shape:
        return f"has the shape {other.shape}, not {first.shape}"
    if other.dtype.kind in ("float", "packed") and other.dtype.bits <= 8:
        return f"is quantised as {other.dtype}; convert with --dequantize first"
    if other.dtype.kind != first.dtype.kind and (_is_mergeable(first) or _is_mergeable(other)):
        return f"is {other.dtype}, not {first.dtype}"
    return None


def _refuse(problems: list[str]) -> None:
    if problems:
        raise SchemaError(listing("cannot merge these checkpoints", problems))


def _blend(
    inputs: list[Checkpoint],
    formula: Callable[..., Any],
    weights: tuple[float, ...] | None,
    dtype: DType | None,
) -> Node:
    first, problems = inputs[0], []
    for other in inputs:
        problems += [f"{other.name} lacks {name!r}" for name in first if name not in other]
        for name, tensor in other.items():
            problem = _mismatch(first[name], tensor) if name in first else f"is not in {first.name}"
            problems += [f"{other.name}: {name!r} {problem}"] if problem else []
    _refuse(problems)
    merged: dict[tuple[StoredTensor, ...], StoredTensor] = {}

    def blend(path: tuple[Any, ...], tensor: StoredTensor) -> StoredTensor:
        if not _is_mergeable(tensor):
            return tensor
        name = dotted(path)
        # Names stay tied only if they are tied in every input.
        group = tuple(each[name if name in first else path] for each in inputs)
        target = dtype if dtype and tensor.dtype.kind == "float" else tensor.dtype
        return merged.setdefault(group, _combined(formula, weights, group, target, name))

    return map_tensors(first.root, blend)


def _fold(
    base: Checkpoint, adapters: list[Checkpoint], weights: tuple[float, ...], dtype: DType | None
) -> Node:
    additions: dict[StoredTensor, list[tuple[float, StoredTensor]]] = defaultdict(list)
    replacements: dict[str, StoredTensor] = {}
    problems = []
    for checkpoint, weight in zip(adapters, weights, strict=True):
        adapter = Adapter(checkpoint, base)
        for name, tensor, factor in adapter.changes():
            if factor is None and name in replacements:
                adapter.problems.append(f"replaces {name!r}, as another adapter does")
            elif factor is None:
                replacements[name] = tensor
            elif problem := _mismatch(tensor, base[name]):
                adapter.problems.append(f"the base's {name!r} {problem}")
            else:
                additions[base[name]].append((weight * factor, tensor))
        problems += [f"{checkpoint.name}: {problem}" for problem in adapter.problems]
    new = {name: tensor for name, tensor in replacements.items() if name not in base}
    problems += [
        f"{name!r} has the shape {t.shape}, not {base[name].shape}"
        for name, t in replacements.items()
        if name in base and t.shape != base[name].shape
    ]
    problems += [f"the base lacks {name!r}" for name in new if not isinstance(base.root, dict)]
    _refuse(problems)
    folded: dict[tuple[StoredTensor, StoredTensor], StoredTensor] = {}

    def fold(path: tuple[Any, ...], tensor: StoredTensor) -> StoredTensor:
        start = replacements.get(name := dotted(path), tensor)
        start.framework = tensor.framework
        if (start is tensor and tensor not in additions) or tensor.dtype.kind != "float":
            return start
        factors, terms = zip((1.0, start), *additions.get(tensor, ()), strict=True)
        return folded.setdefault(
            (tensor, start), _combined(_linear, factors, terms, dtype or tensor.dtype, name)
        )

    root = map_tensors(base.root, fold)
    if new:
        warn(f"the adapter adds tensors that the base lacks: {', '.join(map(repr, new))}")
    return cast_floats(root | new if new else root, dtype)


def _checked_weights(weights: Sequence[float] | None, count: int) -> tuple[float, ...] | None:
    if not count:
        raise ValueError("there is nothing to merge")
    if weights is not None and (len(weights) != count or not all(map(math.isfinite, weights))):
        raise ValueError(f"expected {count} finite weights, found {list(weights)}")
    return None if weights is None else tuple(map(float, weights))


def _misses_base(checkpoint: Checkpoint) -> bool:
    return any(link.tensors is None for link in checkpoint.lineage.links)


def _share_bases(inputs: list[Checkpoint], has_base: bool) -> None:
    """The merge's base stands in for any that a delta misses, and no input's may be replaced."""
    needed = [file for each in inputs for file in each.lineage.base_files]
    for each in inputs:
        for link in each.lineage.links:
            if has_base and link.tensors is None and each is not inputs[-1]:
                link.tensors = inputs[-1]
                needed += inputs[-1].lineage.files
        each.lineage.base_files = needed


def merge(
    sources: Sequence[Src],
    dest: Dest,
    *,
    method: Method = "linear",
    weights: Sequence[float] | None = None,
    base: Src | None = None,
    dtype: Any = None,
    **options: Unpack[OutputKeywords],
) -> Written:
    """Combine checkpoints of any formats, a few chunks at a time, rounding each value once.

    Integer tensors, plain values and metadata come from the first source; for lora, from the base.
    From folders to a folder, each model in the tree is merged with its counterparts.

    Args:
        sources: The checkpoints, or for lora the adapters.
        dest: A file or a folder, by path or URL, or a binary file.
        method: "linear" is the weighted sum, by default the mean. "task" is `base` plus the
            weighted differences from it. "lora" is `base`, or else the first source, with the PEFT
            adapters folded in.
        weights: One for each source or adapter. For task and lora they are 1 by default.
        base: The model that the sources were tuned from.
        dtype: Casts the floating tensors.
        **options: Those of `convert`.

    Returns:
        The counts, the sizes and the names of what was written.

    Raises:
        SchemaError: If names, shapes or dtypes do not agree. The message lists them all.
        FileExistsError: If `dest` exists, and `force` is not given.

    Example:
        >>> hptio.save({"w": np.zeros(2)}, "a.hpt")
        >>> hptio.save({"w": np.ones(2)}, "b.hpt")
        >>> _ = hptio.merge(["a.hpt", "b.hpt"], "mean.hpt")
        >>> hptio.load("mean.hpt")
        {'w': array([0.5, 0.5])}
    """
    if isinstance(sources, str | bytes | PathLike):
        raise TypeError("sources must be a list of checkpoints")
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if method == "lora" and base is None and sources:
        base, *sources = sources
    factors = _checked_weights(weights, len(sources))
    if base is None and method != "linear":
        raise ValueError(f"the {method} method needs a base")
    storage_options = options.get("storage_options")
    # The output has the form of this input, and its metadata and companions.
    first = base if base is not None and method == "lora" else sources[0]
    dest = like_source(dest, first, storage_options)
    output = Output(dest, OutputOptions(**options))
    target = None if dtype is None else floating(dtype)
    ones, load = factors or (1.0,) * len(sources), LoadOptions(storage_options=storage_options)
    trees = [
        find_components(src, storage_options, output.folder)
        for src in (*sources, *([] if base is None else [base]))
    ]
    position = len(sources) if method == "lora" else 0
    # A linear merge's base only stands in for those that deltas miss.
    needed = len(sources) if method == "linear" else len(trees)
    models = output.models_of(trees[position])
    groups = (
        adapters_for(models, trees) if method == "lora" else counterparts(models, trees, needed)
    )
    uses_of_base: list[bool] = []

    def combine(component: Component, model: Checkpoint, open_input: OpenInput) -> Node:
        if component not in groups:
            return cast_floats(model.root, target)
        inputs = [
            model if number == position else open_input(each)
            for number, each in groups[component].items()
        ]
        has_base = len(sources) in groups[component]
        if method == "linear" and base is not None:
            uses_of_base.append(has_base and any(map(_misses_base, inputs[:-1])))
            if len(uses_of_base) == len(groups) and not any(uses_of_base):
                raise ValueError(
                    "the linear method takes no base, unless a delta misses its own; "
                    "the task method adds differences to a base"
                )
        _share_bases(inputs, has_base)
        if method == "lora":
            present = tuple(ones[number] for number in groups[component] if number != position)
            return _fold(model, inputs[:-1], present, target)
        if method == "task":
            return _blend(inputs, _task, ones, target)
        return _blend(inputs[: len(sources)], _linear, factors, target)

    return output.write(trees[position], lambda _: load, combine, "Merging")
