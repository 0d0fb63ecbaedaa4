"""A local file's permissions and times, and whether it is being written or has changed."""

import os
import stat
import time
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
        """Read the access of a file or folder. A stored file has that of its original."""
        stored = stored_at(path)
        if stored and (stamp := object_reader().stamp_of(stored)):
            access: Access = stamp.access
            return access
        status = status_of(path) if stored else os.stat(path)
        attributes = {} if stored else platform.attributes_of(path)
        bits = 0o3777 if stat.S_ISDIR(status.st_mode) else 0o777
        return cls(status.st_mode & bits, status.st_uid, status.st_gid, attributes)

    def apply(self, path: str) -> None:
        """Give a new file this access. Where the group or the ACL is refused, narrow the mode.

        Any `OSError` counts as a refusal, since file systems differ in the number that they give.
        """
        mode, status = self.mode, os.stat(path)
        if status.st_gid != self.gid:
            try:
                platform.set_owner(path, -1, self.gid)
            except OSError:
                mode &= 0o707 | (mode & 0o7) << 3  # The wrong group gets no more than anyone.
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

    def for_copy(self) -> "Access":
        """The same access without its owner, since a copy belongs to whoever makes it."""
        attributes = dict(self.attributes)
        if platform.ACL in attributes:
            attributes[platform.ACL] = platform.acl_for_copy(attributes[platform.ACL])
        return self._replace(uid=-1, attributes=attributes)

    def restrict(self, path: str) -> None:
        """Make `path` unreadable to those who cannot read the file that has this access."""
        status = os.stat(path)
        public = 0o055 if stat.S_ISDIR(status.st_mode) else 0o044
        if self.mode & public != public or platform.ACL in self.attributes:
            acl = {name: value for name, value in self.attributes.items() if name == platform.ACL}
            mode = status.st_mode & (self.mode | 0o2700) & 0o2777
            self._replace(mode=mode, attributes=acl).for_copy().apply(path)


class Stamp(NamedTuple):
    """The access and the modification time that a file or folder is to have."""

    access: Access
    mtime: int

    @classmethod
    def of(cls, path: str) -> "Stamp":
        return cls(Access.of(path), status_of(path).st_mtime_ns)

    def for_copy(self) -> "Stamp":
        return self._replace(access=self.access.for_copy())

    def set_time(self, path: str) -> None:
        with suppress(OSError):  # Some file systems keep no time, which is no reason to fail.
            os.utime(path, ns=(time.time_ns(), self.mtime))

    def apply(self, path: str) -> None:
        self.set_time(path)
        self.access.apply(path)


def access_if_any(path: str) -> Access | None:
    """The access of a file or folder, or None if it is absent or cannot be examined."""
    with suppress(OSError):
        return Access.of(path)
    return None


def is_write_protected(path: str) -> bool:
    """Whether a file is read-only. A link never is: it is replaced, not written through."""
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
