import time
from dataclasses import dataclass
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.ranges import MIB, batches
from hptio.errors import CorruptError, listing
from hptio.formats.opening import open_checkpoint
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.folder import Src, StorageOptions


@dataclass(frozen=True)
class Verified:
    """A checkpoint without damage. Without `checksums`, only its structure could be checked."""

    format: str
    checksums: bool
    tensors: int
    nbytes: int
    seconds: float


def find_damaged(checkpoint: Checkpoint, workers: Workers) -> set[StoredTensor]:
    """Reads and decodes everything."""
    tensors = dict.fromkeys(checkpoint.values())
    workers.expect(sum(tensor.nbytes for tensor in tensors))
    damaged: set[StoredTensor] = set()

    def check(batch: list[tuple[StoredTensor, int, int]], scratch: Scratch) -> None:
        for tensor, start, size in batch:
            try:
                if tensor not in damaged:
                    tensor.view(start, size, scratch)
            except CorruptError:
                damaged.add(tensor)
            workers.advance(size)

    workers.run(check, batches(tensors, MIB))
    return damaged


def verify(
    src: Src,
    *,
    base: Src | None = None,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Verified:
    """Read and decode everything. Raises one `CorruptError` that names every damaged tensor."""
    started = time.perf_counter()
    with (
        open_checkpoint(
            src, base=base, dequantize=True, storage_options=storage_options
        ) as checkpoint,
        Workers(threads, "Verifying" if progress else None) as workers,
    ):
        damaged = find_damaged(checkpoint, workers)
    tensors = set(checkpoint.values())
    if damaged:
        names: list[Any] = [name for name, tensor in checkpoint.items() if tensor in damaged]
        heading = f"{checkpoint._name} is damaged, in {len(damaged)} of its {len(tensors)} tensors"
        raise CorruptError(listing(heading, list(map(repr, names))), names)
    return Verified(
        checkpoint.format,
        checkpoint._checksums,
        len(tensors),
        sum(tensor.nbytes for tensor in tensors),
        time.perf_counter() - started,
    )
