"""Folders that were packed when files still shared tensors."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import hptio
from hptio import BaseMismatchError, FormatError, HptioWarning
from hptio.integrations.transformers.folders import rotate
from tests.cli.test_cli import run as cli
from tests.support import assert_same

FIXTURE = Path(__file__).parents[2] / "fixtures/shared_tensors/run"
FROZEN = (np.arange(1024, dtype=np.uint32) * 2654435761).view(np.int32)


def assert_holds(path, step):
    found = hptio.load(path, framework="numpy")
    assert_same(dict(sorted(found.items())), {"frozen": FROZEN, "head": np.full(4, step, "f4")})


@pytest.fixture
def run(tmp_path, monkeypatch):
    """hptio has never seen it."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return shutil.copytree(FIXTURE, tmp_path / "run")


def test_they_open_and_info_names_what_each_needs(run):
    assert_holds(run / "checkpoint-1", 1)
    hptio.verify(run)
    lines = cli("info", run / "checkpoint-1").output.splitlines()
    assert "shares tensors with ../checkpoint-3/model.safetensors.hpt" in lines
    assert "shares" not in cli("info", run / "checkpoint-3").output
    shutil.rmtree(run / "checkpoint-3")
    with pytest.raises(BaseMismatchError, match="shares tensors with"):
        hptio.load(run / "checkpoint-1")


def test_packing_again_makes_them_independent(run):
    hptio.pack(run)
    assert b"trainer_state" not in (run / "checkpoint-3/model.safetensors.hpt").read_bytes()
    shutil.rmtree(run / "checkpoint-3")
    hptio.verify(run)
    hptio.unpack(run)
    assert_holds(run / "checkpoint-1/model.safetensors", 1)


@pytest.mark.parametrize("copy", [hptio.pack, hptio.unpack, hptio.convert])
@pytest.mark.parametrize("part", ["", "checkpoint-1"])
def test_any_copy_is_independent(run, tmp_path, copy, part):
    copy(run / part, out := tmp_path / "out" / part)
    shutil.rmtree(run)
    shutil.rmtree(out / "checkpoint-3", ignore_errors=True)
    assert_holds(tmp_path / "out/checkpoint-1", 1)


def test_the_holder_may_be_unpacked_but_not_replaced(run):
    holder, other = run / "checkpoint-3", {"frozen": FROZEN + 1}
    with pytest.raises(FormatError, match=r"checkpoint-\d.model\.safetensors\.hpt needs"):
        hptio.save(other, holder, format="safetensors")
    assert_holds(run / "checkpoint-2", 2)
    hptio.unpack(holder)
    with pytest.raises(FormatError, match="needs"):
        hptio.save(other, holder / "model.safetensors")
    assert_holds(run / "checkpoint-1", 1)


def test_rotation_keeps_the_holder(run):
    for time, step in enumerate((3, 1, 2)):  # As after a rollback.
        os.utime(run / f"checkpoint-{step}/trainer_state.json", (time, time))
    with pytest.warns(HptioWarning, match="checkpoint-3 is kept"):
        rotate(run / "checkpoint-2", 1, None)
    assert sorted(each.name for each in run.iterdir()) == ["checkpoint-2", "checkpoint-3"]
    assert_holds(run / "checkpoint-2", 2)
