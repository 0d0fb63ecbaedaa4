"""The deltas that this process has open. A base does not know its deltas, but these we can tell."""

import os
from contextlib import suppress
from weakref import WeakKeyDictionary

from hptio.checkpoint.lineage import BaseLink, Lineage, SiblingLink
from hptio.storage.source import Source

# By link, which lives as long as any tensor of its delta. No value may hold a link.
_deltas: WeakKeyDictionary[BaseLink | SiblingLink, tuple[list[Source], list[Source]]] = (
    WeakKeyDictionary()
)


def note_open(delta: Lineage) -> None:
    for link in delta.links[:1] or delta.siblings[:1]:
        _deltas[link] = delta.files, delta.base_files


def others_needed(files: list[Source], base_files: list[Source]) -> list[Source]:
    """The packed shards of one model may share tensors, and can be replaced together."""
    own = {file.address for file in files}
    return [file for file in base_files if file.address not in own]


def _still_exists(file: Source) -> bool:
    with suppress(OSError, ValueError):  # Another thread may have closed it.
        descriptor = file.descriptor
        return descriptor is None or os.fstat(descriptor).st_nlink > 0
    return False


def bases_in_use() -> list[Source]:
    found = []
    # Unlike iteration, `keyrefs` is safe while other threads open deltas.
    for link in [reference() for reference in _deltas.keyrefs()]:
        if link is not None and link.is_open:
            files, base_files = _deltas[link]
            if any(map(_still_exists, files)):
                found += others_needed(files, base_files)
    return found
