"""How long `save_async` holds up training, and the memory that `load_into` needs."""

import re
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import safetensors.torch
import torch

import hptio
from benchmarks.contenders import Tensors, Weights, as_bytes
from benchmarks.method import THREADS, Trial, median_seconds, model_file, print_table, trim_heap


def _are_equal(found: Tensors, expected: Tensors) -> bool:
    return all((as_bytes(found[name]) == as_bytes(expected[name])).all() for name in expected)


def _report_blocking(model: str, tensors: Tensors, path: Path) -> None:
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
    print_table(f"Time blocked, {model}", ["", "ms", "Of the faster plain copy"], rows)


def _peak_mebibytes() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _extra_peak_mebibytes(call: Callable[[], object]) -> float:
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before = _peak_mebibytes()
    call()
    return _peak_mebibytes() - before


def _report_loading(model: str, weights: Weights, path: Path) -> None:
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
    seconds = median_seconds(
        {
            name: Trial(call, clear, lambda _: _are_equal(target, weights.tensors))
            for name, call in calls.items()
        }
    )
    print_table(
        f"Filling {weights.nbytes / 2**20:.0f} MiB of existing tensors, {model}",
        ["", "ms", "Extra peak MiB, with mapped pages"],
        [
            [name, f"{seconds[name] * 1000:.1f}", f"{_extra_peak_mebibytes(call):.1f}"]
            for name, call in calls.items()
        ],
    )


def report(model: str, tmpfs: str = "/dev/shm") -> None:
    weights = Weights.read(model_file(model))
    with tempfile.TemporaryDirectory(dir=tmpfs) as folder:
        path = Path(folder, "model.hpt")
        _report_blocking(model, weights.tensors, path)
        _report_loading(model, weights, path)
