"""Size, save speed and load speed of one model."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.contenders import Weights, enter
from benchmarks.method import Trial, median_seconds, model_file, print_table


@dataclass
class Result:
    #: Per cent of the raw tensors.
    size: float
    #: GB/s of raw tensors.
    save: float | None
    load: float


def measure(model: str, folder: Path, names: list[str]) -> dict[str, Result]:
    weights = Weights.read(model_file(model))
    contenders = enter(weights, folder, names)
    saves = median_seconds(
        {name: Trial(c.save, c.before_save) for name, c in contenders.items() if c.times_save}
    )
    loads = median_seconds(
        {name: Trial(c.load, check=c.is_right) for name, c in contenders.items()}
    )
    gigabytes = weights.nbytes / 1e9
    return {
        name: Result(
            100 * contender.stored_bytes() / weights.nbytes,
            gigabytes / saves[name] if name in saves else None,
            gigabytes / loads[name],
        )
        for name, contender in contenders.items()
    }


def report(model: str, results: dict[str, Result]) -> None:
    def ratio(speed: float | None, peer: str, kind: str) -> str:
        best = max(
            (getattr(r, kind) or 0 for name, r in results.items() if name.startswith(peer)),
            default=0,
        )
        return f"{speed / best:.2f}" if speed and best else ""

    def cells(result: Result, kind: str) -> list[str]:
        speed = getattr(result, kind)
        return [
            f"{speed:.2f}" if speed else "",
            ratio(speed, "safetensors", kind),
            ratio(speed, "ZipNN", kind),
        ]

    ratios = ["vs safetensors", "vs ZipNN"]
    print_table(
        model,
        ["", "Size, %", "Load, GB/s", *ratios, "Save, GB/s", *ratios],
        [
            [name, f"{r.size:.2f}", *cells(r, "load"), *cells(r, "save")]
            for name, r in results.items()
        ],
    )
