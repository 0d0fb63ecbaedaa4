"""Peak memory, each call in a process of its own, where no earlier call has left it buffers."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.contenders import LEVEL_9, Weights
from benchmarks.method import (
    THREADS,
    extra_peak_mebibytes,
    in_new_process,
    insist,
    model_file,
    scratch_folder,
    table,
)
from hptio import load, save

MANY_CPUS = 64


def _pretend(cpus: int) -> None:
    """The threads are real, however few processors there are to run them."""
    os.sched_getaffinity = lambda pid: set(range(cpus))


def _saving(original: Path, path: Path, transposed: bool, cpus: int, options: dict) -> float:
    _pretend(cpus)
    weights = Weights.read(original)
    tensors = {"all": weights.as_matrix().T} if transposed else weights.tensors
    return extra_peak_mebibytes(partial(save, tensors, path, durable=False, **options))[0]


def _loading(original: Path, path: Path, transposed: bool, cpus: int) -> float:
    _pretend(cpus)
    peak, loaded = extra_peak_mebibytes(partial(load, path))
    weights = Weights.read(original)
    if transposed:
        weights = Weights({"all": weights.as_matrix().T.contiguous()})
    insist(weights.match(loaded), "hptio")
    return peak - weights.nbytes / 2**20


def report(model: str) -> Iterator[str]:
    """The peak memory of a save and of a load.

    Each figure is the peak resident size during the one call of a new process, which is told that
    it has so many CPUs.
    """
    original, rows = model_file(model), []
    cases = [
        ("Default", False, {}, THREADS),
        ("As one transposed tensor", True, {}, THREADS),
        ("As one transposed tensor", True, {}, MANY_CPUS),
        ("As one transposed tensor, level 9", True, {"compress": LEVEL_9}, MANY_CPUS),
    ]
    with scratch_folder() as folder:
        job = original, folder / "model.hpt"
        for name, transposed, options, cpus in cases:
            saving = in_new_process(_saving, *job, transposed, cpus, options)
            loading = in_new_process(_loading, *job, transposed, cpus)
            rows.append([name, str(cpus), f"{saving:.0f}", f"{loading:.0f}"])
    yield table(
        f"Peak memory above what the process holds, {model}",
        ["", "CPUs", "Save, MiB", "Load, MiB beyond the result"],
        rows,
    )
