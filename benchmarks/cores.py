"""Saving and loading in host memory, on more and more threads: `python -m benchmarks.cores`."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch

import hptio
from benchmarks.drawn import MEDIUM, Tensors, are_equal
from benchmarks.method import Trial, insist, median_seconds, scratch_folder, table
from hptio.runtime.machine import usable_cpus


def _write_raw(tensors: Tensors, path: Path, threads: int) -> None:
    """What the system charges for one file, with no format and no checksum."""
    parts = [each.view(torch.uint8).numpy() for each in tensors.values()]
    starts = accumulate((each.nbytes for each in parts), initial=0)
    with open(path, "wb") as file, ThreadPoolExecutor(threads) as pool:
        written = sum(pool.map(partial(os.pwrite, file.fileno()), parts, starts))
    insist(written == sum(each.nbytes for each in parts), "the raw write")


def report(tensors: Tensors, title: str) -> Iterator[str]:
    nbytes = sum(each.nbytes for each in tensors.values())
    counts = sorted({min(1 << n, usable_cpus()) for n in range(usable_cpus().bit_length() + 1)})
    rows = []
    with scratch_folder() as folder:
        path, check = folder / "model.hpt", partial(are_equal, tensors)
        save, remove = partial(hptio.save, tensors, path, durable=False), partial(path.unlink, True)
        saves = {str(n): Trial(partial(save, threads=n), remove, is_slow=True) for n in counts}
        load = partial(hptio.load, path)
        loads = {str(n): Trial(partial(load, threads=n), check=check, is_slow=True) for n in counts}
        write = partial(_write_raw, tensors, path)
        writes = {str(n): Trial(partial(write, n), remove, is_slow=True) for n in counts}
        for name, trials in ("Save", saves), ("Load", loads), ("Writing the raw bytes", writes):
            seconds = median_seconds(trials).values()
            rows.append([name, *(f"{nbytes / each / 1e9:.1f}" for each in seconds)])
    yield table(
        f"{title}: {nbytes / 1e9:.1f} GB in host memory, GB/s by threads",
        ["", *map(str, counts)],
        rows,
    )


if __name__ == "__main__":
    print(*report(MEDIUM.drawn(torch.device("cpu")), MEDIUM.name), sep="\n\n")
