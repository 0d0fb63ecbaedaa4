"""Saving to a file system that has no rename, as some mounts of buckets have none.

New files are made among the system's temporaries, and copied in once they are whole. Nothing there
is replaced or removed, since a kill could then leave neither the old file nor the new.
"""

import errno
import os
import stat
from collections.abc import Sequence

from hptio.storage import platform
from hptio.storage.publish import temporaries

_COPY_BYTES = 8 << 20


def lacks_rename(folder: str) -> bool:
    """Whether the folder's file system has no rename. Only a try tells, with an empty file."""
    if not platform.may_be_bucket(folder):
        return False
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


def refuse_existing(path: str) -> None:
    if os.path.lexists(path):
        why = (
            "its file system has no rename, so it cannot be replaced or removed safely; save "
            "under a new name, or to the bucket's URL"
        )
        raise OSError(errno.ENOTSUP, why, path)


def _copy(source: str, dest: str, durable: bool, made: list[str]) -> None:
    import shutil

    mode = os.lstat(source).st_mode
    if stat.S_ISLNK(mode):
        platform.symlink(os.readlink(source), dest)
        made.append(dest)
    elif stat.S_ISDIR(mode):
        os.mkdir(dest, stat.S_IMODE(mode))
        made.append(dest)
        for name in sorted(os.listdir(source)):  # Which puts an index after its shards.
            _copy(platform.join(source, name), platform.join(dest, name), durable, made)
    else:
        descriptor = os.open(dest, os.O_CREAT | os.O_EXCL | os.O_WRONLY, stat.S_IMODE(mode))
        made.append(dest)
        with open(descriptor, "wb") as new, open(source, "rb") as old:
            shutil.copyfileobj(old, new, _COPY_BYTES)
            new.flush()
            if durable:
                platform.sync(descriptor)


def copy_in(moves: Sequence[tuple[str | None, str]], durable: bool) -> None:
    """Copy each source to its free name, in order. After a failure, none of them is left."""
    for _, dest in moves:
        refuse_existing(dest)
    made: list[str] = []
    try:
        for source, dest in moves:
            if source:
                _copy(source, dest, durable, made)
    except BaseException:
        for path in reversed(made):
            temporaries.discard(path)
        raise
