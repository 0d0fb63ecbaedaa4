"""The files and the links under the paths that a command was given."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TypeAlias

from hptio.errors import FormatError, warn
from hptio.storage.listing import names_used
from hptio.storage.names import is_ignored, is_internal
from hptio.storage.publish import temporaries
from hptio.storage.publish.journal import settle
from hptio.storage.urls import is_url, redacted
from hptio.store.links import target_of

Path: TypeAlias = str | os.PathLike[str]

# A downloader may reserve the whole size at once, so such a file can parse while it has holes.
_UNFINISHED = re.compile(
    r"(\.(incomplete|part|partial|crdownload|download|tmp|!qB)|-partial(-\d+)?)$"
)


def is_unfinished(path: str) -> bool:
    return bool(_UNFINISHED.search(path)) or os.path.exists(f"{path}.aria2")


@dataclass
class Found:
    """Each is by its real path, with the name that people know it by."""

    files: dict[str, str] = field(default_factory=dict)
    #: Links into any store.
    links: dict[str, str] = field(default_factory=dict)
    #: Files that a link leads to, but that lie outside the paths.
    outside: dict[str, str] = field(default_factory=dict)
    #: Every entry that is no folder, as it was reached.
    names: list[str] = field(default_factory=list)


def _is_excluded(path: str, patterns: Collection[str]) -> bool:
    """A pattern matches the last parts of a path, or the whole of it."""
    return any(fnmatchcase(path, f"*/{each.strip('/')}") for each in patterns)


def _walk(folder: str, root: str, exclude: Collection[str], tidy: bool) -> Iterator[str]:
    try:
        if tidy:
            settle(folder)
        with os.scandir(folder) as listed:
            entries = sorted(listed, key=lambda entry: entry.name)
    except (PermissionError, FileNotFoundError) as error:
        warn(f"{folder} is passed over: {error.strerror}")
        return
    if tidy and any(is_internal(entry.name) for entry in entries):
        temporaries.sweep(folder)
    for entry in entries:
        if not (is_ignored(entry.name) or entry.path == root or _is_excluded(entry.path, exclude)):
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path, root, exclude, tidy)
            else:
                yield entry.path
        elif entry.is_symlink():
            yield entry.path  # What an excluded link leads to is excluded too.


def _end_of(path: str) -> str:
    """The file that a path leads to, or the link that has taken its place."""
    names = names_used(path)
    return next((name for name in names if target_of(name)), names[-1])


def find(paths: Iterable[Path], root: str, exclude: Collection[str], *, tidy: bool) -> Found:
    """List files and folders. Within a folder, only a link to a Hub cache's blob is followed.

    With `tidy`, what a killed write has left is finished or removed.
    """
    found, excluded = Found(), set[str]()
    ends: dict[str, str] = {}
    for given in (os.fspath(path) for path in paths):
        if is_url(given):
            raise FormatError(f"{redacted(given)} is not local; a store takes files and folders")
        if target_of(end := _end_of(given)) is None:
            os.stat(given)
            end = os.path.realpath(given)
        if os.path.commonpath([end, root]) == root:
            raise FormatError(f"{given} lies inside the store {root}; name a model's own folder")
        is_folder = not os.path.islink(end) and os.path.isdir(end)
        if tidy and not is_folder:
            temporaries.sweep(os.path.dirname(end))
        for name in _walk(end, root, exclude, tidy) if is_folder else names_used(given)[:1]:
            is_link = os.path.islink(name)
            end = _end_of(name) if is_link else name
            is_blob = any(
                os.path.basename(os.path.dirname(each)) == "blobs"
                for each in (names_used(name)[1:] if is_link else ())
            )
            found.names.append(name)
            if _is_excluded(name, exclude):
                excluded.add(end)
            elif end == name or is_blob or not is_folder:
                # A blob's own name says nothing, and neither does that of a link among the blobs.
                if end not in ends or os.path.basename(os.path.dirname(ends[end])) == "blobs":
                    ends[end] = name
            elif os.path.isfile(end) and not os.path.islink(end):
                found.outside[end] = name
    for end, name in ends.items():
        if end not in excluded and os.path.commonpath([end, root]) != root:
            if target_of(end):
                found.links[end] = name
            elif os.path.isfile(end):
                found.files[end] = name
    found.outside = {k: v for k, v in found.outside.items() if k not in ends and k not in excluded}
    return found
