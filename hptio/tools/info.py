"""What a checkpoint's header says, as plain data."""

import math
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import dotted, leaves
from hptio.formats.opening import open_checkpoint
from hptio.storage.folder import Src


def summarise(src: Src) -> dict[str, Any]:
    """Totals count tied tensors once."""
    with open_checkpoint(src) as checkpoint:
        first_names: dict[StoredTensor, str] = {}
        tensors = []
        for path, leaf in leaves(checkpoint._root):
            if isinstance(leaf, StoredTensor):
                name = dotted(path)
                tensors.append({"name": name, **vars(leaf.meta), "tied_to": first_names.get(leaf)})
                first_names.setdefault(leaf, name)
    return {
        "format": checkpoint.format,
        "parameters": sum(math.prod(tensor.shape) for tensor in first_names),
        "nbytes": sum(tensor.nbytes for tensor in first_names),
        "stored_bytes": checkpoint._stored_bytes,
        "metadata": checkpoint.metadata,
        "tensors": tensors,
    }
