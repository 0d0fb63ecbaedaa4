"""What the interpreter's lock costs: beside a busy thread, and as the share that cannot scale."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import hptio
from benchmarks.contenders import Weights
from benchmarks.method import (
    SETTINGS,
    THREADS,
    Trial,
    median_seconds,
    model_file,
    scratch_folder,
    table,
)
from hptio.runtime import _core

#: The calls that any number of threads can be in at once.
_UNLOCKED = [(_core, "encode_ranges"), (_core.Fetching, "work"), (os, "pwritev")]
_LARGE_TENSORS = 8


def _trials(weights: Weights, path: Path, threads: int) -> dict[str, Trial]:
    save = partial(hptio.save, weights.tensors, path, threads=threads, durable=False)
    return {
        "Save": Trial(save, partial(path.unlink, missing_ok=True)),
        "Load": Trial(partial(hptio.load, path, threads=threads), check=weights.match),
    }


@contextmanager
def _busy_thread() -> Iterator[None]:
    is_wanted = True

    def spin() -> None:
        while is_wanted:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        is_wanted = False
        thread.join()


def _beside_busy_thread(trial: Trial) -> Trial:
    return Trial(trial.call, trial.prepare, trial.check, around=_busy_thread)


def _serial_share(trial: Trial) -> float:
    """On one thread: the time outside the calls that scale, in per cent."""
    inside = 0.0

    def timed(call: Callable) -> Callable:
        def instead(*args: object) -> object:
            nonlocal inside
            started = time.perf_counter()
            result = call(*args)
            inside += time.perf_counter() - started
            return result

        return instead

    shares = []
    with ExitStack() as stack:
        for owner, name in _UNLOCKED:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        for _ in range(SETTINGS.rounds * SETTINGS.calls):
            trial.prepare()
            inside, started = 0.0, time.perf_counter()
            result = trial.call()
            shares.append(100 * (1 - inside / (time.perf_counter() - started)))
            del result
    return statistics.median(shares)


def report(model: str) -> Iterator[str]:
    """What Python's lock costs, beside a busy thread and as the share that cannot scale.

    The busy thread runs `while True: pass`, as a training loop does to `save_async`. It takes one
    of the two cores, so the yardstick is hptio alone on one thread. The serial share is the part of
    one thread's time that passes outside the core and the writes. Most of it is work for each
    tensor, so the last column has the same values as a few large tensors.
    """
    weights, rows = Weights.read(model_file(model)), []
    parts = weights.as_matrix().chunk(_LARGE_TENSORS)
    large = Weights({str(number): part.clone() for number, part in enumerate(parts)})
    with scratch_folder() as folder:
        alone, both = (_trials(weights, folder / "a.hpt", count) for count in (1, THREADS))
        regrouped = _trials(large, folder / "b.hpt", 1)
        for name, trial in alone.items():
            trials = {"alone": trial, "both": both[name], "busy": _beside_busy_thread(both[name])}
            seconds = median_seconds(trials)
            rows.append(
                [
                    name,
                    *(f"{1000 * each:.0f}" for each in seconds.values()),
                    f"{seconds['busy'] / seconds['alone']:.2f}",
                    *(f"{_serial_share(each):.1f}" for each in (trial, regrouped[name])),
                ]
            )
    header = ["", "1 thread, ms", f"{THREADS} threads, ms", "Beside a busy thread, ms"]
    header += ["vs 1 thread", "Serial share, %", f"As {_LARGE_TENSORS} tensors, %"]
    yield table(f"{model}, {len(weights.tensors)} tensors", header, rows)
