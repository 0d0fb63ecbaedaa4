"""How much of the machine a call may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_BUDGET_MEBIBYTES = 160


def _quotas() -> Iterator[float]:
    """In CPUs, of this process's control group and of each above it, in either version."""
    for line in _OWN_GROUPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for each in [inside := Path(group.lstrip("/")), *inside.parents]:
            # A container sees only its own part of the tree, and "max" is no limit.
            with suppress(OSError, ValueError):
                texts = ((_GROUPS / controllers / each / name).read_text() for name in names)
                quota, period = map(int, " ".join(texts).split())
                if quota > 0:
                    yield quota / period


@cache
def _cpu_quota() -> float:
    with suppress(OSError):
        return min(_quotas(), default=math.inf)
    return math.inf


def usable_cpus() -> int:
    """A container often sees all of its host's CPUs, and is throttled if it uses them."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cpus = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return math.ceil(min(cpus, _cpu_quota()))


def memory_budget() -> int:
    """The bytes that one call's buffers may take."""
    text = os.environ.get("HPTIO_BUFFER_MIB", str(_BUDGET_MEBIBYTES))
    if not text.isdecimal():
        raise ValueError(f"HPTIO_BUFFER_MIB must be a number of mebibytes, not {text!r}")
    return int(text) << 20
