"""Checkpoints of gigabytes, and of very many tensors."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import safetensors
import torch

import hptio
from benchmarks.contenders import Weights, enter, with_hptio
from benchmarks.method import Trial, median_seconds, model_file, scratch_folder, table


def _seconds(trials: dict[str, Trial]) -> dict[str, float]:
    return median_seconds({name: replace(trial, is_slow=True) for name, trial in trials.items()})


def _growth_row(original: Weights, copies: int) -> list[str]:
    weights = original.copies(copies)
    with scratch_folder() as folder:
        ours = with_hptio(weights, folder / "model.hpt")
        seconds = _seconds({"save": ours.saving(), "load": ours.loading()})
    gigabytes = weights.nbytes / 1e9
    cells = (f"{cell:.2f}" for taken in seconds.values() for cell in (taken, gigabytes / taken))
    return [f"{gigabytes:.2f} GB", *cells]


def report_growth(model: str, most_bytes: float) -> Iterator[str]:
    """Checkpoints of gigabytes. A turn is 2 calls, and the second counts."""
    original = Weights.read(model_file(model))
    copies = {-int(-most_bytes * share // original.nbytes) for share in (1 / 16, 1 / 4, 1 / 2, 1)}
    yield table(
        f"Copies of {model} in one checkpoint",
        ["", "Save, s", "GB/s", "Load, s", "GB/s"],
        [_growth_row(original, each) for each in sorted(copies)],
    )


def _names_by_hptio(path: Path) -> list[str]:
    with hptio.open(path) as checkpoint:
        return list(checkpoint)


def _names_by_safetensors(path: Path) -> list[str]:
    with safetensors.safe_open(path, "pt") as file:
        return file.keys()


def report_many(count: int) -> Iterator[str]:
    """A checkpoint of very many tensors. A turn is 2 calls, and the second counts.

    The tensors are torch's. safetensors handles NumPy arrays faster.
    """
    values = torch.randn(count, 64, generator=torch.Generator().manual_seed(0))
    weights = Weights({f"layers.{n}.weight": row.clone() for n, row in enumerate(values)})
    names = ["hptio", "safetensors, mapped and cloned", "safetensors, pread"]
    with scratch_folder() as folder:
        contenders = enter(weights, folder, names)
        opening = {
            name: Trial(
                lambda list_names=list_names, name=name: list_names(contenders[name].path),
                check=lambda found: sorted(found) == sorted(weights.tensors),
            )
            for name, list_names in [(names[0], _names_by_hptio), (names[1], _names_by_safetensors)]
        }
        columns = [
            _seconds(trials)
            for trials in (
                {name: c.saving() for name, c in contenders.items() if c.times_save},
                {name: c.loading() for name, c in contenders.items()},
                opening,
            )
        ]
    yield table(
        f"{count:,} tensors of 64 float32 values",
        ["", "Save, s", "Load, s", "Open and list the names, s"],
        [[n, *(f"{each[n]:.2f}" if n in each else "" for each in columns)] for n in names],
    )
