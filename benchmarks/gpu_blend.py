"""A fused blend on a GPU, against the bandwidth of a copy there: `python -m benchmarks.gpu_blend`.

The values are generated, since this work takes the same time on any.
"""

import warnings
from collections.abc import Callable, Iterator

import torch

import hptio
from benchmarks.method import Trial, insist, median_seconds, table
from hptio.gpu.computing import launch_context
from hptio.tuning import LaunchShape, temporary_tuning, tuned_value

ELEMENTS = 1 << 30
#: Calls are queued one behind another, as a program would queue them.
QUEUED = 20


def _queued(call: Callable[[], object], winners: dict[str, int] | None = None) -> Trial:
    def run() -> None:
        with temporary_tuning(winners or {}):
            for _ in range(QUEUED):
                call()
        torch.cuda.synchronize()

    return Trial(run)


def report() -> Iterator[str]:
    a, b, out = (torch.randn(ELEMENTS, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    blend = hptio.fuse(lambda a, b: 0.7 * a + 0.3 * b)
    with warnings.catch_warnings(action="error", category=hptio.HptioWarning):
        result = blend(a, b).torch()
    insist(torch.equal(result, (0.7 * a.float() + 0.3 * b.float()).bfloat16()), "the blend")

    key = LaunchShape(launch_context(a.device).model, ELEMENTS)
    trials = {"copy": _queued(lambda: out.copy_(a))}
    trials["torch.lerp"] = _queued(lambda: torch.lerp(a, b, 0.3))
    for threads in key.candidates:
        name = f"hptio, {threads} threads a block{' (in use)' * (threads == tuned_value(key))}"
        trials[name] = _queued(lambda: blend(a, b), {str(key): threads})
    speeds = {
        name: (2 if name == "copy" else 3) * a.nbytes * QUEUED / seconds / 1e9
        for name, seconds in median_seconds(trials, fresh_heap=False).items()
    }
    yield table(
        f"0.7 * a + 0.3 * b on {ELEMENTS:,} bfloat16 values, {key.gpu}",
        ["", "GB/s read and written", "Of a copy"],
        [[name, f"{speed:.0f}", f"{speed / speeds['copy']:.0%}"] for name, speed in speeds.items()],
    )


if __name__ == "__main__":
    print(*report(), sep="\n\n")
