"""Casts and fused arithmetic, with the result allocated in each call."""

from collections.abc import Iterator

import numpy as np
import torch

import hptio
from benchmarks.contenders import Weights
from benchmarks.method import THREADS, Trial, median_seconds, model_file, table
from hptio import DType, Tensor

ELEMENTS = 32_000_000


def _real_values(model: str) -> tuple[torch.Tensor, torch.Tensor]:
    tensors = Weights.read(model_file(model)).tensors.values()
    values = torch.cat([tensor.reshape(-1).float() for tensor in tensors])
    return values[:ELEMENTS].clone(), values[-ELEMENTS:].clone()


def _row(name: str, ours: Trial, peers: dict[str, Trial]) -> list[str]:
    seconds = median_seconds({"hptio": ours, **peers})
    mine = seconds.pop("hptio")
    compared = ", ".join(f"{taken / mine:.1f}x {peer}" for peer, taken in seconds.items())
    return [name, f"{mine * 1000:.1f}", compared]


def _cast_row(values: torch.Tensor, dtype: DType, saturate: bool = False) -> list[str]:
    cast = hptio.fuse(lambda x: x.astype(dtype, saturate=saturate), threads=THREADS)
    most = torch.finfo(dtype.torch).max if saturate else torch.inf
    expected = values.clamp(-most, most).numpy().astype(dtype.numpy).tobytes()
    peers = {"torch": Trial(lambda: values.to(dtype.torch))}
    if dtype.bits == 8:
        peers["ml_dtypes"] = Trial(lambda: values.numpy().astype(dtype.numpy))
    ours = Trial(lambda: cast(values), check=lambda result: result.tobytes() == expected)
    return _row(f"float32 to {dtype}{', saturating' * saturate}", ours, peers)


def report(model: str) -> Iterator[str]:
    """Casts and fused arithmetic, with the result allocated in each call.

    torch saturates when it casts to `float8_e4m3fn`.
    """
    first, last = _real_values(model)
    rows = [
        _cast_row(first, dtype) for dtype in (DType.bfloat16, DType.float16, DType.float8_e4m3fn)
    ]
    rows += [
        _cast_row(first, DType.float8_e4m3fn, saturate=True),
        _cast_row(first, DType.float8_e5m2),
    ]

    a, b = first.bfloat16(), last.bfloat16()
    blend = hptio.fuse(lambda a, b: 0.7 * a + 0.3 * b, threads=THREADS)
    expected = Tensor((0.7 * a.float() + 0.3 * b.float()).bfloat16()).numpy()
    ours = Trial(lambda: blend(a, b), check=lambda result: np.array_equal(result.numpy(), expected))
    rows.append(
        _row(
            "0.7 * a + 0.3 * b on bfloat16, fused",
            ours,
            {"torch.lerp": Trial(lambda: torch.lerp(a, b, 0.3))},
        )
    )
    yield table(f"{len(first):,} values of {model}", ["", "ms", "Speed"], rows)
