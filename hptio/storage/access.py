"""Who may use a local file, and whether somebody is writing to it."""

import os
import stat
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from hptio.storage import platform
from hptio.storage.stored import object_reader, status_of, stored_at


class Access(NamedTuple):
    """The mode, the owner, the group and the extended attributes, with the ACL among them."""

    mode: int
    #: -1 leaves a file to whoever made it.
    uid: int
    gid: int
    attributes: dict[str, bytes]

    @classmethod
    def of(cls, path: str) -> "Access":
        if (stored := stored_at(path)) and (stamp := object_reader().stamp_of(stored)):
            access: Access = stamp.access
            return access
        status, attributes = (
            (status_of(path), {}) if stored else (os.stat(path), platform.attributes_of(path))
        )
        bits = 0o3777 if stat.S_ISDIR(status.st_mode) else 0o777
        return cls(status.st_mode & bits, status.st_uid, status.st_gid, attributes)

    def give(self, path: str) -> None:
        """Apply it to a new file. Where the group or the ACL is refused, the mode is narrowed.

        File systems without owners, modes or attributes refuse with all sorts of numbers.
        """
        mode, status = self.mode, os.stat(path)
        if status.st_gid != self.gid:
            try:
                platform.set_owner(path, -1, self.gid)
            except OSError:
                mode &= 0o707 | (mode & 0o7) << 3
        if platform.ACL not in self.attributes:
            platform.drop_inherited_acl(path)
        for name, value in self.attributes.items():
            try:
                platform.set_attribute(path, name, value)
            except OSError:
                mode &= 0o700 if name == platform.ACL else 0o7777
        with suppress(OSError):
            os.chmod(path, mode)
        if self.uid not in (-1, status.st_uid):
            with suppress(OSError):
                platform.set_owner(path, self.uid, -1)

    def limit(self, path: str) -> None:
        """Keep what was made from this file or folder from those who cannot read this."""
        status = os.stat(path)
        public = 0o055 if stat.S_ISDIR(status.st_mode) else 0o044
        if self.mode & public != public or platform.ACL in self.attributes:
            acl = {name: value for name, value in self.attributes.items() if name == platform.ACL}
            Access(status.st_mode & (self.mode | 0o2700) & 0o2777, -1, self.gid, acl).give(path)


def access_if_any(path: str) -> Access | None:
    with suppress(OSError):
        return Access.of(path)
    return None


def is_write_protected(path: str) -> bool:
    """Whether `open(path, "w")` would be refused. A link is replaced, never its target."""
    if platform.may_write(path):
        return False
    return os.path.isfile(path) and not os.path.islink(path)


def version_of(path: str) -> Hashable:
    """A value that changes when the file is written or replaced. None if it is absent."""
    if stored := stored_at(path):
        return stored.sha256
    with suppress(FileNotFoundError, NotADirectoryError):
        status = os.stat(path)
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    return None


def is_open_for_writing(path: str) -> bool:
    """Whether any process has the file open or mapped for writing. macOS does not tell."""
    return not stored_at(path) and platform.has_writer(path)
