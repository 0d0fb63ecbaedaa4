"""What a checkpoint's header says, as plain data."""

import math
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import dotted, leaves
from hptio.files.opening import open_checkpoint
from hptio.files.options import LoadOptions
from hptio.runtime.workers import Workers
from hptio.storage.folder import Src, StorageOptions
from hptio.tools.statistics import statistics


def summarise(
    src: Src,
    *,
    stats: bool = False,
    base: Src | None = None,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Totals count tied tensors once. Only `stats` reads more than the header."""
    with open_checkpoint(
        src, LoadOptions(base=base, dequantize=True, storage_options=storage_options)
    ) as checkpoint:
        first_names: dict[StoredTensor, str] = {}
        rows = []
        for path, leaf in leaves(checkpoint.root):
            if isinstance(leaf, StoredTensor):
                name = dotted(path)
                row = {"name": name, **vars(leaf.meta), "tied_to": first_names.get(leaf)}
                rows.append((leaf, row))
                first_names.setdefault(leaf, name)
        if stats:
            with Workers(threads, "Measuring" if progress else None) as workers:
                measured = statistics(first_names, workers)
            for tensor, row in rows:
                row["stats"] = vars(measured[tensor]) if tensor in measured else None
    dtypes: dict[str, int] = {}
    for tensor in first_names:
        dtypes[tensor.dtype] = dtypes.get(tensor.dtype, 0) + math.prod(tensor.shape)
    return {
        "format": checkpoint.format,
        "parameters": sum(dtypes.values()),
        "dtypes": dtypes,
        "nbytes": sum(tensor.nbytes for tensor in first_names),
        "stored_bytes": checkpoint.stored_bytes,
        "base": next((link.location or link.name for link in checkpoint.lineage.links), None),
        "metadata": checkpoint.metadata,
        "tensors": [row for _, row in rows],
    }
