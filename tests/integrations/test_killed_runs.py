"""A process gets SIGKILL in the middle of writing a checkpoint, and another resumes."""

import multiprocessing
import os
import signal
from functools import partial

import pytest
import torch
import transformers

from hptio.formats.hpt.writer import HptWriter
from tests.integrations import models

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
pytestmark = [pytest.mark.large, pytest.mark.usefixtures("one_thread")]


def language_model(name):
    torch.set_num_threads(1)  # The same sums in every process.
    torch.manual_seed(0)
    if name != SMOLLM:
        return models.llama(attention_dropout=0.1).train()
    cls = transformers.AutoModelForCausalLM
    return cls.from_pretrained(name, dtype=torch.float32, attention_dropout=0.1).train()


def die_in_the_second_save(folder, first):
    """When a file has its tensors, and not yet its index."""
    finish = HptWriter.finish

    def finish_or_die(*args, **options):
        if (folder / first).exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return finish(*args, **options)

    HptWriter.finish = finish_or_die


def with_trainer(name, folder, how):
    from tests.integrations.runs import losses_of, trainer_for

    if how == "killed":
        die_in_the_second_save(folder, "checkpoint-2")
    options = {"learning_rate": 1e-4, "save_total_limit": 1}
    options["save_strategy"] = "steps" if how == "killed" else "no"
    cls = {"cls": transformers.Trainer} if how == "unbroken" else {}
    trainer = trainer_for(folder, partial(language_model, name), **cls, **options)
    return losses_of(trainer, how == "resumed")[2:]


def with_lightning(name, folder, how):
    from tests.integrations.modules import Net, fit
    from tests.integrations.runs import TOKENS

    class Module(Net):
        def __init__(self):
            super().__init__()
            self.layers = language_model(name)

        def training_step(self, batch):
            self.losses.append((loss := self.layers(batch, labels=batch).loss).item())
            return loss

        def train_dataloader(self):
            return torch.utils.data.DataLoader(TOKENS[:4], 2, shuffle=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)

    if how == "killed":
        die_in_the_second_save(folder, "epoch=0-step=2.ckpt")
    (resume,) = folder.glob("*.ckpt") if how == "resumed" else [None]
    trainer = fit(folder, epochs=3, resume=resume, model=Module(), save_top_k=int(how == "killed"))
    return trainer.model.losses[0 if resume else 2 :]


@pytest.mark.parametrize("name", ["tiny", pytest.param(SMOLLM, marks=pytest.mark.network)])
@pytest.mark.parametrize("run", [with_trainer, with_lightning])
def test_the_losses_are_those_of_an_unbroken_run(tmp_path, run, name):
    victim = multiprocessing.get_context("spawn").Process(
        target=run, args=(name, tmp_path / "run", "killed")
    )
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    assert len(list((tmp_path / "run").glob("[!.]*"))) == 1
    resumed = run(name, tmp_path / "run", "resumed")
    assert len(resumed) == 4
    assert resumed == run(name, tmp_path / "unbroken", "unbroken")
