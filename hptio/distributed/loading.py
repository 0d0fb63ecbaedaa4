"""The planner and the reader for `dcp.load`."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Path, dotted
from hptio.distributed.filling import Filling
from hptio.distributed.summary import summary
from hptio.errors import Allow, CorruptError, losses_in, refuse_unless
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.folders.ranks.reader import RanksCheckpoint
from hptio.storage.folder import StorageOptions
from hptio.storage.urls import redacted


class _Coverage(NamedTuple):
    """What a rank tells the coordinator."""

    taken: set[Path]
    left: set[Path]


class LoadPlanner(dcp.LoadPlanner):  # type: ignore[misc]
    """The planner for `dcp.load`. Its plans list no `ReadItem`s, which only torch's readers use.

    Args:
        allow: As for `hptio.distributed.load`.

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

    def __init__(self, *, allow: Allow = ()) -> None:
        self._allow = losses_in(allow)

    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        if not isinstance(getattr(metadata, "planner_data", None), Checkpoint):
            raise TypeError("this planner needs storage_reader=hptio.distributed.StorageReader(…)")
        metadata.planner_data.refuse_omitted(self._allow)
        self._filling = Filling(state_dict, metadata.planner_data, self._allow)

    def create_local_plan(self) -> Any:
        return dcp.LoadPlan([], planner_data=_Coverage(self._filling.taken, self._filling.left))

    def create_global_plan(self, global_plan: list[Any]) -> list[Any]:
        taken = set().union(*(plan.planner_data.taken for plan in global_plan))
        left = set().union(*(plan.planner_data.left for plan in global_plan))
        if names := ", ".join(sorted(repr(dotted(path)) for path in left - taken)):
            problem = f"the checkpoint has tensors that the state of no rank has: {names}"
            refuse_unless("drop", self._allow, problem, "Add them to the state")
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
        verify: bool = True,
        threads: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._folder, self._verify = folder, verify
        self._threads, self._storage_options = threads, storage_options
        self._checkpoint: Checkpoint | None = None
        #: Why the checkpoint could not be opened. torch passes on only the text of that error.
        self._failure: Exception | None = None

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
        try:
            self._checkpoint = open_checkpoint(
                self._folder,
                LoadOptions(verify=self._verify, lazy=True, storage_options=self._storage_options),
            )
        except Exception as error:
            self._failure = error
            raise
        return summary(self._checkpoint.root, self._checkpoint)

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        """The checkpoint is open already."""

    def prepare_local_plan(self, plan: Any) -> Any:
        if not isinstance(plan.planner_data, _Coverage):
            raise TypeError(
                "this reader needs planner=hptio.distributed.LoadPlanner(): torch's planners "
                "expect a pickle for whatever is not a tensor"
            )
        opened = self._checkpoint
        save_id = opened.save_id if isinstance(opened, RanksCheckpoint) else None
        return replace(plan, storage_data=save_id)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if len({plan.storage_data for plan in plans}) > 1:
            where = redacted(os.fspath(self._folder))
            raise CorruptError(
                f"the ranks found different checkpoints at {where}: it is being saved to, "
                "or they do not share it"
            )
        return plans

    def read_data(self, plan: Any, planner: LoadPlanner) -> Any:
        try:
            planner._filling.carry_out(self._threads)
        finally:
            del planner._filling
            self._close()
        done = torch.futures.Future()
        done.set_result(None)
        return done
