"""How everything is measured. docs/reference/performance.md gives the reasons."""

import ctypes
import gc
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

THREADS = 2


@dataclass
class Settings:
    rounds: int = 3
    #: The calls of a turn, and how many of the last of them count.
    calls: int = 5
    counted: int = 3
    tmpfs: str = "/dev/shm"
    disk: str = "/var/tmp"


SETTINGS = Settings()


@dataclass
class Trial:
    call: Callable[[], object]
    #: Runs before each call, outside the clock.
    prepare: Callable[[], object] = lambda: None
    #: Judges the result of the last call of each turn.
    check: Callable[[object], bool] | None = None
    #: For calls of a second or so: a turn is two, and the second counts.
    is_slow: bool = False
    #: Entered for each call, outside the clock.
    around: Callable[[], AbstractContextManager[object]] = nullcontext


def insist(is_right: bool, name: str) -> None:
    if not is_right:
        raise SystemExit(f"{name} gave a wrong result")


def trim_heap() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def median_seconds(trials: dict[str, Trial], *, fresh_heap: bool = True) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(SETTINGS.rounds):
        for name, trial in trials.items():
            calls = min(2, SETTINGS.calls) if trial.is_slow else SETTINGS.calls
            counted = 1 if trial.is_slow else SETTINGS.counted
            for call in range(calls):
                result = None
                trial.prepare()
                if fresh_heap:
                    trim_heap()
                with trial.around():
                    started = time.perf_counter()
                    result = trial.call()
                    seconds = time.perf_counter() - started
                if call >= calls - counted:
                    times[name].append(seconds)
            insist(not trial.check or trial.check(result), name)
    return {name: statistics.median(each) for name, each in times.items()}


def peak_mebibytes() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def extra_peak_mebibytes(call: Callable[[], object]) -> tuple[float, Any]:
    """With the call's result."""
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before = peak_mebibytes()
    result = call()
    return peak_mebibytes() - before, result


def in_new_process(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@contextmanager
def scratch_folder(*, on_disk: bool = False) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=SETTINGS.disk if on_disk else SETTINGS.tmpfs) as folder:
        yield Path(folder)


def model_file(model: str) -> Path:
    """A local safetensors file, or that of a model on the Hub."""
    from huggingface_hub import hf_hub_download

    return Path(model if Path(model).is_file() else hf_hub_download(model, "model.safetensors"))


def table(title: str, header: list[str], rows: list[list[str]]) -> str:
    lines = (header, ["---"] + ["--:"] * (len(header) - 1), *rows)
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)
