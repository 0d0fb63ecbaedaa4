"""The stock class still decides what a checkpoint holds, and how weights get into the model."""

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
from hptio.integrations import generators
from hptio.integrations.optimizers import load_optimizer
from hptio.integrations.pending import Pending
from hptio.integrations.pretrained.handles import Failures
from hptio.integrations.pretrained.loading import from_pretrained
from hptio.integrations.pretrained.mirror import Mirror
from hptio.integrations.pretrained.sources import Request, find_origin, hub_url
from hptio.integrations.pretrained.stand_ins import SAFE_OPEN
from hptio.integrations.transformers import folders
from hptio.integrations.transformers.draft import Draft
from hptio.integrations.transformers.frozen import untrained
from hptio.schema.bases import lasting_base
from hptio.training.bases import base_to_resume


@contextmanager
def _unpacked(folder: str, base: Any) -> Iterator[str]:
    """A folder in which the stock class finds the weights."""
    request, failures = Request(depth=1, base=base_to_resume(folder, base)), Failures()
    if not (folders.has_packed_weights(folder) and (origin := find_origin(folder, request))):
        yield folder
        return
    with (
        failures.raised(),
        Mirror(origin, request, failures) as mirror,
        SAFE_OPEN.serving(mirror.root, mirror.safe_open),
    ):
        yield mirror.root


def _load_renamed(model: Any, folder: str, names: list[str], base: Any) -> Any:
    """Saving undoes the fusing and renaming of some models' weights, such as Mixtral's experts.

    The stock class then resumes without them. Only `from_pretrained` can redo it.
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


def _uses_the_folder(callback: Any) -> bool:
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
        self._base = lasting_base(hub_url(base), None)
        if self._base is not None:
            with linked_base(self._base, None, None):
                pass  # One that does not open fails now, and not at the first checkpoint.
        self._pending = Pending()
        #: While a checkpoint is being made: its hidden folder, and the states by file.
        self._draft: Draft | None = None
        self._states: dict[str, Any] = {}
        #: The checkpoint whose weights were loaded last.
        self._source: str | None = None
        super().__init__(*args, **kwargs)
        unfit = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP": self.is_fsdp_enabled,
            "XLA": self.args.device.type == "xla",
            "SageMaker's model parallelism": transformers.utils.is_sagemaker_mp_enabled(),
            "a model that is split among ranks": (getattr(self.model, "_tp_size", 1) or 1) > 1
            or getattr(self, "is_distributed_loading_by_transformers", False),
            'push_to_hub=True, unless hub_strategy="end"': self.args.push_to_hub
            and self.args.hub_strategy != "end",
        }
        for what in filter(unfit.get, unfit):
            raise ValueError(f"hptio's Trainer cannot save with {what}; use the stock class")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in the stock class. It returns once the last checkpoint is on the disk."""
        if resume_from_checkpoint is True:
            run, is_full = Path(self.args.output_dir), not self.args.save_only_model
            resume_from_checkpoint = str(folders.newest(run, is_full))
        elif resume_from_checkpoint:
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
            if flaw := folders.flaw_of(Path(resume_from_checkpoint), needs_all_states=False):
                raise ValueError(f"cannot resume from {resume_from_checkpoint}: {flaw}")
        try:
            result = super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.wait()
        self._wait_for_all_ranks()
        return result

    def wait(self) -> None:
        """Wait for the checkpoint that this process is writing. If it failed, raise that, once."""
        self._pending.wait()

    def _wait_for_all_ranks(self) -> None:
        """Afterwards every rank sees all checkpoints."""
        self.wait()
        self.accelerator.wait_for_everyone()

    def _get_output_dir(self, trial: Any) -> Any:
        if self._draft:
            return str(self._draft.run)
        self.wait()  # Whoever asks is about to look at the checkpoints.
        return super()._get_output_dir(trial)

    def _new_draft(self, dest: Path) -> Draft:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        kinds = untrained(model, self.optimizer) if self._base is None else {}
        return Draft(dest, self._compress, self._base, kinds)

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        """With a limit of one, the stock class would remove all but the best, even a base."""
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
        draft = self._draft = self._new_draft(dest) if self.args.should_save else None
        try:
            with draft.filling() if draft else nullcontext():
                super()._save_checkpoint(model, trial)
                state.best_model_checkpoint = best  # Not the draft.
                if draft:
                    state.save_to_json(draft.folder / folders.MARKER)
                    (draft.folder / "training_args.bin").unlink(missing_ok=True)
                    (draft.folder / "training_args.json").write_bytes(
                        self.args.to_json_string().encode()
                    )
            if draft:
                draft.publish(self._states, self._pending, self.args.save_total_limit, best)
        finally:
            self._draft, self._states, state.best_model_checkpoint = None, {}, best
        is_awaited = any(map(_uses_the_folder, self.callback_handler.callbacks))
        if not (self._background or (self._background is None and not is_awaited)):
            self._wait_for_all_ranks()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._draft:
            self._states["scheduler"] = self.lr_scheduler.state_dict()
            self._states["optimizer"] = self.optimizer.state_dict()

    def _save_scaler(self, output_dir: str) -> None:
        if (scaler := getattr(self.accelerator, "scaler", None)) is not None:
            self._states["scaler"] = scaler.state_dict()

    def _rng_stem(self, rank: int) -> str:
        return f"rng_state_{rank}" if self.args.world_size > 1 else "rng_state"

    def _save_rng_state(self, output_dir: str) -> None:
        for rank, states in enumerate(generators.states_by_rank()):
            self._states[self._rng_stem(rank)] = states

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._source = resume_from_checkpoint
        with _unpacked(resume_from_checkpoint, self._base) as folder:
            super()._load_from_checkpoint(folder, model)

    def _load_best_model(self) -> None:
        self._wait_for_all_ranks()
        best = self._source = self.state.best_model_checkpoint
        try:
            with _unpacked(best, self._base) as self.state.best_model_checkpoint:
                super()._load_best_model()
        finally:
            self.state.best_model_checkpoint = best

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        missing, unexpected = load_result
        is_pretrained = isinstance(self.model, transformers.PreTrainedModel)
        if missing and unexpected and is_pretrained and self._source:
            load_result = _load_renamed(self.model, self._source, missing, self._base)
        super()._issue_warnings_after_load(load_result)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if not (path := folders.state_file(checkpoint, "optimizer")):
            warn(f"{checkpoint} holds only a model, so the optimizer and the schedule start anew")
            return
        load_optimizer(self.optimizer, path, self.args.world_size)
        self.lr_scheduler.load_state_dict(_state(checkpoint, "scheduler"))

    def _load_scaler(self, checkpoint: str | None) -> None:
        scaler = getattr(self.accelerator, "scaler", None)
        if scaler is not None and (state := _state(checkpoint, "scaler")):
            scaler.load_state_dict(state)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        stem = self._rng_stem(self.args.process_index)
        if states := _state(checkpoint, stem):
            generators.restore(states)
        elif checkpoint and folders.state_file(checkpoint, "optimizer"):
            warn(f"{checkpoint} has no {stem}, so random numbers will differ from the first run's")


def _state(folder: str | None, stem: str) -> Any:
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
