"""What new files do to one folder: what they replace, and in which order they move in."""

import errno
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from hptio.errors import FormatError, listing
from hptio.folders.choosing import heads_among, without_external_data
from hptio.folders.index import ShardIndex
from hptio.folders.names import (
    MANIFEST,
    PIN,
    ModelName,
    WeightsFile,
    parse,
    unpacked,
    with_save_id,
)
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.publish.file import publish
from hptio.storage.publish.journal import Step

_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


def by_model(names: Iterable[str]) -> dict[ModelName, list[WeightsFile]]:
    groups = defaultdict(list)
    for file in filter(None, map(parse, names)):
        groups[file.model].append(file)
    return groups


class Present:
    """The names in a folder, which need not exist."""

    def __init__(self, folder: Folder) -> None:
        self.names: set[str] = set()
        with suppress(FileNotFoundError, NotADirectoryError):
            self.names = set(without_external_data(folder, folder.names()))
        self.models = by_model(sorted(self.names))
        self.pins = by_model(name[len(PIN) :] for name in self.names if name.startswith(PIN))


class NewModel(NamedTuple):
    #: The single file or the index, whose arrival decides what a load gets.
    head: str
    shards: list[str]
    #: The files of the model that it replaces, with their heads first.
    earlier: list[WeightsFile]
    #: What a killed write has left.
    pins: list[str]


@dataclass
class Plan:
    """For one folder, by name."""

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
        of_models = {name for model in self.models for name in (model.head, *model.shards)}
        return [name for name in self.new if name not in of_models]

    def add_models(
        self, where: str, present: Present, kept: Collection[str], any_format: bool
    ) -> None:
        """Let each new model replace the files of its name and format, but those that are `kept`.

        With `any_format`, it replaces those of the other formats too.
        """
        for name, files in by_model(self.new).items():
            if not (head := _head_among(files)):
                continue
            olds = sorted(present.models.get(name, ()), key=lambda file: file.is_numbered)
            staying = [old for old in olds if old.name in kept]
            forms = {(file.suffix, file.is_saved) for file in files}
            earlier = []
            for old in (old for old in olds if old not in staying):
                is_other_form = head.is_saved and old.is_saved
                if (old.suffix, old.is_saved) in forms or (is_other_form and any_format):
                    earlier.append(old)
                elif is_other_form:
                    self.hidden.append(old.name)
            shards = [f.name for f in files if f.is_numbered and f.suffix == head.suffix]
            pins = [PIN + file.name for file in present.pins.get(name, ())]
            self.models.append(NewModel(head.name, shards * (head.kind == "index"), earlier, pins))
            self.replaced += [file.name for file in earlier]
            # Whoever keeps a form of the model has decided that it may stay beside the new one.
            if head.is_saved and not any(old.is_model for old in staying):
                is_sought = name.is_usual and not name.is_alternative
                pool = present.names if is_sought else {old.name for old in olds}
                others = pool.difference((file.name for file in earlier), pins, self.removed, kept)
                others |= {"config.json"}.intersection(self.new)
                _check_rivals(where, name, [file.name for file in files], others)
        # A config must not arrive over other weights than its own, whatever those are called.
        if any_format and self.models and "config.json" in self.new:
            staying_names = present.names.difference(self.replaced, kept, self.new)
            heads = heads_among([*self.new, *sorted(staying_names)])
            if heads and staying_names.issuperset(heads):
                raise _rivals_error(where, heads)

    def phases(self, staged: str, durable: bool, mtimes: dict[str, int]) -> list[list[Step]]:
        """The steps for a local folder. Whatever else they move in is made in `staged` now."""
        taken = set(self.new)
        of_models = (
            _switch(model, taken, staged, durable, self.keeps_names) for model in self.models
        )
        merged = zip_longest(*of_models, fillvalue=[])
        return [
            [Step(name, name) for name in self.others],
            *([step for steps in phase for step in steps] for phase in merged),
            [Step(name, mtime=mtimes.get(name)) for name in self.removed],
        ]


def _head_among(files: list[WeightsFile]) -> WeightsFile | None:
    """None unless the files hold a whole model."""
    kinds, heads = {file.kind for file in files}, heads_among([file.name for file in files])
    is_whole = heads and ("whole" in kinds or kinds == {"index", "shard"})
    return parse(heads[0]) if is_whole else None


def _check_rivals(where: str, model: ModelName, new: list[str], others: set[str]) -> None:
    """Refuse a model that a load would pass over, or could not tell from one that stays."""
    heads = heads_among([*new, *sorted(others)])
    rivals = [name for name in heads if name not in new]
    same = {*by_model(rivals), *([ModelName()] if MANIFEST in rivals else [])}
    if rivals and (len(rivals) == len(heads) or model in same):
        raise _rivals_error(where, rivals)


def _rivals_error(where: str, rivals: list[str]) -> FormatError:
    why = f"{where} holds weights that a load could take for the new ones"
    return FormatError(listing(f"{why}. Remove them, or write elsewhere", [*map(repr, rivals)]))


def _with_unique_names(model: NewModel, staged: str, durable: bool) -> tuple[list[Step], bool]:
    """The moves of the shards and of an index under names that no earlier index can hold.

    Also returns whether the shards are still staged under their own names, by hard links.
    """
    here, rename = (
        partial(platform.join, staged),
        partial(with_save_id, save_id=os.urandom(8).hex()),
    )
    index = ShardIndex.at(LocalFolder(staged), model.head)
    own = set(map(unpacked, model.shards))
    provisional = f".hptio-index-{model.head}"
    with publish(here(provisional), durable=durable) as sink:
        sink.write(index.renamed(lambda name: rename(name) if name in own else name).encode())
    with suppress(OSError):
        os.chmod(here(provisional), os.stat(here(model.head)).st_mode)
    head = Step(model.head, provisional)
    try:
        for name in model.shards:
            os.link(here(name), here(f".hptio-shard-{name}"))
    except OSError as error:
        if error.errno in _FAILURES:
            raise
        return [*(Step(rename(name), name) for name in model.shards), head], False
    return [*(Step(rename(name), f".hptio-shard-{name}") for name in model.shards), head], True


def _switch(
    model: NewModel, taken: set[str], staged: str, durable: bool, keeps_names: bool
) -> list[list[Step]]:
    """Steps after each of which a load gets the old weights or the new, in any program.

    Until the head is replaced, shards wait under names that the old index cannot hold. Where the
    head's name changes, an empty pin says which one counts, to hptio alone.
    """
    earlier = [file.name for file in model.earlier]
    had_index = any(file.kind == "index" for file in model.earlier)
    first, second = [Step(name, name) for name in (*model.shards, model.head)], []
    if had_index and model.shards and all(with_save_id(n, "0") != n for n in model.shards):
        unique, are_linked = _with_unique_names(model, staged, durable)
        if are_linked or not keeps_names:
            first, second = unique, (first if are_linked else [])
    # A pin counts only while its file exists, and an index reads `X` in the place of `X.hpt`.
    idle = [pin for pin in model.pins if pin.removeprefix(PIN) not in earlier]
    plain = sorted(set(map(unpacked, model.shards)).intersection(earlier) - taken)
    heads, pins = heads_among([*earlier, *model.pins]), []
    if len(heads) == 1 and heads != [model.head]:
        pins = [PIN + heads[0], PIN + model.head]
        for pin in pins:
            os.close(os.open(platform.join(staged, pin), os.O_CREAT | os.O_WRONLY, 0o666))
    unused = set(model.shards) - {step.name for step in first + second}
    stale = [n for n in earlier if (n not in taken or n in unused) and n not in plain]
    stale += [step.name for step in first[:-1] if second]
    last_pins = set(model.pins).difference(idle, pins).union(pins[1:])
    # An old index may name a plain shard, which then has to outlast it.
    plain_before, plain_after = ([], plain) if had_index else (plain, [])
    return [
        [*map(Step, idle + plain_before)],
        [Step(pin, pin) for pin in pins[:1]],  # The old head counts,
        first[:-1],
        first[-1:],
        [*(Step(pin, pin) for pin in pins[1:]), *map(Step, pins[:1] + plain_after)],  # now the new.
        second[:-1],
        second[-1:],
        [*map(Step, stale)],
        [*map(Step, sorted(last_pins))],
    ]
