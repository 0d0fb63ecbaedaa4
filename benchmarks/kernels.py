"""Loads and saves with each of this processor's vector instruction sets."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.contenders import LEVEL_9, Contender, Weights, with_hptio
from benchmarks.method import Trial, median_seconds, model_file, scratch_folder, table
from benchmarks.narrow import SCHEMES, quantisable
from hptio.runtime import _core
from tests.support import using_isa


def _cells(trial: Trial, nbytes: int, isas: list[str]) -> list[str]:
    trials = {isa: replace(trial, around=partial(using_isa, isa)) for isa in isas}
    seconds = list(median_seconds(trials).values())
    return [*(f"{nbytes / 1e9 / each:.2f}" for each in seconds), f"{seconds[0] / seconds[-1]:.2f}"]


def _row(name: str, contender: Contender, nbytes: int, isas: list[str]) -> list[str]:
    saves = _cells(contender.saving(), nbytes, isas)
    return [name, *_cells(contender.loading(), nbytes, isas), *saves]


def report(base: str, tuned: str) -> Iterator[str]:
    """Loads and saves with this processor's two widest instruction sets, in GB/s.

    "scalar" is the portable code. A gain is the wider set's speed over the other's.
    """
    isas, weights = _core.supported_isas()[-2:], Weights.read(model_file(tuned))
    matrices = quantisable(weights)
    cases = {
        "bfloat16": (weights, {}),
        "bfloat16, level 9": (weights, {"compress": LEVEL_9}),
        "bfloat16, uncompressed": (weights, {"compress": "none"}),
        "bfloat16, as a delta": (weights, {"base": model_file(base)}),
        "float16": (Weights({name: w.half() for name, w in matrices.items()}), {}),
    }
    for scheme in ("float8, a scale a row", "int8, a scale a row"):
        cases[scheme] = Weights({name: SCHEMES[scheme](w) for name, w in matrices.items()}), {}
    with scratch_folder() as folder:
        rows = [
            _row(name, with_hptio(each, folder / "model.hpt", **options), each.nbytes, isas)
            for name, (each, options) in cases.items()
        ]
    header = [
        cell for job in ("Load", "Save") for cell in (*(f"{job}, {isa}" for isa in isas), "Gain")
    ]
    yield table(tuned, ["", *header], rows)
