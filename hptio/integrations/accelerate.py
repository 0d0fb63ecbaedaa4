"""Hooks for accelerate's `save_state` and `load_state`: models and optimizers as `.hpt`."""

import re
from pathlib import Path
from typing import Any

from hptio.api.loading import load_into
from hptio.api.saving import save
from hptio.compress import Compress
from hptio.errors import FormatError
from hptio.folders.transaction import Transaction
from hptio.integrations.optimizers import load_optimizer
from hptio.schema.bases import lasting_base
from hptio.storage.folder import LocalFolder
from hptio.training.bases import base_to_resume

__all__ = ["register_hooks"]

#: With these, accelerate has written the state before it calls a hook, or moves it by itself.
_UNFIT = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "XLA")
_OURS = re.compile(r"(model|optimizer)(_\d+)?\.hpt")
_STOCK = re.compile(r"model(_\d+)?\.safetensors|(pytorch_model|optimizer)(_\d+)?\.bin")


def _file(folder: str, stem: str, number: int) -> Path:
    return Path(folder, f"{stem}_{number}.hpt" if number else f"{stem}.hpt")


def _take_optimizers(accelerator: Any) -> list[Any]:
    """Keep the call in progress from handling the optimizers, which no hook is given.

    It holds the accelerator's own list. That is emptied, and the accelerator keeps a copy.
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
    if (kind := accelerator.distributed_type.value) in _UNFIT:
        raise ValueError(f"accelerate saves {kind} without its hooks; use hptio.distributed")
    base = lasting_base(base, None)

    def on_save(models: list[Any], weights: list[Any], folder: str) -> None:
        saves = [
            (state, _file(folder, "model", number), None if number else base)
            for number, state in enumerate(weights)
        ]
        weights.clear()
        for number, optimizer in enumerate(_take_optimizers(accelerator)):
            saves.append((optimizer.state_dict(), _file(folder, "optimizer", number), None))
        on_each_node = accelerator.project_configuration.save_on_each_node
        if not (accelerator.is_local_main_process if on_each_node else accelerator.is_main_process):
            return
        for state, path, over in saves:
            save(state, path, base=over, compress=compress)
        written, home = {path.name for _, path, _ in saves}, LocalFolder(str(folder))
        with Transaction(home, replaces_models=False) as change:
            for name in home.names():
                if name not in written and (_STOCK.fullmatch(name) or _OURS.fullmatch(name)):
                    change.remove(name)

    def on_load(models: list[Any], folder: str) -> None:
        names = LocalFolder(str(folder)).names()
        if not any(map(_OURS.fullmatch, names)):
            return
        if stock := ", ".join(filter(_STOCK.fullmatch, names)):
            raise FormatError(
                f"{folder} holds two checkpoints: .hpt files, and {stock}. Remove the older"
            )
        for number, model in enumerate(models):
            path = _file(folder, "model", number)
            load_into(model, path, base=None if number else base_to_resume(path, base))
        models.clear()
        for number, optimizer in enumerate(_take_optimizers(accelerator)):
            load_optimizer(optimizer, _file(folder, "optimizer", number), accelerator.num_processes)

    return (
        accelerator.register_save_state_pre_hook(on_save),
        accelerator.register_load_state_pre_hook(on_load),
    )
