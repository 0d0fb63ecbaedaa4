"""Which steps a run wants to keep."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

Metrics: TypeAlias = Callable[[int], Mapping[str, float]]


class Rule(NamedTuple):
    """Which steps are the best, and how many of them stay."""

    metric: str
    mode: str
    keep: int

    def ranked(self, steps: list[int], metrics: Metrics) -> list[int]:
        """Those that have the metric as a number: the best first, and of equals the earliest."""
        sign = 1 if self.mode == "min" else -1
        scores = [(sign * metrics(step).get(self.metric, math.nan), step) for step in steps]
        return [step for _, step in sorted(each for each in scores if not math.isnan(each[0]))]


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

    @property
    def rule(self) -> Rule | None:
        return None if self.best is None else Rule(self.best, self.mode, int(self.keep_best))

    def wanted(
        self,
        steps: list[int],
        sound: list[int],
        metrics: Metrics,
        saved_under: Callable[[int], Rule | None],
    ) -> list[int]:
        """The last steps and the best, by this rule and by any other that steps were saved under.

        Only the `sound` ones count. The others stay until they are older than all the last.
        """
        if self.keep is None or len(sound) < self.keep:
            return steps
        candidates = {self.rule: sound} if self.rule else {}
        for step in sound:
            if (rule := saved_under(step)) and (rule.metric, rule.mode) != (self.best, self.mode):
                candidates.setdefault(rule, []).append(step)
        last = steps[steps.index(sound[-self.keep]) :]
        return last + [
            step
            for rule, among in candidates.items()
            for step in rule.ranked(among, metrics)[: rule.keep]
        ]
