"""`info`: what a checkpoint's header says, as plain data."""

import math
import os
from collections import Counter
from typing import TYPE_CHECKING, Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.tree import dotted, leaves
from hptio.commands.reading import ComponentOpener, require_any_weights
from hptio.errors import CorruptError, FormatError, format_list, warn
from hptio.folders.inventory import Component, Inventory, take_inventory
from hptio.folders.names import STEP_ENTRY_FILE, newest_step
from hptio.folders.options import LoadOptions
from hptio.runtime.workers import Workers
from hptio.storage.folder import Src, StorageOptions
from hptio.storage.stored import stored_at
from hptio.storage.urls import as_path

if TYPE_CHECKING:
    from hptio.store.report import Member


def _summary(checkpoint: Checkpoint, workers: Workers | None) -> dict[str, Any]:
    """Describe one checkpoint. With `workers`, its tensors are read and measured too."""
    first_names: dict[StoredTensor, str] = {}
    rows = []
    for path, leaf in leaves(checkpoint.root):
        if isinstance(leaf, StoredTensor):
            name = dotted(path)
            row = {"name": name, **vars(leaf.meta), "tied_to": first_names.get(leaf)}
            if leaf.blocks is not None:  # Quantised, and float32 only once it is expanded.
                row |= {"dtype": row["algo"], "nbytes": leaf.blocks.nbytes}
            rows.append((leaf, row))
            first_names.setdefault(leaf, name)
    if workers:
        from hptio.commands.statistics import statistics  # It needs NumPy.

        measured = statistics(first_names, workers)
        for tensor, row in rows:
            row["stats"] = vars(measured[tensor]) if tensor in measured else None
    own = [row for _, row in rows if row["tied_to"] is None]
    dtypes: Counter[str] = Counter()
    for row in own:
        dtypes[row["dtype"]] += math.prod(row["shape"])
    return {
        "format": checkpoint.format,
        "parameters": sum(dtypes.values()),
        "dtypes": dict(dtypes),
        "nbytes": sum(row["nbytes"] for row in own),
        "stored_bytes": checkpoint.stored_bytes,
        "base": next((link.location or link.name for link in checkpoint.dependencies.links), None),
        "needs": sorted(
            {link.location for link in checkpoint.dependencies.siblings if link.location}
        ),
        "metadata": checkpoint.metadata,
        "tensors": [row for _, row in rows],
    }


def _total(summaries: dict[Component, dict[str, Any]]) -> dict[str, Any]:
    """Add up several summaries. The format, the base and the metadata are the first one's."""
    dtypes: Counter[str] = Counter()
    for summary in summaries.values():
        dtypes.update(summary["dtypes"])
    sums = ("parameters", "nbytes", "stored_bytes")
    rows = [
        row | {key: each.label(row[key]) for key in ("name", "tied_to") if row[key] is not None}
        for each, summary in summaries.items()
        for row in summary["tensors"]
    ]
    return (
        next(iter(summaries.values()))
        | {key: sum(summary[key] for summary in summaries.values()) for key in sums}
        | {"dtypes": dict(dtypes), "tensors": rows}
    )


def _store_family(tree: Inventory) -> "list[Member]":
    """The objects of the source's stored files, with all that are joined to them by bases."""
    if folder := tree.folder:
        found = [folder.stored(path) for each in tree.components for path in each.files]
    else:
        found = [stored_at(as_path(tree.src))] if isinstance(tree.src, str | os.PathLike) else []
    members: dict[str, Member] = {}
    for stored in filter(None, found):
        if stored.sha256 not in members:
            from hptio.store.store import Store  # `info` should start quickly.

            members |= {each.id: each for each in Store(stored.root).family(stored.sha256)}
    return list(members.values())


def summarise(
    src: Src,
    *,
    stats: bool = False,
    base: Src | None = None,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Describe the tensors of a checkpoint or a tree. Only `stats` reads more than the headers.

    Totals count tied tensors once, each model in one format, and of a run's steps the newest.
    """
    tree = take_inventory(src, storage_options)
    opener = ComponentOpener(
        LoadOptions(base=base, dequantize=True, storage_options=storage_options)
    )
    found: dict[Component, dict[str, Any]] = {}
    unreadable = []
    with Workers(threads, "Measuring" if progress and stats else None) as workers:
        for each in tree.components:
            try:
                if (checkpoint := opener.open(each, tree)) is not None:
                    with checkpoint:
                        found[each] = _summary(checkpoint, workers if stats else None)
            except (FormatError, CorruptError) as error:
                if tree.models == [each] or each.is_main:
                    raise
                unreadable.append(str(error))
    if unreadable:
        warn(format_list("these cannot be read", unreadable))
    require_any_weights(found, tree)
    is_run = not tree.main.path or STEP_ENTRY_FILE.fullmatch(tree.main.path)
    newest = is_run and newest_step(each.path for each in tree.models)
    models = [each for each in tree.models if each.path == newest] or tree.models
    total = _total({each: found[each] for each in models if each in found} or found)
    if family := _store_family(tree):
        total["family"] = family
    if len(tree.components) > 1:
        total["components"] = {each.path: summary for each, summary in found.items()}
    return total
