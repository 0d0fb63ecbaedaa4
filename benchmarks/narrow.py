"""Sizes of float8 and integer weights, beside the entropy of their bytes."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.contenders import Weights, as_bytes, enter
from benchmarks.method import insist, model_file, scratch_folder, table

NAMES = ["hptio", "hptio, level 9", "zstd -3, in memory"]


def _scaled(matrix: torch.Tensor, group: int, largest: int) -> torch.Tensor:
    groups = matrix.float().reshape(-1, group)
    return (groups / groups.abs().amax(1, keepdim=True).clamp(1e-12) * largest).view_as(matrix)


def _int4(matrix: torch.Tensor) -> torch.Tensor:
    codes = (_scaled(matrix, 64, 7).round() + 8).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


SCHEMES = {
    "float8, a scale a tensor": lambda w: _scaled(w, w.numel(), 448).to(torch.float8_e4m3fn),
    "float8, a scale a row": lambda w: _scaled(w, w.shape[1], 448).to(torch.float8_e4m3fn),
    "int8, a scale a row": lambda w: _scaled(w, w.shape[1], 127).round().to(torch.int8),
    "Packed int4, a scale for 64": _int4,
}


def _entropy_bytes(tensor: torch.Tensor) -> float:
    counts = np.bincount(as_bytes(tensor))
    counts = counts[counts > 0]
    return -(counts * np.log2(counts / tensor.nbytes)).sum() / 8


def report(model: str) -> Iterator[str]:
    tensors, rows = Weights.read(model_file(model)).tensors, []
    matrices = {name: w for name, w in tensors.items() if w.ndim == 2 and w.shape[1] % 64 == 0}
    for scheme, quantise in SCHEMES.items():
        weights = Weights({name: quantise(matrix) for name, matrix in matrices.items()})
        with scratch_folder() as folder:
            contenders = enter(weights, folder, NAMES)
            for name, contender in contenders.items():
                insist(contender.is_right(contender.load()), name)
            sizes = [contender.stored_bytes() for contender in contenders.values()]
        sizes.append(sum(map(_entropy_bytes, weights.tensors.values())))
        rows.append([scheme, *(f"{100 * size / weights.nbytes:.2f}" for size in sizes)])
    yield table(
        f"The matrices of {model}, quantised: per cent of the raw tensors",
        ["", "hptio", "hptio, level 9", "zstd -3", "Order-0 entropy of each tensor"],
        rows,
    )
