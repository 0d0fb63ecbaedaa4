"""`save_async` and `CheckpointManager`."""

import errno
import io
import os
import threading
import weakref
from dataclasses import dataclass

import fsspec
import numpy as np
import pytest
import torch

import hptio
from hptio import CheckpointManager, Compress
from hptio.api.saving import PreparedSave
from tests.support import MIB, assert_same, chunk_ranges, noise, run_python, saved, weights
from tests.support.servers import HOST, KEY, SECRET, s3_server


@pytest.fixture
def gate(monkeypatch):
    """The first write in the background waits until this is set."""
    gate, first, write = threading.Event(), threading.Lock(), PreparedSave.write

    def gated(saving):
        if threading.current_thread().name == "hptio-save" and first.acquire(blocking=False):
            assert gate.wait(60)
        write(saving)

    monkeypatch.setattr(PreparedSave, "write", gated)
    yield gate
    gate.set()


@pytest.mark.parametrize("options", [{}, {"compress": Compress("zstd", endian="big")}])
def test_later_changes_do_not_reach_the_file(path, gate, options):
    tied = torch.randn(3 * MIB)
    state = {"a": tied, "b": tied, "view": noise((40, 50), "bfloat16").T, "log": [{"n": {1}}]}
    metadata = {"run": "first"}
    expected = saved(state, metadata=metadata, **options)
    future = hptio.save_async(state, path, metadata=metadata, **options)
    tied.zero_()
    state["view"][...] = 0
    state["log"][0]["n"].add(2)
    metadata["run"] = "second"
    assert not future.cancel()
    assert not path.exists()
    gate.set()
    assert future.result() is None
    assert path.read_bytes() == expected


def test_an_open_checkpoint_may_be_closed_at_once(path, gate):
    with hptio.open(saved({"a": np.arange(5)})) as checkpoint:
        future = hptio.save_async(checkpoint, path)
    gate.set()
    future.result()
    assert_same(hptio.load(path), {"a": np.arange(5)})


def test_a_bad_value_or_option_is_raised_by_the_call(path):
    with pytest.raises(hptio.SchemaError, match="'f'"):
        hptio.save_async({"f": len}, path)
    with pytest.raises(ValueError, match="threads"):
        hptio.save_async({}, path, threads=0)
    hptio.save_async({}, path).result(60)


class FullDisk(io.RawIOBase):
    def write(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("file", [io.BytesIO, FullDisk])
def test_a_finished_save_holds_no_tensor(file, monkeypatch):
    held, write = [], PreparedSave.write

    def spy(saving):
        held.append(weakref.ref(saving.content.root._storage))
        write(saving)

    monkeypatch.setattr(PreparedSave, "write", spy)
    array = np.ones(5)
    held.append(weakref.ref(array))
    future = hptio.save_async(array, file())
    del array
    assert (future.exception() is None) == (file is io.BytesIO)
    assert [ref() is None for ref in held] == [True, True]


def test_a_failure_is_raised_and_logged(caplog):
    with pytest.raises(OSError, match="No space"):
        hptio.save_async(np.ones(5), FullDisk()).result()
    assert "No space" in caplog.text


def test_the_log_has_no_password(caplog, monkeypatch):
    monkeypatch.setattr(PreparedSave, "write", lambda saving: FullDisk().write(b""))
    assert hptio.save_async(1, "memory://user:secret@host/a.hpt").exception()
    assert "'memory://host/a.hpt' failed" in caplog.text


def test_saves_land_in_the_order_of_their_calls(tmp_path, gate, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path)
    first = hptio.save_async(1, "a.hpt")
    second = hptio.save_async(2, (tmp_path / "link/a.hpt").as_uri())
    with pytest.raises(TimeoutError):
        second.result(0.1)
    threading.Timer(0.1, gate.set).start()
    hptio.save(3, "./a.hpt")
    first.result()
    second.result()
    assert hptio.load("a.hpt") == 3


def test_a_relative_path_survives_chdir(tmp_path, gate, monkeypatch):
    monkeypatch.chdir(tmp_path)
    future = hptio.save_async({"a": np.ones(1)}, "folder/")
    (tmp_path / "elsewhere").mkdir()
    os.chdir("elsewhere")
    gate.set()
    future.result()
    assert (tmp_path / "folder/model.hpt").exists()


SLOWLY = """
import atexit, os, sys, threading, time, numpy, hptio
from hptio.api.saving import PreparedSave
os.chdir(sys.argv[1])
write = PreparedSave.write
PreparedSave.write = lambda saving: (time.sleep(0.2), write(saving))
"""


def test_exit_waits_and_tells_of_failures(tmp_path):
    code = """
atexit.register(hptio.save_async, 1, "late.hpt")
thread = threading.Thread(target=hptio.save_async, args=(2, "daemon.hpt"), daemon=True)
thread.start()
thread.join()
hptio.save_async(numpy.arange(3_000_000), "large.hpt")
hptio.save_async(0, "absent/lost.hpt")
"""
    result = run_python(SLOWLY + code, tmp_path)
    assert (hptio.load(tmp_path / "late.hpt"), hptio.load(tmp_path / "daemon.hpt")) == (1, 2)
    assert_same(hptio.load(tmp_path / "large.hpt"), np.arange(3_000_000))
    assert "lost.hpt' failed: FileNotFoundError" in result.stderr


FAILING = 'hptio.save_async(0, "absent/lost.hpt")'
FAILING_MANAGER = """
PreparedSave.write = lambda self: 1 / 0
manager = hptio.CheckpointManager("run")
manager.save(1, 1)
"""


@pytest.mark.parametrize(
    ("code", "fails"),
    [
        (FAILING, True),
        (f"{FAILING}; sys.stdout.close()", True),
        (f"atexit.register(lambda: {FAILING})", True),
        (f"{FAILING}.exception()", False),
        (f"atexit.register({FAILING}.exception)", False),
        (f"try: {FAILING}.result()\nexcept OSError: pass", False),
        (f"{FAILING_MANAGER}try: manager.restore()\nexcept OSError: pass", True),
        (f"{FAILING_MANAGER}try: manager.close()\nexcept ArithmeticError: pass", False),
        (
            "from hptio.integrations.pending import BackgroundJobs\n"
            "BackgroundJobs().then(lambda: 1 / 0)",
            True,
        ),
        (
            "from multiprocessing import get_context\n"
            f"child = get_context('fork').Process(target=lambda: {FAILING})\n"
            "child.start(); child.join(); sys.exit(child.exitcode)",
            True,
        ),
    ],
)
def test_a_failure_that_nobody_has_seen_fails_the_program(tmp_path, code, fails):
    start = 'unclosed = open("log", "w"); atexit.register(unclosed.write, "cleaned up")\n'
    result = run_python(SLOWLY + start + code, tmp_path)
    assert bool(result.returncode) == fails, result.stderr
    assert (tmp_path / "log").read_text() == "cleaned up"


@pytest.mark.posix("fork")
def test_a_forked_child_does_not_wait_for_its_parents_saves(tmp_path):
    code = """
manager = hptio.CheckpointManager("run")
manager.save(1, "parent")
future = hptio.save_async("parent", "a.hpt")
if not (child := os.fork()):
    assert isinstance(future.exception(), hptio.HptioError)
    manager.wait()
    hptio.save_async("child", "a.hpt").result()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
future.result()
assert manager.restore() == "parent"
"""
    result = run_python(SLOWLY + code, tmp_path)
    assert result.returncode == 0, result.stderr


def state_at(step):
    return {"step": step, "weight": weights(500, seed=step)}


def filled(folder, steps, **options):
    with CheckpointManager(folder, **options) as manager:
        for step in steps:
            manager.save(step, state_at(step))
    return manager


def damage(folder, step):
    file = folder / f"step-{step:08}.hpt"
    data = bytearray(file.read_bytes())
    data[chunk_ranges(data)[0][0] + 9] ^= 1
    file.write_bytes(data)


@dataclass
class State:
    step: int
    weight: torch.Tensor


def test_the_last_steps_are_kept_and_nothing_else_is_touched(tmp_path):
    others = ["notes.txt", "step-1.hpt", "step-00000001.json"]
    for name in others:
        (tmp_path / name).touch()
    manager = filled(tmp_path, [0, 9, np.int64(10), 10**9])
    assert manager.steps() == [9, 10, 10**9]
    assert all((tmp_path / name).exists() for name in others)
    assert_same(manager.restore(), state_at(10**9))
    assert isinstance(manager.restore(9, State).weight, torch.Tensor)
    assert filled(tmp_path / "new/all", range(5), keep=None).steps() == list(range(5))


def test_options_are_passed_on(tmp_path):
    manager = filled(tmp_path, [1], compress="gzip", metadata={"run": "a"})
    with hptio.open(tmp_path / "step-00000001.hpt") as checkpoint:
        assert (checkpoint["weight"].meta.algo, checkpoint.metadata) == ("gzip", {"run": "a"})
    assert manager.restore(dtype="float16")["weight"].dtype == np.float16


def test_a_step_goes_only_once_a_newer_one_is_there_and_one_copy_is_held(tmp_path, gate):
    hptio.save(state_at(1), tmp_path / "step-00000001.hpt")
    manager = CheckpointManager(tmp_path, keep=1)
    manager.save(2, state_at(2))
    third = threading.Thread(target=manager.save, args=(3, state_at(3)))
    third.start()
    third.join(0.1)
    assert third.is_alive()
    assert manager.steps() == [1]
    gate.set()
    third.join()
    assert manager.restore()["step"] == 3
    assert manager.steps() == [3]


def test_a_failed_save_removes_nothing_and_is_raised_once(tmp_path, monkeypatch):
    manager = filled(tmp_path, [1], keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: FullDisk().write(b""))
        manager.save(2, state_at(2))
        assert manager.restore()["step"] == 1
    with pytest.raises(OSError, match="No space"):
        manager.save(3, state_at(3))
    manager.wait()
    assert manager.steps() == [1]


def test_damaged_steps_are_passed_over_and_do_not_count(tmp_path):
    manager = filled(tmp_path, [1, 2, 3])
    damage(tmp_path, 2)
    (tmp_path / "step-00000003.hpt").write_bytes(b"")
    with pytest.warns(hptio.HptioWarning, match=r"restored step 1.*\n  step 3: .*\n  step 2: "):
        assert_same(manager.restore(), state_at(1))
    with pytest.raises(hptio.CorruptError):
        manager.restore(2)
    for step, left in [(4, [1, 2, 3, 4]), (5, [1, 2, 3, 4, 5]), (6, [4, 5, 6])]:
        manager.save(step, state_at(step))
        manager.wait()
        assert manager.steps() == left


def test_a_rollback_sets_the_later_steps_aside(tmp_path):
    manager = filled(tmp_path, [10, 20, 30])
    with pytest.warns(hptio.HptioWarning, match=r"steps \[20, 30\] will move"):
        manager.save(11, state_at(11))
    manager.save(11, "again")
    assert manager.restore() == "again"
    assert manager.steps() == [10, 11]
    assert CheckpointManager(tmp_path / "abandoned").steps() == [20, 30]


def test_refusals(tmp_path):
    with pytest.raises(FileNotFoundError, match="no steps"):
        CheckpointManager(tmp_path / "absent").restore()
    assert not (tmp_path / "absent").exists()
    manager = filled(tmp_path, [1])
    with pytest.raises(FileNotFoundError, match=r"no step 2, only \[1\]"):
        manager.restore(2)
    with pytest.raises(hptio.SchemaError):
        manager.restore(cls=list)
    damage(tmp_path, 1)
    with pytest.raises(hptio.CorruptError, match="no intact step"):
        manager.restore()
    with pytest.raises(ValueError, match="negative"):
        manager.save(-1, {})
    with pytest.raises(ValueError, match="keep"):
        CheckpointManager(tmp_path, keep=0)
    with pytest.raises(hptio.FormatError, match="only read from"):
        CheckpointManager("http://127.0.0.1/run")


@pytest.fixture(scope="module")
def s3_options(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, s3_server(tmp_path_factory.mktemp("s3")) as url:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        options = {"endpoint_url": url, "key": KEY, "secret": SECRET}
        fsspec.filesystem("s3", **options).mkdir("steps")
        yield options


@pytest.mark.parametrize(
    "url", ["s3://steps/run", "memory://steps/", "file://{}/run", "dir://run::file://{}"]
)
def test_steps_at_a_url(url, tmp_path, request):
    url = url.format(tmp_path)
    options = request.getfixturevalue("s3_options") if url.startswith("s3") else {}
    assert CheckpointManager(url, storage_options=options).steps() == []
    manager = filled(url, [1, 2, 30, 40], storage_options=options)
    assert manager.steps() == [2, 30, 40]
    fs, folder = fsspec.url_to_fs(url, **options)
    fs.pipe_file(f"{folder}/step-00000040.hpt", b"damaged")
    with pytest.warns(hptio.HptioWarning, match="restored step 30"):
        assert_same(manager.restore(), state_at(30))
    with pytest.warns(hptio.HptioWarning, match="will move to .*abandoned"):
        manager.save(3, state_at(3))
    assert_same(manager.restore(), state_at(3))
    assert manager.steps() == [2, 3]
    assert_same(hptio.load(fs.cat_file(f"{folder}/abandoned/step-00000030.hpt")), state_at(30))
    manager.close()
    fs.rm(folder, recursive=True)


def test_exit_waits_for_an_object_store(tmp_path, s3_options):
    # A name must be looked up during the exit, as in any long upload to a real endpoint.
    options = s3_options | {"endpoint_url": s3_options["endpoint_url"].replace(HOST, "localhost")}
    options["config_kwargs"] = {"connector_args": {"use_dns_cache": False}}
    code = f"""
manager = hptio.CheckpointManager("s3://steps/exit", compress="none", storage_options={options})
manager.save(1, numpy.arange(3_000_000))
"""
    result = run_python(SLOWLY + code, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    restored = CheckpointManager("s3://steps/exit", storage_options=s3_options).restore()
    assert_same(restored, np.arange(3_000_000))
