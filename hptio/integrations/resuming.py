"""What the plug-ins for trainers share: a run's base, random generators and optimizers."""

import os
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hptio.api.loading import load
from hptio.errors import HptioError
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.folders.packed import packed_name
from hptio.storage import platform
from hptio.storage.folder import Src
from hptio.storage.listing import link_chain
from hptio.storage.urls import is_url


def holds_base(path: str | os.PathLike[str], base: object) -> bool:
    """Whether removing a file or a folder would take the base away from the saves to come."""
    if not isinstance(base, str) or is_url(base):
        return base == os.fspath(path)
    removed = Path(platform.resolve(os.path.dirname(path)), os.path.basename(path))
    names = [*link_chain(base), *link_chain(packed_name(base)), platform.resolve(base)]
    return any(Path(name).is_relative_to(removed) for name in names)


def base_to_resume(checkpoint: Src, base: Any) -> Any:
    """Give the run's base, or None if the checkpoint finds its own, which may be another."""
    if base is None:
        return None
    with suppress(OSError, HptioError), open_checkpoint(checkpoint, LoadOptions()) as opened:
        if all(link.is_open for link in opened.dependencies.links):
            return None
    return base


def _device_module() -> tuple[str, Any]:
    """Give the accelerator's type and module, such as "cuda" and `torch.cuda`, if any."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return (device.type, torch.get_device_module(device)) if device else ("", None)


def _rng_states() -> dict[str, Any]:
    """Give the states of the global generators, laid out as transformers' `rng_state.pth`."""
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
    }
    kind, module = _device_module()
    if module:
        states[kind] = module.get_rng_state()
    return states


def gather_rng_states() -> list[dict[str, Any]]:
    """Give the generators' states of each rank. Every rank must call this."""
    if not (dist.is_available() and dist.is_initialized()):
        return [_rng_states()]
    states: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(states, _rng_states())
    return states


def restore_rng_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"].cpu())
    kind, module = _device_module()
    state = states.get(kind)
    if isinstance(state, list):  # One for each device.
        module.set_rng_state_all([each.cpu() for each in state])
    elif state is not None:
        module.set_rng_state(state.cpu())


def load_optimizer(optimizer: Any, src: Src, rank_count: int) -> None:
    """Load the state of an optimizer that every rank holds whole.

    Several ranks read straight to their devices, since their copies would fill the host. One alone
    goes by way of the host, since some optimizers copy their state as they load it.
    """
    devices = {each.device for group in optimizer.param_groups for each in group["params"]}
    device = devices.pop() if rank_count > 1 and len(devices) == 1 else None
    saved = load(src, device=device)
    for state in saved.get("state", {}).values():
        # torch leaves the count where it finds it, and on a GPU each update would wait for it.
        if isinstance(state, dict) and torch.is_tensor(state.get("step")):
            state["step"] = state["step"].cpu()
    optimizer.load_state_dict(saved)
