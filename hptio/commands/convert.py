"""`convert`: a checkpoint or a tree of them, edited and written in another format."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import cast_floats
from hptio.checkpoint.tree import Node, Tagged, dict_like, dotted, leaves
from hptio.commands.editing import (
    Renames,
    filter_names,
    has_match,
    has_subtree,
    remove_wrappers,
    rename_all,
    take_subtree,
)
from hptio.commands.reading import ComponentOpener
from hptio.commands.verify import find_damage
from hptio.errors import CorruptError, FormatError, SchemaError, format_list, refuse_unless, warn
from hptio.folders.inventory import Component, take_inventory
from hptio.folders.options import LoadOptions
from hptio.formats.registry import HPT, choose_format
from hptio.mapping.remap import Rules, as_remap, checked_tree, plan_remap
from hptio.output.losses import with_placeholders
from hptio.output.output import (
    OpenInput,
    OptionsFor,
    Output,
    OutputKeywords,
    OutputOptions,
    Written,
    destination_like_source,
)
from hptio.output.patterns import Globs, as_list, matching_names
from hptio.quantised.weights import dequantise_for_convert
from hptio.storage.folder import Src
from hptio.storage.publish.file import Dest


def _require_any_selected(
    models: list[Component], options_for: OptionsFor, selects_something: Callable[[Node], bool]
) -> None:
    """Raise if `subtree` and `include` select nothing in any model, as after a typing error."""
    for model in models:
        with suppress(FormatError, CorruptError), model.open(options_for(model)) as source:
            if selects_something(source.root):
                return
    paths = [repr(model.path) for model in models]
    raise SchemaError(format_list("subtree and include choose nothing in any of these", paths))


def _without(node: Node, damaged: set[StoredTensor], keeps_keys: bool = False) -> Node:
    """Remove tensors from their dicts. Anywhere else they become None, so that no index shifts."""
    if isinstance(node, Tagged) and node.has_children:
        return replace(node, value=_without(node.value, damaged, node.kind == "namedtuple"))
    if isinstance(node, dict):
        items = []
        for key, old in node.items():
            new = _without(old, damaged)
            if keeps_keys or new is not None or old is None:
                items.append((key, new))
        return dict_like(node, items)
    if isinstance(node, list | tuple):
        return type(node)(_without(item, damaged) for item in node)
    return None if isinstance(node, StoredTensor) and node in damaged else node


def _intact_part(checkpoint: Checkpoint, options: OutputOptions) -> Node:
    """Read everything, and give the tree without its damaged tensors."""
    with options.workers("Verifying") as workers:
        damage = find_damage(checkpoint, workers)
    if damage is None:
        return checkpoint.root
    if len(damage.tensors) == len(checkpoint):
        raise damage
    warn(f"damaged tensors are left out. {damage}")
    return _without(checkpoint.root, {checkpoint[name] for name in damage.tensors})


def convert(
    src: Src,
    dest: Dest,
    *,
    base: Any = None,
    source_base: Any = None,
    dequantize: bool = False,
    skip_damaged: bool = False,
    subtree: str | None = None,
    unwrap: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    rename: Renames = (),
    remap: Rules | None = None,
    dtype: Any = None,
    keep: Globs = (),
    remove_metadata: str | Iterable[str] = (),
    **options: Unpack[OutputKeywords],
) -> Written:
    """Write a checkpoint in another format or with other settings, a few chunks at a time.

    The edits apply in the order of the signature, each to the names left by those before. From
    folder to folder, every model in the tree is converted, and all other files are copied.

    Args:
        src: A file or a tree of folders, by path, URL or `hf://org/name`; bytes; a binary file.
        dest: A file or a folder, by path or URL, or a binary file.
        base: An .hpt `dest` is stored as a delta over this. For other formats, as `source_base`.
        source_base: Stands in for the base that `src` records.
        dequantize: Whether to expand quantised weights.
        skip_damaged: Whether to leave out damaged tensors, with a warning that names them.
        subtree: Take only what lies under this name.
        unwrap: Whether to remove the segments `module` and `_orig_mod`.
        include: Globs for the only names to take.
        exclude: Globs for names to leave out.
        rename: Replacements by regular expression.
        remap: A `Remap`, or the path of one. In a tree, it applies to the folder's own model.
        dtype: Casts the floating tensors, after it has expanded any quantised weights.
        keep: Globs for tensors to leave out of that cast.
        remove_metadata: Keys to drop from the source's metadata.
        **options: Those of `save`. `compress`, `level` and `endian` take a value, or values by
            glob. `metadata` is added to the source's. Only `force` replaces existing files, and
            `dry_run` writes nothing. `allow` also takes "overflow", for a cast that gives inf or
            NaN, and "unmatched", for a pattern that matches nothing; or a list.

    Returns:
        The counts, the sizes and the names of what was written.

    Raises:
        FormatError: If `src` is no checkpoint that this release reads, if weights that are not
            excluded cannot be read, or if some that must be expanded are quantised in an unknown
            way.
        CorruptError: If it is damaged.
        SchemaError: If an edit leaves nothing or gives two values one name, a pattern matches
            nothing, the names do not fit `remap`, or a cast overflows.
        FileExistsError: If `dest` exists, and `force` is not given.

    Example:
        >>> hptio.save({"module.w": np.ones(2)}, "model.npz")
        >>> hptio.convert("model.npz", "model.hpt", unwrap=True, dtype="float16").tensors
        1
        >>> hptio.load("model.hpt")
        {'w': array([1., 1.], dtype=float16)}
    """
    storage_options = options.get("storage_options")
    dest = destination_like_source(dest, src, storage_options)
    base_is_for_source = (
        source_base is None and choose_format(dest, options.get("format")) is not HPT
    )
    if base_is_for_source:
        base, source_base = None, base
    removed = as_list(remove_metadata)
    output = Output(dest, OutputOptions(base=base, remove_metadata=removed, **options))
    allow = output.options.allow
    keep, include, exclude = as_list(keep), as_list(include), as_list(exclude)
    rename = list(rename.items() if isinstance(rename, Mapping) else rename)
    rules = None if remap is None else as_remap(remap)
    if keep and dtype is None:
        warn("keep only leaves tensors out of a cast, and no dtype is given")
    load_options = LoadOptions(
        base=source_base,
        dequantize=dequantize or dtype is not None,
        salvage=skip_damaged,
        rescue=skip_damaged,
        storage_options=storage_options,
    )

    def selects_something(root: Node) -> bool:
        if subtree is not None and not has_subtree(root, subtree):
            return False
        root = root if subtree is None else take_subtree(root, subtree)
        return not include or has_match(remove_wrappers(root) if unwrap else root, include)

    def edit(component: Component, source: Checkpoint, _: OpenInput) -> Node:
        is_only_model = len(models) == 1
        expects_delta = is_only_model and base_is_for_source and source_base is not None
        if expects_delta and not source.dependencies.links:
            raise FormatError(f"{source.name} is no delta, and only hpt can be stored over a base")
        dequantised, kept = dequantise_for_convert(source, dequantize, dtype is not None, keep)
        root = source.root if dequantised is None else dequantised.root
        if dequantize or dtype is not None:
            output.update_config(component, source, dequantised, dtype)
        if skip_damaged:
            # After dequantising, so that a weight goes with its damaged scale.
            whole = Checkpoint(root, format=source.format, name=source.name)
            root = _intact_part(whole, output.options)
        root = with_placeholders(root, source, allow)
        is_selected = is_only_model or selects_something(root)
        if not is_selected:
            problem = f"subtree and include choose nothing in {component.path!r}, which stays whole"
            refuse_unless("unmatched", allow, problem, "Convert each model on its own")
        elif subtree is not None:
            root = take_subtree(root, subtree)
        if unwrap:
            root = remove_wrappers(root)
        root = filter_names(root, include if is_selected else (), exclude)
        root = rename_all(root, rename)
        if rules and (is_only_model or component.is_main):
            root = checked_tree(plan_remap(rules, root, source), source)
        for glob in keep:
            matching_names("keep", glob, [dotted(path) for path, _ in leaves(root)])
        return cast_floats(root, dtype, allow, keep, kept)

    with output.locked():
        tree = take_inventory(src, storage_options, output.folder)
        options_for = ComponentOpener(load_options).options_for
        models = output.models_of(tree)
        if rules and len(models) > 1 and not any(each.is_main for each in models):
            paths = [repr(each.path) for each in models]
            raise SchemaError(
                format_list("remap applies to one model, so name one of these", paths)
            )
        if len(models) > 1 and (include or subtree is not None):
            _require_any_selected(models, options_for, selects_something)
        return output.write(tree, options_for, edit, "Converting")
