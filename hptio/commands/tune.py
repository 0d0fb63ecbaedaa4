"""`tune`: timing each choice's candidates in real saves and loads, and keeping the winners."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hptio.api.loading import load
from hptio.api.saving import save
from hptio.compress import Compress
from hptio.gpu import computing
from hptio.runtime import _core
from hptio.runtime.lazy import require
from hptio.runtime.machine import usable_cpus
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import publish
from hptio.tensor import DType, Tensor
from hptio.tensor.cuda_tensor import CudaTensor, has_gpu
from hptio.tuning import (
    GPU_JOB_SIZES,
    JOB_SIZES,
    Gathers,
    LaunchShape,
    LoadThreads,
    ReadSize,
    SaveThreads,
    TunedSetting,
    cache_path,
    cpu_name,
    read_cache,
    temporary_tuning,
    use_tuned_values,
)

_ROUNDS = 9
# To replace the default, a candidate must be this much faster in all rounds but one.
_MARGIN = 1.05
# A small job is repeated, so that one sample is not all noise.
_SAMPLE_BYTES = 32 << 20
_TENSOR_SHAPE = (1024, 1024)


@dataclass(frozen=True)
class Outcome:
    """The result for one choice."""

    key: str
    default: int
    winner: int
    #: The winner's speed over the default's.
    gain: float


@dataclass(frozen=True)
class Tuned:
    """The results for this processor, and the file that keeps them."""

    cpu: str
    cache: str
    outcomes: list[Outcome]


class _Trial(NamedTuple):
    """A job of `nbytes` on which to time the candidates of a choice."""

    choice: TunedSetting
    nbytes: int
    job: Callable[[], object]
    #: Runs before each job, outside the clock.
    prepare: Callable[[], object] = lambda: None


def _weights(nbytes: int) -> list[Tensor]:
    """Normal values in bfloat16, in separate tensors of 2 MiB."""
    values = np.random.default_rng(0).standard_normal(_TENSOR_SHAPE, np.float32)
    bits = (values.view(np.uint32) >> 16).astype(np.uint16)
    return [
        Tensor.frombuffer(bits.tobytes(), DType.bfloat16, _TENSOR_SHAPE)
        for _ in range(nbytes // bits.nbytes)
    ]


def _cpu_trials(path: Path, sizes: tuple[int, ...]) -> Iterator[_Trial]:
    """Yield the trials of saving and loading. The file that one loads is at `path` by then."""
    cpus, remove = usable_cpus(), partial(path.unlink, missing_ok=True)
    if _core.active_isa().startswith("avx"):
        save(_weights(sizes[0]), path, compress=Compress(level=9), durable=False)
        yield _Trial(Gathers(), sizes[0], partial(load, path, threads=1))
    for nbytes in sizes:
        weights = _weights(nbytes)
        for algo, level in [("auto", 1), ("none", 0)]:
            write = partial(save, weights, path, compress=algo, durable=False)
            yield _Trial(SaveThreads(nbytes, algo, level, cpus), nbytes, write, remove)
            remove()
            write()
            # First, since the best number of threads depends on it.
            if algo == "auto":
                yield _Trial(ReadSize(nbytes, cpus), nbytes, partial(load, path, threads=cpus))
            yield _Trial(LoadThreads(nbytes, algo, level, cpus), nbytes, partial(load, path))


def gpu_trials(device: Any, sizes: tuple[int, ...]) -> Iterator[_Trial]:
    def add(x: Tensor) -> None:
        # Enough of them that the GPU's time outweighs the first launch's latency.
        for _ in range(8):
            total = x + x
        total[0].item()

    torch = require("torch", "torch")
    for count in sizes:
        x = CudaTensor(torch.ones(count, dtype=torch.bfloat16, device=device))
        choice = LaunchShape(computing.launch_context(x.data.device).model, count)
        yield _Trial(choice, max(x.nbytes, _SAMPLE_BYTES), partial(add, x))


def _seconds(trial: _Trial) -> float:
    total = 0.0
    for _ in range(max(1, _SAMPLE_BYTES // trial.nbytes)):
        trial.prepare()
        started = time.perf_counter()
        trial.job()
        total += time.perf_counter() - started
    return total


def _time_candidates(trial: _Trial, winners: dict[str, Any]) -> dict[int, list[float]]:
    """Time the candidates in turns, so that a drift in the machine's speed affects all alike."""
    times: dict[int, list[float]] = {each: [] for each in trial.choice.candidates}
    _seconds(trial)
    for number in range(_ROUNDS):
        for candidate in reversed(times) if number % 2 else times:
            with temporary_tuning(winners | {str(trial.choice): candidate}):
                times[candidate].append(_seconds(trial))
    return times


def pick_winner(choice: TunedSetting, times: dict[int, list[float]]) -> Outcome:
    """Choose the fastest candidate that clearly beats the default, or else the default."""
    default = choice.candidates[0]
    gains = {default: 1.0}
    for candidate, own in times.items():
        ratios = [theirs / ours for theirs, ours in zip(times[default], own, strict=True)]
        if sum(ratio < _MARGIN for ratio in ratios) <= 1:
            gains[candidate] = statistics.median(ratios)
    winner = max(gains, key=gains.__getitem__)
    return Outcome(str(choice), default, winner, gains[winner])


def tune(*, progress: bool = False) -> Tuned:
    """Run all trials, and cache the winners. The entries for other processors stay."""
    cpu, cache = cpu_name(), cache_path()
    os.makedirs(os.path.dirname(cache), exist_ok=True)
    outcomes: list[Outcome] = []
    winners: dict[str, Any] = {}
    # The cache is opened first, so that a folder that cannot be written to fails at once.
    with (
        publish(cache, durable=True) as sink,
        tempfile.TemporaryDirectory() as folder,
        Workers(1, "Tuning" if progress else None) as bar,
    ):
        on_gpu = list(gpu_trials("cuda", GPU_JOB_SIZES)) if has_gpu() else []
        bar.expect(5 * sum(JOB_SIZES) + sum(trial.nbytes for trial in on_gpu))
        for trial in chain(_cpu_trials(Path(folder, "trial.hpt"), JOB_SIZES), on_gpu):
            if len(trial.choice.candidates) > 1:
                outcomes.append(pick_winner(trial.choice, _time_candidates(trial, winners)))
                winners[outcomes[-1].key] = outcomes[-1].winner
            bar.advance(trial.nbytes)
        kept = read_cache()
        kept[cpu] = kept.get(cpu, {}) | winners
        sink.write(json.dumps(kept, indent=2).encode() + b"\n")
    use_tuned_values(kept[cpu])
    return Tuned(cpu, cache, outcomes)
