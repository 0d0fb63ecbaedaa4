"""What `hptio tune` found. Its cache is read once, and whatever is wrong in it is passed over."""

import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any

from hptio.runtime import _core
from hptio.tuning.choices import Choice, Gathers

_MOST_BYTES = 1 << 20
_CPU_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")

#: This processor's, by printed key.
WINNERS: dict[str, Any] = {}


def cache_path() -> str:
    caches = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    caches = caches or os.path.expanduser("~/.cache")
    folder = os.environ.get("HPTIO_CACHE") or os.path.join(caches, "hptio")
    return os.path.join(folder, "tuning.json")


def cpu_name() -> str:
    """Tells apart the machines that share a home folder."""
    parts = [platform.machine(), _core.active_isa()]
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        pairs = (line.partition(":") for line in takewhile(str.strip, lines))
        parts += [value.strip() for name, _, value in pairs if name.strip() in _CPU_FIELDS]
    return ", ".join(parts)


def read_cache() -> dict[str, dict[str, Any]]:
    """The winners of each processor."""
    # Opening anything but a file, such as a pipe, could wait for ever.
    if os.path.isfile(cache_path()):
        with suppress(OSError, ValueError, RecursionError), open(cache_path(), "rb") as file:
            if isinstance(found := json.loads(file.read(_MOST_BYTES)), dict):
                return {cpu: each for cpu, each in found.items() if isinstance(each, dict)}
    return {}


def chosen(choice: Choice) -> int:
    """Always one of the candidates."""
    candidates, winner = choice.candidates, WINNERS.get(str(choice)) if WINNERS else None
    return next((each for each in candidates if each == winner), candidates[0])


def adopt(winners: dict[str, Any]) -> None:
    WINNERS.clear()
    WINNERS.update(winners)
    _core.use_gathers(bool(chosen(Gathers())))


@contextmanager
def trying(winners: dict[str, Any]) -> Iterator[None]:
    before = dict(WINNERS)
    adopt(winners)
    try:
        yield
    finally:
        adopt(before)


if _cache := read_cache():
    adopt(_cache.get(cpu_name(), {}))
