"""`export`: a ported model's tensors, under the names and in the layout of the pretrained one."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from io import IOBase
from typing import Any, Unpack, cast

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.computed import float_dtype
from hptio.checkpoint.tree import Node, is_flat
from hptio.errors import FormatError
from hptio.folders.config import CONFIG
from hptio.folders.index import ShardIndex
from hptio.folders.inventory import Component, take_inventory
from hptio.folders.names import parse_name
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.formats.registry import SAFETENSORS, SUFFIXES, TORCH
from hptio.mapping.config import ConfigValue
from hptio.mapping.exporting import Export
from hptio.mapping.instances import MappedInstance
from hptio.mapping.remap import Remap, Rules, as_remap
from hptio.mapping.sidecars import refuse_leftovers, without_old_weights
from hptio.output.output import OpenInput, Output, OutputKeywords, OutputOptions, Written
from hptio.output.patterns import as_list
from hptio.storage import platform
from hptio.storage.folder import Src
from hptio.storage.publish.file import Dest
from hptio.storage.urls import as_path


def _as_destination(dest: Dest) -> tuple[Dest, bool]:
    """Mark a path as a folder, unless it is named like a file. Also returns whether it is."""
    if not isinstance(dest, str | os.PathLike):
        return dest, False
    if (path := as_path(dest)).lower().endswith(SUFFIXES):
        return dest, True
    return platform.join(path, ""), False


def _shards_of(source: Checkpoint, root: Node) -> dict[str, int] | None:
    """The number of each tensor's shard. One that the original lacks goes into the last."""
    name = os.path.basename(source.name)
    file = parse_name(name)
    if source.folder is None or file is None or file.kind != "index":
        return None
    index = ShardIndex.at(source.folder, name)
    numbers = {shard: number for number, shard in enumerate(index.shards)}
    known = {tensor: numbers[shard] for tensor, shard in index.weight_map.items()}
    return dict.fromkeys(root if is_flat(root) else (), len(numbers) - 1) | known


def export(
    obj: Any,
    dest: Dest,
    *,
    like: Src,
    remap: Rules | None = None,
    dtype: Any = None,
    config: Mapping[str, Any] | None = None,
    ignore: str | Iterable[str] = (),
    path: str = "",
    **options: Unpack[OutputKeywords],
) -> Written:
    """Run the rules backwards, into a folder that the pretrained model's own library loads.

    Args:
        obj: A module, a tree of tensors, a `FromSafeTensors` instance, or a checkpoint: open, or
            by path or URL.
        dest: A folder, by path or URL. A name with a format's suffix gives only the weights.
        like: The pretrained model. It gives the names, shapes, dtypes, shards and ties, the files
            beside them, and the ignored tensors.
        remap: The `Remap` that loaded `obj` from it, or the path of one. Without it, the maps on
            a `FromSafeTensors` class apply, and any other model has the original's names.
        dtype: For the floating tensors, in place of the original's. The config follows.
        config: Keys to change in its config. The shapes and the tie of the head must follow them.
        ignore: Globs for more of its tensors to copy as they are.
        path: The prefix that a `FromSafeTensors` instance was loaded from.
        **options: As for `convert`. `allow="drop"` leaves out what the original has no place for.

    Returns:
        The counts, the sizes and the names of what was written.

    Raises:
        SchemaError: Before anything is written, for all that cannot be undone, would leave a gap,
            or has the wrong shape.
        FormatError: If files of another model would stay in `dest`, to be loaded with this one.
        FileExistsError: If `dest` holds a model, and `force` is not given.

    Example:
        >>> hptio.save({"fc.weight": np.zeros((2, 3))}, "pretrained/", format="safetensors")
        >>> rules = hptio.Remap({"kernel": hptio.Map("fc.weight", rearrange="o i -> i o")})
        >>> model = hptio.load("pretrained", remap=rules)
        >>> hptio.export(model, "tuned", like="pretrained", remap=rules).files
        ['model.safetensors']
    """
    has_maps = remap is None and hasattr(obj, "to_safetensors")
    if path and not has_maps:
        raise ValueError("path is only for a FromSafeTensors instance, without remap")
    rules = Remap({}, keep_others=True) if remap is None else as_remap(remap)
    ignored = (*rules.ignore, *as_list(ignore))
    dtype = None if dtype is None else float_dtype(dtype)
    settings = {key: ConfigValue(value) for key, value in (config or {}).items()}
    load_options = LoadOptions(storage_options=options.get("storage_options"))
    dest, is_file = _as_destination(dest)
    if not is_file and options.get("format") is None:
        with open_checkpoint(like, load_options) as original:
            options["format"] = (TORCH if original.format == TORCH.name else SAFETENSORS).name
    output = Output(dest, OutputOptions(**options))

    def transform(component: Component, source: Checkpoint, open_input: OpenInput) -> Node:
        if output.folder is not None:
            refuse_leftovers(output.folder, source.folder, component.name, output.options.force)
        job = Export(source, output.configs.edit("", source), ignored, dtype, output.options.allow)
        if has_maps:
            job.add_instance(MappedInstance(obj, path.removesuffix(".")), settings)
        elif isinstance(obj, str | os.PathLike | bytes | IOBase | Checkpoint):
            ported = obj if isinstance(obj, Checkpoint) else open_input(Component(cast(Src, obj)))
            ported.refuse_omitted(output.options.allow)
            job.add_model(ported, rules, settings)
        else:
            job.add_model(obj, rules, settings)
        root = job.finish()
        source.metadata = job.metadata
        if job.changes and (output.folder is None or not output.configs.changed()):
            raise FormatError(
                f"{', '.join(map(repr, job.changes))} would have to change in a {CONFIG}; "
                "export to a folder, like a model that has one"
            )
        if dtype is not None:
            output.update_config(component, source, None, dtype)
        if output.folder is not None and output.options.max_shard_size is None:
            output.shards = _shards_of(source, root)
        return root

    with output.locked():
        tree = without_old_weights(
            take_inventory(like, load_options.storage_options, output.folder)
        )
        if output.folder is None:  # A file stands for the object, and for nothing else of `like`.
            tree = replace(tree, components=[tree.main], others=[])
        return output.write(tree, lambda _: load_options, transform, "Exporting")
