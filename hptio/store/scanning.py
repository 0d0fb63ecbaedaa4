"""Lists the files and the store links under the paths that a command was given."""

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
from hptio.storage.listing import link_chain, real_name
from hptio.storage.names import is_ignored, is_internal
from hptio.storage.publish import temporaries
from hptio.storage.publish.folder import finish_pending_commit
from hptio.storage.stored import exists, is_folder, is_store, real_path
from hptio.storage.urls import is_url, redacted
from hptio.store.links import target_of

StrPath: TypeAlias = str | os.PathLike[str]

# A downloader may reserve the whole size at once, so such a file can parse while it has holes.
_UNFINISHED = re.compile(
    r"(\.(incomplete|part|partial|crdownload|download|tmp|!qB)|-partial(-\d+)?)$"
)


def is_unfinished_download(path: str) -> bool:
    return bool(_UNFINISHED.search(path)) or os.path.exists(f"{path}.aria2")


def is_tracked_by_git(path: str) -> bool:
    """Whether git has a file in its index. `path` is absolute."""
    if not any((folder / ".git").exists() for folder in pathlib.Path(path).parents):
        return False
    # A repository's own settings could make git run any program as its monitor.
    git = ["git", "-c", "core.fsmonitor=false", "--literal-pathspecs", "-C", os.path.dirname(path)]
    with suppress(FileNotFoundError):
        command = [*git, "ls-files", "--", os.path.basename(path)]
        return bool(subprocess.run(command, capture_output=True, check=False).stdout)
    return False


@dataclass
class ScannedPaths:
    """What lies under some paths. The first three map a real path to its alias.

    An alias is the path that people know: in a Hub cache, the snapshot's link to a blob.
    """

    files: dict[str, str] = field(default_factory=dict)
    #: Links into any store.
    links: dict[str, str] = field(default_factory=dict)
    #: Files and folders that a link leads to, but that lie outside the paths.
    outside: dict[str, str] = field(default_factory=dict)
    #: Every entry that is no folder, as it was reached.
    all_paths: list[str] = field(default_factory=list)
    #: The folders that could not be listed, each with the reason.
    unlistable: dict[str, str] = field(default_factory=dict)


def _is_excluded(path: str, patterns: Collection[str]) -> bool:
    """Whether a pattern matches the last parts of a path, or the whole of it."""
    return any(fnmatchcase(path, f"*/{os.path.normpath(each).strip('/')}") for each in patterns)


def _is_blob(path: str) -> bool:
    return os.path.basename(os.path.dirname(path)) == "blobs"


def _walk(
    folder: str, root: str, exclude: Collection[str], recover: bool, unlistable: dict[str, str]
) -> Iterator[tuple[str, bool]]:
    """Yield each entry that is no folder, and whether it is excluded. `root` is the store's."""
    if is_store(folder):
        return
    try:
        if recover:
            finish_pending_commit(folder)
        with os.scandir(folder) as listed:
            entries = sorted(listed, key=lambda entry: entry.name)
    except (PermissionError, FileNotFoundError) as error:
        unlistable[folder] = str(error.strerror)
        return
    if recover and any(is_internal(entry.name) for entry in entries):
        temporaries.sweep(folder)
    for entry in entries:
        if is_ignored(entry.name) or entry.path == root:
            continue
        is_excluded = _is_excluded(entry.path, exclude)
        if not entry.is_dir(follow_symlinks=False):
            yield entry.path, is_excluded
        elif not is_excluded:
            yield from _walk(entry.path, root, exclude, recover, unlistable)
        elif "/models--" in entry.path:  # Its blobs may lie outside it, and are excluded too.
            yield from _walk(entry.path, root, ["*"], recover, {})


def _checked_real_path(path: str, root: str) -> str:
    if is_url(path):
        raise FormatError(f"{redacted(path)} is not local; a store takes files and folders")
    if not exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    real = real_path(path)
    if os.path.commonpath([real, root]) == root:
        raise FormatError(f"{path} lies inside the store {root}; name a model's own folder")
    return real


def scan_paths(
    paths: Iterable[StrPath], root: str, exclude: str | Collection[str], *, recover: bool
) -> ScannedPaths:
    """List files and folders. Within a folder, only a link to a Hub cache's blob is followed.

    `root` is the store's. With `recover`, what a killed write has left is finished or removed.
    """
    patterns = [exclude] if isinstance(exclude, str) else exclude
    found = ScannedPaths()
    # These go by the path at which a chain of links ends.
    aliases: dict[str, str] = {}
    outside: dict[str, str] = {}
    excluded: set[str] = set()
    for given in (os.fspath(path) for path in paths):
        real = _checked_real_path(given, root)
        if in_folder := is_folder(real):
            entries = _walk(real, root, patterns, recover, found.unlistable)
        else:
            path = real_name(given)
            entries = iter([(path, _is_excluded(path, patterns))])
            if recover:
                temporaries.sweep(os.path.dirname(real))
        for path, is_excluded in entries:
            *links, end = link_chain(path) if os.path.islink(path) else [path]
            found.all_paths.append(path)
            if is_excluded:
                excluded.add(end)
            elif links and in_folder and not any(map(_is_blob, [*links[1:], end])):
                outside[end] = path
            elif end not in aliases or (links and (aliases[end] == end or _is_blob(aliases[end]))):
                aliases[end] = path  # A link's name says more than a blob's own.

    for end, alias in aliases.items():
        if end not in excluded and os.path.commonpath([end, root]) != root:
            if target_of(end):
                found.links[end] = alias
            elif os.path.isfile(end):
                found.files[end] = alias
    walked = {os.path.join(os.path.dirname(path), "") for path in found.all_paths}
    for end, alias in outside.items():
        if end in aliases or end in excluded or os.path.islink(end) or not os.path.exists(end):
            continue
        if os.path.isfile(end) or not any(each.startswith(end + os.sep) for each in walked):
            found.outside[end] = alias
    return found
