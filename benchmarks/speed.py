"""Size, save speed and load speed of one model."""

from dataclasses import dataclass

from benchmarks.contenders import Contender, Weights, enter
from benchmarks.method import median_seconds, model_file, scratch_folder, table


@dataclass
class Result:
    #: Per cent of the raw tensors.
    size: float
    #: GB/s of raw tensors.
    save: float | None
    load: float


def measure(model: str, names: list[str]) -> dict[str, Result]:
    weights = Weights.read(model_file(model))
    with scratch_folder() as folder:
        return compare(weights, enter(weights, folder, names))


def compare(weights: Weights, contenders: dict[str, Contender]) -> dict[str, Result]:
    """Each load reads what the last timed save wrote, so its check covers both."""
    saves = median_seconds({name: c.saving() for name, c in contenders.items() if c.times_save})
    loads = median_seconds({name: c.loading() for name, c in contenders.items()})
    gigabytes = weights.nbytes / 1e9
    return {
        name: Result(
            100 * contender.stored_bytes() / weights.nbytes,
            gigabytes / saves[name] if name in saves else None,
            gigabytes / loads[name],
        )
        for name, contender in contenders.items()
    }


def tabulate(
    title: str, results: dict[str, Result], peers: tuple[str, ...] = ("safetensors", "ZipNN")
) -> str:
    def ratio(speed: float | None, peer: str, kind: str) -> str:
        best = max(
            (
                getattr(r, kind) or 0
                for name, r in results.items()
                if name.lower().startswith(peer.lower())
            ),
            default=0,
        )
        return f"{speed / best:.2f}" if speed and best else ""

    def cells(result: Result, kind: str) -> list[str]:
        speed = getattr(result, kind)
        return [f"{speed:.2f}" if speed else "", *(ratio(speed, peer, kind) for peer in peers)]

    ratios = [f"vs {peer}" for peer in peers]
    return table(
        title,
        ["", "Size, %", "Load, GB/s", *ratios, "Save, GB/s", *ratios],
        [
            [name, f"{r.size:.2f}", *cells(r, "load"), *cells(r, "save")]
            for name, r in results.items()
        ],
    )
