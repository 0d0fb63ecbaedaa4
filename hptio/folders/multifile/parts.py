"""What the multi-file readers share: opening a file that another names, and joining the parts."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Any

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.dependencies import Dependencies
from hptio.checkpoint.tree import Node, Path, is_flat
from hptio.errors import CorruptError, FormatError
from hptio.folders.packed import packed_name
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.listing import lies_in
from hptio.storage.source import Source
from hptio.storage.stored import real_path

_SNAPSHOT = re.compile(r"(.*)/((?:models|datasets|spaces)--[^/]+)/snapshots/.*")


def _leads_outside(folder: str, path: str) -> bool:
    """Whether a link leaves its folder. In the Hub's cache, it may lead to the cache's blobs."""
    homes = [home := platform.resolve(folder)]
    if cached := _SNAPSHOT.fullmatch(platform.slashed(home)):
        homes += [f"{cached[1]}/{cached[2]}/blobs", platform.resolve(f"{cached[1]}/blobs")]
    return not any(lies_in(real_path(platform.join(folder, path)), home) for home in homes)


def path_inside(folder: Folder, location: str, named_by: str, *, or_packed: bool = False) -> str:
    """Check that a file which another names exists and lies in the folder, and give its path.

    Whatever is opened ends up in a conversion's output, so it may not be just any file.
    """
    path, what = PurePosixPath(location), f"{named_by} names the file {location!r:.200}"
    is_plain = location.isprintable() and "\\" not in location and "::" not in location
    if not is_plain or path.is_absolute() or ".." in path.parts or "://" in location:
        raise FormatError(f"{what}, which is outside its folder")
    forms = [str(path), packed_name(str(path))] if or_packed else [str(path)]
    if (found := next(filter(folder.has, forms), None)) is None:
        raise CorruptError(f"{what}, which is missing; download it")
    if isinstance(folder, LocalFolder) and _leads_outside(folder.name, found):
        raise FormatError(f"{what}, which is a link that leaves its folder; copy it there")
    return found


def open_inside(folder: Folder, location: str, named_by: str) -> Source:
    return folder.open(path_inside(folder, location, named_by))


def joined_lineage(parts: Sequence[Checkpoint]) -> Dependencies:
    """The files, bases and siblings of all the parts together."""
    return Dependencies(
        [file for each in parts for file in each.dependencies.files],
        [link for each in parts for link in each.dependencies.links],
        siblings=[link for each in parts for link in each.dependencies.siblings],
        packed=[file for each in parts for file in each.dependencies.packed],
    )


def join_checkpoints(
    parts: Sequence[Checkpoint],
    root: Node,
    name: str,
    opened: ExitStack,
    without: Sequence[str] = (),
) -> Checkpoint:
    """One checkpoint of several files, `without` these metadata keys. It takes over `opened`."""
    metadata = {key: value for each in parts[::-1] for key, value in each.metadata.items()}
    return Checkpoint(
        root,
        format=parts[0].format,
        name=name,
        metadata={key: value for key, value in metadata.items() if key not in without},
        stored_bytes=sum(each.stored_bytes for each in parts),
        flat=is_flat(root),
        checksums=all(each.has_checksums for each in parts),
        dependencies=joined_lineage(parts),
        omitted={path: why for each in parts for path, why in each.omitted.items()},
        close=opened.pop_all().close,
    )


def insert_at(root: Any, path: Path, value: Node) -> int:
    """Put a value into a tree at a path, and return by how many items its lists have grown.

    A number in the path stands for a list, whose gaps are None.
    """
    node, grown = root, 0
    for key, next_key in zip(path, [*path[1:], None], strict=True):
        if isinstance(node, list):
            more = max(0, key + 1 - len(node))
            node += [None] * more
            grown += more
        is_taken = (node[key] if isinstance(node, list) else node.get(key)) is not None
        if next_key is None:
            if is_taken:
                raise ValueError("two values have the same path")
            node[key] = value
        elif not is_taken:
            node[key] = {} if type(next_key) is str else []
        node = node[key]
    return grown
