"""The files and the links under the paths that a command was given."""

import errno
import os
import pathlib
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TypeAlias

from hptio.errors import FormatError
from hptio.storage.listing import names_used, real_name
from hptio.storage.names import is_ignored, is_internal
from hptio.storage.publish import temporaries
from hptio.storage.publish.journal import settle
from hptio.storage.stored import exists, is_folder, is_store, real_path
from hptio.storage.urls import is_url, redacted
from hptio.store.links import target_of

Path: TypeAlias = str | os.PathLike[str]

# A downloader may reserve the whole size at once, so such a file can parse while it has holes.
_UNFINISHED = re.compile(
    r"(\.(incomplete|part|partial|crdownload|download|tmp|!qB)|-partial(-\d+)?)$"
)


def is_unfinished(path: str) -> bool:
    return bool(_UNFINISHED.search(path)) or os.path.exists(f"{path}.aria2")


def is_tracked(path: str) -> bool:
    """Whether git has a file in its index. `path` is absolute."""
    if not any((folder / ".git").exists() for folder in pathlib.Path(path).parents):
        return False
    # The monitor is a program that a repository's own settings may name.
    git = ["git", "-c", "core.fsmonitor=false", "--literal-pathspecs", "-C", os.path.dirname(path)]
    with suppress(FileNotFoundError):
        command = [*git, "ls-files", "--", os.path.basename(path)]
        return bool(subprocess.run(command, capture_output=True, check=False).stdout)
    return False


@dataclass
class Found:
    """Each is by its real path, with the name that people know it by."""

    files: dict[str, str] = field(default_factory=dict)
    #: Links into any store.
    links: dict[str, str] = field(default_factory=dict)
    #: Files and folders that a link leads to, but that lie outside the paths.
    outside: dict[str, str] = field(default_factory=dict)
    #: Every entry that is no folder, as it was reached.
    names: list[str] = field(default_factory=list)
    #: The folders that could not be listed, each with the reason.
    unlisted: dict[str, str] = field(default_factory=dict)


def _is_excluded(path: str, patterns: Collection[str]) -> bool:
    """A pattern matches the last parts of a path, or the whole of it."""
    return any(fnmatchcase(path, f"*/{os.path.normpath(each).strip('/')}") for each in patterns)


def _is_blob(path: str) -> bool:
    return os.path.basename(os.path.dirname(path)) == "blobs"


def _walk(
    folder: str, root: str, exclude: Collection[str], tidy: bool, unlisted: dict[str, str]
) -> Iterator[tuple[str, bool]]:
    """Each entry that is no folder, and whether it is excluded."""
    if is_store(folder):
        return
    try:
        if tidy:
            settle(folder)
        with os.scandir(folder) as listed:
            entries = sorted(listed, key=lambda entry: entry.name)
    except (PermissionError, FileNotFoundError) as error:
        unlisted[folder] = str(error.strerror)
        return
    if tidy and any(is_internal(entry.name) for entry in entries):
        temporaries.sweep(folder)
    for entry in (each for each in entries if not (is_ignored(each.name) or each.path == root)):
        is_excluded = _is_excluded(entry.path, exclude)
        if not entry.is_dir(follow_symlinks=False):
            yield entry.path, is_excluded
        elif not is_excluded:
            yield from _walk(entry.path, root, exclude, tidy, unlisted)
        elif "/models--" in entry.path:  # Its blobs may lie outside it, and are excluded too.
            yield from _walk(entry.path, root, ["*"], tidy, {})


def find(paths: Iterable[Path], root: str, exclude: str | Collection[str], *, tidy: bool) -> Found:
    """List files and folders. Within a folder, only a link to a Hub cache's blob is followed.

    With `tidy`, what a killed write has left is finished or removed.
    """
    patterns = [exclude] if isinstance(exclude, str) else exclude
    found, excluded, aliases = Found(), set[str](), dict[str, str]()
    for given in (os.fspath(path) for path in paths):
        if is_url(given):
            raise FormatError(f"{redacted(given)} is not local; a store takes files and folders")
        if not exists(given):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), given)
        if os.path.commonpath([real := real_path(given), root]) == root:
            raise FormatError(f"{given} lies inside the store {root}; name a model's own folder")
        if is_walked := is_folder(real):
            entries = _walk(real, root, patterns, tidy, found.unlisted)
        else:
            entries = iter([(name := real_name(given), _is_excluded(name, patterns))])
            if tidy:
                temporaries.sweep(os.path.dirname(real))
        for name, is_excluded in entries:
            *way, end = names_used(name) if os.path.islink(name) else [name]
            found.names.append(name)
            if is_excluded:
                excluded.add(end)
            elif way and is_walked and not any(map(_is_blob, [*way[1:], end])):
                found.outside[end] = name
            elif end not in aliases or (way and (aliases[end] == end or _is_blob(aliases[end]))):
                aliases[end] = name  # A blob's own name says nothing.
    for end, alias in aliases.items():
        if end not in excluded and os.path.commonpath([end, root]) != root:
            if target_of(end):
                found.links[end] = alias
            elif os.path.isfile(end):
                found.files[end] = alias
    walked = {os.path.join(os.path.dirname(name), "") for name in found.names}
    found.outside = {
        end: name
        for end, name in found.outside.items()
        if not (end in aliases or end in excluded or os.path.islink(end)) and os.path.exists(end)
        if os.path.isfile(end) or not any(each.startswith(end + os.sep) for each in walked)
    }
    return found
