"""Single operations beside torch's, on large and on small inputs."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

import torch

from benchmarks.method import THREADS, Trial, median_seconds, table
from hptio import Tensor, ops

_UNARY = ["exp", "tanh", "erf", "sin", "cos", "sum", "max"]

#: The name of a function in both `hptio.ops` and `torch`, and its operands.
Job = tuple[str, tuple[Any, ...]]


def _jobs(side: int) -> dict[str, Job]:
    a, b = torch.randn((2, side, side), generator=torch.Generator().manual_seed(0))
    positive, half = a.abs(), a.bfloat16()
    return {
        "add": ("add", (a, b)),
        "add of a transpose": ("add", (a, b.T)),
        "int8 times a column": ("multiply", ((a * 20).to(torch.int8), b[:, :1].clone())),
        "less": ("less", (a, b)),
        "where": ("where", (a < b, a, b)),
        "remainder": ("remainder", (a, b)),
        "hypot": ("hypot", (a, b)),
        "pow": ("pow", (positive, b)),
        "pow, to 1.7": ("pow", (positive, 1.7)),
        "pow, to 2": ("pow", (a, 2)),
        **{name: (name, (positive,)) for name in ("sqrt", "log", "log1p")},
        **{name: (name, (a,)) for name in _UNARY},
        **{f"{name} of bfloat16": (name, (half,)) for name in ("tanh", "sum", "max")},
    }


def _repeated(function: Callable[..., Any], operands: list[Any], calls: int) -> Any:
    for _ in repeat(None, calls):
        result = function(*operands)
    return result


def _cells(name: str, operands: tuple[Any, ...], calls: int) -> tuple[float, str]:
    """Our seconds for one call, and torch's time over ours."""
    expected = getattr(torch, name)(*operands)
    tolerance = 2**-7 if expected.dtype is torch.bfloat16 else 1e-4
    ours = [Tensor(each) if torch.is_tensor(each) else each for each in operands]
    seconds = median_seconds(
        {
            "hptio": Trial(
                partial(_repeated, getattr(ops, name), ours, calls),
                check=lambda result: torch.allclose(result.torch(), expected, tolerance, 1e-6),
            ),
            "torch": Trial(partial(_repeated, getattr(torch, name), list(operands), calls)),
        },
        fresh_heap=calls == 1,
    )
    return seconds["hptio"] / calls, f"{seconds['torch'] / seconds['hptio']:.2f}"


def _rows(side: int) -> Iterator[list[str]]:
    small = _jobs(8)
    for label, job in _jobs(side).items():
        (long, on_large), (short, on_small) = _cells(*job, 1), _cells(*small[label], 1000)
        yield [label, f"{long * 1e3:.1f}", on_large, f"{short * 1e6:.1f}", on_small]


def report(side: int) -> Iterator[str]:
    """Single operations on seeded normal values, of which the large inputs are squares.

    Each library works on its own tensors over the same memory. A speed is torch's time over
    hptio's. A time for 64 values is the mean of 1,000 calls in a row.
    """
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cpus)[:THREADS])  # An operation has a thread for each.
    try:
        rows = list(_rows(side))
    finally:
        os.sched_setaffinity(0, cpus)
    header = ["", f"{side**2:,} values, ms", "Speed", "64 values, µs", "Speed"]
    yield table("One operation on float32, unless said, beside torch", header, rows)
