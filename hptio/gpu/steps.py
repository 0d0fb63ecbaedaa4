"""What a device is to do to fill some of its memory, chunk by chunk."""

from collections.abc import Callable
from enum import IntFlag
from functools import cached_property
from typing import Any, Literal, NamedTuple

from hptio.gpu.runtime import Memory
from hptio.tensor import DType

#: No step fills more, or casts more.
STEP_BYTES = 1 << 20
#: What is cast on a device, in the order of cast.cu.
FLOATS = [
    *(DType.float32, DType.bfloat16, DType.float16),
    *(DType.float8_e4m3fn, DType.float8_e4m3fnuz, DType.float8_e5m2, DType.float8_e5m2fnuz),
    DType.float8_e8m0fnu,
]

#: In the order of task.cuh.
Action = Literal["keep", "copy", "weights", "sparse", "cast"]


class Fault(IntFlag):
    """As in task.cuh."""

    checksum = 1
    wrong_base = 2
    malformed = 4
    overflow = 8


class OnHost(NamedTuple):
    """Bytes that the host is yet to read."""

    source: Any
    start: int
    size: int


class Step(NamedTuple):
    action: Action
    #: Aligned to 16.
    values: Memory
    stored: Memory | OnHost
    #: Called with what went wrong, if anything did.
    report: Callable[[Fault], None]
    crc: int | None = None
    #: Of the base, if `values` hold one at first.
    base_crc: int | None = None
    #: For a copy, how many bytes to reverse at a time. For a cast, two places in `FLOATS`.
    settings: tuple[int, int] = (1, 0)


class Steps(list[Step]):
    """Those that can run together. Casts come after the others."""

    def __init__(self, device: Any) -> None:
        self.device = device

    @cached_property
    def earlier(self) -> "Steps":
        """Those that put the bases in place."""
        return Steps(self.device)

    def duplicate(self, values: Memory, origin: Memory) -> None:
        if origin.address != values.address:
            for at, part in values.parts(STEP_BYTES):
                self.append(Step("copy", part, origin.part(at, part.size), _impossible))

    def upload(self, values: Memory, source: Any, start: int) -> None:
        for at, part in values.parts(STEP_BYTES):
            self.append(Step("copy", part, OnHost(source, start + at, part.size), _impossible))

    def cast(
        self, values: Memory, to: DType, origin: Memory, of: DType, overflow: Callable[[], None]
    ) -> None:
        settings = FLOATS.index(of), FLOATS.index(to)
        for at, part in origin.parts(STEP_BYTES):
            out = values.part(at * to.bits // of.bits, part.size * to.bits // of.bits)
            self.append(Step("cast", out, part, lambda _: overflow(), settings=settings))


def _impossible(fault: Fault) -> None:
    raise AssertionError(f"a plain copy reported {fault!r}")
