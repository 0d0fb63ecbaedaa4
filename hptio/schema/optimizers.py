"""A torch optimizer's state, in the dtypes that it was saved in."""

import sys
from collections.abc import Container
from typing import Any


def is_optimizer(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.optim.Optimizer)


def _as_saved(loaded: Any, saved: Any, casts_floats: bool) -> Any:
    tensor = sys.modules["torch"].Tensor
    if isinstance(loaded, tensor) and isinstance(saved, tensor):
        is_right = loaded.dtype == saved.dtype or (casts_floats and saved.is_floating_point())
        return loaded if is_right else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        # The dtype of the count of steps is the optimizer's choice.
        for key in loaded.keys() & saved.keys() - {"step"}:
            loaded[key] = _as_saved(loaded[key], saved[key], casts_floats)
    elif type(loaded) is type(saved) and type(saved) in (list, tuple) and len(loaded) == len(saved):
        pairs = zip(loaded, saved, strict=True)
        return type(saved)(_as_saved(*pair, casts_floats) for pair in pairs)
    return loaded


def load_state(optimizer: Any, cast: Container[int], saved: Any) -> None:
    """`load_state_dict` gives every state its parameter's dtype, which rounds a wider one.

    That is undone, except for the parameters that were cast themselves, whose ids are in `cast`.
    """
    optimizer.load_state_dict(saved)
    if not (isinstance(saved, dict) and saved.keys() >= {"state", "param_groups"}):
        return  # A subclass with a layout of its own.
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, number in zip(group["params"], saved_group["params"], strict=False):
            state = optimizer.state.get(parameter)
            _as_saved(state, saved["state"].get(number), id(parameter) in cast)
