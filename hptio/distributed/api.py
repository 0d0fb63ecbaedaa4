import os
from collections.abc import Mapping
from typing import Any

import torch.distributed.checkpoint as dcp

from hptio.compress import Compress
from hptio.distributed.loading import LoadPlanner, StorageReader
from hptio.distributed.saving import SavePlanner, StorageWriter
from hptio.errors import Allow
from hptio.mapping.remap import Rules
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
    base: Any = None,
    compress: Compress | str | None = None,
    metadata: Mapping[str, str] | None = None,
    allow: Allow = (),
    durable: bool = True,
    threads: int | None = None,
    storage_options: StorageOptions = None,
    process_group: Any = None,
) -> None:
    """Save the state of all ranks, each of which must call this.

    The folder's previous checkpoint stays loadable until the new one is complete.

    Args:
        state: A value at its top that has `state_dict` and `load_state_dict` is saved as the first.
        folder: A path that the ranks share, or a URL.
        base: As for `hptio.save`, and the same on every rank. Each piece is a delta over its place
            in a whole tensor of the base, and a rank reads little more of the base than that.
        compress: As for `hptio.save`.
        metadata: As for `hptio.save`.
        allow: "drop" keeps the lowest rank's values of unsharded tensors that differ between ranks,
            such as the running statistics of batch norms under DDP.
        durable: As for `hptio.save`.
        threads: How many to use. By default one for each core.
        storage_options: For the file system of a URL.
        process_group: The ranks that take part. By default all.

    Raises:
        SchemaError: On all ranks, if a value cannot be saved or the ranks contradict each other.

    Example:
        >>> import torch
        >>> import hptio.distributed
        >>> hptio.distributed.save({"w": torch.ones(2), "step": 7}, "latest")
        >>> hptio.load("latest")["step"]
        7
    """
    writer = StorageWriter(
        folder,
        base=base,
        compress=compress,
        metadata=metadata,
        durable=durable,
        threads=threads,
        storage_options=storage_options,
    )
    try:
        dcp.save(
            state,
            storage_writer=writer,
            planner=SavePlanner(allow=allow),
            process_group=process_group,
        )
    except dcp.CheckpointException as error:
        raise _first_failure(error) from error


def load(
    state: dict[str, Any],
    folder: str | os.PathLike[str],
    *,
    base: Any = None,
    remap: Rules | None = None,
    allow: Allow = (),
    verify: bool = True,
    threads: int | None = None,
    storage_options: StorageOptions = None,
    process_group: Any = None,
) -> None:
    """Fill `state` in place, however its tensors are sharded now. Every rank must call this.

    Args:
        state: Only the keys at its top are loaded.
        folder: What `save` wrote, or any other checkpoint that `hptio.open` reads.
        base: Stands in for the base that the checkpoint records, as for `hptio.load`.
        remap: A `Remap`, or the path of one, from its names to the state's dotted ones. Each rank
            reads only what its shards need.
        allow: As for `hptio.load`. "drop" also passes over tensors that the state of no rank has.
        verify: Whether to check the checksums.
        threads: How many to use. By default one for each core.
        storage_options: For the file system of a URL.
        process_group: The ranks that take part. By default all.

    Raises:
        SchemaError: On all ranks and before anything is changed, if a state does not fit.
            An overflow is found later, as the values are read.
        CorruptError: If the checkpoint is damaged.

    Example:
        >>> import torch
        >>> import hptio.distributed
        >>> hptio.distributed.save({"w": torch.ones(2)}, "latest")
        >>> hptio.distributed.load(state := {"w": torch.zeros(2)}, "latest")
        >>> state
        {'w': tensor([1., 1.])}
    """
    reader = StorageReader(
        folder, base=base, verify=verify, threads=threads, storage_options=storage_options
    )
    try:
        dcp.load(
            state,
            storage_reader=reader,
            planner=LoadPlanner(allow=allow, remap=remap),
            process_group=process_group,
        )
    except dcp.CheckpointException as error:
        raise reader._failure or _first_failure(error) from error
    finally:
        reader._close()
