"""The base of a delta that is being written: what to record of it, and how to keep it safe."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple, cast

from hptio.checkpoint.held import HeldBase
from hptio.checkpoint.lineage import BaseLink
from hptio.errors import FormatError
from hptio.folders.opening import open_base
from hptio.folders.packed import locate_packed
from hptio.formats.hpt.delta import counterparts_in
from hptio.storage.folder import Folder, LocalFolder, Src, StorageOptions
from hptio.storage.relative import is_same_file, relative_path
from hptio.storage.source import FileSource, Source


class Footprint(NamedTuple):
    """The folder that a save writes in, if any, and the files there that it replaces or removes."""

    home: Folder | None
    names: list[str]

    def spare(self, base_files: Iterable[Source], needed_by: str = "the delta") -> None:
        for source in base_files:
            if self.home and any(is_same_file(self.home, name, source) for name in self.names):
                raise _needed(source.name, needed_by)


def _needed(name: str, needed_by: str = "the delta") -> FormatError:
    return FormatError(
        f"this would replace {name}, which {needed_by} needs as its base; write somewhere else"
    )


def _behind(stream: Src, name: str) -> list[Source]:
    """The local file that a file object reads, if it has one."""
    with suppress(AttributeError, OSError):
        return [FileSource(cast(IO[bytes], stream), name)]
    return []


@contextmanager
def linked_base(
    src: Src | HeldBase, save: Footprint, storage_options: StorageOptions
) -> Iterator[BaseLink]:
    if isinstance(src, HeldBase):
        save.spare(files := src.lineage.files + src.lineage.base_files)
        yield BaseLink(None, src.name, counterparts_in(src.root), files=files)
        return
    source, folder = place = locate_packed(src, storage_options)
    with open_base(place, storage_options) as base:
        files = base.lineage.files + base.lineage.base_files
        save.spare(files + _behind(src, base.name))
        # A whole local path would make the file's bytes depend on where it was made.
        name = file = os.path.basename(base.name)
        location = None
        if folder and save.home:
            location = relative_path(save.home, folder, file)
            # An index or a manifest is closed by now, so only its name can tell.
            if location in save.names:
                raise _needed(base.name)
            # A folder stays the base when its model is converted, but not once the delta joins it.
            if source is None and location != file:
                location = relative_path(save.home, folder)
        if folder and not isinstance(folder, LocalFolder):
            name = base.name
        elif folder and source is None:
            name = os.path.basename(os.path.abspath(folder.name))
        yield BaseLink(location, name, counterparts_in(base.root), files=files)
