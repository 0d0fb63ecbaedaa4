"""Resuming an optimizer whose state every rank of a job holds whole."""

from typing import Any

import torch

from hptio.api.loading import load
from hptio.storage.folder import Src


def load_optimizer(optimizer: Any, src: Src, rank_count: int) -> None:
    """Several ranks read straight to their devices, since their copies would fill the host.

    One alone goes by way of the host, since some optimizers copy their state as they load it.
    """
    devices = {each.device for group in optimizer.param_groups for each in group["params"]}
    device = devices.pop() if rank_count > 1 and len(devices) == 1 else None
    saved = load(src, device=device)
    for state in saved.get("state", {}).values():
        # torch leaves the count where it finds it, and on a GPU each update would wait for it.
        if isinstance(state, dict) and torch.is_tensor(state.get("step")):
            state["step"] = state["step"].cpu()
    optimizer.load_state_dict(saved)
