"""Loads and saves outside the main method: a new process, a warm heap, and a real disk."""

import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.contenders import Contender, Weights, enter, with_hptio
from benchmarks.method import (
    SETTINGS,
    THREADS,
    Trial,
    in_new_process,
    insist,
    median_seconds,
    model_file,
    scratch_folder,
    table,
)

MAPPED = "safetensors, mapped and cloned"
NAMES = ["hptio", "hptio, uncompressed", MAPPED, "safetensors, pread"]


def _speeds(title: str, weights: Weights, columns: dict[str, dict[str, float]]) -> str:
    def cells(name: str, seconds: dict[str, float]) -> list[str]:
        if name not in seconds:
            return ["", ""]
        peer = min(taken for each, taken in seconds.items() if each.startswith("safetensors"))
        return [f"{weights.nbytes / 1e9 / seconds[name]:.2f}", f"{peer / seconds[name]:.2f}"]

    return table(
        title,
        ["", *(cell for what in columns for cell in (f"{what}, GB/s", "vs safetensors"))],
        [
            [name, *(cell for seconds in columns.values() for cell in cells(name, seconds))]
            for name in NAMES
        ],
    )


def _first_load(name: str, load: Callable[[], object], original: Path) -> float:
    torch.set_num_threads(THREADS)
    started = time.perf_counter()
    loaded = load()
    seconds = time.perf_counter() - started
    insist(Weights.read(original).match(loaded), name)
    return seconds


def report_heap(model: str) -> Iterator[str]:
    original = model_file(model)
    weights = Weights.read(original)
    with scratch_folder() as folder:
        contenders = enter(weights, folder, NAMES)
        rounds = [
            {n: in_new_process(_first_load, n, c.load, original) for n, c in contenders.items()}
            for _ in range(SETTINGS.rounds)
        ]
        warm = median_seconds({n: c.loading() for n, c in contenders.items()}, fresh_heap=False)
    first = {name: statistics.median(each[name] for each in rounds) for name in NAMES}
    yield _speeds(f"Loading {model}", weights, {"First load": first, "Warm heap": warm})


def sync(path: Path, *, evict: bool = False) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if evict:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def _synced(contender: Contender) -> Contender:
    """With the promise that hptio makes by default: the file and its name are on the disk."""

    def save() -> None:
        contender.save()
        sync(contender.path)
        sync(contender.path.parent)

    return replace(contender, save=save)


def bytes_from_disk() -> int:
    return int(re.findall(r"\bread_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


def _cold(contender: Contender) -> Trial:
    evict = partial(sync, contender.path, evict=True)
    evict()
    before = bytes_from_disk()
    contender.load()
    if bytes_from_disk() - before < 0.99 * contender.stored_bytes():
        raise SystemExit(f"files in {SETTINGS.disk} stay in memory; name a folder with --disk")
    return replace(contender.loading(), prepare=evict)


def report_disk(model: str) -> Iterator[str]:
    weights = Weights.read(model_file(model))
    with scratch_folder(on_disk=True) as folder:
        contenders = enter(weights, folder, NAMES)
        contenders |= {
            "hptio": with_hptio(weights, folder / "0", durable=True),
            "hptio, uncompressed": with_hptio(weights, folder / "1", durable=True, compress="none"),
            MAPPED: _synced(contenders[MAPPED]),
        }
        saves = median_seconds({n: c.saving() for n, c in contenders.items() if c.times_save})
        loads = median_seconds({name: _cold(each) for name, each in contenders.items()})
    yield _speeds(f"{model} on a disk", weights, {"Cold load": loads, "Synced save": saves})
