"""The files of a run's steps: listing them, finding their bases, and removing them safely.

A step is one file, or a folder with a file for each rank. Such a folder counts as a step only while
it has its manifest.
"""

import itertools
import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from typing import NamedTuple

from hptio.errors import CorruptError, FormatError, LimitError
from hptio.folders.guard import dependents
from hptio.folders.names import RANK_FILE, RANKS_MANIFEST, STEP_ENTRY_FILE
from hptio.folders.ranks.manifest import BASE_STEP_KEY, read_manifest
from hptio.folders.ranks.reader import open_rank_file
from hptio.folders.transaction import Transaction
from hptio.formats.hpt.framing import MAGIC
from hptio.formats.hpt.reader import read_index_summary
from hptio.storage import platform
from hptio.storage.folder import LocalFolder, StorageOptions, WritableFolder
from hptio.storage.locating import writable_folder
from hptio.storage.urls import is_url, writable_path
from hptio.training.retention import BestRule

#: The subfolder for the steps of a run that was rolled back.
ABANDONED = "abandoned"
#: The key in a step's metadata, so that the metrics appear and go with their step.
METRICS_KEY = "hptio.metrics"
#: Likewise for the rule that chose the best, so that a later manager keeps them too.
BEST_RULE_KEY = "hptio.best"

_STEP = "step-([0-9]{8}|[1-9][0-9]{8,})"
# With a suffix, since users give the bare name to folders of their own.
_STEP_FOLDER = re.compile(rf"{_STEP}\.ranks")
_STEP_NAME = re.compile(rf"{_STEP}\.(hpt|ranks)")
_RANK_PATH = re.compile(rf"{_STEP_FOLDER.pattern}/{RANK_FILE.pattern}")
_UNREADABLE = (FileNotFoundError, NotADirectoryError, CorruptError, FormatError, LimitError)


def folder_name(step: int) -> str:
    return f"step-{step:08}.ranks"


def file_name(step: int) -> str:
    return f"step-{step:08}.hpt"


def _manifest_path(step: int) -> str:
    return f"{folder_name(step)}/{RANKS_MANIFEST}"


def _steps_in(paths: Iterable[str], pattern: re.Pattern[str]) -> set[int]:
    return {int(match[1]) for match in map(pattern.fullmatch, paths) if match}


class _StepInfo(NamedTuple):
    """What a step's header or manifest says."""

    #: The step that it is a delta over.
    base: int | None
    metrics: dict[str, float]
    rule: BestRule | None


def _parse_metrics(metadata: Mapping[str, str]) -> dict[str, float]:
    with suppress(LookupError, ValueError, TypeError, AttributeError):
        return {name: float(x) for name, x in json.loads(metadata[METRICS_KEY]).items()}
    return {}


def _parse_rule(metadata: Mapping[str, str]) -> BestRule | None:
    with suppress(LookupError, ValueError, TypeError, OverflowError):
        fields = json.loads(metadata[BEST_RULE_KEY])
        return BestRule(str(fields["metric"]), str(fields["mode"]), int(fields["keep"]))
    return None


def _parse_info(base: str | None, metadata: Mapping[str, str]) -> _StepInfo:
    """Parse a step's metadata. `base` is its base's path from the run's folder."""
    match = _STEP_NAME.fullmatch(posixpath.normpath(base or ""))
    base_step = int(match[1]) if match else None
    return _StepInfo(base_step, _parse_metrics(metadata), _parse_rule(metadata))


class RunFolder:
    """A `CheckpointManager`'s folder, on a disk or behind a URL."""

    def __init__(self, folder: str | os.PathLike[str], options: StorageOptions) -> None:
        # Refuses the Hub and web servers, which would seem to hold no steps.
        path = writable_path(folder)
        self._path = path if is_url(path) else platform.resolve(path)
        self._options = options
        self.folder = writable_folder(self._path, options)

    def address(self, name: str) -> str:
        """Give the path or URL of a file in the folder, for `save` and `load`."""
        # In a chain such as "dir://run::s3://bucket", the first path is the folder's.
        protocols, mark, rest = self._path.partition("://")
        path, link, outer = rest.partition("::")
        url = f"{protocols}://{posixpath.join(path, name)}{link}{outer}"
        return url if mark else platform.join(self._path, name)

    def at(self, subfolder: str) -> "RunFolder":
        return RunFolder(self.address(subfolder), self._options)

    def paths(self, subfolders: re.Pattern[str]) -> list[str]:
        """List the folder's files, and at least those in the subfolders whose names match."""
        with suppress(FileNotFoundError):
            if not isinstance(self.folder, LocalFolder):
                return self.folder.walk()
            paths, inner = self.folder.names(), os.listdir(self.folder.name)
            for inside in filter(subfolders.fullmatch, inner):
                paths += [f"{inside}/{name}" for name in self.names_in(inside)]
            return paths
        return []

    def names_in(self, subfolder: str) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.folder.at(subfolder).names()
        return []

    def remove(self, names: Iterable[str], subfolder: str = "") -> None:
        """Remove files, unless another needs them. A subfolder goes with its last file."""
        folder = self.folder.at(subfolder)
        with Transaction(folder, durable=False, replaces_models=False) as change:
            for name in names:
                change.remove(name)
        if subfolder and isinstance(folder, LocalFolder):
            with suppress(OSError):
                os.rmdir(folder.name)

    def copy(self, paths: Iterable[str], subfolder: str) -> None:
        """Copy files into a subfolder, durably and in this order, as hard links if possible."""
        for inside, group in itertools.groupby(paths, posixpath.dirname):
            target = self.at(subfolder).folder.at(inside)
            target.create(durable=True)
            for path in group:
                self._copy_file(path, target)
            if isinstance(target, LocalFolder):
                platform.sync_folder(target.name)

    def _copy_file(self, path: str, target: WritableFolder) -> None:
        name = posixpath.basename(path)
        if isinstance(target, LocalFolder):
            with suppress(OSError):
                os.link(platform.resolve(self.address(path)), platform.join(target.name, name))
                return
        # By way of this process, since file systems differ in whether they can copy.
        with closing(self.folder.open(path)) as source, target.new_file(name, True) as sink:
            sink.copy(source)


class Steps:
    """The steps in a run's folder. It caches their headers, so only the writer may keep one."""

    def __init__(self, run_folder: RunFolder) -> None:
        self._run_folder = run_folder
        #: None for a step that is absent or does not open.
        self._infos: dict[int, _StepInfo | None] = {}

    def listed(self) -> list[int]:
        """Give the steps that are in the folder now, oldest first."""
        return sorted(_steps_in(self._run_folder.paths(_STEP_FOLDER), STEP_ENTRY_FILE))

    def name(self, step: int) -> str | None:
        """Give the name of the step's file or folder, or None if it is absent."""
        if self._run_folder.folder.has(file_name(step)):
            return file_name(step)
        return folder_name(step) if self._run_folder.folder.has(_manifest_path(step)) else None

    def _rank_files(self, step: int) -> list[str]:
        return list(filter(RANK_FILE.fullmatch, self._run_folder.names_in(folder_name(step))))

    def files(self, step: int) -> list[str]:
        """Give the paths of a step's files, with the manifest after the ranks' files."""
        ranks = [f"{folder_name(step)}/{name}" for name in self._rank_files(step)]
        entries = filter(self._run_folder.folder.has, [_manifest_path(step), file_name(step)])
        return [*ranks, *entries]

    def _read_info(self, step: int) -> _StepInfo | None:
        folder = self._run_folder.folder
        with suppress(*_UNREADABLE), closing(folder.open(file_name(step))) as source:
            if source.read(0, len(MAGIC)) != MAGIC:
                return None
            summary = read_index_summary(source)
            return _parse_info(summary.base, summary.metadata)
        with suppress(*_UNREADABLE), closing(folder.open(_manifest_path(step))) as source:
            manifest, inside = read_manifest(source), folder.at(folder_name(step))
            for rank in range(len(manifest.trailers)):
                open_rank_file(inside, manifest, rank).close()
            return _parse_info(manifest.metadata.get(BASE_STEP_KEY), manifest.metadata)
        return None

    def _info(self, step: int) -> _StepInfo | None:
        if step not in self._infos:
            self._infos[step] = self._read_info(step)
        return self._infos[step]

    def forget(self, step: int) -> None:
        self._infos.pop(step, None)

    def opens(self, step: int) -> bool:
        """Whether the step is there, and its headers can be read."""
        return self._info(step) is not None

    def metrics(self, step: int) -> dict[str, float]:
        return info.metrics if (info := self._info(step)) else {}

    def rule(self, step: int) -> BestRule | None:
        return info.rule if (info := self._info(step)) else None

    def chain(self, step: int) -> list[int]:
        """Give the step, its base, that one's base and so on. The last may be absent."""
        chain = [step]
        while (info := self._info(chain[-1])) and info.base not in (None, *chain):
            assert info.base is not None
            chain.append(info.base)
        return chain

    def with_bases(self, steps: Iterable[int]) -> set[int]:
        return {link for step in steps for link in self.chain(step)}

    def needed_by_others(self, steps: Collection[int]) -> dict[int, str]:
        """Find the steps that another file has as its base, each with the name of that file."""
        names = {path: step for step in steps for path in self.files(step)}
        found = dependents(self._run_folder.folder, names, search=True)
        return {names[name]: delta for name, delta in found.items()}

    def remove(self, steps: Collection[int]) -> None:
        """Remove steps, each delta before its base, so that what an interruption leaves loads."""
        deltas = defaultdict(list)
        for step in sorted(steps):
            deltas[self.chain(step)[-1]].append(step)
        for related in deltas.values():
            for step in sorted(related, key=lambda step: -len(self.chain(step))):
                self.remove_folder(step)
                self._run_folder.remove([file_name(step)])
                self.forget(step)

    def remove_folder(self, step: int) -> None:
        """Remove a step's folder of ranks, if any. The manifest goes first, which unlists it."""
        if self._run_folder.folder.has(_manifest_path(step)):
            self._run_folder.remove([RANKS_MANIFEST], folder_name(step))
        if ranks := self._rank_files(step):
            self._run_folder.remove(ranks, folder_name(step))

    def clean_and_list(self) -> list[int]:
        """Remove the ranks' files of interrupted saves and removals, and list the steps."""
        paths = self._run_folder.paths(_STEP_FOLDER)
        for step in sorted(_steps_in(paths, _RANK_PATH), reverse=True):  # A delta before its base.
            if not self._run_folder.folder.has(_manifest_path(step)):
                with suppress(FormatError, PermissionError):  # They are a base, or protected.
                    self._run_folder.remove(self._rank_files(step), folder_name(step))
        return sorted(_steps_in(paths, STEP_ENTRY_FILE))

    def copy_to_abandoned(self, steps: Iterable[int]) -> None:
        """Copy steps and their bases to `abandoned`, or to a numbered folder in it on a clash."""
        needed = sorted(self.with_bases(steps) & set(self.listed()))
        for number in itertools.count(1):
            subfolder = ABANDONED if number == 1 else f"{ABANDONED}/{number}"
            if not set(needed) & set(Steps(self._run_folder.at(subfolder)).listed()):
                break
        self._run_folder.copy((path for step in needed for path in self.files(step)), subfolder)
