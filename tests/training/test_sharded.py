"""A `CheckpointManager` on every rank of a job."""

import os
import signal
import threading
import uuid
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Shard

import hptio
import hptio.distributed
from hptio import CheckpointManager, HptioWarning
from hptio.commands.info import summarise
from hptio.distributed.writer import RanksWriter
from hptio.storage.folder import LocalFolder
from tests.distributed.test_distributed import train, training_job
from tests.support.ranks import launch, mesh_of, run, spread

pytest.importorskip("torch")


def values(step):
    weight = torch.randn(64, 300, generator=torch.Generator().manual_seed(0))
    weight[:, :8] += step
    return weight


def state_at(step, axis=0):
    return {"w": spread(values(step), mesh_of(), Shard(axis)), "step": step}


def restored(manager, step=None):
    """The step that it restores, on another axis and with its values checked."""
    found = manager.restore_into(state := state_at(-1, axis=1), step)
    assert state["step"] == found and torch.equal(state["w"].full_tensor(), values(found))
    return found


def names_in(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def resume(rank, folder):
    def parts(model, optimizer, scheduler):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "scheduler": scheduler}

    job, losses = training_job(0), []
    with CheckpointManager(folder, keep=2, best="loss") as manager:
        for step in range(1, 7):
            losses += train(*job, [step])  # While the last save is being written.
            manager.save(step, parts(*job), metrics={"loss": abs(step - 2) + rank})
    assert (manager.steps(), manager.best_step(), manager.metrics(5)) == ([2, 5, 6], 2, {"loss": 3})
    assert names_in(folder) == ["step-00000002.ranks", "step-00000005.ranks", "step-00000006.ranks"]

    model, optimizer, _ = job = training_job(1)
    state = parts(*job)
    assert CheckpointManager(folder).restore_into(state, 2) == 2
    weights, moments = state["model"], state["optimizer"]
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    assert train(*job, range(3, 7)) == losses[2:]


def test_a_sharded_run_keeps_its_last_and_best_steps_and_resumes_exactly(tmp_path):
    run(resume, 2, tmp_path)
    assert CheckpointManager(tmp_path).restore()["model"]["0.weight"].shape == (7, 5)


def wait_for_a_slow_rank(rank, folder):
    manager, may_write = CheckpointManager(folder, keep=1), threading.Event()
    manager.save(1, state_at(1))
    manager.wait()
    write_rank, has_written = RanksWriter.write_rank, threading.Event()

    def write(*args):
        assert not rank or may_write.wait(60)
        result = write_rank(*args)
        has_written.set()
        return result

    with mock.patch.object(RanksWriter, "write_rank", write):
        manager.save(2, state := state_at(2))
        state["w"].to_local().zero_()
        assert rank or has_written.wait(60)
        dist.barrier()
        assert manager.steps() == [1]
        dist.barrier()
        may_write.set()
        manager.wait()
    assert manager.steps() == [restored(manager)] == [2]


def fail_on_one_rank(rank, folder):
    manager = CheckpointManager(folder, keep=1)
    manager.save(1, state_at(1))
    manager.wait()
    full = mock.patch.object(RanksWriter, "write_rank", side_effect=OSError("no room"))
    with full if rank else nullcontext(), pytest.raises(OSError, match="no room"):
        manager.save(2, state_at(2))
        manager.wait()
    with pytest.raises(ValueError, match=r"the same step, but they name \[3, 4\]"):
        manager.save(3 + rank, state_at(3))
    with pytest.raises(hptio.SchemaError, match="cannot save 'code'"):
        manager.save(3, state_at(3) | {"code": print if rank else 0})
    assert restored(manager) == 1
    manager.save(3, state_at(3))
    manager.close()
    assert names_in(folder) == ["step-00000003.ranks"]


def pass_over_damage(rank, folder):
    with CheckpointManager(folder, keep=2) as manager:
        for step in (1, 2):
            manager.save(step, state_at(step))
    if rank:
        (file,) = folder.glob("step-00000002.ranks/rank-00001-*")
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
    dist.barrier()
    with CheckpointManager(folder, keep=2) as manager:
        # Only one rank reads the damage, and both go back.
        with pytest.warns(HptioWarning, match="passed over"):
            assert manager.restore_into(state := state_at(0)) == 1
        assert torch.equal(state["w"].full_tensor(), values(1))
        manager.save(3, state_at(3))
    assert manager.steps() == [1, 2, 3]  # The damaged step does not count.


def keep_bases(rank, folder):
    with CheckpointManager(folder, keep=1, full_every=3, base={"w": values(0)}) as manager:
        for step in range(1, 7):
            manager.save(step, state_at(step))
        manager.wait()
        assert manager.steps() == [4, 5, 6] and restored(manager) == 6
        assert (
            hptio.open(folder / "step-00000006.ranks").metadata["hptio.base"]
            == "step-00000005.ranks"
        )
        with nullcontext() if rank else pytest.warns(HptioWarning, match="rolls the run back"):
            manager.save(5, state_at(5))
    assert manager.steps() == [4, 5] and restored(manager) == 5
    assert restored(CheckpointManager(folder / "abandoned", base={"w": values(0)})) == 6


def save_stages(rank, folder):
    """Nothing is sharded, so the group says who takes part."""
    with CheckpointManager(folder, process_group=dist.group.WORLD) as manager:
        manager.save(1, {f"stage{rank}": values(rank)}, metrics={"loss": 2} if rank else None)
        assert manager.metrics(1) == {"loss": 2}
        assert manager.restore_into(state := {f"stage{rank}": values(9)}) == 1
    assert torch.equal(state[f"stage{rank}"], values(rank))
    if rank:  # As under DDP, where one rank saves for all.
        with CheckpointManager(folder / "alone") as manager:
            manager.save(1, {"w": values(1)})
        assert manager.restore_into(state := {"w": values(0)}) == 1
        assert names_in(folder / "alone") == ["step-00000001.hpt"] and state["w"].equal(values(1))


def one_after_another(rank, folder):
    for job in (wait_for_a_slow_rank, fail_on_one_rank, pass_over_damage, keep_bases, save_stages):
        job(rank, folder / job.__name__)


def test_slow_ranks_failures_damage_deltas_and_stages(tmp_path):
    run(one_after_another, 2, tmp_path)


def save_in_a_subgroup(rank, folder):
    group = dist.new_group([1, 2])
    if rank:
        with CheckpointManager(folder, keep=1, process_group=group, allow="drop") as manager:
            for step in (1, 2):
                # The first of the group has the say, and gives the warning.
                with pytest.warns(HptioWarning) if rank == 1 else nullcontext():
                    manager.save(step, {"w": values(step + rank)})
            assert manager.restore_into(state := {"w": values(0)}) == 2
        assert torch.equal(state["w"], values(3)) and names_in(folder) == ["step-00000002.ranks"]


def test_a_group_without_the_jobs_first_rank(tmp_path):
    run(save_in_a_subgroup, 3, tmp_path)


def die_in_the_second_save(rank, folder, moment):
    def die(*args, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)

    manager = CheckpointManager(folder, keep=1)
    manager.save(1, state_at(1))
    manager.wait()
    names, old = LocalFolder.names, folder / "step-00000001.ranks" / "ranks.manifest"
    victim, target, stand_in = {
        "writing": (1, "hptio.formats.hpt.writer.HptWriter.finish", die),
        "committing": (0, "hptio.folders.ranks.manifest.Manifest.encode", die),
        # The old manifest has gone, and its ranks' files have not.
        "removing": (
            0,
            "hptio.storage.folder.LocalFolder.names",
            lambda self: names(self) if old.exists() else die(),
        ),
    }[moment]
    if rank == victim:
        mock.patch(target, stand_in).start()
    manager.save(2, state_at(2))
    manager.wait()


@pytest.mark.parametrize(("moment", "step"), [("writing", 1), ("committing", 1), ("removing", 2)])
def test_a_killed_rank_leaves_a_whole_step_and_the_next_run_clears_up(tmp_path, moment, step):
    assert sorted(launch(die_in_the_second_save, 2, tmp_path, moment)) == [-signal.SIGKILL, 1]
    assert names_in(tmp_path) == ["step-00000001.ranks", "step-00000002.ranks"]
    with CheckpointManager(tmp_path, keep=2) as manager:
        assert manager.steps() == [step] and torch.equal(manager.restore()["w"], values(step))
        manager.save(3, {"w": values(3)})
    assert names_in(tmp_path) == [f"step-{step:08}.ranks", "step-00000003.hpt"]


def change_form(rank, url):
    alone = CheckpointManager(url, keep=2)
    together = CheckpointManager(url, keep=2, full_every=2)
    for manager, step in [(together, 1), (alone, 1), (together, 2), (alone, 3), (together, 3)]:
        with manager:
            manager.save(
                step, state_at(step) if manager is together else {"w": values(step), "step": step}
            )
        assert restored(together) == step
    assert together.steps() == [1, 2, 3]  # The second is a delta over the first.
    with together:
        together.save(4, state_at(4))
    assert together.steps() == [3, 4] and restored(together) == 4


def test_files_and_folders_are_steps_of_one_run_in_a_store():
    run(change_form, 1, f"memory://{uuid.uuid4()}")


def save_beside_a_manager(rank, folder):
    hptio.distributed.save(state_at(1), folder / "step-00000001")


def test_a_folder_of_ranks_that_the_user_saved_is_no_step(tmp_path):
    run(save_beside_a_manager, 1, tmp_path)
    with CheckpointManager(tmp_path, keep=1) as manager:
        for step in (2, 3):
            manager.save(step, {"w": values(step)})
    assert names_in(tmp_path) == ["step-00000001", "step-00000003.hpt"]
    assert torch.equal(hptio.load(tmp_path / "step-00000001")["w"], values(1))


def test_a_runs_folder_never_gives_a_step_before_its_newest(tmp_path):
    hptio.save({"w": torch.ones(1)}, tmp_path / "step-00000001.hpt")
    for step in (2, 3):
        hptio.distributed.save({"w": torch.ones(step)}, tmp_path / f"step-{step:08}.ranks")
    with pytest.raises(hptio.FormatError, match=r"name its folder .step-00000003\.ranks"):
        hptio.load(tmp_path)
    assert hptio.verify(tmp_path).tensors == 3 and summarise(tmp_path)["nbytes"] == 12
    hptio.save({"w": torch.ones(4)}, tmp_path / "step-00000004.hpt")
    assert hptio.convert(tmp_path, tmp_path / "out.npz").nbytes == 16
