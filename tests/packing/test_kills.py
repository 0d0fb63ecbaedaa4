"""Work in place loses nothing when it is killed or fails, and the same command finishes it."""

import os
import random
import shutil
import signal
import time
from functools import partial

import pytest

import hptio
from hptio import CorruptError, HptioError
from hptio.compress.codecs import encode_all
from tests.support.faults import CALLS, SCALE, before_each_call, fork, litter_in, wait
from tests.support.folders import build, snapshot, state

ALL_CALLS = [*CALLS, "symlink", "chmod"]


@pytest.fixture
def source(tmp_path):
    files = {
        "model.safetensors": state(),
        "pytorch_model.bin": state(),
        "vae/model.safetensors": state(1),
        "config.json": "{}",
    }
    os.symlink("vae/model.safetensors", build(tmp_path / "source", files) / "latest")
    os.symlink("latest", tmp_path / "source/newest")
    return tmp_path / "source"


def copy_for(command, source, root):
    shutil.copytree(source, root, symlinks=True)
    if command is hptio.unpack:
        hptio.pack(root)
    return root


def assert_it_finishes(command, source, root):
    for name in ("model.safetensors", "pytorch_model.bin", "vae/model.safetensors"):
        assert hptio.diff(source / name, root / name).same
    command(root)
    assert litter_in(root) == []
    if command is hptio.pack:
        assert {each.suffix for each in root.rglob("*") if not each.is_dir()} == {".hpt", ".json"}
        hptio.unpack(root)
    assert snapshot(root) == snapshot(source)


every_command = pytest.mark.parametrize("command", [hptio.pack, hptio.unpack])


@every_command
def test_a_kill_before_any_call(tmp_path, source, command):
    calls, root = [], copy_for(command, source, tmp_path / "counted")
    with before_each_call(lambda number, *_: calls.append(number), ALL_CALLS):
        command(root)
    for step in random.Random(0).sample(calls, min(len(calls), 12 * SCALE)):
        root = copy_for(command, source, tmp_path / str(step))

        def doomed(root=root, step=step):
            def kill(number, *_):
                if number == step:
                    signal.raise_signal(signal.SIGKILL)

            with before_each_call(kill, ALL_CALLS):
                command(root)

        assert wait(fork(doomed)) == -signal.SIGKILL
        assert_it_finishes(command, source, root)


@every_command
def test_a_kill_at_a_random_moment(tmp_path, source, command):
    rng = random.Random(0)
    for round in range(5 * SCALE):
        root = copy_for(command, source, tmp_path / str(round))
        reading, writing = os.pipe()

        def work(root=root, writing=writing):
            os.write(writing, b".")
            command(root)
            time.sleep(60)

        child = fork(work)
        os.read(reading, 1)
        time.sleep(rng.uniform(0, 0.04))
        os.kill(child, signal.SIGKILL)
        assert wait(child) == -signal.SIGKILL
        os.close(reading)
        os.close(writing)
        assert_it_finishes(command, source, root)


@every_command
def test_a_file_goes_only_once_its_other_form_is_synced(tmp_path, source, command, monkeypatch):
    monkeypatch.setattr("hptio.packing.transfer._BATCH_BYTES", 1000)
    root, unsynced, most = copy_for(command, source, tmp_path / "root"), [], []

    def watch(_, name, args):
        if name == "pwritev":
            unsynced[:] = ["file", "folder"]
        elif name == "fsync":
            del unsynced[:1]
        elif name == "unlink" and ".hptio-" not in args[0]:
            assert not unsynced
            most.append(sum(each.lstat().st_size > 5000 for each in root.rglob("*")))

    with before_each_call(watch):
        command(root)
    assert max(most) == 3 + 1


def test_an_encoder_that_errs_costs_no_original(source, monkeypatch):
    before = snapshot(source)

    def wrong(codecs, raws, *rest):
        pairs = zip(codecs, raws, strict=True)
        raws = [memoryview(bytes(raw)[::-1]) if c.dtype.bits > 8 else raw for c, raw in pairs]
        return encode_all(codecs, raws, *rest)

    monkeypatch.setattr("hptio.formats.hpt.encoder.encode_all", wrong)
    with pytest.raises(CorruptError, match="does not give"):
        hptio.pack(source)
    assert snapshot(source) == before


@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_that_changes_meanwhile_stays(tmp_path, in_place):
    path = build(tmp_path / "source", {"a.safetensors": state()}) / "a.safetensors"

    def append(*_):
        with open(path, "ab") as file:
            file.write(b" ")

    pack = partial(hptio.pack, path.parent, None if in_place else tmp_path / "packed")
    with before_each_call(append, ["pwritev"]), pytest.raises(HptioError, match="changed while"):
        pack()
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [path]
