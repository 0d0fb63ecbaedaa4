"""Reads past the page cache give what reads through it give, and leave it as they should."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import hptio
from hptio.cli import main
from hptio.storage.fetch import choose_direct

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reads directly")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setenv("HPTIO_DIRECT", "")
    for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


def weights(seed=0, scale=1):
    rng = np.random.default_rng(seed)
    sizes = [3, 1_000_003, 0, 70_001, 1025, 2_500_000, 17, 262_144]
    tree = {f"w{i}": rng.standard_normal(n * scale, np.float32) for i, n in enumerate(sizes)}
    return tree | {"zeros": np.zeros(300_001, np.int16), "odd": np.arange(77, dtype=np.uint8)}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert np.asarray(found[name]).tobytes() == array.tobytes(), name


def evict(*paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def share_from_disk(path, call):
    def counted():
        return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])

    before = counted()
    call()
    return (counted() - before) / path.stat().st_size


def is_cached(path):
    return share_from_disk(path, path.read_bytes) < 0.5


@pytest.fixture
def cold_file(tmp_path):
    path = tmp_path / "model.hpt"
    hptio.save(weights(scale=4), path)
    evict(path)
    if not os.path.exists("/proc/self/io") or is_cached(path) or not is_cached(path):
        pytest.skip("this file system has no page cache to watch")
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system refuses direct reads")
    evict(path)
    return path


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.hpt", {}),
        ("a.hpt", {"compress": "none"}),
        ("a.hpt", {"compress": hptio.Compress("none", endian="big")}),
        ("a.safetensors", {}),
        ("a.pt", {}),
        ("a.npz", {}),
        ("shards", {"max_shard_size": "1MB"}),
    ],
)
def test_a_direct_read_gives_the_same_values(tmp_path, name, options, threads):
    tree = weights()
    hptio.save(tree, tmp_path / name, durable=False, **options)
    source = {"src": tmp_path / name, "direct": True}
    assert_same(hptio.load(**source, framework="numpy", threads=threads), tree)
    target = {key: np.ones_like(array) for key, array in tree.items()}
    hptio.load_into(target, **source, threads=threads)
    assert_same(target, tree)
    with hptio.open(**source, framework="numpy") as checkpoint:
        assert np.array_equal(checkpoint["w5"][12_345:2_000_001], tree["w5"][12_345:2_000_001])


def test_a_chain_of_deltas_reads_more_files_than_one_batch_holds(tmp_path):
    tree, base = weights(), None
    for step in range(9):
        tree["w1"][step::97] += 1
        hptio.save(tree, tmp_path / f"{step}.hpt", base=base, durable=False)
        base = tmp_path / f"{step}.hpt"
    assert_same(hptio.load(base, direct=True), tree)


def test_a_file_system_in_memory_serves_a_direct_read():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        hptio.save(tree := weights(), f"{folder}/a.hpt")
        assert_same(hptio.load(f"{folder}/a.hpt", direct=True), tree)


@pytest.mark.parametrize(("name", "part"), [("a.hpt", "w5"), ("a.pt", "data/5")])
def test_a_direct_read_finds_damage(tmp_path, name, part):
    hptio.save(weights(), path := tmp_path / name)
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, at := path.stat().st_size // 2)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 4]), at)
    with pytest.raises(hptio.CorruptError, match=part):
        hptio.load(path, direct=True, framework="numpy")


@pytest.mark.parametrize("name", ["a.hpt", "a.safetensors"])
@pytest.mark.parametrize("remainder", [0, 1234])
def test_a_file_that_is_cut_while_open_is_damaged(tmp_path, name, remainder):
    hptio.save({"w": weights()["w5"]}, path := tmp_path / name)
    with hptio.open(path, direct=True) as checkpoint:
        os.truncate(path, (4 << 20) + remainder)
        with pytest.raises(hptio.CorruptError, match="cut short"):
            checkpoint["w"][:]


def test_a_direct_read_is_of_the_file_that_was_opened(tmp_path):
    hptio.save(first := weights(1), path := tmp_path / "a.safetensors")
    with hptio.open(path, direct=True) as checkpoint:
        hptio.save(weights(2), tmp_path / "b.safetensors")
        shutil.move(tmp_path / "b.safetensors", path)
        assert np.array_equal(checkpoint["w5"][:], first["w5"])


@pytest.mark.parametrize(("direct", "fills"), [(None, False), (True, False), (False, True)])
def test_who_fills_the_page_cache(cold_file, direct, fills):
    hptio.load(cold_file, direct=direct)
    assert is_cached(cold_file) == fills


@pytest.mark.parametrize(("direct", "reads"), [(None, False), (True, True), (False, False)])
def test_who_reads_cached_pages_from_the_disk(cold_file, direct, reads):
    cold_file.read_bytes()
    assert (share_from_disk(cold_file, lambda: hptio.load(cold_file, direct=direct)) > 0.5) == reads


def test_the_flag_keeps_the_cache_for_one_command(cold_file):
    assert CliRunner().invoke(main, ["verify", "--no-direct", str(cold_file)]).exit_code == 0
    assert is_cached(cold_file)
    assert choose_direct(None) is None


def test_the_environment_chooses_where_the_caller_does_not(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert (choose_direct(None), choose_direct(True)) == (False, True)
    monkeypatch.setenv("HPTIO_DIRECT", "1")
    assert (choose_direct(None), choose_direct(False)) == (True, False)
    monkeypatch.setenv("HPTIO_DIRECT", "yes")
    with pytest.raises(ValueError, match="HPTIO_DIRECT must be 0 or 1"):
        choose_direct(None)


@pytest.mark.parametrize(
    ("variables", "fills"),
    [
        ({"WORLD_SIZE": "2"}, True),
        ({"SLURM_NTASKS": "8"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, True),
        ({"SLURM_NTASKS": "1"}, False),
        ({"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}, False),
    ],
)
def test_ranks_fill_the_cache_before_they_form_a_group(cold_file, monkeypatch, variables, fills):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    hptio.load(cold_file)
    assert is_cached(cold_file) == fills


def load_on_a_rank(rank, path):
    hptio.load(path)


def test_the_ranks_of_a_process_group_fill_the_cache_whatever_started_them(cold_file):
    pytest.importorskip("torch")
    from tests.support.ranks import run

    run(load_on_a_rank, 1, cold_file)
    assert not is_cached(cold_file)
    evict(cold_file)
    run(load_on_a_rank, 2, cold_file)
    assert is_cached(cold_file)
