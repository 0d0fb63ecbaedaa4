"""Folders that appear, or change, all at once."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from hptio.storage.sink import sync_folder

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _exchange(first: str, second: str) -> None:
    import ctypes

    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        raise OSError(errno.ENOSYS, "this system cannot swap two folders", second)
    if rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), second)


def _mirror(folder: str, copy: str, skipped: Collection[str], durable: bool) -> set[int]:
    """Hard-link the folder's content into `copy`. Returns the inodes that were linked."""
    inodes = set()
    for entry in list(os.scandir(folder)):
        target = os.path.join(copy, entry.name)
        if entry.name in skipped:
            continue
        if entry.is_dir(follow_symlinks=False):
            os.mkdir(target, stat.S_IMODE(entry.stat().st_mode) | stat.S_IRWXU)
            inodes |= _mirror(entry.path, target, (), durable)
        else:
            os.link(entry.path, target, follow_symlinks=False)
            inodes.add(os.lstat(target).st_ino)
    if durable:
        sync_folder(copy)
    return inodes


def _rescue(twin: str, folder: str, known: set[int]) -> None:
    """Move over whatever another process put into the twin while it stood in for the folder."""
    for entry in list(os.scandir(twin)):
        target = os.path.join(folder, entry.name)
        if not entry.is_dir(follow_symlinks=False):
            if os.lstat(entry.path).st_ino not in known:
                os.replace(entry.path, target)
        elif os.path.isdir(target):
            _rescue(entry.path, target, known)
        else:
            os.rename(entry.path, target)


def _move_in(new: str, folder: str, stale: Collection[str], durable: bool) -> None:
    """One file at a time. An index makes its shards count, so it comes after them."""
    names = sorted(os.listdir(new), key=lambda name: name.endswith(".index.json"))
    for name in names:
        os.replace(os.path.join(new, name), os.path.join(folder, name))
    for name in set(stale) - set(names):
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))
    if durable:
        sync_folder(folder)


def _swap_in(new: str, folder: str, stale: Collection[str], durable: bool) -> bool:
    """Returns False, with nothing changed, where folders cannot be swapped.

    A twin made of hard links stands in while the folder itself is updated and swapped back. So the
    folder and its subfolders stay the same ones, for their owners and for whoever works in them.
    """
    try:
        twin = tempfile.mkdtemp(".tmp", ".hptio-", os.path.dirname(folder))
    except OSError:
        return False
    try:
        known = _mirror(new, twin, (), False)
        known |= _mirror(folder, twin, {*stale, *os.listdir(new), os.path.basename(new)}, durable)
        shutil.copymode(folder, twin)
        _exchange(twin, folder)
    except BaseException as error:
        shutil.rmtree(twin, ignore_errors=True)
        if isinstance(error, OSError):
            return False
        raise
    # From here on the folder shows the new files. After a failure the original stays beside it.
    if durable:
        sync_folder(os.path.dirname(folder))
    _move_in(os.path.join(twin, os.path.basename(new)), twin, stale, durable)
    _exchange(twin, folder)
    if durable:
        sync_folder(os.path.dirname(folder))
    _rescue(twin, folder, known)
    shutil.rmtree(twin, ignore_errors=True)
    return True


def _keep_modes(new: str, folder: str) -> None:
    for name in os.listdir(new):
        old = os.path.join(folder, name)
        if os.path.isdir(old):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), old)
        with suppress(FileNotFoundError, PermissionError):
            shutil.copymode(old, os.path.join(new, name))


def _make_folders(path: str, durable: bool) -> None:
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path), durable)
        os.makedirs(path, exist_ok=True)
        if durable:
            sync_folder(os.path.dirname(path))


@contextmanager
def publish_folder(
    path: str, stale: Collection[str], *, only_atomically: bool, durable: bool
) -> Iterator[str]:
    """An empty folder, whose files on a clean exit join `path` as those named in `stale` leave it.

    Where that cannot be one step, the files move one by one, unless `only_atomically`.
    """
    folder = os.path.realpath(path)
    parent = os.path.dirname(folder)
    _make_folders(parent, durable)
    # Inside a folder that exists, the files are on its file system even if it is a mount point.
    exists = os.path.isdir(folder)
    new = os.path.join(folder if exists else parent, f".hptio-{os.urandom(8).hex()}.tmp")
    try:
        os.mkdir(new)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    try:
        yield new
        if not exists:
            os.rename(new, folder)
            if durable:
                sync_folder(parent)
            return
        _keep_modes(new, folder)
        if len({*os.listdir(new), *stale}) > 1:
            if _swap_in(new, folder, stale, durable):
                return
            if only_atomically:
                raise OSError(
                    errno.ENOTSUP,
                    "its shards cannot be replaced in one step here; write to a new folder",
                    path,
                )
        _move_in(new, folder, stale, durable)
    finally:
        shutil.rmtree(new, ignore_errors=True)
