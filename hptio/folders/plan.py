"""Planning a change to one folder: what its new files replace, and in which order they move in."""

import errno
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from hptio.errors import FormatError, format_list
from hptio.folders.choosing import entry_files_among, without_external_data
from hptio.folders.index import ShardIndex
from hptio.folders.names import (
    ENTRY_MARKER,
    RANKS_MANIFEST,
    ModelName,
    WeightsFile,
    parse_name,
    unpacked,
    with_save_id,
)
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.publish.file import publish
from hptio.storage.publish.folder import FileStep

_DISK_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


def _by_model(names: Iterable[str]) -> dict[ModelName, list[WeightsFile]]:
    groups = defaultdict(list)
    for file in filter(None, map(parse_name, names)):
        groups[file.model].append(file)
    return groups


class ExistingFiles:
    """The files in a folder, which need not exist, and its weights and markers by model."""

    def __init__(self, folder: Folder) -> None:
        self.names: set[str] = set()
        with suppress(FileNotFoundError, NotADirectoryError):
            self.names = set(without_external_data(folder, folder.names()))
        self.models = _by_model(sorted(self.names))
        markers = (name for name in self.names if name.startswith(ENTRY_MARKER))
        self.markers = _by_model(name.removeprefix(ENTRY_MARKER) for name in markers)


class NewModel(NamedTuple):
    """The files of one new model, and those that it replaces."""

    #: The single file or the index, whose arrival decides what a load gets.
    entry_file: str
    shards: list[str]
    #: The files of the model that it replaces, with the entry files first.
    earlier: list[WeightsFile]
    #: The entry markers that a killed write has left.
    markers: list[str]


@dataclass
class FolderPlan:
    """What a transaction does to one folder. Files are given by their names in it."""

    new: list[str]
    #: What goes without a new file taking its name.
    removed: list[str] = field(default_factory=list)
    #: The existing files that go, or whose names are taken.
    replaced: list[str] = field(default_factory=list)
    #: What stays, but is passed over from now on.
    hidden: list[str] = field(default_factory=list)
    #: Whether a manifest or an original depends on the exact names of the shards.
    keeps_names: bool = False
    models: list[NewModel] = field(default_factory=list)

    @property
    def others(self) -> list[str]:
        """The new files that belong to no model, such as configs."""
        of_models = {name for model in self.models for name in (model.entry_file, *model.shards)}
        return [name for name in self.new if name not in of_models]

    def add_models(
        self, where: str, existing: ExistingFiles, kept: Collection[str], any_format: bool
    ) -> None:
        """Let each new model replace the files of its name and format, but those that are `kept`.

        With `any_format`, it replaces those of the other formats too.
        """
        for name, files in _by_model(self.new).items():
            if not (entry_file := _entry_file_among(files)):
                continue
            olds = sorted(existing.models.get(name, ()), key=lambda file: file.is_numbered)
            staying = [old for old in olds if old.name in kept]
            forms = {(file.suffix, file.is_saved) for file in files}
            earlier = []
            for old in (old for old in olds if old not in staying):
                is_other_form = entry_file.is_saved and old.is_saved
                if (old.suffix, old.is_saved) in forms or (is_other_form and any_format):
                    earlier.append(old)
                elif is_other_form:
                    self.hidden.append(old.name)
            shards = []
            if entry_file.kind == "index":
                shards = [f.name for f in files if f.is_numbered and f.suffix == entry_file.suffix]
            markers = [ENTRY_MARKER + file.name for file in existing.markers.get(name, ())]
            self.models.append(NewModel(entry_file.name, shards, earlier, markers))
            self.replaced += [file.name for file in earlier]
            # Whoever keeps a form of the model has decided that it may stay beside the new one.
            if entry_file.is_saved and not any(old.is_model for old in staying):
                is_sought = name.is_usual and not name.is_alternative
                pool = existing.names if is_sought else {old.name for old in olds}
                others = pool.difference(
                    (file.name for file in earlier), markers, self.removed, kept
                )
                others |= {"config.json"}.intersection(self.new)
                _check_unambiguous(where, name, [file.name for file in files], others)
        # A config must not arrive over other weights than its own, whatever those are called.
        if any_format and self.models and "config.json" in self.new:
            staying_names = existing.names.difference(self.replaced, kept, self.new)
            entry_files = entry_files_among([*self.new, *sorted(staying_names)])
            if entry_files and staying_names.issuperset(entry_files):
                raise _ambiguity_error(where, entry_files)

    def phases(self, staged: str, durable: bool, mtimes: dict[str, int]) -> list[list[FileStep]]:
        """The steps of a local folder's journal. Markers and interim files go into `staged`."""
        taken = set(self.new)
        of_models = (
            _switch_steps(model, taken, staged, durable, self.keeps_names) for model in self.models
        )
        merged = zip_longest(*of_models, fillvalue=[])
        return [
            _moves(self.others),
            *([step for steps in phase for step in steps] for phase in merged),
            [FileStep(name, mtime=mtimes.get(name)) for name in self.removed],
        ]


def _entry_file_among(files: list[WeightsFile]) -> WeightsFile | None:
    """The entry file of a model's files, or None unless they hold the whole model."""
    kinds, entry_files = (
        {file.kind for file in files},
        entry_files_among([file.name for file in files]),
    )
    is_whole = entry_files and ("whole" in kinds or kinds == {"index", "shard"})
    return parse_name(entry_files[0]) if is_whole else None


def _check_unambiguous(where: str, model: ModelName, new: list[str], others: set[str]) -> None:
    """Refuse a model that a load would pass over, or could not tell from one that stays."""
    entry_files = entry_files_among([*new, *sorted(others)])
    competing = [name for name in entry_files if name not in new]
    has_same_name = model in _by_model(competing) or (
        RANKS_MANIFEST in competing and model == ModelName()
    )
    if competing and (len(competing) == len(entry_files) or has_same_name):
        raise _ambiguity_error(where, competing)


def _ambiguity_error(where: str, competing: list[str]) -> FormatError:
    why = f"{where} holds weights that a load could take for the new ones"
    return FormatError(
        format_list(f"{why}. Remove them, or write elsewhere", [*map(repr, competing)])
    )


def _with_unique_names(model: NewModel, staged: str, durable: bool) -> tuple[list[FileStep], bool]:
    """Steps that move the shards in under names that no earlier index has, and an index of those.

    Also returns whether the shards are still staged under their own names, by hard links.
    """
    here = partial(platform.join, staged)
    rename = partial(with_save_id, save_id=os.urandom(8).hex())
    index = ShardIndex.at(LocalFolder(staged), model.entry_file)
    own = set(map(unpacked, model.shards))
    interim = f".hptio-index-{model.entry_file}"
    with publish(here(interim), durable=durable) as sink:
        sink.write(index.renamed(lambda name: rename(name) if name in own else name).encode())
    with suppress(OSError):
        os.chmod(here(interim), os.stat(here(model.entry_file)).st_mode)
    prefix = ".hptio-shard-"
    try:
        for name in model.shards:
            os.link(here(name), here(prefix + name))
    except OSError as error:
        if error.errno in _DISK_FAILURES:
            raise
        prefix = ""  # The file system has no hard links.
    steps = [FileStep(rename(name), prefix + name) for name in model.shards]
    return [*steps, FileStep(model.entry_file, interim)], bool(prefix)


def _moves(names: Iterable[str]) -> list[FileStep]:
    return [FileStep(name, name) for name in names]


def _removals(names: Iterable[str]) -> list[FileStep]:
    return [FileStep(name) for name in names]


def _switch_steps(
    model: NewModel, taken: set[str], staged: str, durable: bool, keeps_names: bool
) -> list[list[FileStep]]:
    """The phases that replace one model. After each step, a load gets the old weights or the new.

    New shards must not overwrite those that the old index names. So they first move in under
    unique names, with an interim index, and a second round gives them their usual names. That
    holds for any program's loader. Where the entry file's name changes, a marker says which of
    the two counts, to hptio alone. `taken` has the names of all the folder's new files.
    """
    earlier = [file.name for file in model.earlier]
    had_index = any(file.kind == "index" for file in model.earlier)
    # Each round is the shards and then the entry file.
    first, second = _moves([*model.shards, model.entry_file]), []
    if had_index and model.shards and all(with_save_id(n, "0") != n for n in model.shards):
        unique, are_linked = _with_unique_names(model, staged, durable)
        if are_linked:
            first, second = unique, first
        elif not keeps_names:
            first = unique

    old_entry_files = entry_files_among([*earlier, *model.markers])
    old_marker, new_marker = [], []
    if len(old_entry_files) == 1 and old_entry_files != [model.entry_file]:
        old_marker.append(ENTRY_MARKER + old_entry_files[0])
        new_marker.append(ENTRY_MARKER + model.entry_file)
    for marker in old_marker + new_marker:
        os.close(os.open(platform.join(staged, marker), os.O_CREAT | os.O_WRONLY, 0o666))
    # A marker counts only while its file exists, so one without must go before a file gets there.
    idle = [each for each in model.markers if each.removeprefix(ENTRY_MARKER) not in earlier]
    last_markers = set(model.markers).difference(idle, old_marker).union(new_marker)

    # An index reads a shard `X` in the place of `X.hpt`, so `X` goes as soon as no index needs it.
    plain = sorted(set(map(unpacked, model.shards)).intersection(earlier) - taken)
    plain_before, plain_after = ([], plain) if had_index else (plain, [])
    unused = set(model.shards) - {step.name for step in first + second}
    stale = [n for n in earlier if (n not in taken or n in unused) and n not in plain]
    if second:
        stale += [step.name for step in first[:-1]]
    return [
        _removals(idle + plain_before),
        _moves(old_marker),
        first[:-1],
        first[-1:],
        _moves(new_marker) + _removals(old_marker + plain_after),  # From here, the new one counts.
        second[:-1],
        second[-1:],
        _removals(stale),
        _removals(sorted(last_markers)),
    ]
