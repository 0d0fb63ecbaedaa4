"""Checkpoints whose cost lies in the call and in each tensor, and not in their bytes."""

import fcntl
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import hptio
import hptio.safetensors.numpy
from benchmarks.method import SETTINGS, THREADS, Trial, median_seconds, scratch_folder, table
from hptio.runtime import _core

Arrays = dict[str, np.ndarray]
_ROOM = memoryview(bytearray(1 << 20))


@dataclass
class _Record:
    weight: np.ndarray
    bias: np.ndarray
    step: int


@dataclass
class _Records:
    layers: list[_Record]


def _arrays(count: int, shape: tuple[int, ...]) -> Arrays:
    random = np.random.default_rng(0)
    return {f"layers.{n}.weight": random.standard_normal(shape, np.float32) for n in range(count)}


def _are_equal(expected: Arrays, found: Any) -> bool:
    return found.keys() == expected.keys() and all(
        np.array_equal(found[name], array) for name, array in expected.items()
    )


def _one_by_one(safe_open: Callable[..., Any], path: Path) -> Arrays:
    with safe_open(path, "np") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _bare_save(arrays: Arrays, path: Path) -> None:
    """The codec and the system calls that an atomic, guarded save needs. It writes no index."""
    folder, lock = str(path.parent), f"{path.parent}/lock"
    jobs = [(each.data.cast("B"), b"", 0, (4, 7, False, 16, 2)) for each in arrays.values()]
    size = _core.encode_ranges(jobs, 1 << 20, _ROOM)[0]
    os.listdir(folder)  # For what dead writers left.
    file = os.open(folder, os.O_TMPFILE | os.O_RDWR)
    fcntl.flock(file, fcntl.LOCK_EX)
    os.write(file, _ROOM[:size])
    held = os.open(lock, os.O_CREAT | os.O_EXCL | os.O_RDWR)
    os.fchmod(held, 0o666)
    fcntl.flock(held, fcntl.LOCK_EX)
    os.path.samestat(os.fstat(held), os.stat(lock))
    parts = os.path.realpath(folder).split("/")
    journals = ["/".join([*parts[:depth], "journal"]) for depth in range(2, len(parts) + 1)]
    for name in (*journals, path, f"{path}.hpt", f"{folder}/manifest"):
        os.access(name, os.F_OK)
    os.link(f"/proc/self/fd/{file}", f"{folder}/new", src_dir_fd=file)
    os.replace(f"{folder}/new", path)
    os.unlink(lock)
    os.close(held)
    os.close(file)


def _row(name: str, ours: Trial, theirs: Trial, repeats: int = 1) -> list[str]:
    """A trial is so many calls, each on the paths of its own number."""

    def repeated(trial: Trial) -> Trial:
        def call() -> object:
            for number in range(1, repeats):
                trial.call(number)
            return trial.call(0)

        return Trial(call, trial.prepare, trial.check)

    seconds = median_seconds({"ours": repeated(ours), "theirs": repeated(theirs)})
    times = (f"{1000 * each / repeats:.{2 if repeats > 1 else 0}f}" for each in seconds.values())
    return [name, *times, f"{seconds['theirs'] / seconds['ours']:.2f}"]


def _rows(title: str, arrays: Arrays, folder: Path, repeats: int) -> Iterator[list[str]]:
    def path(suffix: str, number: int) -> Path:
        return folder / str(number) / f"weights.{suffix}"

    def clear(suffix: str) -> None:
        for number in range(repeats):
            path(suffix, number).parent.mkdir(exist_ok=True)
            path(suffix, number).unlink(missing_ok=True)

    def saving(save: Callable[..., object], suffix: str, is_new: bool = True) -> Trial:
        paths = [path(suffix, number) for number in range(repeats)]
        return Trial(lambda n: save(arrays, paths[n]), lambda: is_new and clear(suffix))

    def loading(load: Callable[[Path], object], suffix: str) -> Trial:
        paths = [path(suffix, number) for number in range(repeats)]
        return Trial(lambda n: load(paths[n]), check=partial(_are_equal, arrays))

    library, drop_in, st = safetensors.numpy, hptio.safetensors.numpy, "safetensors"
    save = partial(hptio.save, durable=False, threads=THREADS)
    load = partial(hptio.load, threads=THREADS)
    loops = (partial(_one_by_one, each.safe_open) for each in (hptio.safetensors, safetensors))
    jobs = {
        "`save`": (saving(save, "hpt"), saving(library.save_file, st)),
        "`save` over a file": (saving(save, "hpt", False), saving(library.save_file, st, False)),
        "`load`": (loading(load, "hpt"), loading(library.load_file, st)),
        "Drop-in `save_file`": (saving(drop_in.save_file, st), saving(library.save_file, st)),
        "Drop-in `load_file`": (loading(drop_in.load_file, st), loading(library.load_file, st)),
        "`get_tensor` loop, `.hpt`": (loading(next(loops), "hpt"), loading(next(loops), st)),
    }
    if repeats > 1:
        jobs["Codec and system calls of a `save`"] = saving(_bare_save, "bare"), jobs["`save`"][1]
    for name, (ours, theirs) in jobs.items():
        yield _row(f"{title}: {name}", ours, theirs, repeats)


def _typed_rows(count: int, folder: Path) -> Iterator[list[str]]:
    """safetensors has no records, so it gets their tensors alone."""
    weights = list(_arrays(2 * count, (4,)).values())
    records = _Records([_Record(weights[2 * n], weights[2 * n + 1], n) for n in range(count)])
    arrays = {
        f"layers.{n}.{name}": getattr(record, name)
        for n, record in enumerate(records.layers)
        for name in ("weight", "bias")
    }
    ours, theirs = folder / "records.hpt", folder / "records.safetensors"
    yield _row(
        f"{count:,} records: `save`",
        Trial(lambda _: hptio.save(records, ours, durable=False, threads=THREADS)),
        Trial(lambda _: safetensors.numpy.save_file(arrays, theirs)),
    )
    yield _row(
        f"{count:,} records: `load` as a class",
        Trial(
            lambda _: hptio.load(ours, _Records, threads=THREADS),
            check=lambda found: np.array_equal(found.layers[-1].bias, weights[-1]),
        ),
        Trial(lambda _: safetensors.numpy.load_file(theirs)),
    )


def report(count: int) -> Iterator[str]:
    """Checkpoints whose cost lies in the call and in each tensor.

    Saves have `durable=False`. A time for 10 tensors is the mean of 100 calls, each in a folder of
    its own. A speed is safetensors' time over hptio's. The row of the codec and the system calls is
    the limit for a compressed, atomic and guarded save: it writes no index.
    """
    with scratch_folder() as folder:
        rows = [
            *_rows("10 of 1 KB", _arrays(10, (16, 16)), folder, 20 * SETTINGS.calls),
            *_rows(f"{count:,} of 8 KB", _arrays(count, (32, 64)), folder, 1),
            *_typed_rows(count // 4, folder),
        ]
    yield table("Small float32 tensors", ["", "hptio, ms", "safetensors, ms", "Speed"], rows)
