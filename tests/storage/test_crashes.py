"""A save that is killed, interrupted or refused leaves the old checkpoint or the new one."""

import errno
import gc
import inspect
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import hptio
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.publish import temporaries
from hptio.storage.source import PathSource
from tests.support import MIB, assert_same, weights
from tests.support.faults import (
    CASES,
    FILES,
    NEW,
    OLD,
    SCALE,
    THIRD,
    before_each_call,
    fork,
    killed,
    litter_in,
    refuse_unnamed_files,
    wait,
)
from tests.support.foreign import write_gguf

every_case = pytest.mark.parametrize("case", CASES, ids=str)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts its background jobs with the signal ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture(params=["unnamed", "named"] if hasattr(os, "O_TMPFILE") else ["named"])
def unnamed(request, monkeypatch):
    if request.param == "named":
        refuse_unnamed_files(monkeypatch)
    return request.param == "unnamed"


def steps(case, tmp_path):
    """A seeded choice among the calls of a save, each with a new folder. A long run takes all."""
    calls, root = [], case.prepare(tmp_path / "counted")
    with before_each_call(lambda number, *_: calls.append(number)):
        case.write(NEW, root)
    for step in random.Random(str(case)).sample(calls, min(len(calls), 5 * SCALE)):
        yield step, case.prepare(tmp_path / str(step))


def assert_the_next_save_clears_up(case, root):
    case.write(THIRD, root, durable=False)
    assert case.holds(root) == "third" and litter_in(root) == []
    if case.name.endswith("/"):
        files = set(os.listdir(root / case.name)) - {"logs"}
        assert len(files) == case.shards[1] + (case.shards[1] > 1)


@every_case
def test_a_kill_before_any_call(tmp_path, case, unnamed):
    for step, root in steps(case, tmp_path):
        assert killed(partial(case.write, NEW, root), lambda number, *_, at=step: number == at)
        assert case.holds(root) in ("old", "new")
        assert_the_next_save_clears_up(case, root)


@pytest.mark.parametrize("case", FILES, ids=str)
@pytest.mark.parametrize("call", ["pwritev", "fsync"])
def test_a_kill_while_a_file_is_written_leaves_litter_only_if_it_has_a_name(
    tmp_path, case, unnamed, call
):
    root = case.prepare(tmp_path / "root")
    assert killed(partial(case.write, NEW, root), lambda _, name, args: name == call)
    assert case.holds(root) == "old" and len(litter_in(root)) == (not unnamed)


@every_case
@pytest.mark.parametrize("number", [9, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_signal_at_a_random_moment(tmp_path, case, unnamed, number):
    rng, root = random.Random(str(case)), case.prepare(tmp_path / "root")
    reading, writing = os.pipe()
    rounds = [(NEW, case.shards[1]), (OLD, case.shards[0] or 1)]

    def save_for_ever():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)  # A swallowed Ctrl-C fails, and is no hang.
        # Python drops a Ctrl-C that comes in a finaliser, and other tests have left some.
        gc.callbacks.clear(), gc.freeze()
        os.write(writing, b".")
        for tree, shards in itertools.cycle(rounds):
            case.write(tree, root, shards, durable=False)

    # An import has finalisers too, so the child must need none.
    for tree, shards in rounds:
        case.write(tree, root, shards, durable=False)
    statuses = []
    for _ in range(2 * SCALE):
        child = fork(save_for_ever)
        os.read(reading, 1)
        time.sleep(rng.uniform(0, 0.04))
        os.kill(child, number)
        statuses.append(wait(child))
        assert case.holds(root) in ("old", "new")
    os.close(reading), os.close(writing)
    assert set(statuses) == {130 if number == signal.SIGINT else -number}
    assert_the_next_save_clears_up(case, root)


@every_case
@pytest.mark.parametrize("fault", ["ctrl-c", "full once", "full for good"])
def test_an_exception_from_any_call(tmp_path, case, unnamed, fault):
    for step, root in steps(case, tmp_path):

        def fail(number, name, args, step=step):
            if fault == "ctrl-c" and number == step:
                raise KeyboardInterrupt
            is_due = number == step or (number > step and fault == "full for good")
            if fault != "ctrl-c" and is_due and name not in ("unlink", "rmdir", "open"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with before_each_call(fail):
                case.write(NEW, root)
        except (OSError, KeyboardInterrupt) as error:
            assert fault == "ctrl-c" or error.errno == errno.ENOSPC
            assert case.holds(root) in ("old", "new")
        else:
            assert fault != "ctrl-c" and case.holds(root) == "new"
        # Ctrl-C may hit the clearing up itself.
        assert fault == "ctrl-c" or litter_in(root) == []
        assert_the_next_save_clears_up(case, root)


@every_case
def test_a_file_size_limit(tmp_path, case, unnamed):
    root, rng = case.prepare(tmp_path / "root"), random.Random(str(case))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for _ in range(2 * SCALE):
        with pytest.raises(OSError) as caught:
            resource.setrlimit(resource.RLIMIT_FSIZE, (rng.randrange(15_000), limits[1]))
            try:
                case.write(NEW, root)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        assert case.holds(root) == "old" and litter_in(root) == []


def fill_a_small_disk(mount):
    """Save with ever more free pages, and then ever more free inodes, until it works."""
    for case, scarce in itertools.product(CASES, ["pages", "inodes"]):
        root, ballast = case.prepare(mount / "root"), mount / "ballast"
        ballast.mkdir()
        with pytest.raises(OSError, match="No space"):
            for number in itertools.count():
                (ballast / str(number)).write_bytes(b"." * 4096 * (scarce == "pages"))
        for failures, file in enumerate(sorted(ballast.iterdir())):
            try:
                case.write(NEW, root)
            except OSError as error:
                assert error.errno == errno.ENOSPC, error
                assert case.holds(root) == "old" and litter_in(root) == []
                file.unlink()
            else:
                assert failures
                break
        assert case.holds(root) == "new" and litter_in(root) == []
        shutil.rmtree(root), shutil.rmtree(ballast)


def test_a_really_full_disk(tmp_path):
    mount = 'mount -t tmpfs -o size=400k,nr_inodes=200 tmpfs "$0" && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("mounting is not permitted")
    code = """
import pathlib, sys
import tests.support.light  # For where torch is absent.
from tests.storage.test_crashes import fill_a_small_disk
fill_a_small_disk(pathlib.Path(sys.argv[1]))
"""
    project = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    subprocess.run([*private, sys.executable, "-c", code, tmp_path], check=True, cwd=project)


@every_case
def test_whatever_is_shown_was_synced_first_and_its_folder_afterwards(tmp_path, case, unnamed):
    root = case.prepare(tmp_path / "root")
    unsynced, shown = set(), []

    def watch(number, name, args):
        if name == "pwritev":
            unsynced.add(os.fstat(args[0]).st_ino)
        elif name == "fsync":
            unsynced.discard(os.fstat(args[0]).st_ino)
        elif name in ("link", "replace", "rename"):
            folder, last = os.path.split(args[1])
            if name != "link" and not last.startswith(".hptio-"):
                moved = [args[0], *(path for path, _, _ in os.walk(args[0]))]
                assert not unsynced & {os.stat(path).st_ino for path in moved}
                shown.append(name)
                unsynced.add(os.stat(folder).st_ino)

    with before_each_call(watch):
        case.write(NEW, root)
    assert shown and not unsynced
    with before_each_call(lambda _, name, args: name == "fsync" and pytest.fail("synced")):
        case.write(OLD, root, durable=False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sync_file_range")
def test_the_disk_stays_close_behind_a_durable_file(path, monkeypatch):
    posix = platform.posix
    calls, sync_range = [], posix._sync_range
    monkeypatch.setenv("HPTIO_DIRECT", "0")
    monkeypatch.setattr(posix, "_BACKLOG_BYTES", 8 * MIB)
    monkeypatch.setattr(posix, "_sync_range", lambda *a: (calls.append(a[1:]), sync_range(*a)))
    for durable in (True, False):
        hptio.save(weights(5 * MIB), path, compress="none", durable=durable, threads=1)
    first, second = (0, 8 * MIB), (8 * MIB, 16 * MIB)
    assert calls == [
        (*first, posix._START),
        (*second, posix._START),
        (*first, posix._WAIT),
    ]
    with pytest.raises(OSError, match="Bad file descriptor"):
        platform.write_back(-1, 0, 8 * MIB)


@every_case
@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.posix("system")
def test_only_ctrl_c_leaves_large_files_to_be_freed(tmp_path, monkeypatch, case, interrupted):
    root, close = case.prepare(tmp_path / "root"), os.close
    allowed, freed = threading.Event(), []

    def close_slowly(descriptor):
        if threading.current_thread() is not threading.main_thread():
            assert not interrupted or allowed.wait(60)
            freed.append(os.fstat(descriptor).st_nlink)
        close(descriptor)

    monkeypatch.setattr(temporaries, "_LARGE_BYTES", 1000)
    monkeypatch.setattr(os, "close", close_slowly)
    if interrupted:
        with (
            pytest.raises(KeyboardInterrupt),
            before_each_call(lambda *_: signal.raise_signal(signal.SIGINT), ["fsync"]),
        ):
            case.write(NEW, root)
        assert not freed and litter_in(root) == []
        allowed.set()
        for thread in threading.enumerate():
            if thread.name == "hptio-free":
                thread.join()
    else:
        case.write(NEW, root)
    assert freed == [0] * (1 if interrupted else case.shards[0])


@pytest.mark.parametrize("command", ["save", "load", "convert", "verify"])
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_the_work_at_once(tmp_path, monkeypatch, command, threads):
    src, dest = tmp_path / "src.hpt", tmp_path / "dest.hpt"
    tree = {"x": np.broadcast_to(weights(1024), (32 * 1024, 1024))}
    hptio.save(tree, src, compress="none", durable=False)
    done, answered = [], threading.Event()
    leave = Workers.__exit__

    def advance(self, nbytes):
        done.append(nbytes)
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)
        answered.wait()  # So that the count does not depend on the scheduler.

    monkeypatch.setattr(Workers, "advance", advance)
    monkeypatch.setattr("hptio.storage.fetch._UNLOCKED_SECONDS", 0)  # Nor on the clock.
    monkeypatch.setattr(Workers, "__exit__", lambda *args: (answered.set(), leave(*args))[1])
    arguments = {"save": (tree, dest), "convert": (src, dest)}.get(command, (src,))
    with pytest.raises(KeyboardInterrupt):
        getattr(hptio, command)(*arguments, threads=threads)
    assert sum(done) <= threads * 32 * MIB and os.listdir(tmp_path) == ["src.hpt"]
    assert not any(thread.name.startswith("hptio_") for thread in threading.enumerate())
    src.unlink()


def _use_threads():
    with Workers(3) as workers:
        workers.run(lambda item, _: time.sleep(1e-4), range(3))
        for _ in workers.stream(lambda item, _: time.sleep(1e-4), range(3)):
            pass


def test_ctrl_c_at_any_step_of_the_threads_is_neither_lost_nor_a_hang():
    def interrupt_each_step():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        gc.disable()
        seen, is_pending = set(), [False]

        def interrupt(frame, event, _):
            # Python looks for signals as a function starts, and after a call into C.
            is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
            place = frame.f_code, frame.f_lasti, frame.f_back.f_code
            is_step = event == "c_return" or (event == "call" and not is_generator)
            if is_step and place not in seen and frame.f_code.co_filename != __file__:
                sys.setprofile(None)
                seen.add(place)
                is_pending[0] = True
                signal.raise_signal(signal.SIGINT)

        _use_threads()
        while True:
            is_pending[0] = False
            with suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)
                _use_threads()
                sys.setprofile(None)
                assert not is_pending[0] and len(seen) > 100
                return

    assert wait(fork(interrupt_each_step)) == 0


def test_ctrl_c_while_the_helpers_start_stops_them(monkeypatch):
    done, answered, submit = [], threading.Event(), Workers._submit
    monkeypatch.setattr(
        Workers, "_submit", lambda *args: (submit(*args), signal.raise_signal(signal.SIGINT))
    )
    with Workers(2) as workers:
        with pytest.raises(KeyboardInterrupt):
            workers.run(lambda item, _: done.append(answered.wait()), range(100))
        answered.set()
    assert len(done) <= 1


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        *(("x.hpt", algo) for algo in ("none", "weights", "zstd", "gzip")),
        *((name, None) for name in ("x.safetensors", "x.pt", "x.npz", "x.npy", "x.ftz", "x.gguf")),
        ("x.npz", "deflate"),
        ("x.ftz", "gzip"),
    ],
)
def test_a_file_cut_short_while_it_is_read_is_an_error(tmp_path, monkeypatch, name, compress):
    path, rng, array = tmp_path / name, random.Random(name), weights(300_000)
    if name == "x.gguf":
        write_gguf({"x": array}, path)
    else:
        hptio.save(array if name == "x.npy" else {"x": array}, path, compress=compress)
    whole, reads, cut = path.read_bytes(), [], {}

    def cutting(call):
        def read(*args):
            if len(reads) in cut:
                os.truncate(path, cut[len(reads)])
            reads.append(args)
            return call(*args)

        return read

    # The core reads by itself, through the descriptor.
    monkeypatch.setattr(PathSource, "descriptor", property(cutting(PathSource.descriptor.fget)))
    monkeypatch.setattr(platform, "read_at", cutting(platform.read_at))
    intact = hptio.load(path, framework="numpy")
    total, errors = len(reads), 0
    for _ in range(10 * SCALE):
        path.write_bytes(whole)
        reads.clear()
        cut = {rng.randrange(total): rng.randrange(len(whole))}
        try:
            assert_same(hptio.load(path, framework="numpy"), intact)
        except hptio.CorruptError:
            errors += 1
    assert errors
