"""Where bytes come from and go to."""

import errno
import io
import os
import stat
import threading

import numpy as np
import pytest

import hptio
from hptio.storage import platform
from hptio.storage.publish import file as sink
from tests.support import assert_same, run_python, saved, weights
from tests.support.descriptors import is_mapped

OLD, NEW = {"x": weights(5000, seed=1)}, {"x": weights(700_000, seed=2)}


def fail_with(code):
    def fail(*args, **options):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture(params=["unnamed", "named"])
def temporary(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_save_leaves_the_old_file(path, temporary, monkeypatch, step):
    hptio.save(OLD, path)
    monkeypatch.setattr(os, step, fail_with(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        hptio.save(NEW, path)
    assert_same(hptio.load(path), OLD)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.posix("system")
def test_a_file_size_limit_leaves_the_old_file(path):
    hptio.save(OLD, path)
    code = """
import resource, sys, hptio, numpy
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
hptio.save(numpy.random.rand(10**6), sys.argv[1])
"""
    assert "File too large" in run_python(code, path).stderr
    assert_same(hptio.load(path), OLD)
    assert list(path.parent.iterdir()) == [path]


def test_the_file_is_synced_before_the_rename_and_the_folder_after(path, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(
        os,
        "fsync",
        lambda fd: events.append("folder" if stat.S_ISDIR(os.fstat(fd).st_mode) else "file"),
    )
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    hptio.save(OLD, path)
    hptio.save(OLD, path, durable=False)
    assert events == ["file", "rename", "folder", "rename"]


@pytest.mark.posix("modes")
def test_modes_and_links(path, temporary):
    before = os.umask(0o022)
    try:
        hptio.save(OLD, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o644
        for mode in (0o640, 0o666):
            path.chmod(mode)
            hptio.save(OLD, path)
            assert stat.S_IMODE(path.stat().st_mode) == mode
    finally:
        os.umask(before)
    link = path.with_name("link.hpt")
    link.symlink_to(path)
    hptio.save(NEW, link)
    assert not link.is_symlink()
    assert_same(hptio.load(path), OLD)


@pytest.mark.parametrize("name", ["x.hpt", "x.safetensors"])
@pytest.mark.posix("system")
def test_a_plain_file_system(tmp_path, monkeypatch, name):
    monkeypatch.setattr(platform, "create_unnamed", lambda *args: None)
    monkeypatch.setattr(platform.posix._libc(), "mmap", lambda *args: -1)
    monkeypatch.setattr(
        os, "fsync", lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode) and fail_with(errno.EINVAL)()
    )
    hptio.save(NEW, tmp_path / name, compress="none")
    assert_same(hptio.load(tmp_path / name, mmap=True), NEW)


@pytest.mark.parametrize("name", ["x.hpt", "x.safetensors"])
def test_saving_over_a_file_that_is_open_and_mapped(tmp_path, name):
    path = tmp_path / name
    hptio.save(OLD, path, compress="none")
    mapped = hptio.load(path, mmap=True)
    assert is_mapped(path)
    mapped["x"][0] = 9
    with hptio.open(path) as checkpoint:
        hptio.convert(path, path, force=True)
        hptio.save(NEW, path)
        assert_same(checkpoint["x"].read(), OLD["x"])
    assert_same(mapped["x"][1:], OLD["x"][1:])
    assert_same(hptio.load(path), NEW)


class Trickle(io.RawIOBase):
    """Moves few bytes a call, and seeks only if allowed."""

    def __init__(self, data=b"", seekable=False):
        self.inner, self.seekable = io.BytesIO(data), lambda: seekable
        self.seek, self.tell = self.inner.seek, self.inner.tell

    def readinto(self, out):
        return self.inner.readinto(memoryview(out)[:9999])

    def write(self, data):
        return self.inner.write(data[:9999])


@pytest.mark.parametrize("format", ["hpt", "safetensors"])
@pytest.mark.parametrize("seekable", [False, True])
def test_file_objects_that_move_little(format, seekable):
    file = Trickle()
    hptio.save(NEW, file, format=format)
    assert_same(hptio.load(Trickle(file.inner.getvalue(), seekable)), NEW)


def test_a_file_object_is_read_from_its_position_and_left_open():
    file = io.BytesIO(b"prefix" + saved(OLD))
    file.seek(6)
    assert_same(hptio.load(file), OLD)
    assert file.tell() == 6


def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    writer = threading.Thread(target=hptio.save, args=(NEW, path))
    writer.start()
    assert_same(hptio.load(path), NEW)
    writer.join()
    assert path.is_fifo()


def test_a_folder_as_the_destination(tmp_path):
    hptio.save(OLD, f"{tmp_path}/new/")
    assert os.listdir(tmp_path / "new") == ["model.hpt"]
    assert_same(hptio.load(tmp_path / "new"), OLD)
    with pytest.raises(FileNotFoundError, match=r"absent[/\\]+x\.hpt"):
        hptio.save(OLD, tmp_path / "absent/x.hpt")


@pytest.mark.posix("fork")
def test_fork_and_interpreter_exit(path):
    code = """
import atexit, os, sys, hptio, numpy
array = numpy.random.rand(3_000_000)
hptio.save(array, sys.argv[1])
if not os.fork():
    os._exit(int(not numpy.array_equal(hptio.load(sys.argv[1]), array)))
print(os.wait()[1])
atexit.register(hptio.save, numpy.ones(3_000_000), sys.argv[1])
"""
    result = run_python(code, path)
    assert (result.stdout, result.stderr) == ("0\n", "")
    assert (hptio.load(path) == 1).all()


@pytest.mark.large
@pytest.mark.parametrize("name", ["x.hpt", "x.safetensors"])
def test_a_tensor_over_two_gibibytes(tmp_path, name):
    array = np.arange(2**29 + 1000, dtype=np.uint32)
    hptio.save({"x": array}, tmp_path / name, durable=False)
    assert np.array_equal(hptio.load(tmp_path / name)["x"], array)
    (tmp_path / name).unlink()


@pytest.mark.parametrize("count", [3, 2000])
@pytest.mark.parametrize("most", [1, 5, 7, 8])
@pytest.mark.posix("system")
def test_a_gathered_write_that_moves_little(path, monkeypatch, count, most):
    parts = [b"%07d" % number for number in range(count)]
    monkeypatch.setattr(os, "pwritev", lambda fd, all, at: os.pwrite(fd, b"".join(all)[:most], at))
    with sink.publish(path, durable=False) as file:
        file.write_all(parts)
    assert path.read_bytes() == b"".join(parts) and file.position == 7 * count
