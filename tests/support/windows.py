"""A pytest plugin for Windows: it skips what a test itself cannot do there, and says which kind.

Only a test's own use of POSIX is a reason. The same from inside hptio fails the test.
"""

import ctypes
import errno
import msvcrt
import os
import re
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from hptio.storage import platform
from tests.support import light

HPTIO = str(Path(platform.__file__).parents[2])
NO_PRIVILEGE = 1314
KINDS = {
    "fork": "forks, or sends a POSIX signal",
    "modes": "checks POSIX modes, owners or attributes",
    "links": "makes symbolic links, which Wine and most users cannot",
    "system": "needs a part of Linux: /proc, /dev, a limit, a FIFO, a terminal or the page cache",
    "names": "needs a file name that Windows forbids",
    "refused": "uses the store, the mount or CUDA's kernels, which are refused",
}
ABSENT = {
    **dict.fromkeys(("fork", "killpg", "pthread_kill", "SIGKILL", "SIGSTOP", "SIGALRM"), "fork"),
    **dict.fromkeys(("chown", "getuid", "geteuid", "seteuid", "getxattr", "setxattr"), "modes"),
    **dict.fromkeys(
        ("mkfifo", "openpty", "posix_fadvise", "O_DIRECT", "sched_getaffinity"), "system"
    ),
}
light.HEAVY |= {"equinox", "mfusepy", "fcntl", "resource"}


def skip(kind):
    pytest.skip(KINDS[kind], allow_module_level=True)


def kind_of(error):
    if "not work on Windows" in str(error):
        return "refused"
    if "cannot find context for 'fork" in str(error):
        return "fork"
    if getattr(error, "winerror", None) == NO_PRIVILEGE:  # hptio has an error of its own.
        return "links"
    if any(frame.filename.startswith(HPTIO) for frame in traceback.extract_tb(error.__traceback__)):
        return None
    if isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename:
        return "names" if platform.name_fault(os.path.basename(error.filename)) else None
    return ABSENT.get(error.name) if isinstance(error, AttributeError) else None


def skipping():
    try:
        return (yield)
    except Exception as error:
        if kind := kind_of(error):
            skip(kind)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    for mark in item.iter_markers("posix"):
        skip(*mark.args)
    return (yield from skipping())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from skipping())


def pytest_terminal_summary(terminalreporter):
    def kind(report):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        is_absent = re.search(r"fcntl|resource|/proc|Linux|sync_file_range", reason)
        return KINDS["system"] if is_absent else reason

    counts = Counter(map(kind, terminalreporter.stats.get("skipped", ())))
    for reason, count in counts.most_common():
        terminalreporter.write_line(f"{count:5} skipped: {reason}")


def symlink(text, path, *args, real=os.symlink, **options):
    """Wine reports success and makes nothing. This is what a user without the right is told."""
    real(text, path, *args, **options)
    if not os.path.islink(path):
        raise OSError(errno.EINVAL, "A required privilege is not held", path, NO_PRIVILEGE)


def open_paths():
    room = ctypes.create_unicode_buffer(4096)
    for descriptor in range(3, 300):
        with suppress(OSError):
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
            if ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, room, len(room), 0):
                yield room.value


def rename(source, dest, real=os.rename):
    """Windows renames no folder that has an open file in it, and Wine would."""
    if os.path.isdir(source):
        inside = platform.slashed(os.path.realpath(source)) + "/"
        if any(platform.slashed(path).startswith(inside) for path in open_paths()):
            raise OSError(errno.EACCES, "Access is denied", source, 5)
    real(source, dest)


os.symlink, os.rename = symlink, rename
