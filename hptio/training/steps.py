"""The files of a run's steps: which needs which, and how they leave without breaking another."""

import itertools
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from hptio.errors import CorruptError, FormatError, LimitError
from hptio.folders.guard import dependents
from hptio.folders.transaction import Transaction
from hptio.formats.hpt.container import MAGIC
from hptio.formats.hpt.heading import Heading, read_heading
from hptio.training.places import Place
from hptio.training.retention import Rule

ABANDONED = "abandoned"
#: The key in a step's metadata, so that the metrics appear and go with their step.
METRICS = "hptio.metrics"
#: Likewise for the rule that chose the best, so that a later manager keeps them too.
BEST = "hptio.best"

_STEP_FILE = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.hpt")


def file_name(step: int) -> str:
    return f"step-{step:08}.hpt"


def _step_of(path: str) -> int | None:
    return int(match[1]) if (match := _STEP_FILE.fullmatch(path)) else None


def _base_step(path: str, heading: Heading) -> int | None:
    """The step that the file at this path is a delta over."""
    if heading.base is None:
        return None
    return _step_of(posixpath.normpath(posixpath.join(posixpath.dirname(path), heading.base)))


class _Record(NamedTuple):
    base: int | None
    metrics: dict[str, float]
    rule: Rule | None


def _metrics_in(heading: Heading) -> dict[str, float]:
    with suppress(LookupError, ValueError, TypeError, AttributeError):
        return {name: float(x) for name, x in json.loads(heading.metadata[METRICS]).items()}
    return {}


def _rule_in(heading: Heading) -> Rule | None:
    with suppress(LookupError, ValueError, TypeError, OverflowError):
        fields = json.loads(heading.metadata[BEST])
        return Rule(str(fields["metric"]), str(fields["mode"]), int(fields["keep"]))
    return None


class Steps:
    """It remembers what it has read, so only the folder's writer may keep one."""

    def __init__(self, place: Place) -> None:
        self._place = place
        #: None for a file that is absent or does not open.
        self._records: dict[int, _Record | None] = {}

    def listed(self) -> list[int]:
        try:
            names = self._place.folder.names()
        except FileNotFoundError:
            return []
        return sorted(step for step in map(_step_of, names) if step is not None)

    def _heading(self, path: str) -> Heading | None:
        with (
            suppress(FileNotFoundError, CorruptError, FormatError, LimitError),
            closing(self._place.folder.open(path)) as source,
        ):
            if source.read(0, len(MAGIC)) == MAGIC:
                return read_heading(source)
        return None

    def _record(self, step: int) -> _Record | None:
        if step not in self._records:
            heading = self._heading(name := file_name(step))
            self._records[step] = heading and _Record(
                _base_step(name, heading), _metrics_in(heading), _rule_in(heading)
            )
        return self._records[step]

    def forget(self, step: int) -> None:
        self._records.pop(step, None)

    def opens(self, step: int) -> bool:
        return self._record(step) is not None

    def metrics(self, step: int) -> dict[str, float]:
        return record.metrics if (record := self._record(step)) else {}

    def rule(self, step: int) -> Rule | None:
        return record.rule if (record := self._record(step)) else None

    def chain(self, step: int) -> list[int]:
        """The step, its base, that one's base and so on. The last may be absent."""
        chain = [step]
        while (record := self._record(chain[-1])) and record.base not in (None, *chain):
            assert record.base is not None
            chain.append(record.base)
        return chain

    def with_bases(self, steps: Iterable[int]) -> set[int]:
        return {link for step in steps for link in self.chain(step)}

    def needed_by_others(self, steps: Collection[int]) -> dict[int, str]:
        """Those of the steps that another file needs, each with the name of one such file."""
        names = {file_name(step): step for step in steps}
        found = dependents(self._place.folder, names, search=True)
        return {names[name]: delta for name, delta in found.items()}

    def remove(self, steps: Collection[int]) -> None:
        """Oldest first, but a delta before its base: if this is cut short, what is left loads."""
        deltas = defaultdict(list)
        for step in sorted(steps):
            deltas[self.chain(step)[-1]].append(step)
        for related in deltas.values():
            for step in sorted(related, key=lambda step: -len(self.chain(step))):
                with Transaction(
                    self._place.folder, durable=False, replaces_models=False
                ) as change:
                    change.remove(file_name(step))
                self.forget(step)

    def copy_aside(self, steps: Iterable[int]) -> None:
        """With the bases that they need, into the first subfolder that has none of their names."""
        needed = sorted(self.with_bases(steps) & set(self.listed()))
        for number in itertools.count(1):
            aside = ABANDONED if number == 1 else f"{ABANDONED}/{number}"
            if not set(needed) & set(Steps(self._place.at(aside)).listed()):
                return self._place.copy(list(map(file_name, needed)), aside)
