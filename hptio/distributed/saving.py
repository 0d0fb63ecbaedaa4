"""The planner and the writer for `dcp.save`. torch passes some of their arguments by name."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.storage import WriteResult

from hptio.compress import Compress
from hptio.compress.settings import Inherited
from hptio.distributed.holdings import Holdings
from hptio.distributed.joining import Joined
from hptio.distributed.summary import summary
from hptio.distributed.writer import RanksWriter, content_of, writable_place
from hptio.errors import Allow, losses_in
from hptio.folders.ranks.manifest import Grid, Manifest, new_save_id, rank_file, rank_metadata
from hptio.formats.common.content import checked_metadata
from hptio.formats.registry import HPT
from hptio.runtime.workers import Workers
from hptio.schema.bases import lasting_base
from hptio.storage.folder import StorageOptions


@dataclass
class _Options(StorageMeta):  # type: ignore[misc]
    """What the writer tells the planner, which also knows it by this."""

    compress: Inherited = field(default_factory=Inherited)


class _Offer(NamedTuple):
    """What a rank sends to the coordinator."""

    tree: Any


class _Outline(NamedTuple):
    """What the planner knows of the manifest."""

    grids: list[Grid]
    packed_tree: Any


class SavePlanner(dcp.SavePlanner):  # type: ignore[misc]
    """The planner for `dcp.save`. Its plans list no `WriteItem`s, which only torch's writers use.

    Args:
        allow: As for `hptio.distributed.save`.

    Raises:
        TypeError: Unless it goes with `StorageWriter`.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> from hptio.distributed import SavePlanner, StorageWriter
        >>> _ = dcp.save({"step": 7}, storage_writer=StorageWriter("run"), planner=SavePlanner())
        >>> hptio.load("run")
        {'step': 7}
    """

    def __init__(self, *, allow: Allow = ()) -> None:
        self._allow = losses_in(allow)

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        if not isinstance(storage_meta, _Options):
            raise TypeError("this planner needs storage_writer=hptio.distributed.StorageWriter(…)")
        self._holdings = Holdings(state_dict, storage_meta.compress)

    def create_local_plan(self) -> Any:
        return dcp.SavePlan([], planner_data=_Offer(self._holdings.tree))

    def create_global_plan(self, all_plans: list[Any]) -> tuple[list[Any], Any]:
        joined = Joined([plan.planner_data.tree for plan in all_plans], self._allow)
        plans = [dcp.SavePlan([], planner_data=tasks) for tasks in joined.tasks]
        return plans, summary(joined.root, _Outline(joined.grids, joined.packed_tree))

    def finish_plan(self, new_plan: Any) -> Any:
        return new_plan

    def resolve_data(self, write_item: Any) -> Any:
        raise TypeError("this planner makes no WriteItems")


class StorageWriter(dcp.StorageWriter):  # type: ignore[misc]
    """Writes a .hpt file for each rank, and then the manifest.

    Args:
        folder: A path that the ranks share, or a URL. The rest is as for `hptio.distributed.save`.

    Raises:
        TypeError: Unless it goes with `SavePlanner`.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> from hptio.distributed import SavePlanner, StorageWriter
        >>> _ = dcp.save({"step": 7}, storage_writer=StorageWriter("run"), planner=SavePlanner())
        >>> hptio.load("run")
        {'step': 7}
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        base: Any = None,
        compress: Compress | str | None = None,
        metadata: Mapping[str, str] | None = None,
        durable: bool = True,
        threads: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._compress, self._metadata = HPT.outermost(compress), checked_metadata(metadata)
        self._durable, self._threads, self._storage_options = durable, threads, storage_options
        self._place, self._base = writable_place(folder), lasting_base(base, threads)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._place = writable_place(checkpoint_id or self._place)

    def storage_meta(self) -> Any:
        return _Options(compress=self._compress)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("use_collectives=False leaves no rank to commit the checkpoint")

    def prepare_local_plan(self, plan: Any) -> Any:
        if not isinstance(plan.planner_data, _Offer):
            raise TypeError(
                "this writer needs planner=hptio.distributed.SavePlanner(): torch's planners "
                "pickle whatever is not a tensor"
            )
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        self._save_id, self._base_versions = new_save_id(), self._writer().check_base()
        return [replace(plan, storage_data=(self._save_id, at)) for at, plan in enumerate(plans)]

    def write_data(self, plan: Any, planner: SavePlanner) -> Any:
        save_id, rank = plan.storage_data
        content = content_of(planner._holdings, plan.planner_data)
        content = replace(content, metadata=rank_metadata(save_id, rank))
        del planner._holdings  # So that a kept planner holds no snapshot.
        with Workers(self._threads) as workers:
            size, trailer = self._writer().write_rank(save_id, rank, content, workers)
        done = torch.futures.Future()
        done.set_result([WriteResult(MetadataIndex(rank_file(save_id, rank)), size, trailer)])
        return done

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        trailers = [result.storage_data for (result,) in results]
        grids, packed_tree = metadata.planner_data
        manifest = Manifest(self._save_id, trailers, grids, packed_tree, self._metadata)
        with Workers(self._threads) as workers:
            self._writer().commit(manifest, self._base_versions, workers)

    def _writer(self) -> RanksWriter:
        """Not kept: this object is pickled for a background process, and a connection cannot be."""
        return RanksWriter(self._place, self._base, self._durable, self._storage_options)
