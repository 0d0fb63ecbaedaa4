"""How long `save_async` holds up training, and the memory that `load_into` needs."""

from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

import safetensors.torch
import torch

import hptio
from benchmarks.conditions import UNDECODED, fill_undecoded
from benchmarks.contenders import Tensors, Weights, as_bytes
from benchmarks.method import (
    THREADS,
    Trial,
    extra_peak_mebibytes,
    median_seconds,
    model_file,
    scratch_folder,
    table,
)


def _are_equal(found: Tensors, expected: Tensors) -> bool:
    return all((as_bytes(found[name]) == as_bytes(expected[name])).all() for name in expected)


def _blocking(model: str, tensors: Tensors, path: Path) -> str:
    pending: list[Future[None]] = []

    def wait() -> None:
        while pending:
            pending.pop().result()

    def is_saved(_: object) -> bool:
        wait()
        return _are_equal(hptio.load(path), tensors)

    trials = {
        "clone of every tensor": Trial(lambda: [tensor.clone() for tensor in tensors.values()]),
        "NumPy copy, one thread": Trial(lambda: [as_bytes(t).copy() for t in tensors.values()]),
        "save_async": Trial(
            lambda: pending.append(hptio.save_async(tensors, path, threads=THREADS)), wait, is_saved
        ),
    }
    seconds = median_seconds(trials)
    plain = min(taken for name, taken in seconds.items() if name != "save_async")
    rows = [[name, f"{each * 1000:.1f}", f"{each / plain:.2f}x"] for name, each in seconds.items()]
    return table(f"Time blocked, {model}", ["", "ms", "Of the faster plain copy"], rows)


def _loading(model: str, weights: Weights, path: Path) -> str:
    original = model_file(model)
    target = {name: torch.zeros_like(tensor) for name, tensor in weights.tensors.items()}

    def copy_in(loaded: Tensors) -> None:
        for name, tensor in loaded.items():
            target[name].copy_(tensor)

    def clear() -> None:
        for tensor in target.values():
            tensor.zero_()

    calls = {
        "load_into, .hpt": lambda: hptio.load_into(target, path, threads=THREADS),
        "load_into, safetensors": lambda: hptio.load_into(target, original, threads=THREADS),
        "hptio.load, then copy_": lambda: copy_in(hptio.load(path, threads=THREADS)),
        "safetensors load_file, then copy_": lambda: copy_in(safetensors.torch.load_file(original)),
    }
    trials = {
        name: Trial(call, clear, lambda _: _are_equal(target, weights.tensors))
        for name, call in calls.items()
    }
    buffers = [as_bytes(tensor) for tensor in target.values()]
    calls[UNDECODED] = lambda: fill_undecoded(path, buffers)
    seconds = median_seconds({**trials, UNDECODED: Trial(calls[UNDECODED], clear)})
    return table(
        f"Filling {weights.nbytes / 2**20:.0f} MiB of existing tensors, {model}",
        ["", "ms", "Extra peak MiB, with mapped pages"],
        [
            [name, f"{seconds[name] * 1000:.1f}", f"{extra_peak_mebibytes(call)[0]:.1f}"]
            for name, call in calls.items()
        ],
    )


def report(model: str) -> Iterator[str]:
    """How long `save_async` holds up training, and the memory that `load_into` needs."""
    weights = Weights.read(model_file(model))
    with scratch_folder() as folder:
        yield _blocking(model, weights.tensors, folder / "model.hpt")
        yield _loading(model, weights, folder / "model.hpt")
