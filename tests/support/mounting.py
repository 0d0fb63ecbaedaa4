"""Running `hptio mount` for as long as a block lasts."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager


class NoFuseError(Exception):
    """This machine cannot mount."""


def mounted(src, point, *options, stop=signal.SIGTERM):
    """Gives the process. Afterwards, its `messages` has what it said."""
    return _serving(["mount", src, point, *options], point, stop)


def mounted_store(root, stop=signal.SIGTERM):
    return _serving(["store", "mount", "--store", root], os.path.join(root, "view"), stop)


@contextmanager
def _serving(arguments, point, stop):
    command = [sys.executable, "-m", "hptio", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        process.messages = ""
        try:
            while not (line := process.stderr.readline()).startswith("Mounted on"):
                process.messages += line
                if not line:
                    is_absent = "fuse" in process.messages.lower()
                    raise (NoFuseError if is_absent else AssertionError)(process.messages)
            assert os.path.ismount(point)
            yield process
        finally:
            if stop:
                process.send_signal(stop)
            process.messages += process.communicate(timeout=60)[1]
