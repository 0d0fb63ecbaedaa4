"""The base of a delta that is being written, and what the delta records of it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, cast

from hptio.checkpoint.held import HeldBase
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.tree import Node, paths_by_tensor
from hptio.errors import warn
from hptio.folders.opening import open_base
from hptio.folders.packed import locate_packed
from hptio.relatives.counterparts import address_in_memory, counterparts_in, names_at
from hptio.storage.folder import Folder, LocalFolder, Src, StorageOptions
from hptio.storage.hub import HubFolder
from hptio.storage.publish.journal import settle_from_above
from hptio.storage.relative import relative_path
from hptio.storage.source import FileSource, Source


def _behind(stream: Src, name: str) -> list[Source]:
    """The local file that a file object reads, if it has one."""
    with suppress(AttributeError, OSError):
        return [FileSource(cast(IO[bytes], stream), name)]
    return []


def unless_saved(root: Node, base: BaseLink | None) -> BaseLink | None:
    """The base, unless it is the very memory that is being saved."""
    if not (base and base.tensors and (paths := paths_by_tensor(root))):
        return base
    for tensor, each in paths.items():
        namesakes = (base.tensors[name] for name in names_at(each) if name in base.tensors)
        address = address_in_memory(tensor)
        if address is None or address not in map(address_in_memory, namesakes):
            return base
    warn("the base holds the very tensors that are saved, so all are whole; give a copy")
    return None


@contextmanager
def linked_base(
    src: Src | HeldBase, home: Folder | None, storage_options: StorageOptions
) -> Iterator[BaseLink]:
    """Open a base for a delta that will lie in `home`."""
    if isinstance(src, HeldBase):
        files = src.lineage.files + src.lineage.base_files
        yield BaseLink(None, src.name, counterparts_in(src.root), files=files)
        return
    if isinstance(src, str | os.PathLike) and os.path.exists(src):
        with suppress(OSError):
            settle_from_above(os.path.dirname(os.path.join(os.path.realpath(src), "")))
    source, folder = place = locate_packed(src, storage_options)
    with open_base(place, storage_options) as base, ExitStack() as stack:
        files = base.lineage.files + base.lineage.base_files + _behind(src, base.name)
        # A whole local path would make the file's bytes depend on where it was made.
        name = file = os.path.basename(base.name)
        if folder and base.name not in (each.name for each in files):
            with suppress(OSError):  # An index or a manifest is closed by now.
                files.append(stack.enter_context(closing(folder.open(file))))
        location = None
        if folder and home:
            location = relative_path(home, folder, file)
            # A folder stays the base when its model is converted, but not once the delta joins it.
            if source is None and location != file:
                location = relative_path(home, folder)
        if isinstance(folder, HubFolder):
            name = folder.pinned(file if source else "")
        elif folder and not isinstance(folder, LocalFolder):
            name = base.name
        elif folder and source is None:
            name = os.path.basename(os.path.abspath(folder.name))
        yield BaseLink(location, name, counterparts_in(base.root), files=files)
