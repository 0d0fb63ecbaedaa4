"""`save` and `load`, which every rank of a job calls."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from hptio.checkpoint.checkpoint import LoadedBase
from hptio.compress import Compress
from hptio.distributed.ranks import Ranks
from hptio.distributed.reader import RankLoad, unexpected_keys
from hptio.distributed.writer import RankSave, absolute_destination
from hptio.errors import Allow
from hptio.folders.options import LoadOptions, SaveOptions
from hptio.mapping.remap import Rules
from hptio.schema.in_place import Unmatched, has_nothing_to_fill, refuse_source_in_memory
from hptio.schema.sources import as_base, open_source, snapshot_base
from hptio.storage.folder import Src, StorageOptions
from hptio.tensor.frameworks import Decode


def save(
    state: Any,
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
        state: What `hptio.save` takes. Its tensors may be sharded.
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
    options = SaveOptions(
        base=as_base(base),
        compress=compress,
        metadata=metadata,
        allow=allow,
        durable=durable,
        threads=threads,
        storage_options=storage_options,
    )
    rank_save = RankSave(Ranks(process_group), state, absolute_destination(folder), options)
    rank_save.write(rank_save.take())


def load(
    state: Any,
    folder: Src | Mapping[Any, Any],
    *,
    remap: Rules | None = None,
    strict: bool = True,
    allow: Allow = (),
    device: Any = "cpu",
    base: Any = None,
    direct: bool | None = None,
    decode: Decode = "auto",
    verify: bool = True,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
    process_group: Any = None,
) -> Unmatched:
    """Fill `state` in place, however its tensors are sharded now. Every rank must call this.

    Args:
        state: A module, or a tree of tensors, modules and optimizers. Of a checkpoint's top, a
            dict takes only its own keys.
        folder: What `save` wrote, or any other source of `hptio.load_into`.
        remap: A `Remap`, or the path of one, from its names to the state's dotted ones. Each rank
            reads only what its shards need.
        strict: Whether to refuse names that only the state has, and tensors that no rank takes.
        allow: As for `hptio.load`. "drop" also passes over tensors that no rank takes.
        device: Where unsharded tensors on the meta device get their memory.
        base: Stands in for the base that the checkpoint records, as for `hptio.load`. With `remap`,
            one in memory is copied first.
        direct: As for `hptio.load`.
        decode: As for `hptio.load`.
        verify: Whether to check the checksums.
        threads: How many to use. By default one for each core.
        progress: Whether to draw a bar, if standard error is a terminal.
        storage_options: For the file system of a URL.
        process_group: The ranks that take part. By default all.

    Returns:
        This rank's `missing_keys`, and the `unexpected_keys` that no rank has.

    Raises:
        SchemaError: On all ranks and before anything is changed, if a state does not fit.
            An overflow is found later, as the values are read.
        CorruptError: If the checkpoint is damaged.

    Example:
        >>> import torch
        >>> import hptio.distributed
        >>> hptio.distributed.save({"w": torch.ones(2)}, "latest")
        >>> _ = hptio.distributed.load(state := {"w": torch.zeros(2)}, "latest")
        >>> state
        {'w': tensor([1., 1.])}
    """
    refuse_source_in_memory(folder)
    if remap is not None and not (isinstance(base, LoadedBase) or has_nothing_to_fill(base)):
        # It may be the state's own memory, which a remap would overwrite before it is read.
        base = snapshot_base(base, threads)
    options = LoadOptions(
        strict=strict,
        allow=allow,
        device=device,
        base=as_base(base),
        direct=direct,
        decode=decode,
        verify=verify,
        threads=threads,
        progress=progress,
        storage_options=storage_options,
        lazy=True,
    )
    ranks = Ranks(process_group)
    with ExitStack() as opened:
        checkpoint = ranks.on_each(lambda: opened.enter_context(open_source(folder, options)))
        rank_load = ranks.on_each(lambda: RankLoad(state, checkpoint, options, remap))
        unexpected = ranks.agree(
            rank_load.summarise, lambda reports: unexpected_keys(reports, options)
        )
        ranks.on_each(lambda: rank_load.read(options))
        ranks.on_each(rank_load.assign)
    return Unmatched(rank_load.missing, unexpected)
