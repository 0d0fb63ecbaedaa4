"""Short training runs, with dropout and shuffling, whose every loss is noted."""

from pathlib import Path

import torch
import transformers

from hptio.integrations.transformers import Trainer
from tests.integrations import models

TOKENS = torch.randint(128, (8, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def llama():
    return models.llama(attention_dropout=0.25)


def trainer_for(folder, model=llama, cls=Trainer, callbacks=(), options=None, **arguments):
    arguments = {
        **{"max_steps": 6, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2},
        **{"per_device_train_batch_size": 2, "report_to": [], "use_cpu": True},
        **{"disable_tqdm": True, **arguments},
    }
    trainer = cls(
        model(),
        transformers.Seq2SeqTrainingArguments(str(folder), **arguments),
        train_dataset=DATA,
        eval_dataset=DATA[:2],
        callbacks=list(callbacks),
        **(options or {}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def losses_of(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


class At(transformers.TrainerCallback):
    """Calls `act` as the step after this one begins."""

    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_begin(self, args, state, control, **others):
        if state.global_step == self.step:
            self.act()


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())
