import io
import os

import numpy as np
import pytest

import hptio
from hptio.runtime import _core, machine
from hptio.runtime.workers import Workers

MIB = 1 << 20


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "9000000 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "800000 100000"}, 4),
        ("0::/seen/only/by/the/host", {"cpu.max": "200000 100000"}, 2),
        (
            "5:memory:/a\n4:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "600", "cpu,cpuacct/a/cpu.cfs_period_us": "100"},
            6,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
        (None, {}, 64),
    ],
)
def test_threads_follow_the_quota_and_the_affinity(tmp_path, monkeypatch, groups, files, cpus):
    for name, text in (files | ({"own": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_cpu_quota", machine._cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert Workers().threads == cpus


@pytest.mark.parametrize(("mebibytes", "threads"), [("160", 64), ("16", 8), ("0", 1)])
def test_only_the_budget_holds_threads_back(monkeypatch, mebibytes, threads):
    monkeypatch.setattr("hptio.runtime.workers.usable_cpus", lambda: 64)
    monkeypatch.setenv("HPTIO_BUFFER_MIB", mebibytes)
    workers = Workers()
    size = workers.batch_bytes(10_000 * MIB, MIB, copies=2)
    assert workers.threads == threads
    assert 2 * size * threads <= max(2, int(mebibytes)) * MIB


def test_a_budget_that_is_no_number_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("HPTIO_BUFFER_MIB", "1GB")
    with pytest.raises(ValueError, match="HPTIO_BUFFER_MIB"):
        hptio.save({"w": np.ones(3)}, tmp_path / "a.hpt")
    assert not list(tmp_path.iterdir())


def test_the_bytes_depend_on_neither_budget_nor_threads(monkeypatch):
    rng = np.random.default_rng(0)
    tree = [rng.standard_normal(n, np.float32) for n in [9_000_000, 5, 70_000, *[3000] * 400]]
    files = set()
    for mebibytes, threads in [("0", 1), ("160", 1), ("8", 5), ("999", 2)]:
        monkeypatch.setenv("HPTIO_BUFFER_MIB", mebibytes)
        hptio.save(tree, file := io.BytesIO(), threads=threads)
        files.add(file.getvalue())
    assert len(files) == 1


def test_the_core_is_called_for_batches_and_not_for_chunks(monkeypatch, tmp_path):
    calls = []
    for name in ["encode_ranges", "Fetching", "fetch_chunks", "crc32c"]:
        real = getattr(_core, name)
        monkeypatch.setattr(_core, name, lambda *a, real=real: calls.append(len(a[0])) or real(*a))
    tensor = np.random.default_rng(0).standard_normal(16 * MIB, np.float32)
    hptio.save(tensor, tmp_path / "a.hpt", threads=1, durable=False)
    assert np.array_equal(hptio.load(tmp_path / "a.hpt", threads=1), tensor)
    assert len(calls) < 32
