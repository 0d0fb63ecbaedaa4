"""The planners, the writer and the reader for `dcp.save` and `dcp.load`.

torch passes some of their methods' arguments by name.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.tree import Node, dotted, leaves
from hptio.compress import Compress
from hptio.compress.settings import InheritedSettings
from hptio.distributed.reader import LoadReport, RankLoad, unexpected_keys
from hptio.distributed.save_plan import LocalState, SavePlan
from hptio.distributed.writer import RanksWriter, absolute_destination, rank_content
from hptio.errors import Allow, parse_allow
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions, SaveOptions
from hptio.folders.ranks.manifest import Grid, Manifest, new_save_id, rank_file, rank_metadata
from hptio.formats.common.writing import validate_metadata
from hptio.formats.registry import HPT
from hptio.mapping.remap import Rules
from hptio.schema.in_place import has_nothing_to_fill
from hptio.schema.sources import as_base, snapshot_base
from hptio.storage.folder import StorageOptions
from hptio.tensor.frameworks import Decode


def _dcp_metadata(root: Node, planner_data: Any) -> Any:
    """Describe a tree as DCP does. Each tensor is one chunk, since any box of it can be read."""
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


def _completed(result: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return future


@dataclass
class _WriterMeta(StorageMeta):  # type: ignore[misc]
    """What the writer tells the planner. Its class shows that the two go together."""

    compress: InheritedSettings = field(default_factory=InheritedSettings)


class _LocalPlan(NamedTuple):
    """What a rank sends to the coordinator."""

    tree: Any


class _GlobalPlan(NamedTuple):
    """What the planner passes to the writer for the manifest."""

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
        self._allow = parse_allow(allow)

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        if not isinstance(storage_meta, _WriterMeta):
            raise TypeError("this planner needs storage_writer=hptio.distributed.StorageWriter(…)")
        self._local = LocalState(state_dict, storage_meta.compress)

    def create_local_plan(self) -> Any:
        return dcp.SavePlan([], planner_data=_LocalPlan(self._local.tree))

    def create_global_plan(self, all_plans: list[Any]) -> tuple[list[Any], Any]:
        plan = SavePlan([each.planner_data.tree for each in all_plans], self._allow)
        plans = [dcp.SavePlan([], planner_data=tasks) for tasks in plan.tasks]
        return plans, _dcp_metadata(plan.root, _GlobalPlan(plan.grids, plan.packed_tree))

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
        self._compress, self._metadata = (
            HPT.default_compression(compress),
            validate_metadata(metadata),
        )
        self._path = absolute_destination(folder)
        self._options = SaveOptions(
            base=snapshot_base(base, threads),
            durable=durable,
            threads=threads,
            storage_options=storage_options,
        )

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._path = absolute_destination(checkpoint_id or self._path)

    def storage_meta(self) -> Any:
        return _WriterMeta(compress=self._compress)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("use_collectives=False leaves no rank to commit the checkpoint")

    def prepare_local_plan(self, plan: Any) -> Any:
        if not isinstance(plan.planner_data, _LocalPlan):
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
        content = rank_content(planner._local, plan.planner_data)
        content = replace(content, metadata=rank_metadata(save_id, rank))
        del planner._local  # So that a kept planner holds no snapshot.
        size, trailer = self._writer().write_rank(save_id, rank, content)
        return _completed([WriteResult(MetadataIndex(rank_file(save_id, rank)), size, trailer)])

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        trailers = [result.storage_data for (result,) in results]
        grids, packed_tree = metadata.planner_data
        manifest = Manifest(self._save_id, trailers, grids, packed_tree, self._metadata)
        self._writer().commit(manifest, self._base_versions)

    def _writer(self) -> RanksWriter:
        """Make a writer. None is kept, since this object is pickled and a connection cannot be."""
        return RanksWriter(self._path, self._options)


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
        self._load = RankLoad(state_dict, metadata.planner_data, self._options, self._remap)

    def create_local_plan(self) -> Any:
        return dcp.LoadPlan([], planner_data=self._load.summarise())

    def create_global_plan(self, global_plan: list[Any]) -> list[Any]:
        unexpected_keys([plan.planner_data for plan in global_plan], self._options)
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
        self._is_base_in_memory = not (isinstance(base, Checkpoint) or has_nothing_to_fill(base))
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
        return _dcp_metadata(self._checkpoint.root, self._checkpoint)

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        """The checkpoint is open already."""

    def prepare_local_plan(self, plan: Any) -> Any:
        if not isinstance(plan.planner_data, LoadReport):
            raise TypeError(
                "this reader needs planner=hptio.distributed.LoadPlanner(): torch's planners "
                "expect a pickle for whatever is not a tensor"
            )
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def read_data(self, plan: Any, planner: LoadPlanner) -> Any:
        try:
            if planner._remap is not None and self._is_base_in_memory:
                # It may be the state's own memory, which would be overwritten before it is read.
                raise TypeError("with remap, base must be a checkpoint, and not tensors in memory")
            planner._load.read(self._options)
            planner._load.assign()
        finally:
            del planner._load
            self._close()
        return _completed(None)
