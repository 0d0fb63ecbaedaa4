"""Which steps a `CheckpointManager` keeps: the last ones and the best ones."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

#: Gives the metrics of a step.
MetricsOf: TypeAlias = Callable[[int], Mapping[str, float]]


class BestRule(NamedTuple):
    """Which steps are the best, and how many of them stay."""

    metric: str
    mode: str
    keep: int

    def ranked(self, steps: list[int], metrics: MetricsOf) -> list[int]:
        """Sort the steps that have the metric: the best first, and of equals the earliest."""
        sign = 1 if self.mode == "min" else -1
        scores = [(sign * metrics(step).get(self.metric, math.nan), step) for step in steps]
        return [step for _, step in sorted(each for each in scores if not math.isnan(each[0]))]


@dataclass(frozen=True)
class Retention:
    """The manager's arguments of these names, checked."""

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
    def rule(self) -> BestRule | None:
        return None if self.best is None else BestRule(self.best, self.mode, int(self.keep_best))

    def steps_to_keep(
        self,
        steps: list[int],
        intact: list[int],
        metrics: MetricsOf,
        rule_of: Callable[[int], BestRule | None],
    ) -> list[int]:
        """Give the last steps and the best, by this rule and by any that a step was saved under.

        Only `intact` steps count. A damaged one stays until it is older than all the last.
        """
        if self.keep is None or len(intact) < self.keep:
            return steps
        candidates = {self.rule: intact} if self.rule else {}
        for step in intact:
            rule = rule_of(step)
            if rule and (rule.metric, rule.mode) != (self.best, self.mode):
                candidates.setdefault(rule, []).append(step)
        kept = steps[steps.index(intact[-self.keep]) :]
        for rule, group in candidates.items():
            kept += rule.ranked(group, metrics)[: rule.keep]
        return kept
