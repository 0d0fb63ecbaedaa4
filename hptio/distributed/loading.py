"""The planner and the reader for `dcp.load`."""

import os
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from hptio.checkpoint import Checkpoint
from hptio.distributed.filling import Coverage, Filling, left_by_all
from hptio.distributed.summary import summary
from hptio.errors import Allow
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.mapping.remap import Rules
from hptio.schema.bases import as_base
from hptio.storage.folder import StorageOptions
from hptio.tensor.frameworks import Decode


class LoadPlanner(dcp.LoadPlanner):  # type: ignore[misc]
    """The planner for `dcp.load`. Its plans list no `ReadItem`s, which only torch's readers use.

    Args:
        allow: As for `hptio.distributed.load`.
        remap: Likewise.

    Raises:
        TypeError: Unless it goes with `StorageReader`.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> from hptio.distributed import LoadPlanner, StorageReader
        >>> hptio.save({"step": 7}, "run.hpt")
        >>> state = {"step": 0}
        >>> dcp.load(state, storage_reader=StorageReader("run.hpt"), planner=LoadPlanner())
        >>> state
        {'step': 7}
    """

    def __init__(self, *, allow: Allow = (), remap: Rules | None = None) -> None:
        self._options, self._remap = LoadOptions(allow=allow, strict=True), remap

    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        if not isinstance(getattr(metadata, "planner_data", None), Checkpoint):
            raise TypeError("this planner needs storage_reader=hptio.distributed.StorageReader(…)")
        self._filling = Filling(state_dict, metadata.planner_data, self._options, self._remap)

    def create_local_plan(self) -> Any:
        return dcp.LoadPlan([], planner_data=self._filling.coverage())

    def create_global_plan(self, global_plan: list[Any]) -> list[Any]:
        left_by_all([plan.planner_data for plan in global_plan], self._options)
        return [replace(plan, planner_data=None) for plan in global_plan]

    def finish_plan(self, central_plan: Any) -> Any:
        return central_plan


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """Reads a folder of ranks, or whatever else `hptio.open` reads.

    Args:
        folder: A path or a URL. The rest is as for `hptio.distributed.load`.

    Raises:
        TypeError: Unless it goes with `LoadPlanner`.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> from hptio.distributed import LoadPlanner, StorageReader
        >>> hptio.save({"step": 7}, "run.hpt")
        >>> state = {"step": 0}
        >>> dcp.load(state, storage_reader=StorageReader("run.hpt"), planner=LoadPlanner())
        >>> state
        {'step': 7}
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        base: Any = None,
        direct: bool | None = None,
        decode: Decode = "auto",
        verify: bool = True,
        threads: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._folder = folder
        self._options = LoadOptions(
            base=as_base(base),
            direct=direct,
            decode=decode,
            verify=verify,
            threads=threads,
            storage_options=storage_options,
            lazy=True,
        )
        self._checkpoint: Checkpoint | None = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._folder = checkpoint_id or self._folder

    def _close(self) -> None:
        if self._checkpoint is not None:
            self._checkpoint.close()
        self._checkpoint = None

    # With a parameter named `kwargs`, torch would answer a failure by loading without collectives.
    def read_metadata(self) -> Any:
        self._close()
        self._checkpoint = open_checkpoint(self._folder, self._options)
        return summary(self._checkpoint.root, self._checkpoint)

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        """The checkpoint is open already."""

    def prepare_local_plan(self, plan: Any) -> Any:
        if not isinstance(plan.planner_data, Coverage):
            raise TypeError(
                "this reader needs planner=hptio.distributed.LoadPlanner(): torch's planners "
                "expect a pickle for whatever is not a tensor"
            )
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def read_data(self, plan: Any, planner: LoadPlanner) -> Any:
        try:
            planner._filling.read(self._options)
            planner._filling.assign()
        finally:
            del planner._filling
            self._close()
        done = torch.futures.Future()
        done.set_result(None)
        return done
