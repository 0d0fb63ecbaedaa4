"""Peak memory, each call in a process of its own, where no earlier call has left it buffers."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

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

MANY_THREADS = 64


def _saving(original: Path, path: Path, transposed: bool, options: dict) -> float:
    tensors = Weights.read(original).tensors
    if transposed:
        tensors = {"all": _as_matrix(tensors).T}
    return extra_peak_mebibytes(partial(save, tensors, path, durable=False, **options))[0]


def _loading(original: Path, path: Path, transposed: bool, threads: int) -> float:
    peak, loaded = extra_peak_mebibytes(partial(load, path, threads=threads))
    weights = Weights.read(original)
    if transposed:
        weights = Weights({"all": _as_matrix(weights.tensors).T.contiguous()})
    insist(weights.match(loaded), "hptio")
    return peak - weights.nbytes / 2**20


def _as_matrix(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    dtype = Weights(tensors).dtype
    values = torch.cat([tensor.reshape(-1).to(dtype) for tensor in tensors.values()])
    return values[: len(values) // 8192 * 8192].view(-1, 8192)


def report(model: str) -> Iterator[str]:
    original, rows = model_file(model), []
    cases = [
        ("Default", False, None, THREADS),
        ("Level 9", False, LEVEL_9, THREADS),
        ("As one transposed tensor", True, None, THREADS),
        ("Default", False, None, MANY_THREADS),
        ("As one transposed tensor, level 9", True, LEVEL_9, MANY_THREADS),
    ]
    with scratch_folder() as folder:
        job = original, folder / "model.hpt"
        for name, transposed, compress, threads in cases:
            options = {"compress": compress, "threads": threads}
            saving = in_new_process(_saving, *job, transposed, options)
            loading = in_new_process(_loading, *job, transposed, threads)
            rows.append([name, str(threads), f"{saving:.0f}", f"{loading:.0f}"])
    yield table(
        f"Peak memory above what the process holds, {model}",
        ["", "Threads", "Save, MiB", "Load, MiB beyond the result"],
        rows,
    )
