"""What this process has open, and processes that may open little."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import run_python

_LIMITED = """
import sys, warnings
import numpy as np, hptio
if sys.platform == "win32":
    import hptio.storage.platform
    hptio.storage.platform.most_descriptors = lambda: 256
else:
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
warnings.simplefilter("error", hptio.HptioWarning)
"""


def open_count():
    return sum(map(os.path.exists, range(1024))) if os.name == "nt" else len(os.listdir("/dev/fd"))


def is_mapped(path):
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    return os.path.realpath(path) in Path("/proc/self/maps").read_text()


def run_with_256_files(code, *args):
    result = run_python(_LIMITED + code, *args)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
