"""Linux and macOS. Each wait for the disk is short, since Ctrl-C cannot end one.

This module defines the interface. A function that does nothing here has work to do on Windows.
"""

import errno
import fcntl
import mmap
import os
import resource
import signal
import stat
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import IO, Any

#: Whether an open file is in nobody's way: it can be removed, and its folder can be renamed.
MOVES_OPEN_FILES = True
#: Whether a write beyond a file's end is cheap, so that threads may write in any order.
HAS_SPARSE_WRITES = True
#: Whether a private mapping of a file costs memory only for the pages that are written.
HAS_CHEAP_MAPPINGS = True
#: What may end the path of a folder.
SEPARATORS = ("/",)
PRIVATE_FOLDER_MODE = 0o700
#: The attribute that closes a file to users whom its mode would let in.
ACL = "system.posix_acl_access"
#: The `opener` for `open` that lets threads read at once, and others replace the file meanwhile.
READ_OPENER: Callable[[str, int], int] | None = None

_STEP_BYTES = 8 << 20
_BACKLOG_BYTES = 64 << 20
_WAIT, _START = 1, 2  # SYNC_FILE_RANGE_WAIT_BEFORE and SYNC_FILE_RANGE_WRITE.
_FUSE_MAGIC = 0x65735546
# Without MAP_NORESERVE, Linux refuses a private mapping that is larger than memory and swap.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_MOST_PARTS = 1024  # IOV_MAX on Linux and macOS.
# Links in these folders stand for open streams, as /dev/stdout does.
_STREAM_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")


@cache
def _libc() -> Any:
    from ctypes import CDLL, c_int, c_int64, c_size_t, c_ssize_t, c_void_p

    libc = CDLL(None, use_errno=True)
    libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_int64
    libc.mmap.restype = c_ssize_t
    libc.munmap.argtypes = c_void_p, c_size_t
    return libc


# The process.


def require_posix(feature: str) -> None:
    """Raise on a system where the feature cannot work."""


def host_name() -> str:
    return os.uname().nodename


def user_id() -> int:
    """The `st_uid` of this user's files."""
    return os.geteuid()


def state_home() -> str:
    """The folder for a user's state, if `XDG_STATE_HOME` names none."""
    return os.path.expanduser("~/.local/state")


def after_fork(call: Callable[[], object]) -> None:
    """Have a function called in each forked child."""
    os.register_at_fork(after_in_child=call)


def most_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


# Paths.

join = os.path.join
#: As `os.path.realpath`. Each file has one such path.
resolve = os.path.realpath
#: Whether a path is any kind of link that `os.readlink` reads.
is_link = os.path.islink


def native(path: str) -> str:
    """A user's path, spelled so that the system takes it at any length."""
    return path


def absolute(path: str) -> str:
    """The path from the root, with links and dots as they are. A final separator stays."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def slashed(path: str) -> str:
    """A path in the form that `posixpath` takes apart."""
    return path


def url_path(path: str) -> str:
    """The local path for the path of a file:// URL."""
    return path


def relative(path: str, start: str) -> str | None:
    """The relative path from the folder `start`, with slashes. None if there is none."""
    return os.path.relpath(path, start)


def entry_name(path: str) -> str:
    """The spelling that an entry has in its folder, whose path is resolved already."""
    return path


def spellings(path: str) -> list[str]:
    """The names in a path's folder that differ from its own in nothing but case."""
    folder, name = os.path.split(path)
    return [each for each in os.listdir(folder or ".") if each.lower() == name.lower()]


def name_fault(path: str) -> str | None:
    """The reason why the system forbids a name in a path with slashes, or None if it does not."""
    return None


def is_stream(path: str, status: os.stat_result | None) -> bool:
    """Whether a path is a pipe or a device, which is written to instead of being replaced."""
    return status is not None and (
        not stat.S_ISREG(status.st_mode)
        or os.path.dirname(os.path.abspath(path)) in _STREAM_FOLDERS
    )


def is_real_folder(path: str) -> bool:
    """Whether it is a folder, and no kind of link to one. Raises if it is absent."""
    return stat.S_ISDIR(os.lstat(path).st_mode)


# Reading and writing.


def read_at(descriptor: int, out: memoryview, offset: int) -> int:
    """Read into `out` without moving the file's position, and return how many bytes came."""
    return os.preadv(descriptor, [out], offset)


def write_at(descriptor: int, parts: Sequence[bytes | memoryview], start: int, end: int) -> None:
    """Write parts end to end, to fill the file from `start` to `end`."""
    rest = [b"".join(parts)] if len(parts) > _MOST_PARTS else parts
    while start < end:
        if not (count := os.pwritev(descriptor, rest, start)):
            raise BlockingIOError(errno.EAGAIN, "the destination takes no more bytes")
        if (start := start + count) < end:
            rest = [memoryview(b"".join(rest))[count:]]


def changed_at(descriptor: int) -> int:
    """The time of a file's last change. Unlike the mtime, programs do not set it back."""
    return os.fstat(descriptor).st_ctime_ns


def reader_of(file: IO[bytes]) -> IO[bytes]:
    """A file through which `read_at` reads this one, without moving its position."""
    return file


def map_privately(descriptor: int) -> memoryview:
    """Map a whole file, copy-on-write. The view is empty if it cannot be mapped.

    This calls libc, since before Python 3.13 each `mmap.mmap` keeps a descriptor of its own.
    """
    import ctypes

    size, protection = os.fstat(descriptor).st_size, mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(None, size, protection, mmap.MAP_PRIVATE | _NO_RESERVE, descriptor, 0)
    if address == -1:
        return memoryview(b"")
    pages = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(pages, _libc().munmap, address, size).atexit = False
    return memoryview(pages).cast("B")


def may_be_bucket(folder: str) -> bool:
    """Whether FUSE serves the folder, as it does the mounts of object stores."""
    with suppress(OSError):
        if sys.platform == "linux" and not os.major(os.stat(folder).st_dev):
            import ctypes

            status = (ctypes.c_long * 32)()  # A struct statfs, which starts with the type.
            return not _libc().statfs(os.fsencode(folder), status) and status[0] == _FUSE_MAGIC
    return False


def sync(descriptor: int) -> None:
    """Wait until a file is on the disk. On macOS, `fsync` leaves it in the drive's cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:  # Network file systems lack it.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def sync_folder(folder: str) -> None:
    """Wait until a folder's entries are on the disk, where the file system can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES):
            raise


def _sync_range(descriptor: int, start: int, end: int, flags: int) -> None:
    import ctypes

    offset, size = ctypes.c_int64(start), ctypes.c_int64(end - start)
    if _libc().sync_file_range(descriptor, offset, size, flags):
        code = ctypes.get_errno()
        # A failed write is reported once, so the final fsync would not know of it.
        if code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ESPIPE, errno.EPERM):
            raise OSError(code, os.strerror(code))


def write_back(descriptor: int, before: int, size: int) -> None:
    """Keep the disk close behind a file that has grown, so that its fsync has little to do."""
    start, end = before - before % _STEP_BYTES, size - size % _STEP_BYTES
    if start < end and sys.platform == "linux":
        _sync_range(descriptor, start, end, _START)
        if end > _BACKLOG_BYTES:
            _sync_range(descriptor, max(0, start - _BACKLOG_BYTES), end - _BACKLOG_BYTES, _WAIT)


# Making, renaming and removing.


def create(path: str, mode: int) -> int:
    """Open a new file for reading and writing. It can be renamed while it is open."""
    return os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)


def create_unnamed(folder: str, mode: int) -> tuple[int, str] | None:
    """Open a file that vanishes with the process unless it is named, where the system can.

    Returns its descriptor, and a path at which it can be read.
    """
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
            return descriptor, f"/proc/self/fd/{descriptor}"
    return None


def name_unnamed(descriptor: int, path: str) -> None:
    """Give a name to a file from `create_unnamed`."""
    # Only with a descriptor, which an absolute path then overrides, does Python call linkat. That
    # can follow the link in /proc.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def link(source: str | os.PathLike[str], dest: str | os.PathLike[str]) -> None:
    """Give an entry another name. A symbolic link is not followed."""
    os.link(source, dest, follow_symlinks=False)


def symlink(text: str, path: str) -> None:
    os.symlink(text, path)


def link_or_copy(target: str, path: str) -> None:
    """Let a file or folder be read at another path too, by the cheapest means that there is."""
    os.symlink(target, path)


def rename(source: str, dest: str) -> None:
    """Move a file or folder to a name that is free."""
    os.rename(source, dest)


def rename_if_free(source: str, dest: str) -> None:
    """Move a file or folder, but raise `FileExistsError` instead of replacing anything."""
    try:
        link(source, dest)
    except OSError:
        if os.path.lexists(dest):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), dest) from None
        os.rename(source, dest)  # A folder, or a file system without hard links.
    else:
        os.unlink(source)


def replace(source: str, dest: str) -> None:
    """Move a file over another. Whoever has the old file open goes on reading that."""
    os.replace(source, dest)


def undo_interrupted_replace(folder: str) -> None:
    """Undo a `replace` in the folder that was killed halfway."""


def remove(path: str) -> None:
    """Free a file's name at once, even if it is open or read-only."""
    os.unlink(path)


def refuse_if_in_use(path: str) -> None:
    """Raise if another program keeps a file from being replaced or removed."""


# Locks. Each belongs to one opening of a file, and ends with its process.


def open_to_lock(path: str) -> int:
    """Open a file or folder that exists. A link is not followed."""
    # NFS locks only the files that are open for writing.
    access = os.O_RDWR if os.path.isfile(path) and may_write(path) else os.O_RDONLY
    return os.open(path, access | os.O_NOFOLLOW | os.O_NONBLOCK)


def create_lock(path: str) -> int:
    """As `create`, for a file that other users lock too."""
    descriptor = create(path, 0o666)
    with suppress(OSError):
        os.fchmod(descriptor, 0o666)
    return descriptor


def is_at(descriptor: int, path: str) -> bool:
    """Whether what was opened to be locked still has that path."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def lock(descriptor: int, wait: bool) -> None:
    """Lock an open file. Raises `BlockingIOError` if it is taken and `wait` is false.

    Raises another `OSError` where the file system has no locks.
    """
    fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


# Who may use a file.


def may_write(path: str) -> bool:
    return os.access(path, os.W_OK, effective_ids=True)


def set_owner(path: str, uid: int, gid: int) -> None:
    os.chown(path, uid, gid)


def attributes_of(path: str) -> dict[str, bytes]:
    """A file's extended attributes, but not those that grant privileges or sign its content."""
    found = {}
    with suppress(OSError):
        for name in os.listxattr(path) if sys.platform == "linux" else ():
            if name == "security.selinux" or not name.startswith("security."):
                with suppress(OSError):
                    found[name] = os.getxattr(path, name)
    return found


def set_attribute(path: str, name: str, value: bytes) -> None:
    os.setxattr(path, name, value)


def acl_for_copy(acl: bytes) -> bytes:
    """A source's ACL, changed so that it cannot lock out the owner of a copy."""
    return acl  # The mode decides the owner's rights.


def drop_inherited_acl(path: str) -> None:
    """Remove the ACL that a new file has got from its folder."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.removexattr(path, ACL)


def _has_visible_writer(status: os.stat_result) -> bool:
    """Search the descriptors of the processes that this user may inspect."""
    import glob

    for each in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if os.lstat(each).st_mode & stat.S_IWUSR and os.path.samestat(os.stat(each), status):
                return True
    return False


def has_writer(path: str) -> bool:
    """Whether any process has the file open or mapped for writing. macOS does not tell."""
    if sys.platform != "linux":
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
