"""The settings whose best value depends on the machine. None of them changes a file's bytes."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, TypeAlias

from hptio.tuning.keys import Anchor, AutotuneKey

#: Every size that a job's key can have.
JOB_SIZES = (4 << 20, 16 << 20, 64 << 20, 256 << 20)
GPU_JOB_SIZES = (16 << 20, 256 << 20)
_JobBytes: TypeAlias = Annotated[int, Anchor(base=4, maximum=JOB_SIZES[-1], minimum=JOB_SIZES[0])]


class Choice(AutotuneKey):
    @property
    def candidates(self) -> list[int]:
        """The default first."""
        raise NotImplementedError


@dataclass(frozen=True)
class Gathers(Choice):
    """Whether the AVX2 rANS kernels look up their tables by gathers, or by plain loads."""

    @property
    def candidates(self) -> list[int]:
        return [False, True]


@dataclass(frozen=True)
class ReadSize(Choice):
    """The raw bytes that a thread of a load takes on at once."""

    bytes: _JobBytes
    threads: int

    @property
    def candidates(self) -> list[int]:
        # By default several huge pages, so that two threads seldom wait for one to be cleared.
        return [8 << 20, 2 << 20, 4 << 20, 16 << 20]


@dataclass(frozen=True)
class Threads(Choice):
    """For a call that names no number. `cpus` is the size of the process's affinity."""

    bytes: _JobBytes
    algo: str
    level: int
    cpus: int

    @property
    def candidates(self) -> list[int]:
        return [self.cpus, *(1 << power for power in range((self.cpus - 1).bit_length()))]


class LoadThreads(Threads):
    pass


class SaveThreads(Threads):
    pass


@dataclass(frozen=True)
class LaunchShape(Choice):
    """The threads in a block of an expression's kernel, on one model of GPU."""

    MOST_THREADS: ClassVar[int] = 512

    gpu: str
    elements: Annotated[int, Anchor(base=16, maximum=GPU_JOB_SIZES[-1], minimum=GPU_JOB_SIZES[0])]

    @property
    def candidates(self) -> list[int]:
        return [256, 128, self.MOST_THREADS]
