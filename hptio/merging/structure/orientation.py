"""Which layers hold their weight as (in, out), as GPT-2's `Conv1D` does, and not as (out, in)."""

import re
from collections import defaultdict
from collections.abc import Mapping

from hptio.checkpoint import StoredTensor
from hptio.folders.config import Config

# GPT-Neo and StarCoder give the same names to linear layers, but no model has both in one stack.
_CONV1D_NAME = re.compile(r"(?:^|\.)(?:c_\w+|q_attn)\.weight$")


def _family(name: str) -> str | None:
    """Equal for the layers that are named like a `Conv1D`, and lie in one stack of blocks."""
    return re.split(r"\d|c_|q_attn", name, maxsplit=1)[0] if _CONV1D_NAME.search(name) else None


class Orientation:
    """A square weight does not show it, so its family's other layers must."""

    def __init__(self, tensors: Mapping[str, StoredTensor], config: Config) -> None:
        self._is_of_transformers = "model_type" in config
        self._seen: dict[str | None, set[bool]] = defaultdict(set)
        for name, tensor in tensors.items():
            bias = tensors.get(name.removesuffix("weight") + "bias")
            shape = tensor.shape
            is_oblong = len(set(shape)) == len(shape) == 2
            if is_oblong and bias is not None and bias.shape in (shape[:1], shape[1:]):
                self.note(name, bias.shape == shape[1:])

    def note(self, name: str, is_transposed: bool) -> None:
        self._seen[_family(name)].add(is_transposed)

    def is_transposed(self, name: str, is_any_transposed: bool) -> bool | None:
        """None if nothing settles it. The flag is whether some layer is said to be."""
        family = _family(name)
        seen = self._seen[family]
        if family is not None and seen:
            return True in seen if len(seen) == 1 else None
        is_explained = any(True in each for key, each in self._seen.items() if key is not None)
        if family is None and (is_explained or self._is_of_transformers) and True not in seen:
            return None if is_any_transposed and not is_explained else False
        found = seen | {is_any_transposed}
        return is_any_transposed if len(found) == 1 else None
