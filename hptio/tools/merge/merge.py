from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike
from typing import Any, Unpack

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import cast_floats
from hptio.checkpoint.tree import Node, dotted, map_tensors
from hptio.errors import warn
from hptio.files.components import Component, find_components
from hptio.files.options import LoadOptions
from hptio.storage.folder import Src
from hptio.storage.publish.file import Dest
from hptio.tensor import DType
from hptio.tools.inputs import OpenInput
from hptio.tools.merge import Method
from hptio.tools.merge.blend import blend, mismatch, refuse
from hptio.tools.merge.counterparts import adapters_for, counterparts
from hptio.tools.merge.formulas import Sum, computed, rounded
from hptio.tools.merge.lora import Adapter
from hptio.tools.merge.recipe import Recipe
from hptio.tools.output import Output, OutputKeywords, OutputOptions, Written, like_source
from hptio.tools.patterns import Globs
from hptio.tools.quantised.weights import plain_weights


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
            elif problem := mismatch(tensor, base[name]):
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
    refuse(problems)
    folded: dict[tuple[StoredTensor, StoredTensor], StoredTensor] = {}

    def fold(path: tuple[Any, ...], tensor: StoredTensor) -> StoredTensor:
        start = replacements.get(name := dotted(path), tensor)
        start.framework = tensor.framework
        if (start is tensor and tensor not in additions) or tensor.dtype.kind != "float":
            return start
        factors, terms = zip((1.0, start), *additions.get(tensor, ()), strict=True)
        return folded.setdefault(
            (tensor, start),
            rounded(computed(Sum(factors, False), terms), dtype or tensor.dtype, name),
        )

    root = map_tensors(base.root, fold)
    if new:
        warn(f"the adapter adds tensors that the base lacks: {', '.join(map(repr, new))}")
    return cast_floats(root | new if new else root, dtype)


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
    t: float | None = None,
    density: float | Sequence[float] | None = None,
    seed: int | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: Any = None,
    **options: Unpack[OutputKeywords],
) -> Written:
    """Combine checkpoints of any formats, a few chunks at a time, rounding each value once.

    Integer tensors, plain values and metadata come from the first source; for lora, from the base.
    From folders to a folder, each model in the tree is merged with its counterparts.

    Args:
        sources: The checkpoints, or for lora the adapters.
        dest: A file or a folder, by path or URL, or a binary file.
        method: "linear" is the weighted sum, by default the mean, and "slerp" follows the arc
            between two sources. "task" is `base` plus the weighted differences from it; "ties",
            "dare_linear" and "dare_ties" thin those out first. "lora" is `base`, or else the first
            source, with the adapters folded in.
        weights: One for each source or adapter. Except for linear, they are 1 by default.
        base: The model that the sources were tuned from.
        t: For slerp, from 0 for the first source to 1 for the second. By default 0.5.
        density: For ties and dare, the share of each difference to keep: one for all sources, or
            one for each. By default 0.5.
        seed: For dare, what chooses the elements. By default 0.
        include: Globs. Only the tensors that they match are merged.
        exclude: Globs. These tensors are as in the first source; for lora, in the base.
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
    if method == "lora" and base is None and sources:
        base, *sources = sources
    recipe = Recipe.checked(
        method,
        len(sources),
        include,
        exclude,
        dtype,
        weights=weights,
        t=t,
        density=density,
        seed=seed,
    )
    if base is None and recipe.needs_base:
        raise ValueError(f"the {method} method needs a base")
    storage_options = options.get("storage_options")
    # The output has the form of this input, and its metadata and companions.
    first = base if base is not None and method == "lora" else sources[0]
    dest = like_source(dest, first, storage_options)
    output = Output(dest, OutputOptions(**options))
    target, load = recipe.dtype, LoadOptions(dequantize=True, storage_options=storage_options)
    trees = [
        find_components(src, storage_options, output.folder)
        for src in (*sources, *([] if base is None else [base]))
    ]
    position = len(sources) if method == "lora" else 0
    needed = len(trees) if recipe.needs_base else len(sources)
    models = output.models_of(trees[position])
    groups = (
        adapters_for(models, trees) if method == "lora" else counterparts(models, trees, needed)
    )
    uses_of_base: list[bool] = []

    def combine(component: Component, model: Checkpoint, open_input: OpenInput) -> Node:
        if component not in groups:
            if target is None:
                return model.root
            output.follow(component, model, plain := plain_weights(model), target)
            return cast_floats(plain.root, target)
        inputs = [
            model if number == position else open_input(each)
            for number, each in groups[component].items()
        ]
        has_base = len(sources) in groups[component]
        if base is not None and not recipe.needs_base:
            uses_of_base.append(has_base and any(map(_misses_base, inputs[:-1])))
            if len(uses_of_base) == len(groups) and not any(uses_of_base):
                raise ValueError(
                    f"the {method} method takes no base, unless a delta misses its own; "
                    "the task method adds differences to a base"
                )
        _share_bases(inputs, has_base)
        output.follow(component, model, plain := plain_weights(model), target)
        if method == "lora":
            ones = recipe.weights or ()
            present = tuple(ones[number] for number in groups[component] if number != position)
            return _fold(plain, inputs[:-1], present, target)
        inputs = [plain if each is model else plain_weights(each) for each in inputs[:needed]]
        is_measured = method in ("slerp", "ties") and not output.options.dry_run
        with output.options.workers("Measuring") if is_measured else nullcontext() as workers:
            return cast_floats(blend(inputs[:needed], recipe, component.label, workers), target)

    return output.write(trees[position], lambda _: load, combine, "Merging")
