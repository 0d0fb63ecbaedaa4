"""For `make test-windows`, which leaves what Linux has made in the folder HPTIO_REFERENCE."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hptio.runtime import _core
from tests.cross.reference import write_all
from tests.project.test_docs import BLOCK, QUICKSTART
from tests.project.test_packaging import FOLLOW_A_PAGE
from tests.support.golden import digests

REFERENCE = Path(os.environ.get("HPTIO_REFERENCE", ""))
pytestmark = pytest.mark.skipif(not REFERENCE.name, reason="needs Windows")


def test_the_same_input_gives_the_same_bytes(tmp_path, isa):
    write_all(tmp_path / "files")
    assert digests(tmp_path / "files") == digests(REFERENCE / "files") != {}


def test_the_same_kernels_run():
    assert _core.supported_isas() == (REFERENCE / "isas").read_text("utf-8").split()


def test_the_quickstart_runs_on_a_local_copy(tmp_path):
    _, *steps = BLOCK.findall(QUICKSTART.read_text("utf-8"))
    offline = os.environ | {"HF_HUB_CACHE": str(REFERENCE / "hub"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", FOLLOW_A_PAGE, repr(steps)]
    assert b"Paris" in subprocess.check_output(command, cwd=tmp_path, env=offline)
