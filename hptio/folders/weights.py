"""Which of a folder's files are its weights."""

import errno
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TypeAlias

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError, HptioError, listing
from hptio.folders.heads import heads_among
from hptio.folders.names import MANIFEST, RANK_FILE, parse, parts_of
from hptio.folders.twins import hold_the_same, twins_among
from hptio.formats.common.options import ReadOptions
from hptio.formats.registry import HPT, OTHER_SUFFIXES, SUFFIXES
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.source import Source

Read: TypeAlias = Callable[[Source], Checkpoint]

_MOST_ATTEMPTS, _MOST_PROBED = 10, 8


def _was_no_weights_file(folder: Folder, name: str) -> bool:
    """`old.backup` is not among a folder's weights, and packing must not make it so."""
    if (file := parse(name)) and file.suffix == HPT.suffix and not file.model.is_usual:
        with suppress(OSError, HptioError), closing(folder.open(name)) as source:
            return HPT.read(source, ReadOptions()).envelope is not None
    return False


def weights_in(folder: Folder, names: list[str] | None = None) -> list[str]:
    """The files that each stand for a checkpoint: single files, indexes and manifests."""
    heads = heads_among(names := folder.names() if names is None else names)
    if sum(1 for name in names if parse(name)) > 1 and len(heads) <= _MOST_PROBED:
        others = set(names) - {name for name in heads if _was_no_weights_file(folder, name)}
        return heads_among(sorted(others)) or heads
    return heads


def _read_twins(folder: Folder, twins: list[str], read: Read) -> Checkpoint:
    with ExitStack() as failing:
        first = failing.enter_context(read(folder.open(twins[0])))
        with read(folder.open(twins[1])) as second:
            if not hold_the_same(first, second):
                why = f"{folder.name} holds several checkpoints, which differ; name one"
                raise FormatError(listing(why, list(map(repr, twins))))
        failing.pop_all()
    return first


def _exports(present: list[str]) -> list[str]:
    return [
        name
        for name in present
        if name.lower().endswith(OTHER_SUFFIXES) and not name.startswith((".", "random_states"))
    ]


def read_model(folder: Folder, present: list[str], read: Read) -> Checkpoint:
    names = weights_in(folder, present)
    if twins := twins_among(names):
        return _read_twins(folder, twins, read)
    if not names and any(map(RANK_FILE.fullmatch, present)):
        raise FormatError(
            f"{folder.name} holds the files of ranks but no {MANIFEST}: its save never finished, "
            "or this copy is incomplete"
        )
    if not (names := names or _exports(present)):
        raise FormatError(f"{folder.name} holds no weights: expected one of {' '.join(SUFFIXES)}")
    if len(names) > 1:
        raise FormatError(
            listing(f"{folder.name} holds several checkpoints; name one", list(map(repr, names)))
        )
    if missing := [name for name in parts_of(names[0]) if not folder.has(name)]:
        raise FormatError(f"{folder.name} lacks the shard {missing[0]!r}; download the rest")
    if (file := parse(names[0])) and file.kind == "shard" and not parts_of(file.name):
        raise FormatError(
            f"{folder.name} holds the shard {names[0]!r} but no index; download the rest"
        )
    return read(folder.open(names[0]))


def read_weights(folder: Folder, read: Callable[[list[str]], Checkpoint]) -> Checkpoint:
    """`read` gets the folder's names, and starts again if a save renames the head meanwhile."""
    for _ in range(_MOST_ATTEMPTS - 1):
        try:
            return read(folder.names())
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE) or not isinstance(
                folder, LocalFolder
            ):
                raise
    return read(folder.names())
