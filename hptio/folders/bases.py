"""The base of a delta that is being written, and what the delta records of it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import IO, cast

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.held import HeldBase
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.tree import Node, paths_by_tensor
from hptio.errors import FormatError, warn
from hptio.folders.opening import open_base
from hptio.folders.packed import locate_packed
from hptio.relatives.counterparts import address_in_memory, counterparts_in, names_at
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder, Src, StorageOptions
from hptio.storage.hub.folder import HubFolder
from hptio.storage.publish.journal import settle_from_above
from hptio.storage.relative import relative_path
from hptio.storage.source import FileSource, Source
from hptio.storage.stored import stored_at


def _behind(stream: Src, name: str) -> list[Source]:
    """The local file that a file object reads, if it has one."""
    with suppress(AttributeError, OSError):
        return [FileSource(cast(IO[bytes], stream), name)]
    return []


def not_being_saved(
    tensors: Mapping[str, StoredTensor], root: Node
) -> dict[str, StoredTensor] | None:
    """The tensors of a base that may serve for a tree. None if they are just those of the tree.

    One that is itself being saved will change as training goes on. It stays only under the name
    that it is saved by, since that is how frozen weights are left out of a file.
    """
    saved = [(address_in_memory(t), names_at(each)) for t, each in paths_by_tensor(root).items()]
    named = {(address, name) for address, names in saved if address for name in names}
    live = {address for address, _ in saved if address}
    held = {n: address_in_memory(t) for n, t in tensors.items()}
    if saved and all(address and address in map(held.get, names) for address, names in saved):
        warn("the base holds the very tensors that are saved, so all are whole; give a copy")
        return None
    return {n: t for n, t in tensors.items() if held[n] not in live or (held[n], n) in named}


def unless_saved(root: Node, base: BaseLink | None) -> BaseLink | None:
    if not (base and base.tensors and any(map(address_in_memory, base.tensors.values()))):
        return base
    tensors = not_being_saved(base.tensors, root)
    return None if tensors is None else replace(base, tensors=tensors)


@contextmanager
def linked_base(
    src: Src | HeldBase, home: Folder | None, storage_options: StorageOptions
) -> Iterator[BaseLink]:
    """Open a base for a delta that will lie in `home`."""
    if isinstance(src, HeldBase):
        files = src.lineage.files + src.lineage.base_files
        yield BaseLink(None, src.name, counterparts_in(src.root), files=files)
        return
    if isinstance(src, str | os.PathLike) and (stored := stored_at(src)) and not stored.link:
        raise FormatError(
            f"{src} lies in a store's view; name the link that leads there as the base"
        )
    if isinstance(src, str | os.PathLike) and os.path.exists(src):
        with suppress(OSError):
            settle_from_above(os.path.dirname(platform.join(platform.resolve(src), "")))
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
