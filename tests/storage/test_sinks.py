"""Threads that write their own batches give the file that one writer gives."""

import errno
import os
import sys
import threading

import numpy as np
import pytest

import hptio
from hptio import _core
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import publish
from tests.storage.test_direct import evict, is_cached, weights
from tests.support import saved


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
    pwritev = os.pwritev

    def passing(at, parts):
        if at == stage and parts == [bytes([failing])]:
            raise OSError(errno.ENOSPC, "full")
        return parts

    monkeypatch.setattr(os, "pwritev", lambda fd, p, at: pwritev(fd, passing("write", p), at))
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


@pytest.mark.parametrize("offset", [0, 1, 4095, 4096])
@pytest.mark.parametrize("size", [0, 1, 4095, 4096, 3 * 4096 + 5])
def test_a_direct_write_leaves_its_neighbours(tmp_path, offset, size):
    (path := tmp_path / "a").write_bytes(before := b"\xff" * 20_000)
    data = np.random.default_rng(0).bytes(size)
    with open(path, "r+b") as file:
        room = bytearray(size + _core.DIRECT_SLACK_BYTES)
        if not _core.write_directly(file.fileno(), offset, [data[:7], b"", data[7:]], room):
            pytest.skip("this file system refuses direct writes")
    assert path.read_bytes() == before[:offset] + data + before[offset + size :]


def test_where_direct_writes_are_refused_the_cache_serves(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(_core, "write_directly", lambda *arguments: asked.append(1))
    hptio.save(tree := weights(), tmp_path / "a.hpt", threads=1)
    assert asked == [1] and (tmp_path / "a.hpt").read_bytes() == saved(tree)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux writes directly")
@pytest.mark.parametrize(
    ("variable", "durable", "fills"), [("", True, False), ("", False, True), ("0", True, True)]
)
def test_who_fills_the_page_cache(tmp_path, monkeypatch, variable, durable, fills):
    with open(probe := tmp_path / "probe", "wb") as file:
        is_direct = _core.write_directly(file.fileno(), 0, [bytes(8192)], bytearray(1 << 20))
    evict(probe)
    if not is_direct or not os.path.exists("/proc/self/io") or is_cached(probe):
        pytest.skip("this file system has no page cache to watch")
    monkeypatch.setenv("HPTIO_DIRECT", variable)
    hptio.save(weights(scale=2), path := tmp_path / "a.hpt", durable=durable, threads=1)
    assert is_cached(path) == fills
