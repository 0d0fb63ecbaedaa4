"""Writing one file atomically: under a temporary name, which a rename then replaces.

Some mounts of buckets have no rename. There, a file is made among the system's temporaries and
copied in once it is whole. Nothing is replaced or removed, since a kill could then leave neither
the old file nor the new.
"""

import errno
import io
import os
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import IO, Any, TypeAlias

from hptio.storage import platform
from hptio.storage.access import Access, access_if_any
from hptio.storage.publish import temporaries
from hptio.storage.publish.locks import wait_for_lock
from hptio.storage.publish.sinks import FileSink, Sink
from hptio.storage.stored import status_if_any

#: Whatever can be written to.
Dest: TypeAlias = str | os.PathLike[str] | IO[bytes]
#: A context to enter around the rename. It gets a path at which the finished file can be read.
AroundRename: TypeAlias = Callable[[str], AbstractContextManager[object]]

_COPY_BYTES = 8 << 20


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
    one gets the access of the old, and is no more readable than any of `limits`. A file object,
    a pipe or a device is simply written to.
    """
    if not isinstance(dest, str | os.PathLike):
        if isinstance(dest, io.TextIOBase) or not hasattr(dest, "write"):
            raise TypeError(f"expected a path or a binary file object, found {type(dest).__name__}")
        return _to_file_object(dest)
    path = os.fspath(dest)
    old = status_if_any(path)
    if platform.is_stream(path, old):
        return _to_device(path)
    refuse_name(os.path.basename(path), path)
    path = platform.absolute(path)
    folder = os.path.dirname(path)
    is_bucket = platform.may_be_bucket(folder)
    if is_bucket and _rename_fails(folder):
        return _by_copy(path, durable, limits, around)
    # A bucket fails for good at any write that is not at the file's end.
    in_order = is_bucket or not platform.HAS_SPARSE_WRITES
    return _by_rename(path, old is not None, durable, replace, in_order, limits, around)


def refuse_name(name: str, path: str) -> None:
    """Raise if the system would give a new entry another name, or take the name for a device."""
    if fault := platform.name_fault(name):
        raise OSError(errno.EINVAL, f"{fault}; rename it", path)


class errors_with_path:
    """Make an `OSError` name this path, instead of a temporary that the user has never seen."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, self._path) from None


@contextmanager
def _to_file_object(file: Any) -> Iterator[Sink]:
    yield Sink(file)
    if hasattr(file, "flush"):
        file.flush()


@contextmanager
def _to_device(path: str) -> Iterator[Sink]:
    with open(path, "wb", buffering=0) as file:
        yield Sink(file)


@contextmanager
def _temporary(folder: str, mode: int) -> Iterator[tuple[str, int, str]]:
    """Make a file. Gives the name that it has or will get, its descriptor, and a path to read it.

    Where it can, the file has no name until it is whole, so that a kill leaves nothing behind.
    """
    if not (unnamed := platform.create_unnamed(folder, mode)):
        with temporaries.temporary_file(folder, mode) as (path, descriptor):
            yield path, descriptor, path
        return
    descriptor, preview = unnamed
    path = temporaries.new_name(folder)
    try:
        wait_for_lock(descriptor)
        yield path, descriptor, preview
    except BaseException:
        temporaries.discard(path)
        raise
    finally:
        os.close(descriptor)


@contextmanager
def _by_rename(
    path: str,
    exists: bool,
    durable: bool,
    replace: bool,
    in_order: bool,
    limits: Collection[Access],
    around: AroundRename,
) -> Iterator[Sink]:
    folder = os.path.dirname(path)
    temporaries.sweep(folder)
    with temporaries.deferred_close() as keep_open, ExitStack() as stack:
        with errors_with_path(path):
            mode = 0o600 if exists else 0o666
            temporary, descriptor, preview = stack.enter_context(_temporary(folder, mode))
        has_name = preview == temporary
        old_access = access_if_any(path) if exists else None
        try:
            if has_name:  # Others could open it while it is being written.
                for limit in filter(None, (*limits, old_access)):
                    limit.restrict(preview)
            # Closing a copy reports a network file system's late errors before the rename.
            with open(os.dup(descriptor), "wb", buffering=0) as file:
                yield FileSink(file, folder, preview, durable=durable, in_order=in_order)
            if old_access:
                (access_if_any(path) or old_access).apply(preview)
            for limit in limits:
                limit.restrict(preview)
            if durable:
                with errors_with_path(path):
                    platform.sync(descriptor)
            if exists:
                keep_open(path)
            with around(preview), errors_with_path(path):
                if not has_name:
                    platform.name_unnamed(descriptor, temporary)
                rename = platform.replace if replace else platform.rename_if_free
                rename(temporary, path)
        except BaseException:
            keep_open(preview)
            raise
        if durable:
            platform.sync_folder(folder)


# File systems without a rename.


def lacks_rename(folder: str) -> bool:
    """Whether the folder's file system has no rename."""
    return platform.may_be_bucket(folder) and _rename_fails(folder)


def _rename_fails(folder: str) -> bool:
    """Try a rename with an empty file, since nothing else tells whether there is one."""
    old, new = temporaries.new_name(folder), temporaries.new_name(folder)
    try:
        open(old, "xb").close()
        try:
            os.rename(old, new)
        except OSError as error:
            return error.errno in (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV)
    except OSError:
        pass  # The save itself will say what is wrong.
    finally:
        temporaries.discard(old)
        temporaries.discard(new)
    return False


def _refuse_existing(path: str) -> None:
    if os.path.lexists(path):
        why = (
            "its file system has no rename, so it cannot be replaced or removed safely; save "
            "under a new name, or to the bucket's URL"
        )
        raise OSError(errno.ENOTSUP, why, path)


@contextmanager
def _by_copy(
    path: str, durable: bool, limits: Collection[Access], around: AroundRename
) -> Iterator[Sink]:
    _refuse_existing(path)
    with temporaries.work_folder() as work:
        whole = platform.join(work, "new")
        with publish(whole, durable=False, limits=limits) as sink:
            yield sink
        with around(whole), errors_with_path(path):
            copy_in([(whole, path)], durable)


def copy_in(moves: Sequence[tuple[str | None, str]], durable: bool) -> None:
    """Copy each source to its free name, in order. After a failure, no copy is left."""
    for _, dest in moves:
        _refuse_existing(dest)
    made: list[str] = []
    try:
        for source, dest in moves:
            if source:
                _copy(source, dest, durable, made)
    except BaseException:
        for path in reversed(made):
            temporaries.discard(path)
        raise


def _copy(source: str, dest: str, durable: bool, made: list[str]) -> None:
    """Copy a file, a link or a tree, and add each new entry to `made`."""
    import shutil

    mode = os.lstat(source).st_mode
    if stat.S_ISLNK(mode):
        platform.symlink(os.readlink(source), dest)
        made.append(dest)
    elif stat.S_ISDIR(mode):
        os.mkdir(dest, stat.S_IMODE(mode))
        made.append(dest)
        for name in sorted(os.listdir(source)):  # Sorting puts an index after its shards.
            _copy(platform.join(source, name), platform.join(dest, name), durable, made)
    else:
        descriptor = os.open(dest, os.O_CREAT | os.O_EXCL | os.O_WRONLY, stat.S_IMODE(mode))
        made.append(dest)
        with open(descriptor, "wb") as new, open(source, "rb") as old:
            shutil.copyfileobj(old, new, _COPY_BYTES)
            new.flush()
            if durable:
                platform.sync(descriptor)
