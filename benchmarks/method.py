"""How everything is timed. docs/performance.md gives the reasons."""

import ctypes
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

THREADS = 2
ROUNDS, CALLS, COUNTED = 3, 5, 3


@dataclass
class Trial:
    call: Callable[[], object]
    #: Runs before each call, outside the clock.
    prepare: Callable[[], object] = lambda: None
    #: Judges the result of the last call of each turn.
    check: Callable[[object], bool] | None = None


def trim_heap() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def median_seconds(trials: dict[str, Trial], *, fresh_heap: bool = True) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(ROUNDS):
        for name, trial in trials.items():
            for call in range(CALLS):
                result = None
                trial.prepare()
                if fresh_heap:
                    trim_heap()
                started = time.perf_counter()
                result = trial.call()
                if call >= CALLS - COUNTED:
                    times[name].append(time.perf_counter() - started)
            if trial.check and not trial.check(result):
                raise SystemExit(f"{name} gave a wrong result")
    return {name: statistics.median(each) for name, each in times.items()}


def model_file(model: str) -> Path:
    """A local safetensors file, or that of a model on the Hub."""
    from huggingface_hub import hf_hub_download

    return Path(model if Path(model).is_file() else hf_hub_download(model, "model.safetensors"))


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] + ["--:"] * (len(header) - 1), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
