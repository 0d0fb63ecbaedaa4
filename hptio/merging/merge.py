"""`merge`: opens the sources, merges each model with its counterparts, and writes the result."""

from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike
from typing import Any, Unpack

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.computed import cast_floats
from hptio.checkpoint.tree import Node
from hptio.folders.delta_notes import note_open
from hptio.folders.inventory import Component, take_inventory
from hptio.folders.options import LoadOptions
from hptio.merging import Method
from hptio.merging.blend import blend
from hptio.merging.recipe import Recipe, group_models
from hptio.output.output import (
    OpenInput,
    Output,
    OutputKeywords,
    OutputOptions,
    Written,
    destination_like_source,
)
from hptio.output.patterns import Globs
from hptio.quantised.weights import dequantise
from hptio.schema.sources import as_base
from hptio.storage.folder import Src
from hptio.storage.publish.file import Dest


def _misses_base(checkpoint: Checkpoint) -> bool:
    """Whether it is a delta whose base was not found."""
    return any(link.tensors is None for link in checkpoint.dependencies.links)


def _share_bases(inputs: list[Checkpoint], has_base: bool) -> None:
    """Give the merge's base to each delta that misses one, and protect all bases' files.

    With `has_base`, that base is the last of `inputs`.
    """
    needed = [file for each in inputs for file in each.dependencies.base_files]
    for each in inputs:
        for link in each.dependencies.links:
            if has_base and link.tensors is None and each is not inputs[-1]:
                link.tensors = inputs[-1]
                needed += inputs[-1].dependencies.files
                for delta in each.dependencies.files:
                    note_open(delta, inputs[-1].dependencies.files)
        each.dependencies.base_files = needed


def merge(
    sources: Sequence[Src],
    dest: Dest,
    *,
    method: Method = "linear",
    weights: Sequence[float] | None = None,
    base: Any = None,
    t: float | None = None,
    density: float | Sequence[float] | None = None,
    seed: int | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: Any = None,
    **options: Unpack[OutputKeywords],
) -> Written:
    """Combine checkpoints of any formats, a few chunks at a time, rounding each value once.

    Integer tensors, step counters, plain values and metadata come from the first source; for lora,
    from the base. From folders to a folder, each model in the tree is merged with its counterparts.

    Args:
        sources: The checkpoints, or for lora the adapters.
        dest: A file or a folder, by path or URL, or a binary file.
        method: "linear" is the weighted sum, by default the mean, and "slerp" follows the arc
            between two sources. "task" is `base` plus the weighted differences from it; "ties",
            "dare_linear" and "dare_ties" sparsify those first. "lora" is `base`, or else the first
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
    base = as_base(base)
    if method == "lora" and base is None and sources:
        base, *sources = sources
    allow = options.get("allow", ())
    recipe = Recipe.checked(
        method,
        len(sources),
        include,
        exclude,
        dtype,
        allow,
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
    dest = destination_like_source(dest, first, storage_options)
    output = Output(dest, OutputOptions(**options))
    out_dtype = recipe.dtype
    load = LoadOptions(dequantize=True, storage_options=storage_options)
    with output.locked():
        paths = sources if base is None else [*sources, base]
        trees = [take_inventory(src, storage_options, output.folder) for src in paths]
        # A tree lists one input's models, and the base's is last. `output` opens the models of the
        # main tree, and a merge reads the first `needed` trees.
        main_index = len(sources) if method == "lora" else 0
        needed = len(trees) if recipe.needs_base else len(sources)
        if method == "lora":
            from hptio.merging.lora.folders import LoraMerge  # pydantic is slow to import.

            lora = LoraMerge(trees, recipe, output, load)
            groups = lora.groups()
        else:
            groups = group_models(output.models_of(trees[0]), trees, needed, allow)
        # For linear and slerp: whether each model so far has needed the base to read a delta.
        uses_of_base: list[bool] = []

        def combine(component: Component, model: Checkpoint, open_input: OpenInput) -> Node:
            """Give what to write for one model of the main tree, which is open as `model`."""
            if component not in groups:  # It is not merged, and at most cast.
                if out_dtype is None:
                    return model.root
                dequantised = dequantise(model)
                output.update_config(component, model, dequantised, out_dtype)
                return cast_floats(dequantised.root, out_dtype, allow)
            inputs = [
                model if number == main_index else open_input(each)
                for number, each in groups[component].items()
            ]
            has_base = len(sources) in groups[component]
            if base is not None and not recipe.needs_base:
                uses_of_base.append(has_base and any(map(_misses_base, inputs[:-1])))
                if len(uses_of_base) == len(groups) and not any(uses_of_base):
                    raise ValueError(
                        f"the {method} method takes no base, unless a delta lacks its own; "
                        "the task method adds differences to a base"
                    )
            _share_bases(inputs, has_base)
            dequantised = dequantise(model)
            output.update_config(component, model, dequantised, out_dtype)
            if method == "lora":
                adapters = dict(zip(groups[component], inputs[:-1], strict=False))
                return cast_floats(lora.fold(component, dequantised, adapters), out_dtype, allow)
            inputs = [dequantised, *map(dequantise, inputs[1:needed])]
            needs_first_pass = method in ("slerp", "ties") and not output.options.dry_run
            first_pass = output.options.workers("Measuring") if needs_first_pass else nullcontext()
            with first_pass as workers:
                blended = blend(inputs, recipe, component.label, workers)
            return cast_floats(blended, out_dtype, allow)

        return output.write(trees[main_index], lambda _: load, combine, "Merging")
