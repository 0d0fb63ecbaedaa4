"""Sizes of float8 and integer weights, beside the entropy of their bytes, and their speeds."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.contenders import MAPPED, Tensors, Weights, as_bytes, enter
from benchmarks.method import insist, model_file, scratch_folder, table
from benchmarks.speed import compare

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


def quantisable(weights: Weights) -> Tensors:
    """The matrices that every scheme takes."""
    return {name: w for name, w in weights.tensors.items() if w.ndim == 2 and w.shape[1] % 64 == 0}


def _entropy_bytes(tensor: torch.Tensor) -> float:
    counts = np.bincount(as_bytes(tensor))
    counts = counts[counts > 0]
    return -(counts * np.log2(counts / tensor.nbytes)).sum() / 8


def _speeds(weights: Weights) -> list[str]:
    with scratch_folder() as folder:
        ours, theirs = compare(weights, enter(weights, folder, ["hptio", MAPPED])).values()
    pairs = (ours.save, theirs.save), (ours.load, theirs.load)
    return [cell for speed, peer in pairs for cell in (f"{speed:.2f}", f"{speed / peer:.2f}x")]


def report(model: str) -> Iterator[str]:
    """The sizes and speeds of float8 and integer weights, beside the entropy of their bytes."""
    matrices, sizes, speeds = quantisable(Weights.read(model_file(model))), [], []
    for scheme, quantise in SCHEMES.items():
        weights = Weights({name: quantise(matrix) for name, matrix in matrices.items()})
        with scratch_folder() as folder:
            contenders = enter(weights, folder, NAMES)
            for name, contender in contenders.items():
                insist(contender.is_right(contender.load()), name)
            stored = [contender.stored_bytes() for contender in contenders.values()]
        stored.append(sum(map(_entropy_bytes, weights.tensors.values())))
        sizes.append([scheme, *(f"{100 * size / weights.nbytes:.2f}" for size in stored)])
        speeds.append([scheme, *_speeds(weights)])
    halves = Weights({name: matrix.half() for name, matrix in matrices.items()})
    yield table(
        f"The matrices of {model}, quantised: per cent of the raw tensors",
        ["", "hptio", "hptio, level 9", "zstd -3", "Order-0 entropy of each tensor"],
        sizes,
    )
    yield table(
        "Default saves and loads of those matrices, in GB/s",
        ["", "Save", "Over safetensors'", "Load", "Over safetensors'"],
        [*speeds, ["float16", *_speeds(halves)]],
    )
