"""Sizes alone, over many models."""

import tempfile
from pathlib import Path

from benchmarks.contenders import Weights, enter
from benchmarks.method import model_file, print_table

NAMES = ["hptio", "hptio, level 9", "ZipNN, in memory", "lmz, file to file", "zstd -3, in memory"]


def report(models: list[str], tmpfs: str) -> None:
    rows = []
    for model in models:
        weights = Weights.read(model_file(model))
        with tempfile.TemporaryDirectory(dir=tmpfs) as folder:
            contenders = enter(weights, Path(folder), NAMES)
            for name, contender in contenders.items():
                if not contender.is_right(contender.load()):
                    raise SystemExit(f"{name} gave a wrong result")
            sizes = [
                f"{100 * each.stored_bytes() / weights.nbytes:.2f}" for each in contenders.values()
            ]
        rows.append([model, str(weights.dtype).removeprefix("torch."), *sizes])
    print_table(
        "Size, per cent of the raw tensors",
        ["", "dtype", "hptio", "hptio, level 9", "ZipNN", "lmz", "zstd -3"],
        rows,
    )
