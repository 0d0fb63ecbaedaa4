"""Listing a local tree, and following its symbolic links."""

import os
import posixpath
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from hptio.errors import FormatError
from hptio.storage import platform
from hptio.storage.access import version_of
from hptio.storage.names import is_internal, is_version_control
from hptio.storage.publish.folder import finish_pending_commit
from hptio.storage.stored import MOST_LINKS, exists, is_file, is_folder, is_store, real_path
from hptio.storage.urls import is_url

_MOST_LISTINGS = 10

#: Whether a link counts as what it leads to, given its path and whether that lies in the tree.
Follows: TypeAlias = Callable[[str, bool], bool]


class Link(NamedTuple):
    """A symbolic link that is not followed."""

    text: str
    #: What a copy must say to lead to the same entry of its own tree, or to the same place outside.
    portable_text: str
    #: The entry of the tree that it names. None if it leaves the tree.
    target: str | None


def real_name(path: str) -> str:
    """A path with its folder resolved. If the entry itself is a link, that is not followed."""
    if is_url(path):
        return path
    folder, name = os.path.split(path)
    return platform.entry_name(platform.join(platform.resolve(folder), name))


def link_chain(path: str) -> list[str]:
    """The entries that a path leads through: each link, and last the file itself."""
    names, end = [real_name(path)], real_path(path)
    while (last := names[-1]) != end and platform.is_link(last) and len(names) < MOST_LINKS:
        names.append(real_name(platform.join(os.path.dirname(last), os.readlink(last))))
    return names


def lies_in(path: str, folder: str) -> bool:
    """Whether a real path is that of the folder, or lies below it."""
    return not _leads_out(platform.relative(path, folder) or "..")


def leads_to_folder(entry: os.DirEntry[str]) -> bool:
    return is_folder(entry) if entry.is_symlink() else entry.is_dir()


def leads_to_file(entry: os.DirEntry[str]) -> bool:
    return is_file(entry) if entry.is_symlink() else entry.is_file()


def _leads_out(relative: str) -> bool:
    return relative.split("/")[0] == ".."


@dataclass
class Listing:
    """The entries of a tree. Paths are relative to `root`, and a folder precedes its content."""

    root: str
    files: list[str] = field(default_factory=list)
    #: The root is among them, as "".
    folders: list[str] = field(default_factory=list)
    links: dict[str, Link] = field(default_factory=dict)
    #: Pipes, sockets, devices and stores.
    special: list[str] = field(default_factory=list)
    #: The `version_of` each entry, to tell later whether it is still what was listed.
    versions: dict[str, Hashable] = field(default_factory=dict)

    def path(self, relative: str) -> str:
        return platform.join(self.root, relative) or "."

    def _relative(self, real: str) -> str:
        return platform.relative(real, platform.resolve(self.root)) or ".."

    def _link(self, relative: str) -> Link:
        text, here = platform.slashed(os.readlink(self.path(relative))), posixpath.dirname(relative)
        real = os.path.normpath(real_name(platform.join(self.path(here), text)))
        if _leads_out(target := self._relative(real)):
            return Link(text, text if os.path.isabs(text) else real, None)
        if os.path.isabs(text) or _leads_out(posixpath.normpath(posixpath.join(here, text))):
            return Link(text, posixpath.relpath(target, here or "."), target)
        return Link(text, text, target)

    def _is_followed(self, relative: str, follows: Follows, above: tuple[str, ...]) -> bool:
        """Whether a link counts as its target. `above` has the real folders on the way to it."""
        real = real_path(path := self.path(relative))
        is_inside = real != real_name(path) and not _leads_out(self._relative(real))
        return exists(path) and real not in above and follows(path, is_inside)

    def _stable_entries(self, inside: str) -> list[os.DirEntry[str]]:
        """List a folder and note its `versions`, until two listings in a row agree."""
        names = None
        for _ in range(_MOST_LISTINGS):
            finish_pending_commit(self.path(inside))
            with os.scandir(self.path(inside)) as found:
                entries = [entry for entry in found if not is_internal(entry.name)]
            before, names = names, {entry.name for entry in entries}
            if names == before:
                break
            for path in (posixpath.join(inside, name) for name in names):
                with suppress(OSError):  # Such as a link to itself.
                    self.versions[path] = version_of(self.path(path))
        return sorted(entries, key=lambda entry: entry.name)

    def _add(
        self, inside: str, follows: Follows, with_version_control: bool, above: tuple[str, ...]
    ) -> None:
        self.folders.append(inside)
        above = (*above, platform.resolve(self.path(inside)))
        for entry in self._stable_entries(inside):
            if is_version_control(entry.name) and not with_version_control:
                continue
            relative = posixpath.join(inside, entry.name)
            is_link = entry.is_symlink() or (entry.is_dir() and platform.is_link(entry.path))
            if is_link and not self._is_followed(relative, follows, above):
                self.links[relative] = self._link(relative)
            elif leads_to_folder(entry) and not is_store(entry.path):
                self._add(relative, follows, with_version_control, above)
            elif leads_to_file(entry):
                self.files.append(relative)
            else:
                self.special.append(relative)


def scan(root: str, follows: Follows, *, with_version_control: bool = False) -> Listing:
    """List a tree. A link that leads nowhere, or back to a folder above it, is never followed."""
    if is_store(root):
        raise FormatError(f"{root} is a store; use `hptio store`, or name a model's own folder")
    listing = Listing(root)
    listing._add("", follows, with_version_control, ())
    return listing
