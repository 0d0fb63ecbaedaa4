"""The view as a FUSE file system."""

import ctypes
import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from hptio.checkpoint.assembled import Assembled
from hptio.errors import FormatError, HptioError
from hptio.folders.options import CommonOptions
from hptio.packing.mount.cache import BlockCache
from hptio.packing.mount.view import Entry, View
from hptio.packing.rewriting import local_source
from hptio.runtime.extras import require
from hptio.storage.source import Source

_FOREVER = 86_400


def _fuse() -> Any:
    advice = "mounting needs FUSE: install fuse3 (apt install fuse3), or macFUSE on macOS"
    try:
        library = require("mfusepy", "mount")
    except OSError as error:
        raise OSError(errno.ENOSYS, advice) from error
    if sys.platform == "linux":
        if not (shutil.which("fusermount3") or shutil.which("fusermount")):
            raise OSError(errno.ENOSYS, advice)
        if not os.access("/dev/fuse", os.R_OK | os.W_OK):
            why = "cannot be opened: run `modprobe fuse`, or give a container `--device /dev/fuse`"
            raise OSError(errno.ENODEV, why, "/dev/fuse")
    return library


class _Operations:
    """Named and called as mfusepy has them."""

    use_ns = True

    def __init__(self, view: View, cache: BlockCache, say: Callable[[str], None], where: str):
        self._view, self._cache, self._say, self._where = view, cache, say, where
        self._owner = {"st_uid": os.getuid(), "st_gid": os.getgid()}
        self._said: set[str] = set()
        self.has_started = False

    def _entry(self, path: str) -> Entry:
        if (entry := self._view.entries.get(path[1:])) is None:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        return entry

    def init(self, path: str) -> None:
        self.has_started = True
        self._say(f"Mounted on {self._where}. Ctrl-C unmounts it.")

    def getattr(self, path: str, fh: int | None = None) -> dict[str, int]:
        mode, mtime, size, _ = self._entry(path)
        times = dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), mtime)
        sizes = {"st_size": size, "st_blocks": -(-size // 512), "st_blksize": 1 << 20}
        return {"st_mode": mode, "st_nlink": 1, **self._owner, **times, **sizes}

    def readdir(self, path: str, fh: int) -> list[tuple[str, int, int]]:
        inside, entries = path[1:], self._view.entries
        names = self._view.children.get(inside, [])
        listed = [(name, entries[os.path.join(inside, name)].mode, 0) for name in names]
        return [(".", stat.S_IFDIR, 0), ("..", stat.S_IFDIR, 0), *listed]

    def readlink(self, path: str) -> str:
        return str(self._entry(path).content)

    def read(self, path: str, size: int, offset: int, fh: int) -> Any:
        content = (entry := self._entry(path)).content
        try:
            if isinstance(content, Assembled):
                parts = list(self._cache.read(content, offset, size))
                if len(parts) == 1:  # mfusepy copies from bytes, or from an array of ctypes.
                    return (ctypes.c_char * len(parts[0])).from_buffer(parts[0])
                return b"".join(parts)
            if isinstance(content, Source):
                data = content.read(offset, size)
                if (descriptor := content.descriptor) is not None:
                    now = os.fstat(descriptor)
                    if (now.st_mtime_ns, now.st_size) != (entry.mtime, entry.size):
                        raise HptioError(f"{content.name} has changed; mount the folder again")
                return data
            raise HptioError(str(content))
        except Exception as error:
            if (message := f"error: {error}") not in self._said:  # The kernel tries again.
                self._said.add(message)
                self._say(message)
            raise OSError(errno.EIO, os.strerror(errno.EIO)) from None


def mount(
    src: str, folder: str, options: CommonOptions, say: Callable[[str], None], allow_other: bool
) -> None:
    """Returns at SIGINT, SIGTERM or an unmount."""
    library, path = _fuse(), local_source(src, options.storage_options)
    point, real = os.path.realpath(folder), os.path.realpath(path)
    if os.path.commonpath([point, real]) == point:
        raise FormatError(f"mounting on {folder} would hide {src} itself; name another folder")
    with ExitStack() as stack:
        view = View(path, options, stack)
        if not os.path.lexists(folder):
            os.makedirs(folder)
            stack.callback(os.rmdir, point)
        if os.listdir(folder):
            raise OSError(errno.ENOTEMPTY, "the mount would hide its files", folder)
        cache = stack.enter_context(closing(BlockCache(options.threads)))
        operations = _Operations(view, cache, say, folder)
        try:
            library.FUSE(
                operations,
                point,
                foreground=True,
                fsname="hptio",
                ro=True,
                default_permissions=True,
                allow_other=allow_other,
                auto_unmount=sys.platform == "linux",
                # Nothing ever changes, so the kernel may keep what it has read.
                kernel_cache=True,
                attr_timeout=_FOREVER,
                entry_timeout=_FOREVER,
            )
        except RuntimeError:  # Which is also how libfuse reports a signal.
            if not operations.has_started:
                raise OSError(errno.EIO, "FUSE could not mount it", folder) from None
