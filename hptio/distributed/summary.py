"""A tree as torch describes a checkpoint."""

from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Node, dotted, leaves


def summary(root: Node, planner_data: Any) -> Any:
    """Each tensor is listed as one chunk, since any box of it can be read."""
    tensors = {
        dotted(path): dcp.TensorStorageMetadata(
            TensorProperties(leaf.dtype.torch),
            torch.Size(leaf.shape),
            [dcp.ChunkStorageMetadata(torch.Size([0] * len(leaf.shape)), torch.Size(leaf.shape))],
        )
        for path, leaf in leaves(root)
        if isinstance(leaf, StoredTensor) and leaf.dtype.kind != "packed"
    }
    return dcp.Metadata(tensors, planner_data=planner_data)
