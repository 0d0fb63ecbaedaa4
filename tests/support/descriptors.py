"""What this process has open, and processes that may open little."""

import os
from pathlib import Path

from tests.support import run_python

_LIMITED = """
import resource, sys, warnings
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import numpy as np, hptio
warnings.simplefilter("error", hptio.HptioWarning)
"""


def open_count():
    return len(os.listdir("/dev/fd"))


def is_mapped(path):
    return os.path.realpath(path) in Path("/proc/self/maps").read_text()


def run_with_256_files(code, *args):
    result = run_python(_LIMITED + code, *args)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
