"""What a local folder holds, at any depth."""

import errno
import os
import stat
from dataclasses import dataclass, field
from typing import NamedTuple

from hptio.errors import FormatError
from hptio.storage.names import is_ignored
from hptio.storage.publish import temporaries


class Link(NamedTuple):
    """A symbolic link that stays within the tree."""

    #: What it should say, and the path in the tree that this means.
    text: str
    target: str


def is_in_version_control(path: str) -> bool:
    """Git's large files are weights too, but only Git may change them."""
    return any(map(is_ignored, path.split("/")))


def _leaves(relative: str) -> bool:
    return relative.split("/")[0] == ".."


@dataclass
class FileTree:
    """Paths are relative to `root`. A link that leaves the tree counts as what it leads to."""

    root: str
    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    links: dict[str, Link] = field(default_factory=dict)

    @classmethod
    def at(cls, path: str, *, to_copy: bool) -> "FileTree":
        """Unless it is `to_copy`, nothing outside is entered and nothing odd is refused."""
        if stat.S_ISDIR(mode := os.stat(path).st_mode):
            tree = cls(path, folders=[""])
            tree._walk("", (os.path.realpath(path),), to_copy)
            return tree
        if not stat.S_ISREG(mode):
            raise FormatError(f"{path} is neither a file nor a folder")
        return cls(os.path.dirname(path), [os.path.basename(path)])

    def path(self, relative: str) -> str:
        return os.path.join(self.root, relative)

    def _link(self, relative: str, to_copy: bool) -> Link | None:
        text, here = os.readlink(self.path(relative)), os.path.dirname(relative)
        parent, name = os.path.split(os.path.join(self.path(here), text))
        real = os.path.normpath(os.path.join(os.path.realpath(parent), name))
        if _leaves(target := os.path.relpath(real, os.path.realpath(self.root))):
            return None
        strays = os.path.isabs(text) or _leaves(os.path.normpath(os.path.join(here, text)))
        return Link(os.path.relpath(target, here or ".") if strays and to_copy else text, target)

    def _walk(self, inside: str, ancestors: tuple[str, ...], to_copy: bool) -> None:
        for name in sorted(os.listdir(self.path(inside))):
            if temporaries.NAME.fullmatch(name):
                continue
            relative = os.path.join(inside, name)
            is_link = os.path.islink(path := self.path(relative))
            if is_link and (link := self._link(relative, to_copy)):
                self.links[relative] = link
            elif os.path.isfile(path):
                self.files.append(relative)
            elif os.path.isdir(path) and (to_copy or not is_link):
                if (real := os.path.realpath(path)) in ancestors:
                    raise OSError(errno.ELOOP, "a link leads back to a folder above it", path)
                self.folders.append(relative)
                self._walk(relative, (*ancestors, real), to_copy)
            elif to_copy:
                what = "a link to nothing" if is_link else "a pipe, a socket or a device"
                raise FormatError(f"{path} is {what}, and cannot be copied; move it away")
