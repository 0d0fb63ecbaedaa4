"""Folders that appear, or change, all at once."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hptio.storage.platform import freeing
from hptio.storage.publish import journal, temporaries
from hptio.storage.publish.file import blaming, sync_folder
from hptio.storage.publish.locks import turn

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _exchange(first: str, second: str) -> None:
    import ctypes

    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        raise OSError(errno.ENOSYS, "this system cannot swap two folders", second)
    if rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), second)


def _is_index(name: str) -> bool:
    return name.endswith(".index.json")


def _mirror(
    folder: str, twin: str, inside: str, skipped: Collection[str], durable: bool
) -> Iterator[journal.Mark]:
    """Hard-link the content of a subfolder into the twin."""
    source, copy = os.path.join(folder, inside), os.path.join(twin, inside)
    for entry in list(os.scandir(source)):
        path, is_folder = os.path.join(inside, entry.name), entry.is_dir(follow_symlinks=False)
        if path in skipped or (is_folder and temporaries.NAME.fullmatch(entry.name)):
            continue
        with suppress(FileNotFoundError):  # Someone has removed it meanwhile.
            if is_folder:
                os.mkdir(os.path.join(twin, path))
                yield journal.mark(twin, path)
                yield from _mirror(folder, twin, path, skipped, durable)
            else:
                os.link(entry.path, os.path.join(twin, path), follow_symlinks=False)
                yield journal.mark(twin, path)
    found = os.stat(source)
    with suppress(PermissionError):
        os.chown(copy, -1, found.st_gid)
        os.chown(copy, found.st_uid, -1)
    os.chmod(copy, stat.S_IMODE(found.st_mode) | stat.S_IRWXU)
    if durable:
        sync_folder(copy)


def _remove(folder: str, names: Collection[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))


def _move_in(new: str, folder: str, leaving: Collection[str], durable: bool) -> None:
    """One file at a time. An index makes its shards count, so it comes after them."""
    for name in sorted(os.listdir(new), key=_is_index):
        os.replace(os.path.join(new, name), os.path.join(folder, name))
    if durable and leaving:
        sync_folder(folder)
    _remove(folder, leaving)
    if durable:
        sync_folder(folder)


def _make_twin(new: str, folder: str, twin: str, leaving: set[str], durable: bool) -> None:
    os.mkdir(twin)
    replaced = leaving | set(os.listdir(new))
    marks = {*_mirror(new, twin, "", (), False), *_mirror(folder, twin, "", replaced, durable)}
    marks |= {journal.mark(folder, name) for name in replaced & set(os.listdir(folder))}
    journal.write(*os.path.split(twin), marks, durable)


def _swap_in(new: str, folder: str, leaving: set[str], durable: bool) -> bool:
    """Returns False, with nothing changed, where folders cannot be swapped.

    A twin made of hard links stands in while the folder itself is updated and swapped back. So the
    folder and its subfolders stay the same ones, for their owners and for whoever works in them.
    """
    parent, name = os.path.split(folder)
    aside, original = os.path.join(os.path.dirname(new), name), os.stat(folder)

    def bring_back() -> None:
        if not (os.path.isdir(aside) and os.path.samestat(os.stat(aside), original)):
            return
        if durable:
            sync_folder(parent)
        # Whoever works in the folder still sees it, and must not find an index over mixed shards.
        _remove(aside, [*filter(_is_index, [*leaving, *os.listdir(new)])])
        _move_in(new, aside, leaving, durable)
        _exchange(aside, folder)
        if durable:
            sync_folder(parent)

    try:
        try:
            _make_twin(new, folder, aside, leaving, durable)
            _exchange(aside, folder)
        except OSError as error:
            if error.errno in (*_NO_ROOM, errno.EIO):
                raise
            return False
        bring_back()
    except BaseException:
        with suppress(OSError):
            bring_back()
        raise
    return True


def _keep_modes(new: str, folder: str) -> None:
    for name in os.listdir(new):
        old = os.path.join(folder, name)
        if os.path.isdir(old):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), old)
        with suppress(FileNotFoundError, PermissionError):
            shutil.copymode(old, os.path.join(new, name))


def make_folders(path: str, durable: bool) -> None:
    if not os.path.isdir(path):
        make_folders(os.path.dirname(path), durable)
        os.makedirs(path, exist_ok=True)
        if durable:
            sync_folder(os.path.dirname(path))


def _real_place(path: str) -> str:
    """Without links, and where it belongs if it is a working directory that a swap set aside."""
    place = Path()
    for part in Path(os.path.realpath(path)).parts:
        swap = journal.read(str(place)) if temporaries.NAME.fullmatch(place.name) else None
        place = (place.parent if swap and swap.name == part else place) / part
    return str(place)


def _create_work_folder(path: str) -> int | None:
    os.mkdir(path, stat.S_IRWXU)
    with suppress(FileNotFoundError):
        return os.open(path, os.O_RDONLY)
    return None


@contextmanager
def _work_folder(folder: str, home: str) -> Iterator[str]:
    """It starts inside the folder, to get its file system, group and default permissions.

    Then it moves to `home` if it can, out of the way of the swaps of other writers.
    """
    with ExitStack() as stack:
        with turn(home, os.path.basename(folder)):
            first_home = folder if os.path.isdir(folder) else home
            work, _ = stack.enter_context(temporaries.claimed(first_home, _create_work_folder))
            moved = os.path.join(home, os.path.basename(work))
            stack.callback(temporaries.discard, moved)
            try:
                os.rename(work, moved)
            except OSError as error:
                if error.errno in _NO_ROOM:
                    raise
                moved = work
        yield moved


@contextmanager
def publish_folder(
    path: str,
    stale: Collection[str] | Callable[[], Collection[str]],
    *,
    only_atomically: bool,
    durable: bool,
) -> Iterator[str]:
    """An empty folder, whose files on a clean exit join `path` as those named in `stale` leave it.

    Writers take turns at that. A function for `stale` is asked then, and so sees a rival's files.
    Where it cannot be one step, the files move one by one, unless `only_atomically` or an index
    would be replaced.
    """
    folder = _real_place(path)
    parent, name = os.path.split(folder)
    make_folders(parent, durable)
    temporaries.sweep(parent)
    temporaries.sweep(folder)
    is_fixed = os.path.ismount(folder) or not os.access(parent, os.W_OK)
    home = folder if is_fixed and os.path.isdir(folder) else parent
    with freeing() as pin, ExitStack() as stack:
        with blaming(path):
            work = stack.enter_context(_work_folder(folder, home))
            os.mkdir(new := os.path.join(work, ".hptio-new"))
        try:
            yield new
        except KeyboardInterrupt:
            for file in Path(new).glob("*"):
                pin(str(file))
            raise
        with turn(home, name):
            if not os.path.isdir(folder):
                os.rename(new, folder)
                if durable:
                    sync_folder(parent)
                return
            _keep_modes(new, folder)
            names, old = set(os.listdir(new)), set(stale() if callable(stale) else stale)
            for each in old:
                pin(os.path.join(folder, each))
            if len(names | old) > 1:
                if os.path.dirname(work) == parent and _swap_in(new, folder, old - names, durable):
                    temporaries.discard(work)  # While it is still our turn.
                    return
                if only_atomically or any(map(_is_index, old)):
                    raise OSError(
                        errno.ENOTSUP,
                        "its shards cannot be replaced in one step here; write to a new folder",
                        path,
                    )
            _move_in(new, folder, old - names, durable)
