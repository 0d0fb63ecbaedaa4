"""transformers' trainers, with checkpoints in `.hpt` that are written in the background."""

from hptio.integrations.transformers.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]
