"""The oracle is accelerate without the hooks, and a run that is never interrupted."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import hptio
from hptio.integrations.accelerate import register_hooks
from tests.integrations.runs import names_in
from tests.support import ranks

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.usefixtures("one_thread")

SMALL_FILES = ["random_states_0.pkl", "scheduler.bin"]


class Job:
    """Two models with an optimizer each. The first has tied weights, dropout and a schedule."""

    def __init__(self, seed, hooks=True, project=None, **options):
        torch.manual_seed(seed)
        self.accelerator = accelerate.Accelerator(cpu=True, project_config=project)
        first = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.BatchNorm1d(8), nn.Linear(8, 8))
        first[3].weight, second = first[0].weight, nn.Linear(8, 1)
        adam = torch.optim.AdamW(first.parameters(), lr=0.1)
        sgd = torch.optim.SGD(second.parameters(), lr=0.01, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(adam, 0.9)
        self.first, self.second, *self.steppers = self.accelerator.prepare(
            first, second, adam, sgd, schedule
        )
        self.handles = register_hooks(self.accelerator, **options) if hooks else ()
        torch.manual_seed(seed + self.accelerator.process_index)

    def train(self, steps=3):
        losses = []
        for _ in range(steps):
            loss = self.second(self.first(torch.randn(4, 8))).square().mean()
            self.accelerator.backward(loss)
            for each in self.steppers:
                each.step()
            for each in self.steppers[:2]:
                each.zero_grad()
            losses.append(loss.item())
        return losses

    def save_and_go_on(self, folder=None):
        self.train()
        self.accelerator.save_state(folder)
        self.accelerator.wait_for_everyone()
        return self.train()

    def resume(self, folder=None):
        self.accelerator.load_state(folder)
        return self.train()


@pytest.fixture
def stock(tmp_path):
    return Job(0, hooks=False).save_and_go_on(tmp_path / "stock")


def test_a_resumed_run_has_the_same_losses(stock, tmp_path):
    assert Job(0).save_and_go_on(tmp_path / "ours") == stock
    assert names_in(tmp_path / "ours") == [
        *("model.hpt", "model_1.hpt", "optimizer.hpt", "optimizer_1.hpt", *SMALL_FILES)
    ]
    job = Job(1)
    for source in ("ours", "stock", "ours"):
        assert job.resume(tmp_path / source) == stock


def test_numbered_checkpoints_rotate_and_the_newest_resumes(tmp_path):
    def project():
        options = {"automatic_checkpoint_naming": True, "total_limit": 2}
        return accelerate.utils.ProjectConfiguration(str(tmp_path), **options)

    job = Job(0, project=project())
    *_, losses = (job.save_and_go_on() for _ in range(3))
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_1", "checkpoint_2"]
    assert Job(1, project=project()).resume() == losses


def test_stale_files_never_win(stock, tmp_path):
    folder, job = tmp_path / "stock", Job(2)
    losses = job.save_and_go_on(folder)
    assert [name for name in names_in(folder) if not name.endswith(".hpt")] == SMALL_FILES
    assert Job(1).resume(folder) == losses != stock
    for handle in job.handles:
        handle.remove()
    job.save_and_go_on(folder)
    with pytest.raises(hptio.FormatError, match=r"two checkpoints.*optimizer_1\.bin"):
        Job(1).resume(folder)


def test_weights_over_a_base(stock, tmp_path):
    def job(seed, base):
        """Its first model has a large buffer, which never changes."""
        made = Job(seed, base=base)
        made.first.register_buffer("table", table + seed)
        return made

    table = torch.randn(100_000)
    job(0, {"table": table}).save_and_go_on(tmp_path / "ours")
    assert (tmp_path / "ours/model.hpt").stat().st_size < 10_000
    resumed = job(1, {"table": table})
    assert resumed.resume(tmp_path / "ours") == stock and torch.equal(resumed.first.table, table)


def test_a_failed_save_leaves_the_last_one_whole_and_the_optimizers_in_place(stock, tmp_path):
    job, folder = Job(0), tmp_path / "ours"
    job.save_and_go_on(folder)
    failing = mock.patch.object(job.steppers[1], "state_dict", return_value={"code": print})
    with failing, pytest.raises(hptio.SchemaError, match="code"):
        job.accelerator.save_state(folder)
    assert Job(1).resume(folder) == stock
    assert job.save_and_go_on(folder) == Job(1).resume(folder) != stock


def test_the_files_of_another_hook_stay_its_own(stock, tmp_path):
    def job(seed):
        def on_save(models, weights, folder):
            torch.save(weights.pop(), f"{folder}/pytorch_model_1.bin")

        def on_load(models, folder):
            models.pop().load_state_dict(torch.load(f"{folder}/pytorch_model_1.bin"))

        made = Job(seed, hooks=False)
        made.accelerator.register_save_state_pre_hook(on_save)
        made.accelerator.register_load_state_pre_hook(on_load)
        register_hooks(made.accelerator)
        return made

    job(0).save_and_go_on(tmp_path / "ours")
    assert job(1).resume(tmp_path / "ours") == stock


def test_strategies_that_pass_by_the_hooks_are_refused():
    with pytest.raises(ValueError, match="FSDP"):
        register_hooks(SimpleNamespace(distributed_type=accelerate.DistributedType.FSDP))


def resume_on_a_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    losses = Job(0, hooks=False).save_and_go_on(folder / "stock")
    assert Job(0).save_and_go_on(folder / "ours") == losses
    job = Job(1)
    assert job.accelerator.num_processes == 2
    assert job.resume(folder / "ours") == losses


def test_two_ranks(tmp_path):
    ranks.run(resume_on_a_rank, 2, tmp_path)
