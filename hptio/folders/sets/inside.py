"""Opening a file that another one names."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import TypeAlias

from hptio.checkpoint import Checkpoint
from hptio.errors import CorruptError, FormatError
from hptio.folders.packed import packed_name
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.listing import lies_in
from hptio.storage.source import Source
from hptio.storage.stored import real_path

#: Reads one file of any format, and owns its source from then on.
Read: TypeAlias = Callable[[Source], Checkpoint]

_SNAPSHOT = re.compile(r"(.*)/((?:models|datasets|spaces)--[^/]+)/snapshots/.*")


def _leads_outside(folder: str, path: str) -> bool:
    """In the Hub's cache, every file is a link into a store of blobs."""
    homes = [home := platform.resolve(folder)]
    if cached := _SNAPSHOT.fullmatch(platform.slashed(home)):
        homes += [f"{cached[1]}/{cached[2]}/blobs", platform.resolve(f"{cached[1]}/blobs")]
    return not any(lies_in(real_path(platform.join(folder, path)), home) for home in homes)


def path_inside(folder: Folder, location: str, named_by: str, *, or_packed: bool = False) -> str:
    """Check the path of a file that another names.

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
