"""Which steps a run wants to keep."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    keep: int | None
    best: str | None
    mode: str
    keep_best: int

    def __post_init__(self) -> None:
        if self.keep is not None and operator.index(self.keep) < 1:
            raise ValueError(f"keep must be at least 1, or None for all, not {self.keep}")
        if self.best is not None and not isinstance(self.best, str):
            raise TypeError(f"best must be the name of a metric, not {self.best!r}")
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}")
        if operator.index(self.keep_best) < 1:
            raise ValueError(f"keep_best must be at least 1, not {self.keep_best}")

    def ranked(self, steps: list[int], metrics: Callable[[int], Mapping[str, float]]) -> list[int]:
        """Those that have the metric as a number: the best first, and of equals the earliest."""
        if self.best is None:
            return []
        sign = 1 if self.mode == "min" else -1
        scores = [(sign * metrics(step).get(self.best, math.nan), step) for step in steps]
        return [step for _, step in sorted(each for each in scores if not math.isnan(each[0]))]

    def wanted(
        self, steps: list[int], sound: list[int], metrics: Callable[[int], Mapping[str, float]]
    ) -> list[int]:
        """Only the `sound` ones count. The others stay until they are older than all the last."""
        if self.keep is None or len(sound) < self.keep:
            return steps
        last = steps[steps.index(sound[-self.keep]) :]
        return last + self.ranked(sound, metrics)[: self.keep_best]
