"""Opening the base of a delta that is being written, and deciding what the delta records of it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import IO, cast

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.checkpoint import LoadedBase
from hptio.checkpoint.dependencies import BaseLink
from hptio.checkpoint.tree import Node, paths_by_tensor
from hptio.errors import FormatError, warn
from hptio.folders.opening import open_base
from hptio.folders.packed import locate_packed
from hptio.relatives.counterparts import address_in_memory, counterparts_in, names_at
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder, Location, Src, StorageOptions
from hptio.storage.hub import HubFolder
from hptio.storage.locating import relative_path
from hptio.storage.publish.folder import finish_enclosing_commits
from hptio.storage.source import FileSource, Source
from hptio.storage.stored import stored_at


def _file_behind(stream: Src, name: str) -> list[Source]:
    """The local file that a file object reads, if it has one."""
    with suppress(AttributeError, OSError):
        return [FileSource(cast(IO[bytes], stream), name)]
    return []


def usable_base_tensors(
    tensors: Mapping[str, StoredTensor], root: Node
) -> dict[str, StoredTensor] | None:
    """The tensors of a base that a delta of `root` may use. None if they are just its own.

    One that is itself being saved will change as training goes on. It stays only under the name
    that it is saved by, since that is how frozen weights are left out of a file.
    """
    saved = [(address_in_memory(t), names_at(paths)) for t, paths in paths_by_tensor(root).items()]
    saved_as = {(address, name) for address, names in saved if address for name in names}
    live = {address for address, _ in saved if address}
    addresses = {name: address_in_memory(tensor) for name, tensor in tensors.items()}
    if saved and all(address and address in map(addresses.get, names) for address, names in saved):
        warn("the base holds the very tensors that are saved, so all are whole; give a copy")
        return None
    return {
        name: tensor
        for name, tensor in tensors.items()
        if addresses[name] not in live or (addresses[name], name) in saved_as
    }


def without_saved_tensors(root: Node, base: BaseLink | None) -> BaseLink | None:
    """The base with only its `usable_base_tensors`, or None if there are none."""
    if not (base and base.tensors and any(map(address_in_memory, base.tensors.values()))):
        return base
    tensors = usable_base_tensors(base.tensors, root)
    return None if tensors is None else replace(base, tensors=tensors)


def _recorded_location(base: Location, file: str, home: Folder | None) -> str | None:
    """The relative path by which a delta in `home` finds a base whose entry file is `file`."""
    source, folder = base
    if not (folder and home):
        return None
    location = relative_path(home, folder, file)
    # A folder stays the base when its model is converted, but not once the delta joins it.
    if source is None and location != file:
        return relative_path(home, folder)
    return location


def _recorded_name(base: Location, entry_file: str) -> str:
    """What a delta calls its base. A whole local path would tie its bytes to where it was made."""
    source, folder = base
    file = os.path.basename(entry_file)
    if isinstance(folder, HubFolder):
        return folder.pinned(file if source else "")
    if folder and not isinstance(folder, LocalFolder):
        return entry_file
    if folder and source is None:
        return os.path.basename(os.path.abspath(folder.name))
    return file


@contextmanager
def linked_base(
    src: Src | LoadedBase, home: Folder | None, storage_options: StorageOptions
) -> Iterator[BaseLink]:
    """Open a base for a delta that will lie in `home`."""
    if isinstance(src, LoadedBase):
        files = src.dependencies.files + src.dependencies.base_files
        yield BaseLink(None, src.name, counterparts_in(src.root), files=files)
        return
    if isinstance(src, str | os.PathLike) and (stored := stored_at(src)) and not stored.link:
        raise FormatError(
            f"{src} lies in a store's view; name the link that leads there as the base"
        )
    if isinstance(src, str | os.PathLike) and os.path.exists(src):
        with suppress(OSError):
            finish_enclosing_commits(os.path.dirname(platform.join(platform.resolve(src), "")))
    located = locate_packed(src, storage_options)
    with open_base(located, storage_options) as base, ExitStack() as stack:
        files = (
            base.dependencies.files + base.dependencies.base_files + _file_behind(src, base.name)
        )
        folder, file = located.folder, os.path.basename(base.name)
        if folder and base.name not in (each.name for each in files):
            with suppress(OSError):  # An index or a manifest is closed by now.
                files.append(stack.enter_context(closing(folder.open(file))))
        location = _recorded_location(located, file, home)
        name = _recorded_name(located, base.name)
        yield BaseLink(location, name, counterparts_in(base.root), files=files)
