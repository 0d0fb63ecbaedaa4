"""transformers' trainers, with their methods for saving and loading replaced.

The stock class still decides what a checkpoint holds, and how weights get into the model.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import transformers

from hptio.api.loading import load
from hptio.compress import Compress
from hptio.errors import warn
from hptio.folders.bases import linked_base
from hptio.integrations.pretrained.loading import from_pretrained
from hptio.integrations.pretrained.proxy import ProxyFolder
from hptio.integrations.pretrained.sources import LoadRequest, find_model_folder, hub_url
from hptio.integrations.pretrained.tensor_file import FirstError
from hptio.integrations.resuming import (
    base_to_resume,
    gather_rng_states,
    load_optimizer,
    restore_rng_states,
)
from hptio.integrations.transformers import folders
from hptio.integrations.transformers.staging import StagedCheckpoint, untrained_tensors
from hptio.schema.sources import snapshot_base
from hptio.training.background import BackgroundJobs


@contextmanager
def _readable_folder(folder: str, base: Any) -> Iterator[str]:
    """Give a folder in which the stock class finds the weights: this one, or its proxy."""
    request, first_error = LoadRequest(depth=1, base=base_to_resume(folder, base)), FirstError()
    if not (folders.has_packed_weights(folder) and (source := find_model_folder(folder, request))):
        yield folder
        return
    with (
        first_error.reraise(),
        ProxyFolder(source, request, first_error) as proxy,
        proxy.redirect_safe_open(),
    ):
        yield proxy.root


def _load_renamed(model: Any, folder: str, names: list[str], base: Any) -> Any:
    """Load the weights that saving has renamed or split, such as Mixtral's experts.

    The stock class would resume without them. Only `from_pretrained` can convert them back.
    """
    own = model.state_dict()
    floats = [own[name].dtype for name in names if own[name].is_floating_point()]
    dtype = reduce(torch.promote_types, floats, model.dtype)
    base = base_to_resume(folder, base)
    saved, info = from_pretrained(
        type(model), folder, base=base, dtype=dtype, output_loading_info=True
    )
    found = set(names) - set(info["missing_keys"])
    state = {name: tensor for name, tensor in saved.state_dict().items() if name in found}
    return model.load_state_dict(state, strict=False)._replace(
        missing_keys=sorted(info["missing_keys"]), unexpected_keys=sorted(info["unexpected_keys"])
    )


def _has_on_save(callback: Any) -> bool:
    return type(callback).on_save is not transformers.TrainerCallback.on_save


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """transformers' `Trainer`, whose checkpoints are `.hpt` and are written in the background.

    A checkpoint appears whole or not at all, and holds no pickle. Stock ones resume too. Frozen
    weights get shards of their own, which are hard links to those of the checkpoint before.

    Args:
        *args: For the stock class.
        background: Whether training goes on while a checkpoint is written. By default it does,
            unless a callback has an `on_save`, which may expect the folder.
        base: As for `save`, or a name on the Hub. The weights are deltas over it, in place of the
            links. One in memory is copied, and must be given again to resume.
        compress: As for `save`.
        **kwargs: For the stock class.

    Raises:
        ValueError: For DeepSpeed, FSDP, XLA, SageMaker's model parallelism and a model that is
            split among ranks, and for pushing checkpoints to the Hub.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
        >>> from hptio.integrations.transformers import Trainer
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12, vocab_size=8))
        >>> data = [{"input_ids": [1, 2], "labels": [1, 2]}]
        >>> arguments = TrainingArguments("run", max_steps=1, report_to=[])
        >>> trainer = Trainer(model, arguments, train_dataset=data)
        >>> trainer.remove_callback(trainer.callback_handler.callbacks[-1])  # The progress bar.
        >>> _ = trainer.train()
        >>> hptio.load("run/checkpoint-1/scheduler.hpt")["last_epoch"]
        1
    """

    def __init__(
        self,
        *args: Any,
        background: bool | None = None,
        base: Any = None,
        compress: Compress | str | None = None,
        **kwargs: Any,
    ) -> None:
        self._background, self._compress = background, compress
        self._base = snapshot_base(hub_url(base), None)
        if self._base is not None:
            with linked_base(self._base, None, None):
                pass  # One that does not open fails now, and not at the first checkpoint.
        self._jobs = BackgroundJobs()
        #: While a checkpoint is being made: its hidden folder, and the states by file.
        self._staged: StagedCheckpoint | None = None
        self._states: dict[str, Any] = {}
        #: The checkpoint whose weights were loaded last.
        self._loaded_from: str | None = None
        super().__init__(*args, **kwargs)
        unsupported = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP": self.is_fsdp_enabled,
            "XLA": self.args.device.type == "xla",
            "SageMaker's model parallelism": transformers.utils.is_sagemaker_mp_enabled(),
            "a model that is split among ranks": (getattr(self.model, "_tp_size", 1) or 1) > 1
            or getattr(self, "is_distributed_loading_by_transformers", False),
            'push_to_hub=True, unless hub_strategy="end"': self.args.push_to_hub
            and self.args.hub_strategy != "end",
        }
        for what in filter(unsupported.get, unsupported):
            raise ValueError(f"hptio's Trainer cannot save with {what}; use the stock class")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in the stock class. It returns once the last checkpoint is on the disk."""
        if resume_from_checkpoint is True:
            run, is_full = Path(self.args.output_dir), not self.args.save_only_model
            resume_from_checkpoint = str(folders.newest_resumable(run, is_full))
        elif resume_from_checkpoint:
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
            if problem := folders.resume_problem(
                Path(resume_from_checkpoint), needs_all_states=False
            ):
                raise ValueError(f"cannot resume from {resume_from_checkpoint}: {problem}")
        try:
            result = super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.wait()
        self._wait_for_all_ranks()
        return result

    def wait(self) -> None:
        """Wait for the checkpoint that this process is writing. If it failed, raise that, once."""
        self._jobs.wait()

    def _wait_for_all_ranks(self) -> None:
        """Wait until every rank sees all checkpoints."""
        self.wait()
        self.accelerator.wait_for_everyone()

    def _get_output_dir(self, trial: Any) -> Any:
        if self._staged:
            return str(self._staged.run)
        self.wait()  # Whoever asks is about to look at the checkpoints.
        return super()._get_output_dir(trial)

    def _stage(self, dest: Path) -> StagedCheckpoint:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        kinds = untrained_tensors(model, self.optimizer) if self._base is None else {}
        return StagedCheckpoint(dest, self._compress, self._base, kinds)

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        """Keep the base, which with a limit of one the stock class would remove as not the best."""
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            result = super()._finalize_training(trial, *args, **kwargs)
        finally:
            self.args.save_total_limit = limit
        if limit == 1 and self.args.should_save and (best := self.state.best_model_checkpoint):
            run = Path(self._get_output_dir(trial))
            folders.rotate(run / Path(best).name, limit, best, self._base)
        return result

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._wait_for_all_ranks()
        state, run = self.state, self._get_output_dir(trial)
        best, best_step = state.best_model_checkpoint, state.best_global_step
        if best_step:
            found = os.path.join(run, f"checkpoint-{best_step}")
            best = found if best_step == state.global_step or os.path.isdir(found) else best
        dest = Path(run, f"checkpoint-{state.global_step}").absolute()
        staged = self._staged = self._stage(dest) if self.args.should_save else None
        try:
            with staged.capture_weights() if staged else nullcontext():
                super()._save_checkpoint(model, trial)
                state.best_model_checkpoint = best  # Not the hidden folder.
                if staged:
                    state.save_to_json(staged.folder / folders.TRAINER_STATE)
                    (staged.folder / "training_args.bin").unlink(missing_ok=True)
                    arguments = self.args.to_json_string().encode()
                    (staged.folder / "training_args.json").write_bytes(arguments)
            if staged:
                staged.publish(self._states, self._jobs, self.args.save_total_limit, best)
        finally:
            self._staged, self._states, state.best_model_checkpoint = None, {}, best
        background = self._background
        if background is None:
            background = not any(map(_has_on_save, self.callback_handler.callbacks))
        if not background:
            self._wait_for_all_ranks()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._staged:
            self._states["scheduler"] = self.lr_scheduler.state_dict()
            self._states["optimizer"] = self.optimizer.state_dict()

    def _save_scaler(self, output_dir: str) -> None:
        if (scaler := getattr(self.accelerator, "scaler", None)) is not None:
            self._states["scaler"] = scaler.state_dict()

    def _rng_stem(self, rank: int) -> str:
        return f"rng_state_{rank}" if self.args.world_size > 1 else "rng_state"

    def _save_rng_state(self, output_dir: str) -> None:
        for rank, states in enumerate(gather_rng_states()):
            self._states[self._rng_stem(rank)] = states

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._loaded_from = resume_from_checkpoint
        with _readable_folder(resume_from_checkpoint, self._base) as folder:
            super()._load_from_checkpoint(folder, model)

    def _load_best_model(self) -> None:
        self._wait_for_all_ranks()
        best = self._loaded_from = self.state.best_model_checkpoint
        try:
            with _readable_folder(best, self._base) as self.state.best_model_checkpoint:
                super()._load_best_model()
        finally:
            self.state.best_model_checkpoint = best

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        missing, unexpected = load_result
        is_pretrained = isinstance(self.model, transformers.PreTrainedModel)
        if missing and unexpected and is_pretrained and self._loaded_from:
            load_result = _load_renamed(self.model, self._loaded_from, missing, self._base)
        super()._issue_warnings_after_load(load_result)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if not (path := folders.state_file(checkpoint, "optimizer")):
            warn(f"{checkpoint} holds only a model, so the optimizer and the schedule start anew")
            return
        load_optimizer(self.optimizer, path, self.args.world_size)
        self.lr_scheduler.load_state_dict(_load_state(checkpoint, "scheduler"))

    def _load_scaler(self, checkpoint: str | None) -> None:
        scaler = getattr(self.accelerator, "scaler", None)
        if scaler is not None and (state := _load_state(checkpoint, "scaler")):
            scaler.load_state_dict(state)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        stem = self._rng_stem(self.args.process_index)
        if states := _load_state(checkpoint, stem):
            restore_rng_states(states)
        elif checkpoint and folders.state_file(checkpoint, "optimizer"):
            warn(f"{checkpoint} has no {stem}, so random numbers will differ from the first run's")


def _load_state(folder: str | None, stem: str) -> Any:
    """Load a state such as "scheduler" from a checkpoint, or give None if it has none."""
    path = folder and folders.state_file(folder, stem)
    return load(path) if path else None


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """transformers' `Seq2SeqTrainer`, with the checkpoints and the keywords of hptio's `Trainer`.

    Example:
        >>> from transformers import Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration
        >>> from hptio.integrations.transformers import Seq2SeqTrainer
        >>> config = T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1)
        >>> model = T5ForConditionalGeneration(config)
        >>> trainer = Seq2SeqTrainer(model, Seq2SeqTrainingArguments("run", report_to=[]))
    """
