"""Destinations. A file appears whole or not at all."""

import errno
import io
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import IO, Any, TypeAlias

from hptio.storage import platform
from hptio.storage.access import Access, access_if_any
from hptio.storage.publish import temporaries
from hptio.storage.publish.copying import copy_in, lacks_rename, refuse_existing
from hptio.storage.publish.freeing import freeing
from hptio.storage.publish.locks import hold
from hptio.storage.publish.sinks import FileSink
from hptio.storage.publish.sinks import Sink as Sink
from hptio.storage.stored import status_of

Dest: TypeAlias = str | os.PathLike[str] | IO[bytes]
#: Entered around the last step, with a path at which the finished file can be read.
AroundRename: TypeAlias = Callable[[str], AbstractContextManager[object]]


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
def _temporary(folder: str, mode: int) -> Iterator[tuple[str, int, str]]:
    """The path that a new file has or will get, its descriptor, and a path that reads it now."""
    if not (unnamed := platform.create_unnamed(folder, mode)):
        with temporaries.claimed_file(folder, mode) as (path, descriptor):
            yield path, descriptor, path
        return
    path, (descriptor, preview) = temporaries.new_name(folder), unnamed
    try:
        hold(descriptor)
        yield path, descriptor, preview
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
            temporary, descriptor, preview = stack.enter_context(
                _temporary(folder, 0o600 if old else 0o666)
            )
        is_named, access = preview == temporary, access_if_any(path) if old else None
        try:
            for limit in filter(None, (*limits, access)) if is_named else ():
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
                    platform.sync(descriptor)
                if old:
                    pin(path)
            with around(preview), blaming(path):
                if not is_named:
                    platform.name_unnamed(descriptor, temporary)
                (platform.replace if replace else platform.rename_if_free)(temporary, path)
        except BaseException:
            pin(preview)
            raise
        if durable:
            platform.sync_folder(folder)


@contextmanager
def _copying(
    path: str, durable: bool, limits: Collection[Access], around: AroundRename
) -> Iterator[Sink]:
    refuse_existing(path)
    with temporaries.work_folder() as work:
        with publish(whole := platform.join(work, "new"), durable=False, limits=limits) as sink:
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


def is_stream(path: str) -> bool:
    """Whether the path is a pipe or a device, which is written to instead of being replaced."""
    return platform.is_stream(path, _status(path))


def refuse_name(name: str, path: str) -> None:
    """Raise if a new entry would get another name than this, or would be a device."""
    if fault := platform.name_fault(name):
        raise OSError(errno.EINVAL, f"{fault}; rename it", path)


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
    if platform.is_stream(path, old):
        return _device(path)
    refuse_name(os.path.basename(path), path)
    path = platform.absolute(path)
    if lacks_rename(os.path.dirname(path)):
        return _copying(path, durable, limits, around)
    return _replacing(path, old, durable, replace, limits, around)
