"""Who may use a local file, and whether somebody is writing to it."""

import errno
import fcntl
import os
import signal
import stat
import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from hptio.storage.stored import object_reader, status_of, stored_at

_ACL = "system.posix_acl_access"


def _attributes(path: str) -> dict[str, bytes]:
    """Those under `security.` grant privileges or vouch for content, and are not to be copied."""
    found = {}
    with suppress(OSError):
        for name in os.listxattr(path) if sys.platform == "linux" else ():
            if name == "security.selinux" or not name.startswith("security."):
                with suppress(OSError):
                    found[name] = os.getxattr(path, name)
    return found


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
        status, attributes = (status_of(path), {}) if stored else (os.stat(path), _attributes(path))
        bits = 0o3777 if stat.S_ISDIR(status.st_mode) else 0o777
        return cls(status.st_mode & bits, status.st_uid, status.st_gid, attributes)

    def give(self, path: str) -> None:
        """Apply it to a new file. Where the group or the ACL is refused, the mode is narrowed.

        File systems without owners, modes or attributes refuse with all sorts of numbers.
        """
        mode, status = self.mode, os.stat(path)
        if status.st_gid != self.gid:
            try:
                os.chown(path, -1, self.gid)
            except OSError:
                mode &= 0o707 | (mode & 0o7) << 3
        if _ACL not in self.attributes and sys.platform == "linux":
            with suppress(OSError):
                os.removexattr(path, _ACL)  # The folder's default.
        for name, value in self.attributes.items():
            try:
                os.setxattr(path, name, value)
            except OSError:
                mode &= 0o700 if name == _ACL else 0o7777
        with suppress(OSError):
            os.chmod(path, mode)
        if self.uid not in (-1, status.st_uid):
            with suppress(OSError):
                os.chown(path, self.uid, -1)

    def limit(self, path: str) -> None:
        """Keep what was made from this file or folder from those who cannot read this."""
        status = os.stat(path)
        public = 0o055 if stat.S_ISDIR(status.st_mode) else 0o044
        if self.mode & public != public or _ACL in self.attributes:
            acl = {name: value for name, value in self.attributes.items() if name == _ACL}
            Access(status.st_mode & (self.mode | 0o2700) & 0o2777, -1, self.gid, acl).give(path)


def access_if_any(path: str) -> Access | None:
    with suppress(OSError):
        return Access.of(path)
    return None


def is_write_protected(path: str) -> bool:
    """Whether `open(path, "w")` would be refused. A link is replaced, never its target."""
    if os.access(path, os.W_OK, effective_ids=True):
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


def _has_visible_writer(status: os.stat_result) -> bool:
    """Search the descriptors of the processes that this user may inspect."""
    import glob

    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR and os.path.samestat(os.stat(link), status):
                return True
    return False


def is_open_for_writing(path: str) -> bool:
    """Whether any process has the file open or mapped for writing. Only Linux tells."""
    if sys.platform != "linux" or stored_at(path):
        return False
    with open(path, "rb", buffering=0) as file:
        try:
            # Whoever opens a leased file signals the holder, and the usual SIGIO would kill us.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            # Only an owner gets a lease, and NFS answers EAGAIN for files that nobody has open.
            is_certain = error.errno == errno.EAGAIN and os.major(os.fstat(file.fileno()).st_dev)
            return bool(is_certain) or _has_visible_writer(os.fstat(file.fileno()))
    return False
