"""The files of a run's steps: which needs which, and how they leave without breaking another.

A step is one file, or a folder of ranks. Such a folder is a step only while it has its manifest.
"""

import itertools
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from typing import NamedTuple

from hptio.errors import CorruptError, FormatError, LimitError
from hptio.folders.guard import dependents
from hptio.folders.names import MANIFEST, RANK_FILE, STEP_HEAD
from hptio.folders.ranks.manifest import BASE, read_manifest
from hptio.folders.ranks.reader import open_rank_file
from hptio.formats.hpt.container import MAGIC
from hptio.formats.hpt.heading import read_heading
from hptio.training.retention import Rule
from hptio.training.run_folder import RunFolder

ABANDONED = "abandoned"
#: The key in a step's metadata, so that the metrics appear and go with their step.
METRICS = "hptio.metrics"
#: Likewise for the rule that chose the best, so that a later manager keeps them too.
BEST = "hptio.best"

_STEP = "step-([0-9]{8}|[1-9][0-9]{8,})"
# With a suffix, since users give the bare name to folders of their own.
_FOLDER = re.compile(rf"{_STEP}\.ranks")
_NAME = re.compile(rf"{_STEP}\.(hpt|ranks)")
_RANK = re.compile(rf"{_FOLDER.pattern}/{RANK_FILE.pattern}")
_UNREADABLE = (FileNotFoundError, NotADirectoryError, CorruptError, FormatError, LimitError)


def folder_name(step: int) -> str:
    return f"step-{step:08}.ranks"


def file_name(step: int) -> str:
    return f"step-{step:08}.hpt"


def _manifest(step: int) -> str:
    return f"{folder_name(step)}/{MANIFEST}"


def _steps_in(paths: Iterable[str], pattern: re.Pattern[str]) -> set[int]:
    return {int(match[1]) for match in map(pattern.fullmatch, paths) if match}


class _Record(NamedTuple):
    base: int | None
    metrics: dict[str, float]
    rule: Rule | None


def _metrics_in(metadata: Mapping[str, str]) -> dict[str, float]:
    with suppress(LookupError, ValueError, TypeError, AttributeError):
        return {name: float(x) for name, x in json.loads(metadata[METRICS]).items()}
    return {}


def _rule_in(metadata: Mapping[str, str]) -> Rule | None:
    with suppress(LookupError, ValueError, TypeError, OverflowError):
        fields = json.loads(metadata[BEST])
        return Rule(str(fields["metric"]), str(fields["mode"]), int(fields["keep"]))
    return None


def _record_of(base: str | None, metadata: Mapping[str, str]) -> _Record:
    """`base` is a path from the run's folder."""
    match = _NAME.fullmatch(posixpath.normpath(base or ""))
    return _Record(int(match[1]) if match else None, _metrics_in(metadata), _rule_in(metadata))


class Steps:
    """It remembers what it has read, so only the folder's writer may keep one."""

    def __init__(self, run_folder: RunFolder) -> None:
        self._run_folder = run_folder
        #: None for a step that is absent or does not open.
        self._records: dict[int, _Record | None] = {}

    def listed(self) -> list[int]:
        return sorted(_steps_in(self._run_folder.paths(_FOLDER), STEP_HEAD))

    def name(self, step: int) -> str | None:
        """Of its file or its folder, if it is there."""
        if self._run_folder.folder.has(file_name(step)):
            return file_name(step)
        return folder_name(step) if self._run_folder.folder.has(_manifest(step)) else None

    def _rank_files(self, step: int) -> list[str]:
        return list(filter(RANK_FILE.fullmatch, self._run_folder.names_in(folder_name(step))))

    def files(self, step: int) -> list[str]:
        """Their paths. Those that make it a step come last."""
        ranks = [f"{folder_name(step)}/{name}" for name in self._rank_files(step)]
        return [*ranks, *filter(self._run_folder.folder.has, [_manifest(step), file_name(step)])]

    def _read(self, step: int) -> _Record | None:
        folder = self._run_folder.folder
        with suppress(*_UNREADABLE), closing(folder.open(file_name(step))) as source:
            if source.read(0, len(MAGIC)) != MAGIC:
                return None
            heading = read_heading(source)
            return _record_of(heading.base, heading.metadata)
        with suppress(*_UNREADABLE), closing(folder.open(_manifest(step))) as source:
            manifest, inside = read_manifest(source), folder.at(folder_name(step))
            for rank in range(len(manifest.trailers)):
                open_rank_file(inside, manifest, rank).close()
            return _record_of(manifest.metadata.get(BASE), manifest.metadata)
        return None

    def _record(self, step: int) -> _Record | None:
        if step not in self._records:
            self._records[step] = self._read(step)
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
        names = {path: step for step in steps for path in self.files(step)}
        found = dependents(self._run_folder.folder, names, search=True)
        return {names[name]: delta for name, delta in found.items()}

    def remove(self, steps: Collection[int]) -> None:
        """Oldest first, but a delta before its base: if this is cut short, what is left loads."""
        deltas = defaultdict(list)
        for step in sorted(steps):
            deltas[self.chain(step)[-1]].append(step)
        for related in deltas.values():
            for step in sorted(related, key=lambda step: -len(self.chain(step))):
                self.remove_folder(step)
                self._run_folder.remove([file_name(step)])
                self.forget(step)

    def remove_folder(self, step: int) -> None:
        """If it has one. The manifest goes first, so no step is ever listed without its ranks."""
        if self._run_folder.folder.has(_manifest(step)):
            self._run_folder.remove([MANIFEST], folder_name(step))
        if ranks := self._rank_files(step):
            self._run_folder.remove(ranks, folder_name(step))

    def swept(self) -> list[int]:
        """`listed`, after removing the ranks' files of saves and removals that were cut short."""
        paths = self._run_folder.paths(_FOLDER)
        for step in sorted(_steps_in(paths, _RANK), reverse=True):  # A delta before its base.
            if not self._run_folder.folder.has(_manifest(step)):
                with suppress(FormatError, PermissionError):  # Somebody wants them.
                    self._run_folder.remove(self._rank_files(step), folder_name(step))
        return sorted(_steps_in(paths, STEP_HEAD))

    def copy_aside(self, steps: Iterable[int]) -> None:
        """With the bases that they need, into the first subfolder that has none of their names."""
        needed = sorted(self.with_bases(steps) & set(self.listed()))
        for number in itertools.count(1):
            aside = ABANDONED if number == 1 else f"{ABANDONED}/{number}"
            if not set(needed) & set(Steps(self._run_folder.at(aside)).listed()):
                return self._run_folder.copy(
                    (p for step in needed for p in self.files(step)), aside
                )
