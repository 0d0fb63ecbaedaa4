import os
from collections.abc import Mapping
from typing import Any

import torch.distributed.checkpoint as dcp

from hptio.compress import Compress
from hptio.distributed.loading import LoadPlanner, StorageReader
from hptio.distributed.saving import SavePlanner, StorageWriter
from hptio.storage.folder import StorageOptions


def _first_failure(error: Any) -> BaseException:
    """torch's wrapper is no `Exception`, so `except OSError` and its like would miss it."""
    rank = min(error.failures)
    failure: BaseException = error.failures[rank][0]
    failure.add_note(f"This happened on rank {rank}.")
    return failure


def save(
    state: Mapping[str, Any],
    folder: str | os.PathLike[str],
    *,
    compress: Compress | str | None = None,
    metadata: Mapping[str, str] | None = None,
    durable: bool = True,
    threads: int | None = None,
    storage_options: StorageOptions = None,
    process_group: Any = None,
) -> None:
    """Save the state of all ranks, each of which must call this.

    The folder's previous checkpoint stays loadable until the new one is complete. A value at the
    top of `state` that has `state_dict` and `load_state_dict` is saved as its state dict.
    """
    writer = StorageWriter(
        folder,
        compress=compress,
        metadata=metadata,
        durable=durable,
        threads=threads,
        storage_options=storage_options,
    )
    try:
        dcp.save(state, storage_writer=writer, planner=SavePlanner(), process_group=process_group)
    except dcp.CheckpointException as error:
        raise _first_failure(error) from error


def load(
    state: dict[str, Any],
    folder: str | os.PathLike[str],
    *,
    verify: bool = True,
    threads: int | None = None,
    storage_options: StorageOptions = None,
    process_group: Any = None,
) -> None:
    """Fill `state` in place, however its tensors are sharded now. Every rank must call this.

    `folder` may also be any other checkpoint that `hptio.open` reads.
    """
    reader = StorageReader(folder, verify=verify, threads=threads, storage_options=storage_options)
    try:
        dcp.load(state, storage_reader=reader, planner=LoadPlanner(), process_group=process_group)
    except dcp.CheckpointException as error:
        raise reader._failure or _first_failure(error) from error
    finally:
        reader._close()
