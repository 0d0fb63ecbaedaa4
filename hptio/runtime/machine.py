"""How many CPUs and how much memory a call may use."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_DEFAULT_BUDGET_MIB = 160
# From Lightning's own launcher, srun and mpirun.
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")


def _quotas() -> Iterator[float]:
    """The CPU quotas of this process's cgroup and of its ancestors, in cgroup v1 or v2."""
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = Path(group.lstrip("/"))
        for each in [own, *own.parents]:
            # A container sees only its own part of the tree, and "max" is no limit.
            with suppress(OSError, ValueError):
                texts = ((_CGROUPS / controllers / each / name).read_text() for name in names)
                quota, period = map(int, " ".join(texts).split())
                if quota > 0:
                    yield quota / period


@cache
def _cpu_quota() -> float:
    with suppress(OSError):
        return min(_quotas(), default=math.inf)
    return math.inf


def usable_cpus() -> int:
    """The number of CPUs that this process's affinity and cgroup quota allow.

    A container often sees all of its host's CPUs, and is throttled if it uses them.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    cpus = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return math.ceil(min(cpus, _cpu_quota()))


def may_share_host() -> bool:
    """Whether this process is a rank of a job that may have others on this host.

    Every launcher ends in a process group, but a model is often loaded before that is formed.
    """
    if on_host := os.environ.get("LOCAL_WORLD_SIZE"):
        return on_host != "1"
    if any(os.environ.get(name, "") not in ("", "1") for name in _WORLD_SIZE_VARIABLES):
        return True
    with suppress(KeyError, AttributeError):  # torch is not imported, or has no such support.
        distributed = sys.modules["torch.distributed"]
        return bool(distributed.is_initialized() and distributed.get_world_size() > 1)
    return False


def memory_budget() -> int:
    """The bytes that one call's buffers may take."""
    text = os.environ.get("HPTIO_BUFFER_MIB", str(_DEFAULT_BUDGET_MIB))
    if not text.isdecimal():
        raise ValueError(f"HPTIO_BUFFER_MIB must be a number of mebibytes, not {text!r}")
    return int(text) << 20
