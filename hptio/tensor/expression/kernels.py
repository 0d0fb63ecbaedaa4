"""The core's registry of kernels."""

from functools import cache
from typing import NamedTuple

from hptio.runtime import _core
from hptio.tensor.dtype import DType


class Kernel(NamedTuple):
    number: int
    operation: str
    inputs: tuple[str, ...]
    #: Bit i is set if input i is one value for all elements.
    scalars: int
    out: DType
    isa: str
    width: int
    alignment: int


@cache
def all_kernels() -> list[Kernel]:
    return [
        Kernel(number, operation, inputs, scalars, DType(out), isa, width, alignment)
        for number, (operation, inputs, scalars, out, isa, width, alignment) in enumerate(
            _core.kernels()
        )
    ]


@cache
def _best(isa: str) -> dict[tuple[object, ...], Kernel]:
    """Of the kernels for one job, that of the highest instruction set up to `isa`."""
    ladder = _core.supported_isas()
    return {
        (k.operation, k.inputs, k.scalars, k.out if k.operation == "cast" else None): k
        for rung in ladder[: ladder.index(isa) + 1]
        for k in all_kernels()
        if k.isa == rung
    }


def find_kernel(
    operation: str, inputs: tuple[DType, ...], scalars: int = 0, cast_to: DType | None = None
) -> Kernel | None:
    return _best(_core.active_isa()).get((operation, inputs, scalars, cast_to))
