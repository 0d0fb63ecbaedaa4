"""Which of a folder's files are its weights."""

import errno
from collections.abc import Callable
from typing import TypeVar

from hptio.errors import FormatError, listing
from hptio.files.heads import heads_among
from hptio.files.names import MANIFEST, RANK_FILE, parse
from hptio.formats.registry import SUFFIXES
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.source import Source

T = TypeVar("T")

_MOST_ATTEMPTS = 10


def weights_in(folder: Folder) -> list[str]:
    """The files that each stand for a checkpoint: single files, indexes and manifests."""
    return heads_among(folder.names())


def open_weights(folder: Folder) -> Source:
    names = weights_in(folder)
    if not names and any(map(RANK_FILE.fullmatch, folder.names())):
        raise FormatError(
            f"{folder.name} holds the files of ranks but no {MANIFEST}: its save never finished, "
            "or this copy is incomplete"
        )
    if not names:
        raise FormatError(f"{folder.name} holds no weights: expected one of {' '.join(SUFFIXES)}")
    if len(names) > 1:
        raise FormatError(
            listing(f"{folder.name} holds several checkpoints; name one", list(map(repr, names)))
        )
    if (file := parse(names[0])) and file.kind == "shard":
        raise FormatError(
            f"{folder.name} holds the shard {names[0]!r} but no index; download the rest"
        )
    return folder.open(names[0])


def read_weights(folder: Folder, read: Callable[[Source], T]) -> T:
    """Starts again if a save gives the folder's head another name meanwhile."""
    for _ in range(_MOST_ATTEMPTS - 1):
        try:
            return read(open_weights(folder))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE) or not isinstance(
                folder, LocalFolder
            ):
                raise
    return read(open_weights(folder))
