"""Saving and loading in host memory, on more and more threads: `python -m benchmarks.cores`."""

from collections.abc import Iterator
from functools import partial

import torch

import hptio
from benchmarks.drawn import MEDIUM, Tensors, are_equal
from benchmarks.method import Trial, median_seconds, scratch_folder, table
from hptio.runtime.machine import usable_cpus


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
        for name, trials in ("Save", saves), ("Load", loads):
            seconds = median_seconds(trials).values()
            rows.append([name, *(f"{nbytes / each / 1e9:.1f}" for each in seconds)])
    yield table(
        f"{title}: {nbytes / 1e9:.1f} GB in host memory, GB/s by threads",
        ["", *map(str, counts)],
        rows,
    )


if __name__ == "__main__":
    print(*report(MEDIUM.drawn(torch.device("cpu")), MEDIUM.name), sep="\n\n")
