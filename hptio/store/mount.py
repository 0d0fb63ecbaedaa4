"""`hptio store mount`: each object's original at `<root>/view/<sha256>/<any name>`."""

import errno
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from hptio.packing.mount import MountEntry, require_fuse, serve
from hptio.storage.publish.locks import folder_lock
from hptio.storage.stored import StoreAddress
from hptio.store.reading import StoredFile

_PATH = re.compile(r"([0-9a-f]{64})(/[^/]+)?")
_FOLDER_MODE = stat.S_IFDIR | 0o555
_MAX_OPEN = 32
_POLL_SECONDS = 0.02


class _StoreView:
    """The `MountedFiles` of a store. They are looked up on demand, and so never stale."""

    cache_seconds = 1

    def __init__(self, root: str) -> None:
        self._root, self._mtime, self._lock = root, time.time_ns(), threading.Lock()
        #: By SHA-256: how often programs have it open, and the objects that were read last.
        self._open_counts: Counter[str] = Counter()
        self._open: OrderedDict[str, StoredFile] = OrderedDict()

    def _stored(self, path: str) -> StoreAddress:
        if match := _PATH.fullmatch(path):
            stored = StoreAddress(self._root, match[1])
            if os.path.lexists(stored.object):
                return stored
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))

    def _name(self, path: str) -> str:
        return os.path.join(self._root, "view", path)

    def entry(self, path: str) -> MountEntry:
        sha256, _, name = path.partition("/")
        # Like a deleted file, an object that is removed lasts for those who have it open.
        file = self._open.get(sha256)
        if not name:
            if path and not file:
                self._stored(path)
            return MountEntry(_FOLDER_MODE, self._mtime, 0)
        status = file.status if file else StoredFile.status_of(self._stored(path), self._name(path))
        return MountEntry(status.st_mode, status.st_mtime_ns, status.st_size)

    def list_folder(self, path: str) -> dict[str, int]:
        """List nothing, so that no backup or search decodes the store or copies the view."""
        return {}

    def source(self, path: str) -> StoredFile:
        sha256 = path.partition("/")[0]
        file = self._open.get(sha256) or StoredFile(self._stored(path), self._name(path))
        with self._lock:
            file = self._open.setdefault(sha256, file)
            self._open.move_to_end(sha256)
            if len(self._open) > _MAX_OPEN:
                self._open.popitem(last=False)  # It closes when its last read ends.
        return file

    def open(self, path: str) -> None:
        sha256 = self._stored(path).sha256
        with self._lock:
            self._open_counts[sha256] += 1
        try:
            self.source(path)
        except BaseException:
            self.release(path)
            raise

    def release(self, path: str) -> StoredFile | None:
        """Close an object with its last user: an open one keeps its disk space once replaced."""
        sha256 = path.partition("/")[0]
        with self._lock:
            self._open_counts[sha256] -= 1
            if self._open_counts[sha256]:
                return None
            del self._open_counts[sha256]
            return self._open.pop(sha256, None)


def _is_served(view: str) -> bool | None:
    """Whether a mount answers there. None for one whose server has died."""
    try:
        os.statvfs(view)  # The kernel may answer `stat` from memory.
    except OSError as error:
        if error.errno in (errno.ENOTCONN, errno.ECONNABORTED, errno.ENXIO):
            return None
        if error.errno != errno.ENOENT:
            raise
    return os.path.ismount(view)


def _unmount_command(view: str) -> list[str]:
    program = next(filter(shutil.which, ("fusermount3", "fusermount")), None)
    return [program, "-uz", view] if program else ["umount", "-f", view]


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _start_in_background(root: str, view: str, threads: int | None) -> None:
    """Start a server that outlives this process and its terminal, and wait until it answers."""
    code = f"import sys, {__name__} as m; m.mount_store(sys.argv[1], threads={threads!r})"
    log = os.path.join(root, "mount.log")
    with open(log, "ab", opener=partial(os.open, mode=0o600)) as messages:
        server = subprocess.Popen(
            [sys.executable, "-P", "-c", code, root],
            stdin=subprocess.DEVNULL,
            stdout=messages,
            stderr=messages,
            cwd="/",
            start_new_session=True,
        )
    threading.Thread(target=server.wait, daemon=True).start()
    while True:
        has_ended = server.returncode is not None  # It also ends if another server was quicker.
        if _is_served(view):
            return
        if has_ended:
            raise OSError(errno.EIO, f"the mount did not start; {log} says why", view)
        time.sleep(_POLL_SECONDS)


def mount_store(
    root: str | os.PathLike[str],
    *,
    background: bool = False,
    threads: int | None = None,
    say: Callable[[str], None] = _say,
) -> None:
    """Serve a store's view, read-only and to this user alone, so that its links lead to files.

    It returns at SIGINT, SIGTERM or an unmount, or with `background` as soon as the view is served.
    """
    require_fuse()
    root = os.path.realpath(root)
    view = os.path.join(root, "view")
    remedy = f"`{shlex.join(_unmount_command(view))}` unmounts it"
    os.makedirs(root, 0o700, exist_ok=True)
    if background:
        was_served = _is_served(view)
        if not was_served:
            _start_in_background(root, view, threads)
        say(f"Mounted on {view}{' already' if was_served else ''}. {remedy}.")
        return
    with ExitStack() as starting:
        starting.enter_context(folder_lock(root, f"mount on {os.uname().nodename}"))
        is_served = _is_served(view)
        if is_served is None:
            subprocess.run(_unmount_command(view), capture_output=True, check=False)
        elif is_served:
            raise OSError(errno.EBUSY, f"it is mounted already; {remedy}", view)
        os.makedirs(view, exist_ok=True)
        serve(_StoreView(root), view, say, threads=threads, on_start=starting.close)
