"""What a new process costs, beside one that only imports NumPy."""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import hptio
from benchmarks.method import SETTINGS, insist, scratch_folder, table

NUMPY = '`python -c "import numpy"`'


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _run(command: list, expected: str, environment: dict[str, str]) -> tuple[float, float]:
    """Seconds of CPU time, and of the clock."""
    cpu, started = _children_cpu(), time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    taken = _children_cpu() - cpu, time.perf_counter() - started
    insist(expected in result.stdout, str(command))
    return taken


def report() -> Iterator[str]:
    commands = {
        NUMPY: ([sys.executable, "-c", "import numpy"], ""),
        '`python -c "from hptio import load"`': (
            [sys.executable, "-c", "from hptio import load"],
            "",
        ),
    }
    with scratch_folder() as folder:
        for dtype in ("float32", "bfloat16"):
            path = folder / f"{dtype}.hpt"
            hptio.save({"weight": torch.randn(64, 64).to(getattr(torch, dtype))}, path)
            command = [Path(sys.executable).with_name("hptio"), "info", path]
            commands[f"`hptio info`, {dtype}"] = command, f"4.1k {dtype}"
        # The first round compiles the modules, as installing a wheel does.
        environment = os.environ | {
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        }
        _, *rounds = (
            {name: _run(*each, environment) for name, each in commands.items()}
            for _ in range(1 + 5 * SETTINGS.rounds)
        )

    def cells(name: str, clock: int) -> list[str]:
        seconds = statistics.median(each[name][clock] for each in rounds)
        ratio = statistics.median(each[name][clock] / each[NUMPY][clock] for each in rounds)
        return [f"{1000 * seconds:.0f}", f"{ratio:.2f}"]

    yield table(
        "A new process",
        ["", "CPU time, ms", "vs NumPy", "Elapsed, ms", "vs NumPy"],
        [[name, *cells(name, 0), *cells(name, 1)] for name in commands],
    )
