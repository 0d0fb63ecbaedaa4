"""What it costs to convert a large file of each format, and to refuse one that is past a limit."""

import json
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hptio
from benchmarks.method import insist, scratch_folder, table
from hptio.runtime import limits
from tests.support import excessive, late
from tests.support.foreign import LIBRARIES

# Not `in_new_process`, whose child has imported torch. The peak is that of the whole process.
_CHILD = r"""
import json, re, sys, time, hptio
call, refusal = getattr(hptio, sys.argv[1]), ""
options = {"durable": False} if sys.argv[1] == "convert" else {}
started = time.perf_counter()
try:
    call(*sys.argv[2:], **options)
except hptio.LimitError as error:
    refusal = str(error)
seconds = time.perf_counter() - started
peak = re.search(r"VmHWM:\s+(\d+)", open("/proc/self/status").read())
print(json.dumps([seconds, int(peak[1]) / 1024, refusal]))
"""
_WIDTH = 4096


class Cost(NamedTuple):
    seconds: float
    mebibytes: float
    refusal: str


def _cost(function: str, *paths: Path) -> Cost:
    command = [sys.executable, "-W", "ignore", "-c", _CHILD, function, *map(str, paths)]
    return Cost(*json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def _arrays(nbytes: float) -> dict[str, np.ndarray]:
    """One tensor is half of all. Most values are zeros, so that gzip writes them in seconds."""
    rng, arrays = np.random.default_rng(0), {}
    for number, share in enumerate([2] + [32] * 16):
        array = np.zeros((-int(-nbytes // (share * 4 * _WIDTH)), _WIDTH), np.float32)
        array[:, :64] = rng.standard_normal((len(array), 64))
        arrays[f"w{number}"] = array
    return arrays


def _conversion(source: str, arrays: dict[str, np.ndarray]) -> list[str]:
    with scratch_folder(on_disk=True) as folder, warnings.catch_warnings(action="ignore"):
        LIBRARIES[source].write(arrays, folder / "source")
        cost = _cost("convert", folder / "source", folder / "out.hpt")
        with hptio.open(folder / "out.hpt", framework="numpy") as result:
            is_same = len(result) == len(arrays) and all(
                np.array_equal(result[name].read(), array) for name, array in arrays.items()
            )
        insist(is_same, source)
    print(source, cost, file=sys.stderr, flush=True)
    return [source, f"{cost.mebibytes:.0f}"]


def report_conversions(nbytes: float) -> Iterator[str]:
    """The peak memory of converting a large file of each format.

    Each figure is from one call in a new process, and is the peak of the whole process. One tensor
    is half of the gigabyte, and the result is compared with what was written.
    """
    arrays = _arrays(nbytes)
    yield table(
        f"Converting {nbytes / 1e9:g} GB to .hpt",
        ["From", "Peak, MiB"],
        [_conversion(source, arrays) for source in LIBRARIES],
    )


def _refusal(limit: str, case: str, data: bytes) -> Cost:
    with scratch_folder() as folder:
        (folder / "file").write_bytes(data)
        cost = _cost("open", folder / "file")
    insist(getattr(limits, limit).what in cost.refusal, f"{limit} in {case}")
    print(limit, case, cost[:2], file=sys.stderr, flush=True)
    return cost


def _worst(label: str, costs: list[Cost]) -> list[str]:
    seconds, mebibytes, _ = map(max, zip(*costs, strict=True))
    return [label, str(len(costs)), f"{seconds:.2f}", f"{mebibytes:.0f}"]


def report_refusals(share: float) -> Iterator[str]:
    """The time and memory that it takes to refuse a file that is past a limit.

    Each figure is from one call in a new process. The longest index is one of 100 MB, a million
    tensors or ten million opcodes. A short run takes only a `share` of that.
    """
    early = [
        _refusal(limit, case, make())
        for limit, cases in excessive.FILES.items()
        for case, make in cases.items()
    ]
    rows = [_worst("A limit in an otherwise empty file", early)]
    for name, (make, faults) in late.FORMATS.items():
        costs = [_refusal(limit, name, make(fault(), share)) for limit, fault in faults.items()]
        rows.append(_worst(f"At the end of the longest index: {name}", costs))
    yield table(
        "Refusing a file that is past a limit", ["", "Files", "Slowest, s", "Largest, MiB"], rows
    )
