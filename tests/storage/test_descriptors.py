"""More shards and ranks than the process may have open files."""

import errno
import gc
import json
import os
import shutil
import sys
import threading
import time

import numpy as np
import pytest

import hptio
from hptio.storage import platform
from hptio.storage import source as sources
from tests.folders.test_ranks_format import write_folder
from tests.support import assert_same, saved, weights
from tests.support.descriptors import is_mapped, open_count, run_with_256_files

COUNTS = [300, pytest.param(2000, marks=pytest.mark.large)]
OLD, NEW = ({"x": weights((1000,), seed=seed)} for seed in (0, 1))

EVERY_JOB = """
place, count, format = sys.argv[1], int(sys.argv[2]), sys.argv[3]
model = {f"w{n}": np.full(3, n, "float32") for n in range(count)}
options = dict(max_shard_size=1, format=format)

def check(found):
    assert list(found) == list(model)
    assert all(np.array_equal(found[name], model[name]) for name in model)

for _ in range(2):
    hptio.save(model, f"{place}/a", durable=False, **options)
check(hptio.load(f"{place}/a", framework="numpy", threads=8))
check(hptio.load(f"{place}/a", framework="numpy", mmap=True))
with hptio.open(f"{place}/a", framework="numpy") as checkpoint:
    check({name: checkpoint[name].read() for name in checkpoint})
hptio.verify(f"{place}/a")
hptio.convert(f"{place}/a", f"{place}/a", force=True, **options)
hptio.convert(f"{place}/a", f"{place}/b", max_shard_size=1, base=f"{place}/a")
assert not hptio.diff(f"{place}/a", f"{place}/b")
"""


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("format", ["hpt", "safetensors", "torch"])
def test_every_job_on_many_shards(tmp_path, format, count):
    run_with_256_files(EVERY_JOB, tmp_path, count, format)
    assert len(os.listdir(tmp_path / "a")) == count + 1


@pytest.mark.parametrize("count", COUNTS)
def test_every_job_on_many_ranks(tmp_path, count):
    arrays = {"a": weights((count, 3))}
    write_folder(tmp_path / "ranks", arrays, {"a": [[1] * count, [3]]}, count)
    np.save(tmp_path / "a.npy", arrays["a"])
    code = """
ranks, out = f"{sys.argv[1]}/ranks", f"{sys.argv[1]}/out.hpt"
assert np.array_equal(hptio.load(ranks)["a"], np.load(f"{sys.argv[1]}/a.npy"))
hptio.verify(ranks)
hptio.convert(ranks, out)
assert not hptio.diff(ranks, out)
"""
    run_with_256_files(code, tmp_path)


@pytest.fixture
def scarce(monkeypatch):
    monkeypatch.setattr(sources, "may_keep_open", lambda descriptor: False)


def replace(path, data):
    path.with_name("new").write_bytes(data)
    platform.replace(str(path.with_name("new")), str(path))


def recreate_with_the_same_time(path, data):
    before = path.stat()
    path.unlink()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def remove(path, data):
    platform.remove(str(path))
    shutil.rmtree(path.parent, ignore_errors=True)


def rewrite(path, data):
    path.write_bytes(data)


@pytest.mark.parametrize("format", ["hpt", "safetensors"])
@pytest.mark.parametrize("change", [replace, recreate_with_the_same_time, remove, rewrite])
def test_a_changed_file_never_gives_other_bytes(path, scarce, change, format):
    old, new = (saved(each, format=format, compress="none") for each in (OLD, NEW))
    path.write_bytes(old)
    with hptio.open(path, framework="numpy") as checkpoint:
        assert_same(checkpoint["x"].read(), OLD["x"])
        time.sleep(0.02)  # A tick of the file system's clock.
        change(path, new)
        with pytest.raises(OSError, match="ulimit") as caught:
            checkpoint["x"].read()
    assert (caught.value.errno, caught.value.filename) == (errno.ESTALE, str(path))


@pytest.mark.parametrize("change", [replace, remove])
def test_with_descriptors_to_spare_a_checkpoint_outlives_its_file(path, change):
    hptio.save(OLD, path)
    with hptio.open(path) as checkpoint:
        change(path, saved(NEW))
        assert_same(checkpoint["x"].read(), OLD["x"])


def test_a_file_is_found_again_after_its_link_and_the_working_folder_change(
    path, scarce, monkeypatch
):
    hptio.save(OLD, path)
    path.with_name("link").symlink_to(path.name)
    monkeypatch.chdir(path.parent)
    with hptio.open("link") as checkpoint:
        hptio.save(NEW, "link")
        monkeypatch.chdir("/")
        assert_same(checkpoint["x"].read(), OLD["x"])


@pytest.mark.posix("system")
def test_a_file_without_a_name_stays_open(path, scarce):
    hptio.save(OLD, path)
    with path.open("rb") as file:
        path.unlink()
        assert_same(hptio.load(f"/dev/fd/{file.fileno()}"), OLD)


def test_a_descriptor_in_use_outlives_its_source(path):
    path.write_bytes(b"bytes")
    gc.collect()
    before, source = open_count(), sources.open_path(path)
    descriptor = source.descriptor
    source.close()
    assert platform.read_at(descriptor, out := memoryview(bytearray(5)), 0) and out == b"bytes"
    del descriptor
    assert open_count() <= before
    with pytest.raises(ValueError, match="closed"):
        source.read(0, 1)


def test_a_mapping_takes_no_descriptor_and_goes_with_its_last_array(path):
    hptio.save(OLD, path, compress="none")
    gc.collect()
    before, mapped = open_count(), hptio.load(path, mmap=True)["x"][5:]
    assert is_mapped(path) and open_count() <= before
    assert_same(mapped, OLD["x"][5:])
    del mapped
    gc.collect()
    assert not is_mapped(path)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("ranges", [True, False])
def test_many_shards_on_a_web_server(web, tmp_path, count, ranges):
    model = {f"w{n}": weights((n % 7,), seed=n) for n in range(count)}
    names = {name: f"{name}.safetensors" for name in model}
    web.files = {names[n]: saved({n: model[n]}, format="safetensors") for n in model}
    web.files["model.safetensors.index.json"] = json.dumps({"weight_map": names}).encode()
    web.ranges = ranges
    run_with_256_files("hptio.convert(*sys.argv[1:])", f"{web.url}/", tmp_path / "out.hpt")
    assert_same(hptio.load(tmp_path / "out.hpt", framework="numpy"), model)


def test_remote_ranks_are_opened_together(web, tmp_path):
    arrays = {"a": weights((20, 3))}
    write_folder(tmp_path, arrays, {"a": [[1] * 20, [3]]}, 20)
    web.files = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    together = threading.Barrier(10, timeout=30)

    def wait_for_the_others(request):
        if "rank-" in request.path:
            together.wait()

    web.trouble = wait_for_the_others
    assert_same(hptio.load(f"{web.url}/"), arrays)
    assert not together.broken


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file, and Linux's accounting")
def test_a_file_larger_than_memory_is_mapped(tmp_path):
    size = 1 << 40
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    with open(path := tmp_path / "sparse.safetensors", "wb") as file:
        file.write((120).to_bytes(8, "little") + header.ljust(120).encode())
        file.truncate(128 + size)
    assert hptio.load(path, mmap=True)["w"][-1] == 0
