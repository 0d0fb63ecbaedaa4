"""Checkpoints of many ranks, on `torch.distributed.checkpoint`."""

from hptio.runtime.extras import require

require("torch", "torch")

from hptio.distributed.api import load, save  # noqa: E402
from hptio.distributed.loading import LoadPlanner, StorageReader  # noqa: E402
from hptio.distributed.saving import SavePlanner, StorageWriter  # noqa: E402

__all__ = ["LoadPlanner", "SavePlanner", "StorageReader", "StorageWriter", "load", "save"]
