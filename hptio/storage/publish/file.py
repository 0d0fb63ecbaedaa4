"""Destinations. A file appears whole or not at all."""

import errno
import io
import os
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import IO, Any, TypeAlias

from hptio.storage.access import Access, access_if_any
from hptio.storage.platform import freeing, sync
from hptio.storage.publish import temporaries
from hptio.storage.publish.copying import copy_in, lacks_rename, refuse_existing
from hptio.storage.publish.locks import hold
from hptio.storage.publish.sinks import FileSink
from hptio.storage.publish.sinks import Sink as Sink
from hptio.storage.stored import status_of

Dest: TypeAlias = str | os.PathLike[str] | IO[bytes]
#: Entered around the last step, with a path at which the finished file can be read.
AroundRename: TypeAlias = Callable[[str], AbstractContextManager[object]]

# Links in these folders stand for open streams, as /dev/stdout does, and must never be replaced.
_STREAM_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")


def _open_unnamed(folder: str, mode: int) -> int | None:
    """A file that vanishes with the process unless it is linked, if the system has those."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def _link_unnamed(descriptor: int, path: str) -> None:
    # Only with a descriptor, which an absolute path then overrides, does Python call linkat. That
    # can follow the link in /proc.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def rename_if_free(source: str, dest: str) -> None:
    """Raises `FileExistsError` instead of replacing anything."""
    try:
        os.link(source, dest, follow_symlinks=False)
    except OSError:
        if os.path.lexists(dest):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), dest) from None
        os.rename(source, dest)  # A folder, or a file system without hard links.
    else:
        os.unlink(source)


def sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES):
            raise


class blaming:
    """Inside, an `OSError` names the destination instead of a temporary."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, self._path) from None


@contextmanager
def _temporary(folder: str, mode: int) -> Iterator[tuple[str, int, bool]]:
    """A path, a file's descriptor, and whether the file is at that path yet."""
    descriptor = _open_unnamed(folder, mode)
    if descriptor is None:
        with temporaries.claimed_file(folder, mode) as (path, descriptor):
            yield path, descriptor, True
        return
    path = temporaries.new_name(folder)
    try:
        hold(descriptor)
        yield path, descriptor, False
    except BaseException:
        temporaries.discard(path)
        raise
    finally:
        os.close(descriptor)


@contextmanager
def _replacing(
    path: str,
    old: os.stat_result | None,
    durable: bool,
    replace: bool,
    limits: Collection[Access],
    around: AroundRename,
) -> Iterator[Sink]:
    temporaries.sweep(folder := os.path.dirname(path))
    with freeing() as pin, ExitStack() as stack:
        with blaming(path):
            temporary, descriptor, is_named = stack.enter_context(
                _temporary(folder, 0o600 if old else 0o666)
            )
        preview = temporary if is_named else f"/proc/self/fd/{descriptor}"
        access = access_if_any(path) if old else None
        try:
            for limit in limits if is_named else ():
                limit.limit(preview)
            # Closing a copy reports a network file system's late errors before the rename.
            with open(os.dup(descriptor), "wb", buffering=0) as file:
                yield FileSink(file, folder, preview, durable)
            if access:
                (access_if_any(path) or access).give(preview)
            for limit in limits:
                limit.limit(preview)
            with blaming(path):
                if durable:
                    sync(descriptor)
                if old:
                    pin(path)
            with around(preview), blaming(path):
                if not is_named:
                    _link_unnamed(descriptor, temporary)
                (os.replace if replace else rename_if_free)(temporary, path)
        except BaseException:
            pin(preview)
            raise
        if durable:
            sync_folder(folder)


@contextmanager
def _copying(
    path: str, durable: bool, limits: Collection[Access], around: AroundRename
) -> Iterator[Sink]:
    refuse_existing(path)
    with temporaries.work_folder() as work:
        with publish(whole := os.path.join(work, "new"), durable=False, limits=limits) as sink:
            yield sink
        with around(whole), blaming(path):
            copy_in([(whole, path)], durable)


@contextmanager
def _streaming(file: Any) -> Iterator[Sink]:
    yield Sink(file)
    if hasattr(file, "flush"):
        file.flush()


@contextmanager
def _device(path: str) -> Iterator[Sink]:
    with open(path, "wb", buffering=0) as file:
        yield Sink(file)


def _status(path: str) -> os.stat_result | None:
    with suppress(OSError, ValueError):
        return status_of(path)
    return None


def _is_stream(path: str, status: os.stat_result | None) -> bool:
    return status is not None and (
        not stat.S_ISREG(status.st_mode)
        or os.path.dirname(os.path.abspath(path)) in _STREAM_FOLDERS
    )


def is_stream(path: str) -> bool:
    """Whether the path is a pipe or a device, which is written to instead of being replaced."""
    return _is_stream(path, _status(path))


def publish(
    dest: Dest,
    *,
    durable: bool,
    replace: bool = True,
    limits: Collection[Access] = (),
    around: AroundRename = nullcontext,
) -> AbstractContextManager[Sink]:
    """A sink whose content takes the place of `dest` on a clean exit.

    Without `replace`, a file that is there by then stays, and raises `FileExistsError`. The new
    one gets the access of the old, and is no more readable than any of `limits`.
    """
    if not isinstance(dest, str | os.PathLike):
        if isinstance(dest, io.TextIOBase) or not hasattr(dest, "write"):
            raise TypeError(f"expected a path or a binary file object, found {type(dest).__name__}")
        return _streaming(dest)
    path = os.fspath(dest)
    old = _status(path)
    if _is_stream(path, old):
        return _device(path)
    path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    if lacks_rename(os.path.dirname(path)):
        return _copying(path, durable, limits, around)
    return _replacing(path, old, durable, replace, limits, around)
