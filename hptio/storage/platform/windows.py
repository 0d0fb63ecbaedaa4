"""Windows. `posix` says what each name does, and the comments here say what differs.

An open file can be renamed or removed only if whoever opened it allowed that, as hptio does and
Python's `open` does not. Its folder cannot be renamed at all.
"""

import _winapi
import ctypes
import errno
import io
import mmap
import msvcrt
import os
import re
import stat
import struct
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, WIN32_FIND_DATAW
from typing import IO, Any

from hptio.runtime import _core
from hptio.storage.names import temporary_name

assert sys.platform == "win32"

MOVES_OPEN_FILES = False
# A write beyond the end would first fill the gap with zeros.
HAS_SPARSE_WRITES = False
# All of a private mapping counts against the limit of committed memory at once.
HAS_CHEAP_MAPPINGS = False
SEPARATORS = ("/", "\\")
# For 0o700, Python makes an ACL that the files would take along when they move out.
PRIVATE_FOLDER_MODE = 0o777
# The ACL of a file that does not inherit its folder's, and that of a file that adds to it.
ACL, _ADDED_ACL = "protected DACL", "DACL"

_READ, _WRITE, _DELETE = 0x80000000, 0x40000000, 0x10000
_SHARE_ALL, _SHARE_BUT_WRITE = 7, 5
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_OVERLAPPED, _DELETE_ON_CLOSE, _FOLDERS_TOO, _NO_FOLLOW = 1 << 30, 1 << 26, 1 << 25, 1 << 21
_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION = 5, 32, 33
_FILE_RENAME_INFO_EX, _REPLACE_AS_POSIX = 22, 3
_DACL, _DACL_PROTECTED, _INHERITED = 4, 0x1000, 0x10
_FILE_OBJECT, _SET_PROTECTED, _SET_UNPROTECTED = 1, 1 << 31, 1 << 29
# An entry that allows everything to OWNER RIGHTS (S-1-3-4), and that a folder hands down.
_ALL_FOR_OWNER = struct.pack("<BBHIBB5xBI", 0, 3, 20, 0x1F01FF, 1, 1, 3, 4)
_EXCLUSIVE_AT_ONCE = 3
# A lock keeps others from its bytes, so it lies beyond any file's end. This is an OVERLAPPED.
_LOCKED_BYTE = struct.pack("4Q", 0, 0, 1 << 62, 0)

# Virus scanners and indexers hold new files for a moment.
_PAUSES = (0.001, 0.01, 0.05, 0.1, 0.3, 0.5)
# Where a file waits between the two steps of a `replace`.
_ASIDE = ".hptio-replaced"
# A folder's path must leave room for a short name in 260 characters, unless it has this prefix.
_MOST_UNPREFIXED, _LONG_PREFIX = 247, "\\\\?\\"
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[1-9¹²³]) *(\..*)?", re.I | re.S)
_FORBIDDEN = re.compile(r'[\x00-\x1f<>:"|?*\\]')
_JOINED_BYTES = 256 << 10

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)


def _declare(call: Any, result: Any, *arguments: Any) -> Any:
    """Declare a function of the system, so that it raises `OSError` when it fails."""

    def check(value: int | None, *_: object) -> int | None:
        if not value or value == HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    call.restype, call.argtypes, call.errcheck = result, arguments, check
    return call


_create = _declare(
    _kernel32.CreateFileW, HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
)
_reopen = _declare(_kernel32.ReOpenFile, HANDLE, HANDLE, DWORD, DWORD, DWORD)
_find_first = _declare(_kernel32.FindFirstFileW, HANDLE, LPCWSTR, LPVOID)
_find_close = _declare(_kernel32.FindClose, BOOL, HANDLE)
_get_info = _declare(_kernel32.GetFileInformationByHandleEx, BOOL, HANDLE, DWORD, LPVOID, DWORD)
_set_info = _declare(_kernel32.SetFileInformationByHandle, BOOL, HANDLE, DWORD, LPVOID, DWORD)
_lock = _declare(_kernel32.LockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID)
_unlock = _declare(_kernel32.UnlockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, LPVOID)
_get_security = _declare(_advapi32.GetFileSecurityW, BOOL, LPCWSTR, DWORD, LPVOID, DWORD, LPVOID)
# Unlike SetFileSecurityW, this reaches the files that a folder has already. It returns its error.
_set_security = _advapi32.SetNamedSecurityInfoW
_set_security.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, LPVOID, LPVOID, LPVOID


def _descriptor(handle: int) -> int:
    """Wrap a handle in a file descriptor, which then owns it."""
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        _winapi.CloseHandle(handle)
        raise


def _open(
    path: str, access: int, how: int = _OPEN_EXISTING, flags: int = 0, share: int = _SHARE_ALL
) -> int:
    """Open a file by `CreateFileW`. By default, others may still write, rename and remove it."""
    if "\0" in path:
        raise ValueError("embedded null character")
    sys.audit("open", path, None, 0)
    try:
        return _descriptor(_create(path, access, share, None, how, flags, None))
    except OSError as error:
        if error.winerror == _ACCESS_DENIED and os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path) from None
        raise OSError(error.errno, error.strerror, path, error.winerror) from None


# The process.


def require_posix(feature: str) -> None:
    raise OSError(errno.ENOSYS, f"{feature} does not work on Windows; use Linux or WSL for it")


def host_name() -> str:
    return os.environ.get("COMPUTERNAME", "")


def user_id() -> int:
    return 0


def state_home() -> str:
    return os.environ.get("LOCALAPPDATA") or os.path.expanduser("~\\AppData\\Local")


def after_fork(call: Callable[[], object]) -> None:
    pass


def most_descriptors() -> int:
    return 8192


# Paths.


def _without_prefix(path: str) -> str:
    if path.startswith(_LONG_PREFIX + "UNC\\"):
        return "\\\\" + path[8:]
    return path[4:] if path.startswith(_LONG_PREFIX) and path[5:6] == ":" else path


def native(path: str) -> str:
    # The system takes a path with the prefix literally, so that must have no slashes or dots.
    whole = os.path.abspath(plain := _without_prefix(path))
    if len(whole) <= _MOST_UNPREFIXED or whole.startswith((_LONG_PREFIX, "\\\\.\\")):
        return plain
    end = "\\" if path.endswith(SEPARATORS) else ""
    return _LONG_PREFIX + ("UNC" + whole[1:] if whole.startswith("\\\\") else whole) + end


def join(folder: str, *paths: str) -> str:
    if "://" in folder[2:]:
        return "/".join([folder.rstrip("/"), *paths])
    return native(os.path.join(folder, *(path.replace("/", "\\") for path in paths)))


def resolve(path: str | os.PathLike[str]) -> str:
    try:
        return native(os.path.realpath(path := native(os.fspath(path))))
    except OSError:  # Some drivers cannot tell the final path, and Wine cannot if it is long.
        folder, name = os.path.split(path := absolute(os.fspath(path)))
        return join(resolve(folder), name) if name else path


def absolute(path: str) -> str:
    whole = os.path.abspath(path)
    return native(os.path.join(whole, "") if path.endswith(SEPARATORS) else whole)


def slashed(path: str) -> str:
    return _without_prefix(path).replace("\\", "/")


def url_path(path: str) -> str:
    if re.match(r"/?[a-zA-Z]:", path):
        return path.removeprefix("/")
    return path if path.startswith(("/", ".")) else f"//{path}"


def relative(path: str, start: str) -> str | None:
    with suppress(ValueError):  # On another drive.
        return slashed(os.path.relpath(_without_prefix(path), _without_prefix(start)))
    return None


def is_link(path: str) -> bool:
    with suppress(OSError):  # `islink` misses junctions.
        return os.path.islink(path) or (os.path.isdir(path) and not is_real_folder(path))
    return False


def entry_name(path: str) -> str:
    if is_link(path) or not os.path.basename(path):
        return path
    return resolve(path)


def spellings(path: str) -> list[str]:
    _find_close(_find_first(path, ctypes.byref(found := WIN32_FIND_DATAW())))
    # A short name, such as MODEL~1.HPT, finds the long one.
    return [found.cFileName] if found.cFileName.lower() == os.path.basename(path).lower() else []


def name_fault(path: str) -> str | None:
    for name in path.split("/"):
        if found := _FORBIDDEN.search(name):
            return f"Windows allows no {found[0]!r} in a name"
        if name.endswith((".", " ")) and name not in (".", ".."):
            return "Windows drops a dot or a space from the end of a name"
        if device := _DEVICE.fullmatch(name):
            return f"Windows reserves the name {device[1]!r} for a device"
    return None


def is_stream(path: str, status: os.stat_result | None) -> bool:
    # Not `nul.hpt` or `models/nul`, where nobody means a device.
    return path.upper() in ("NUL", "CON") or path.lower().startswith("\\\\.\\pipe\\")


def is_real_folder(path: str) -> bool:
    status = os.lstat(path)
    return stat.S_ISDIR(status.st_mode) and status.st_reparse_tag != stat.IO_REPARSE_TAG_MOUNT_POINT


# Reading and writing.


def _open_to_read(path: str, flags: int) -> int:
    # Without overlapped requests, the threads that read one file would take turns.
    flags = 0 if is_stream(path, None) else _OVERLAPPED
    with suppress(FileNotFoundError):
        return _open(path, _READ, flags=flags)
    undo_interrupted_replace(os.path.dirname(path))
    return _open(path, _READ, flags=flags)


READ_OPENER = _open_to_read


def read_at(descriptor: int, out: memoryview, offset: int) -> int:
    return _core.read_at(descriptor, out, offset)


def write_at(descriptor: int, parts: Sequence[bytes | memoryview], start: int, end: int) -> None:
    for part in [b"".join(parts)] if end - start < _JOINED_BYTES * (len(parts) - 1) else parts:
        _core.write_at(descriptor, part, start)
        start += len(part)


def changed_at(descriptor: int) -> int:
    times = (ctypes.c_int64 * 5)()  # A FILE_BASIC_INFO. `st_ctime` is the creation's time.
    _get_info(msvcrt.get_osfhandle(descriptor), 0, times, ctypes.sizeof(times))
    return int(times[3])


class _Reader(io.FileIO):
    """A file that closes without a warning when its last reference goes."""

    __del__ = io.FileIO.close


def reader_of(file: IO[bytes]) -> IO[bytes]:
    with suppress(OSError):  # One that has been removed cannot be opened again.
        handle = _reopen(msvcrt.get_osfhandle(file.fileno()), _READ, _SHARE_ALL, _OVERLAPPED)
        return _Reader(_descriptor(handle))
    return file


def map_privately(descriptor: int) -> memoryview:
    with suppress(OSError, ValueError):
        return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    return memoryview(b"")


def may_be_bucket(folder: str) -> bool:
    return False


def sync(descriptor: int) -> None:
    os.fsync(descriptor)


def sync_folder(folder: str) -> None:
    with suppress(OSError):  # Not every file system or user can.
        descriptor = _open(folder, _WRITE, flags=_FOLDERS_TOO)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_back(descriptor: int, before: int, size: int) -> None:
    pass


# Making, renaming and removing.


def create(path: str, mode: int) -> int:
    return _open(path, _READ | _WRITE, _CREATE_NEW)


def create_unnamed(folder: str, mode: int) -> tuple[int, str] | None:
    return None


def name_unnamed(descriptor: int, path: str) -> None:
    raise NotImplementedError("every file has a name")


def link(source: str | os.PathLike[str], dest: str | os.PathLike[str]) -> None:
    os.link(source, dest)


def symlink(text: str, path: str) -> None:
    with suppress(OSError):
        os.symlink(text.replace("/", "\\"), path)
    if not os.path.islink(path):
        why = "it is a symbolic link, which cannot be made here; turn on Windows' Developer Mode"
        raise PermissionError(errno.EPERM, why, os.path.basename(path))


def link_or_copy(target: str, path: str) -> None:
    import shutil

    with suppress(OSError):
        return symlink(target, path)
    with suppress(OSError):
        if os.path.isdir(target):
            return _winapi.CreateJunction(target, path)
        if may_write(target):  # To remove a name of a read-only file, it must be made writable.
            return os.link(resolve(target), path)
    if os.path.isdir(target):
        os.makedirs(path, exist_ok=True)
        for name in os.listdir(target):
            link_or_copy(join(target, name), join(path, name))
    else:
        shutil.copyfile(target, path)


def _retry_while_in_use(call: Callable[[], object], path: str) -> None:
    """Make a call, and retry for a second while another program has `path` or a file in it open."""
    for pause in (*_PAUSES, None):
        try:
            call()
            return
        except PermissionError as error:
            is_folder = os.path.isdir(path)
            if error.winerror != _SHARING_VIOLATION and not is_folder:
                raise
            if pause is None:
                what = "a file in it" if is_folder else "it"
                why = f"another program has {what} open; close it there, and try again"
                raise PermissionError(errno.EACCES, why, path) from None
            time.sleep(pause)


def refuse_if_in_use(path: str) -> None:
    with suppress(FileNotFoundError, IsADirectoryError):
        _retry_while_in_use(
            lambda: os.close(_open(path, _DELETE, flags=_NO_FOLLOW | _FOLDERS_TOO)), path
        )


def rename(source: str, dest: str) -> None:
    _retry_while_in_use(lambda: os.rename(source, dest), source)


rename_if_free = rename


def _replace_as_posix(source: str, dest: str) -> None:
    """Replace an open file in one step, as NTFS can since Windows 10."""
    name = os.path.abspath(dest).encode("utf-16-le", "surrogatepass")
    info = struct.pack("IPI", _REPLACE_AS_POSIX, 0, len(name)) + name + bytes(2)
    descriptor = _open(source, _DELETE, flags=_NO_FOLLOW)
    try:
        _set_info(msvcrt.get_osfhandle(descriptor), _FILE_RENAME_INFO_EX, info, len(info))
    finally:
        os.close(descriptor)


def _replace_in_two_steps(source: str, dest: str) -> None:
    """Move the old file aside, where `undo_interrupted_replace` finds it, and the new one in."""
    folder, name = os.path.split(dest)
    while True:
        # Whoever reads or writes there meanwhile undoes the first step, and it is taken again.
        try:
            with suppress(FileExistsError, FileNotFoundError):
                os.mkdir(join(folder, _ASIDE))
            with suppress(FileExistsError, FileNotFoundError):
                rename(dest, join(folder, _ASIDE, name))
            with suppress(FileExistsError):
                return rename(source, dest)
        finally:
            undo_interrupted_replace(folder)
        if os.path.lexists(join(folder, _ASIDE, name)):
            refuse_if_in_use(join(folder, _ASIDE, name))


def replace(source: str, dest: str) -> None:
    with suppress(PermissionError):
        return os.replace(source, dest)
    if not os.path.lexists(dest) or is_real_folder(dest):
        return rename(source, dest)
    refuse_if_in_use(dest)
    refuse_if_in_use(source)  # Or the old file would be out of its place while a scanner reads.
    with suppress(OSError):
        return _replace_as_posix(source, dest)
    _replace_in_two_steps(source, dest)


def undo_interrupted_replace(folder: str) -> None:
    with suppress(OSError):
        if is_real_folder(aside := join(folder, _ASIDE)):
            for name in os.listdir(aside):
                try:
                    os.rename(join(aside, name), join(folder, name))
                except FileExistsError:
                    _hide_and_remove(folder, join(aside, name))
            os.rmdir(aside)


def _unlink(path: str) -> None:
    if not (may_write(path) or os.path.islink(path)):
        os.chmod(path, stat.S_IWRITE)
    os.unlink(path)


def _hide_and_remove(folder: str, path: str) -> None:
    """Rename a file to a temporary in `folder`, and then try to remove that.

    An open file may keep its name until it is closed, and a mapped one until a later sweep.
    """
    try:
        rename(path, hidden := join(folder, temporary_name(host_name())))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        return _unlink(path)
    with suppress(OSError):
        _unlink(hidden)


def remove(path: str) -> None:
    if is_real_folder(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    _hide_and_remove(os.path.dirname(path), path)


# Locks. A folder cannot be locked, so a file beside it stands for it while anyone has that open.


def open_to_lock(path: str) -> int:
    if is_real_folder(path):
        return _open(native(f"{path}.lock"), _READ | _DELETE, _OPEN_ALWAYS, _DELETE_ON_CLOSE)
    return _open(path, _READ, flags=_NO_FOLLOW)


def create_lock(path: str) -> int:
    return create(path, 0o666)


def is_at(descriptor: int, path: str) -> bool:
    try:
        status = os.stat(native(f"{path}.lock") if is_real_folder(path) else path)
        return os.path.samestat(os.fstat(descriptor), status)
    except (FileNotFoundError, PermissionError):  # The latter while it is being removed.
        return False


def lock(descriptor: int, wait: bool) -> None:
    pause = 0.001
    while True:
        try:
            # Ctrl-C could not end the system's own wait.
            byte = ctypes.create_string_buffer(_LOCKED_BYTE)
            _lock(msvcrt.get_osfhandle(descriptor), _EXCLUSIVE_AT_ONCE, 0, 1, 0, byte)
            return
        except OSError as error:
            if error.winerror != _LOCK_VIOLATION:
                raise
        if not wait:
            raise BlockingIOError(errno.EAGAIN, "it is locked")
        time.sleep(pause := min(2 * pause, 0.05))


def unlock(descriptor: int) -> None:
    _unlock(msvcrt.get_osfhandle(descriptor), 0, 1, 0, ctypes.create_string_buffer(_LOCKED_BYTE))


# Who may use a file.


def may_write(path: str) -> bool:
    return os.access(path, os.W_OK)


def set_owner(path: str, uid: int, gid: int) -> None:
    pass


def attributes_of(path: str) -> dict[str, bytes]:
    """A file's ACL, unless all of that is inherited from its folder."""
    size, room = DWORD(), ctypes.create_string_buffer(1 << 17)
    try:
        _get_security(path, _DACL, room, len(room), ctypes.byref(size))
    except OSError:
        return {}
    control, start = struct.unpack_from("<2xH12xI", room)
    if not start:
        return {}
    (count,) = struct.unpack_from("<4xH", room, start)
    entries, at = [], start + 8
    for _ in range(count):
        (length,) = struct.unpack_from("<2xH", room, at)
        entries.append(ctypes.string_at(ctypes.addressof(room) + at, length))
        at += length
    if control & _DACL_PROTECTED:
        return {ACL: _acl_of(count, b"".join(entries))}
    own = [entry for entry in entries if not entry[1] & _INHERITED]
    return {_ADDED_ACL: _acl_of(len(own), b"".join(own))} if own else {}


def _acl_of(count: int, entries: bytes) -> bytes:
    """An ACL structure with so many entries."""
    return struct.pack("<BxHH2x", 2, 8 + len(entries), count) + entries


def set_attribute(path: str, name: str, value: bytes) -> None:
    what = _DACL | (_SET_PROTECTED if name == ACL else _SET_UNPROTECTED)
    if error := _set_security(path, _FILE_OBJECT, what, None, None, value, None):
        raise ctypes.WinError(error)


def acl_for_copy(acl: bytes) -> bytes:
    if acl.endswith(_ALL_FOR_OWNER[4:]):
        return acl
    (count,) = struct.unpack_from("<4xH", acl)
    return _acl_of(count + 1, acl[8:] + _ALL_FOR_OWNER)


def drop_inherited_acl(path: str) -> None:
    pass


def has_writer(path: str) -> bool:
    try:
        os.close(_open(path, _READ, share=_SHARE_BUT_WRITE))
    except PermissionError as error:
        if error.winerror != _SHARING_VIOLATION:
            raise
        return True
    return False
