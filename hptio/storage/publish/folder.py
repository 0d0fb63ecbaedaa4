"""New files that wait in a hidden folder, until they or the whole of it move into place."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hptio.storage import platform
from hptio.storage.publish import temporaries
from hptio.storage.publish.copying import lacks_rename
from hptio.storage.publish.file import blaming, refuse_name
from hptio.storage.publish.freeing import freeing


def make_folders(path: str, durable: bool) -> None:
    if not os.path.isdir(path):
        if (parent := os.path.dirname(path)) != path:  # Or it is a drive that is absent.
            refuse_name(os.path.basename(path), path)
            make_folders(parent, durable)
        os.makedirs(path, exist_ok=True)
        if durable:
            platform.sync_folder(os.path.dirname(path))


@contextmanager
def staged(path: str, durable: bool) -> Iterator[str]:
    """An empty folder for the new content of `path`. What is left in it goes at the exit.

    It lies inside `path` if that exists, to get its file system, group and default permissions.
    """
    refuse_name(os.path.basename(platform.slashed(path).rstrip("/")), path)
    folder = platform.resolve(path)
    parent = os.path.dirname(folder)
    make_folders(parent, durable)
    if exists := os.path.isdir(folder):
        temporaries.sweep(parent)
    home = folder if exists else parent
    with freeing() as pin, ExitStack() as stack:
        with blaming(path):
            work = stack.enter_context(
                temporaries.work_folder(None if lacks_rename(home) else home)
            )
            os.mkdir(new := platform.join(work, ".hptio-new"))
        try:
            yield new
        except KeyboardInterrupt:
            for file in Path(new).rglob("*"):
                pin(str(file))
            raise


def rename_folder(new: str, path: str, durable: bool) -> bool:
    """Returns False, with nothing moved, if there is a folder at `path` by then."""
    folder = platform.resolve(path)
    if lacks_rename(os.path.dirname(folder)):
        os.makedirs(folder, exist_ok=True)
    if os.path.isdir(folder):
        return False
    try:
        with blaming(path):
            platform.rename(new, folder)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    if durable:
        platform.sync_folder(os.path.dirname(folder))
    return True
