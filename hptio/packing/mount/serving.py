"""The FUSE server, for a packed folder and for a store."""

import ctypes
import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, Protocol, TypeVar, cast

from hptio.errors import FormatError, HptioError
from hptio.folders.options import CommonOptions
from hptio.packing.mount.cache import BlockCache, Decoded
from hptio.packing.mount.view import Entry, View
from hptio.packing.rewriting import local_source
from hptio.runtime.extras import require
from hptio.runtime.text import printable
from hptio.storage import platform
from hptio.storage.source import Source

T = TypeVar("T")
# One type of array stands for every buffer, since ctypes makes a class for each length.
_MOST_READ_BYTES = 1 << 30


def require_fuse() -> Any:
    """Import mfusepy, or raise with what this machine lacks for mounting."""
    platform.require_posix("mounting")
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


class Files(Protocol):
    """What a mount shows. Paths are relative, and the top is the empty one."""

    #: For how many seconds the kernel may take an entry for unchanged. Its bytes never change.
    lifetime: int

    def entry(self, path: str) -> Entry:
        """Raises `FileNotFoundError`."""

    def modes_in(self, path: str) -> dict[str, int]:
        """The entries of a folder, each with the bits that say what kind it is."""

    def source(self, path: str) -> Source:
        """The bytes of a file that is open."""

    def open(self, path: str) -> None:
        """A program opens a file."""

    def release(self, path: str) -> Source | None:
        """A program closes a file. Returns its source, if that is no longer needed."""


class _Operations:
    """Named and called as mfusepy has them."""

    use_ns = True

    def __init__(
        self,
        files: Files,
        cache: BlockCache,
        say: Callable[[str], None],
        on_start: Callable[[], None],
    ):
        self._files, self._cache, self._say, self._on_start = files, cache, say, on_start
        self._owner = {"st_uid": os.getuid(), "st_gid": os.getgid()}
        self._said: set[str] = set()
        self.has_started = False

    def _failure(self, error: Exception) -> OSError:
        """Programs get only a number, so the reason is said here, once: the kernel tries again."""
        if (message := f"error: {printable(str(error))}") not in self._said:
            self._said.add(message)
            self._say(message)
        return OSError(errno.EIO, os.strerror(errno.EIO))

    def _ask(self, question: Callable[[str], T], path: str) -> T:
        try:
            return question(path[1:])
        except (FileNotFoundError, PermissionError):
            raise
        except Exception as error:
            raise self._failure(error) from None

    def init(self, path: str) -> None:
        self.has_started = True
        self._on_start()

    def getattr(self, path: str, fh: int | None = None) -> dict[str, int]:
        mode, mtime, size, _ = self._ask(self._files.entry, path)
        times = dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), mtime)
        sizes = {"st_size": size, "st_blocks": -(-size // 512), "st_blksize": 1 << 20}
        return {"st_mode": mode, "st_nlink": 1, **self._owner, **times, **sizes}

    def readdir(self, path: str, fh: int) -> list[tuple[str, int, int]]:
        modes = {".": stat.S_IFDIR, "..": stat.S_IFDIR} | self._ask(self._files.modes_in, path)
        return [(name, mode, 0) for name, mode in modes.items()]

    def readlink(self, path: str) -> str:
        return str(self._ask(self._files.entry, path).content)

    def open(self, path: str, flags: int) -> int:
        self._ask(self._files.open, path)
        return 0

    def release(self, path: str, fh: int) -> None:
        if source := self._files.release(path[1:]):
            self._cache.forget(source)
            source.close()

    def read(self, path: str, offset: int, out: memoryview) -> int:
        """Unlike mfusepy's, this fills the library's own buffer."""
        try:
            source = self._files.source(path[1:])
            out = out[: max(0, source.size - offset)]
            if hasattr(source, "cuts"):
                self._cache.read_into(cast(Decoded, source), offset, out)
                return len(out)
            source.read_into(offset, out)
            if (descriptor := source.descriptor) is not None:
                now, entry = os.fstat(descriptor), self._files.entry(path[1:])
                if (now.st_mtime_ns, now.st_size) != (entry.mtime, entry.size):
                    raise HptioError(f"{source.name} has changed; mount the folder again")
            return len(out)
        except Exception as error:
            raise self._failure(error) from None


def serve(
    files: Files,
    folder: str,
    say: Callable[[str], None],
    *,
    threads: int | None = None,
    allow_other: bool = False,
    on_start: Callable[[], None] = lambda: None,
) -> None:
    """Mount the files on an empty folder. Returns at SIGINT, SIGTERM or an unmount."""
    if os.listdir(folder):
        raise OSError(errno.ENOTEMPTY, "the mount would hide its files", folder)

    class Server(require_fuse().FUSE):  # type: ignore[misc]
        def read(self, path: bytes, buffer: Any, size: int, offset: int, info: Any) -> int:
            array = (ctypes.c_ubyte * _MOST_READ_BYTES).from_address(
                ctypes.addressof(buffer.contents)
            )
            return operations.read(
                path.decode(self.encoding, self.errors), offset, memoryview(array).cast("B")[:size]
            )

    def start() -> None:
        on_start()
        say(f"Mounted on {folder}. Ctrl-C unmounts it.")

    with closing(BlockCache(threads)) as cache:
        operations = _Operations(files, cache, say, start)
        try:
            Server(
                operations,
                os.path.realpath(folder),
                foreground=True,
                fsname="hptio",
                ro=True,
                default_permissions=True,
                allow_other=allow_other,
                auto_unmount=sys.platform == "linux",
                kernel_cache=True,
                attr_timeout=files.lifetime,
                entry_timeout=files.lifetime,
            )
        except RuntimeError:  # Which is also how libfuse reports a signal.
            if not operations.has_started:
                raise OSError(errno.EIO, "FUSE could not mount it", folder) from None


def mount(
    src: str, folder: str, options: CommonOptions, say: Callable[[str], None], allow_other: bool
) -> None:
    """Serve a file or a tree as it would be unpacked."""
    require_fuse()
    path = local_source(src, options.storage_options)
    point, real = os.path.realpath(folder), os.path.realpath(path)
    if os.path.commonpath([point, real]) == point:
        raise FormatError(f"mounting on {folder} would hide {src} itself; name another folder")
    with ExitStack() as stack:
        view = View(path, options, stack)
        if not os.path.lexists(folder):
            os.makedirs(folder)
            stack.callback(os.rmdir, point)
        serve(view, folder, say, threads=options.threads, allow_other=allow_other)
