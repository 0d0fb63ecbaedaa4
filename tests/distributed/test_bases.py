"""Ranks that save over a base. The oracle is torch's own `distribute_tensor`."""

import pytest
import torch
from torch.distributed.tensor import Shard

import hptio
import hptio.distributed as hd
from hptio import BaseMismatchError, FormatError, HptioError
from hptio.distributed.writer import RanksWriter
from tests.support.ranks import assert_equal, mesh_of, run, spread

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
AXES = {"rows": 0, "columns": 1, "large": 0}


def pretrained():
    generator = torch.Generator().manual_seed(0)
    shapes = {"rows": (301, 200), "columns": (200, 303), "large": (8192, 1024)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def tuned():
    state = pretrained()
    state["rows"][::50] *= 1.01
    return state


def stored_bytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def save_and_load(rank, root):
    mesh, base = mesh_of(), root / "base.safetensors"
    state = {"model": {k: spread(v, mesh, Shard(AXES[k])) for k, v in tuned().items()}}
    hd.save(state, root / "warm", base=base)
    before = bytes_read()
    hd.save(state, root / "first", base=base)
    assert bytes_read() - before < 0.7 * base.stat().st_size
    other = {"model": {k: spread(v * 0, mesh, Shard(1 - AXES[k])) for k, v in tuned().items()}}
    hd.load(other, root / "first")
    assert_equal(other["model"], tuned())
    hd.save(other, root / "second", base=root / "first")


def test_pieces_are_deltas_over_their_places_in_the_base(tmp_path):
    hptio.save(pretrained(), base := tmp_path / "base.safetensors")
    run(save_and_load, 2, tmp_path)
    for folder in tmp_path / "first", tmp_path / "second":
        assert stored_bytes_in(folder) < 20_000
        assert_equal(hptio.load(folder)["model"], tuned())
    with pytest.raises(FormatError, match="needs as its base"):
        hptio.save({}, base)
    with pytest.raises(FormatError, match="needs as its base"):
        hd.save({"step": 1}, tmp_path / "first")
    hptio.pack(tmp_path / "second", copy := tmp_path / "far" / "copy")
    base.unlink()
    assert_equal(hptio.load(copy)["model"], tuned())


@pytest.fixture
def small():
    return {"w": pretrained()["rows"]}


def test_a_base_that_has_moved_or_is_in_memory_is_given_again(tmp_path, small):
    hptio.save(small, base := tmp_path / "base.hpt")
    hd.save(small, tmp_path / "file", base=base)
    hd.save(small, tmp_path / "memory", base=small)
    for name, given in ("file", base.rename(tmp_path / "moved.hpt")), ("memory", small):
        state = {"w": small["w"] * 0}
        with pytest.raises(BaseMismatchError):
            hd.load(state, tmp_path / name)
        with pytest.raises(BaseMismatchError):
            hd.load(state, tmp_path / name, base={"w": small["w"] + 1})
        hd.load(state, tmp_path / name, base=given)
        assert_equal(state, small)


def test_a_folder_is_not_its_own_base(tmp_path, small):
    hd.save(small, tmp_path)
    before = sorted(tmp_path.iterdir())
    with pytest.raises(FormatError, match="needs as its base"):
        hd.save(small, tmp_path, base=tmp_path)
    assert sorted(tmp_path.iterdir()) == before


def test_a_base_that_changes_meanwhile_costs_no_checkpoint(tmp_path, small, monkeypatch):
    def commit_late(*args):
        hptio.save({"w": small["w"] + 1}, other := tmp_path / "other.hpt")
        other.replace(base)
        commit(*args)

    hptio.save(small, base := tmp_path / "base.hpt")
    hd.save({"step": 1}, folder := tmp_path / "run")
    commit = RanksWriter.commit
    monkeypatch.setattr(RanksWriter, "commit", commit_late)
    with pytest.raises(HptioError, match="changed"):
        hd.save(small, folder, base=base)
    assert hptio.load(folder) == {"step": 1}
