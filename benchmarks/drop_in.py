"""One program, with the library's import and with the drop-in's."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

import ml_dtypes  # noqa: F401  The library finds bfloat16 for NumPy only once this is imported.
import safetensors.numpy
import safetensors.torch
import torch

import hptio
import hptio.safetensors.numpy
import hptio.safetensors.torch
from benchmarks.contenders import Tensors, Weights
from benchmarks.method import Trial, median_seconds, model_file, scratch_folder, table
from hptio import Tensor

COLUMNS = ["safetensors", "drop-in", "drop-in, packed"]


def _loop(package: ModuleType, path: Path, framework: str, backend: str = "mmap") -> Iterator:
    with package.safe_open(path, framework, backend=backend) as file:
        for name in file.keys():  # noqa: SIM118
            yield name, file.get_tensor(name)


def _programs(model: Tensors) -> dict[str, Callable[[ModuleType, Path], dict]]:
    def into_model(package: ModuleType, path: Path) -> Tensors:
        return {name: model[name].copy_(each) for name, each in _loop(package, path, "pt")}

    def owned(package: ModuleType, path: Path) -> Tensors:
        tensors = _loop(package, path, "pt")
        # What is decoded from a packed file is the caller's own already.
        return {name: each.clone() for name, each in tensors} if path.exists() else dict(tensors)

    return {
        "torch `load_file`, values never used": lambda p, path: p.torch.load_file(path),
        "torch loop, cloned where mapped": owned,
        "torch loop, copied into a model": into_model,
        "torch loop, pread": lambda p, path: dict(_loop(p, path, "pt", "pread")),
        "torch `load_file`, pread": lambda p, path: p.torch.load_file(path, backend="pread"),
        "NumPy loop": lambda p, path: dict(_loop(p, path, "np")),
        "NumPy `load_file`": lambda p, path: p.numpy.load_file(path),
    }


def _row(name: str, trials: list[Trial]) -> list[str]:
    named = {f"{name}, {column}": trial for column, trial in zip(COLUMNS, trials, strict=True)}
    theirs, *ours = median_seconds(named).values()
    cells = (cell for each in ours for cell in (f"{1000 * each:.1f}", f"{theirs / each:.2f}"))
    return [name, f"{1000 * theirs:.1f}", *cells]


def report(model: str) -> Iterator[str]:
    """One program with safetensors, with `hptio.safetensors`, and with that on a packed file."""
    weights = Weights.read(model_file(model))
    programs = _programs({name: torch.zeros_like(each) for name, each in weights.tensors.items()})

    def is_right(loaded: dict) -> bool:
        return weights.match({name: Tensor(each).torch() for name, each in loaded.items()})

    def saving(package: ModuleType, path: Path) -> Trial:
        save = partial(package.torch.save_file, weights.tensors, path)
        clear = partial(path.unlink, missing_ok=True)
        return Trial(save, clear, lambda _: is_right(hptio.load(path)))

    with scratch_folder() as folder:
        plain, packed = folder / "plain.safetensors", folder / "packed.safetensors"
        safetensors.torch.save_file(weights.tensors, plain)
        hptio.pack(plain, f"{packed}.hpt")
        cases = [(safetensors, plain), (hptio.safetensors, plain), (hptio.safetensors, packed)]
        rows = [
            _row(name, [Trial(partial(program, *case), check=is_right) for case in cases])
            for name, program in programs.items()
        ]
        saves = [*cases[:2], (hptio.safetensors, folder / "saved.hpt")]
        rows.append(_row("torch `save_file`", [saving(*case) for case in saves]))
    header = ["", "safetensors, ms", "Drop-in, ms", "Speed-up", "Packed, ms", "Speed-up"]
    yield table(f"The drop-in on {model}", header, rows)
