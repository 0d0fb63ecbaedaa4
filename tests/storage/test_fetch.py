"""A load that many threads share gives what one thread gives, however it is cut up."""

import os
import threading

import numpy as np
import pytest

import hptio
from hptio.runtime import _core
from hptio.storage import fetch
from tests.storage.test_direct import assert_same, weights
from tests.support import flip_bits


@pytest.fixture
def jobs(monkeypatch):
    """For each job that the core is given: its threads, and whether it may read directly."""
    found, fetching = [], _core.Fetching

    def spy(steps, task_bytes, threads, room):
        found.append((threads, bool(room)))
        return fetching(steps, task_bytes, threads, room)

    monkeypatch.setattr(_core, "Fetching", spy)
    monkeypatch.setenv("HPTIO_DIRECT", "")
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    return found


def chain(folder, length, scale=1):
    tree, base = weights(scale=scale), None
    for step in range(length):
        for name in ["w1", "w5"]:
            tree[name][step::97] += 1
        hptio.save(tree, folder / f"{step}.hpt", base=base, durable=False)
        base = folder / f"{step}.hpt"
    return tree, base


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("threads", [2, 16])
def test_a_delta_meets_its_base_on_one_thread(tmp_path, monkeypatch, direct, threads):
    monkeypatch.setenv("HPTIO_BUFFER_MIB", "0")
    tree, path = chain(tmp_path, 3, scale=4)
    assert_same(hptio.load(path, direct=direct, threads=threads), tree)


def test_a_base_with_smaller_chunks_stays_with_its_delta(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hptio.formats.hpt.framing.CHUNK_BYTES", 4096)
        hptio.save(tree := weights(scale=2), tmp_path / "base.hpt", durable=False)
    tree["w5"][::3] *= 1.001
    hptio.save(tree, tmp_path / "a.hpt", base=tmp_path / "base.hpt", durable=False)
    assert_same(hptio.load(tmp_path / "a.hpt", direct=True, threads=4), tree)


def test_many_small_shards_are_one_job(tmp_path, jobs):
    rng = np.random.default_rng(0)
    tree = {f"w{n}": rng.standard_normal(200_000, np.float32) for n in range(24)}
    hptio.save(tree, tmp_path / "a", max_shard_size="1MB", durable=False)
    assert_same(hptio.load(tmp_path / "a", threads=2), tree)
    assert jobs == [(2, True)]


def test_a_small_read_keeps_the_cache_however_long_the_chain(tmp_path, jobs):
    tree, path = chain(tmp_path, 4)
    jobs.clear()
    with hptio.open(path) as checkpoint:
        assert np.array_equal(checkpoint["w5"][: 1 << 19], tree["w5"][: 1 << 19])
    assert jobs and not any(is_direct for _, is_direct in jobs)


@pytest.mark.parametrize("name", ["a.hpt", "a.pt", "a.safetensors"])
def test_a_load_in_several_jobs_gives_every_tensor(tmp_path, monkeypatch, jobs, name):
    hptio.save(tree := weights(), tmp_path / name, durable=False)
    monkeypatch.setattr(fetch, "_MOST_STEPS", 2)
    assert_same(hptio.load(tmp_path / name, framework="numpy", threads=3), tree)
    assert len(jobs) > 2


@pytest.mark.parametrize("name", ["a.hpt", "a.pt"])
@pytest.mark.parametrize("place", [0.02, 0.5, 0.93])
@pytest.mark.parametrize("direct", [False, True])
def test_damage_anywhere_ends_all_threads(tmp_path, name, place, direct):
    hptio.save(weights(scale=4), path := tmp_path / name, durable=False)
    with open(path, "r+b") as file:
        flip_bits(file, int(path.stat().st_size * place), 1)
    before = threading.active_count()
    with pytest.raises(hptio.CorruptError):
        hptio.load(path, direct=direct, framework="numpy", threads=5)
    assert threading.active_count() <= before


def test_a_read_that_fails_is_an_os_error(tmp_path):
    file, out = os.open(tmp_path / "a", os.O_CREAT | os.O_WRONLY), memoryview(bytearray(100))
    table = np.array([0, 100, fetch.NO_CRC, fetch.AS_STORED, 100], np.int64).tobytes()
    job = _core.Fetching([(table, 0, out, file, 0)], 100, 1, bytearray())
    with pytest.raises(OSError, match=r"Bad file descriptor|denied"):
        job.work(1)
    os.close(file)
    assert (job.done, job.has_work) == (0, False)
