"""Loads outside the main method: a new process, a warm heap, and huge pages for everyone."""

import ctypes
import os
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.contenders import MAPPED, Weights, enter
from benchmarks.method import (
    SETTINGS,
    THREADS,
    Settings,
    Trial,
    in_new_process,
    insist,
    median_seconds,
    model_file,
    scratch_folder,
    table,
)
from benchmarks.raw import BUFFERED, huge_pages

PEERS = [MAPPED, "safetensors, pread"]
NAMES = ["hptio", "hptio, uncompressed", *PEERS, BUFFERED]
UNDECODED = "hptio's file, not decoded"


def fill_undecoded(path: Path, buffers: list[np.ndarray]) -> None:
    """Do what no load from memory is spared: copy the file out, and write all of `buffers`."""
    step = 2 << 20
    parts = [each[at : at + step] for each in buffers for at in range(0, len(each), step)]
    share = path.stat().st_size / sum(map(len, parts))

    def fill(some: list[np.ndarray], at: int) -> None:
        staging = huge_pages(step)
        for part in some:
            at += os.preadv(file.fileno(), [staging[: int(len(part) * share) // 4096 * 4096]], at)
            ctypes.memset(part.ctypes.data, 1, len(part))

    shares = [parts[k::THREADS] for k in range(THREADS)]
    starts = [k * path.stat().st_size // THREADS // 4096 * 4096 for k in range(THREADS)]
    with path.open("rb") as file, ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(fill, shares, starts))


def speeds(
    title: str,
    weights: Weights,
    columns: dict[str, dict[str, float]],
    yardsticks: dict[str, list[str]],
) -> str:
    """`columns` are seconds by contender. Of each yardstick's contenders, the fastest counts."""

    def cells(name: str, seconds: dict[str, float]) -> list[str]:
        if name not in seconds:
            return [""] * (1 + len(yardsticks))
        best = (min(seconds[n] for n in names if n in seconds) for names in yardsticks.values())
        return [f"{each / seconds[name]:.2f}" for each in (weights.nbytes / 1e9, *best)]

    ratios = [f"vs {yardstick}" for yardstick in yardsticks]
    return table(
        title,
        ["", *(cell for what in columns for cell in (f"{what}, GB/s", *ratios))],
        [
            [name, *(cell for seconds in columns.values() for cell in cells(name, seconds))]
            for name in max(columns.values(), key=len)
        ],
    )


def _first_load(name: str, load: Callable[[], object], original: Path) -> float:
    torch.set_num_threads(THREADS)
    started = time.perf_counter()
    loaded = load()
    seconds = time.perf_counter() - started
    weights = Weights.read(original)
    insist((weights.match_joined if name == BUFFERED else weights.match)(loaded), name)
    return seconds


def _later_loads(original: Path, settings: Settings, fresh_heap: bool) -> dict[str, float]:
    vars(SETTINGS).update(vars(settings))
    torch.set_num_threads(THREADS)
    with scratch_folder() as folder:
        weights = Weights.read(original)
        contenders = enter(weights, folder, NAMES)
        trials = {name: each.loading() for name, each in contenders.items()}

        def undecoded() -> np.ndarray:
            memory = np.asarray(huge_pages(weights.nbytes))
            fill_undecoded(contenders["hptio"].path, [memory])
            return memory

        trials[UNDECODED] = Trial(undecoded)
        return median_seconds(trials, fresh_heap=fresh_heap)


def report_heap(model: str) -> str:
    """Loads in a new process, on a warm heap, and with huge pages for every contender.

    The first load is timed once in each of 3 new processes, after their imports. For the warm heap,
    `malloc_trim` is left out, so an allocator may hand back pages that it has touched before. The
    last columns set `GLIBC_TUNABLES=glibc.malloc.hugetlb=1`. All of these columns vary by a factor
    of two or more between runs.
    """
    original = model_file(model)
    weights = Weights.read(original)
    with scratch_folder() as folder:
        contenders = enter(weights, folder, NAMES)
        rounds = [
            {n: in_new_process(_first_load, n, c.load, original) for n, c in contenders.items()}
            for _ in range(SETTINGS.rounds)
        ]
    columns = {
        "First load": {name: statistics.median(each[name] for each in rounds) for name in NAMES},
        "Warm heap": _later_loads(original, SETTINGS, fresh_heap=False),
    }
    with patch.dict(os.environ, GLIBC_TUNABLES="glibc.malloc.hugetlb=1"):
        columns["Huge pages for all"] = in_new_process(_later_loads, original, SETTINGS, True)
    return speeds(f"Loading {model}", weights, columns, {"safetensors": PEERS})


def sync(path: Path, *, evict: bool = False) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if evict:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def bytes_from_disk() -> int:
    return int(re.findall(r"\bread_bytes: (\d+)", Path("/proc/self/io").read_text())[0])
