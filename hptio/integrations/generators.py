"""The global random generators of a process, laid out as transformers' `rng_state.pth` is."""

import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist


def _device_module() -> tuple[str, Any]:
    device = torch.accelerator.current_accelerator(check_available=True)
    return (device.type, torch.get_device_module(device)) if device else ("", None)


def _own_states() -> dict[str, Any]:
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
    }
    kind, module = _device_module()
    return states | {kind: module.get_rng_state()} if module else states


def states_by_rank() -> list[dict[str, Any]]:
    """Every rank must call it."""
    if not (dist.is_available() and dist.is_initialized()):
        return [_own_states()]
    states: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(states, _own_states())
    return states


def restore(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"].cpu())
    kind, module = _device_module()
    if isinstance(state := states.get(kind), list):  # That of every device.
        module.set_rng_state_all([each.cpu() for each in state])
    elif state is not None:
        module.set_rng_state(state.cpu())
