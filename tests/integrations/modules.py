"""A Lightning module with dropout and shuffling, whose every loss is noted."""

from argparse import Namespace
from datetime import timedelta

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment

from hptio.integrations.lightning import CheckpointIO, RandomStates

DATA = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
SCORES = [3.0, 1.0, 4.0, 2.0, 5.0]


class Net(lightning.LightningModule):
    def __init__(self, width=8, extra=None):
        super().__init__()
        self.save_hyperparameters()
        layers = torch.nn.Linear(4, width), torch.nn.Dropout(), torch.nn.Linear(width, 4)
        self.layers, self.losses = torch.nn.Sequential(*layers), []

    def training_step(self, batch):
        self.losses.append((loss := (self.layers(batch) - batch).square().mean()).item())
        self.log("score", SCORES[self.current_epoch])
        return loss

    def train_dataloader(self):
        return torch.utils.data.DataLoader(DATA, 4, shuffle=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


EXTRA = Namespace(device=torch.device("cpu"), patience=timedelta(hours=1))


def fit(
    folder, plugin=CheckpointIO, *, epochs=5, resume=None, model=None, others=(), ranks=1, **saving
):
    torch.manual_seed(1 if resume else 0)
    trainer = lightning.Trainer(
        # With an environment given, Lightning does not search for a cluster.
        plugins=[plugin(), LightningEnvironment()],
        callbacks=[ModelCheckpoint(folder, **saving), RandomStates(), *others],
        max_epochs=epochs,
        accelerator="cpu",
        devices=ranks,
        strategy="ddp_spawn" if ranks > 1 else "auto",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model or Net(), ckpt_path=resume, weights_only=False)
    return trainer
