"""Settings whose best value depends on the machine, and the values that `hptio tune` found.

No such setting changes a file's bytes. The cache of tuned values is read once, at import, and
whatever is wrong in it is ignored.
"""

import json
import operator
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache
from itertools import takewhile
from typing import Annotated, Any, ClassVar, TypeAlias, cast, get_type_hints

from hptio.runtime import _core

#: Every size that a job's key can have.
JOB_SIZES = (4 << 20, 16 << 20, 64 << 20, 256 << 20)
GPU_JOB_SIZES = (16 << 20, 256 << 20)
#: The best values for this processor, by the `str` of their setting.
TUNED_VALUES: dict[str, Any] = {}

_MAX_CACHE_BYTES = 1 << 20
_CPU_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")


@dataclass(frozen=True)
class Anchor:
    """Marks a size in an `AutotuneKey`: `Annotated[int, Anchor(maximum=1024)]`.

    The size is rounded, so that jobs of about one size share a key.

    Args:
        base: The size is rounded up to a power of this,
        maximum: capped at this,
        minimum: and then raised to this.

    Raises:
        ValueError: If `base` is less than 2, or a size is negative.

    Example:
        >>> hptio.Anchor(maximum=1024)(300)
        512
    """

    _: KW_ONLY
    base: int = 2
    maximum: int | None = None
    minimum: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.base, int) or self.base < 2:
            raise ValueError(f"base must be an integer of at least 2, not {self.base!r}")

    def __call__(self, size: int) -> int:
        if operator.index(size) < 0:
            raise ValueError(f"a size cannot be negative, found {size}")
        # No logarithm: its rounding puts some exact powers, such as 5**3, one step too high.
        power = 1
        while power < size:
            power *= self.base
        return max(power if self.maximum is None else min(power, self.maximum), self.minimum)


@dataclass(frozen=True)
class AutotuneKey:
    """The base of frozen dataclasses whose `Anchor` fields are rounded as they are set.

    Example:
        >>> @dataclass(frozen=True)
        ... class Matmul(hptio.AutotuneKey):
        ...     rows: Annotated[int, hptio.Anchor()]
        >>> print(Matmul(100))
        Matmul - Rows: 128
    """

    def __post_init__(self) -> None:
        for name, anchor in _anchored_fields(cast(type, type(self))):
            object.__setattr__(self, name, anchor(getattr(self, name)))

    def __str__(self) -> str:
        parts = ", ".join(
            f"{field.name.title().replace('_', '')}: {getattr(self, field.name)}"
            for field in fields(self)
        )
        return " - ".join(filter(None, [type(self).__name__, parts]))


@cache
def _anchored_fields(cls: type) -> list[tuple[str, Anchor]]:
    return [
        (name, marker)
        for name, hint in get_type_hints(cls, include_extras=True).items()
        for marker in getattr(hint, "__metadata__", ())
        if isinstance(marker, Anchor)
    ]


_JobBytes: TypeAlias = Annotated[int, Anchor(base=4, maximum=JOB_SIZES[-1], minimum=JOB_SIZES[0])]


class TunedSetting(AutotuneKey):
    """One of hptio's own settings. The names of a subclass and its fields are in the cache."""

    @property
    def candidates(self) -> list[int]:
        """The values to try, with the default first."""
        raise NotImplementedError


@dataclass(frozen=True)
class Gathers(TunedSetting):
    """Whether the AVX2 rANS kernels look up their tables by gathers, or by plain loads."""

    @property
    def candidates(self) -> list[int]:
        return [False, True]


@dataclass(frozen=True)
class ReadSize(TunedSetting):
    """The raw bytes that a thread of a load takes on at once."""

    bytes: _JobBytes
    threads: int

    @property
    def candidates(self) -> list[int]:
        # By default several huge pages, so that two threads seldom wait for one to be cleared.
        return [8 << 20, 2 << 20, 4 << 20, 16 << 20]


@dataclass(frozen=True)
class _Threads(TunedSetting):
    """The number of threads for a call that names none, on a machine with `cpus` usable CPUs."""

    bytes: _JobBytes
    algo: str
    level: int
    cpus: int

    @property
    def candidates(self) -> list[int]:
        return [self.cpus, *(1 << power for power in range((self.cpus - 1).bit_length()))]


class LoadThreads(_Threads):
    """The number of threads for a load."""


class SaveThreads(_Threads):
    """The number of threads for a save."""


@dataclass(frozen=True)
class LaunchShape(TunedSetting):
    """The threads in a block of an expression's kernel, on one model of GPU."""

    MOST_THREADS: ClassVar[int] = 512

    gpu: str
    elements: Annotated[int, Anchor(base=16, maximum=GPU_JOB_SIZES[-1], minimum=GPU_JOB_SIZES[0])]

    @property
    def candidates(self) -> list[int]:
        return [256, 128, self.MOST_THREADS]


def tuned_value(setting: TunedSetting) -> int:
    """The setting's tuned value if that is one of its candidates, and else its default."""
    candidates = setting.candidates
    tuned = TUNED_VALUES.get(str(setting)) if TUNED_VALUES else None
    return next((each for each in candidates if each == tuned), candidates[0])


def use_tuned_values(values: dict[str, Any]) -> None:
    """Replace this process's tuned values."""
    TUNED_VALUES.clear()
    TUNED_VALUES.update(values)
    _core.use_gathers(bool(tuned_value(Gathers())))


@contextmanager
def temporary_tuning(values: dict[str, Any]) -> Iterator[None]:
    """Use these tuned values until the end of the block."""
    before = dict(TUNED_VALUES)
    use_tuned_values(values)
    try:
        yield
    finally:
        use_tuned_values(before)


def cache_path() -> str:
    """The file in which `hptio tune` keeps its results."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    caches = caches or os.path.expanduser("~/.cache")
    folder = os.environ.get("HPTIO_CACHE") or os.path.join(caches, "hptio")
    return os.path.join(folder, "tuning.json")


def cpu_name() -> str:
    """This processor's name in the cache, which machines with one home folder share."""
    parts = [platform.machine(), _core.active_isa()]
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        pairs = (line.partition(":") for line in takewhile(str.strip, lines))
        parts += [value.strip() for name, _, value in pairs if name.strip() in _CPU_FIELDS]
    return ", ".join(parts)


def read_cache() -> dict[str, dict[str, Any]]:
    """The tuned values of each processor, by its `cpu_name`."""
    # Opening anything but a file, such as a pipe, could wait for ever.
    if os.path.isfile(cache_path()):
        with suppress(OSError, ValueError, RecursionError), open(cache_path(), "rb") as file:
            found = json.loads(file.read(_MAX_CACHE_BYTES))
            if isinstance(found, dict):
                return {cpu: each for cpu, each in found.items() if isinstance(each, dict)}
    return {}


if _cache := read_cache():
    use_tuned_values(_cache.get(cpu_name(), {}))
