"""The planner and the reader for `dcp.load`."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Node, Path, dotted
from hptio.distributed.filling import Filling
from hptio.distributed.summary import summary
from hptio.errors import Allow, CorruptError, losses_in, refuse_unless
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.folders.ranks.reader import RanksCheckpoint
from hptio.mapping.remap import Rules
from hptio.mapping.targets import remapped_for
from hptio.schema.bases import as_base
from hptio.schema.children import children_of
from hptio.storage.folder import StorageOptions
from hptio.storage.urls import redacted

_ABSENT = object()


class _Coverage(NamedTuple):
    """What a rank tells the coordinator."""

    taken: set[Path]
    left: set[Path]


def _nested(rest: dict[str, Node], state: Any, path: Path) -> Node:
    """Take the nodes that the state names out of a flat tree, nested as the state is."""
    if (children := children_of(state)) is None:
        return rest.pop(dotted(path), _ABSENT)
    nodes = {key: _nested(rest, child, (*path, key)) for key, child in children.items()}
    nodes = {key: node for key, node in nodes.items() if node is not _ABSENT}
    return list(nodes.values()) if type(state) in (list, tuple) else nodes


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
        self._allow, self._remap = losses_in(allow), remap

    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        if not isinstance(getattr(metadata, "planner_data", None), Checkpoint):
            raise TypeError("this planner needs storage_reader=hptio.distributed.StorageReader(…)")
        checkpoint = metadata.planner_data
        #: What the rules give, and this rank's state has no name for.
        rest: dict[str, Node] = {}
        if self._remap is not None:
            checkpoint = remapped_for(checkpoint, self._remap, state_dict, takes_all=False)
            rest = checkpoint.root
            checkpoint.root = _nested(rest, state_dict, ())
        checkpoint.refuse_omitted(self._allow)
        self._filling = Filling(state_dict, checkpoint, self._allow)
        if self._remap is not None:
            self._filling.left |= {(name,) for name in rest}
            self._filling.taken |= {(dotted(path),) for path in self._filling.taken}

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
        base: Any = None,
        verify: bool = True,
        threads: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._folder, self._base, self._verify = folder, as_base(base), verify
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
                LoadOptions(
                    base=self._base,
                    verify=self._verify,
                    lazy=True,
                    storage_options=self._storage_options,
                ),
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
