"""Saving and loading the sharded state of many ranks, alone or with torch's DCP."""

from hptio.runtime.lazy import require

require("torch", "torch")

from hptio.distributed.api import load, save  # noqa: E402
from hptio.distributed.planners import (  # noqa: E402
    LoadPlanner,
    SavePlanner,
    StorageReader,
    StorageWriter,
)

__all__ = ["LoadPlanner", "SavePlanner", "StorageReader", "StorageWriter", "load", "save"]
