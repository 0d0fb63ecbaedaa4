"""What a new process costs, beside the plainest program that does the same job."""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import hptio
from benchmarks.method import SETTINGS, THREADS, insist, model_file, scratch_folder, table

_LISTING = (
    "import sys, safetensors; file = safetensors.safe_open(sys.argv[1], 'numpy'); "
    "print([(name, file.get_slice(name).get_shape()) for name in file.keys()])"
)
_OUTPUT = "out.safetensors"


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


def _jobs(model: str, folder: Path) -> dict[str, tuple[list, str, str]]:
    """By name: a command, something that it prints, and the name of the one to compare with."""
    python, program = [sys.executable, "-c"], Path(sys.executable).with_name("hptio")
    raw, ours, packed = (folder / name for name in ("raw.safetensors", "ours.hpt", "packed.hpt"))
    shutil.copyfile(model_file(model), raw)
    hptio.convert(raw, ours)
    hptio.pack(raw, packed)
    out, threads = folder / _OUTPUT, ["--threads", str(THREADS)]
    numpy, listing, digest, copy = "`import numpy`", "safetensors, one line", "`sha256sum`", "`cp`"
    return {
        numpy: ([*python, "import numpy"], "", numpy),
        "`from hptio import load`": ([*python, "from hptio import load"], "", numpy),
        "`hptio --help`": ([program, "--help"], "unpack", numpy),
        listing: ([*python, _LISTING, raw], "weight", listing),
        "`hptio info`": ([program, "info", ours], "weight", listing),
        "`hptio info`, the safetensors file": ([program, "info", raw], "weight", listing),
        digest: (["sha256sum", raw], raw.name, digest),
        "`hptio verify`": ([program, "verify", ours, *threads], "tensors", digest),
        copy: (["cp", raw, out], "", copy),
        "`hptio unpack`": ([program, "unpack", packed, out, *threads], "Unpacked", copy),
    }


def report(model: str) -> Iterator[str]:
    """A new process, beside the plainest program that does the same job.

    The figures are medians of 15 interleaved runs, with bytecode compiled, as `pip` leaves it. A
    speed is the other program's time over this one's. `info` does not import NumPy. Unlike `cp`,
    `unpack` decodes the file and checks its SHA-256.
    """
    with scratch_folder() as folder:
        jobs = _jobs(model, folder)
        # The first round compiles the modules, as installing a wheel does.
        environment = os.environ | {
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        }

        def run(name: str) -> tuple[float, float]:
            (folder / _OUTPUT).unlink(missing_ok=True)
            return _run(*jobs[name][:2], environment)

        _, *rounds = ({name: run(name) for name in jobs} for _ in range(1 + 5 * SETTINGS.rounds))

    def cells(name: str, clock: int) -> list[str]:
        seconds = statistics.median(each[name][clock] for each in rounds)
        speed = statistics.median(each[jobs[name][2]][clock] / each[name][clock] for each in rounds)
        return [f"{1000 * seconds:.0f}", f"{speed:.2f}"]

    yield table(
        f"A new process, on {model}",
        ["", "Against", "CPU time, ms", "Speed", "Elapsed, ms", "Speed"],
        [[name, jobs[name][2], *cells(name, 0), *cells(name, 1)] for name in jobs],
    )
