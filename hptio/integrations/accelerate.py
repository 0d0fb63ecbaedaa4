"""Hooks for accelerate's `save_state` and `load_state`: models and optimizers as `.hpt`."""

from pathlib import Path
from typing import Any

from hptio.api.loading import load_into
from hptio.api.saving import prepare_save
from hptio.compress import Compress
from hptio.errors import FormatError
from hptio.folders.names import ModelName
from hptio.folders.options import SaveOptions
from hptio.folders.transaction import Transaction
from hptio.folders.writing import write
from hptio.integrations.resuming import base_to_resume, load_optimizer
from hptio.runtime.workers import Workers
from hptio.schema.sources import snapshot_base
from hptio.storage.folder import LocalFolder

__all__ = ["register_hooks"]

#: With these, accelerate has written the state before it calls a hook, or moves it by itself.
_UNSUPPORTED = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "XLA")


def _stem(kind: str, number: int) -> str:
    """Give accelerate's name for a model or an optimizer: `model`, `model_1` and so on."""
    return f"{kind}_{number}" if number else kind


def _stock_names(stem: str) -> set[str]:
    """Give the names that accelerate itself would write. Other files may be another hook's."""
    if stem.startswith("model"):
        return {f"{stem}.safetensors", f"pytorch_{stem}.bin"}
    return {f"{stem}.bin"}


def _take_optimizers(accelerator: Any) -> list[Any]:
    """Give the optimizers, and keep accelerate's call in progress from handling them.

    No hook is given them, but that call holds the accelerator's own list. So the list is emptied,
    and the accelerator keeps a copy.
    """
    held = accelerator._optimizers
    accelerator._optimizers = list(held)
    held.clear()
    return list(accelerator._optimizers)


def register_hooks(
    accelerator: Any, *, base: Any = None, compress: Compress | str | None = None
) -> tuple[Any, Any]:
    """Make `save_state` write models and optimizers as `.hpt`, and `load_state` read them.

    The small files stay accelerate's own, and its stock checkpoints still load.

    Args:
        accelerator: An `accelerate.Accelerator`. Register any other hooks on it first.
        base: As for `save`. The first model's weights are deltas over it. One in memory is
            copied, and must be given again to resume.
        compress: As for `save`.

    Returns:
        The handles of the two hooks, each with a `remove`.

    Raises:
        ValueError: Under FSDP, DeepSpeed, Megatron-LM and XLA.
        FormatError: From `load_state`, if a stock save has written beside the `.hpt` files.

    Example:
        >>> import torch
        >>> from accelerate import Accelerator
        >>> from hptio.integrations.accelerate import register_hooks
        >>> accelerator = Accelerator(cpu=True)
        >>> model = accelerator.prepare(torch.nn.Linear(2, 2))
        >>> _ = register_hooks(accelerator)
        >>> _ = accelerator.save_state("latest")
        >>> list(hptio.load("latest/model.hpt"))
        ['weight', 'bias']
    """
    kind = accelerator.distributed_type.value
    if kind in _UNSUPPORTED:
        raise ValueError(f"accelerate's hooks cannot save under {kind}; use hptio.distributed")
    base = snapshot_base(base, None)

    def on_save(models: list[Any], weights: list[Any], folder: str) -> None:
        states = {_stem("model", number): state for number, state in enumerate(weights)}
        weights.clear()
        for number, optimizer in enumerate(_take_optimizers(accelerator)):
            states[_stem("optimizer", number)] = optimizer.state_dict()
        on_each_node = accelerator.project_configuration.save_on_each_node
        if not (accelerator.is_local_main_process if on_each_node else accelerator.is_main_process):
            return
        dest_folder, options = f"{folder}/", SaveOptions(compress=compress)
        # All or none, since new weights would resume with an old optimizer and no error.
        with (
            Transaction(LocalFolder(dest_folder), replaces_models=False) as change,
            Workers() as workers,
        ):
            for stem, state in states.items():
                saving = prepare_save(state, dest_folder, options)
                model_base = base if stem == "model" else None
                dest = saving.destination.for_model(ModelName(stem), "", model_base)
                write(saving.content, dest, workers, change)
                for name in _stock_names(stem):
                    change.remove(name)

    def on_load(models: list[Any], folder: str) -> None:
        names = set(LocalFolder(str(folder)).names())
        stems = [_stem("model", number) for number in range(len(models))]
        stems += [_stem("optimizer", number) for number in range(len(accelerator._optimizers))]
        if names.isdisjoint(f"{stem}.hpt" for stem in stems):
            return
        stock = ", ".join(sorted(name for stem in stems for name in names & _stock_names(stem)))
        if stock:
            raise FormatError(
                f"{folder} holds two checkpoints: .hpt files, and {stock}. Remove the older"
            )
        for owner, stem in zip([*models, *_take_optimizers(accelerator)], stems, strict=True):
            path = Path(folder, f"{stem}.hpt")
            if stem.startswith("optimizer"):
                load_optimizer(owner, path, accelerator.num_processes)
            else:
                load_into(owner, path, base=base_to_resume(path, base) if stem == "model" else None)
        models.clear()

    return (
        accelerator.register_save_state_pre_hook(on_save),
        accelerator.register_load_state_pre_hook(on_load),
    )
