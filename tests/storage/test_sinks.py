"""Threads that write their own batches give the file that one writer gives."""

import errno
import os
import resource
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import hptio
from hptio.runtime import _core
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.publish.file import publish
from tests.storage.test_direct import evict, is_cached, weights
from tests.support import saved

BLOCK = 2 << 20


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setenv("HPTIO_DIRECT", "")


@pytest.mark.parametrize("format", ["hpt", "safetensors"])
def test_a_file_has_the_bytes_of_a_stream(tmp_path, format):
    tree = weights() | {f"small{n}": np.full(n, n, np.int16) for n in range(1, 600)}
    expected = saved(tree, format=format, threads=1)
    for threads, durable in [(1, True), (2, False), (5, True)]:
        hptio.save(tree, tmp_path / "a", format=format, threads=threads, durable=durable)
        assert (tmp_path / "a").read_bytes() == expected


@pytest.mark.posix("system")
def test_a_later_batch_need_not_wait_for_an_earlier_write(tmp_path, monkeypatch):
    pwritev, overtaken = os.pwritev, threading.Event()

    def write(file, parts, at):
        assert at or overtaken.wait(60)
        count = pwritev(file, parts, at)
        overtaken.set()
        return count

    monkeypatch.setattr(os, "pwritev", write)
    with publish(tmp_path / "a", durable=False) as sink, Workers(2) as workers:
        sink.write_batches([b"one", b"two"], lambda batch, _: [batch], list, workers, 1)
    assert (tmp_path / "a").read_bytes() == b"onetwo"


@pytest.mark.parametrize("failing", [0, 1, 7])
@pytest.mark.parametrize("stage", ["make", "place", "write"])
def test_a_failure_on_any_thread_saves_nothing(tmp_path, monkeypatch, stage, failing):
    write_at = platform.write_at

    def passing(at, parts):
        if at == stage and parts == [bytes([failing])]:
            raise OSError(errno.ENOSPC, "full")
        return parts

    monkeypatch.setattr(
        platform, "write_at", lambda f, p, *at: write_at(f, passing("write", p), *at)
    )
    with (
        pytest.raises(OSError, match="full"),
        Workers(4) as workers,
        publish(tmp_path / "a", durable=False) as sink,
    ):
        sink.write_batches(
            range(8),
            lambda number, _: passing("make", [bytes([number])]),
            lambda parts: passing("place", parts),
            workers,
            1,
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("start", [0, 1, 4096, BLOCK - 1, BLOCK])
@pytest.mark.parametrize("size", [0, 1, 4095, BLOCK, 5 * BLOCK + 5])
@pytest.mark.parametrize("blocks", [1, 4])
def test_ranges_from_several_threads_make_the_file(tmp_path, start, size, blocks):
    (path := tmp_path / "a").write_bytes(before := b"\xff" * start)
    rng = np.random.default_rng(0)
    data, cuts = rng.bytes(size), [0, *sorted(rng.integers(size + 1, size=7).tolist()), size]

    def write(begin, end):
        behind.write(start + begin, [data[begin:end][:7], b"", data[begin:end][7:]])

    with open(path, "r+b") as file, ThreadPoolExecutor(3) as pool:
        behind = _core.WriteBehind(file.fileno(), start, bytearray(blocks * BLOCK + (64 << 10)))
        list(pool.map(write, cuts, cuts[1:]))
        behind.finish(start + size)
    assert path.read_bytes() == before + data


def test_a_file_that_lacks_a_range_is_not_finished(tmp_path):
    with open(tmp_path / "a", "wb") as file:
        behind = _core.WriteBehind(file.fileno(), 0, bytearray(5 * BLOCK))
        behind.write(10, [bytes(BLOCK)])
        with pytest.raises(RuntimeError, match="never written"):
            behind.finish(BLOCK + 10)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("short_by", [1, 5000, 3 * BLOCK, 20 * BLOCK])
def test_a_direct_write_that_fails_keeps_the_old_file(tmp_path, threads, short_by):
    (path := tmp_path / "a.hpt").write_bytes(b"old")
    size = len(saved(tree := weights(scale=4)))
    with file_size_limit(size - short_by), pytest.raises(OSError, match="too large"):
        hptio.save(tree, path, threads=threads)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_a_file_that_just_fits_is_saved(tmp_path):
    expected = saved(tree := weights(scale=2))
    with file_size_limit(len(expected)):
        hptio.save(tree, tmp_path / "a.hpt")
    assert (tmp_path / "a.hpt").read_bytes() == expected


@pytest.mark.posix("system")
def test_no_room_stays_reserved_beyond_the_file(tmp_path):
    hptio.save(weights(), path := tmp_path / "a.hpt")
    assert path.stat().st_blocks * 512 < path.stat().st_size + BLOCK


@pytest.mark.posix("system")
def test_where_direct_writes_are_refused_the_cache_serves(tmp_path, monkeypatch):
    asked, refusal = [], SimpleNamespace(is_direct=False)
    monkeypatch.setattr(_core, "WriteBehind", lambda *arguments: asked.append(1) or refusal)
    hptio.save(tree := weights(), tmp_path / "a.hpt", threads=1)
    assert asked == [1] and (tmp_path / "a.hpt").read_bytes() == saved(tree)


def test_a_file_system_in_memory_takes_a_durable_save():
    with tempfile.TemporaryDirectory(dir="/dev/shm" if sys.platform == "linux" else None) as folder:
        hptio.save(tree := weights(), path := Path(folder, "a.hpt"))
        assert path.read_bytes() == saved(tree)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux writes directly")
@pytest.mark.parametrize(
    ("variable", "durable", "fills"), [("", True, False), ("", False, True), ("0", True, True)]
)
def test_who_fills_the_page_cache(tmp_path, monkeypatch, variable, durable, fills):
    with open(probe := tmp_path / "probe", "wb") as file:
        is_direct = _core.WriteBehind(file.fileno(), 0, bytearray(2 * BLOCK)).is_direct
        file.write(bytes(8192))
    evict(probe)
    if not is_direct or not os.path.exists("/proc/self/io") or is_cached(probe):
        pytest.skip("this file system has no page cache to watch")
    monkeypatch.setenv("HPTIO_DIRECT", variable)
    hptio.save(weights(scale=2), path := tmp_path / "a.hpt", durable=durable, threads=1)
    assert is_cached(path) == fills
